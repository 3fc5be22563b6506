//! How each host has the port or the PCI device of one name. The hosts of a cluster are built alike,
//! so what most of them have is what was meant.

use std::collections::{BTreeMap, HashSet};

use crate::{model::device::Port, trace::environment::PciDevice, views::JobView};

type PortName = (String, u8, Option<String>);

fn port_name(device: &str, number: u8, port: &Port) -> PortName {
    (device.into(), number, port.model().map(String::from))
}

/// How many hosts have each value.
type Counts = BTreeMap<u64, usize>;

#[derive(Default)]
pub struct Census {
    /// By device, number and model.
    ports: BTreeMap<PortName, Counts>,
    /// By address.
    buses: BTreeMap<String, Counts>,
}

/// Of the other hosts that have the same thing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Others {
    pub all: usize,
    /// Those on which it is up or faster, and the best among them.
    pub better: usize,
    pub best: u64,
}

impl Others {
    fn of(counts: Option<&Counts>, own: u64) -> Self {
        let all = || counts.into_iter().flatten();
        Self {
            all: all()
                .map(|(_, hosts)| hosts)
                .sum::<usize>()
                .saturating_sub(1),
            better: all()
                .filter(|(it, _)| **it > own)
                .map(|(_, hosts)| hosts)
                .sum(),
            best: all().map(|(it, _)| *it).max().unwrap_or(own),
        }
    }

    pub fn are_mostly_better(&self) -> bool {
        2 * self.better > self.all
    }
}

/// 0 for a port that is not active, and otherwise its rate in Mb/s, or 1 if that is unknown.
fn standing(port: &Port) -> Option<u64> {
    let rate = port.sysfs.as_ref()?.rate_mbps.unwrap_or(0).max(1);
    Some(rate * u64::from(port.state()? == "ACTIVE"))
}

/// The lanes of the narrowest link on its way to the root. An adapter's speed counts too.
fn capacity(device: &PciDevice) -> Option<u64> {
    let links = device
        .bridges
        .iter()
        .filter_map(|it| it.link)
        .chain(device.link);
    let speed = device.name.as_ref().and_then(|_| device.link?.speed);
    Some(u64::from(links.map(|it| it.width).min()?) * u64::from(speed.unwrap_or(1)))
}

impl Census {
    pub fn of(view: &JobView) -> Self {
        let mut census = Self::default();
        let (mut ports, mut hosts) = (HashSet::new(), HashSet::new());
        for (_, process) in view.processes() {
            let host = view.job.host(process);
            for (device, number, port) in process.verbs.ports() {
                if let Some(value) = standing(port).filter(|_| ports.insert((host, device, number)))
                {
                    let counts = census
                        .ports
                        .entry(port_name(device, number, port))
                        .or_default();
                    *counts.entry(value).or_default() += 1;
                }
            }
            let hardware = &view.source(process).host.hardware;
            let devices = hardware.gpus.iter().chain(&hardware.adapters).flatten();
            for device in devices.filter(|it| hosts.insert((host, &it.address))) {
                if let Some(value) = capacity(device) {
                    let counts = census.buses.entry(device.address.clone()).or_default();
                    *counts.entry(value).or_default() += 1;
                }
            }
        }
        census
    }

    /// For a port that is active, only the hosts on which it is active too.
    pub fn port(&self, device: &str, number: u8, port: &Port) -> Others {
        let Some(own) = standing(port) else {
            return Others::default();
        };
        let counts = self.ports.get(&port_name(device, number, port));
        let down = counts.and_then(|it| it.get(&0)).filter(|_| own > 0);
        let others = Others::of(counts, own);
        Others {
            all: others.all.saturating_sub(down.copied().unwrap_or(0)),
            ..others
        }
    }

    pub fn bus(&self, device: &PciDevice) -> Others {
        let counts = self.buses.get(device.address.as_str());
        capacity(device).map_or_else(Others::default, |own| Others::of(counts, own))
    }
}
