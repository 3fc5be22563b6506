//! Makes a `proxy_span` record of the events that one collective causes in a proxy thread.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::net::UnixDatagram,
    sync::Arc,
    time::Duration,
};

use ibtrace_ebpf::proxy::{Event, hook};

use crate::{
    READ_TIMEOUT,
    hash::HashMap,
    host::{clock, timeout::TimeoutBackoff},
    nccl::{COUNTED, hooks::Hooks},
    trace::{Call, ProxySpan, Time, communicator::CommunicatorState, pointer},
};

/// `ncclPatternRing` and `ncclPatternRingTwice`.
const RING_PATTERNS: [u8; 2] = [0, 1];
/// Twice as many collectives as a CPU can be ahead of its GPU.
const MAX_OPEN: usize = 2048;
const MAX_HANDLES: usize = 1024;
const MAX_THREADS: usize = 1024;
/// About so many records a second come from one proxy thread, at most.
const RATE: u32 = 16;
const SECOND: Duration = Duration::from_secs(1);

pub struct ProxySpans {
    /// Tells the follower of each process that has a communicator.
    wanted: UnixDatagram,
    processes: HashMap<u32, Process>,
    reads: TimeoutBackoff,
}

#[derive(Default)]
struct Process {
    is_announced: bool,
    handles: BTreeSet<u64>,
    /// `None` while they are paused.
    hooks: Option<Arc<Hooks>>,
    threads: HashMap<u32, Thread>,
}

#[derive(Default)]
struct Thread {
    owner: Option<CommunicatorState>,
    /// When the owner was last looked for.
    asked: Option<Time>,
    /// By rank: the latest collective of which events may have been missed.
    doubtful: BTreeMap<u32, u64>,
    /// By number and rank.
    open: BTreeMap<(u64, u32), Open>,
    sieve: Sieve,
}

struct Open {
    queued: Time,
    sent: Option<Time>,
    unfinished: u32,
}

/// Thins out a flood of collectives, so that ranks keep the same ones without agreeing on anything.
#[derive(Default)]
struct Sieve {
    level: u32,
    kept: u32,
    since: Time,
}

impl Sieve {
    fn keeps(&mut self, number: u64, now: Time) -> bool {
        if now.since(self.since) >= SECOND {
            self.level = self.level.saturating_sub((self.kept < RATE / 3).into());
            (self.kept, self.since) = (0, now);
        }
        if self.kept >= RATE {
            (self.level, self.kept) = (self.level + 1, RATE / 2);
        }
        let keeps = ProxySpan::priority(number) >= self.level;
        self.kept += u32::from(keeps);
        keeps
    }
}

impl Thread {
    /// The collective that this event ends, if all of it was seen.
    fn add(&mut self, event: &Event, time: Time) -> Option<Open> {
        let key = (event.number, event.rank);
        if event.hook == u16::from(hook::QUEUED) {
            if self.open.len() >= MAX_OPEN {
                self.open.pop_first();
            }
            if self.doubtful.len() >= MAX_OPEN {
                self.doubtful.clear();
            }
            // The hooks may have come between two channels of the first.
            if event.number > *self.doubtful.entry(event.rank).or_insert(event.number) {
                let first = Open {
                    queued: time,
                    sent: None,
                    unfinished: 0,
                };
                self.open.entry(key).or_insert(first).unfinished += 1;
            }
            return None;
        }
        let open = self.open.get_mut(&key)?;
        if event.hook == u16::from(hook::SENT) {
            open.sent.get_or_insert(time);
            return None;
        }
        open.unfinished -= 1;
        let is_done = open.unfinished == 0;
        let whole = is_done.then(|| self.open.remove(&key))??;
        self.doubtful.insert(event.rank, event.number);
        Some(whole)
    }

    fn interrupt(&mut self) {
        self.open.clear();
        self.doubtful.clear();
    }
}

impl ProxySpans {
    pub fn new(wanted: UnixDatagram) -> Self {
        Self {
            wanted,
            processes: HashMap::default(),
            reads: TimeoutBackoff::new(READ_TIMEOUT),
        }
    }

    /// Only a process that makes or uses a communicator gets hooks.
    pub fn note_call(&mut self, call: &Call) {
        if !call.enqueues() && !call.creates_communicator() {
            return;
        }
        let process = self.processes.entry(call.pid).or_default();
        if !process.is_announced {
            process.is_announced = self.wanted.send(&call.pid.to_ne_bytes()).is_ok();
        }
        if process.handles.len() >= MAX_HANDLES {
            process.handles.clear();
        }
        let handles = call.handles().chain(call.text("comm"));
        process.handles.extend(handles.filter_map(pointer));
    }

    pub fn set_hooks(&mut self, pid: u32, hooks: Option<Arc<Hooks>>) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.hooks = hooks;
            process.threads.values_mut().for_each(Thread::interrupt);
        }
    }

    pub fn note_loss(&mut self) {
        let threads = self.processes.values_mut().map(|it| &mut it.threads);
        threads.for_each(|it| it.values_mut().for_each(Thread::interrupt));
    }

    pub fn forget(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    pub fn on_event(&mut self, event: &Event) -> Option<ProxySpan> {
        let (pid, tid, time) = (event.head.pid, event.head.tid, clock::at(event.head.time));
        let process = self.processes.get_mut(&pid)?;
        let hooks = process.hooks.as_ref()?;
        if process.threads.len() >= MAX_THREADS {
            process.threads.clear();
        }
        let thread = process.threads.entry(tid).or_default();
        // At its first event, while the communicator is sure to be there.
        let is_due = thread.asked.is_none_or(|at| time.since(at) >= SECOND);
        if thread.owner.is_none() && is_due {
            let handles = Vec::from_iter(process.handles.iter().copied());
            let (hooks, args) = (hooks.clone(), event.args);
            let read = move || hooks.owner(tid, &handles, args);
            (thread.owner, thread.asked) = (self.reads.wait_for(read).flatten(), Some(time));
        }
        let whole = thread.add(event, time)?;
        let owner = thread.owner.as_ref().filter(|it| event.rank < it.size)?;
        let call = COUNTED.get(usize::from(event.function))?;
        let after = |time: Time| time.since(whole.queued).as_nanos() as u64;
        thread.sieve.keeps(event.number, time).then_some(())?;
        Some(ProxySpan {
            time: whole.queued,
            pid,
            comm: owner.comm.clone()?,
            id: owner.id.clone()?,
            rank: event.rank,
            size: owner.size,
            operation: event.number,
            call: (*call).into(),
            is_ring: RING_PATTERNS.contains(&event.pattern),
            first_sent_ns: whole.sent.map(after),
            duration_ns: after(time),
        })
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// The (queued, sent, done) of the collectives that these (hook, number) complete, one a nanosecond.
    fn spans(events: &[(u8, u64)]) -> Vec<(u64, Option<u64>, u64)> {
        let mut thread = Thread::default();
        let ended = (0..).zip(events).filter_map(|(time, (hook, number))| {
            let event = Event {
                hook: (*hook).into(),
                number: *number,
                ..Event::zeroed()
            };
            let whole = thread.add(&event, Time(time))?;
            Some((whole.queued.0, whole.sent.map(|it| it.0), time))
        });
        ended.collect()
    }

    #[test]
    fn a_span_covers_all_channels_of_a_collective_that_was_seen_from_its_start() {
        use hook::{DONE, QUEUED, SENT};
        #[rustfmt::skip]
        let events = [
            (DONE, 3), (QUEUED, 4), (QUEUED, 5), (QUEUED, 5), (QUEUED, 6), (SENT, 4), (DONE, 4),
            (DONE, 4), (SENT, 5), (SENT, 5), (DONE, 5), (DONE, 5), (DONE, 6), (DONE, 6),
        ];
        assert_eq!(spans(&events), [(2, Some(8), 11), (4, None, 12)]);
    }

    #[test]
    fn of_a_flood_two_ranks_keep_few_and_mostly_the_same() {
        let kept = |start: u64, per_second: u64| {
            let mut sieve = Sieve::default();
            let time = |number: u64| Time(start + number * 1_000_000_000 / per_second);
            let all = (0..20 * per_second).filter(|it| sieve.keeps(*it, time(*it)));
            all.collect::<BTreeSet<_>>()
        };
        let (ours, theirs) = (kept(0, 20_000), kept(400_000_000, 20_000));
        assert!((100..500).contains(&ours.len()), "{}", ours.len());
        assert!(ours.intersection(&theirs).count() * 2 > ours.len());
        assert_eq!(kept(0, 10).len(), 200);
    }
}
