//! Reads all the facts and makes all the trials side by side, so that one that hangs costs only itself.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    child::Child,
    trials::Subject,
    unseen::{self, gap},
};
use crate::{
    capture::{
        counters::Baseline,
        nvml::{self, Gpus},
    },
    host::{
        confined, hardware, network, process,
        rdma::Sysfs,
        timeout::Pending,
        view::{Reader, View},
    },
    trace::{Family, Port, Record, environment::Allowance},
};

const MAX_DEVICES: usize = 64;
/// For a reading that ends by the deadline to say how it has.
const GRACE: Duration = Duration::from_millis(100);

pub fn records(limit: Duration) -> Vec<Record> {
    let (pid, start) = (std::process::id(), Instant::now());
    let deadline = start + limit;
    confined::only_own_files_follow();
    // First, while it has no more descriptors than it was given.
    let view = View::take(pid, pid).map(Arc::new);
    let mut children =
        Vec::from([Subject::Cuda, Subject::Verbs].map(|it| Child::start(it, deadline, &[])));
    let gpus = Pending::start(move || Gpus::read_once(&nvml::Subject::Host(pid), deadline));
    let hardware = Pending::start(hardware::read);
    let namespace = view.as_ref().map(|view| view.network.clone());
    let network = Pending::start(move || Some(network::read(pid, namespace.as_deref()?)));
    let devices = Sysfs::of(pid)
        .and_then(|sysfs| sysfs.devices())
        .unwrap_or_default();
    let readings: Vec<_> = (devices.iter().take(MAX_DEVICES).cloned())
        .map(|device| Pending::start(move || Some(Sysfs::of(pid)?.ports(&device))))
        .collect();
    let names = Vec::from_iter(devices.iter().take(MAX_DEVICES).cloned());
    let baselines = Pending::start(move || {
        let mounts = Vec::from_iter(Sysfs::of(pid).map(Arc::new));
        let take = |name: String| Some((Baseline::take(&mounts, &name)?, name));
        Vec::from_iter(names.into_iter().filter_map(take))
    });
    let mut allowance = view.map(|view| Reader::new(limit / 4).allowance(&view, None));

    let (mut ports, mut gaps) = (Vec::new(), Vec::new());
    for (index, device) in devices.iter().enumerate() {
        let reading = readings
            .get(index)
            .and_then(|reading| reading.by(start + limit / 2));
        match reading.flatten().filter(|found| !found.is_empty()) {
            Some(found) => ports.extend(found.into_iter().map(|port| Port { pid, ..port })),
            None => gaps.push(unseen::device(device)),
        }
    }
    let settings = settings_of_files(allowance.as_ref());
    for port in ports
        .iter()
        .filter(|port| port.state.as_deref() == Some("ACTIVE"))
    {
        let subject = Subject::Port(port.device.clone(), port.port);
        children.push(Child::start(subject, deadline, &settings));
    }

    let (mut libraries, mut trials) = (Vec::new(), Vec::new());
    for record in children.into_iter().flat_map(Child::finish) {
        match record {
            Record::Library(library) => {
                if let Some(allowance) = allowance
                    .as_mut()
                    .filter(|_| library.family == Family::Verbs)
                {
                    allowance.has_libibverbs = Some(true);
                }
                libraries.push(Record::Library(library));
            }
            Record::Gap(_) => gaps.push(record),
            _ => trials.push(record),
        }
    }
    let (network, hardware) = (network.by(deadline).flatten(), hardware.by(deadline));
    // A link that has gone down meanwhile flaps.
    let baselines = baselines.by(deadline).unwrap_or_default();
    let counters = Pending::start(move || {
        Vec::from_iter(baselines.iter().flat_map(|(it, name)| it.changes(name)))
    });
    let samples = [counters, gpus].map(|it| it.by(deadline + GRACE).unwrap_or_default());
    let missing = unseen::facts(allowance.as_ref(), network.as_ref(), hardware.as_ref());
    gaps.extend(missing.into_iter().map(|detail| gap(detail, None)));

    let mut records = vec![Record::Process(process::describe(pid, pid, Vec::new()))];
    records.extend(libraries);
    records.extend(allowance.map(|allowance| Record::Allowance(allowance.into())));
    records.extend(network.map(Record::Network));
    records.extend(hardware.map(Record::Hardware));
    records.extend(ports.into_iter().map(Record::Port));
    records.extend(trials);
    records.extend(samples.concat());
    records.extend(gaps);
    records
}

/// The settings of nccl.conf that no variable overrides.
fn settings_of_files(allowance: Option<&Allowance>) -> Vec<(String, String)> {
    let settings = allowance.and_then(|allowance| allowance.nccl_conf.as_ref());
    (settings.into_iter().flatten())
        .filter(|(name, setting)| !(name.contains('\0') || setting.value.contains('\0')))
        .filter(|(name, _)| std::env::var_os(name).is_none())
        .map(|(name, setting)| (name.clone(), setting.value.clone()))
        .collect()
}
