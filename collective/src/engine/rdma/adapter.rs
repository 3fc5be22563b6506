//! The steps that find a device, a port and a GID.

use std::fmt;

use super::nearest::{self, Choice};
use super::sysfs;
use crate::Error;
use crate::engine::made;
use crate::ibv::{Context, DeviceList};
use crate::plan::{self, Settings};
use crate::verbs::{GidEntry, GidKind, GidType, LinkLayer, Port};

/// The device in use or on trial, as far as it is known.
#[derive(Default)]
pub struct Adapter {
    pub list: Option<DeviceList>,
    /// The port to try first, where there is a choice. The rest of the list follows it.
    nearest: Option<Choice>,
    /// Why each device before this one was skipped.
    rejections: Vec<String>,
    /// The first verb that failed on one of those.
    failure: Option<Error>,
    name: String,
    pub context: Option<Context>,
    port_count: u8,
    pub port: Option<Port>,
    pub gid: Option<GidEntry>,
}

/// Why a device will not do, although another might.
pub enum Unsuitable {
    Skipped(&'static str),
    Failed(Error),
}

impl From<Error> for Unsuitable {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Adapter {
    pub fn list_devices(&mut self, settings: &Settings) -> Result<(), Error> {
        let list = self.list.insert(DeviceList::get()?);
        self.nearest = nearest::choose(sysfs::ports(list, settings), settings);
        list.device(0).map(drop).ok_or(Error::NoDevice)
    }

    /// The nearest port, unless its device has been skipped.
    fn preferred(&self) -> Option<&Choice> {
        self.nearest.as_ref().filter(|_| self.rejections.is_empty())
    }

    pub fn reason(&self) -> &str {
        let taken = |it: &&Choice| it.port == made(&self.port).number;
        let choice = self.preferred().filter(taken);
        choice.map_or("the first active port", |it| &it.reason)
    }

    pub fn open(&mut self, settings: &Settings) -> Result<(), Unsuitable> {
        let first = self.nearest.as_ref().map_or(0, |it| it.device);
        let index = match self.rejections.len() {
            0 => first,
            tried => tried - usize::from(tried <= first),
        };
        let device = made(made(&self.list).device(index));
        self.name = device.name();
        if !settings.devices.admits_name(&self.name) {
            return Err(Unsuitable::Skipped("excluded by NCCL_IB_HCA"));
        }
        if !device.is_infiniband_or_roce() {
            // By these words `ibtrace check` tells a port that it cannot try from one that fails.
            return Err(Unsuitable::Skipped("neither InfiniBand nor RoCE"));
        }
        self.context = Some(device.open()?);
        Ok(())
    }

    pub fn query_device(&mut self) -> Result<(), Unsuitable> {
        self.port_count = made(&self.context).port_count()?;
        Ok(())
    }

    pub fn find_port(&mut self, settings: &Settings) -> Result<(), Unsuitable> {
        let mut reason = "every port is excluded by NCCL_IB_HCA";
        let preferred = self.preferred().map(|it| it.port);
        let numbers = preferred.into_iter().chain(1..=self.port_count);
        for number in numbers.filter(|&n| settings.devices.admits(&self.name, n)) {
            self.port = made(&self.context).active_port(number)?;
            if self.port.is_some() {
                return Ok(());
            }
            reason = "no active port";
        }
        Err(Unsuitable::Skipped(reason))
    }

    /// Closes the device on trial and turns to the next. Fails if there is none.
    pub fn skip_device(&mut self, why: Unsuitable) -> Result<(), Error> {
        self.context = None;
        let reason = match why {
            Unsuitable::Skipped(reason) => reason,
            Unsuitable::Failed(error) => {
                self.failure.get_or_insert(error);
                "a verb failed"
            }
        };
        self.rejections.push(format!("{}: {reason}", self.name));
        match made(&self.list).device(self.rejections.len()) {
            Some(_) => Ok(()),
            None => Err(self
                .failure
                .take()
                .unwrap_or_else(|| Error::NoPort(self.rejections.clone()))),
        }
    }

    pub fn find_gid(&mut self, settings: &Settings) -> Result<(), Error> {
        let port = made(&self.port);
        if let Some(entry) = plan::choose_gid(port, settings) {
            // The table may have changed since it was read, and this is what the peer is told.
            let gid = made(&self.context).gid(port.number, entry.index)?;
            self.gid = (gid.kind() != GidKind::Empty).then_some(GidEntry { gid, ..entry });
        }
        if self.gid.is_some() || !port.needs_gid() {
            return Ok(());
        }
        let place = format!("{} port {}", self.name, port.number);
        let filled: Vec<_> = port.gids.iter().map(describe_gid).collect();
        Err(Error::NoGid(match settings.gid_index {
            Some(index) if !filled.is_empty() => format!(
                "GID index {index} of {place} is empty; unset NCCL_IB_GID_INDEX, or choose from {}",
                filled.join(", ")
            ),
            _ => format!("{place} has no GID; give its network interface an IP address"),
        }))
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = made(&self.port);
        write!(f, "{} port {}, ", self.name, port.number)?;
        match port.link_layer {
            LinkLayer::InfiniBand => write!(f, "InfiniBand, LID {}", port.lid)?,
            LinkLayer::Ethernet => write!(f, "Ethernet")?,
        }
        if let Some(entry) = &self.gid {
            write!(f, ", GID {}", describe_gid(entry))?;
        }
        write!(f, ", MTU {}", port.active_mtu.bytes())
    }
}

fn describe_gid(entry: &GidEntry) -> String {
    let protocol = match entry.gid_type {
        Some(GidType::RoceV2) => ", RoCE v2",
        Some(GidType::Ib) => ", IB/RoCE v1",
        None => "",
    };
    format!("{} ({}{protocol})", entry.index, entry.gid)
}
