//! Which of several active ports a rank takes.

use std::path::Path;

use super::sysfs::{Port, Slot};
use crate::cuda;
use crate::plan::Settings;

pub struct Choice {
    /// Its place in the list.
    pub device: usize,
    pub port: u8,
    pub reason: String,
}

/// `None` if there is nothing to choose.
pub fn choose(mut ports: Vec<Port>, settings: &Settings) -> Option<Choice> {
    ports.retain(Port::is_active);
    if ports.len() < 2 || settings.first_port {
        return None;
    }
    let address = settings.gpu.and_then(cuda::pci_address);
    let gpu = address.and_then(|it| Slot::at(&Path::new("/sys/bus/pci/devices").join(it)));
    pick(ports, gpu.as_ref(), settings.local_rank.unwrap_or(0))
}

fn pick(mut ports: Vec<Port>, gpu: Option<&Slot>, local_rank: usize) -> Option<Choice> {
    let active = ports.len();
    // A port of another kind, or a much slower one, is for storage or management.
    let fastest = ports.iter().min_by(|a, b| b.rate.total_cmp(&a.rate))?;
    let (is_infiniband, rate) = (fastest.is_infiniband, fastest.rate);
    ports.retain(|port| port.is_infiniband == is_infiniband && port.rate >= rate / 2.0);
    let way = |port: &Port| Some(distance(gpu?, port.slot.as_ref()?));
    let shortest = ports.iter().filter_map(way).min();
    ports.retain(|port| way(port) == shortest);
    let port = ports.get(local_rank.checked_rem(ports.len())?)?;
    let reason = match (shortest, ports.len()) {
        (Some(_), 1) => format!("the nearest to its GPU of {active} active ports"),
        (Some(_), near) => format!(
            "local rank {local_rank}'s among the {near} nearest to its GPU of {active} active ports"
        ),
        (None, _) => format!("local rank {local_rank}'s of {active} active ports"),
    };
    Some(Choice {
        device: port.device,
        port: port.number,
        reason,
    })
}

/// From the nearest to the farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    /// Under one host bridge, over so many links.
    Links(usize),
    SameSocket,
    OtherSocket,
}

fn distance(one: &Slot, other: &Slot) -> Distance {
    let pairs = one.path.iter().zip(&other.path);
    let shared: Vec<_> = pairs.take_while(|(a, b)| a == b).collect();
    if (shared.iter()).any(|(name, _)| name.as_encoded_bytes().starts_with(b"pci")) {
        Distance::Links(one.path.iter().chain(&other.path).count() - 2 * shared.len())
    } else if one.numa_node == other.numa_node {
        Distance::SameSocket
    } else {
        Distance::OtherSocket
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(numa_node: u8, path: &str) -> Slot {
        Slot {
            path: Path::new("/sys/devices").join(path),
            numa_node: numa_node.to_string(),
        }
    }

    fn ports(slots: impl IntoIterator<Item = Option<Slot>>) -> Vec<Port> {
        let port = |(device, slot)| Port {
            device,
            slot,
            rate: 400.0,
            ..Port::default()
        };
        slots.into_iter().enumerate().map(port).collect()
    }

    fn by_rank(ports: &[Port], gpu: Option<Slot>) -> [usize; 4] {
        [0, 1, 2, 3].map(|rank| pick(ports.into(), gpu.as_ref(), rank).unwrap().device)
    }

    #[test]
    fn a_switch_is_nearer_than_a_host_bridge_and_that_than_a_socket() {
        let all = [
            slot(1, "pci0000:80/80:01.0/81:00.0"),
            slot(0, "pci0000:40/40:01.0/41:00.0"),
            slot(0, "pci0000:10/10:02.0/18:00.0"),
            slot(0, "pci0000:10/10:01.0/11:00.0/12:01.0/14:00.0"),
        ];
        let all = ports(all.map(Some));
        let gpu = slot(0, "pci0000:10/10:01.0/11:00.0/12:00.0/13:00.0");
        for last in 0..4 {
            assert_eq!(by_rank(&all[..=last], Some(gpu.clone())), [last; 4]);
        }
    }

    #[test]
    fn ranks_share_out_the_ports_that_are_equally_near() {
        let paths = ["pci0000:10/a", "pci0000:20/b", "pci0000:20/c"];
        let all = ports(paths.map(|path| Some(slot(0, path))));
        assert_eq!(by_rank(&all, Some(slot(0, "pci0000:20/d"))), [1, 2, 1, 2]);
        assert_eq!(by_rank(&all, None), [0, 1, 2, 0]);
        let software = ports([None, None]);
        assert_eq!(by_rank(&software, Some(slot(0, "pci0/d"))), [0, 1, 0, 1]);
    }

    #[test]
    fn ports_for_storage_and_management_are_passed_over() {
        let mut all = ports([None, None, None, None]);
        (all[0].rate, all[2].is_infiniband) = (25.0, true);
        assert_eq!(by_rank(&all, None), [1, 3, 1, 3]);
    }
}
