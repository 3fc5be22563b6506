//! Whether one run is much slower than the other, and where the time goes.
//!
//! Runs are compared by their time for each operation, so their lengths do not matter.

use serde::Serialize;

use super::{SIDES, listed, members::Pair, recording::Run};
use crate::{
    paces::{Mark, RankPace},
    speed::Basis,
};

/// A rank is slower if it takes this many times as long, and three in four of its slices this many.
const MUCH: f64 = 1.5;
const STEADILY: f64 = 1.25;
/// It must have lost this many seconds in all, in this many slices and operations.
const MIN_LOST: f64 = 0.5;
const MIN_SLICES: usize = 4;
const MIN_OPERATIONS: u64 = 8;
const MAX_SLICES: u64 = 16;
/// Runs whose operations differ by more than this factor in their mean size do different work.
const ALIKE: f64 = 2.0;
/// A cause must account for this share of the loss.
const MOST: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// What some ranks, or all, do between their waits.
    OwnWork,
    Network,
    /// The ranks wait longer, and the traces do not show for what.
    Waiting,
}

/// Times are for each collective, send or receive.
#[derive(Debug, Serialize)]
pub struct Slowdown {
    /// `A` or `B`.
    pub slower: &'static str,
    pub factor: f64,
    pub cause: Cause,
    /// Those whose own work is the cause.
    pub processes: Vec<String>,
    pub text: String,
    /// The first of those, or else a typical one; then a typical one of the others, if there are any.
    pub ranks: Vec<RankTimes>,
    /// Null for a run in which it is not known.
    pub network_ns: [Option<u64>; 2],
}

#[derive(Clone, Debug, Serialize)]
pub struct RankTimes {
    pub process: String,
    pub own_work_ns: [u64; 2],
    pub waiting_ns: [u64; 2],
}

/// A rank's seconds for each operation, without its start and its longest pause.
struct Steady<'a> {
    pace: &'a RankPace,
    operations: u64,
    time: f64,
    waiting: f64,
    /// The time in each slice, from the fastest.
    slices: Vec<f64>,
}

impl<'a> Steady<'a> {
    fn of(pace: &'a RankPace) -> Option<Self> {
        // The first operation connects the ranks.
        let marks = &pace.marks[usize::from(pace.marks.len() > 2)..];
        let (mut from, last) = (marks.first()?, marks.last()?);
        let due = (last.operations.checked_sub(from.operations)? / MAX_SLICES).max(1);
        let mut slices = Vec::new();
        for to in marks {
            let operations = to.operations.saturating_sub(from.operations);
            if operations >= due {
                let waiting = |it: &Mark| it.waiting.as_secs_f64();
                let time = to.time.since(from.time).as_secs_f64();
                slices.push((operations, time, waiting(to) - waiting(from)));
                from = to;
            }
        }
        let each = |it: &(u64, f64, f64)| it.1 / it.0 as f64;
        slices.sort_by(|a, b| each(a).total_cmp(&each(b)));
        let kept = &slices[..slices.len() - usize::from(slices.len() >= MIN_SLICES)];
        let operations: u64 = kept.iter().map(|it| it.0).sum();
        let mean =
            |of: fn(&(u64, f64, f64)) -> f64| kept.iter().map(of).sum::<f64>() / operations as f64;
        let time = mean(|it| it.1);
        (operations >= MIN_OPERATIONS && time > 0.0).then(|| Self {
            pace,
            operations,
            time,
            waiting: mean(|it| it.2).clamp(0.0, time),
            slices: slices.iter().map(each).collect(),
        })
    }

    fn own_work(&self) -> f64 {
        self.time - self.waiting
    }

    fn is_slower_than(&self, other: &Self) -> bool {
        self.slices.len() >= MIN_SLICES
            && self.time >= MUCH * other.time
            && self.slices[self.slices.len() / 4] >= STEADILY * other.time
            && (self.time - other.time) * self.operations as f64 >= MIN_LOST
    }
}

/// One rank in both runs.
struct Both<'a> {
    name: String,
    runs: [Steady<'a>; 2],
}

impl Both<'_> {
    fn times(&self) -> RankTimes {
        RankTimes {
            process: self.name.clone(),
            own_work_ns: self.runs.each_ref().map(|it| nanos(it.own_work())),
            waiting_ns: self.runs.each_ref().map(|it| nanos(it.waiting)),
        }
    }
}

fn nanos(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

/// The mean bytes of a rank's operations, and their mean seconds over the network if that is known.
fn work_of(run: &Run, rank: Option<u32>) -> (f64, Option<f64>) {
    let (mut calls, mut bytes, mut network) = (0.0, 0.0, None);
    let all = run.report.communicators.iter();
    for traffic in all.filter(|it| rank.is_none_or(|rank| it.ranks.contains(&rank))) {
        for kind in &traffic.operations {
            calls += kind.calls as f64;
            bytes += kind.bytes as f64;
            let rows = run.report.bandwidth.iter().filter(|it| {
                (it.basis, it.kind) == (Basis::Transfer, kind.kind)
                    && traffic.name.as_ref() == Some(&it.communicator)
            });
            let weighed = rows.map(|it| (it.samples as f64, it.samples as f64 * it.span_ns as f64));
            if let Some((samples, sum)) = weighed.reduce(|a, b| (a.0 + b.0, a.1 + b.1)) {
                *network.get_or_insert(0.0) += kind.calls as f64 * sum / samples / 1e9;
            }
        }
    }
    (bytes / calls, network.map(|it| it / calls))
}

pub fn find(runs: [&Run; 2], pairs: &[Pair]) -> Option<Slowdown> {
    let paces = runs.map(|run| {
        let all = run.speed.ranks.iter();
        let by_process = all.map(|it| ((it.host.as_str(), Some(it.pid)), it));
        by_process.collect::<std::collections::HashMap<_, _>>()
    });
    let both = pairs.iter().filter_map(|pair| {
        let [a, b] = [0, 1].map(|side| {
            let own = pair[side].as_ref()?.profiles.iter().map(|it| &it.track.who);
            let found = own.filter_map(|who| paces[side].get(&(who.host.as_str(), who.pid)));
            (found.filter_map(|it| Steady::of(it))).max_by_key(|it| it.operations)
        });
        let [first, second] = pair.each_ref().map(|it| Some(it.as_ref()?.name()));
        let name = match first == second {
            true => first?,
            false => format!("{} / {}", first?, second?),
        };
        let runs = [a?, b?];
        Some(Both { name, runs })
    });
    let ranks: Vec<_> = both.collect();
    (0..2).find_map(|slow| explain(runs, &ranks, slow))
}

fn explain(runs: [&Run; 2], ranks: &[Both], slow: usize) -> Option<Slowdown> {
    let fast = 1 - slow;
    let is_slower = |it: &&Both| it.runs[slow].is_slower_than(&it.runs[fast]);
    let lost = |it: &Both| it.runs[slow].time - it.runs[fast].time;
    let own_share = |it: &Both| (it.runs[slow].own_work() - it.runs[fast].own_work()) / lost(it);
    // Ranks that never wait run ahead of a slow one, so the slowest alone can make the job slower.
    let slowest = (ranks.iter()).max_by(|a, b| a.runs[slow].time.total_cmp(&b.runs[slow].time))?;
    let mut slower: Vec<_> = ranks.iter().filter(is_slower).collect();
    if 2 * slower.len() < ranks.len() && !is_slower(&slowest) {
        return None;
    }
    slower.sort_by(|a, b| own_share(b).total_cmp(&own_share(a)));
    let typical = *slower.get(slower.len() / 2)?;
    let work = [0, 1].map(|side| work_of(runs[side], typical.runs[side].pace.rank));
    if !(1.0 / ALIKE..=ALIKE).contains(&(work[0].0 / work[1].0)) {
        return None;
    }

    let (busy, others) = slower.split_at(slower.partition_point(|it| own_share(it) >= MOST));
    let network_before = work[fast].1.unwrap_or(typical.runs[fast].time);
    let is_network = work[slow]
        .1
        .map(|it| it - network_before >= MOST * lost(typical));
    let is_everyone = busy.len() == ranks.len() && ranks.len() > 1;
    let (cause, busy) = match is_network {
        // A rank whose queue of launches is full waits for the network, but is not seen to.
        Some(true) if busy.is_empty() || is_everyone => (Cause::Network, &[][..]),
        _ if busy.is_empty() => (Cause::Waiting, busy),
        _ => (Cause::OwnWork, busy),
    };
    let processes: Vec<_> = busy.iter().map(|it| it.name.clone()).collect();
    let place = busy.first().and_then(|it| {
        let [before, now] = [&it.runs[fast], &it.runs[slow]];
        let time =
            |run: &Steady, place: &str| run.pace.places.get(place).unwrap_or(&0.0) * run.time;
        // Without samples of the faster run, all of its own work may have been at that place.
        let earlier = |place: &str| match before.pace.places.is_empty() {
            true => before.own_work(),
            false => time(before, place),
        };
        let mut places = now.pace.places.keys();
        places.find(|place| time(now, place) - earlier(place) > lost(it) / 2.0)
    });
    let place = place
        .map(|it| format!(", mostly in {it}"))
        .unwrap_or_default();
    let why = match cause {
        Cause::OwnWork if is_everyone => format!("every rank's own work takes longer{place}"),
        Cause::OwnWork => format!("the own work of {} takes longer{place}", listed(&processes)),
        Cause::Network => "collectives take longer over the network".into(),
        Cause::Waiting if is_network.is_some() => {
            "the ranks wait longer, for their GPUs or for each other in turn, and not for the network".into()
        }
        Cause::Waiting => {
            "the ranks wait longer: for their GPUs, for the network, or for other ranks".into()
        }
    };
    let shown = match busy.first() {
        Some(first) => [Some(*first), others.get(others.len() / 2).copied()],
        None => [Some(typical), None],
    };
    let factor = typical.runs[slow].time / typical.runs[fast].time;
    Some(Slowdown {
        slower: SIDES[slow],
        factor,
        cause,
        processes,
        text: format!(
            "{} is {factor:.1} times slower than {}: {why}",
            SIDES[slow], SIDES[fast]
        ),
        ranks: shown.into_iter().flatten().map(Both::times).collect(),
        network_ns: work.map(|it| it.1.map(nanos)),
    })
}

impl Slowdown {
    /// Each time that it has, with what that is of.
    pub fn rows(&self) -> Vec<(String, [Option<u64>; 2])> {
        let ranks = self.ranks.iter().flat_map(|it| {
            [("own work", it.own_work_ns), ("waiting", it.waiting_ns)]
                .map(|(what, times)| (format!("{}: {what}", it.process), times.map(Some)))
        });
        let network = ("over the network".into(), self.network_ns);
        let network = Some(network).filter(|it| it.1 != [None; 2]);
        ranks.chain(network).collect()
    }
}
