//! Words each cause as a finding.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    headline,
    impact::Impact,
    log_suspects, log_words,
    root_cause::{self, Root},
    suspects::{self, Origin, Suspect},
};
use crate::{
    diagnosis::{Blame, Diagnosis},
    model::process::{Involvement, Process},
    rules::input::blocker::Blockers,
    trace::{
        Action, Call, Confidence, Consequence, Effect, Expected, Finding, Time, Who,
        environment::Launcher,
    },
    views::{
        CausalLevel, JobView,
        align::{self, Divergence},
        log::JobLog,
    },
};

const MAX_QUOTED: usize = 3;

pub struct Outcome {
    pub findings: Vec<Finding>,
    /// What is amiss, and does not bear on the failure.
    pub notes: Vec<String>,
    /// The processes whose failure the findings account for.
    pub accounted: HashSet<usize>,
}

pub fn derive(view: &JobView, blockers: &Blockers, log: &JobLog) -> Outcome {
    let suspects = suspects::collect(view, blockers);
    let mut from_logs = log_suspects::collect(log);
    if !view.hang.holdup.cuts.is_empty() {
        // RAS keeps trying to connect over a dead link, and leaves the last warning.
        from_logs.retain(|it| {
            let is_warning = log.at(&it.lines).all(|line| line.is_last_warning());
            !is_warning || it.confidence != Confidence::Possible
        });
    }
    let (roots, asides) = root_cause::roots(view, &suspects, log, from_logs);
    let word = |root: &Root| {
        let mut finding = match &root.logged {
            Some(diagnosis) => logged(view, blockers, log, root, diagnosis),
            None if root.is_from_check() => checked(view, root),
            None => traced(view, blockers, log, root),
        };
        if let Some(first) = root.members.first().filter(|_| root.logged.is_none()) {
            let (also, involved) = (&first.diagnosis.also, &first.diagnosis.involved);
            finding
                .evidence
                .extend(super::enqueued::evidence(view, first.index, also, involved));
        }
        finding.confidence = root.confidence();
        finding
            .settle
            .take_if(|_| root.confidence() == Confidence::Proven);
        finding.consequences.extend(logged_effects(log, root));
        let impact = Impact::of(view, blockers, log, root);
        (finding.effect, finding.provisional) = (impact.effect, impact.is_provisional);
        finding.may_be_a_step = impact.blocker.is_some_and(|it| it.may_be_a_step);
        name_hosts_to_drain(&mut finding);
        headline::add(&mut finding, &impact, root.is_from_check());
        finding
    };
    let mut findings: Vec<_> = roots.iter().map(word).collect();
    let loud = suspects
        .iter()
        .filter(|suspect| suspect.level != CausalLevel::Silent && suspect.origin == Origin::Job);
    let mut accounted: HashSet<_> = loud
        .flat_map(|suspect| {
            let also = suspect.diagnosis.also.iter().copied();
            also.chain([suspect.index, suspect.at_fault()])
        })
        .collect();
    for (index, process) in view.processes() {
        let Some(exit) = process.failed_exit().filter(|_| {
            process.involvement == Involvement::Communicates && !accounted.contains(&index)
        }) else {
            continue;
        };
        let killed = exit.status.code.is_none();
        if let Some(at) = roots
            .iter()
            .position(|root| root.ends(view, process, exit.time, killed))
        {
            findings[at].consequences.push(Consequence {
                who: view.who[index].clone(),
                text: exit_text(process),
                call: None,
            });
            accounted.insert(index);
        }
    }
    let note = |it: &Diagnosis| format!("unrelated to the failure: {} ({})", it.cause, it.rule.id);
    Outcome {
        findings,
        notes: asides.iter().map(note).collect(),
        accounted,
    }
}

/// No host is drained where other causes fit too. A log may not name the host.
fn name_hosts_to_drain(finding: &mut Finding) {
    if finding.action != Action::Drain {
        return;
    }
    let hosts = finding.processes.iter().map(|who| &who.host);
    let hosts: BTreeSet<_> = hosts.filter(|host| !host.is_empty()).collect();
    match finding.confidence {
        Confidence::Possible => finding.action = Action::Investigate,
        _ => finding.drain = hosts.into_iter().cloned().collect(),
    }
}

/// Names each finding as in `straggler-rank/node40/4121`, and marks the root cause.
pub fn identify(findings: &mut [Finding]) {
    let mut uses = HashMap::new();
    for (place, finding) in findings.iter_mut().enumerate() {
        // A rank that is in no trace would not tell two jobs apart.
        let victims = finding.consequences.iter().map(|it| &it.who);
        let mut all = finding.processes.iter().chain(victims);
        let who = all.find(|it| it.pid.is_some() || !it.host.is_empty());
        let mut id = finding.rule.to_owned();
        let host = who.map(|it| it.host.clone()).filter(|it| !it.is_empty());
        let pid = who.and_then(|it| it.pid).map(|pid| pid.to_string());
        id.extend(host.into_iter().chain(pid).map(|part| format!("/{part}")));
        let count: &mut u32 = uses.entry(id.clone()).or_default();
        *count += 1;
        id.extend((*count > 1).then(|| format!("#{count}")));
        (finding.id, finding.root) = (id, place == 0);
    }
}

fn exit_text(process: &Process) -> String {
    let exit = process.exit.as_ref();
    let status = exit.map(|exit| exit.status).unwrap_or_default();
    if process.verbs.queue_pairs.iter().any(|it| it.awaits_peer()) {
        return format!("{status} while waiting for a peer");
    }
    status.to_string()
}

/// The launcher of a process and its systemd service, which a fix must fit.
fn started_by(process: &Process) -> (Option<Launcher>, Option<&str>) {
    let allowance = process.environment.allowance.as_ref();
    (
        process.launcher(),
        allowance.and_then(|it| it.service.as_deref()),
    )
}

/// What a diagnosis alone says.
fn outline(
    diagnosis: &Diagnosis,
    (launcher, service): (Option<Launcher>, Option<&str>),
    time: Time,
) -> Finding {
    let mut fix = Vec::from_iter(diagnosis.fix_first.clone());
    fix.extend(
        diagnosis
            .rule
            .advice(diagnosis.fix.as_deref(), launcher, service),
    );
    Finding {
        time,
        id: String::new(),
        job: None,
        root: false,
        headline: String::new(),
        advice: String::new(),
        rule: diagnosis.rule.id,
        confidence: diagnosis.confidence,
        cause: diagnosis.cause.clone(),
        blame: diagnosis.rule.scope,
        effect: Effect::Failure,
        provisional: false,
        may_be_a_step: false,
        action: diagnosis.action,
        drain: Vec::new(),
        ranks: Vec::new(),
        processes: Vec::new(),
        call: None,
        expected: Expected::default(),
        steps: Vec::new(),
        evidence: diagnosis.evidence.clone(),
        table: diagnosis.table.clone(),
        caller: None,
        fix: fix.join("\n"),
        settle: diagnosis.settle.clone(),
        consequences: Vec::new(),
    }
}

fn traced(view: &JobView, blockers: &Blockers, log: &JobLog, root: &Root) -> Finding {
    let who = view.who;
    let mut members = root.members.clone();
    members.sort_by_key(|member| who[member.at_fault()].rank.unwrap_or(u32::MAX));
    let told = members[0];
    let diagnosis = &told.diagnosis;
    let culprit = &view.job.processes[told.at_fault()];

    // A fault that showed only later, or only in a peer, is shown where it was made.
    let divergence = diagnosis
        .site
        .as_ref()
        .map_or_else(|| told.divergence(), |site| Divergence::of(culprit, site));
    let is_victim = |member: &&&Suspect| {
        let elsewhere = member.diagnosis.site.as_ref().is_some_and(|site| {
            site.outcome != member.symptom.outcome && site.call.as_ref() != member.call()
        });
        elsewhere || member.at_fault() != member.index
    };
    let mut seen = HashSet::new();
    let at_fault = members
        .iter()
        .flat_map(|member| {
            [member.at_fault()]
                .into_iter()
                .chain(member.diagnosis.also.iter().copied())
        })
        .filter(|index| seen.insert(*index));
    let mut processes: Vec<_> = at_fault.map(|index| who[index].clone()).collect();
    let mut ranks: Vec<u32> = processes
        .iter()
        .filter_map(|who| who.rank)
        .filter(|_| diagnosis.blame != Blame::Unknown)
        .collect();
    let mut steps = divergence.rows();
    // What only slows the job need not lie at any call.
    if told.level == CausalLevel::Silent && told.call().is_none() && told.symptom.missing.is_none()
    {
        steps.clear();
    }
    if !diagnosis.absent.is_empty() {
        let untraced = |rank: &u32| Who {
            rank: Some(*rank),
            pid: None,
            host: String::new(),
        };
        processes = match &diagnosis.named[..] {
            [] => diagnosis.absent.iter().map(untraced).collect(),
            named => named.to_vec(),
        };
        (ranks, steps) = (diagnosis.absent.clone(), Vec::new());
    }
    ranks.sort_unstable();
    ranks.dedup();

    let effects = members
        .iter()
        .filter(is_victim)
        .chain(&root.effects)
        .filter(|effect| {
            effect.level != CausalLevel::Waiting
                || !seen.contains(&effect.index)
                || !diagnosis.absent.is_empty()
        });
    let call = divergence.site.call.as_deref();
    let time = call.map_or(told.time, |call| call.time);
    Finding {
        cause: root
            .logged_cause
            .as_ref()
            .unwrap_or(&diagnosis.cause)
            .clone(),
        ranks,
        processes,
        call: call.cloned(),
        expected: divergence.expected(diagnosis.arguments.clone()),
        steps,
        evidence: [diagnosis.evidence.clone(), quotes(log, &root.quoted, &[])].concat(),
        caller: call.and_then(align::caller),
        consequences: consequences(view, blockers, effects.copied()),
        ..outline(diagnosis, started_by(culprit), time)
    }
}

fn checked(view: &JobView, root: &Root) -> Finding {
    let (first, others) = (root.members[0], &root.members[1..]);
    let mut finding = outline(&first.diagnosis, started_by(first.process), first.time);
    // The last piece of evidence for a trial says which one it was.
    let trials = others.iter().filter(|it| it.origin == Origin::Trial);
    finding
        .evidence
        .extend(trials.filter_map(|it| it.diagnosis.evidence.last().cloned()));
    finding.processes.push(view.who[first.index].clone());
    finding
}

fn logged(
    view: &JobView,
    blockers: &Blockers,
    log: &JobLog,
    root: &Root,
    diagnosis: &Diagnosis,
) -> Finding {
    let mut processes = diagnosis.named.clone();
    processes.sort_by(|a, b| {
        (a.rank.is_none(), a.rank, &a.host, a.pid).cmp(&(b.rank.is_none(), b.rank, &b.host, b.pid))
    });
    processes.dedup();
    processes.retain(|who| who.rank.is_some() || who.pid.is_some() || !who.host.is_empty());
    let mut ranks: Vec<_> = processes.iter().filter_map(|who| who.rank).collect();
    ranks.dedup();
    let lines = || log.at(&diagnosis.lines);
    let first = lines()
        .find(|line| line.level < CausalLevel::Silent)
        .or(lines().next());
    let (step, stage) = log_words::step(first.map(|line| line.message));
    let quotes = quotes(
        log,
        &diagnosis.lines,
        &[&diagnosis.cited[..], &root.quoted].concat(),
    );
    Finding {
        ranks,
        processes,
        expected: Expected {
            step,
            stage: stage.into(),
            arguments: Vec::new(),
        },
        evidence: [quotes, diagnosis.evidence.clone()].concat(),
        consequences: consequences(
            view,
            blockers,
            root.members.iter().chain(&root.effects).copied(),
        ),
        ..outline(diagnosis, (log.launcher, None), Time::default())
    }
}

/// Equal messages from many ranks are quoted once.
fn quotes(log: &JobLog, lines: &[usize], cited: &[usize]) -> Vec<String> {
    let (mut messages, mut places) = (HashSet::new(), HashSet::new());
    let distinct = log.at(lines).filter(|line| messages.insert(line.message));
    let mut quoted: Vec<_> = distinct.take(MAX_QUOTED).collect();
    let more = HashSet::<_>::from_iter(lines).len() - quoted.len();
    quoted.extend(log.at(cited).take(MAX_QUOTED + 1));
    quoted.retain(|line| places.insert((line.file, line.number, line.text)));
    let more = (more > 0).then(|| format!("and {more} more like this"));
    quoted
        .iter()
        .map(|line| line.quoted())
        .chain(more)
        .collect()
}

fn consequences<'a>(
    view: &JobView,
    blockers: &Blockers,
    effects: impl Iterator<Item = &'a Suspect<'a>>,
) -> Vec<Consequence> {
    let mut said = HashSet::new();
    let consequence = |effect: &Suspect| {
        let text = effect_text(blockers, effect);
        said.insert((effect.index, text.clone()))
            .then(|| Consequence {
                who: view.who[effect.index].clone(),
                text,
                call: effect.call().map(|call| Call::clone(call)),
            })
    };
    effects.filter_map(consequence).collect()
}

fn logged_effects(log: &JobLog, root: &Root) -> Vec<Consequence> {
    let mut said = HashSet::new();
    let consequence = |(index, who): &(usize, Who)| {
        let line = &log.lines[*index];
        let text = log_words::effect(line.message);
        said.insert((line.process, text.clone()))
            .then(|| Consequence {
                who: who.clone(),
                text,
                call: None,
            })
    };
    let mut effects: Vec<_> = root.logged_effects.iter().filter_map(consequence).collect();
    effects.sort_by_key(|effect| (effect.who.rank.is_none(), effect.who.rank));
    effects
}

fn effect_text(blockers: &Blockers, effect: &Suspect) -> String {
    let step = || effect.divergence().expected(Vec::new()).step;
    match effect.level {
        CausalLevel::Crash | CausalLevel::Departure | CausalLevel::Exit => {
            exit_text(effect.process)
        }
        CausalLevel::Waiting => {
            let what = blockers.waiting_in.get(&effect.index);
            format!("waited in {}", what.cloned().unwrap_or_else(step))
        }
        _ => format!("failed in {} with {}", step(), effect.symptom.outcome),
    }
}
