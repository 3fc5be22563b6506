//! What `top` asks about a job that is still running.

use std::time::Duration;

use crate::{
    Analysis, Report,
    model::{
        graphs,
        process::{Involvement, Process},
    },
    trace::{Call, End, Ending, Gap, GapKind, Status, Time, threads::ThreadState},
    views::{
        hang::{
            activity::{self, ThreadActivity},
            frames,
        },
        ranks,
        slow::cause,
    },
};

/// A probe that was shed is back after this long at the latest.
const LONGEST_PAUSE: Duration = Duration::from_secs(80);
/// Older samples and readings may not say where a rank is.
const FRESH: Duration = Duration::from_secs(6);

/// A rank, or another process that communicates.
#[derive(Clone, Debug, Default)]
pub struct RankNow {
    pub pid: u32,
    pub rank: Option<u32>,
    pub exit: Option<Status>,
    /// Since tracing began. The waiting includes a wait that has not ended.
    pub operations: u64,
    pub waiting: Duration,
    /// Why these two do not tell what it did in the stretch that was asked about.
    pub uncounted: Option<&'static str>,
    pub unmeasured: Option<&'static str>,
    /// When it last made a call that does more than ask.
    pub last_active: Time,
    /// When the wait for collectives began that it is in.
    pub waiting_since: Option<Time>,
    /// The call that one of its threads has been in for longest, and since when.
    pub in_call: Option<(String, Time)>,
    /// If its threads were read, and it has not moved since.
    pub read: Option<Whereabouts>,
    /// The line of its own code at which it was read, or else most often sampled.
    pub line: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Whereabouts {
    /// Such as `in a data loader`, or the call that it waits in.
    pub words: String,
    /// How long ago it was read, if that is long. A rank can move on without a traced call.
    pub age: Option<Duration>,
    pub is_waiting: bool,
    pub is_stopped: bool,
    pub stack: Option<String>,
}

impl Analysis {
    /// The report that ending the trace at `now` would give.
    pub fn report_so_far(&mut self, now: Time) -> Report {
        let open = self.job.sources.iter().rposition(|it| it.end.is_none());
        let set = |analysis: &mut Self, end| {
            open.inspect(|at| analysis.job.sources[*at].end = end);
        };
        let end = End {
            time: now,
            reason: Ending::Duration,
            command: None,
            stop_requested: None,
        };
        set(self, Some(end));
        let report = self.report();
        set(self, None);
        report
    }

    /// For the stretch from `since` to `now`, at whose end these calls were in flight. A rank that has
    /// ended is left out once another process has taken its place.
    pub fn ranks_now(&self, since: Time, now: Time, in_flight: &[Call]) -> Vec<RankNow> {
        let job = &self.job;
        let ranks = ranks::assign(job).into_iter().map(|it| Some(it?.rank));
        let mut all = Vec::from_iter(job.processes.iter().zip(ranks));
        let mut taken = std::collections::HashSet::new();
        all.reverse();
        all.retain(|(process, rank)| match rank {
            _ if process.replaced.is_some() => false,
            Some(rank) => taken.insert(*rank) || process.exit.is_none(),
            None => process.involvement == Involvement::Communicates && process.exit.is_none(),
        });
        let one = |(process, rank): (&Process, _)| {
            let (work, pid) = (&process.work, process.facts.pid);
            let is_running = process.exit.is_none();
            let own = || in_flight.iter().filter(|it| it.pid == pid && is_running);
            let waiting_since = (work.pace)
                .waiting_since(own(), &work.communicators, &work.streams)
                .filter(|_| is_running);
            let open = waiting_since.map(|time| now.since(time));
            let gaps = job.sources[process.source].gaps.iter().map(|it| &it.0);
            let gaps = Vec::from_iter(gaps.filter(|it| it.pid.is_none_or(|own| own == pid)));
            let uncounted = uncounted(process, &gaps, since);
            let sampled = (process.profiles.latest()).filter(|it| now.since(it.time) < FRESH);
            let sampled = sampled.and_then(cause::commonest);
            // Where the calls do not show that it has stayed, an old reading says nothing.
            let stands = |it: &(Whereabouts, _)| it.0.age.is_none() || uncounted.is_none();
            let (read, line) = read(process, now).filter(stands).unzip();
            let is_old = read.as_ref().is_some_and(|it| it.age.is_some());
            RankNow {
                pid,
                rank,
                exit: process.exit.as_ref().map(|exit| exit.status),
                operations: work.pace.total().operations,
                waiting: (work.pace.total().waiting).saturating_add(open.unwrap_or_default()),
                uncounted,
                unmeasured: uncounted.or_else(|| unmeasured(process, &gaps, since)),
                last_active: work
                    .last_active
                    .max(work.last_completed.unwrap_or_default()),
                waiting_since,
                in_call: (own().min_by_key(|it| it.time)).map(|it| (it.name.to_string(), it.time)),
                read,
                line: match is_old {
                    true => sampled.or(line.flatten()),
                    false => line.flatten().or(sampled),
                },
            }
        };
        all.into_iter().rev().map(one).collect()
    }
}

fn read(process: &Process, now: Time) -> Option<(Whereabouts, Option<String>)> {
    let main = activity::main_thread(process)?;
    let mut read = Whereabouts {
        age: Some(now.since(main.time)).filter(|age| *age >= FRESH),
        is_stopped: main.state == ThreadState::Stopped,
        stack: frames::stack(main),
        ..Whereabouts::default()
    };
    (read.is_waiting, read.words) = match activity::of(process)? {
        ThreadActivity::Waiting(_, call) => (true, call),
        ThreadActivity::Elsewhere(place) => (false, place.words),
    };
    Some((read, frames::own_function(main)))
}

/// Whether a gap may have left a call that `matters` untraced, at some time after `since`.
fn was_untraced(gaps: &[&Gap], since: Time, matters: impl Fn(&str) -> bool) -> bool {
    gaps.iter()
        .any(|gap| match (gap.kind, gap.call.as_deref()) {
            (GapKind::Shed, Some(call)) => matters(call) && since.since(gap.time) < LONGEST_PAUSE,
            (GapKind::ProbeRefused, Some(call)) => matters(call),
            _ => false,
        })
}

fn uncounted(process: &Process, gaps: &[&Gap], since: Time) -> Option<&'static str> {
    let has = |kind| gaps.iter().filter(move |gap| gap.kind == kind);
    let communicators = &process.work.communicators;
    // A debugger takes a process's probes away until it has left.
    let is_unprobed = |gap: &&Gap| {
        gap.call.is_none() && gap.pid.is_some() && process.work.last_active <= gap.time
    };
    Some(match () {
        _ if communicators.all.is_empty() => "it has not been seen to use NCCL",
        _ if has(GapKind::LostEvents).any(|gap| gap.time >= since) => {
            "ibtrace fell behind, and calls were lost"
        }
        _ if has(GapKind::LateAttach).count() > 0
            && communicators.unknown_replay >= Some(since) =>
        {
            "it replays a CUDA graph that was captured before tracing began"
        }
        _ if was_untraced(gaps, since, |it| it == graphs::LAUNCH) => {
            "its launches of CUDA graphs are too many to trace within the budget"
        }
        _ if has(GapKind::ProbeRefused).any(is_unprobed) => "it could not be probed",
        _ => return None,
    })
}

fn unmeasured(process: &Process, gaps: &[&Gap], since: Time) -> Option<&'static str> {
    let pace = &process.work.pace;
    if pace.total().operations == 0 {
        return Some("it has enqueued nothing since tracing began");
    }
    was_untraced(gaps, since, |call| pace.blocked_in.contains(&call))
        .then_some("the call in which it waits is made too often to trace within the budget")
}
