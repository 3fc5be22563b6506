//! What keeps a process from the RDMA devices of its host.

use super::input::preflight::Preflight;
use crate::{
    diagnosis::Diagnosis,
    model::{
        Source, benign,
        process::{Involvement, Process},
    },
    trace::{Family, environment::RdmaAccess},
    views::{JobView, Site},
};

/// In the order in which a program meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Disabled,
    NoLibrary,
    NoNode,
    NoProvider,
    /// The list of devices is empty, and it is not known why.
    NoDevice,
    NoPermission,
    Filtered,
    PortsDown,
}

/// The first obstacle that bars every device, with its evidence.
pub fn obstacle(process: &Process, source: &Source) -> Option<(Obstacle, Vec<String>)> {
    let allowance = process.environment.allowance.as_deref();
    let devices: &[RdmaAccess] = allowance
        .and_then(|allowance| allowance.rdma_access.as_deref())
        .unwrap_or_default();
    let every = |kind, barred: fn(&RdmaAccess) -> Option<String>| {
        let lines: Vec<_> = devices.iter().map(barred).collect::<Option<_>>()?;
        (!lines.is_empty()).then_some((kind, lines))
    };
    let disabled = || {
        let by_switch = process
            .setting("NCCL_IB_DISABLE")
            .filter(|(value, _)| *value != "0");
        let by_name = || {
            process
                .setting("NCCL_NET")
                .filter(|(value, _)| value.eq_ignore_ascii_case("socket"))
        };
        Some((
            Obstacle::Disabled,
            vec![format!("{} turns it off", by_switch.or_else(by_name)?.1)],
        ))
    };
    let no_library = || {
        let lacks =
            allowance?.has_libibverbs == Some(false) && process.library(Family::Verbs).is_none();
        (lacks && !devices.is_empty()).then(|| {
            (
                Obstacle::NoLibrary,
                vec!["the process's loader finds no libibverbs".into()],
            )
        })
    };
    let empty_list = || {
        let known = source.header.rdma_devices.join(", ");
        let line = match known.as_str() {
            "" => "the list of devices is empty, and none was found in sysfs".into(),
            _ => format!("the list of devices is empty, although the host has {known}"),
        };
        (process.verbs.listing.as_ref()?.unsigned("num_devices") == Some(0))
            .then(|| (Obstacle::NoDevice, vec![line]))
    };
    disabled()
        .or_else(no_library)
        .or_else(|| every(Obstacle::NoNode, |access| {
            (!access.node_exists?).then(|| format!("{} needs {}, which does not exist for the process", access.device, node(access)))
        }))
        .or_else(|| every(Obstacle::NoProvider, |access| {
            let provider = access.provider.as_deref().unwrap_or("a");
            (!access.provider_installed?).then(|| format!("{} needs the {provider} provider, which is not installed or has no file in libibverbs.d", access.device))
        }))
        .or_else(empty_list)
        .or_else(|| every(Obstacle::NoPermission, |access| {
            (!access.node_permitted?).then(|| format!("the mode of {} does not let the process read and write it", node(access)))
        }))
        .or_else(|| ports(process, devices))
}

pub fn node(access: &RdmaAccess) -> &str {
    access
        .node
        .as_deref()
        .unwrap_or("a node in /dev/infiniband")
}

fn ports(process: &Process, devices: &[RdmaAccess]) -> Option<(Obstacle, Vec<String>)> {
    // A device whose ports have no record may be the one that works.
    let may_work = |access: &RdmaAccess| {
        ![access.node_exists, access.active].contains(&Some(false))
            && process.admits(&access.device, 1)
            && !process
                .verbs
                .ports()
                .any(|(device, ..)| *device == access.device)
    };
    if devices.iter().any(may_work) {
        return None;
    }
    let (admitted, others): (Vec<_>, Vec<_>) = process
        .verbs
        .ports()
        .partition(|(device, number, _)| process.admits(device, *number));
    if admitted.is_empty() {
        let names: Vec<_> = others
            .iter()
            .map(|(device, number, _)| format!("{device}:{number}"))
            .collect();
        let (_, origin) = process
            .setting("NCCL_IB_HCA")
            .filter(|_| !names.is_empty())?;
        return Some((
            Obstacle::Filtered,
            vec![format!("{origin} matches none of {}", names.join(", "))],
        ));
    }
    let lines = admitted.iter().map(|(device, number, port)| {
        let state = port
            .state_in_words()
            .filter(|_| port.state() != Some("ACTIVE"))?;
        Some(format!("{device} port {number} is {state}"))
    });
    Some((Obstacle::PortsDown, lines.collect::<Option<_>>()?))
}

/// For a process that looked for a device, and did nothing more once it had found none that it
/// could use: why, and the call that told it so.
pub fn dead_end(view: &JobView, process: &Process) -> Option<(Obstacle, Vec<String>, Site)> {
    let listing = process.verbs.listing.as_ref()?;
    let went_on = process.progress.nccl.max(process.rendezvous.met) > Some(listing.time);
    let has_failed = process.failures.open.iter().any(|failure| {
        failure.call.family() == Family::Verbs && !benign::was_optional(failure, process)
    });
    if went_on || has_failed || !process.verbs.queue_pairs.is_empty() {
        return None;
    }
    let source = view.source(process);
    let (kind, evidence) = obstacle(process, source)?;
    // Many programs look for a device in passing, and a tool may list ports that are down.
    let is_expected = source.header.rdma_devices.is_empty()
        || kind == Obstacle::PortsDown
        || process.gpu_memory.used
        || process.involvement == Involvement::Communicates;
    if (is_expected && process.failed_exit().is_none()) || process.until().is_none() {
        return None;
    }
    let query = process
        .verbs
        .ports()
        .find_map(|(_, _, port)| port.query.as_ref());
    let site = match query.filter(|_| kind == Obstacle::PortsDown) {
        Some(query) => Site::call(query).outcome("ok  the port is not active"),
        None => Site::call(listing).outcome("ok  no device to use"),
    };
    Some((kind, evidence, site))
}

/// What a rule says of an obstacle and its evidence, if that obstacle is the rule's.
type Wording = fn(Obstacle, Vec<String>) -> Option<Diagnosis>;

/// The processes that got no further than an obstacle which `say` knows.
pub fn in_trace(view: &JobView, say: Wording) -> Vec<Diagnosis> {
    view.each(|process| {
        let (kind, evidence, site) = dead_end(view, process)?;
        Some(say(kind, evidence)?.at(site))
    })
}

/// The same for a host that is checked.
pub fn in_check(preflight: &Preflight, say: Wording) -> Option<Diagnosis> {
    preflight.of_rdma()?;
    let (kind, evidence) = obstacle(preflight.process, preflight.source)?;
    say(kind, evidence)
}
