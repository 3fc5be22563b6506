//! The report: the findings, the verdict, and what was not seen.

mod attempts;
mod bandwidth;
mod completion;
mod dumps;
mod gaps;
mod headline;
mod last_warnings;
mod log;
mod notes;
mod rank_status;
mod standstill;
mod traffic;

use std::collections::HashSet;

pub use bandwidth::Bandwidth;
pub use gaps::CoverageGap;
pub use headline::Headline;
pub use rank_status::RankStatus;
use serde::Serialize;
pub use traffic::Traffic;

use crate::{
    model::{Job, process::Involvement},
    rules,
    trace::{Finding, GapKind, Mode, Status, Who},
    views::{log::Logs, ranks},
    words::counted,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    Diverged,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// In a trace of `--all`: the job that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    pub verdict: Verdict,
    pub summary: String,
    #[serde(flatten)]
    pub headline: Headline,
    /// The root cause first.
    pub findings: Vec<Finding>,
    /// In a hang or a snapshot: what the ranks are doing, with equal ones folded.
    #[serde(rename = "whereabouts")]
    pub rank_status: Vec<RankStatus>,
    pub communicators: Vec<Traffic>,
    /// Of the collectives whose time over the network is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bandwidth: Vec<Bandwidth>,
    pub gaps: Vec<CoverageGap>,
    /// What is worth knowing and is no fault.
    pub notes: Vec<String>,
    /// The processes that made traced calls.
    pub processes: Vec<ProcessSummary>,
}

#[derive(Debug, Serialize)]
pub struct ProcessSummary {
    #[serde(flatten)]
    pub who: Who,
    pub rank_source: Option<&'static str>,
    pub command: Vec<String>,
    /// Of libibverbs, libcuda and NCCL.
    pub calls: u64,
    pub socket_calls: u64,
    pub exit: Option<Status>,
    /// Whether the others still keep waiting for it.
    #[serde(skip)]
    pub is_late: bool,
}

impl Report {
    pub(crate) fn new(job: &Job, logs: &Logs) -> Self {
        let ranks = ranks::assign(job);
        let who: Vec<Who> = (job.processes.iter().zip(&ranks))
            .map(|(process, rank)| Who {
                rank: rank.map(|rank| rank.rank),
                pid: Some(process.facts.pid).filter(|pid| *pid != 0),
                host: job.host(process).into(),
            })
            .collect();
        let log = logs.view();
        let attempts::Judgement {
            view,
            blockers,
            findings,
            notes: asides,
            mut gaps,
        } = attempts::judge(job, &who, &log);
        let rank_status = rank_status::fold(&view, &blockers);
        let communicators = traffic::collect(&view, &view.hang.groups);
        let (log_notes, log_gaps) = log::remarks(&log, logs.dropped, &findings);
        gaps.extend(log_gaps);
        let still = view.late_ranks().iter().filter(|it| !it.has_ended);
        let late: HashSet<_> = still.flat_map(|it| &it.late).map(|it| it.index).collect();
        let processes: Vec<_> = (job.processes.iter().zip(who.clone()).zip(ranks).enumerate())
            .filter(|(_, ((process, _), _))| process.involvement != Involvement::None)
            .map(|(index, ((process, who), rank))| ProcessSummary {
                is_late: late.contains(&index),
                who,
                rank_source: rank.map(|rank| rank.rank_source),
                command: process.facts.command.clone(),
                calls: process.calls,
                socket_calls: process.socket_calls,
                exit: process.exit.as_ref().map(|exit| exit.status),
            })
            .collect();

        let sum = |count: fn(&ProcessSummary) -> u64| {
            processes.iter().map(count).fold(0, u64::saturating_add)
        };
        let (calls, socket_calls) = (
            sum(|process| process.calls),
            sum(|process| process.socket_calls),
        );
        let seen = format!(
            "{} in {}",
            counted(calls, "call"),
            counted(
                processes.iter().filter(|process| process.calls > 0).count() as u64,
                "process"
            )
        );
        let trials: Vec<_> = job
            .sources
            .iter()
            .flat_map(|source| &source.host.trials)
            .collect();
        let read = job
            .processes
            .iter()
            .filter(|it| !it.reading.threads.is_empty());
        let read = read.count() as u64;
        let is_check = calls == 0
            && job
                .sources
                .iter()
                .any(|source| source.header.mode == Mode::Check);
        let has_dumps = (job.sources.iter()).any(|source| source.header.mode == Mode::Dump);
        let seen = match (calls, logs.lines) {
            _ if is_check => format!(
                "this host's configuration and {}",
                counted(trials.len() as u64, "trial")
            ),
            (0, _) if read > 0 => format!("the threads of {}", counted(read, "process")),
            (0, lines) if has_dumps => {
                let ranks = counted(processes.len() as u64, "rank");
                let lines =
                    (lines > 0).then(|| format!(" and {}", counted(lines, "recognised line")));
                let whose = (!processes.is_empty()).then(|| format!(" of {ranks}"));
                format!(
                    "the dumps{}{}",
                    whose.unwrap_or_default(),
                    lines.unwrap_or_default()
                )
            }
            (0, 0) => counted(socket_calls, "socket call"),
            (_, 0) => seen,
            (0, lines) => counted(lines, "recognised line"),
            (_, lines) => format!("{seen} and {}", counted(lines, "recognised line")),
        };
        let has_gap = gaps.iter().any(|gap| gap.decisive);
        // Why a run without findings cannot be called healthy.
        let doubt = if is_check && trials.is_empty() && !has_gap {
            Some("no fault found, but there was no RDMA port or GPU to test".into())
        } else if is_check {
            has_gap.then(|| format!("no fault found in {seen}, but not everything could be tested"))
        } else if let Some(still) = standstill::summary(&view, &blockers).filter(|_| read > 0) {
            Some(format!("no cause found: {still}"))
        } else if calls == 0 && read > 0 {
            Some(format!(
                "no cause found in {seen}; a snapshot cannot show that a job is healthy"
            ))
        } else if calls == 0 && has_dumps {
            Some(format!(
                "no hang found in {seen}; a dump cannot show that a job is healthy"
            ))
        } else if calls == 0 && logs.lines > 0 {
            Some(format!(
                "no failure in {seen}; a log cannot show that a run was healthy"
            ))
        } else if calls == 0 && gaps.iter().any(|it| it.gap.kind.is_whole_host()) {
            Some("no rank was read on any host".into())
        } else if calls == 0 {
            Some("no call to libibverbs, libcuda or NCCL was seen".into())
        } else {
            let is_exit = |it: &CoverageGap| it.gap.kind == GapKind::UnexplainedExit;
            let open = match gaps.iter().filter(|it| it.decisive).all(is_exit) {
                true => "a process failed for an unknown reason",
                false => "some calls were missed",
            };
            let gap = || format!("no fault found in {seen}, but {open}");
            completion::doubt(&view, &seen).or_else(|| has_gap.then(gap))
        };
        let found = counted(findings.len() as u64, "finding");
        let (verdict, summary) = match doubt {
            _ if !findings.is_empty() => (Verdict::Diverged, format!("{found} from {seen}")),
            Some(doubt) => (Verdict::Inconclusive, doubt),
            None => (Verdict::Healthy, format!("no fault found in {seen}")),
        };
        let is_open = findings.iter().all(|it| it.ranks.is_empty());
        let readings = is_open.then(|| standstill::notes(&view, &blockers.stale));
        let is_still = standstill::is_still(&view) && read > 0;
        let next_step = is_still.then_some(headline::LOOK_AGAIN);
        Report {
            job: None,
            headline: Headline::of(job, (verdict, &summary), &findings, &gaps, next_step),
            verdict,
            summary,
            notes: [
                notes::collect(&view, verdict),
                rules::notes(&view),
                readings.unwrap_or_default(),
                asides,
                log_notes,
            ]
            .concat(),
            findings,
            rank_status,
            communicators,
            bandwidth: bandwidth::collect(&view),
            gaps,
            processes,
        }
    }
}
