//! One reading of a running job: its processes, their threads, libraries and environment.

mod facts;
mod last_warning;
mod parallel_reads;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use facts::Facts;
use parallel_reads::ParallelReads;

use super::{
    follow::{MAX_ANCESTORS, inventory::Inventory},
    nccl::Communicators,
    nvml::{Gpus, Subject},
    stack::ImageCache,
    threads::{self, gap},
};
use crate::{
    host::{clock, hardware, process, timeout::Pending},
    trace::{Process, Record},
};

/// The readers inherit it. The threads of a stuck job often spin on every CPU.
const NICENESS: i32 = -10;
const MAX_PROCESSES: usize = 512;

struct TargetProcess {
    pid: u32,
    /// The thread through which it is read.
    tid: u32,
    ancestors: Vec<u32>,
}

/// The records of these processes and their descendants, as far as they can be read within `limit`.
pub fn take(pids: &[u32], limit: Duration) -> Vec<Record> {
    let deadline = Instant::now() + limit;
    super::allow_many_descriptors();
    // SAFETY: it takes plain numbers. If it is refused, the readings only take longer.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS) };
    let mut processes = processes(pids);
    let mut gaps = Vec::new();
    if processes.len() > MAX_PROCESSES {
        let detail = format!(
            "of {} processes, the {MAX_PROCESSES} nearest to the target were read; name the ranks with -p",
            processes.len()
        );
        gaps.push(gap(None, detail));
        processes.truncate(MAX_PROCESSES);
    }
    let images = Arc::<ImageCache>::default();
    let mut threads = Vec::new();
    let mut records = ParallelReads::gather(deadline, |reads| {
        reads.start(None, "the GPUs, their driver and the PCI bus", || {
            vec![Record::Hardware(hardware::read())]
        });
        start_libraries(&reads, &processes, images.clone());
        let facts = Arc::<Facts>::default();
        for target in &processes {
            let (pid, tid, ancestors) = (target.pid, target.tid, target.ancestors.clone());
            reads.start(Some(pid), "its command and variables", move || {
                vec![Record::Process(process::describe(pid, tid, ancestors))]
            });
            facts.start(&reads, pid, tid, limit / 3);
        }
        let pids: Vec<_> = processes.iter().map(|target| target.pid).collect();
        let subject = Subject::Processes(pids.clone());
        reads.start(None, "the GPUs' clocks", move || {
            Gpus::read_once(&subject, deadline - limit / 4)
        });
        let mut communicators = Communicators::default();
        threads = threads::read_by(&pids, deadline, images, &mut communicators);
        watch::prolong(&mut threads, &mut communicators, deadline);
    });
    records.extend(undescribed(processes, &records));
    records.extend(threads.into_iter().chain(gaps));
    records.sort_by_key(sort_key);
    records
}

/// The targets, and then their descendants by generation. ibtrace itself is left out.
fn processes(targets: &[u32]) -> Vec<TargetProcess> {
    let children = process::children();
    let mut seen = BTreeSet::from([std::process::id()]);
    let mut pids: Vec<u32> = targets
        .iter()
        .copied()
        .filter(|pid| seen.insert(*pid))
        .collect();
    let (mut parents, mut next) = (BTreeMap::new(), 0);
    while let Some(parent) = pids.get(next).copied() {
        for child in children.get(&parent).into_iter().flatten() {
            parents.insert(*child, parent);
            pids.extend(seen.insert(*child).then_some(child));
        }
        next += 1;
    }
    let target = |pid| {
        let ancestors = std::iter::successors(parents.get(&pid), |parent| parents.get(parent));
        Some(TargetProcess {
            pid,
            tid: process::live_thread(pid, None)?,
            ancestors: ancestors.copied().take(MAX_ANCESTORS).collect(),
        })
    };
    pids.into_iter().filter_map(target).collect()
}

/// One thread reads the libraries of all, so that each file is parsed once.
fn start_libraries(reads: &ParallelReads, processes: &[TargetProcess], images: Arc<ImageCache>) {
    let expect = |it: &TargetProcess| (it.pid, it.tid, reads.expect(Some(it.pid), "its libraries"));
    let (queue, reads): (Vec<_>, _) = (processes.iter().map(expect).collect(), reads.clone());
    Pending::start(move || {
        let mut inventory = Inventory::new();
        for (pid, tid, expected) in queue {
            let (libraries, images) = (inventory.libraries(pid, tid), images.clone());
            expected.complete(libraries.clone());
            reads.start(Some(pid), "NCCL's last warning", move || {
                last_warning::read(tid, &libraries, &images)
            });
        }
    });
}

/// A bare `process` record for each whose memory did not answer.
fn undescribed(mut processes: Vec<TargetProcess>, records: &[Record]) -> Vec<Record> {
    for record in records {
        if let Record::Process(process) = record {
            processes.retain(|target| target.pid != process.pid);
        }
    }
    let bare = |target: TargetProcess| {
        Record::Process(Process {
            time: clock::now(),
            pid: target.pid,
            ppid: target.ancestors.first().copied().unwrap_or(0),
            ancestors: target.ancestors,
            ..Process::default()
        })
    };
    processes.into_iter().map(bare).collect()
}

/// The `process` records come first and the warnings after all threads, since ranks are told from all of them together.
fn sort_key(record: &Record) -> (u8, Option<u32>, u8) {
    let kind = match record {
        Record::Process(it) => return (0, Some(it.pid), 0),
        Record::Allowance(_) => 1,
        Record::Network(_) | Record::Gpu(_) => 2,
        Record::Port(_) => 3,
        Record::QueuePair(_) => 4,
        Record::Thread(_) => 5,
        Record::Socket(_) => 6,
        Record::Communicator(_) => 7,
        Record::Log(it) => return (2, it.origin.pid, 0),
        Record::Gap(it) => return (3, it.pid, 0),
        Record::Counters(_) => return (2, None, 0),
        _ => 0,
    };
    (1, record.pid(), kind)
}
