//! Reads NCCL's communicators from the memory of running processes. They are not stopped, and RAS is
//! not asked: only its list is read.
//!
//! `binary` finds NCCL in a file, `layout` takes the offsets from its code, `library` and `proxy`
//! read and check the memory, and `process` puts that together for one process. `hooks` finds
//! where the proxy thread is probed to time collectives.

mod binary;
#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;
pub(crate) mod hooks;
mod layout;
mod library;
mod process;
mod proxy;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

pub(crate) use library::COUNTED;
use library::{Library, Sample};
use process::Reading;

use crate::{
    host::{clock, timeout::Pending},
    threads::{gap, late},
    trace::{Record, Time, communicator::CommunicatorState},
};

const LIMIT: Duration = Duration::from_secs(2);

/// A reader that remembers what it saw, and so can tell for how long nothing has changed.
#[derive(Default)]
pub struct Communicators(BTreeMap<u32, Watched>);

#[derive(Default)]
struct Watched {
    handles: Vec<u64>,
    libraries: Vec<Library>,
    /// Of the latest reading, by address.
    last: BTreeMap<u64, Seen>,
    gaps: Vec<String>,
    reported: BTreeSet<String>,
    was_read: bool,
    was_late: bool,
    /// A reading that has not returned. No other is started meanwhile.
    pending: Option<Pending<(Instant, Reading, Instant)>>,
}

struct Seen {
    sample: Sample,
    /// The end of the first reading that gave this sample.
    since: Instant,
    unchanged: Option<Duration>,
}

impl Communicators {
    /// Names the `ncclComm_t` that traced calls of `pid` have used, for when NCCL keeps no list.
    /// Those that have been destroyed do no harm.
    pub fn set_handles(&mut self, pid: u32, handles: Vec<u64>) {
        self.0.entry(pid).or_default().handles = handles;
    }

    /// The `communicator` records of these processes, and each `gap` the first time that it is met.
    /// Other processes are forgotten. It takes about a millisecond for each once its files are
    /// known, and blocks for 2 s if a read hangs.
    pub fn read(&mut self, pids: &[u32]) -> Vec<Record> {
        self.read_by(pids, Instant::now() + LIMIT, clock::now())
    }

    pub(crate) fn read_by(&mut self, pids: &[u32], deadline: Instant, time: Time) -> Vec<Record> {
        self.look(pids, deadline);
        let records = |(pid, it): (&u32, &mut Watched)| it.records(*pid, time);
        self.0.iter_mut().flat_map(records).collect()
    }

    /// A reading that is only what later ones are compared with.
    pub(crate) fn look(&mut self, pids: &[u32], deadline: Instant) {
        self.0.retain(|pid, _| pids.contains(pid));
        for pid in pids {
            self.0.entry(*pid).or_default().start(*pid);
        }
        self.0.values_mut().for_each(|it| it.finish(deadline));
    }
}

impl Watched {
    fn start(&mut self, pid: u32) {
        // What a late reading saw is out of date.
        if (self.pending.as_ref()).is_none_or(|it| it.by(Instant::now()).is_some()) {
            let (known, handles) = (self.libraries.clone(), self.handles.clone());
            self.pending = Some(Pending::start(move || {
                let start = Instant::now();
                (start, process::read(pid, known, &handles), Instant::now())
            }));
        }
    }

    fn finish(&mut self, deadline: Instant) {
        let Some((start, reading, end)) = self.pending.as_ref().and_then(|it| it.by(deadline))
        else {
            return;
        };
        (self.pending, self.libraries, self.gaps) = (None, reading.libraries, reading.gaps);
        self.compare(reading.samples, start, end);
    }

    fn compare(&mut self, samples: Vec<Sample>, start: Instant, end: Instant) {
        let last = std::mem::take(&mut self.last);
        let was_read = std::mem::replace(&mut self.was_read, true);
        // A process that has made or destroyed a communicator did not stand still.
        let has_the_same =
            last.len() == samples.len() && samples.iter().all(|it| last.contains_key(&it.address));
        for sample in samples {
            let before = last.get(&sample.address).filter(|_| has_the_same);
            let is_same = |it: &&Seen| it.sample == sample && !sample.activity.is_moving();
            let since = before.filter(is_same).map_or(end, |it| it.since);
            let seen = Seen {
                unchanged: was_read.then(|| start.saturating_duration_since(since)),
                sample,
                since,
            };
            self.last.insert(seen.sample.address, seen);
        }
    }

    fn records(&mut self, pid: u32, time: Time) -> Vec<Record> {
        if self.pending.is_some() {
            let is_new = !std::mem::replace(&mut self.was_late, true);
            return Vec::from_iter(is_new.then(|| late(Some(pid), "its communicators")));
        }
        let state = |it: &Seen| {
            Record::from(CommunicatorState {
                time,
                pid,
                unchanged_ns: it.unchanged.map(|it| it.as_nanos() as u64),
                ..it.sample.state.clone()
            })
        };
        let new = (self.gaps.drain(..)).filter(|it| self.reported.insert(it.clone()));
        let gaps = new.map(|detail| gap(Some(pid), detail));
        self.last.values().map(state).chain(gaps).collect()
    }
}
