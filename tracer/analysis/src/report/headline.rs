//! What a report says first, to people and to scripts.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{CoverageGap, Verdict};
use crate::{
    model::Job,
    trace::{Action, Finding, GapKind, Mode},
};

const READ_THE_LOG: &str = "give `ibtrace explain` the job's own log beside the trace";
pub const LOOK_AGAIN: &str = "take a snapshot of every host in a minute, and explain all files together; or trace the job from its start";
const FROM_THE_START: &str = "trace the job from its start: `sudo ibtrace -o FILE -- COMMAND`";

#[derive(Debug, Serialize)]
pub struct Headline {
    /// What happened.
    #[serde(rename = "headline")]
    pub text: String,
    /// What to do.
    pub advice: String,
    /// That of the root cause.
    pub action: Option<Action>,
    /// The hosts to keep out of the next run.
    pub drain: Vec<String>,
}

impl Headline {
    pub fn of(
        job: &Job,
        (verdict, summary): (Verdict, &str),
        findings: &[Finding],
        gaps: &[CoverageGap],
        step: Option<&str>,
    ) -> Self {
        let root = findings.first();
        let advice = match root {
            Some(root) => root.advice.clone(),
            None if verdict == Verdict::Healthy => "nothing to do".into(),
            None => format!("investigate: {}", step.unwrap_or(next_step(job, gaps))),
        };
        let drain: BTreeSet<_> = findings.iter().flat_map(|it| it.drain.clone()).collect();
        Self {
            text: root.map_or(summary, |it| &it.headline).into(),
            advice,
            action: root.map(|it| it.action),
            drain: drain.into_iter().collect(),
        }
    }
}

/// What would settle an inconclusive report.
fn next_step(job: &Job, gaps: &[CoverageGap]) -> &'static str {
    let modes = || job.sources.iter().map(|source| source.header.mode);
    if !modes().any(|mode| matches!(mode, Mode::Attach | Mode::Launch)) {
        return match modes().next() {
            _ if gaps.iter().any(|it| it.gap.kind.is_whole_host()) => {
                "see below on which hosts no rank was read, and what to try"
            }
            Some(Mode::Check) => {
                "run the check where the job runs, as its user, with its GPUs, devices and libraries"
            }
            Some(Mode::Dump) => {
                "if the job hangs, run `sudo ibtrace snapshot` on every host, and explain those with the job's logs"
            }
            Some(_) => {
                "explain the snapshots of all hosts together, or trace the job from its start"
            }
            None => FROM_THE_START,
        };
    }
    match gaps.iter().find(|it| it.decisive).map(|it| it.gap.kind) {
        Some(GapKind::UnexplainedExit) => READ_THE_LOG,
        Some(GapKind::LostEvents) => "trace again, with more CPU for ibtrace or with fewer calls",
        Some(GapKind::CutOff) => "explain a whole trace, once ibtrace has finished writing it",
        Some(GapKind::LeftRunning) => "trace the processes that outlive the command, with --cgroup",
        Some(GapKind::Unfinished | GapKind::ReturnNotSeen | GapKind::Shed) => {
            "trace for longer than --stall, or run `sudo ibtrace snapshot` on every host"
        }
        Some(GapKind::ProbeRefused | GapKind::Unreadable | GapKind::Other) => {
            "see below what could not be traced, and why"
        }
        _ if modes().any(|mode| mode == Mode::Attach) => {
            "trace for longer or from the job's start; if it seems to hang, run `sudo ibtrace snapshot` on every host"
        }
        _ => "check that the traced command is the one that starts the ranks, and read its own log",
    }
}
