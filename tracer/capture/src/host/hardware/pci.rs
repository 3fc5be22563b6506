//! GPUs and RDMA devices on the PCI bus, with the bridges above them.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use crate::{
    host::view::{known, names_in},
    trace::environment::{Bridge, PciDevice, PciLink},
};

const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
const OTHER_BRIDGE_CLASS: &str = "0x0680";
/// The ids of GB100, GB102 and GB110, as in B200, GB200 and B300. Their NVSwitches are no PCI devices.
const NVLINK_5_GPUS: [&str; 4] = ["0x29", "0x318", "0x31a", "0x31c"];
const MAX_DEVICES: usize = 64;

/// Where the extended capabilities start. A conventional bridge has none.
const EXTENDED: u64 = 0x100;
const ACS: u32 = 0x000d;
const ACS_CONTROL: u64 = 6;
/// All that fit, so a longer list is a loop.
const MAX_CAPABILITIES: usize = 480;

pub struct Bus {
    pub gpus: Vec<PciDevice>,
    pub adapters: Vec<PciDevice>,
    pub has_nvswitch: bool,
    /// Whether its GPUs are of a kind whose NVSwitches the bus does not show.
    pub hides_nvswitch: bool,
}

pub fn read(sys: &Path) -> Option<Bus> {
    let listed = sys.join("bus/pci/devices");
    let mut controls = HashMap::new();
    let (mut gpus, mut adapters, mut has_nvswitch) = (Vec::new(), Vec::new(), false);
    let mut hides_nvswitch = false;
    for address in names_in(&listed).ok()? {
        let folder = listed.join(address);
        let text = |name| known(fs::read_to_string(folder.join(name)));
        if text("vendor")?.trim() == NVIDIA {
            let class = text("class")?;
            has_nvswitch |= class.starts_with(OTHER_BRIDGE_CLASS);
            if class.starts_with(DISPLAY_CLASS) && gpus.len() < MAX_DEVICES {
                let id = text("device").unwrap_or_default();
                hides_nvswitch |= NVLINK_5_GPUS.iter().any(|start| id.starts_with(start));
                gpus.push(device(&folder, &mut controls)?);
            }
        }
    }
    let class = sys.join("class/infiniband");
    for name in names_in(&class)
        .unwrap_or_default()
        .into_iter()
        .take(MAX_DEVICES)
    {
        let found = device(&class.join(&name).join("device"), &mut controls);
        adapters.extend(found.map(|found| PciDevice {
            name: Some(name),
            ..found
        }));
    }
    Some(Bus {
        gpus,
        adapters,
        has_nvswitch,
        hides_nvswitch,
    })
}

/// The last part of the path, if it looks like `0000:81:00.0`.
fn address(folder: &Path) -> Option<String> {
    let name = folder.file_name()?.to_str()?;
    let parts: Vec<_> = name.split([':', '.']).collect();
    let is_number = |part: &&str| u32::from_str_radix(part, 16).is_ok();
    (parts.len() == 4 && parts.iter().all(is_number)).then(|| name.into())
}

fn device(link: &Path, controls: &mut HashMap<PathBuf, Option<u16>>) -> Option<PciDevice> {
    let folder = link.canonicalize().ok()?;
    let mut bridges: Vec<_> = (folder.ancestors().skip(1))
        .map_while(|above| {
            Some(Bridge {
                address: address(above)?,
                acs_control: *(controls.entry(above.into()))
                    .or_insert_with(|| acs_control(&File::open(above.join("config")).ok()?)),
                link: trained(above),
            })
        })
        .collect();
    bridges.reverse();
    let group = folder.join("iommu_group");
    Some(PciDevice {
        address: address(&folder)?,
        name: None,
        iommu: match known(group.symlink_metadata().map(|_| true)) {
            Some(false) => Some("none".into()),
            _ => (fs::read_to_string(group.join("type")).ok()).map(|kind| kind.trim().into()),
        },
        bridges,
        link: trained(&folder),
    })
}

/// A virtual function has a width of 0, and a device that does not answer one of 63 or 255.
fn trained(folder: &Path) -> Option<PciLink> {
    let text = |name| fs::read_to_string(folder.join(name)).ok();
    let width = |name| {
        text(name)?
            .trim()
            .parse()
            .ok()
            .filter(|it| (1..=32).contains(it))
    };
    // Such as `16.0 GT/s PCIe`.
    let speed =
        |name| Some((text(name)?.split_once(" GT/s")?.0.parse::<f32>().ok()? * 1000.0) as u32);
    Some(PciLink {
        width: width("current_link_width")?,
        max_width: width("max_link_width")?,
        speed: speed("current_link_speed"),
        max_speed: speed("max_link_speed"),
    })
}

/// Without `CAP_SYS_ADMIN` a read ends after 64 bytes, and the answer is unknown.
pub fn acs_control(config: &File) -> Option<u16> {
    let word = |at: u64| {
        let mut bytes = [0; 4];
        config.read_exact_at(&mut bytes, at).ok()?;
        // All ones come from a device that does not answer.
        Some(u32::from_le_bytes(bytes)).filter(|word| *word != u32::MAX)
    };
    if config.metadata().ok()?.len() == EXTENDED {
        return Some(0);
    }
    let mut at = EXTENDED;
    for _ in 0..MAX_CAPABILITIES {
        let header = word(at)?;
        if header & 0xffff == ACS {
            return Some((word(at + ACS_CONTROL - 2)? >> 16) as u16);
        }
        at = u64::from(header >> 20) & !3;
        if at < EXTENDED {
            return Some(0);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::Tree;

    /// Configuration space with these words.
    fn config(words: &[(usize, u32)]) -> Vec<u8> {
        let mut bytes = vec![0; 4096];
        for (at, word) in words {
            bytes[*at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        bytes
    }

    fn redirecting() -> Vec<u8> {
        config(&[
            (0x100, 0x1481_0001),
            (0x148, 0x0001_000d),
            (0x14c, 0x001d_005f),
        ])
    }

    #[test]
    fn the_control_word_is_found_absent_or_unknown() {
        let tree = Tree::with(&[]);
        for (what, bytes, expected) in [
            ("second in the list", redirecting(), Some(0x1d)),
            (
                "no such capability",
                config(&[(0x100, 0x0001_0001)]),
                Some(0),
            ),
            ("conventional", vec![0; 256], Some(0)),
            ("without root", redirecting()[..64].into(), None),
            ("a loop", config(&[(0x100, 0x1001_0001)]), None),
            ("no answer", vec![0xff; 4096], None),
            (
                "cut off",
                config(&[(0x100, 0xffc1_0001), (0xffc, 0xd)]),
                None,
            ),
        ] {
            tree.write("config", bytes);
            let file = File::open(tree.path().join("config")).unwrap();
            assert_eq!(acs_control(&file), expected, "{what}");
        }
    }

    #[test]
    fn devices_have_their_bridges_from_the_root_down() {
        let tree = Tree::with(&[("kernel/iommu_groups/4/type", "DMA-FQ\n")]);
        let port = "devices/pci0000:00/0000:00:01.0";
        tree.write(&format!("{port}/config"), redirecting());
        for (address, vendor, class) in [
            ("0000:02:00.0", NVIDIA, "0x030200"),
            ("0000:02:00.1", NVIDIA, "0x040300"),
            ("0000:02:01.0", "0x15b3", "0x020700"),
        ] {
            let folder = format!("{port}/0000:01:00.0/{address}");
            tree.write(&format!("{folder}/vendor"), vendor);
            tree.write(&format!("{folder}/class"), class);
            tree.link(&format!("bus/pci/devices/{address}"), &folder);
        }
        tree.link(
            "bus/pci/devices/0000:02:00.0/iommu_group",
            "kernel/iommu_groups/4",
        );
        tree.link(
            "class/infiniband/mlx5_0/device",
            "bus/pci/devices/0000:02:01.0",
        );
        tree.write("class/infiniband/rxe0/parent", "eth0");

        let bus = read(tree.path()).unwrap();
        let ([gpu], [adapter]) = (&bus.gpus[..], &bus.adapters[..]) else {
            panic!()
        };
        let bridges: Vec<_> = (gpu.bridges.iter())
            .map(|bridge| (bridge.address.as_str(), bridge.acs_control))
            .collect();
        assert_eq!(
            bridges,
            [("0000:00:01.0", Some(0x1d)), ("0000:01:00.0", None)]
        );
        assert_eq!(gpu.iommu.as_deref(), Some("DMA-FQ"));
        assert_eq!(adapter.iommu.as_deref(), Some("none"));
        assert_eq!(adapter.name.as_deref(), Some("mlx5_0"));
        assert!(!bus.has_nvswitch);
    }
}
