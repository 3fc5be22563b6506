//! Adds `port` and `counters` records where a call makes them matter: at a process's first use of a
//! device, and again when a step that depends on the port fails or the device reports an event.
//! Meanwhile it samples the counters, and writes those that have changed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use super::{
    READ_TIMEOUT,
    counters::Baseline,
    periodic::{Demand, Periodic},
};
use crate::{
    host::{clock, rdma::Sysfs, timeout::TimeoutBackoff},
    threads::gap,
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

/// A device that is in use. Whichever reading comes to it first takes its baseline, so that one
/// which was given up as too slow does not cost the samples of the whole run.
struct Device {
    mounts: Mutex<Vec<Arc<Sysfs>>>,
    baseline: OnceLock<Option<Baseline>>,
}

impl Device {
    fn baseline(&self, name: &str) -> Option<&Baseline> {
        let take = || {
            let mounts = std::mem::take(&mut *self.mounts.lock().ok()?);
            Baseline::take(&mounts, name)
        };
        self.baseline.get_or_init(take).as_ref()
    }
}

pub struct Ports {
    own: Option<Arc<Sysfs>>,
    views: HashMap<u32, View>,
    devices: BTreeMap<String, Arc<Device>>,
    /// A driver answers these reads, and may be the very thing that hangs.
    backoff: TimeoutBackoff,
    has_timed_out: bool,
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
            devices: BTreeMap::new(),
            has_timed_out: false,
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
        (self.devices).retain(|_, it| it.baseline.get().is_none_or(Option::is_some));
        let is_known = self.devices.contains_key(device);
        if !is_known && self.devices.len() < MAX_DEVICES {
            let (mounts, baseline) = (mounts.clone().into(), OnceLock::new());
            (self.devices).insert(device.into(), Arc::new(Device { mounts, baseline }));
        }
        let (name, followed) = (device.to_owned(), self.devices.get(device).cloned());
        self.read_now(move || {
            let mut readings = mounts.iter().map(|sysfs| sysfs.ports(&name));
            let ports = readings.find(|ports| !ports.is_empty());
            let baseline = followed.as_ref().and_then(|it| it.baseline(&name));
            let changed = baseline.filter(|_| is_known && trouble.is_some());
            let changes = changed.into_iter().flat_map(|it| it.changes(&name));
            records(pid, ports.unwrap_or_default())
                .chain(changes)
                .collect()
        })
    }

    /// The first reading that takes too long gives a gap.
    fn read_now(&mut self, read: impl FnOnce() -> Vec<Record> + Send + 'static) -> Vec<Record> {
        self.backoff.wait_for(read).unwrap_or_else(|| {
            let detail = "an RDMA device did not answer in time, so readings of its ports and counters are missing";
            let is_first = !std::mem::replace(&mut self.has_timed_out, true);
            Vec::from_iter(is_first.then(|| gap(None, detail)))
        })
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
        self.read_now(read)
    }

    /// The records of the ports on which anything has changed. It never waits for a driver.
    pub fn watch(&mut self, demand: Demand) -> Vec<Record> {
        self.watching.poll(demand, || {
            let devices = Some(self.devices.clone()).filter(|all| !all.is_empty())?;
            Some(move || sample(&devices, false))
        })
    }

    pub fn last_read(&self) -> Option<Time> {
        self.watching.last_read
    }

    /// A pause after one slow reading must not cost the last, which may hold all of a short job's losses.
    pub fn end_pause(&mut self) {
        self.backoff = TimeoutBackoff::new(READ_TIMEOUT);
    }

    /// How the counters of every device that was used have changed.
    pub fn counters(&mut self) -> Vec<Record> {
        let devices = self.devices.clone();
        if devices.is_empty() {
            return Vec::new();
        }
        let mut records = self.watching.take(Instant::now());
        records.extend(self.read_now(move || sample(&devices, true)));
        records
    }
}

/// The records of the ports that have news, or of `all`.
fn sample(devices: &BTreeMap<String, Arc<Device>>, all: bool) -> Vec<Record> {
    let read = |(name, device): (&String, &Arc<Device>)| Some(device.baseline(name)?.read(name));
    let ports = devices.iter().filter_map(read).flatten();
    ports
        .filter_map(|(counters, is_news)| (all || is_news).then_some(Record::Counters(counters)))
        .collect()
}
