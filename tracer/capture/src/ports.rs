//! Adds `port` and `counters` records where a call makes them matter: at a process's first use of a
//! device, and again when a step that depends on the port fails or the device reports an event.
//! Meanwhile it samples the counters, and writes those that have changed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    READ_TIMEOUT,
    counters::Baseline,
    periodic::{Demand, Periodic},
};
use crate::{
    host::{clock, rdma::Sysfs, timeout::TimeoutBackoff},
    trace::{Call, Port, Record, Time},
};

/// How long a reading stands, so that a loop of failures does not become a loop over sysfs.
const FRESH: Duration = Duration::from_secs(1);
/// More than any host has; the names come from the target's memory.
const MAX_DEVICES: usize = 1024;
/// How many devices that a process never opened get records.
const MAX_UNOPENED: usize = 32;

#[derive(Default)]
struct View {
    sysfs: Option<Arc<Sysfs>>,
    /// The devices that it has used, and when trouble last renewed the reading of each.
    used: HashMap<String, Option<Time>>,
    /// When the others were last read.
    unopened: Option<Time>,
}

pub struct Ports {
    own: Option<Arc<Sysfs>>,
    views: HashMap<u32, View>,
    baselines: BTreeMap<String, Arc<Baseline>>,
    /// A driver answers these reads, and may be the very thing that hangs.
    backoff: TimeoutBackoff,
    watching: Periodic,
}

fn records(pid: u32, ports: Vec<Port>) -> impl Iterator<Item = Record> {
    (ports.into_iter()).map(move |port| Record::Port(Port { pid, ..port }))
}

impl Ports {
    pub fn new() -> Self {
        Self {
            own: Sysfs::of(std::process::id()).map(Arc::new),
            backoff: TimeoutBackoff::new(READ_TIMEOUT),
            views: HashMap::new(),
            baselines: BTreeMap::new(),
            watching: Periodic::default(),
        }
    }

    pub fn set_view(&mut self, pid: u32, sysfs: Sysfs) {
        self.views.entry(pid).or_default().sysfs = Some(Arc::new(sysfs));
    }

    pub fn forget(&mut self, pid: u32) {
        self.views.remove(&pid);
    }

    /// The records that should precede `call`, which may be a poll that found failed work.
    pub fn before(&mut self, call: &Call, work_failed: bool) -> Vec<Record> {
        let about_addresses = call.error.is_some()
            && ["ibv_modify_qp", "ibv_create_ah"].contains(&call.name.as_str());
        let trouble = about_addresses || work_failed || call.text("event.event_type").is_some();
        call.device()
            .map(|device| self.read(call.pid, device, trouble.then_some(call.end())))
            .unwrap_or_default()
    }

    /// The device's ports, unless the process has them already and there is no new `trouble`.
    pub fn read(&mut self, pid: u32, device: &str, trouble: Option<Time>) -> Vec<Record> {
        let view = self.views.entry(pid).or_default();
        let due = match view.used.get(device) {
            Some(renewed) => {
                trouble.is_some_and(|now| renewed.is_none_or(|then| now.since(then) > FRESH))
            }
            None => view.used.len() < MAX_DEVICES,
        };
        if !due {
            return Vec::new();
        }
        (view.used).insert(device.into(), trouble.map(|_| clock::now()));
        let mounts: Vec<_> = [&view.sysfs, &self.own]
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        let (name, baseline) = (device.to_owned(), self.baselines.get(device).cloned());
        let reading = self.backoff.wait_for(move || {
            let mut readings = mounts.iter().map(|sysfs| sysfs.ports(&name));
            let mut out: Vec<_> = records(pid, readings.find(|ports| !ports.is_empty())?).collect();
            let baseline = match baseline {
                Some(baseline) if trouble.is_some() => {
                    out.extend(baseline.changes(&name));
                    baseline
                }
                Some(baseline) => baseline,
                None => Arc::new(Baseline::take(&mounts, &name)?),
            };
            Some((out, baseline))
        });
        let Some((out, baseline)) = reading.flatten() else {
            return Vec::new();
        };
        self.baselines.insert(device.into(), baseline);
        out
    }

    /// The ports that the process can see and has not used. With `again`, an old reading is renewed.
    pub fn unopened(&mut self, pid: u32, again: bool) -> Vec<Record> {
        let view = self.views.entry(pid).or_default();
        let is_due = (view.unopened).is_none_or(|then| again && clock::now().since(then) > FRESH);
        let Some(sysfs) = view.sysfs.clone().filter(|_| is_due) else {
            return Vec::new();
        };
        view.unopened = Some(clock::now());
        let mut devices = sysfs.devices().unwrap_or_default();
        devices.retain(|device| !view.used.contains_key(device));
        devices.truncate(MAX_UNOPENED);
        let read = move || {
            devices
                .iter()
                .flat_map(|device| records(pid, sysfs.ports(device)))
                .collect()
        };
        self.backoff.wait_for(read).unwrap_or_default()
    }

    /// The records of the ports on which anything has changed. It never waits for a driver.
    pub fn watch(&mut self, demand: Demand) -> Vec<Record> {
        self.watching.poll(demand, || {
            let baselines = Some(self.baselines.clone()).filter(|all| !all.is_empty())?;
            Some(move || {
                let ports = baselines.iter().flat_map(|(device, it)| it.read(device));
                ports
                    .filter_map(|(counters, is_news)| is_news.then_some(Record::Counters(counters)))
                    .collect()
            })
        })
    }

    pub fn last_read(&self) -> Option<Time> {
        self.watching.last_read
    }

    /// How the counters of every device that was used have changed.
    pub fn counters(&mut self) -> Vec<Record> {
        let baselines = self.baselines.clone();
        let read = move || -> Vec<Record> {
            baselines
                .iter()
                .flat_map(|(device, baseline)| baseline.changes(device))
                .collect()
        };
        let mut records = self.watching.take(Instant::now());
        records.extend(self.backoff.wait_for(read).unwrap_or_default());
        records
    }
}
