//! The network interface on which a rank listens.

use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use crate::Error;
use crate::plan::{NameFilter, Settings};

/// NCCL's order, without `NCCL_SOCKET_IFNAME`.
const PREFERENCES: [&str; 5] = ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"];

/// A new listener on the interface that NCCL would take, with that interface's name.
///
/// A job that meets on `loopback` is on one host, and by default stays there.
pub fn listen(settings: &Settings, loopback: bool) -> Result<(String, TcpListener), Error> {
    let all =
        getifaddrs().map_err(|errno| Error::system("list the network interfaces")(errno.into()))?;
    let running = all.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING));
    let addressed = running.filter_map(|entry| {
        let address = address_of(entry.address?).filter(|it| it.ip() != Ipv6Addr::LOCALHOST)?;
        Some((entry.interface_name, address))
    });
    let (name, address) = choose(&addressed.collect::<Vec<_>>(), settings, loopback)?;
    let listener =
        TcpListener::bind(address).map_err(Error::system("listen for the other ranks"))?;
    Ok((name, listener))
}

pub fn address_of(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
    v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))
}

fn choose(
    interfaces: &[(String, SocketAddr)],
    settings: &Settings,
    loopback: bool,
) -> Result<(String, SocketAddr), Error> {
    let filters: Vec<_> = match &settings.interfaces {
        filter if filter.is_set() => vec![filter.clone()],
        _ if loopback => NameFilter::parse("=lo").into_iter().collect(),
        _ => PREFERENCES
            .into_iter()
            .filter_map(NameFilter::parse)
            .collect(),
    };
    let first = |filter: &NameFilter| interfaces.iter().find(|(name, _)| filter.admits_name(name));
    filters.iter().find_map(first).cloned().ok_or_else(|| {
        let mut names: Vec<_> = interfaces.iter().map(|(name, _)| name.clone()).collect();
        names.sort();
        names.dedup();
        Error::NoInterface(names)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str], filter: &str, loopback: bool) -> Result<String, Error> {
        let address = SocketAddr::from(([192, 0, 2, 1], 0));
        let interfaces: Vec<_> = names.iter().map(|n| (n.to_string(), address)).collect();
        let settings = Settings {
            interfaces: NameFilter::parse(filter).unwrap_or_default(),
            ..Settings::default()
        };
        choose(&interfaces, &settings, loopback).map(|(name, _)| name)
    }

    #[test]
    fn interfaces_are_taken_in_nccls_order() {
        let all = ["virbr0", "lo", "docker0", "eth10", "eth1", "ib0"];
        let best = [6, 5, 3, 2, 1].map(|n| chosen(&all[..n], "", false).unwrap());
        assert_eq!(best, ["ib0", "eth10", "docker0", "lo", "virbr0"]);
        assert_eq!(chosen(&all, "", true).unwrap(), "lo");
        for (filter, name) in [("eth1", "eth10"), ("=eth1", "eth1"), ("^vir,lo", "docker0")] {
            assert_eq!(chosen(&all, filter, true).unwrap(), name);
        }
        let refusal = chosen(&all[..2], "eth", false).unwrap_err().to_string();
        assert!(refusal.contains("NCCL_SOCKET_IFNAME") && refusal.contains("lo, virbr0"));
    }
}
