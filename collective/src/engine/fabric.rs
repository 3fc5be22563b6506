//! The choice between verbs and TCP.

use std::net::IpAddr;

use super::bootstrap::{Medium, Note, plain};
use super::rdma::Device;
use super::tcp;
use crate::Error;
use crate::plan::{SLOT_BYTES, Settings, Transport};
use crate::verbs::LinkLayer;

pub struct Fabric {
    /// Without one, the transport is TCP.
    pub device: Option<Device>,
    /// The transport, and why.
    pub choice: String,
}

impl Fabric {
    /// Takes TCP where NCCL would, for lack of a port. A verb that fails is an error instead.
    pub fn choose(settings: &Settings, interface: &(String, IpAddr)) -> Result<Self, Error> {
        let tcp = |why: &str| {
            let (name, address) = interface;
            let choice = format!("TCP on {name} ({address}), because {why}");
            Ok(Self {
                device: None,
                choice,
            })
        };
        if settings.transport == Some(Transport::Tcp) {
            return tcp(settings
                .transport_variable
                .unwrap_or("the settings ask for it"));
        }
        match Device::open(settings) {
            Ok(device) => {
                let among = match settings.devices.is_set() {
                    true => " that NCCL_IB_HCA admits",
                    false => "",
                };
                let choice = format!("verbs on {device}, {}{among}", device.reason());
                Ok(Self {
                    device: Some(device),
                    choice,
                })
            }
            Err(error) if settings.transport.is_some() => Err(error),
            Err(Error::Library(why)) => tcp(&format!("libibverbs cannot be loaded ({why})")),
            Err(Error::NoDevice) => tcp("there is no RDMA device"),
            Err(Error::NoPort(why)) => tcp(&format!("no RDMA port is usable ({})", why.join("; "))),
            Err(error) => Err(error),
        }
    }

    pub fn message_bytes(&self) -> usize {
        match self.device {
            Some(_) => SLOT_BYTES,
            None => tcp::MESSAGE_BYTES,
        }
    }

    fn medium(&self) -> Medium {
        match self.device.as_ref().map(|device| device.port().link_layer) {
            Some(LinkLayer::InfiniBand) => Medium::InfiniBand,
            Some(LinkLayer::Ethernet) => Medium::Roce,
            None => Medium::Tcp,
        }
    }

    pub fn hello(&self) -> Note {
        Note::Hello {
            medium: self.medium(),
            choice: self.choice.clone(),
        }
    }

    /// Fails unless this rank can talk to a peer that has made the given choice.
    pub fn agree(
        &self,
        rank: usize,
        peer: usize,
        medium: Medium,
        choice: &str,
    ) -> Result<(), Error> {
        if medium == self.medium() {
            return Ok(());
        }
        let problem = format!(
            "chose {}; but rank {rank} chose {}; give all ranks one kind of port, or set \
             NCCL_IB_DISABLE=1 for all",
            plain(choice),
            self.choice
        );
        Err(Error::Mismatch { peer, problem })
    }
}
