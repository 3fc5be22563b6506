//! What sysfs says of the ports. Reading it opens no device, and adds no call to a trace.

use std::fs;
use std::path::{Path, PathBuf};

use crate::ibv::DeviceList;
use crate::plan::Settings;

#[derive(Clone, Debug, Default)]
pub struct Port {
    /// Its device's place in the list.
    pub device: usize,
    pub name: String,
    pub number: u8,
    pub folder: PathBuf,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
    pub is_infiniband: bool,
    /// In Gb/s.
    pub rate: f64,
    /// A software device has none.
    pub slot: Option<Slot>,
}

/// A device's place in the tree of PCI.
#[derive(Clone, Debug)]
pub struct Slot {
    /// Such as `/sys/devices/pci0000:16/0000:16:02.0/0000:17:00.0`.
    pub path: PathBuf,
    pub numa_node: String,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

impl Slot {
    pub fn at(link: &Path) -> Option<Self> {
        let path = fs::canonicalize(link).ok()?;
        let numa_node = read(&path, "numa_node")?;
        Some(Self { path, numa_node })
    }
}

pub fn read(folder: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(file)).ok()?.trim().into())
}

/// The InfiniBand and RoCE ports that the settings admit, up or down, in the order of the list.
pub fn ports(list: &DeviceList, settings: &Settings) -> Vec<Port> {
    let mut ports = Vec::new();
    let devices = (0..).map_while(|index| list.device(index)).enumerate();
    for (index, device) in devices.filter(|(_, it)| it.is_infiniband_or_roce()) {
        let (name, root) = (device.name(), device.sysfs());
        let found = (1..=u8::MAX).map_while(|number| {
            let folder = root.join(format!("ports/{number}"));
            // They read `4: ACTIVE`, and `400 Gb/sec (4X NDR)`.
            let state = read(&folder, "state")?.rsplit(' ').next()?.to_owned();
            let rate = read(&folder, "rate").and_then(|it| it.split(' ').next()?.parse().ok());
            Some(Port {
                device: index,
                name: name.clone(),
                number,
                state,
                is_infiniband: read(&folder, "link_layer")? == "InfiniBand",
                rate: rate.unwrap_or(0.0),
                slot: Slot::at(&root.join("device")),
                folder,
            })
        });
        ports.extend(found.filter(|port| settings.admits(&name, port.number)));
    }
    ports
}
