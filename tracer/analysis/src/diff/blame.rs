//! The reference's run beside a job's: which failed, whose fault that is, and what the two cannot show.

use serde::Serialize;

use super::{Diff, Kind, Run, listed};
use crate::{
    Verdict,
    trace::{Finding, Scope, Status},
};

/// The exit code of `ibtrace reference` for a setting that it cannot run with.
const REFUSED: u8 = 2;

#[derive(Serialize)]
pub struct Comparison<'a> {
    pub verdict: Verdict,
    pub summary: String,
    /// From the rule of a finding, never from which run failed. Null if neither did.
    pub blame: Option<Scope>,
    /// The rule from which `blame` comes.
    pub rule: Option<&'static str>,
    pub reference: Trial,
    pub job: Trial,
    /// What the reference's run does not prove.
    pub caveats: Vec<String>,
    /// The reference is A and the job is B. Their reports are in its `runs`.
    pub diff: Diff<'a>,
}

/// How one of the two runs went.
#[derive(Serialize)]
pub struct Trial {
    /// It ended badly, or has a finding.
    pub failed: bool,
    #[serde(skip)]
    ended_badly: bool,
    pub exit: Option<Status>,
    /// Where its first finding lies.
    pub step: Option<String>,
    /// `verbs`, or `tcp` for a run that made no queue pair and did use sockets; else null.
    pub transport: Option<&'static str>,
    pub summary: String,
}

impl Trial {
    fn of(run: &Run) -> Self {
        let finding = run.report.findings.first();
        // A shell or Python turns these signals into codes.
        let is_stop = |status: &Status| {
            [libc::SIGINT, libc::SIGTERM].contains(&(i32::from(status.shell_code()) - 128))
        };
        let bad_exit = run
            .command
            .filter(|status| !status.is_success() && !is_stop(status));
        let step = finding
            .map(|it| it.expected.step.clone())
            .filter(|step| !step.is_empty());
        let summary = match (finding, bad_exit) {
            (Some(finding), _) => {
                let at = step.as_ref().map(|step| format!(" at {step}"));
                let who = finding
                    .processes
                    .first()
                    .map(|who| format!(" in {}", who.short()));
                let (at, who) = (at.unwrap_or_default(), who.unwrap_or_default());
                let verb = verb(bad_exit.is_some());
                format!("{verb}{at}{who}: {} ({})", finding.rule, finding.confidence)
            }
            (None, Some(status)) => format!("{status}, and no traced call says why"),
            _ if run.command.as_ref().is_some_and(is_stop) => "was stopped before its end".into(),
            _ if run.report.verdict == Verdict::Healthy => {
                format!("passed: {}", run.report.summary)
            }
            _ => format!("is inconclusive: {}", run.report.summary),
        };
        let mut lives = run.profiles.iter().flat_map(|profile| &profile.lives);
        let has_sockets = lives.any(|life| life.kind == super::objects::SOCKETS);
        let failed = finding.is_some() || bad_exit.is_some();
        Self {
            failed,
            ended_badly: bad_exit.is_some(),
            exit: run.command,
            step,
            transport: match run.made_queue_pairs() {
                true => Some("verbs"),
                false => (has_sockets && !failed).then_some("tcp"),
            },
            summary,
        }
    }
}

/// A run with a finding may still have come to a good end.
fn verb(ended_badly: bool) -> &'static str {
    if ended_badly { "failed" } else { "diverged" }
}

impl<'a> Comparison<'a> {
    pub fn of(runs: [&'a Run; 2]) -> Self {
        let diff = Diff::of_programs(["reference", "job"].map(String::from), runs);
        let [mut reference, job] = runs.map(Trial::of);
        let [in_reference, in_job] = runs.map(|run| run.report.findings.first());
        // NCCL takes settings that the engine cannot, such as a network plugin.
        let was_refused =
            in_reference.is_none() && reference.exit.is_some_and(|it| it.code == Some(REFUSED));
        if was_refused {
            reference.failed = false;
            reference.summary = "did not run: `ibtrace reference` says what it refuses".into();
        }
        // A fault in the reference's own code would say nothing about the job's.
        let in_reference =
            in_reference.filter(|it| matches!(it.blame, Scope::Host | Scope::Settings));
        // Nor does the reference's fault explain a job that went wrong elsewhere, or in another way.
        let error = |finding: Option<&'a Finding>| finding?.call.as_ref()?.error_name();
        let is_shared = !job.failed
            || (job.step.is_some()
                && job.step == reference.step
                && error(in_job) == error(in_reference));
        let decisive = in_job
            .filter(|it| it.blame != Scope::Unknown)
            .or(in_reference.filter(|_| is_shared))
            .or(in_job);
        let failed = reference.failed || job.failed;
        let is_healthy = !was_refused
            && runs
                .iter()
                .all(|run| run.report.verdict == Verdict::Healthy);
        let verdict = match (failed, is_healthy) {
            (true, _) => Verdict::Diverged,
            (false, true) => Verdict::Healthy,
            (false, false) => Verdict::Inconclusive,
        };
        let [ours, theirs] = [&reference, &job].map(|trial| verb(trial.ended_badly));
        let which = match (reference.failed, job.failed) {
            (true, true) if ours == theirs => format!("both {ours}"),
            (true, true) => format!("the reference {ours} and the job {theirs}"),
            (true, false) => format!("the reference {ours} and the job did not"),
            (false, true) if was_refused => {
                format!("the job {theirs}, and the reference did not run")
            }
            (false, true) => format!("the job {theirs} and the reference did not"),
            _ if was_refused => "the job did not fail, and the reference did not run".into(),
            _ if is_healthy => "both passed".into(),
            _ => "neither failed, but not enough was seen to call both healthy".into(),
        };
        let is_jobs = decisive.map(std::ptr::from_ref) == in_job.map(std::ptr::from_ref);
        let is_blamed = decisive.is_some_and(|it| it.blame != Scope::Unknown);
        let is_met = |it: &Finding| {
            runs[1]
                .report
                .findings
                .iter()
                .any(|own| own.rule == it.rule)
        };
        let apart = in_reference
            .filter(|it| !is_blamed && !is_met(it))
            .map(|it| {
                format!(
                    "; the reference met {}, which the job was not seen to meet",
                    it.rule
                )
            });
        Self {
            verdict,
            summary: match failed {
                true => format!(
                    "{which}; {}{}",
                    attribution(decisive, is_jobs),
                    apart.unwrap_or_default()
                ),
                false => which,
            },
            blame: failed.then(|| decisive.map_or(Scope::Unknown, |finding| finding.blame)),
            rule: decisive.map(|finding| finding.rule),
            caveats: match was_refused {
                true => vec!["the reference did not run, so it proves nothing".into()],
                false => caveats(&reference, &job, &diff),
            },
            reference,
            job,
            diff,
        }
    }
}

fn attribution(finding: Option<&Finding>, is_jobs: bool) -> String {
    let Some(finding) = finding.filter(|finding| finding.blame != Scope::Unknown) else {
        return "no rule says whose fault that is, and passing or failing alone does not".into();
    };
    let culprit = match finding.blame {
        Scope::Host => "the host",
        Scope::Settings => "the settings",
        _ => "the job",
    };
    let source = if is_jobs { "job" } else { "reference" };
    format!(
        "the fault lies with {culprit}, by the rule {} ({}) in the {source}'s run",
        finding.rule, finding.confidence
    )
}

fn caveats(reference: &Trial, job: &Trial, diff: &Diff) -> Vec<String> {
    let mut caveats = vec![
        "the reference ran on this host alone, so it proves nothing about cables, switches, routes, \
         congestion or other hosts; run `ibtrace reference` across hosts for those"
            .to_owned(),
    ];
    if reference.transport == Some("tcp") {
        let contrast = match job.transport {
            Some("verbs") => " and the job used RDMA",
            _ => "",
        };
        caveats.push(format!(
            "the reference used only TCP{contrast}, so it proves nothing about RDMA devices, GIDs or \
             the limit on locked memory"
        ));
    }
    if reference.transport == Some("verbs") {
        caveats.push(
            "the reference used one RDMA port and host memory, so it proves nothing about other \
             ports, GPUDirect RDMA or NVLink; NCCL_IB_HCA chooses the port"
                .into(),
        );
    }
    // The reference drops NCCL_COMM_ID itself.
    let is_own = |name: &str| {
        name != "NCCL_COMM_ID" && (name.starts_with("NCCL_") || name.starts_with("CUDA_"))
    };
    let changed = diff
        .differences
        .iter()
        .filter(|it| it.kind == Kind::Limit || (it.kind == Kind::Setting && is_own(&it.name)));
    let mut changed: Vec<_> = changed.map(|difference| difference.name.clone()).collect();
    changed.sort();
    changed.dedup();
    if !changed.is_empty() {
        caveats.push(format!(
            "the command changed these itself, so the reference did not run with them: {}",
            listed(&changed)
        ));
    }
    caveats
}
