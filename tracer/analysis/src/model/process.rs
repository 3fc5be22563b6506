//! One process. Each of its records goes to the parts that follow its objects, failures and progress.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    rc::Rc,
};

use super::{
    benign,
    clocks::Clocks,
    communicator::Origin,
    dumped::Dumped,
    environment::Environment,
    failures::{Failure, Failures},
    gpu_memory::GpuMemory,
    lives::Lives,
    objects::Objects,
    profiles::Profiles,
    progress::Progress,
    queue_pair::QueuePair,
    reading::Reading,
    rendezvous::Rendezvous,
    series::Series,
    survival::CONTAINED,
    work::Work,
};
use crate::{
    catalog::meaning::{Effect, Object},
    hash::HashMap,
    trace::{
        self, Call, Completion, ExistingQueuePair, Exit, Family, Library, Memory, Time,
        communicator::CommunicatorState,
        environment::Launcher,
        samples::{Gpu, Retransmits},
        threads::Thread,
    },
};

const MAX_LIBRARIES: usize = 256;
/// Of threads that have ended before their next call, more than this many are not remembered.
pub(super) const MAX_THREADS: usize = 1024;
/// The innermost launcher first: torchrun runs under mpirun, and either runs under Slurm.
pub const VARIABLES: [&str; 3] = ["RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"];
/// The variables in which these launchers give the job's size.
pub const SIZES: [&str; 3] = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"];
/// Of its GPUs, and of the hosts to which it has lost segments.
const MAX_SAMPLED: usize = 256;
const RECENT_CALLS: usize = 3;
/// One poll returns no more than this many.
const MAX_COMPLETIONS: usize = 64;

/// How far a process has shown itself to be one that communicates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Involvement {
    #[default]
    None,
    /// It uses sockets, as a launcher does too.
    Sockets,
    /// It calls a traced library, as a tool that lists devices does too.
    Calls,
    /// It sets up connections or runs collectives.
    Communicates,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    pub rank: u32,
    pub size: u32,
}

#[derive(Debug, Default)]
pub struct Process {
    pub source: usize,
    pub facts: trace::Process,
    pub libraries: Vec<Library>,
    pub exit: Option<Exit>,
    /// When it executed another program.
    pub replaced: Option<Time>,

    /// Its calls of the traced libraries, and those of the C library.
    pub calls: u64,
    pub socket_calls: u64,
    pub involvement: Involvement,
    /// Its place in the largest communicator that it has joined.
    pub membership: Option<Membership>,
    /// If that is from a reading: whether the launcher agrees, and the communicator's id.
    membership_read: Option<(bool, Option<String>)>,
    pub progress: Progress,
    pub failures: Failures,
    pub rendezvous: Rendezvous,
    /// When it last began to abort a communicator.
    pub aborted: Option<Time>,
    /// The time of the latest operation that a ring has dropped.
    pub overwritten: Option<Time>,

    pub environment: Environment,
    pub verbs: Objects,
    pub lives: Lives,
    pub work: Work,
    pub reading: Reading,
    pub profiles: Profiles,
    pub dumped: Option<Box<Dumped>>,
    pub gpu_memory: GpuMemory,
    /// By PCI address.
    pub gpus: BTreeMap<String, Clocks>,
    /// By its own address and the peer's.
    pub retransmits: BTreeMap<(IpAddr, IpAddr), Series>,
    pub recent: VecDeque<Rc<Call>>,

    /// What precedes a thread's next call record.
    memory: HashMap<u32, Memory>,
    completions: Vec<Completion>,
}

impl Process {
    pub fn new(source: usize, facts: trace::Process) -> Self {
        Self {
            source,
            facts,
            ..Self::default()
        }
    }

    /// When it stopped running its program, if it has.
    pub fn until(&self) -> Option<Time> {
        self.replaced.or(self.exit.as_ref().map(|exit| exit.time))
    }

    /// Its exit, if that was a failure of the job. Helpers fail, and idle workers are told to stop,
    /// in healthy jobs too.
    pub fn failed_exit(&self) -> Option<&Exit> {
        self.exit.as_ref().filter(|exit| {
            !exit.status.is_success()
                && (self.calls > 0 || (!self.libraries.is_empty() && !exit.status.is_dismissal()))
        })
    }

    /// Whether it met an error that the end of another rank causes.
    pub fn has_lost_a_peer(&self) -> bool {
        let remote = [
            "ncclRemoteError",
            "ncclSystemError",
            "IBV_WC_RETRY_EXC_ERR",
            CONTAINED,
        ];
        self.standing_failures()
            .any(|failure| remote.contains(&failure.outcome.as_str()))
    }

    /// The ids by which it joined communicators.
    pub fn unique_ids(&self) -> impl Iterator<Item = &str> {
        let ends = self.work.communicators.all.values();
        ends.filter_map(|end| match &end.origin {
            Origin::Joined { id, .. } => Some(id.as_str()),
            _ => None,
        })
    }

    pub fn library(&self, family: Family) -> Option<&Library> {
        self.libraries
            .iter()
            .find(|library| library.family == family)
    }

    /// Whether it was last seen waiting for NCCL or for the GPU.
    pub fn is_waiting(&self) -> bool {
        let work = &self.work;
        // A watchdog looks only now and then, so its last answer may be several collectives old.
        let went_on = work.communicators.last_launch.min(work.last_completed);
        let went_on = went_on.filter(|_| work.given_up.is_none());
        let mut waits = work
            .waits()
            .filter(|it| it.polled.is_none() || it.polled >= went_on);
        self.progress.initialising.is_some()
            || waits.any(|wait| matches!(wait.call.family(), Family::Nccl | Family::Cuda))
    }

    /// How many ranks its launcher says that the job has.
    pub fn world_size(&self) -> Option<u32> {
        let size = |name| self.facts.env.get(name)?.trim().parse().ok();
        let size = SIZES.into_iter().find_map(size);
        size.filter(|size| *size <= super::communicators::MAX_RANKS)
    }

    /// The number that the innermost launcher gave it, and the variable for that.
    pub fn launched_as(&self) -> Option<(u32, &'static str)> {
        let rank = |name| Some((self.facts.env.get(name)?.trim().parse().ok()?, name));
        VARIABLES.into_iter().find_map(rank)
    }

    pub fn succeeded(&self) -> bool {
        self.exit
            .as_ref()
            .is_some_and(|exit| exit.status.is_success())
    }

    /// The value of one of NCCL's settings, and how it is set, in words.
    pub fn setting(&self, name: &str) -> Option<(&str, String)> {
        let from_file = || {
            let setting = self
                .environment
                .allowance
                .as_ref()?
                .nccl_conf
                .as_ref()?
                .get(name)?;
            Some((
                setting.value.trim(),
                format!("{name}={} in {}", setting.value, setting.file),
            ))
        };
        let variable = self
            .facts
            .env
            .get(name)
            .map(|value| (value.trim(), format!("{name}={value}")));
        variable
            .or_else(from_file)
            .filter(|(value, _)| !value.is_empty())
    }

    /// Whether `NCCL_IB_HCA` lets it use a port.
    pub fn admits(&self, device: &str, port: u8) -> bool {
        self.setting("NCCL_IB_HCA")
            .is_none_or(|(list, _)| ibtrace_collective::plan::hca_admits(list, device, port))
    }

    pub fn launcher(&self) -> Option<Launcher> {
        let read = self
            .environment
            .allowance
            .as_ref()
            .and_then(|allowance| allowance.launcher);
        read.or_else(|| {
            self.facts
                .env
                .contains_key("SLURM_JOB_ID")
                .then_some(Launcher::Slurm)
        })
    }

    /// The PCI addresses of the GPUs of its communicators, or else of all on which it has a context.
    pub fn own_gpus(&self) -> BTreeSet<&str> {
        let ordinals = self
            .work
            .communicators
            .all
            .values()
            .filter_map(|it| it.device);
        let named = ordinals.filter_map(|it| self.gpu_memory.bus_ids.get(&it));
        let named = BTreeSet::from_iter(named.map(String::as_str));
        let is_read = |bus: &&str| self.gpus.is_empty() || self.gpus.contains_key(*bus);
        match named.iter().any(is_read) {
            true => named,
            false => self.gpus.keys().map(String::as_str).collect(),
        }
    }

    pub fn add_gpu(&mut self, gpu: Gpu) {
        if self.gpus.len() < MAX_SAMPLED || self.gpus.contains_key(&gpu.bus) {
            self.gpus.entry(gpu.bus.clone()).or_default().add(gpu);
        }
    }

    pub fn add_retransmits(&mut self, counts: &Retransmits) {
        let ends = (counts.local, counts.peer);
        if self.retransmits.len() < MAX_SAMPLED || self.retransmits.contains_key(&ends) {
            self.retransmits
                .entry(ends)
                .or_default()
                .add_retransmits(counts);
        }
    }

    pub fn add_port(&mut self, port: trace::Port) {
        self.verbs
            .devices
            .entry(port.device.clone())
            .or_default()
            .add_port(port);
    }

    pub fn add_library(&mut self, library: Library) {
        let is_new = self
            .libraries
            .iter()
            .all(|known| (&known.path, known.family) != (&library.path, library.family));
        if is_new && self.libraries.len() < MAX_LIBRARIES {
            self.libraries.push(library);
        }
    }

    pub fn add_memory(&mut self, memory: Memory) {
        if self.memory.len() >= MAX_THREADS {
            self.memory.clear();
        }
        self.memory.insert(memory.tid, memory);
    }

    pub fn add_completion(&mut self, completion: Completion) {
        if self.completions.len() < MAX_COMPLETIONS {
            self.completions.push(completion);
        }
    }

    pub fn add_existing(&mut self, found: &ExistingQueuePair) {
        self.involvement = Involvement::Communicates;
        self.verbs.add_queue_pair(QueuePair::existing(found));
    }

    /// Takes note of a call in flight. It is counted when its own record comes.
    pub fn add_stall(&mut self, call: Call) {
        let call = Rc::new(call);
        self.note_membership(&call);
        self.work.add_stall(&call);
    }

    pub fn add_communicator(&mut self, state: CommunicatorState) {
        if state.rank >= state.size || state.size > super::communicators::MAX_RANKS {
            return;
        }
        self.involvement = Involvement::Communicates;
        if state.recorded.is_some() {
            self.dumped
                .get_or_insert_default()
                .add(state, self.facts.pid);
            return;
        }
        self.is_found_in(&state);
        self.work.communicators.read(state);
    }

    /// A reading does not tell the first communicator from a split of it that has another order. Of
    /// equal sizes, the one that agrees with the launcher stands, or else one that all ranks choose.
    fn is_found_in(&mut self, state: &CommunicatorState) {
        let (rank, size, launched) = (state.rank, state.size, self.launched_as());
        let claim = (launched.is_some_and(|it| it.0 == rank), state.id.clone());
        // A launcher that numbers the ranks itself says more than a communicator of some of them.
        let is_part = launched.is_some_and(|it| it.1 == VARIABLES[0])
            && self.world_size().is_none_or(|all| size < all);
        let is_better = self.membership.is_none_or(|known| {
            let is_tie = size == known.size;
            size > known.size
                || (is_tie && self.membership_read.as_ref().is_some_and(|it| claim > *it))
        });
        if is_better && !is_part {
            self.membership = Some(Membership { rank, size });
            self.membership_read = Some(claim);
        }
    }

    pub fn add_thread(&mut self, thread: Thread) {
        self.involvement = self.involvement.max(match &thread.calls {
            calls if calls.iter().any(|call| call.starts_with("nccl")) => Involvement::Communicates,
            _ if self.libraries.is_empty() => Involvement::Sockets,
            _ => Involvement::Calls,
        });
        self.reading.add_thread(thread);
    }

    pub fn add_call(&mut self, call: Call, host_has_rdma: bool) {
        let call = Rc::new(call);
        let count = if call.family() == Family::Sockets {
            &mut self.socket_calls
        } else {
            &mut self.calls
        };
        *count = count.saturating_add(call.repeats).saturating_add(1);
        self.note_membership(&call);
        self.progress.add(&call);
        if call.name == "ncclCommAbort" {
            self.aborted = Some(call.time);
        }
        self.work.add(&call);
        self.reading.add_activity(self.work.last_active);
        let (lineage, queue_pair) = match call.family() {
            Family::Verbs => {
                self.evict_queue_pairs_if_due();
                self.verbs.regions.add_attempt(&call);
                // A count of posts or polls may be written after their object has been destroyed.
                let lineage = if call.succeeded() && call.effect() == Effect::DataPath {
                    Vec::new()
                } else {
                    self.verbs.lineage(&call)
                };
                let queue_pair = self.verbs.follow_queue_pair(&call, &lineage);
                (lineage, queue_pair)
            }
            Family::Sockets => {
                self.rendezvous.add_call(&call);
                (Vec::new(), None)
            }
            _ => (Vec::new(), None),
        };
        let memory = self
            .memory
            .remove(&call.tid)
            .filter(|memory| memory.time >= call.time);
        self.add_completions(&call);

        let is_echo = self.verbs.repeats_event(&call);
        if let Some(outcome) = benign::failure(&call, host_has_rdma).filter(|_| !is_echo) {
            let lineage = match call.family() {
                Family::Verbs | Family::Sockets => lineage,
                _ => self.leading_to(&call),
            };
            let failure = Failure {
                lineage,
                queue_pair,
                memory,
                ..self.failure(&call, outcome)
            };
            self.failures.add(failure);
        } else if call.was_accepted() {
            self.failures.add_success(&call);
            match call.family() {
                Family::Verbs => {
                    if call.effect() == Effect::Creates(Object::Mr) {
                        self.verbs
                            .regions
                            .add(&call, self.gpu_memory.holding(&call).is_some());
                    }
                    self.verbs.add_success(&call, lineage);
                }
                Family::Sockets => {}
                _ => {
                    self.gpu_memory.add(&call);
                    self.recent.push_back(call.clone());
                    self.recent
                        .drain(..self.recent.len().saturating_sub(RECENT_CALLS));
                }
            }
        }
        if matches!(call.family(), Family::Cuda | Family::Nccl) {
            self.lives.add(&call);
        }
    }

    /// For a call of CUDA or NCCL: the lives of the objects that it names, and the calls just before it.
    pub fn leading_to(&self, call: &Call) -> Vec<Rc<Call>> {
        let mut calls = self.lives.lineage(call);
        calls.extend(self.recent.iter().cloned());
        calls.sort_by_key(|call| call.time);
        calls.dedup_by(|a, b| Rc::ptr_eq(a, b));
        calls
    }

    fn failure(&self, call: &Rc<Call>, outcome: String) -> Failure {
        Failure {
            call: call.clone(),
            outcome,
            lineage: Vec::new(),
            queue_pair: None,
            device: self.verbs.device_of(call),
            memory: None,
            completion: None,
            environment: self.environment.clone(),
            stale: self.lives.stale(call),
            gpu_range: self.gpu_memory.holding(call),
            had_worked: call
                .text("cq")
                .and_then(|queue| self.verbs.polls.get(queue))
                .is_some_and(|(count, _)| *count > 0),
        }
    }

    /// Makes failures of the completions that `poll` returned.
    fn add_completions(&mut self, poll: &Rc<Call>) {
        for completion in self
            .completions
            .extract_if(.., |completion| completion.tid == poll.tid)
            .collect::<Vec<_>>()
        {
            let index = self
                .verbs
                .numbered
                .get(&(poll.device().unwrap_or_default().into(), completion.qp_num))
                .copied();
            let queue_pair = index.map(|index| &self.verbs.queue_pairs[index]);
            // A program that moves a queue pair to the error state does so to get its requests back.
            if completion.status.name == benign::FLUSHED
                && queue_pair.is_some_and(|queue_pair| queue_pair.drained)
            {
                continue;
            }
            let failure = self.failure(poll, completion.status.name.clone());
            self.failures.add(Failure {
                lineage: queue_pair
                    .map(|queue_pair| queue_pair.lineage.clone())
                    .unwrap_or_default(),
                queue_pair: index,
                completion: Some(completion),
                ..failure
            });
        }
    }

    fn note_membership(&mut self, call: &Call) {
        let communicates = |is_so| {
            if is_so {
                Involvement::Communicates
            } else {
                Involvement::Calls
            }
        };
        self.involvement = self.involvement.max(match call.family() {
            Family::Verbs => communicates(
                call.args.contains_key("qp")
                    || matches!(
                        call.effect(),
                        Effect::Creates(Object::Cq | Object::Qp) | Effect::DataPath
                    ),
            ),
            Family::Nccl => {
                communicates(call.args.contains_key("comm") || call.creates_communicator())
            }
            Family::Sockets => Involvement::Sockets,
            _ => Involvement::Calls,
        });

        if let Some((_, rank, size)) = call.joins()
            && self.membership.is_none_or(|known| size > known.size)
        {
            (self.membership, self.membership_read) = (Some(Membership { rank, size }), None);
        }
    }
}
