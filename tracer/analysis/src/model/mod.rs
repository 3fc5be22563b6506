//! The job as rebuilt from its records: hosts, processes, and the objects that they made.

pub mod benign;
pub mod clocks;
pub mod communicator;
pub mod communicators;
pub mod device;
pub mod dumped;
pub mod environment;
mod eviction;
pub mod failures;
pub mod found;
pub mod gpu_memory;
pub mod graphs;
pub mod lives;
pub mod objects;
pub mod operation;
pub mod pace;
pub mod process;
pub mod profiles;
pub mod progress;
pub mod queue_pair;
pub mod reading;
pub mod regions;
pub mod rendezvous;
pub mod series;
pub mod spans;
pub mod streams;
pub mod survival;
pub mod work;
pub mod xid;

use std::{rc::Rc, time::Duration};

use environment::Host;
use process::Process;

use crate::{
    hash::HashMap,
    trace::{self, End, Family, Gap, Header, Record, Time, threads::DEFAULT_STALL},
};

/// One trace.
pub struct Source {
    pub header: Header,
    pub end: Option<End>,
    /// The time of its latest call.
    pub latest: Time,
    /// Each with the index of the process that it concerns, if that has a record.
    pub gaps: Vec<(Gap, Option<usize>)>,
    pub host: Host,
    /// The index of its first process.
    first_process: usize,
    pub evicted: eviction::Evicted,
}

impl Source {
    /// How long a call may take before it counts as stalled.
    pub fn stall(&self) -> Duration {
        self.header
            .stall_ns
            .map_or(DEFAULT_STALL, Duration::from_nanos)
    }

    /// When the trace ends.
    pub fn until(&self) -> Time {
        self.end.as_ref().map_or(self.latest, |end| end.time)
    }
}

#[derive(Default)]
pub struct Job {
    pub sources: Vec<Source>,
    pub processes: Vec<Process>,
    /// The processes of the trace being read that have not exited, by pid.
    running: HashMap<u32, usize>,
    /// Counts the changes that can alter who holds which rank.
    pub roster_changes: u64,
}

impl Job {
    pub fn feed(&mut self, record: Record) {
        if let Record::Header(header) = record {
            self.running.clear();
            return self.sources.push(Source {
                latest: header.time,
                header,
                end: None,
                gaps: Vec::new(),
                host: Host::default(),
                first_process: self.processes.len(),
                evicted: Default::default(),
            });
        }
        let Some(source) = self.sources.last_mut() else {
            return;
        };
        match record {
            Record::Process(facts) => drop(self.start(facts)),
            Record::Library(library) => self.process(library.pid).add_library(library),
            Record::Port(port) => self.process(port.pid).add_port(port),
            Record::Memory(memory) => self.process(memory.pid).add_memory(memory),
            Record::Completion(completion) => {
                self.process(completion.pid).add_completion(completion)
            }
            Record::Connection(connection) => self
                .process(connection.pid)
                .rendezvous
                .add_connection(connection),
            Record::QueuePair(found) => {
                self.process(found.pid).add_existing(&found);
                self.roster_changes += 1;
            }
            // Like a record of an unknown type, a call of an unknown library is skipped.
            Record::Call(call) if call.family() == Family::Other => {}
            Record::Stall(stall) if stall.call.family() == Family::Other => {}
            Record::Call(call) => {
                source.latest = source.latest.max(call.end());
                let host_has_rdma = !source.header.rdma_devices.is_empty();
                self.update(call.pid, |process| process.add_call(call, host_has_rdma));
            }
            Record::Exit(exit) => {
                if let Some(index) = self.running.remove(&exit.pid) {
                    self.processes[index].exit = Some(exit);
                }
            }
            Record::Gap(gap) => {
                let index = gap.pid.and_then(|pid| self.running.get(&pid).copied());
                source.gaps.push((gap, index));
            }
            Record::End(end) => source.end = Some(end),
            Record::Allowance(allowance) => {
                let process = self.process(allowance.pid);
                process.environment.allowance = Some(allowance.into());
            }
            Record::Network(network) => {
                let process = self.process(network.pid);
                process.environment.network = Some(Rc::new(network));
            }
            Record::Hardware(hardware) => source.host.hardware = hardware,
            Record::Counters(counters) => source.host.add_counters(counters),
            Record::Retransmits(counts) => self.process(counts.pid).add_retransmits(&counts),
            Record::Gpu(gpu) => self.process(gpu.pid).add_gpu(gpu),
            Record::Trial(trial) if let Some(gap) = trial.as_untried() => {
                source.gaps.push((gap, None))
            }
            Record::Trial(trial) => source.host.add_trial(trial),
            Record::Stall(stall) => {
                source.latest = source.latest.max(stall.time);
                self.update(stall.pid, |process| process.add_stall(stall.call));
            }
            Record::Thread(thread) => {
                source.latest = source.latest.max(thread.time);
                self.show_to_ancestors(&thread);
                self.process(thread.pid).add_thread(thread);
                self.roster_changes += 1;
            }
            Record::Socket(socket) => self.process(socket.pid).reading.add_socket(socket),
            Record::Profile(profile) => self.process(profile.pid).profiles.add(profile),
            Record::ProxySpan(span) => drop(self.process(span.pid).work.communicators.time(&span)),
            Record::Omitted(omitted) => {
                let process = self.process(omitted.pid);
                process.overwritten = process.overwritten.max(Some(omitted.time));
                process.work.communicators.omit(&omitted);
            }
            Record::Communicator(state) => {
                source.latest = source.latest.max(state.time);
                self.update(state.pid, |process| process.add_communicator(*state));
            }
            Record::Header(_) | Record::Finding(_) | Record::Resolved(_) | Record::Log(_) => {}
        }
    }

    pub fn running(&self, pid: u32) -> Option<usize> {
        self.running.get(&pid).copied()
    }

    pub fn running_processes(&self) -> impl Iterator<Item = &Process> {
        self.running.values().map(|index| &self.processes[*index])
    }

    pub fn host(&self, process: &Process) -> &str {
        &self.sources[process.source].header.host
    }

    /// Whether the two processes' times come from one clock.
    pub fn same_host(&self, a: &Process, b: &Process) -> bool {
        self.host(a) == self.host(b)
    }

    fn start(&mut self, facts: trace::Process) -> usize {
        let index = self.processes.len();
        if let Some(earlier) = self.running.insert(facts.pid, index) {
            self.processes[earlier].replaced = Some(facts.time);
        }
        self.processes
            .push(Process::new(self.sources.len() - 1, facts));
        index
    }

    /// The program that a fork server's worker has started lies three generations below its rank.
    fn show_to_ancestors(&mut self, thread: &trace::threads::Thread) {
        let ancestors = self.process(thread.pid).facts.ancestors.clone();
        for pid in ancestors.iter().take(3) {
            if let Some(index) = self.running(*pid) {
                (self.processes[index].reading).add_descendant(ancestors[0], thread);
            }
        }
    }

    /// Makes a change that may alter which rank a process is.
    fn update(&mut self, pid: u32, change: impl FnOnce(&mut Process)) {
        let process = self.process(pid);
        let before = (process.involvement, process.membership);
        change(process);
        self.roster_changes += u64::from((process.involvement, process.membership) != before);
    }

    /// A filtered or damaged trace may lack the `process` record.
    fn process(&mut self, pid: u32) -> &mut Process {
        let index = self.running(pid).unwrap_or_else(|| {
            self.start(trace::Process {
                pid,
                ..Default::default()
            })
        });
        &mut self.processes[index]
    }
}
