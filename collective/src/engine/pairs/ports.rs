//! The ports that a rank can offer for trials.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::engine::bootstrap::{Medium, interface};
use crate::engine::rdma::sysfs;
use crate::ibv::{DeviceList, gid_entry};
use crate::plan::{self, Settings, Transport};
use crate::verbs::{self, GidKind, LinkLayer, Mtu};

/// An RDMA port, or the interface that TCP takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    /// The device, or the interface.
    pub device: String,
    /// From 1.
    pub number: u8,
    /// What it speaks.
    pub medium: Medium,
    /// Its state, unless that is `ACTIVE`.
    pub down: Option<String>,
    /// In Gb/s, as the port states it; 0 if it does not.
    pub rate: f64,
    /// The network of its GID, unless that is link-local.
    pub subnet: Option<IpAddr>,
    /// Its device's address on the PCI bus.
    pub slot: Option<String>,
    /// The CPUs next to it, as in `0-55,112-167`.
    pub cpus: Option<String>,
}

/// The RDMA ports that the settings admit, up or down; without any, the interface for TCP.
///
/// `loopback` says that the ranks have met at localhost.
pub fn ports(settings: &Settings, loopback: bool) -> Result<Vec<Port>, Error> {
    let list = (settings.transport != Some(Transport::Tcp)).then(DeviceList::get);
    let found = match list {
        Some(Ok(list)) => sysfs::ports(&list, settings),
        None | Some(Err(Error::Library(_) | Error::NoDevice)) => Vec::new(),
        Some(Err(error)) => return Err(error),
    };
    if found.is_empty() && settings.transport != Some(Transport::Verbs) {
        return Ok(vec![Port {
            device: interface::listen(settings, loopback)?.0,
            number: 1,
            medium: Medium::Tcp,
            down: None,
            rate: 0.0,
            subnet: None,
            slot: None,
            cpus: None,
        }]);
    }
    let describe = |port: sysfs::Port| {
        let slot = port.slot.as_ref().map(|slot| &slot.path);
        Port {
            number: port.number,
            medium: match port.is_infiniband {
                true => Medium::InfiniBand,
                false => Medium::Roce,
            },
            down: (!port.is_active()).then(|| port.state.clone()),
            rate: port.rate,
            subnet: subnet(&port, settings),
            slot: slot.and_then(|path| Some(path.file_name()?.to_str()?.into())),
            cpus: slot.and_then(|path| sysfs::read(path, "local_cpulist")),
            device: port.name,
        }
    };
    Ok(found.into_iter().map(describe).collect())
}

fn subnet(port: &sysfs::Port, settings: &Settings) -> Option<IpAddr> {
    let table = verbs::Port {
        number: port.number,
        link_layer: match port.is_infiniband {
            true => LinkLayer::InfiniBand,
            false => LinkLayer::Ethernet,
        },
        lid: 0,
        active_mtu: Mtu::from_code(1)?,
        grh_required: false,
        gids: Vec::from_iter((0..=u8::MAX).filter_map(|index| gid_entry(&port.folder, index))),
    };
    let gid = plan::choose_gid(&table, settings)?.gid;
    let address = Some(Ipv6Addr::from(gid.0)).filter(|_| gid.kind() != GidKind::LinkLocal)?;
    let mask = match port.is_infiniband {
        true => Ipv6Addr::from_bits(u128::MAX << 64).into(),
        false => netmask(address.to_canonical())?,
    };
    Some(match (address.to_canonical(), mask) {
        (IpAddr::V4(address), IpAddr::V4(mask)) => (address & mask).into(),
        (IpAddr::V6(address), IpAddr::V6(mask)) => (address & mask).into(),
        _ => return None,
    })
}

fn netmask(address: IpAddr) -> Option<IpAddr> {
    let ip = |it: Option<SockaddrStorage>| {
        it.and_then(interface::address_of)
            .as_ref()
            .map(SocketAddr::ip)
    };
    let mut entries = getifaddrs().ok()?;
    ip(entries.find(|it| ip(it.address) == Some(address))?.netmask)
}
