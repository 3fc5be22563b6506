//! `link-degraded`: a PCIe link or a port runs below its width or its rate, or flaps.

mod pcie;
mod ports;

use std::collections::{BTreeMap, BTreeSet};

use super::prelude::*;
use crate::{
    model::{Source, device::Port},
    views::links::uses,
};

pub static RULE: Rule = Rule {
    id: "link-degraded",
    summary: "A PCIe link or a port runs below its width or its rate, or flaps.",
    evidence: "The PCIe link of a GPU or an adapter that the job uses, or one above it, has fewer lanes than both its ends can have, or an adapter's has a lower speed. Or a port is slower than on most other hosts, than all its siblings of the same model, or than it was. Or it has gone down twice, or once during a check or a snapshot. Without another host or a sibling to compare with, a PCIe link is only `possible`.",
    look_alikes: "A slot with fewer lanes; a link that is the same on all hosts or siblings; an idle GPU, which lowers its link's speed; a storage adapter of another model; `fabric-loss`, where the job fails as the port goes down.",
    scope: Scope::Host,
    action: Action::Investigate,
    tested: Tested::RealStack,
    fixes: &[Fix::Any(
        "reseat or replace that port's cable and transceivers, and check the rate that its switch port is set to",
    )],
};
pub static CHECKS: &[Check] = &[
    Check::Job(job),
    Check::Preflight(preflight),
    Check::Notes(notes),
];

/// The ports and GPUs of one host that a job uses, or in a check would use.
struct InUse<'a> {
    view: &'a JobView<'a>,
    source: &'a Source,
    is_check: bool,
    /// Each with the processes that use it.
    ports: BTreeMap<(&'a str, u8), (&'a Port, Vec<usize>)>,
    gpus: BTreeMap<&'a str, Vec<usize>>,
}

/// A link that is below what it could be.
enum Shortfall {
    Fault(Box<Diagnosis>, Vec<usize>),
    /// It may well be built so. This says how it is.
    ByDesign(String),
}

impl<'a> InUse<'a> {
    fn of(view: &'a JobView<'a>, members: &[usize]) -> Option<Self> {
        let first = &view.job.processes[*members.first()?];
        let (source, is_check) = (view.source(first), view.is_check(first));
        let (mut ports, mut gpus) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for &index in members {
            let process = &view.job.processes[index];
            for (device, number, port) in process.verbs.ports() {
                let is_used = match is_check {
                    true => port.state() == Some("ACTIVE") && process.admits(device, number),
                    false => uses(process, device, number),
                };
                if is_used {
                    let (_, users) = ports.entry((device, number)).or_insert((port, Vec::new()));
                    users.push(index);
                }
            }
            let listed = source.host.hardware.gpus.iter().flatten();
            let own = match is_check {
                true => listed.map(|it| it.address.as_str()).collect(),
                false => process.own_gpus(),
            };
            own.into_iter()
                .for_each(|bus| gpus.entry(bus).or_default().push(index));
        }
        Some(Self {
            view,
            source,
            is_check,
            ports,
            gpus,
        })
    }

    fn shortfalls(&self) -> impl Iterator<Item = Shortfall> {
        ports::shortfalls(self)
            .into_iter()
            .chain(pcie::shortfalls(self))
    }

    /// The surest first.
    fn faults(&self) -> Vec<(Diagnosis, Vec<usize>)> {
        let mut all = Vec::from_iter(self.shortfalls().filter_map(|it| match it {
            Shortfall::Fault(diagnosis, users) => Some((*diagnosis, users)),
            Shortfall::ByDesign(_) => None,
        }));
        all.sort_by_key(|(it, _)| it.confidence);
        all
    }
}

fn hosts<'a>(view: &'a JobView<'a>) -> impl Iterator<Item = InUse<'a>> {
    let all = view.by_source().into_values();
    all.filter_map(|members| InUse::of(view, &members))
}

fn job(view: &JobView) -> Vec<Diagnosis> {
    let faults = hosts(view)
        .filter(|it| !it.is_check)
        .flat_map(|it| it.faults());
    faults.map(|(it, users)| it.slowing(users)).collect()
}

fn preflight(preflight: &Preflight) -> Option<Diagnosis> {
    preflight.without_trial()?;
    let mut all = InUse::of(preflight.view, &[preflight.index])?
        .faults()
        .into_iter();
    Some(
        all.next()?
            .0
            .and(all.map(|(it, _)| format!("also, {}", it.cause))),
    )
}

/// What holds for many hosts is said once.
fn notes(view: &JobView) -> Vec<String> {
    const MOST: usize = 4;
    let mut notes = BTreeMap::<String, BTreeSet<&String>>::new();
    for host in hosts(view) {
        for shortfall in host.shortfalls() {
            if let Shortfall::ByDesign(note) = shortfall {
                notes
                    .entry(note)
                    .or_default()
                    .insert(&host.source.header.host);
            }
        }
    }
    let notes = notes.into_iter().take(MOST);
    notes
        .map(|(note, hosts)| format!("on {}, {note}", words::hosts(hosts)))
        .collect()
}
