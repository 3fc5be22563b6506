//! One job, and its share of what is recorded about its host.

use std::{collections::BTreeMap, time::Duration};

use super::{LINGER, ties::Ties};
use crate::{
    Analysis, Report,
    diff::Recording,
    trace::{Family, GapKind, Record, Time, environment::Counters},
};

/// More than a host has ports, and than the parts that a job is known by.
const MAX_PORTS: usize = 1024;
const MAX_NAMES: usize = 4096;

/// A container's start-up checks may fail by design, long before the trainer has loaded its libraries.
const STARTING: Duration = Duration::from_secs(120);

/// What takes the records of one job.
pub trait Sink: Default {
    fn feed(&mut self, record: Record);

    /// It has been given all the records of `part` too, which turned out to be of the same job.
    fn absorb(&mut self, _part: Self) {}
}

impl Sink for Analysis {
    fn feed(&mut self, record: Record) {
        self.feed(record);
    }
}

impl Sink for Recording {
    fn feed(&mut self, record: Record) {
        self.feed(record);
    }
}

#[derive(Default)]
pub struct Job<S> {
    pub sink: S,
    /// Its own, and then those of the jobs that it was joined with. A plain trace's job has none.
    names: Vec<String>,
    /// When it began and was last heard of in the latest of its traces.
    pub(super) began: Time,
    pub(super) latest: Time,
    /// The same in any trace.
    first: Time,
    latest_elsewhere: Time,
    /// How many of its processes run.
    pub(super) running: usize,
    /// Whether it has done more than load a library.
    pub(super) is_active: bool,
    /// Whether it is a Slurm job or a pod, and whether it has called libibverbs or NCCL.
    is_scheduled: bool,
    has_communicated: bool,
    pub(super) ties: Ties,
    /// All its records, for as long as there is room, so that they can be played into another job.
    pub(super) held: Option<Vec<Record>>,
    pub(super) weight: usize,
    has_hardware: bool,
    /// The first reading of each port that was in use before it began.
    baselines: BTreeMap<(String, u8), Counters>,
}

impl Job<Analysis> {
    pub fn report(&self) -> Report {
        self.sink.report().of_job(self.name())
    }
}

/// About how many calls take as much memory.
fn weight(record: &Record) -> usize {
    match record {
        Record::Call(call) if call.error.is_none() => 1,
        Record::Counters(_) | Record::Retransmits(_) | Record::Gpu(_) => 2,
        Record::Process(it) => {
            let words = it.env.iter().flat_map(<[_; 2]>::from).chain(&it.command);
            1 + words.map(|word| word.len() + 32).sum::<usize>() / 512
        }
        _ => 16,
    }
}

impl<S: Sink> Job<S> {
    pub(super) fn holding() -> Self {
        Self {
            held: Some(Vec::new()),
            ..Self::default()
        }
    }

    pub(super) fn new(name: String, time: Time) -> Self {
        Self {
            names: vec![name],
            began: time,
            first: time,
            latest: time,
            ..Self::holding()
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.names.first().map(String::as_str)
    }

    /// `17` stands for `slurm-17`, and a pid or a pod's UID likewise.
    pub(super) fn is_called(&self, wanted: &str) -> bool {
        let is_it = |name: &String| name.split_once('-').is_some_and(|(_, id)| id == wanted);
        self.names.iter().any(|name| name == wanted || is_it(name))
    }

    /// Says by how much that has added to what is held.
    pub(super) fn feed(&mut self, record: Record) -> usize {
        // A job whose cgroup has a SLUID is better known by its number.
        if let Record::Process(process) = &record
            && let Some(id) = process.job.as_ref().and(process.env.get("SLURM_JOB_ID"))
            && self.name().is_some_and(|name| name.starts_with("slurm-s"))
        {
            self.add_name(format!("slurm-{id}"));
        }
        self.is_scheduled |= matches!(&record, Record::Process(it) if it.job.is_some());
        self.has_communicated = self.has_communicated
            || matches!(&record, Record::Call(it) if matches!(it.family(), Family::Verbs | Family::Nccl));
        self.has_hardware |= matches!(record, Record::Hardware(_));
        self.is_active = self.is_active
            || match &record {
                Record::Process(_) | Record::Library(_) => false,
                Record::Exit(exit) => !exit.status.is_success(),
                other => other.pid().is_some(),
            };
        let added = self.held.as_mut().map_or(0, |held| {
            held.push(record.clone());
            weight(&record)
        });
        self.weight += added;
        self.sink.feed(record);
        added
    }

    /// Stops holding its records, and gives their weight.
    pub(super) fn release(&mut self) -> usize {
        self.held = None;
        std::mem::take(&mut self.weight)
    }

    pub(super) fn is_over(&self, now: Time) -> bool {
        let is_starting = self.is_scheduled && !self.has_communicated;
        self.running == 0 && now.since(self.latest) > if is_starting { STARTING } else { LINGER }
    }

    /// Whether it ran at the same time as a job of another trace. Their clocks may differ by a little.
    pub(super) fn is_alongside(&self, other: &Self) -> bool {
        let last = other.latest.max(other.latest_elsewhere);
        self.first.since(last) <= LINGER && other.first.since(self.latest) <= LINGER
    }

    /// `is_here` says that both are of the trace being read.
    pub(super) fn absorb(&mut self, part: Self, is_here: bool) {
        if is_here {
            self.running += part.running;
            self.latest = self.latest.max(part.latest);
            self.began = self.began.min(part.began);
        } else {
            self.latest_elsewhere = self.latest_elsewhere.max(self.latest);
            (self.running, self.latest, self.began) = (part.running, part.latest, part.began);
            (self.has_hardware, self.baselines) = (part.has_hardware, part.baselines);
        }
        self.first = self.first.min(part.first);
        part.names.into_iter().for_each(|name| self.add_name(name));
        self.sink.absorb(part.sink);
    }

    fn add_name(&mut self, name: String) {
        if self.names.len() < MAX_NAMES && !self.names.contains(&name) {
            self.names.push(name);
        }
    }

    /// What it is to be told of a record about its host.
    pub(super) fn share_of(&mut self, record: &Record, is_open: bool) -> Option<Record> {
        match record {
            Record::Hardware(hardware) if !is_open => {
                let mut hardware = (!self.has_hardware).then(|| hardware.clone())?;
                if let Some(lines) = &mut hardware.kernel_lines {
                    lines.retain(|line| line.time <= self.latest);
                }
                Some(Record::Hardware(hardware))
            }
            Record::Gap(gap) if gap.kind == GapKind::CutOff => {
                (self.running > 0 || gap.time < self.latest).then(|| record.clone())
            }
            Record::Counters(counters) if counters.since < self.began => {
                self.since_start(counters).map(Record::Counters)
            }
            _ => Some(record.clone()),
        }
    }

    /// What a port lost in the time of an earlier job is no evidence about this one.
    fn since_start(&mut self, counters: &Counters) -> Option<Counters> {
        let port = (counters.device.clone(), counters.port);
        let Some(first) = self.baselines.get(&port) else {
            if self.baselines.len() < MAX_PORTS {
                self.baselines.insert(port, counters.clone());
            }
            return None;
        };
        let mut own = counters.clone();
        own.since = first.time;
        own.changes.retain(|name, change| {
            *change = change.saturating_sub(first.changes.get(name).copied().unwrap_or(0));
            *change > 0
        });
        own.bursts.retain(|name, burst| {
            burst.rise = burst.rise.min(own.changes.get(name).copied().unwrap_or(0));
            burst.rise > 0
        });
        let less = |total: Option<u64>, before: Option<u64>| total?.checked_sub(before?);
        own.sent_packets = less(own.sent_packets, first.sent_packets);
        own.received_packets = less(own.received_packets, first.received_packets);
        own.sent_bytes = less(own.sent_bytes, first.sent_bytes);
        own.received_bytes = less(own.received_bytes, first.received_bytes);
        Some(own)
    }
}
