//! What the live views and the exports ask about the speed of each rank.

use std::{collections::BTreeMap, time::Duration};

pub use crate::model::pace::{Mark, value_at};
use crate::{
    Analysis,
    trace::Time,
    views::{ranks, slow::cause},
};

/// A rank that has been silent for longer is not sampled.
const AT_WORK: Duration = Duration::from_secs(20);

/// A process that has enqueued collectives, sends or receives.
#[derive(Clone, Debug)]
pub struct RankPace {
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub is_running: bool,
    /// The share of its samples at each place, such as `` `load_batch` (train.py:22) ``. Empty if they are few.
    pub places: BTreeMap<String, f64>,
    /// In order of time, and never empty. The last has the totals so far. A wait counts once it has ended.
    pub marks: Vec<Mark>,
}

impl Analysis {
    pub fn paces(&self) -> Vec<RankPace> {
        let job = &self.job;
        let all = job.processes.iter().zip(ranks::assign(job));
        let paces = all.map(|(process, rank)| RankPace {
            host: job.host(process).into(),
            pid: process.facts.pid,
            rank: rank.map(|it| it.rank),
            is_running: process.until().is_none(),
            places: cause::shares(&process.profiles),
            marks: process.work.pace.marks(),
        });
        paces.filter(|it| !it.marks.is_empty()).collect()
    }

    /// The running ranks that have lately enqueued or waited, each with the thread that runs its steps.
    pub fn at_work(&self, now: Time) -> Vec<(u32, u32)> {
        let threads = self.job.running_processes().filter_map(|process| {
            let (pace, pid) = (&process.work.pace, process.facts.pid);
            let is_at_work = pace.total().operations > 0 && now.since(pace.total().time) < AT_WORK;
            is_at_work.then_some((pid, pace.waiter.unwrap_or(pid)))
        });
        let mut threads: Vec<_> = threads.collect();
        threads.sort_unstable();
        threads
    }
}
