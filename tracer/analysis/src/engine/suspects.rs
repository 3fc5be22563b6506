//! Collects every divergence, each with its diagnosis, before they are sorted into causes and consequences.

use std::{collections::HashSet, rc::Rc, time::Duration};

use crate::{
    diagnosis::{Blame, Diagnosis},
    model::{benign, failures::Failure, process::Process, survival},
    rules::{
        self, Check,
        input::{
            blocker::{Blockers, Reason},
            failed_call::FailedCall,
            preflight::{self, Preflight},
            rendezvous::RendezvousFailure,
        },
        unexplained,
    },
    trace::{Action, Call, Family, Time},
    views::{CausalLevel, JobView, Site, align::Divergence, pairing::End},
};

/// How long after its last attempt a process may fail, and still have failed of it.
const GIVING_UP: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(90);

pub struct Suspect<'a> {
    /// The index of the process in which it was seen.
    pub index: usize,
    pub process: &'a Process,
    /// Where it showed.
    pub symptom: Site,
    pub time: Time,
    pub level: CausalLevel,
    pub diagnosis: Diagnosis,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A trace or a snapshot of the job.
    Job,
    /// Something that `ibtrace check` tried in vain.
    Trial,
    /// The facts that `ibtrace check` read.
    Host,
}

impl Suspect<'_> {
    pub fn call(&self) -> Option<&Rc<Call>> {
        self.symptom.call.as_ref()
    }

    pub fn divergence(&self) -> Divergence<'_> {
        Divergence::of(self.process, &self.symptom)
    }

    /// The index of the process at fault.
    pub fn at_fault(&self) -> usize {
        match self.diagnosis.blame {
            Blame::Peer(process) => process,
            _ => self.index,
        }
    }
}

/// In causal order, so that each comes after whatever can explain it.
pub fn collect<'a>(view: &JobView<'a>, blockers: &Blockers) -> Vec<Suspect<'a>> {
    let mut suspects = Vec::new();
    for (index, process) in view.processes() {
        let first = suspects.len();
        let failures = process.standing_failures();
        suspects.extend(
            failures
                .filter(|failure| !view.did_without(index, failure.call.end()))
                .map(|failure| failed_call(view, index, failure)),
        );
        // NCCL's own error says less than the refused connection beneath it.
        if suspects[first..]
            .iter()
            .all(|suspect| suspect.level >= CausalLevel::Nccl)
        {
            let nccl_failed = suspects.get(first).map(|suspect| suspect.time);
            suspects.extend(failed_rendezvous(view, index, nccl_failed));
        }
    }

    // The ranks of a job that is told to stop do not all end at once, and the last lose the first.
    if view.was_told_to_stop() {
        suspects.retain(|it| !is_bereaved(view, it));
    }

    let mut has_failed: HashSet<_> = suspects.iter().map(|suspect| suspect.index).collect();
    let hangs = blockers.all.iter().filter_map(|blocker| {
        let answers = rules::checks().filter_map(|check| match check {
            Check::Hang(check) => check(view, blocker),
            _ => None,
        });
        answers.min_by_key(|diagnosis| diagnosis.confidence)
    });
    let of_job = rules::checks().flat_map(|check| match check {
        Check::Job(check) => check(view),
        _ => Vec::new(),
    });
    let of_job: Vec<_> = of_job.collect();
    // Who waits for whom says nothing of ranks that could never have met.
    let overriding = of_job.iter().filter(|it| it.overrides);
    let settled: HashSet<_> = overriding.flat_map(|it| it.involved.clone()).collect();
    let hangs = hangs.filter(|it| !settled.contains(&it.process));
    let waits = unexplained::endless_waits(view, blockers);
    for mut diagnosis in hangs.chain(of_job).chain(waits) {
        let index = diagnosis.process;
        let process = &view.job.processes[index];
        let level = diagnosis.level.unwrap_or(CausalLevel::Cause);
        // A process ends only once, and where a call has failed, that is why.
        let is_end = level.is_end();
        // One that had hung was ended for that, by its watchdog or its launcher.
        let had_hung = view.hang.is_overdue(index);
        let was_spared = || view.did_without(index, view.last_seen(process));
        if is_end && (had_hung || was_spared() || !has_failed.insert(index)) {
            continue;
        }
        let symptom = diagnosis.site.take().unwrap_or_default();
        let call = symptom.call.as_ref().filter(|_| !is_end);
        let waiting = symptom
            .queue_pair
            .and_then(|at| process.verbs.queue_pairs.get(at))
            .filter(|_| !is_end);
        let time = (diagnosis.since.or(call.map(|call| call.end())))
            .or(waiting.map(|queue_pair| queue_pair.since));
        suspects.push(Suspect {
            index,
            process,
            time: time.unwrap_or_else(|| view.last_seen(process)),
            symptom,
            level,
            diagnosis,
            origin: Origin::Job,
        });
    }
    let winding_up = winding_up(view, blockers);
    suspects.retain(|it| it.level < CausalLevel::Transport || !winding_up.contains(&it.index));
    fold_slowdowns(&mut suspects);
    // A rank that left explains what its peers met afterwards, whatever that was.
    suspects.sort_by_cached_key(|suspect| {
        let level = match suspect.level {
            CausalLevel::Departure => CausalLevel::Crash,
            level => level,
        };
        (
            !suspect.diagnosis.overrides,
            level,
            &view.who[suspect.index].host,
            suspect.time,
        )
    });
    // A check is of one process, and all of its trials are that one's.
    let mut checked: Vec<_> = (view.processes())
        .filter(|(_, process)| view.is_check(process))
        .collect();
    checked.dedup_by_key(|(_, process)| process.source);
    suspects.extend(
        checked
            .into_iter()
            .flat_map(|(index, _)| checked_host(view, index)),
    );
    suspects
}

/// Makes a slowdown part of the evidence for what brings it about, unless it is the surer of the two.
fn fold_slowdowns(suspects: &mut Vec<Suspect>) {
    let concerned = |it: &Suspect| {
        let others = it.diagnosis.also.iter().chain(&it.diagnosis.involved);
        HashSet::<_>::from_iter(others.copied().chain([it.index]))
    };
    for at in (0..suspects.len()).rev() {
        let slow = &suspects[at];
        let causes = rules::causes_of(slow.diagnosis.rule);
        // One that is known to lie in the job's own code or settings has no other cause.
        if causes.is_empty() || slow.diagnosis.action == Action::Fix {
            continue;
        }
        let own = concerned(slow);
        let is_cause = |it: &Suspect| {
            causes.contains(&it.diagnosis.rule.id)
                && (it.diagnosis.confidence <= slow.diagnosis.confidence)
                && !concerned(it).is_disjoint(&own)
        };
        if let Some(cause) = suspects.iter().position(is_cause) {
            let line = format!("also, {}", slow.diagnosis.cause);
            suspects[cause].diagnosis.evidence.push(line);
            suspects.remove(at);
        }
    }
}

/// The ranks whose handlers answered a request to stop, and those that were a step ahead of them:
/// Python runs no handler while it waits for the GPU.
fn winding_up(view: &JobView, blockers: &Blockers) -> HashSet<usize> {
    let has_obeyed = |index: &usize| {
        let exit = view.job.processes[*index].exit.as_ref();
        exit.is_some_and(|it| it.status.code.is_some() && it.status.is_dismissal())
    };
    let all = blockers.all.iter();
    all.filter(|it| it.reason == Reason::Gone && it.culprits.iter().all(has_obeyed))
        .flat_map(|it| it.culprits.iter().chain(&it.waiters).copied())
        .collect()
}

/// Whether it lost a peer after a rank beside it had been stopped.
fn is_bereaved(view: &JobView, suspect: &Suspect) -> bool {
    suspect.level >= CausalLevel::Transport
        && suspect.process.has_lost_a_peer()
        && view.lost_neighbour(suspect.process, suspect.time)
}

fn checked_host<'a>(view: &JobView<'a>, index: usize) -> Vec<Suspect<'a>> {
    let process = &view.job.processes[index];
    let source = view.source(process);
    let ask = |trial| {
        rules::checks().filter_map(move |check| match check {
            Check::Preflight(check) => check(&Preflight {
                view,
                index,
                process,
                source,
                trial,
            }),
            _ => None,
        })
    };
    let failed = source
        .host
        .trials
        .iter()
        .filter(|it| preflight::has_failed(it));
    let of_trials = failed.map(|trial| {
        let why = trial.message.as_deref().or(trial.failed_call.as_deref());
        let line = format!(
            "{} failed: {}",
            preflight::subject(trial),
            why.unwrap_or_default()
        );
        let diagnosis = ask(Some(trial))
            .next()
            .unwrap_or_else(|| unexplained::trial(trial));
        (Origin::Trial, diagnosis.because(line))
    });
    let suspect = |(origin, diagnosis)| Suspect {
        index,
        process,
        symptom: Site::default(),
        time: source.header.time,
        level: CausalLevel::Cause,
        diagnosis,
        origin,
    };
    of_trials
        .chain(ask(None).map(|it| (Origin::Host, it)))
        .map(suspect)
        .collect()
}

fn failed_call<'a>(view: &JobView<'a>, index: usize, failure: &'a Failure) -> Suspect<'a> {
    let process = &view.job.processes[index];
    let peer = failure.queue_pair.and_then(|at| {
        let queue_pair = process.verbs.queue_pairs.get(at)?;
        view.pairing.peer(End {
            index,
            process,
            queue_pair,
            at,
        })
    });
    let failed = FailedCall {
        view,
        process,
        failure,
        peer: peer.map(|peer| (peer, view.who[peer.index].short())),
    };
    let diagnosis = rules::checks()
        .find_map(|check| match check {
            Check::Call(check) => check(&failed),
            _ => None,
        })
        .unwrap_or_else(|| unexplained::failed_call(&failed));
    Suspect {
        index,
        process,
        symptom: Site {
            queue_pair: failure.queue_pair,
            ..Site::call(&failure.call)
                .outcome(&failure.outcome)
                .after(failure.lineage.clone())
        },
        time: failure.call.end(),
        level: diagnosis
            .level
            .unwrap_or_else(|| level(failure, &diagnosis)),
        diagnosis,
        origin: Origin::Job,
    }
}

fn level(failure: &Failure, diagnosis: &Diagnosis) -> CausalLevel {
    let outcome = failure.outcome.as_str();
    // A queue fills when nothing in it completes.
    let is_full = failure.call.name.starts_with("ibv_post") && outcome == "ENOMEM";
    match (failure.call.family(), &diagnosis.blame) {
        (Family::Nccl, Blame::Own) => CausalLevel::Nccl,
        (Family::Nccl, _) => CausalLevel::NcclRemote,
        _ if outcome == benign::FLUSHED || outcome.starts_with("IBV_EVENT_QP_") => {
            CausalLevel::Aftermath
        }
        _ if outcome.starts_with("IBV_WC_LOC_") => CausalLevel::Request,
        _ if failure.completion.is_some() || is_full => CausalLevel::Transport,
        (_, Blame::Own) => CausalLevel::Cause,
        (Family::Cuda, Blame::Unknown) if survival::is_sticky(outcome) => CausalLevel::Transport,
        _ => CausalLevel::BadInput,
    }
}

/// A socket's failure is a suspect only if it was the last thing tried, and the job then failed.
fn failed_rendezvous<'a>(
    view: &JobView<'a>,
    index: usize,
    nccl_failed: Option<Time>,
) -> Option<Suspect<'a>> {
    let process = &view.job.processes[index];
    let failed_attempt = process
        .rendezvous
        .failed_attempt
        .as_ref()
        .filter(|failed_attempt| process.progress.nccl < Some(failed_attempt.time))?;
    let rendezvous = RendezvousFailure {
        view,
        process,
        failed_attempt,
    };
    // One wait for the store uses up a program's patience, and PyTorch is slow to exit after it.
    let has_waited = matches!(failed_attempt.outcome.as_str(), "no answer" | "ETIMEDOUT")
        && rendezvous.is_first_contact();
    // A program that keeps trying pauses longer and longer between its attempts.
    let soon = if failed_attempt.attempts > 2 || has_waited {
        LONGEST_BACK_OFF
    } else {
        GIVING_UP
    };
    let follows =
        |time: Time| time >= failed_attempt.time && time.since(failed_attempt.time) < soon;
    // A socket that still waits when its process ends is closed by the kernel, just after the exit.
    let gave_up = process.exit.as_ref().is_some_and(|exit| {
        !exit.status.is_success()
            && (follows(exit.time)
                || (failed_attempt.call.time..failed_attempt.time).contains(&exit.time))
    });
    // A script's helper may fail without the job doing so.
    let matters = match view
        .source(process)
        .end
        .as_ref()
        .and_then(|end| end.command)
    {
        Some(command) => !command.is_success(),
        None => {
            view.who[index].rank.is_some()
                || process.calls > 0
                || process.facts.ancestors.is_empty()
        }
    };
    let stuck = view.hang.stuck.get(&index).filter(|stuck| stuck.is_overdue);
    let hangs = stuck.is_some_and(|stuck| {
        let call = &stuck.first().call;
        call.family() == Family::Nccl && call.time <= failed_attempt.time && follows(stuck.until)
    });
    // From 2.24 a thread of NCCL's RAS keeps dialling any rank that has gone, and no call waits for it.
    let mut ends = process.work.communicators.all.values();
    let is_in_background =
        failed_attempt.call.tid != process.facts.pid && ends.any(|it| it.is_ready);
    let matters = matters && !is_in_background && !view.did_without(index, failed_attempt.time);
    if !(nccl_failed.is_some_and(follows) || (gave_up && matters) || hangs) {
        return None;
    }
    let diagnosis = rules::checks()
        .find_map(|check| match check {
            Check::Rendezvous(check) => check(&rendezvous),
            _ => None,
        })
        .unwrap_or_else(|| unexplained::rendezvous(&rendezvous));
    Some(Suspect {
        index,
        process,
        symptom: Site::call(&failed_attempt.call).outcome(&failed_attempt.outcome),
        time: failed_attempt.time,
        level: diagnosis.level.unwrap_or(CausalLevel::Transport),
        diagnosis,
        origin: Origin::Job,
    })
}
