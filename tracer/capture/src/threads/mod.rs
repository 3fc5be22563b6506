//! Reads what running processes are doing, without stopping them: no ptrace, no signal and no eBPF.
//!
//! Any read of a process can hang, on its memory lock or on a file system, so each process is read
//! on a thread that can be left behind, and publishes what it has after every step.

mod calls;
mod profiler;
mod reading;
mod sampler;
mod sockets;
mod task;
mod waits;

use std::{
    sync::{Arc, Mutex, PoisonError, atomic::AtomicUsize},
    time::{Duration, Instant},
};

pub use profiler::Profiler;

use crate::{
    host::{clock, timeout::Pending},
    nccl::Communicators,
    stack::ImageCache,
    trace::{Gap, GapKind, Record, Time, threads::Thread},
};

pub const LIMIT: Duration = Duration::from_secs(5);
/// For the last look at the communicators, if the threads have used up the time.
const GRACE: Duration = Duration::from_millis(200);

/// What the readers of all processes have in common.
struct Shared {
    time: Time,
    /// Until when a thread that is runnable, and gets no CPU, is waited for.
    last_sample: Instant,
    images: Arc<ImageCache>,
    tables: sockets::Tables,
    samplers: AtomicUsize,
}

/// What has been read of one process so far.
#[derive(Default)]
struct Progress {
    threads: Vec<Thread>,
    others: Vec<Record>,
}

/// The `thread`, `socket` and `communicator` records of these processes, and a `gap` for each that
/// was not read in full. It blocks for a little over half a second, and for 5 s if a read hangs.
pub fn read(pids: &[u32]) -> Vec<Record> {
    read_with(pids, &mut Communicators::default(), LIMIT)
}

/// The same, with a reader that may have seen the communicators before.
pub fn read_with(pids: &[u32], communicators: &mut Communicators, limit: Duration) -> Vec<Record> {
    read_by(pids, Instant::now() + limit, Arc::default(), communicators)
}

pub(super) fn read_by(
    pids: &[u32],
    deadline: Instant,
    images: Arc<ImageCache>,
    communicators: &mut Communicators,
) -> Vec<Record> {
    let now = Instant::now();
    let shared = Arc::new(Shared {
        time: clock::now(),
        last_sample: now + deadline.saturating_duration_since(now) / 2,
        images,
        tables: sockets::Tables::default(),
        samplers: AtomicUsize::new(0),
    });
    let start = |pid: &u32| {
        let progress = Arc::new(Mutex::new(Progress::default()));
        let (pid, shared, theirs) = (*pid, shared.clone(), progress.clone());
        let work = Pending::start(move || reading::run(pid, &shared, &theirs));
        (pid, work, progress)
    };
    let started: Vec<_> = pids.iter().map(start).collect();

    communicators.look(pids, shared.last_sample);
    let mut records = Vec::new();
    for (pid, work, progress) in started {
        let is_late = work.by(deadline).is_none();
        let mut progress = progress.lock().unwrap_or_else(PoisonError::into_inner);
        for mut thread in progress.threads.drain(..) {
            if is_late && thread.stack.is_empty() {
                thread.unread.push("its stack: the time ran out".into());
            }
            records.push(Record::Thread(thread));
        }
        records.append(&mut progress.others);
        if is_late {
            records.push(late(Some(pid), "its threads"));
        }
    }
    let deadline = deadline.max(Instant::now() + GRACE);
    records.extend(communicators.read_by(pids, deadline, clock::now()));
    records
}

pub(super) fn gap(pid: Option<u32>, detail: impl Into<String>) -> Record {
    Record::Gap(Gap::new(clock::now(), GapKind::Unreadable, pid, detail))
}

pub(super) fn late(pid: Option<u32>, what: &str) -> Record {
    let advice = "if a file system or a driver is slow, try `ibtrace snapshot --timeout 30s`";
    gap(
        pid,
        format!("the time ran out while reading {what}; {advice}"),
    )
}
