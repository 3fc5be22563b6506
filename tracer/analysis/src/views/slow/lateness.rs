//! Cuts a run into slices of equally many steps, and finds the ranks that wait least in slice after slice.

use std::{ops::Range, time::Duration};

use super::peers::Peer;
use crate::{model::pace::Mark, trace::Time};

/// A rank is late in a slice if its peers wait for this share of it more than it does.
const MARGIN: f64 = 0.03;
/// It must be so in this many slices in a row, of which one in four may be an exception,
const MIN_SLICES: usize = 6;
/// at the cost of this share of their time, this much in all, and this much for each step.
const MIN_SHARE: f64 = 0.05;
pub(super) const MIN_LOST: f64 = 1.0;
const MIN_LOST_IN_STEP: f64 = 0.001;
/// Lateness that has ended, or that is not regular, is told if it took this share of the whole run.
const MIN_SHARE_OF_RUN: f64 = 0.1;
const MAX_SLICES: usize = 40;
const MIN_SLICE: f64 = 0.25;
/// Besides the whole run, its last stretches of these lengths are looked at.
const RECENT: [Duration; 2] = [Duration::from_secs(600), Duration::from_secs(60)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pattern {
    /// Its peers are blocked for longer than it is, in most steps.
    EveryStep,
    /// Its CPU is on time, but its GPU is the last to send its data over the network.
    SendsLast,
    /// It waits as long as they do, but its waits end later, and so each of its steps begins later.
    Lags,
    /// No waits were seen, but it is the last of its host to enqueue, and the others never get ahead.
    Last,
    /// Its peers are blocked for longer in only some steps, as for a checkpoint or a data loader with several workers.
    Pauses,
    /// They seldom wait, and run ever further ahead of it.
    Outrun,
    /// Nobody is seen to block, but its peers' collectives stay unfinished for longer than its own.
    Behind,
    /// It is now one rank and now another.
    Moving,
}

impl Pattern {
    pub fn is_of_gpu(self) -> bool {
        matches!(self, Self::SendsLast | Self::Lags)
    }
}

/// A rank during the stretch in which somebody was late. Its shares are of that time.
#[derive(Clone, Debug, Default)]
pub struct Stretch {
    pub index: usize,
    /// By its own clock.
    pub from: Time,
    pub to: Time,
    pub launches: f64,
    pub waiting: f64,
    pub on_gpu: f64,
    pub exposed: f64,
    pub overlapped: f64,
}

#[derive(Clone, Debug)]
pub struct Lateness {
    pub pattern: Pattern,
    /// The latest first.
    pub late: Vec<Stretch>,
    /// The peer in the middle, by how long it waits.
    pub typical: Stretch,
    pub compared: usize,
    /// The share of the stretch that the peers lose.
    pub share: f64,
    pub steps: f64,
    pub has_ended: bool,
}

impl Stretch {
    pub(super) fn of(peer: &Peer, from: Time, to: Time, waiting: Total) -> Self {
        let share = |total: Total| (peer.grew(from, to, total) / seconds(from, to)).clamp(0.0, 1.0);
        Self {
            index: peer.index,
            from: peer.own_time(from),
            to: peer.own_time(to),
            launches: peer.grew(from, to, LAUNCHES),
            waiting: share(waiting),
            on_gpu: share(|it| it.gpu_ns as f64 / 1e9),
            exposed: share(|it| it.exposed_ns as f64 / 1e9),
            overlapped: share(|it| it.overlapped_ns as f64 / 1e9),
        }
    }

    pub fn duration(&self) -> Duration {
        self.to.since(self.from)
    }
}

type Total = fn(&Mark) -> f64;
pub(super) const WAITING: Total = |it| it.waiting.as_secs_f64();
const USUAL: Total = |it| it.usual_ns as f64 / 1e9;
const QUEUED: Total = |it| it.queued_ns as f64 / 1e9;
const STEPS: Total = |it| it.steps as f64;
const LAUNCHES: Total = |it| it.launches as f64;

pub fn find(peers: &[Peer]) -> Option<Lateness> {
    let start = peers
        .iter()
        .filter_map(|it| it.marks.first())
        .map(|it| it.time);
    let end = peers
        .iter()
        .filter_map(|it| it.marks.last())
        .map(|it| it.time);
    let (start, end) = (start.max()?, end.min()?);
    let recent = RECENT.iter().filter(|it| **it * 2 < end.since(start));
    let starts = recent.map(|it| Time(end.0 - it.as_nanos() as u64));
    let found = [start].into_iter().chain(starts).filter_map(|start| {
        // Waits compare only if all ranks make them. Often rank 0 alone reads the loss.
        let steps = || peers.iter().map(|it| it.grew(start, end, STEPS));
        let (fewest, most) = (
            steps().fold(f64::MAX, f64::min),
            steps().fold(0.0, f64::max),
        );
        let is_alike = fewest >= most / 2.0;
        let by_steps = Slices::cut(peers, start, end, STEPS).filter(|_| is_alike);
        let blocked = by_steps.and_then(|it| {
            let regular = it.lateness(Pattern::EveryStep, USUAL);
            regular.or_else(|| it.lateness(Pattern::Pauses, WAITING))
        });
        blocked.or_else(|| {
            (!is_alike || most < 2.0 * MIN_SLICES as f64).then_some(())?;
            Slices::cut(peers, start, end, LAUNCHES)?.lateness(Pattern::Behind, QUEUED)
        })
    });
    found.min_by_key(|it| (it.has_ended, it.pattern))
}

struct Slices<'a> {
    peers: &'a [Peer],
    edges: Vec<Time>,
}

fn seconds(from: Time, to: Time) -> f64 {
    to.since(from).as_secs_f64()
}

/// The upper median, so that half of the ranks may be late.
pub(super) fn middle(values: &[f64]) -> (usize, f64) {
    let mut all: Vec<_> = values.iter().copied().enumerate().collect();
    *all.select_nth_unstable_by(values.len() / 2, |a, b| a.1.total_cmp(&b.1))
        .1
}

/// The range in which `is_late` holds most often, if each exception costs three.
fn longest_run(is_late: impl Iterator<Item = bool>) -> Range<usize> {
    let (mut best, mut own) = ((0, 0..0), (0, 0));
    for (at, is_late) in is_late.enumerate() {
        own.0 += if is_late { 1 } else { -3 };
        if own.0 <= 0 {
            own = (0, at + 1);
        } else if own.0 >= best.0 {
            best = (own.0, own.1..at + 1);
        }
    }
    best.1
}

impl<'a> Slices<'a> {
    /// By the progress of the rank that waits least. One long pause then lies in one slice.
    fn cut(peers: &'a [Peer], start: Time, end: Time, progress: Total) -> Option<Self> {
        let waited = |it: &Peer| it.grew(start, end, |it| WAITING(it) + QUEUED(it));
        let pacer = peers
            .iter()
            .min_by(|a, b| waited(a).total_cmp(&waited(b)))?;
        let all = pacer.grew(start, end, progress);
        let count = (seconds(start, end) / MIN_SLICE).min(all) as usize;
        let count = Some(count.min(MAX_SLICES)).filter(|it| *it >= MIN_SLICES)?;
        let mut edges = vec![start];
        for mark in pacer
            .marks
            .iter()
            .filter(|it| (start..end).contains(&it.time))
        {
            let (last, due) = (*edges.last()?, all / count as f64);
            let is_due = pacer.grew(last, mark.time, progress) >= due.floor()
                && seconds(last, mark.time) >= MIN_SLICE;
            edges.extend(is_due.then_some(mark.time));
        }
        *edges.last_mut()? = end;
        (edges.len() > MIN_SLICES).then_some(Self { peers, edges })
    }

    fn lateness(&self, pattern: Pattern, total: Total) -> Option<Lateness> {
        // For each slice, how many seconds less than the middle rank each one waited.
        let less: Vec<Vec<f64>> = (self.edges.array_windows())
            .map(|[from, to]| {
                let all = self.peers.iter().map(|it| it.grew(*from, *to, total));
                let all: Vec<_> = all.collect();
                let usual = middle(&all).1;
                all.iter().map(|own| usual - own).collect()
            })
            .collect();
        let length =
            |slices: &Range<usize>| seconds(self.edges[slices.start], self.edges[slices.end]);
        let is_late = |at: usize, peer: usize| less[at][peer] >= MARGIN * length(&(at..at + 1));
        let lost = |slices: &Range<usize>, peer: usize| -> f64 {
            slices.clone().map(|at| less[at][peer]).sum()
        };
        let (whole, everyone) = (0..less.len(), 0..self.peers.len());
        let runs = everyone.clone().map(|peer| {
            let run = longest_run(whole.clone().map(|at| is_late(at, peer)));
            (lost(&run, peer), run, peer)
        });
        let runs = runs.filter(|(_, run, _)| run.len() >= MIN_SLICES);
        let worst = runs.max_by(|a, b| a.0.total_cmp(&b.0));

        if let Some((most, run, first)) = worst {
            let is_alike = |peer: &usize| {
                let times = run.clone().filter(|at| is_late(*at, *peer)).count();
                lost(&run, *peer) >= most / 2.0 && times * 4 >= run.len() * 3
            };
            let mut late: Vec<_> = everyone.clone().filter(is_alike).collect();
            late.retain(|peer| *peer != first);
            late.insert(0, first);
            let others: Vec<_> = everyone.clone().filter(|it| !late.contains(it)).collect();
            // What the lateness of others cost while that of these did not.
            let elsewhere = whole.clone().filter(|at| !run.contains(at)).map(|at| {
                let late = others.iter().filter(|peer| is_late(at, **peer));
                late.map(|peer| less[at][*peer]).fold(0.0, f64::max)
            });
            let has_ended = run.end + 2 < whole.end;
            let share = most / length(&run);
            let is_enough = share >= MIN_SHARE
                && most >= MIN_LOST
                && elsewhere.sum::<f64>() <= most / 3.0
                && (most >= MIN_SHARE_OF_RUN * length(&whole)
                    || !has_ended && pattern == Pattern::EveryStep);
            let found = is_enough.then(|| self.describe(pattern, &run, &late, has_ended));
            if let Some(found) = found.flatten() {
                return Some(found);
            }
        }
        if pattern != Pattern::Pauses {
            return None;
        }
        // No rank is late throughout. Each slice still loses what its latest rank cost it.
        let latest =
            |at: usize| (everyone.clone()).max_by(|a, b| less[at][*a].total_cmp(&less[at][*b]));
        let mut blamed = vec![0.0; self.peers.len()];
        for at in whole.clone() {
            let peer = latest(at)?;
            blamed[peer] += less[at][peer];
        }
        let all: f64 = blamed.iter().sum();
        let mut late: Vec<_> = everyone.filter(|it| blamed[*it] >= all / 8.0).collect();
        late.sort_by(|a, b| blamed[*b].total_cmp(&blamed[*a]));
        let is_enough = all >= 2.0 * MIN_LOST && all >= MIN_SHARE_OF_RUN * length(&whole);
        let found = self.describe(Pattern::Moving, &whole, &late, false);
        Some(Lateness {
            share: all / length(&whole),
            ..found.filter(|_| is_enough)?
        })
    }

    fn describe(
        &self,
        pattern: Pattern,
        slices: &Range<usize>,
        late: &[usize],
        has_ended: bool,
    ) -> Option<Lateness> {
        let (from, to) = (self.edges[slices.start], self.edges[slices.end]);
        let length = seconds(from, to);
        let measure = if pattern == Pattern::Behind {
            QUEUED
        } else {
            WAITING
        };
        let stretch = |peer| Stretch::of(peer, from, to, measure);
        let all: Vec<_> = self.peers.iter().map(stretch).collect();
        let waits: Vec<_> = all.iter().map(|it| it.waiting).collect();
        let (first, typical) = (*late.first()?, all[middle(&waits).0].clone());
        let (own, other) = (&self.peers[first], &self.peers[middle(&waits).0]);
        let (mut pattern, mut share) = (pattern, typical.waiting - all[first].waiting);
        let steps = own.grew(from, to, STEPS);
        // Ranks that enqueue different amounts have different work, unless the others run ahead.
        let ratio = all[first].launches / typical.launches;
        let is_alike = pattern == Pattern::Behind || (0.75..1.34).contains(&ratio);
        let is_outrun = |[from, to]: &&[Time; 2]| {
            other.grew(*from, *to, LAUNCHES) >= 1.1 * own.grew(*from, *to, LAUNCHES)
                || other.grew(*from, *to, WAITING) >= seconds(*from, *to) / 2.0
        };
        let edges = self.edges[slices.start..=slices.end].array_windows();
        if pattern == Pattern::Behind && edges.filter(is_outrun).count() * 4 >= slices.len() * 3 {
            let waited = other.grew(from, to, WAITING) - own.grew(from, to, WAITING);
            (pattern, share) = (
                Pattern::Outrun,
                (waited / length).max(1.0 - ratio).min(share),
            );
        }
        let is_enough = share >= MIN_SHARE && share * length >= MIN_LOST_IN_STEP * steps;
        (is_alike && (is_enough || pattern == Pattern::Moving)).then(|| Lateness {
            pattern,
            late: late.iter().map(|peer| all[*peer].clone()).collect(),
            typical,
            compared: all.len(),
            share,
            steps,
            has_ended,
        })
    }
}
