//! How long collectives took over the network, from the spans of their ranks' proxy threads.
//!
//! A collective's time runs from the moment at which its last rank begins to send until its last
//! transfer is done. So it holds no wait for a GPU or for a late rank.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::Serialize;

use crate::{
    model::{Job, communicator::Id, spans::Sample},
    trace::Time,
};

/// Hosts whose spans differ by no more than this factor have not waited for each other.
const ALIKE: f64 = 1.25;
/// A send on a socket is done once the kernel has the data. Still, a host cannot end a ring's
/// all-reduce before half of its data has arrived.
const BUFFERED: f64 = 2.5;
/// The share of the collectives whose times must fit, for the hosts' clocks to be compared.
const FITTING: f64 = 0.75;

/// What a time stands for, from the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The transfer alone.
    Transfer,
    /// The transfer, and any wait for a rank whose start was not seen.
    AtMost,
    /// What the traced hosts spent in it. That includes waiting, and not what stayed in their sockets.
    Span,
}

/// One collective.
#[derive(Clone, Copy, Debug)]
pub struct Measured {
    /// When it ended, on the first of its hosts.
    pub time: Time,
    pub kind: &'static str,
    pub ranks: u32,
    /// As nccl-tests count: for an all-gather or a reduce-scatter, those of all ranks together.
    pub bytes: u64,
    /// What each rank's link must carry of them.
    pub bus_bytes: f64,
    pub duration: Duration,
    pub basis: Basis,
}

/// The sampled collectives of one communicator, in their order.
pub struct Timed {
    pub id: String,
    /// The index of one of its processes, and what that calls it.
    pub end: (usize, Id),
    pub collectives: Vec<Measured>,
}

/// One collective's samples, by host.
#[derive(Default)]
struct Parts<'a> {
    hosts: BTreeMap<&'a str, Vec<&'a Sample>>,
    has_sockets: bool,
}

/// What its hosts saw of it.
struct Seen<'a> {
    first: &'a Sample,
    is_rdma: bool,
    has_all_ranks: bool,
    has_all_starts: bool,
    hosts: usize,
    shortest: Duration,
    longest: Duration,
    /// From the last start to the last end, if the hosts have one clock. `None` where they cannot have.
    by_clock: Option<Duration>,
}

impl<'a> Parts<'a> {
    fn seen(&self, size: u32) -> Option<Seen<'a>> {
        let all = || self.hosts.values().flatten().copied();
        let first = all().next()?;
        let shape = |it: &Sample| (it.kind, it.bytes, it.is_ring);
        let ranks: BTreeSet<_> = all().map(|it| it.rank).collect();
        if all().any(|it| shape(it) != shape(first) || it.rank >= size) {
            return None;
        }
        let span = |samples: &Vec<&Sample>| {
            // In a ring each rank begins with its own data. Otherwise that of a host is joined first.
            let start = match first.is_ring {
                true => (samples.iter().map(|it| it.first_sent.unwrap_or(it.queued))).max(),
                false => samples.iter().filter_map(|it| it.first_sent).min(),
            };
            start.zip(samples.iter().map(|it| it.end).max())
        };
        let spans: Vec<_> = self.hosts.values().map(span).collect::<Option<_>>()?;
        let lengths = || spans.iter().map(|(start, end)| end.since(*start));
        let ends = || spans.iter().map(|it| it.1);
        let last_start = spans.iter().map(|it| it.0).max()?;
        let (shortest, by_clock) = (lengths().min()?, ends().max()?.since(last_start));
        let is_too_long =
            first.kind == "all-reduce" && by_clock.div_duration_f64(shortest) > BUFFERED;
        let starts = all().filter(|it| it.first_sent.is_some()).map(|it| it.rank);
        Some(Seen {
            first,
            is_rdma: !self.has_sockets,
            has_all_ranks: ranks.len() == size as usize,
            has_all_starts: starts.collect::<BTreeSet<_>>().len() == size as usize,
            hosts: spans.len(),
            shortest,
            longest: lengths().max()?,
            by_clock: (ends().min()? >= last_start && !is_too_long).then_some(by_clock),
        })
    }
}

impl Seen<'_> {
    fn duration(&self, clocks_agree: bool) -> Option<(Duration, Basis)> {
        // Under any algorithm, the time lies between the shortest span and the longest.
        let is_settled = self.longest.div_duration_f64(self.shortest) <= ALIKE;
        if !self.first.is_ring {
            let is_known = self.has_all_ranks && self.hosts > 1 && is_settled;
            return is_known.then_some((self.longest, Basis::Transfer));
        }
        let basis = match self.has_all_starts {
            true => Basis::Transfer,
            false => Basis::AtMost,
        };
        let is_all_reduce = self.first.kind == "all-reduce";
        match self.by_clock {
            // The host that came last has waited for nobody, and its sends have arrived when they are done.
            _ if self.is_rdma => Some((self.shortest, basis)),
            _ if !self.has_all_ranks => is_all_reduce.then_some((self.shortest, Basis::Span)),
            Some(duration) if clocks_agree => Some((duration, basis)),
            _ if is_settled => Some((self.longest, basis)),
            _ => is_all_reduce.then_some((self.shortest, Basis::Span)),
        }
    }

    fn measured(&self, size: u32, clocks_agree: bool) -> Option<Measured> {
        let (first, others) = (self.first, f64::from(size - 1) / f64::from(size));
        let (bytes, factor) = match first.kind {
            "all-reduce" => (first.bytes, 2.0 * others),
            "all-gather" | "reduce-scatter" => (first.bytes.checked_mul(size.into())?, others),
            // A broadcast or a reduce can end on one rank before another has begun.
            _ => return None,
        };
        let (duration, basis) = self.duration(clocks_agree)?;
        (!duration.is_zero()).then_some(Measured {
            time: first.end,
            kind: first.kind,
            ranks: size,
            bytes,
            bus_bytes: bytes as f64 * factor,
            duration,
            basis,
        })
    }
}

/// The communicators of these processes that have any collective whose time is known.
pub fn measure(job: &Job, processes: impl Iterator<Item = usize>) -> Vec<Timed> {
    let mut by_identity = BTreeMap::<_, (_, BTreeMap<u64, Parts>)>::new();
    for index in processes {
        let process = &job.processes[index];
        for (id, end) in &process.work.communicators.all {
            let Some(identity) = end.spans.identity.as_ref().filter(|it| it.1 > 1) else {
                continue;
            };
            let entry = by_identity.entry(identity);
            let (_, all) = entry.or_insert(((index, *id), BTreeMap::new()));
            for sample in &end.spans.samples {
                let parts = all.entry(sample.operation).or_default();
                parts.has_sockets |= process.verbs.queue_pairs.is_empty();
                (parts.hosts.entry(job.host(process)).or_default()).push(sample);
            }
        }
    }
    let timed = by_identity.into_iter().map(|((id, size), (end, all))| {
        let seen: Vec<_> = all.values().filter_map(|it| it.seen(*size)).collect();
        let whole = || seen.iter().filter(|it| it.has_all_ranks);
        let fitting = whole().filter(|it| it.by_clock.is_some()).count();
        let clocks_agree = fitting as f64 >= FITTING * whole().count() as f64;
        let mut collectives: Vec<_> = (seen.iter())
            .filter_map(|it| it.measured(*size, clocks_agree))
            .collect();
        // Where some were seen on every host, those that some hosts did not sample only mislead.
        let mut best = BTreeMap::new();
        for it in &collectives {
            let basis = best.entry((it.kind, it.bytes)).or_insert(it.basis);
            *basis = it.basis.min(*basis);
        }
        collectives.retain(|it| best[&(it.kind, it.bytes)] == it.basis);
        Timed {
            id: id.clone(),
            end,
            collectives,
        }
    });
    timed.filter(|it| !it.collectives.is_empty()).collect()
}
