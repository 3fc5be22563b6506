//! Sorts suspects into causes and their effects. A failure that another explains is its
//! consequence, even if it came first. Time only breaks ties, and only within one host.

mod logs;

use std::{cmp::Reverse, collections::HashSet};

use super::suspects::{Origin, Suspect};
use crate::{
    diagnosis::{Blame, Diagnosis},
    model::process::{Involvement, Process},
    trace::{Confidence, Family, Time, Who},
    views::{CausalLevel, JobView, log::JobLog},
};

/// One cause, however many processes met it and whatever shows it.
#[derive(Default)]
pub struct Root<'a> {
    /// The cause, if only a log shows it. Then the members are its victims.
    pub logged: Option<Diagnosis>,
    pub members: Vec<&'a Suspect<'a>>,
    pub effects: Vec<&'a Suspect<'a>>,
    /// The processes of both.
    touched: HashSet<usize>,
    step: String,
    /// The indices of the log's lines that bear out what the trace shows.
    pub quoted: Vec<usize>,
    /// Those of the lines that follow from it, each with its writer.
    pub logged_effects: Vec<(usize, Who)>,
    /// Why the process ended, where the trace shows only that it did.
    pub logged_cause: Option<String>,
    /// How sure a log is of the same cause.
    logged_confidence: Option<Confidence>,
    /// Whether it blames ranks for being in no trace, and a log shows them.
    is_answered: bool,
}

/// The causes, the one to look at first in front, and what a log shows amiss apart from them.
/// Traces are taken before logs, since a call shows more than a line about it.
pub fn roots<'a>(
    view: &JobView,
    suspects: &'a [Suspect<'a>],
    log: &JobLog,
    logged: Vec<Diagnosis>,
) -> (Vec<Root<'a>>, Vec<Diagnosis>) {
    let mut roots: Vec<Root> = Vec::new();
    for suspect in suspects {
        let step = suspect.divergence().expected(Vec::new()).step;
        let repeated = roots
            .iter()
            .position(|root| root.is_repeated_by(suspect, &step));
        let explained = repeated
            .is_none()
            .then(|| roots.iter().position(|root| root.explains(view, suspect)))
            .flatten();
        let at = repeated.or(explained).unwrap_or_else(|| {
            roots.push(Root {
                step,
                ..Root::default()
            });
            roots.len() - 1
        });
        let root = &mut roots[at];
        let list = if explained.is_some() {
            &mut root.effects
        } else {
            &mut root.members
        };
        list.push(suspect);
        root.touched.extend([suspect.index, suspect.at_fault()]);
        root.touched.extend(&suspect.diagnosis.involved);
    }
    let mut asides = Vec::new();
    if !log.lines.is_empty() || !logged.is_empty() {
        asides = logs::merge(&mut roots, view, log, logged);
    }
    roots.sort_by_key(|root| {
        let is_silent = root.level() == CausalLevel::Silent;
        let traced = root
            .members
            .first()
            .filter(|_| is_silent && root.logged.is_none());
        (
            is_silent,
            root.confidence(),
            Reverse(traced.map_or(0, |it| it.diagnosis.weight)),
        )
    });
    (roots, asides)
}

impl Root<'_> {
    pub fn diagnosis(&self) -> &Diagnosis {
        self.logged
            .as_ref()
            .unwrap_or_else(|| &self.members[0].diagnosis)
    }

    pub fn confidence(&self) -> Confidence {
        let own = self.diagnosis().confidence;
        self.logged_confidence.map_or(own, |it| it.min(own))
    }

    fn level(&self) -> CausalLevel {
        match &self.logged {
            Some(diagnosis) => diagnosis.level.unwrap_or(CausalLevel::Silent),
            None => self.members[0].level,
        }
    }

    /// What `ibtrace check` finds is of one host, and of no job.
    pub fn is_from_check(&self) -> bool {
        self.members
            .first()
            .is_some_and(|it| it.origin != Origin::Job)
    }

    fn is_repeated_by(&self, suspect: &Suspect, step: &str) -> bool {
        let (first, other) = (&self.members[0].diagnosis, &suspect.diagnosis);
        if self.is_from_check() || suspect.origin != Origin::Job {
            let is_known = suspect.origin == Origin::Host && first.rule.id == other.rule.id;
            return self.is_from_check()
                && self.members[0].index == suspect.index
                && (is_known || first.cause == other.cause);
        }
        // Processes that merely exit alike are waiting for one another, and the first tells most.
        let is_call = suspect.call().is_some() || other.blame == Blame::Own;
        // One host's Xid must not drain the others that met the same error.
        first.cause == other.cause
            && first.action == other.action
            && self.step == step
            && is_call
            && std::mem::discriminant(&first.blame) == std::mem::discriminant(&other.blame)
    }

    fn explains(&self, view: &JobView, suspect: &Suspect) -> bool {
        if self.level() == CausalLevel::Silent || suspect.origin != Origin::Job {
            return false;
        }
        let blames_it = |cause: &Suspect| suspect.diagnosis.blame == Blame::Peer(cause.at_fault());
        self.members.iter().any(|cause| match suspect.level {
            CausalLevel::Silent => false,
            // What it blames a peer for is what that peer met, or came of it.
            _ if blames_it(cause) => {
                cause.diagnosis.overrides
                    || cause.diagnosis.rule.id == suspect.diagnosis.rule.id
                    || suspect.level > CausalLevel::BadInput
            }
            CausalLevel::BadInput if matches!(suspect.diagnosis.blame, Blame::Peer(_)) => {
                cause.diagnosis.overrides && self.touched.contains(&suspect.index)
            }
            CausalLevel::Waiting => {
                self.touched.contains(&suspect.index) || takes_part(view, cause)
            }
            CausalLevel::Crash | CausalLevel::Departure | CausalLevel::Exit
                if self.touched.contains(&suspect.index) =>
            {
                cause.level < suspect.level
            }
            _ if suspect.call().is_some() && self.touched.contains(&suspect.index) => {
                leads_to(view, cause, suspect)
            }
            _ => lost_peer(cause, suspect) && can_reach(view, cause, suspect.process, suspect.time),
        })
    }

    /// Whether it can be why a process that has no failed call ended badly at `time`.
    pub fn ends(&self, view: &JobView, process: &Process, time: Time, killed: bool) -> bool {
        // A rank that was killed may well be why the others lost a peer.
        let is_cause = |member: &Suspect| {
            member.level != CausalLevel::Silent
                && member.origin == Origin::Job
                && (!killed
                    || member.level <= CausalLevel::Crash
                    || matches!(member.level, CausalLevel::Departure | CausalLevel::Waiting))
        };
        self.members
            .iter()
            .any(|member| is_cause(member) && can_reach(view, member, process, time))
    }
}

/// A rank that loses its peer fails in a transfer, on a socket or in NCCL, or just ends.
fn lost_peer(cause: &Suspect, effect: &Suspect) -> bool {
    let has_left = cause.level == CausalLevel::Departure;
    match effect.level {
        CausalLevel::Cause | CausalLevel::BadInput | CausalLevel::Request | CausalLevel::Silent => {
            false
        }
        CausalLevel::Crash => cause.level < CausalLevel::Crash || has_left,
        CausalLevel::Transport => {
            effect.diagnosis.blame != Blame::Own
                && (cause.level < CausalLevel::Transport || has_left)
        }
        CausalLevel::Nccl => {
            effect.symptom.outcome == "ncclSystemError"
                && (cause.level < CausalLevel::Nccl || has_left)
        }
        CausalLevel::Departure => cause.level < CausalLevel::Departure,
        CausalLevel::Aftermath
        | CausalLevel::NcclRemote
        | CausalLevel::Exit
        | CausalLevel::Waiting
        | CausalLevel::Teardown => true,
    }
}

/// Whether `cause` can touch other processes. That of a helper which failed and went on its way cannot.
fn takes_part(view: &JobView, cause: &Suspect) -> bool {
    let origin = cause.process;
    let is_member =
        origin.involvement == Involvement::Communicates || view.who[cause.index].rank.is_some();
    let shrugged_off = origin.succeeded() && cause.level != CausalLevel::Departure;
    is_member && !shrugged_off
}

/// Whether `cause` can be why another process failed at `time`.
fn can_reach(view: &JobView, cause: &Suspect, victim: &Process, time: Time) -> bool {
    let origin = cause.process;
    let in_order = !view.job.same_host(origin, victim)
        || (cause.time <= time && victim.facts.time <= cause.time);
    takes_part(view, cause) && in_order
}

/// Whether `effect`, in a process that `cause` has touched, is to be expected with it.
fn leads_to(view: &JobView, cause: &Suspect, effect: &Suspect) -> bool {
    // The device reports these in no particular order, and one end's error before the other's.
    if effect.level == CausalLevel::Aftermath
        || (cause.level, effect.level) == (CausalLevel::Request, CausalLevel::Transport)
        || cause.diagnosis.overrides
    {
        return true;
    }
    let in_order = cause.time <= effect.time || !view.job.same_host(cause.process, effect.process);
    let Some(later) = effect.call().filter(|_| in_order) else {
        return false;
    };
    // NCCL reports as its own the failures of what it calls.
    if later.family() == Family::Nccl
        || matches!(effect.level, CausalLevel::Request | CausalLevel::Transport)
    {
        return true;
    }
    let Some(failed) = cause.call().filter(|_| cause.index == effect.index) else {
        return false;
    };
    match (failed.family(), later.family()) {
        // After a failed start or a fault on the device, every call of the driver fails.
        (Family::Cuda | Family::CudaRuntime, Family::Cuda | Family::CudaRuntime) => {
            failed.name == "cuInit"
                || failed.error == later.error
                || [failed, later]
                    .iter()
                    .any(|call| call.family() == Family::CudaRuntime)
        }
        (Family::Verbs, Family::Verbs) => {
            let same_queue_pair = cause.symptom.queue_pair.is_some()
                && cause.symptom.queue_pair == effect.symptom.queue_pair;
            // A program that gives up leaves objects in use while it destroys what they depend on.
            same_queue_pair
                || later.error_name() == Some("EBUSY")
                || cause.diagnosis.cause == effect.diagnosis.cause
        }
        _ => false,
    }
}
