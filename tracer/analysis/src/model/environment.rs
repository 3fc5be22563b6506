//! What is known of a process's limits and network, and of its host.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    rc::Rc,
};

use ipnet::IpNet;

use super::series::Series;
use crate::trace::environment::{
    Allowance, Counters, Hardware, Interface, KernelLine, KernelLineKind, Network, Trial,
};

/// More than a host has ports.
const MAX_PORTS: usize = 1024;

/// The latest readings for one process.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub allowance: Option<Rc<Allowance>>,
    pub network: Option<Rc<Network>>,
}

/// How a packet would leave.
#[derive(Debug, PartialEq, Eq)]
pub enum Way<'a> {
    Unknown,
    NoRoute,
    Through {
        interface: Option<&'a str>,
        gateway: Option<&'a str>,
    },
}

/// An address with its port, as a trace has it. An IPv4 address within IPv6 becomes plain IPv4.
pub fn endpoint(text: &str) -> Option<SocketAddr> {
    let address: SocketAddr = text.parse().ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

impl Environment {
    fn interfaces(&self) -> Option<&[Interface]> {
        self.network.as_ref()?.interfaces.as_deref()
    }

    /// Whether an interface or address that is not listed does not exist.
    pub fn is_whole(&self) -> bool {
        self.network
            .as_ref()
            .is_some_and(|network| network.interfaces.is_some() && !network.abridged)
    }

    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces()?
            .iter()
            .find(|interface| interface.name == name)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let interfaces = self.interfaces().into_iter().flatten();
        interfaces.flat_map(subnets).map(|net| net.addr())
    }

    /// The first address that somebody has given an interface: any but a link-local one.
    pub fn address_of(&self, interface: &str) -> Option<IpNet> {
        subnets(self.interface(interface)?).find(|net| match net.addr() {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        })
    }

    /// The interface into whose subnet `address` falls, the narrowest first.
    pub fn interface_near(&self, address: IpAddr) -> Option<&Interface> {
        let width = |interface: &Interface| {
            subnets(interface)
                .filter(|net| net.contains(&address))
                .map(|net| net.prefix_len())
                .max()
        };
        self.interfaces()?
            .iter()
            .filter(|interface| width(interface).is_some())
            .max_by_key(|interface| width(interface))
    }

    /// Whether `address` is one of the process's own; `None` if that is unknown.
    pub fn is_own(&self, address: IpAddr) -> Option<bool> {
        if address.is_loopback() || address.is_unspecified() {
            return Some(true);
        }
        let is_listed = self
            .interfaces()?
            .iter()
            .flat_map(subnets)
            .any(|net| net.addr() == address);
        (is_listed || self.is_whole()).then_some(is_listed)
    }

    /// The route to `address`. RoCE looks only at those of its GID's interface, which `only` names.
    pub fn way_to(&self, address: IpAddr, only: Option<&str>) -> Way<'_> {
        let Some(routes) = self
            .network
            .as_ref()
            .and_then(|network| network.routes.as_ref())
        else {
            return Way::Unknown;
        };
        routes
            .iter()
            .filter(|route| only.is_none() || route.interface.as_deref() == only)
            .filter_map(|route| Some((route.destination.parse::<IpNet>().ok()?, route)))
            .filter(|(net, _)| net.contains(&address))
            .max_by_key(|(net, _)| net.prefix_len())
            .map_or(Way::NoRoute, |(_, route)| Way::Through {
                interface: route.interface.as_deref(),
                gateway: route.gateway.as_deref(),
            })
    }

    /// The state of the neighbour entry for `address`, if there is one.
    pub fn neighbour(&self, address: IpAddr) -> Option<&str> {
        let neighbours = self.network.as_ref()?.neighbours.as_ref()?;
        let entry = neighbours
            .iter()
            .find(|entry| entry.address.parse() == Ok(address))?;
        Some(&entry.state)
    }

    pub fn listeners(&self) -> impl Iterator<Item = SocketAddr> {
        let listed = self
            .network
            .iter()
            .flat_map(|network| network.listeners.iter().flatten());
        listed.filter_map(|text| endpoint(text))
    }
}

fn subnets(interface: &Interface) -> impl Iterator<Item = IpNet> {
    interface
        .addresses
        .iter()
        .filter_map(|text| text.parse().ok())
}

/// What one trace says of its host.
#[derive(Debug, Default)]
pub struct Host {
    /// All unknown, until a record has come.
    pub hardware: Hardware,
    /// The latest for each device and port.
    pub counters: BTreeMap<(String, u8), Counters>,
    pub series: BTreeMap<(String, u8), Series>,
    pub trials: Vec<Trial>,
}

impl Host {
    pub fn add_counters(&mut self, counters: Counters) {
        let port = (counters.device.clone(), counters.port);
        // A periodic reading can be written after a later one.
        let is_wanted = match self.counters.get(&port) {
            Some(known) => known.time <= counters.time,
            None => self.counters.len() < MAX_PORTS,
        };
        if is_wanted {
            self.series
                .entry(port.clone())
                .or_default()
                .add_counters(&counters);
            self.counters.insert(port, counters);
        }
    }

    pub fn add_trial(&mut self, trial: Trial) {
        if self.trials.len() < MAX_PORTS {
            self.trials.push(trial);
        }
    }

    pub fn kernel_lines(
        &self,
        kind: KernelLineKind,
    ) -> impl DoubleEndedIterator<Item = &KernelLine> {
        self.hardware
            .kernel_lines
            .iter()
            .flatten()
            .filter(move |line| line.kind == kind)
    }

    pub fn gpu_count(&self) -> Option<usize> {
        self.hardware.gpus.as_ref().map(Vec::len)
    }
}
