//! A PCIe link that has trained to less than both its ends can do.

use std::collections::BTreeSet;

use super::{InUse, RULE, Shortfall};
use crate::{
    rules::prelude::*,
    trace::environment::{PciDevice, PciLink},
};

/// A link on a device's way to the root.
struct Hop<'a> {
    /// Of its upper end, which the functions of one card share; or of the device, if that is not seen.
    address: &'a str,
    is_own: bool,
    lower: PciLink,
    upper: Option<PciLink>,
}

/// From the device up. A switch is two bridges, between which there is no link.
fn hops(device: &PciDevice) -> Vec<Hop<'_>> {
    let bridges = device
        .bridges
        .iter()
        .map(|it| (it.address.as_str(), it.link));
    let chain = Vec::from_iter(bridges.chain([(device.address.as_str(), device.link)]));
    let hops = chain.rchunks(2).enumerate().filter_map(|(at, ends)| {
        Some(Hop {
            address: ends[0].0,
            is_own: at == 0,
            lower: ends.last()?.1?,
            upper: ends[0].1.filter(|_| ends.len() == 2),
        })
    });
    hops.collect()
}

/// The first link that falls short, with what it runs at and what it could.
fn shortfall(device: &PciDevice) -> Option<(Hop<'_>, [String; 2])> {
    hops(device).into_iter().find_map(|hop| {
        let (lower, upper) = (hop.lower, hop.upper.unwrap_or(hop.lower));
        let width = lower.max_width.min(upper.max_width);
        if lower.width < width {
            return Some((hop, [lower.width, width].map(|it| format!("x{it}"))));
        }
        // An idle GPU lowers its link's speed, and an adapter does not.
        let speeds = [lower.speed?, lower.max_speed?.min(upper.max_speed?)];
        (device.name.is_some() && hop.is_own && speeds[0] < speeds[1]).then(|| {
            (
                hop,
                speeds.map(|it| format!("{} GT/s", f64::from(it) / 1000.0)),
            )
        })
    })
}

fn users(host: &InUse, device: &PciDevice) -> Vec<usize> {
    let Some(name) = &device.name else {
        return host
            .gpus
            .get(device.address.as_str())
            .cloned()
            .unwrap_or_default();
    };
    let ports = host.ports.iter().filter(|((device, _), _)| device == name);
    ports.flat_map(|(_, (_, users))| users.clone()).collect()
}

pub fn shortfalls(host: &InUse) -> Vec<Shortfall> {
    let hardware = &host.source.host.hardware;
    let (mut found, mut told) = (Vec::new(), BTreeSet::new());
    for kind in [&hardware.gpus, &hardware.adapters].into_iter().flatten() {
        for device in kind.iter().filter(|it| !users(host, it).is_empty()) {
            let Some((hop, [is, could])) =
                shortfall(device).filter(|(it, _)| told.insert(it.address))
            else {
                continue;
            };
            let what = match &device.name {
                Some(name) => format!("{name} ({})", device.address),
                None => format!("the GPU at {}", device.address),
            };
            let link = match hop.is_own {
                true => format!("the PCIe link of {what}"),
                false => format!("the PCIe link at {}, above {what},", hop.address),
            };
            let cause = format!("{link} runs at {is} instead of {could}");

            let is_behind = |it: &PciDevice| hops(it).iter().any(|it| it.address == hop.address);
            let limits = |it: &PciDevice| it.link.map(|it| (it.max_width, it.max_speed));
            let siblings = kind
                .iter()
                .filter(|it| !is_behind(it) && limits(it) == limits(device));
            let (short, sound): (Vec<_>, Vec<_>) = siblings.partition(|it| shortfall(it).is_some());
            let others = host.view.census().bus(device);
            let (confidence, evidence) = match (sound.len(), short.len()) {
                _ if others.are_mostly_better() => {
                    let of = counted(others.all as u64, "other host");
                    (
                        Likely,
                        format!("that link is faster on {} of {of}", others.better),
                    )
                }
                (sound, short) if others.all == 0 && sound > 0 => (
                    likely_if(sound > short),
                    format!(
                        "of the host's {} like it, {sound} run at their full width and speed",
                        counted((sound + short) as u64, "other device")
                    ),
                ),
                // A hypervisor makes up what its guests see of a link.
                (0, 0)
                    if others.all == 0
                        && hop.upper.is_some()
                        && hardware.virtual_machine != Some(true) =>
                {
                    (
                        Possible,
                        "there is no other like it to compare with, and its slot may be wired so"
                            .into(),
                    )
                }
                _ => {
                    found.push(Shortfall::ByDesign(format!(
                        "{cause}, which may be how it is built"
                    )));
                    continue;
                }
            };
            let diagnosis = RULE
                .says(confidence, cause)
                .because(evidence)
                .draining()
                .fix(
                    "power the host off and on; if the link stays so, reseat the card or its riser",
                )
                .settle(format!(
                    "sudo lspci -vv -s {} | grep -E 'LnkCap|LnkSta'",
                    words::quoted(hop.address)
                ));
            let behind = kind.iter().filter(|it| is_behind(it));
            found.push(Shortfall::Fault(
                diagnosis.into(),
                behind.flat_map(|it| users(host, it)).collect(),
            ));
        }
    }
    found
}
