//! The ports of an RDMA device, from sysfs as a process sees it.

use std::{collections::BTreeMap, fs::File, io::Read, os::fd::OwnedFd, path::Path};

use ibtrace_collective::verbs::{Gid, GidKind};
use nix::{
    fcntl::{OFlag, ResolveFlag, open, readlinkat},
    sys::{
        stat::Mode,
        statfs::{SYSFS_MAGIC, fstatfs},
    },
};

use super::{
    clock, confined,
    view::{names_in, path_of},
};
use crate::trace::{GidSlot, Port};

/// The providers of libibverbs, by the driver of the underlying device or by what a software device calls itself.
const PROVIDERS: [(&str, &str); 17] = [
    ("mlx5_core", "mlx5"),
    ("mlx5_core.sf", "mlx5"),
    ("mlx4_core", "mlx4"),
    ("ice", "irdma"),
    ("i40e", "irdma"),
    ("idpf", "irdma"),
    ("bnxt_en", "bnxt_re"),
    ("efa", "efa"),
    ("cxgb4", "cxgb4"),
    ("qede", "qedr"),
    ("hfi1", "hfi1verbs"),
    ("hns3", "hns"),
    ("erdma", "erdma"),
    ("mana", "mana"),
    ("vmw_pvrdma", "vmw_pvrdma"),
    ("rxe", "rxe"),
    ("Software iWARP stack", "siw"),
];
/// What is in the names of the counters of trouble, as opposed to those of traffic.
const TROUBLE: [&str; 14] = [
    "err", "discard", "drop", "retr", "down", "seq", "out_of", "cnp", "ecn", "nak", "dup", "wait",
    "exceed", "rnr",
];
const MAX_PKEYS: u16 = 256;

/// The names of the host's devices.
pub fn devices() -> Vec<String> {
    names_in(Path::new("/sys/class/infiniband")).unwrap_or_default()
}

/// The counters of traffic, each with the amount that it counts as one: by the standard's names, and
/// by those of Soft-RoCE, EFA and Broadcom.
const TRAFFIC: [&[(&str, u64)]; 4] = [
    &[
        ("counters/port_xmit_packets", 1),
        ("hw_counters/sent_pkts", 1),
        ("hw_counters/tx_pkts", 1),
    ],
    &[
        ("counters/port_rcv_packets", 1),
        ("hw_counters/rcvd_pkts", 1),
        ("hw_counters/rx_pkts", 1),
    ],
    &[
        ("counters/port_xmit_data", 4),
        ("hw_counters/sent_bytes", 1),
        ("hw_counters/tx_bytes", 1),
    ],
    &[
        ("counters/port_rcv_data", 4),
        ("hw_counters/rcvd_bytes", 1),
        ("hw_counters/rx_bytes", 1),
    ],
];

/// One reading of a port.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub trouble: BTreeMap<String, u64>,
    /// Packets sent and received, and then bytes, where it has such counters.
    pub traffic: [Option<u64>; 4],
    pub state: Option<String>,
    pub rate_mbps: Option<u64>,
}

/// A mount of sysfs. It stays readable after the process whose view it is has gone.
#[derive(Debug)]
pub struct Sysfs(OwnedFd);

impl Sysfs {
    pub fn of(pid: u32) -> Option<Self> {
        Self::at(format!("/proc/{pid}/root/sys").as_ref())
    }

    pub(crate) fn at(folder: &Path) -> Option<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let root = open(folder, flags, Mode::empty()).ok()?;
        (fstatfs(&root).ok()?.filesystem_type() == SYSFS_MAGIC).then_some(Self(root))
    }

    /// Never leaves the mount, so a target cannot make root read a file of its choosing.
    fn open(&self, path: &str, flags: OFlag) -> Option<OwnedFd> {
        let within = ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_XDEV;
        confined::open(&self.0, path.as_ref(), flags, within).ok()
    }

    fn directory(&self, path: &str) -> Option<Self> {
        self.open(path, OFlag::O_PATH | OFlag::O_DIRECTORY)
            .map(Self)
    }

    fn read(&self, path: &str) -> Option<String> {
        let mut text = [0; 128];
        let len = File::from(self.open(path, OFlag::O_RDONLY)?)
            .read(&mut text)
            .ok()?;
        Some(String::from_utf8_lossy(&text[..len]).trim().into())
    }

    /// The device behind a node such as `uverbs0`.
    pub(crate) fn device_of(&self, node: &str) -> Option<String> {
        self.read(&format!("class/infiniband_verbs/{node}/ibdev"))
    }

    fn list(&self, path: &str) -> Option<Vec<String>> {
        names_in(&path_of(&self.directory(path)?.0)).ok()
    }

    pub fn devices(&self) -> Option<Vec<String>> {
        let has_class = self
            .list("class")?
            .iter()
            .any(|class| class == "infiniband");
        if has_class {
            self.list("class/infiniband")
        } else {
            Some(Vec::new())
        }
    }

    /// The node, such as `uverbs0`, of each device that has one.
    pub(crate) fn nodes(&self) -> BTreeMap<String, String> {
        let nodes = self.list("class/infiniband_verbs").into_iter().flatten();
        nodes
            .filter_map(|node| Some((self.device_of(&node)?, node)))
            .collect()
    }

    fn driver(&self, device: &str) -> Option<String> {
        let parent = self.directory(&format!("class/infiniband/{device}/device"))?;
        let target = readlinkat(&parent.0, "driver").ok()?;
        Some(
            Path::new(&target)
                .file_name()?
                .to_string_lossy()
                .into_owned(),
        )
    }

    pub(crate) fn provider(&self, device: &str) -> Option<&'static str> {
        // A software device comes first, since it can lie on top of any other.
        let names = [
            self.read(&format!("class/infiniband/{device}/node_desc")),
            self.driver(device),
        ];
        let provider = |name: String| PROVIDERS.into_iter().find(|(known, _)| *known == name);
        Some(names.into_iter().flatten().find_map(provider)?.1)
    }

    fn port_folders(&self, device: &str) -> impl Iterator<Item = (u8, Self)> {
        (1..=u8::MAX).map_while(move |number| {
            Some((
                number,
                self.directory(&format!("class/infiniband/{device}/ports/{number}"))?,
            ))
        })
    }

    /// `ACTIVE` from `4: ACTIVE`.
    fn state(&self, name: &str) -> Option<String> {
        Some(self.read(name)?.split_once(": ")?.1.into())
    }

    fn hexadecimal(&self, name: &str) -> Option<u16> {
        u16::from_str_radix(self.read(name)?.strip_prefix("0x")?, 16).ok()
    }

    pub(crate) fn is_active(&self, device: &str) -> Option<bool> {
        let states: Option<Vec<_>> = self
            .port_folders(device)
            .map(|(_, port)| port.state("state"))
            .collect();
        Some(
            states
                .filter(|states| !states.is_empty())?
                .contains(&"ACTIVE".into()),
        )
    }

    pub(crate) fn totals(&self, device: &str) -> BTreeMap<u8, Totals> {
        // Soft-RoCE counts no bytes, so those of the interface beneath it stand in.
        let parent = self.read(&format!("class/infiniband/{device}/parent"));
        let beneath =
            |name| self.number(&format!("class/net/{}/statistics/{name}", parent.as_ref()?));
        let totals = |port: Self| {
            let [sent, received, sent_bytes, received_bytes] = TRAFFIC.map(|names| {
                let read = |(name, unit): &(&str, u64)| Some((port.number(name)?, *unit));
                let (total, unit) = names.iter().find_map(read)?;
                // A counter of 32 bits stays at its largest value.
                (total != u64::from(u32::MAX)).then(|| total.wrapping_mul(unit))
            });
            let sent_bytes = sent_bytes.or_else(|| beneath("tx_bytes"));
            let received_bytes = received_bytes.or_else(|| beneath("rx_bytes"));
            Totals {
                trouble: port.trouble(),
                traffic: [sent, received, sent_bytes, received_bytes],
                state: port.state("state"),
                rate_mbps: port.rate(),
            }
        };
        self.port_folders(device)
            .map(|(number, port)| (number, totals(port)))
            .collect()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.read(name)?.parse().ok()
    }

    fn trouble(&self) -> BTreeMap<String, u64> {
        let is_trouble = |name: &String| {
            let name = name.to_lowercase();
            TROUBLE.iter().any(|word| name.contains(word)) && !name.contains("deferred")
        };
        let mut totals = BTreeMap::new();
        for folder in ["counters", "hw_counters"] {
            for name in self.list(folder).into_iter().flatten().filter(is_trouble) {
                let total = self.number(&format!("{folder}/{name}"));
                totals.extend(total.map(|total| (name, total)));
            }
        }
        totals
    }

    /// In Mb/s, from `2.5 Gb/sec (1X SDR)`.
    fn rate(&self) -> Option<u64> {
        let gigabits: f64 = self.read("rate")?.split_once(" Gb/")?.0.parse().ok()?;
        Some((gigabits * 1000.0) as u64)
    }

    /// The interface under a software device, or the adapter's own for this port. A GID names none
    /// on InfiniBand, and on RoCE none while the port is down.
    fn netdev(&self, device: &str, port: u8) -> Option<String> {
        let folder = format!("class/infiniband/{device}");
        let is_own = |name: &String| {
            self.number(&format!("{folder}/device/net/{name}/dev_port"))
                == Some(u64::from(port) - 1)
        };
        // A partition's interface has a longer name than its parent.
        let own = || {
            self.list(&format!("{folder}/device/net"))?
                .into_iter()
                .filter(is_own)
                .min()
        };
        self.read(&format!("{folder}/parent")).or_else(own)
    }

    fn pkeys(&self) -> Option<Vec<u16>> {
        let mut keys: Vec<_> = (0..MAX_PKEYS)
            .map_while(|index| self.hexadecimal(&format!("pkeys/{index}")))
            .collect();
        keys.first()?;
        // The top bit only says whether the port is a full member.
        while keys.pop_if(|key| *key & 0x7fff == 0).is_some() {}
        Some(keys)
    }

    /// The ports of `device`; none if it is not to be seen here.
    pub fn ports(&self, device: &str) -> Vec<Port> {
        let driver = self.driver(device);
        let text = |name| self.read(&format!("class/infiniband/{device}/{name}"));
        let model = text("board_id").or_else(|| text("hca_type"));
        self.port_folders(device)
            .map(|(port, directory)| Port {
                device: device.into(),
                port,
                driver: driver.clone(),
                model: model.clone(),
                netdev: self.netdev(device, port),
                ..directory.port()
            })
            .collect()
    }

    fn port(&self) -> Port {
        // `sgid_index` is one byte, so no later slot can be used.
        let slots: Vec<(u8, Gid)> = (0..=u8::MAX)
            .map_while(|index| Some((index, self.read(&format!("gids/{index}"))?.parse().ok()?)))
            .collect();
        Port {
            time: clock::now(),
            link_layer: self.read("link_layer"),
            state: self.state("state"),
            physical_state: self.state("phys_state"),
            lid: self.hexadecimal("lid"),
            pkeys: self.pkeys(),
            rate_mbps: self.rate(),
            gid_slots: slots.len() as u16,
            gids: slots
                .into_iter()
                .filter(|(_, gid)| gid.kind() != GidKind::Empty)
                .map(|(index, gid)| GidSlot {
                    index,
                    gid: gid.to_string(),
                    gid_type: self.read(&format!("gid_attrs/types/{index}")),
                    netdev: self.read(&format!("gid_attrs/ndevs/{index}")),
                })
                .collect(),
            ..Port::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::Tree;

    #[test]
    fn a_port_is_read_with_its_keys_and_its_counters_of_trouble() {
        let tree = Tree::with(&[("class/infiniband_verbs/uverbs3/ibdev", "ib0\n")]);
        tree.link("class/infiniband/ib0/device/driver", "drivers/mlx5_core");
        for (name, text) in [
            ("state", "2: INIT\n"),
            ("phys_state", "5: LinkUp\n"),
            ("rate", "2.5 Gb/sec (1X SDR)\n"),
            ("../../board_id", "MT_0000000223\n"),
            ("../../device/net/ib1/dev_port", "1\n"),
            ("../../device/net/ib2/dev_port", "0\n"),
            ("../../device/net/ib2.8002/dev_port", "0\n"),
            ("pkeys/0", "0x7fff"),
            ("pkeys/1", "0x0000"),
            ("pkeys/2", "0x8002"),
            ("pkeys/3", "0x8000"),
            ("counters/link_downed", "3"),
            ("counters/port_xmit_data", "9"),
            ("hw_counters/RxECNMrkd", "4"),
        ] {
            tree.write(&format!("class/infiniband/ib0/ports/1/{name}"), text);
        }
        let sysfs = Sysfs(File::open(tree.path()).unwrap().into());
        let port = &sysfs.ports("ib0")[0];
        assert_eq!(port.physical_state.as_deref(), Some("LinkUp"));
        assert_eq!(port.pkeys, Some(vec![0x7fff, 0, 0x8002]));
        assert_eq!(
            (sysfs.is_active("ib0"), sysfs.is_active("ib1")),
            (Some(false), None)
        );
        assert_eq!(
            (sysfs.provider("ib0"), sysfs.nodes()["ib0"].as_str()),
            (Some("mlx5"), "uverbs3")
        );
        let totals = [("RxECNMrkd".into(), 4), ("link_downed".into(), 3)];
        let expected = Totals {
            trouble: totals.into(),
            traffic: [None, None, Some(36), None],
            state: Some("INIT".into()),
            rate_mbps: Some(2500),
        };
        assert_eq!(sysfs.totals("ib0")[&1], expected);
        assert_eq!(port.model.as_deref(), Some("MT_0000000223"));
        assert_eq!(port.netdev.as_deref(), Some("ib2"));
    }
}
