//! Adds `allowance`, `network` and `hardware` records: at a process's first use of a library, and
//! ahead of a failure that they could explain.

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{Arc, mpsc::Receiver},
    time::Duration,
};

use super::{
    READ_TIMEOUT, connections::Members, periodic::Demand, ports::Ports, samples::Samples,
    trigger::Trigger,
};
use crate::{
    hash::HashMap,
    host::{
        clock,
        hardware::{self, kernel_log},
        network, process,
        timeout::TimeoutBackoff,
        view::{Reader, Variables, View},
    },
    trace::{
        Call, Family, Library, Record, Time,
        environment::{Allowance, Hardware, Network},
    },
};

/// A failure that repeats causes another reading after this, and then less and less often.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const LAST_INTERVAL: Duration = Duration::from_secs(16);
const MAX_FAILURE_KINDS: usize = 64;
/// Processes that have only sockets get this many readings at once, and earn one a second.
const HELPER_BURST: u64 = 64;
const HELPER_EARNED_NS: u64 = 1_000_000_000;

/// A view that was taken while the thread `tid` paused, as a call returned at `time`. It lacks
/// the variables, which are slow to read and do not change.
pub struct PausedView {
    pub pid: u32,
    pub tid: u32,
    pub time: Time,
    pub view: View,
}

#[derive(Default)]
struct ProcessState {
    /// The latest, which keeps its network namespace at hand after it has gone.
    view: Option<Arc<View>>,
    variables: Variables,
    libibverbs: Option<PathBuf>,
    has_libraries: bool,
    /// Whether it may look for RDMA devices.
    communicates: bool,
    uses_gpu: bool,
    /// When each trigger last caused a reading, and how long until it may again.
    last_read: HashMap<String, (Time, Duration)>,
    /// The last records, without their times.
    allowance: Option<Allowance>,
    network: Option<Network>,
}

pub struct Environment {
    pub ports: Ports,
    samples: Samples,
    paused_views: Receiver<PausedView>,
    /// Those whose calls are yet to come, the oldest first.
    waiting: VecDeque<PausedView>,
    watched: HashMap<u32, ProcessState>,
    reader: Reader,
    networks: TimeoutBackoff,
    host: TimeoutBackoff,
    /// Empty until it has been tried.
    hardware: Option<Option<Hardware>>,
    helpers_earned_at: u64,
    /// Whether a person is looking at the periodic readings, and whether there was a call since the last.
    pub is_watched: bool,
    has_worked: bool,
}

/// The processes whose connections are followed. A rank comes before the workers that inherit its sockets.
fn members(watched: &HashMap<u32, ProcessState>) -> Members {
    let mut all = Vec::from_iter(watched.iter().filter(|(_, it)| it.has_libraries));
    all.sort_unstable_by_key(|(pid, it)| (!it.communicates, **pid));
    let member = |(pid, it): (&u32, &ProcessState)| Some((*pid, it.view.as_ref()?.network.clone()));
    all.into_iter().filter_map(member).collect()
}

impl Environment {
    pub fn new(paused_views: Receiver<PausedView>) -> Self {
        Self {
            ports: Ports::new(),
            samples: Samples::new(),
            paused_views,
            waiting: VecDeque::new(),
            watched: HashMap::default(),
            reader: Reader::new(READ_TIMEOUT),
            networks: TimeoutBackoff::new(READ_TIMEOUT),
            host: TimeoutBackoff::new(READ_TIMEOUT),
            hardware: None,
            helpers_earned_at: 0,
            is_watched: false,
            has_worked: false,
        }
    }

    /// The periodic readings that have ended. It begins those that are due, and waits for none.
    pub fn sample(&mut self) -> Vec<Record> {
        let demand = match std::mem::take(&mut self.has_worked) {
            _ if self.is_watched => Demand::Watched,
            true => Demand::Working,
            false => Demand::Idle,
        };
        let watched = &self.watched;
        let gpu_users = || {
            let users = || watched.iter().filter(|(_, it)| it.uses_gpu);
            let communicate = users().any(|(_, it)| it.communicates);
            (users().map(|(pid, _)| *pid).collect(), communicate)
        };
        let mut records = self.samples.connections(demand, || members(watched));
        records.extend(self.samples.gpus(demand, gpu_users));
        // A record after a process's exit would be taken for that of another.
        records.retain(|it| it.pid().is_none_or(|pid| watched.contains_key(&pid)));
        records.extend(self.ports.watch(demand));
        records
    }

    /// The last reading of the connections that are still open, and of the GPUs.
    pub fn finish(&mut self) -> Vec<Record> {
        let mut records = self.samples.last_connections(members(&self.watched));
        records.extend(self.samples.last_gpus());
        records.retain(|it| it.pid().is_none_or(|pid| self.watched.contains_key(&pid)));
        records
    }

    /// The `hardware` record, the first time.
    pub fn begin(&mut self) -> Option<Record> {
        if self.hardware.is_some() {
            return None;
        }
        let hardware = self.hardware.insert(self.host.wait_for(hardware::read));
        hardware.clone().map(Record::Hardware)
    }

    /// Another, if the kernel has said something new.
    pub fn renew(&mut self) -> Option<Record> {
        let last = self.hardware.as_mut()?.as_mut()?;
        (self.host.wait_for(kernel_log::read)?).filter(|lines| {
            let earlier = last.kernel_lines.as_deref().unwrap_or_default();
            lines.iter().any(|line| !earlier.contains(line))
        })?;
        *last = self.host.wait_for(hardware::read)?;
        Some(Record::Hardware(last.clone()))
    }

    pub fn note_variables(&mut self, pid: u32, variables: Variables) {
        self.watched.entry(pid).or_default().variables = variables;
    }

    pub fn note_library(&mut self, library: &Library) {
        let watched = self.watched.entry(library.pid).or_default();
        watched.has_libraries = true;
        if library.family == Family::Verbs && library.path.contains("/libibverbs.so") {
            watched.libibverbs = Some(library.path.as_str().into());
        }
    }

    /// Forgets the program that `pid` runs, or every one, after reading the ports that it never used.
    pub fn end_program(&mut self, pid: Option<u32>, out: &mut Vec<Record>) {
        let ended: Vec<_> = match pid {
            Some(pid) => self.watched.remove_entry(&pid).into_iter().collect(),
            None => self.watched.drain().collect(),
        };
        for (pid, _) in ended
            .into_iter()
            .filter(|(_, watched)| watched.communicates)
        {
            out.extend(self.ports.unopened(pid, false));
        }
    }

    /// Drops the views for calls of `pid` that were lost.
    pub fn exited(&mut self, pid: u32) {
        self.waiting.extend(self.paused_views.try_iter());
        self.waiting.retain(|paused_view| paused_view.pid != pid);
    }

    /// For a process that was running before tracing began, and may never make another call.
    pub fn adopt(&mut self, pid: u32, out: &mut Vec<Record>) {
        self.read_for(pid, &Trigger::first_use(), None, out);
    }

    /// The records that should precede `call`, which may be a poll that found failed work.
    pub fn before(&mut self, call: &Call, work_failed: bool, out: &mut Vec<Record>) {
        let paused_view = self.paused_view_of(call);
        self.has_worked = true;
        let watched = self.watched.entry(call.pid).or_default();
        watched.communicates |= matches!(call.family(), Family::Verbs | Family::Nccl);
        watched.uses_gpu |= matches!(call.family(), Family::Cuda | Family::Nccl);
        let is_new = !watched.last_read.contains_key(Trigger::FIRST_USE);
        if let Some(mut trigger) = Trigger::of(call, work_failed, is_new) {
            // A call of NCCL has no record until it returns, but the sockets that it opens do.
            trigger.allowance |= is_new && watched.has_libraries;
            self.read_for(call.pid, &trigger, paused_view, out);
        }
        out.extend(self.ports.before(call, work_failed));
    }

    /// The last view that was taken during `call`. A call inside it, which has no record, may have paused too.
    fn paused_view_of(&mut self, call: &Call) -> Option<View> {
        self.waiting.extend(self.paused_views.try_iter());
        let is_own = |paused_view: &PausedView| {
            paused_view.tid == call.tid && paused_view.time <= call.end()
        };
        let mut last = None;
        while let Some(at) = self.waiting.iter().position(is_own) {
            last = self.waiting.remove(at);
        }
        Some(
            last.filter(|paused_view| paused_view.time >= call.time)?
                .view,
        )
    }

    /// The probes ration pauses themselves, so one that `paused` need not wait for its interval.
    fn is_due(&mut self, pid: u32, trigger: &Trigger, paused: bool) -> bool {
        let (watched, now) = (self.watched.entry(pid).or_default(), clock::now());
        let interval = match watched.last_read.get(&trigger.name) {
            Some((then, interval))
                if !trigger.repeats || (!paused && now.since(*then) < *interval) =>
            {
                return false;
            }
            Some((_, interval)) => (*interval * 2).min(LAST_INTERVAL),
            None if watched.last_read.len() >= MAX_FAILURE_KINDS => return false,
            None => FIRST_INTERVAL,
        };
        (watched.last_read).insert(trigger.name.clone(), (now, interval));
        if watched.has_libraries {
            return true;
        }
        let earned_at = self.helpers_earned_at.max(now.0) + HELPER_EARNED_NS;
        // The last half is kept for failures and listeners.
        let burst = HELPER_BURST / if trigger.repeats { 1 } else { 2 };
        let earned = earned_at <= now.0 + burst * HELPER_EARNED_NS;
        if earned {
            self.helpers_earned_at = earned_at;
        }
        earned
    }

    fn read_for(
        &mut self,
        pid: u32,
        trigger: &Trigger,
        mut paused_view: Option<View>,
        out: &mut Vec<Record>,
    ) {
        let is_first = (self.watched.get(&pid))
            .is_none_or(|watched| !watched.last_read.contains_key(&trigger.name));
        if !self.is_due(pid, trigger, paused_view.is_some()) {
            return;
        }
        let watched = self.watched.entry(pid).or_default();
        if trigger.is_complete() {
            (watched.last_read.entry(Trigger::FIRST_USE.into())).or_default();
        }
        if let Some(view) = &mut paused_view {
            view.variables = watched.variables.clone();
        }
        // A process that is gone has no allowance to read, and an old one must not pass for new.
        let view = paused_view.or_else(|| View::take(pid, process::live_thread(pid, None)?));
        let view = view.map(Arc::new);
        if let Some(view) = view.as_ref().filter(|_| trigger.allowance) {
            let allowance = self.reader.allowance(view, watched.libibverbs.clone());
            let timeless = Allowance {
                time: Time::default(),
                ..allowance.clone()
            };
            if watched.allowance.replace(timeless) != watched.allowance || is_first {
                out.push(Record::Allowance(allowance.into()));
            }
            if let Some(sysfs) = watched
                .has_libraries
                .then(|| self.reader.sysfs(view))
                .flatten()
            {
                self.ports.set_view(pid, sysfs);
            }
        }
        watched.view = view.or(watched.view.take());
        let namespace = (watched.view.as_ref())
            .filter(|_| trigger.network)
            .map(|view| view.network.clone());
        let network = namespace.and_then(|namespace| {
            self.networks
                .wait_for(move || network::read(pid, &namespace))
        });
        // A listener that has gone since would be missing from the record that is meant to show it.
        let is_current =
            |_: &Network| !trigger.is_listener() || process::live_thread(pid, None).is_some();
        if let Some(network) = network.filter(is_current) {
            let timeless = Network {
                time: Time::default(),
                ..network.clone()
            };
            let has_changed = watched.network.replace(timeless) != watched.network;
            if has_changed || (is_first && trigger.repeats) {
                out.push(Record::Network(network));
            }
        }
        if trigger.ports {
            out.extend(self.ports.unopened(pid, true));
        }
    }

    /// The records that should precede that of a handshake that failed.
    pub fn before_refusal(&mut self, pid: u32, out: &mut Vec<Record>) {
        self.read_for(pid, &Trigger::no_connection(), None, out);
    }
}
