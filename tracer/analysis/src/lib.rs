//! From records to a report. Nothing here touches the kernel or the file system, so a stored trace
//! gives the report that the live run gave.

#![allow(missing_docs, reason = "the crate has no API for other programs")]

mod diagnosis;
pub mod diff;
#[cfg(test)]
mod dump_tests;
mod dumps;
mod engine;
pub mod exported;
pub mod jobs;
#[cfg(test)]
mod layer_tests;
#[cfg(test)]
mod log_tests;
mod model;
pub mod paces;
#[cfg(test)]
mod redaction_tests;
mod report;
pub mod rules;
mod so_far;
pub mod speed;
#[cfg(test)]
mod speed_tests;
#[cfg(test)]
mod tests;
mod views;
pub mod words;

use ibtrace_record::{catalog, hash, trace};
use model::{Job, process::Process};
pub use model::{
    benign, graphs,
    operation::{Lane, Operation},
    queue_pair::transition,
    series::{Sample, is_port_error},
};
#[cfg(test)]
use redaction_tests::keeps_the_report as cross_check;
pub use report::{Bandwidth, CoverageGap, ProcessSummary, RankStatus, Report, Traffic, Verdict};
pub use so_far::{RankNow, Whereabouts};
use trace::{Family, GapKind, Mode, Record, Time, threads::Stall};
use views::{
    hang,
    log::Logs,
    ranks::{self, Rank},
};

/// A port that the job has opened, and what all its users have sent and lost through it.
#[derive(Clone, Copy, Debug)]
pub struct PortSeries<'a> {
    pub host: &'a str,
    pub device: &'a str,
    pub port: u8,
    /// `ACTIVE`, `DOWN` and so on.
    pub state: Option<&'a str>,
    pub rate_mbps: Option<u64>,
    /// Whether it has counters of bytes. Some drivers count only packets.
    pub counts_bytes: bool,
    /// Cumulative, and never empty. Nothing has changed between the last and the latest reading.
    pub samples: &'a [Sample],
}

#[derive(Default)]
pub struct Analysis {
    job: Job,
    logs: Logs,
    dumps: dumps::Joiner,
    /// Whether the latest header is that of a log.
    is_in_log: bool,
    /// The ranks as of a count of roster changes.
    ranks: (u64, Vec<Option<Rank>>),
}

impl Analysis {
    pub fn feed(&mut self, record: Record) {
        self.feed_without_eviction(record);
        self.job.evict_if_due();
    }

    /// For those who go by the indices of processes.
    fn feed_without_eviction(&mut self, record: Record) {
        if let Record::Header(header) = &record {
            self.is_in_log = header.mode == Mode::Log;
        }
        let Some(record) = self.dumps.take(&mut self.job, record) else {
            return;
        };
        match record {
            Record::Log(line) => self.logs.feed(line),
            Record::Header(_) if self.is_in_log => {}
            Record::Gap(gap) if self.is_in_log && gap.kind == GapKind::CutOff => {
                self.logs.note_damage(gap.detail)
            }
            record => self.job.feed(record),
        }
    }

    /// The rank of a running process, as far as the records so far tell.
    pub fn rank_of(&mut self, pid: u32) -> Option<u32> {
        if self.ranks.0 != self.job.roster_changes {
            self.ranks = (self.job.roster_changes, ranks::assign(&self.job));
        }
        Some(self.ranks.1.get(self.job.running(pid)?)?.as_ref()?.rank)
    }

    /// The polls that have answered "not ready" for too long by `now`, and have not been announced.
    pub fn overdue_polls(&self, now: Time) -> Vec<Stall> {
        hang::overdue_polls(&self.job, now)
    }

    /// The running processes that have a traced library or a rank's variable, and their descendants,
    /// for which they may wait. The ranks come first.
    pub fn traced_pids(&self) -> Vec<u32> {
        let job = &self.job;
        let is_traced = |it: &Process| !it.libraries.is_empty() || has_rank(it);
        let is_below = |process: &Process| {
            let mut above = process
                .facts
                .ancestors
                .iter()
                .filter_map(|pid| job.running(*pid));
            above.any(|index| is_traced(&job.processes[index]))
        };
        let traced = job
            .running_processes()
            .filter(|it| is_traced(it) || is_below(it));
        let key = |it: &Process| (it.calls == 0, it.facts.ancestors.len(), it.facts.pid);
        let mut traced: Vec<_> = traced.map(key).collect();
        traced.sort_unstable();
        traced.into_iter().map(|(.., pid)| pid).collect()
    }

    /// The running processes that had NCCL before they were traced, each with the handles of the
    /// communicators that its calls have named.
    pub fn found_running(&self) -> Vec<(u32, Vec<u64>)> {
        let gaps = self.job.sources.last().into_iter().flat_map(|it| &it.gaps);
        let late = gaps.filter(|(gap, _)| gap.kind == GapKind::LateAttach);
        let processes = late.filter_map(|(_, index)| self.job.processes.get((*index)?));
        let running = processes.filter(|it| it.until().is_none());
        let with_nccl = running.filter(|it| it.library(Family::Nccl).is_some());
        let handles = with_nccl.map(|process| {
            let ends = process.work.communicators.all.values();
            let handles = ends.map(|end| end.handle).filter(|handle| *handle != 0);
            (process.facts.pid, handles.collect())
        });
        handles.collect()
    }

    /// When a running process that has NCCL last enqueued anything, or else began. Without any, the
    /// ranks of a job on the CPU count.
    pub fn last_enqueue(&self) -> Option<Time> {
        let latest = |counts: fn(&Process) -> bool| {
            let running = self.job.running_processes().filter(|it| counts(it));
            running
                .map(|it| it.progress.nccl.unwrap_or(it.facts.time))
                .max()
        };
        latest(|it| it.library(Family::Nccl).is_some()).or_else(|| latest(has_rank))
    }

    /// The ports of every trace, in the order of the traces and then of their names.
    pub fn ports(&self) -> Vec<PortSeries<'_>> {
        let ports = self.job.sources.iter().flat_map(|source| {
            let all = source
                .host
                .counters
                .values()
                .zip(source.host.series.values());
            all.map(|(latest, series)| PortSeries {
                host: &source.header.host,
                device: &latest.device,
                port: latest.port,
                state: latest.state.as_deref(),
                rate_mbps: latest.rate_mbps,
                counts_bytes: latest.sent_bytes.is_some(),
                samples: series.samples(),
            })
        });
        ports.collect()
    }

    /// How many processes it remembers, gaps of the first trace and queue pairs of the first process.
    #[cfg(any(test, feature = "testing"))]
    pub fn remembered(&self) -> [usize; 3] {
        [
            self.job.processes.len(),
            self.job.sources[0].gaps.len(),
            self.job.processes[0].verbs.queue_pairs.len(),
        ]
    }

    pub fn report(&self) -> Report {
        Report::new(&self.job, &self.logs)
    }
}

/// Whether PyTorch's launcher has numbered it.
fn has_rank(process: &Process) -> bool {
    process.facts.env.contains_key("RANK")
}
