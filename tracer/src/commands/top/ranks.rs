//! The rows of a job and of its ranks, from its report and from two readings of each rank's totals.

use std::{collections::HashMap, sync::Arc, time::Duration};

use crate::{
    analysis::{RankNow, Report, Verdict, words::seconds},
    output::{
        report::outcome,
        top::{JobRow, RankRow, State},
    },
    trace::{Effect, Finding, Time},
};

/// A shorter pause or call is part of any step.
const NOTICEABLE: Duration = Duration::from_secs(1);
/// Rates of a shorter stretch say nothing.
const SHORTEST: Duration = Duration::from_millis(50);
const UNSEEN_WAIT: &str = "it waits, but in no traced call that waits for a collective";

/// What is kept of a rank from one interval to the next.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    operations: u64,
    waiting: Duration,
    last_active: Time,
    /// The longest time without a call after which it went on.
    longest_pause: Duration,
}

/// One job, in the stretch from `since` to `now`.
pub struct Stretch<'a> {
    pub report: &'a Arc<Report>,
    pub ranks: &'a [RankNow],
    /// By pid, at `since`.
    pub before: &'a HashMap<u32, Totals>,
    pub since: Time,
    pub now: Time,
    /// Whether the report is the job's last.
    pub is_final: bool,
}

impl Stretch<'_> {
    /// A job that starts fails at some things and does without them.
    fn may_be_survived(&self, finding: &Finding) -> bool {
        let mut exits = self.report.processes.iter().filter_map(|it| it.exit);
        finding.effect == Effect::Failure && !self.is_final && exits.all(|it| it.is_success())
    }

    pub fn totals(&self, rank: &RankNow) -> Totals {
        let before = self.before.get(&rank.pid);
        let pause = before.filter(|it| (Time(1)..rank.last_active).contains(&it.last_active));
        let pause = pause.map(|it| self.since.since(it.last_active));
        Totals {
            operations: rank.operations,
            waiting: rank.waiting,
            last_active: rank.last_active,
            longest_pause: (before.map(|it| it.longest_pause).max(pause)).unwrap_or_default(),
        }
    }

    /// For how long no rank has done anything, if that is much longer than its steps have been.
    fn silence(&self) -> Option<Duration> {
        let running = || self.ranks.iter().filter(|it| it.exit.is_none());
        let active = running().map(|it| it.last_active).max();
        let silence = self.now.since(active.filter(|it| it.0 > 0)?);
        let usual = running().map(|it| self.totals(it).longest_pause).min()?;
        (silence / 2 >= usual.max(NOTICEABLE) && !self.is_final).then_some(silence)
    }

    pub fn job(&self) -> JobRow {
        let (report, root) = (self.report, self.report.findings.first());
        // Until `--stall` has passed, the report does not hold a silence against a job.
        let seems_to_move = root.map_or(report.verdict == Verdict::Healthy, |it| {
            it.effect == Effect::Slowdown
        });
        let (status, headline) = match (root, self.silence()) {
            (Some(root), _) if self.may_be_survived(root) => ("suspect", root.headline.clone()),
            (_, Some(silence)) if seems_to_move => (
                "quiet",
                format!(
                    "no rank has enqueued or completed work for {}",
                    seconds(silence)
                ),
            ),
            _ => (outcome(report), report.headline.text.clone()),
        };
        JobRow {
            job: report.job.clone(),
            status: status.to_lowercase(),
            headline,
            is_final: self.is_final,
            report: report.clone(),
        }
    }

    pub fn rank(&self, rank: &RankNow) -> RankRow {
        let length = self.now.since(self.since);
        let before = self.before.get(&rank.pid).copied().unwrap_or_default();
        // The last interval is whatever was left over, and may hold no step.
        let shortest = if self.is_final { NOTICEABLE } else { SHORTEST };
        let has_figures = rank.exit.is_none() && length >= shortest;
        let rate = rank.operations.saturating_sub(before.operations) as f64 / length.as_secs_f64();
        let share = rank
            .waiting
            .saturating_sub(before.waiting)
            .div_duration_f64(length);
        let awaited = self.awaited(rank);
        // As when its GPU's queue is full, and a launch blocks.
        let is_unseen = awaited.is_some() && rank.waiting_since.is_none();
        let unmeasured = rank.unmeasured.or(is_unseen.then_some(UNSEEN_WAIT));
        RankRow {
            job: self.report.job.clone(),
            rank: rank.rank,
            pid: rank.pid,
            state: self.state(rank, awaited.is_some()),
            collectives_per_second: (has_figures && rank.uncounted.is_none()).then_some(rate),
            waiting: (has_figures && unmeasured.is_none()).then_some(share.min(1.0)),
            place: self.place(rank, awaited),
            stack: rank.read.as_ref().and_then(|it| it.stack.clone()),
            unknown: unmeasured.filter(|_| has_figures),
        }
    }

    /// Whether it has made no call for long enough to be said to stand somewhere.
    fn is_still(&self, rank: &RankNow) -> bool {
        rank.last_active <= self.since && self.now.since(rank.last_active) >= NOTICEABLE
    }

    /// What it has waited in throughout, such as `all-reduce 12`.
    fn awaited(&self, rank: &RankNow) -> Option<String> {
        let mut folded = self.report.rank_status.iter();
        let status = folded.find(|it| it.pids.contains(&rank.pid));
        let read = rank.read.as_ref().filter(|it| it.is_waiting);
        let is_long = |since: Time| self.now.since(since) >= NOTICEABLE;
        let call = rank.waiting_since.filter(|it| is_long(*it)).map(|_| {
            let call = rank.in_call.as_ref().filter(|(_, since)| is_long(*since));
            call.map_or("a loop of polls".into(), |(name, _)| name.clone())
        });
        (status.and_then(|it| it.waits_in.clone()))
            .or(call)
            .or(read.map(|it| it.words.clone()))
            .filter(|_| rank.exit.is_none() && self.is_still(rank))
    }

    fn state(&self, rank: &RankNow, is_waiting: bool) -> State {
        let names_it = |it: &&Finding| it.processes.iter().any(|who| who.pid == Some(rank.pid));
        let finding = self.report.findings.iter().find(names_it);
        let mut processes = self.report.processes.iter();
        let is_late = processes.any(|it| it.is_late && it.who.pid == Some(rank.pid));
        match (rank.exit, finding.map(|it| (it, it.effect))) {
            (Some(status), _) if status.is_success() => State::Exited,
            (Some(_), _) => State::Failed,
            _ if rank.read.as_ref().is_some_and(|it| it.is_stopped) => State::Stopped,
            (_, Some((it, _))) if it.may_be_a_step || self.may_be_survived(it) => State::Suspect,
            (_, Some((_, Effect::Failure))) => State::Failed,
            (_, Some((_, Effect::Hang))) => State::Stuck,
            _ if is_waiting => State::Waiting,
            (_, Some(_)) if is_late => State::Slow,
            _ if self.is_still(rank) && rank.uncounted.is_some() => State::Unknown,
            _ if self.is_still(rank) => State::Quiet,
            _ => State::Running,
        }
    }

    fn place(&self, rank: &RankNow, awaited: Option<String>) -> Option<String> {
        if let Some(status) = rank.exit {
            return Some(status.to_string());
        }
        let line = rank.line.as_ref().map(|line| line.replace('`', ""));
        let long_call = (rank.in_call.as_ref()).filter(|it| self.now.since(it.1) >= NOTICEABLE);
        // What says most comes first, since a narrow screen cuts off the rest.
        let parts = match awaited.or(long_call.map(|it| it.0.clone())) {
            Some(what) if what.ends_with(|it: char| it.is_ascii_digit()) => [Some(what), line],
            Some(call) => [line, Some(format!("in {call}"))],
            None => [
                line,
                rank.read.as_ref().map(|it| match it.age {
                    Some(age) => format!("{} {} ago", it.words, seconds(age)),
                    None => it.words.clone(),
                }),
            ],
        };
        Some(Vec::from_iter(parts.into_iter().flatten()).join(", ")).filter(|it| !it.is_empty())
    }
}
