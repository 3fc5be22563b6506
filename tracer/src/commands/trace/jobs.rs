//! The jobs of a live run. Only `--all` has more than one.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{sinks::Sinks, stalls::Stalls};
use crate::{
    analysis::{
        Analysis, Report,
        diff::Recording,
        jobs::{Id, Sink},
    },
    capture::{Capture, threads::Profiler},
    commands::export::Watch,
    trace::{Record, Time},
};

const LONGEST_TICK: Duration = Duration::from_secs(1);
/// The least time between two readings of the host. A job that has ended waits for longer than this.
const HOST_INTERVAL: Duration = Duration::from_secs(2);

/// What a live run holds for each job.
#[derive(Default)]
pub struct LiveJob {
    pub analysis: Analysis,
    pub watch: Watch,
}

impl Sink for LiveJob {
    fn feed(&mut self, record: Record) {
        self.watch.note(&record);
        self.analysis.feed(record);
    }

    fn absorb(&mut self, part: Self) {
        self.watch.absorb(part.watch);
    }
}

/// The sinks, as one job sees them.
pub struct JobSinks<'a> {
    sinks: &'a mut Sinks,
    id: Id,
    /// Stands in once the job has been joined to another.
    nothing: Analysis,
}

impl JobSinks<'_> {
    pub fn analysis(&self) -> &Analysis {
        let job = self.sinks.jobs.get(self.id);
        job.map_or(&self.nothing, |job| &job.sink.analysis)
    }

    /// The report on the records so far.
    pub fn report(&self) -> Report {
        let recorded = self.sinks.recording.as_ref().map(Recording::report);
        recorded.unwrap_or_else(|| self.analysis().report())
    }

    pub fn take(&mut self, records: Vec<Record>) {
        self.sinks.take(records);
    }

    pub fn progress(&self, message: String) {
        let name = self.sinks.jobs.get(self.id).and_then(|job| job.name());
        let start = name.map(|name| format!("{name}: "));
        self.sinks.progress(start.unwrap_or_default() + &message);
    }
}

/// Looks at each job by itself, so that a busy one does not hide the silence of another.
pub struct Patrol {
    limit: Duration,
    /// When `tick` is to be called next.
    pub due: Instant,
    stalls: BTreeMap<Id, Stalls>,
    /// The turnover of jobs at the last reading of the host, unless there has been a stall since.
    read_at: Option<u64>,
    next_reading: Instant,
    profiler: Profiler,
}

impl Patrol {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            due: Instant::now(),
            stalls: BTreeMap::new(),
            read_at: Some(0),
            next_reading: Instant::now(),
            profiler: Profiler::default(),
        }
    }

    /// The sinks have had the records of all that happened until `now`.
    pub fn tick(&mut self, capture: &mut Capture, sinks: &mut Sinks, now: Time) {
        let mut stalled = BTreeMap::<_, Vec<_>>::new();
        for record in capture.stalled(now, self.limit) {
            self.read_at.take_if(|_| matches!(record, Record::Stall(_)));
            let id = record.pid().and_then(|pid| sinks.jobs.id_of(pid));
            stalled.entry(id).or_default().push(record);
        }
        sinks.take(stalled.remove(&None).unwrap_or_default());
        self.read_host(capture, sinks);
        let jobs = sinks.jobs.ids().into_iter();
        let jobs = jobs.filter_map(|id| sinks.jobs.get(id));
        let at_work = jobs.flat_map(|job| job.sink.analysis.at_work(now));
        sinks.take(self.profiler.sample(at_work.collect()));

        self.stalls.retain(|id, _| sinks.jobs.get(*id).is_some());
        self.due = Instant::now() + LONGEST_TICK;
        // A reading of threads holds the tables of every library, so the jobs take turns.
        let mut may_read = !self.stalls.values().any(Stalls::is_reading);
        for id in sinks.jobs.ids() {
            let stalls = (self.stalls.entry(id)).or_insert_with(|| Stalls::new(self.limit));
            let (own, nothing) = (stalled.remove(&Some(id)), Analysis::default());
            let mut sinks = JobSinks { sinks, id, nothing };
            let is_its_turn = may_read || stalls.is_reading();
            stalls.tick(own.unwrap_or_default(), &mut sinks, now, is_its_turn);
            may_read &= !stalls.is_reading();
            self.due = self.due.min(stalls.due);
        }
    }

    pub fn is_worth_waiting_for(&self) -> bool {
        self.stalls.values().any(Stalls::is_worth_waiting_for)
    }

    /// Other traces have the counters and the kernel's lines at their end, which `--all` may never reach.
    fn read_host(&mut self, capture: &mut Capture, sinks: &mut Sinks) {
        let turnover = Some(sinks.jobs.turnover);
        if sinks.jobs.is_whole_host()
            && self.read_at != turnover
            && Instant::now() >= self.next_reading
        {
            sinks.take(capture.read_host());
            (self.read_at, self.next_reading) = (turnover, Instant::now() + HOST_INTERVAL);
        }
    }
}
