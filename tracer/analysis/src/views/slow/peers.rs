//! Finds the ranks that do the same work, and lays their times side by side.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::pipelines::Pipelines;
use crate::{
    model::{
        graphs,
        operation::Lane,
        pace::{Mark, value_at},
        process::Process,
    },
    trace::{GapKind, Time},
    views::{
        JobView,
        hang::groups::{Group, GroupRank},
    },
};

/// Fewer tell nothing of a habit.
pub const MIN_OPERATIONS: u64 = 8;

/// A rank, with its marks in the time of the set's first host.
pub struct Peer {
    pub index: usize,
    pub marks: Vec<Mark>,
    /// What was added to its own times.
    shift: i64,
}

impl Peer {
    /// By how much a total grew between two times.
    pub fn grew(&self, from: Time, to: Time, total: fn(&Mark) -> f64) -> f64 {
        value_at(&self.marks, to, total) - value_at(&self.marks, from, total)
    }

    pub fn common_time(&self, own: Time) -> Time {
        Time(own.0.saturating_add_signed(self.shift))
    }

    pub fn own_time(&self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.shift.saturating_neg()))
    }
}

/// The communicators that are in use, and do not hold two stages of one pipeline.
pub fn of_equals<'v>(view: &'v JobView) -> Vec<&'v Group<'v>> {
    let groups = || view.hang.groups.iter().map(|(_, group)| group);
    let pipelines = Pipelines::of(groups());
    let is_of_equals = |group: &&Group| {
        let all: BTreeSet<_> = group.members.iter().map(|it| it.index).collect();
        let apart: BTreeSet<_> = all
            .iter()
            .map(|index| pipelines.of_process(*index))
            .collect();
        apart.len() == all.len() && group.members.iter().any(|it| !it.end.tallies.is_empty())
    };
    groups().filter(is_of_equals).collect()
}

/// The members of each of these whose waits were measured.
pub fn comparable(view: &JobView, groups: &[&Group]) -> Vec<Vec<Peer>> {
    let is_measured: HashMap<_, _> = (view.processes())
        .map(|(index, process)| (index, is_measured(view, process)))
        .collect();
    let mut sets = BTreeMap::new();
    for group in groups {
        let members = group.members.iter().map(|it| it.index);
        let measured: BTreeSet<_> = members.filter(|it| is_measured[it]).collect();
        sets.entry(measured).or_insert(Some(*group));
    }
    // After an attach, an old NCCL does not tell who shares a communicator.
    let unmatched = view.ranks().filter(|(index, process)| {
        let mut ends = process.work.communicators.all.iter();
        is_measured[index]
            && ends.all(|(id, end)| {
                view.hang.groups.find(*index, *id).is_none()
                    && end
                        .lanes()
                        .all(|lane| lane == Lane::Collectives || end.issued(lane) < MIN_OPERATIONS)
            })
    });
    sets.insert(unmatched.map(|it| it.0).collect(), None);
    let sets = sets.into_iter().filter(|(members, _)| members.len() > 1);
    sets.map(|(members, group)| aligned(view, &members, group))
        .collect()
}

/// A wait that was not seen would count as the rank's own work.
pub fn is_measured(view: &JobView, process: &Process) -> bool {
    let pace = &process.work.pace;
    let hides_waits = |kind, call: Option<&str>| match (kind, call) {
        (GapKind::Shed | GapKind::ProbeRefused, Some(call)) => {
            pace.blocked_in.contains(&call) || call == graphs::LAUNCH && pace.replays
        }
        (GapKind::LostEvents, _) => true,
        _ => false,
    };
    pace.total().operations >= MIN_OPERATIONS
        && !view.source(process).gaps.iter().any(|(gap, _)| {
            gap.pid.is_none_or(|pid| pid == process.facts.pid)
                && hides_waits(gap.kind, gap.call.as_deref())
        })
}

fn aligned(view: &JobView, members: &BTreeSet<usize>, group: Option<&Group>) -> Vec<Peer> {
    let shifts = group.map(|group| shifts(view, group)).unwrap_or_default();
    let peer = |index: &usize| {
        let name = view.who[*index].host.as_str();
        let shift = shifts.get(name).copied().unwrap_or(0);
        let mut marks = view.job.processes[*index].work.pace.marks();
        for mark in &mut marks {
            mark.time = Time(mark.time.0.saturating_add_signed(shift));
        }
        Peer {
            index: *index,
            marks,
            shift,
        }
    };
    members.iter().map(peer).collect()
}

/// What to add to each host's times, to have those of the first. Without any sign of that, the
/// clocks are taken to agree.
fn shifts<'a>(view: &JobView<'a>, group: &Group) -> HashMap<&'a str, i64> {
    let mut shifts = HashMap::new();
    for other in &group.members {
        let host = view.who[other.index].host.as_str();
        (shifts.entry(host)).or_insert_with(|| shift(&group.members[0], other).unwrap_or(0));
    }
    shifts
}

/// It need only be right to a step or so. Both ranks finish joining at about one moment, and enqueue
/// a collective within a step. After an attach, NCCL's counts tell how far apart two readings were.
fn shift(first: &GroupRank, other: &GroupRank) -> Option<i64> {
    let ranks = [first, other];
    let between = |[one, other]: [Option<Time>; 2]| one?.0.checked_signed_diff(other?.0);
    let joined = ranks.map(|it| Some(it.end.created.as_ref()?.end()));
    let number = ranks.map(|it| it.end.issued(Lane::Collectives));
    let enqueued = ranks.map(|it| {
        let operation = it.end.find(Lane::Collectives, number[0].min(number[1]))?;
        it.is_counted.then_some(operation.time)
    });
    let by_counts = || {
        let [one, two] = ranks.map(|it| {
            let state = &it.found()?.state;
            let count = state.launched.as_ref()?.values().map(|it| *it as f64);
            Some((state.time, count.sum::<f64>())).filter(|_| !it.process.work.pace.replays)
        });
        let ((one, count), (two, later_count)) = (one?, two?);
        let window = &first.end.window;
        let span = window.back()?.time.since(window.front()?.time);
        let each =
            span.as_nanos() as f64 / first.end.in_lane(Lane::Collectives).count().max(1) as f64;
        between([Some(one), Some(two)])?.checked_add(((later_count - count) * each) as i64)
    };
    between(joined).or(between(enqueued)).or_else(by_counts)
}
