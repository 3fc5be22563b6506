//! What one process's calls and sysfs say about a device.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use ibtrace_collective::{
    legal::DeviceLimits,
    plan::Step,
    verbs::{self, Gid, GidEntry, GidKind, GidType, LinkLayer, Mtu},
};

use crate::trace::{self, Call};

/// What a slot of the GID table holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Filled(Gid),
    Empty,
    /// The table has only this many slots.
    Beyond(u64),
    Unknown,
}

#[derive(Clone, Debug, Default)]
pub struct Port {
    /// The latest reading of sysfs.
    pub sysfs: Option<trace::Port>,
    /// The latest successful `ibv_query_port`: what the process itself believes.
    pub query: Option<Rc<Call>>,
    /// The latest query of one GID, which is the one that a program goes on to use.
    pub gid_query: Option<Rc<Call>>,
    queried_gids: BTreeMap<u8, Gid>,
}

/// The index that a GID query asked for, and the answer if it had one.
pub fn queried_gid(call: &Call) -> Option<(u64, Option<Gid>)> {
    let index = call
        .unsigned("index")
        .or_else(|| call.unsigned("gid_index"))?;
    Some((
        index,
        call.text("gid")
            .or_else(|| call.text("entry.gid"))
            .and_then(|text| text.parse().ok()),
    ))
}

impl Port {
    fn attribute(&self, name: &str) -> Option<&serde_json::Value> {
        self.query.as_ref()?.arg("port_attr")?.get(name)
    }

    fn sysfs_slots(&self) -> impl Iterator<Item = &trace::GidSlot> {
        self.sysfs.iter().flat_map(|port| &port.gids)
    }

    pub fn link_layer(&self) -> Option<LinkLayer> {
        let from_sysfs = self
            .sysfs
            .as_ref()
            .and_then(|port| port.link_layer.as_deref());
        match from_sysfs.or_else(|| self.attribute("link_layer")?.as_str())? {
            "Ethernet" | "IBV_LINK_LAYER_ETHERNET" => Some(LinkLayer::Ethernet),
            "InfiniBand" | "IBV_LINK_LAYER_INFINIBAND" => Some(LinkLayer::InfiniBand),
            _ => None,
        }
    }

    /// `ACTIVE`, `DOWN` and so on, by whichever reading is the later.
    pub fn state(&self) -> Option<&str> {
        let told = self
            .query
            .as_ref()
            .zip(self.attribute("state").and_then(|state| state.as_str()));
        let told = told.map(|(query, state)| (query.time, state.trim_start_matches("IBV_PORT_")));
        let read = self
            .sysfs
            .as_ref()
            .and_then(|port| Some((port.time, port.state.as_deref()?)));
        told.into_iter().chain(read).max().map(|(_, state)| state)
    }

    /// Such as `DOWN (Polling)`.
    pub fn state_in_words(&self) -> Option<String> {
        let physical = self
            .sysfs
            .as_ref()
            .and_then(|it| it.physical_state.as_ref());
        let physical = physical.map(|state| format!(" ({state})"));
        Some(self.state()?.to_owned() + &physical.unwrap_or_default())
    }

    pub fn rate_mbps(&self) -> Option<u64> {
        self.sysfs.as_ref()?.rate_mbps
    }

    pub fn model(&self) -> Option<&str> {
        self.sysfs.as_ref()?.model.as_deref()
    }

    /// The network interface of the GID in this slot.
    pub fn netdev(&self, index: u64) -> Option<&str> {
        let slot = self
            .sysfs_slots()
            .find(|slot| u64::from(slot.index) == index)?;
        slot.netdev.as_deref()
    }

    pub fn lid(&self) -> Option<u16> {
        let reported = self
            .attribute("lid")
            .and_then(|lid| lid.as_u64()?.try_into().ok());
        reported.or_else(|| self.sysfs.as_ref()?.lid)
    }

    pub fn active_mtu(&self) -> Option<Mtu> {
        Mtu::from_c_name(self.attribute("active_mtu")?.as_str()?)
    }

    pub fn slot(&self, index: u64) -> Slot {
        let read = self
            .sysfs
            .as_ref()
            .map_or(0, |port| u64::from(port.gid_slots));
        // Sysfs is read up to slot 255, so a shorter reading is the whole table.
        let length = self
            .attribute("gid_tbl_len")
            .and_then(|length| length.as_u64())
            .or((1..256).contains(&read).then_some(read));
        if let Some(length) = length.filter(|length| index >= *length) {
            return Slot::Beyond(length);
        }
        match self
            .entries()
            .into_iter()
            .find(|entry| u64::from(entry.index) == index)
        {
            Some(entry) => Slot::Filled(entry.gid),
            None if index < read
                || u8::try_from(index)
                    .is_ok_and(|index| self.queried_gids.contains_key(&index)) =>
            {
                Slot::Empty
            }
            None => Slot::Unknown,
        }
    }

    /// Whether [`Self::entries`] is the whole table, and not merely what the process asked for.
    pub fn has_whole_table(&self) -> bool {
        let asked = self.queried_gids.len() as u64;
        self.sysfs.as_ref().is_some_and(|port| port.gid_slots > 0)
            || matches!(self.slot(asked), Slot::Beyond(_))
    }

    /// The filled slots. What the process was told outranks what ibtrace read, at another moment.
    pub fn entries(&self) -> Vec<GidEntry> {
        let mut entries = BTreeMap::new();
        for slot in self.sysfs_slots() {
            let (index, Ok(gid)) = (slot.index, slot.gid.parse()) else {
                continue;
            };
            let gid_type = slot.gid_type.as_deref().map(|name| {
                if name.ends_with("v2") {
                    GidType::RoceV2
                } else {
                    GidType::Ib
                }
            });
            entries.insert(index, (gid, gid_type));
        }
        for (&index, &gid) in &self.queried_gids {
            entries.entry(index).or_insert((gid, None)).0 = gid;
        }
        entries
            .into_iter()
            .map(|(index, (gid, gid_type))| GidEntry {
                index,
                gid,
                gid_type,
            })
            .filter(|entry| entry.gid.kind() != GidKind::Empty)
            .collect()
    }

    /// The port as the plan takes it.
    pub fn for_plan(&self, number: u8) -> Option<verbs::Port> {
        let flags = self
            .query
            .as_ref()
            .map(|query| query.flags("port_attr.flags"))
            .unwrap_or_default();
        Some(verbs::Port {
            number,
            link_layer: self.link_layer()?,
            lid: self.lid().unwrap_or(0),
            // Every port can carry this much, should its own figure be unknown.
            active_mtu: self.active_mtu().unwrap_or(Mtu::Mtu256),
            grh_required: flags.contains(&"IBV_QPF_GRH_REQUIRED"),
            gids: self.entries(),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub ports: BTreeMap<u8, Port>,
    /// The latest successful call for each step of the plan.
    pub latest: HashMap<Step, Rc<Call>>,
}

impl Device {
    pub fn add_port(&mut self, reading: trace::Port) {
        let port = self.ports.entry(reading.port).or_default();
        // The table may have changed since the process asked.
        port.queried_gids.clear();
        port.sysfs = Some(reading);
    }

    pub fn add_success(&mut self, step: Step, call: &Rc<Call>) {
        self.latest.insert(step, call.clone());
        let Some(number) = call
            .unsigned("port_num")
            .and_then(|number| number.try_into().ok())
        else {
            return;
        };
        let port = self.ports.entry(number).or_default();
        match (step, queried_gid(call)) {
            (Step::QueryPort, _) => port.query = Some(call.clone()),
            (Step::QueryGid, Some((index, Some(gid)))) => {
                port.gid_query = Some(call.clone());
                port.queried_gids
                    .extend(index.try_into().ok().map(|index: u8| (index, gid)));
            }
            _ => {}
        }
    }

    pub fn driver(&self) -> Option<&str> {
        self.ports
            .values()
            .find_map(|port| port.sysfs.as_ref()?.driver.as_deref())
    }

    pub fn limits(&self) -> DeviceLimits {
        let limit = |name: &str| {
            let query = self.latest.get(&Step::QueryDevice)?;
            query
                .unsigned(&format!("device_attr.{name}"))
                .or_else(|| query.unsigned(&format!("attr.orig_attr.{name}")))
        };
        let ports_in_sysfs = self
            .ports
            .values()
            .filter(|port| port.sysfs.is_some())
            .count() as u64;
        DeviceLimits {
            max_cqe: limit("max_cqe"),
            max_qp_wr: limit("max_qp_wr"),
            max_sge: limit("max_sge"),
            max_qp_rd_atom: limit("max_qp_rd_atom"),
            max_qp_init_rd_atom: limit("max_qp_init_rd_atom"),
            phys_port_cnt: limit("phys_port_cnt")
                .or((ports_in_sysfs > 0).then_some(ports_in_sysfs)),
            max_mr_size: limit("max_mr_size"),
            max_srq_wr: limit("max_srq_wr"),
            max_srq_sge: limit("max_srq_sge"),
        }
    }
}
