//! `port-down`: the port was not active when the job came to use it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    prelude::*,
    reach::{self, Obstacle},
};
use crate::model::device::Port;

pub static RULE: Rule = Rule {
    id: "port-down",
    summary: "The RDMA port is not active.",
    evidence: "A connection or its first transfer fails on a port that is not ACTIVE, or a process fails after finding no active port. `check` also finds a port that is meant to be used: `NCCL_IB_HCA` names it, its interface has an address, or most other hosts that are explained with it have it up.",
    look_alikes: "`fabric-loss`, where the port went down under a connection. A spare port that is down, or one that `NCCL_IB_HCA` leaves out, is only a note.",
    scope: Scope::Host,
    action: Action::Investigate,
    tested: Tested::RealStack,
    fixes: &[Fix::Any(
        "see `ibstat` or `rdma link`; on Ethernet, `sudo ip link set DEV up`; for Polling, check the cable and the switch; for INIT, start a subnet manager",
    )],
};
pub static CHECKS: &[Check] = &[
    Check::Call(failure),
    Check::Job(job),
    Check::Preflight(preflight),
    Check::Log(log),
    Check::Notes(spares),
];

/// Each line of `evidence` gives the state of a port.
fn diagnosis(
    confidence: crate::trace::Confidence,
    cause: &str,
    evidence: Vec<String>,
) -> Diagnosis {
    // Only DOWN is this host's own link. Without a subnet manager, every host of the fabric is in INIT.
    let diagnosis = if evidence.iter().any(|line| line.contains(" is DOWN")) {
        RULE.says(confidence, cause).action(Action::Drain)
    } else {
        RULE.says(confidence, format!("{cause}, although the link is up"))
            .action(Action::Fix)
            .fix("no subnet manager has set the port up: start one on the switch, or `sudo systemctl enable --now opensm`")
    };
    diagnosis.and(evidence).settle("rdma link")
}

fn failure(failed: &FailedCall) -> Option<Diagnosis> {
    let needs_link = failed.failure.completion.is_some()
        || (failed.address().is_some() && failed.error() != "EINVAL");
    let state = failed
        .port()?
        .1
        .state()
        .filter(|state| needs_link && *state != "ACTIVE")?;
    Some(diagnosis(
        Likely,
        "the port that the connection uses is not active",
        vec![format!("{} is {state}", failed.port_name())],
    ))
}

const NONE_ACTIVE: &str = "no RDMA port that the job may use is active";

fn job(view: &JobView) -> Vec<Diagnosis> {
    view.each(|process| {
        let (_, evidence, site) =
            reach::dead_end(view, process).filter(|(kind, ..)| *kind == Obstacle::PortsDown)?;
        Some(diagnosis(Likely, NONE_ACTIVE, evidence).at(site))
    })
}

fn preflight(preflight: &Preflight) -> Option<Diagnosis> {
    preflight.without_trial()?;
    if let Some((Obstacle::PortsDown, evidence)) =
        reach::obstacle(preflight.process, preflight.source)
    {
        return Some(diagnosis(Proven, NONE_ACTIVE, evidence));
    }
    let (view, process) = (preflight.view, preflight.process);
    let meant = Vec::from_iter(inactive(process).filter_map(|(device, number, port)| {
        let why = purpose(view, process, device, number, port)?;
        Some((
            format!("{device} port {number}"),
            port.state_in_words()?,
            why,
        ))
    }));
    let cause = match &meant[..] {
        [] => return None,
        [(name, ..)] => format!("{name} is meant to be used and is not active"),
        [(first, ..), (second, ..)] => {
            format!("{first} and {second} are meant to be used and are not active")
        }
        _ => format!(
            "{} ports are meant to be used and are not active",
            meant.len()
        ),
    };
    let lines = meant
        .iter()
        .map(|(name, state, why)| format!("{name} is {state}, although {why}"));
    Some(diagnosis(Likely, &cause, lines.collect()))
}

fn inactive(process: &Process) -> impl Iterator<Item = (&str, u8, &Port)> {
    let all = process.verbs.ports();
    all.filter(|(.., port)| port.state().is_some_and(|state| state != "ACTIVE"))
}

/// What shows that a port is no spare.
fn purpose(
    view: &JobView,
    process: &Process,
    device: &str,
    number: u8,
    port: &Port,
) -> Option<String> {
    let by_name = || {
        let (list, origin) = process.setting("NCCL_IB_HCA")?;
        // A device's name alone asks for whichever of its ports is up, and a prefix for whichever device.
        let has_another =
            (process.verbs.ports()).any(|it| it.0 == device && it.2.state() == Some("ACTIVE"));
        let is_it = |entry: &str| {
            let mut parts = entry.trim().split(':');
            parts.next() == Some(device)
                && parts
                    .next()
                    .map_or(!has_another, |it| it.parse() == Ok(number))
        };
        (list.trim_start_matches('=').split(',').any(is_it)).then(|| format!("{origin} names it"))
    };
    let by_address = || {
        let sysfs = port.sysfs.as_ref()?;
        let mut interfaces = sysfs
            .netdev
            .iter()
            .chain(sysfs.gids.iter().flat_map(|it| &it.netdev));
        interfaces.find_map(|it| {
            Some(format!(
                "{it} has the address {}",
                process.environment.address_of(it)?
            ))
        })
    };
    let by_others = || {
        let others = view.census().port(device, number, port);
        let of = counted(others.all as u64, "other host");
        (others.are_mostly_better()).then(|| format!("it is up on {} of {of}", others.better))
    };
    process.admits(device, number).then_some(())?;
    by_name().or_else(by_address).or_else(by_others)
}

/// For each set of spare ports, the checked hosts that have it.
fn spares(view: &JobView) -> Vec<String> {
    const MOST: usize = 4;
    let mut hosts = BTreeMap::<_, BTreeSet<_>>::new();
    for (index, process) in view.processes().filter(|(_, it)| view.is_check(it)) {
        let is_usable = |(device, number, port): (&str, u8, &Port)| {
            port.state() == Some("ACTIVE") && process.admits(device, number)
        };
        let spare =
            inactive(process).filter(|it| purpose(view, process, it.0, it.1, it.2).is_none());
        let names = Vec::from_iter(spare.map(|(device, number, _)| format!("{device}:{number}")));
        if !names.is_empty() && process.verbs.ports().any(is_usable) {
            hosts
                .entry(names.join(", "))
                .or_default()
                .insert(&view.who[index].host);
        }
    }
    let note = |(names, hosts)| {
        format!(
            "not active on {}, and taken to be spare or left out by NCCL_IB_HCA: {names}",
            words::hosts(hosts)
        )
    };
    hosts.into_iter().take(MOST).map(note).collect()
}

/// In a log: a port that is not active. NCCL passes over one without a word.
fn log(log: &JobLog) -> Option<Diagnosis> {
    let settle = "ibv_devinfo | grep -E 'hca_id|state'";
    if let Some(lines) =
        log.failures(|line| line.is(Sign::PortDown) || line.is_verb(&["modify_qp"], &["ENETDOWN"]))
    {
        let is_down =
            |line: &&LogLine| !line.who.host.is_empty() && !line.text.contains("state is Init");
        let action = if lines.iter().all(is_down) {
            Action::Drain
        } else {
            RULE.action
        };
        return Some(
            RULE.explains(Likely, lines, "the RDMA port is not active", settle)
                .action(action),
        );
    }
    let no_port = log
        .sign(Sign::NoPort)
        .filter(|_| log.sign(Sign::NoVerbsLibrary).is_none())?;
    let found = RULE.explains(
        Possible,
        log.without_rdma()?,
        "NCCL takes only active ports, so it finds no device if all are down",
        settle,
    );
    Some(found.citing([no_port]))
}
