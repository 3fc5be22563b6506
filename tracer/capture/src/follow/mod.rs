//! Keeps every process of the job probed, through forks, execs and late-loaded libraries.
//!
//! All links are scoped to one pid, so no other process is touched. The price is that each child
//! needs links of its own, and waits at a gate until it has them. Where it did not wait, and time
//! stamps cannot show that the links came first, a gap is recorded.

mod classic_lock;
mod closer;
mod contexts;
mod debuggers;
mod events;
pub mod existing;
mod files;
mod gates;
mod group;
pub mod inventory;
mod linker;
mod member;
mod parents;
mod patches;
mod paused;
mod proxy_hooks;
mod races;
pub mod remover;
mod reporter;
mod shedding;
mod survey;
mod targets;
pub mod versions;

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{self, PipeReader, PipeWriter},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    path::Path,
    sync::{Arc, mpsc::SyncSender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{self, MapData, RingBuf};
use files::Files;
pub use files::Scanned;
use ibtrace_ebpf::{
    event::{Life, kind},
    state::{Followed, Ticket, shared},
};
use linker::Linker;
use member::JobMember;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use paused::PauseServer;
use remover::Remover;
use reporter::Reporter;
use shedding::Pauses;
use survey::Surveyor;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    Notice, Options, Target,
    elf::Gate,
    environment::PausedView,
    kernel::{LinkSide, Wire, sys, trials::Costs},
};
use crate::{
    host::{
        clock,
        view::{Root, path_of},
    },
    trace::{GapKind, Time},
};

/// The loader that the ABI names. Gating it ahead of an exec covers nearly every program.
const SYSTEM_LOADER: &str = if cfg!(target_arch = "aarch64") {
    "/lib/ld-linux-aarch64.so.1"
} else {
    "/lib64/ld-linux-x86-64.so.2"
};
pub const MAX_ANCESTORS: usize = 32;
const BPF_EXIST: u64 = 2;

const CGROUP_POLL: Duration = Duration::from_millis(200);
const CLOSE_POLL: Duration = Duration::from_millis(20);
const MAX_SERVING: Duration = Duration::from_secs(2);
/// How often it looks for what no event announces.
const PATROL: Duration = Duration::from_secs(1);
/// A follower that takes longer to stop is stuck, on a file system that does not answer.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// The process exited while it was being looked at.
#[derive(Clone, Copy)]
struct Gone;

pub struct Follower {
    surveyor: Surveyor,
    linker: Linker,
    /// `None` where ibtrace started the job.
    target: Option<Target>,
    members: HashMap<u32, JobMember>,
    has_had_members: bool,
    pauses: Pauses,
    /// Gives the pid of each process that has begun to use a communicator.
    wants_hooks: UnixDatagram,
    /// By pid: when its proxy threads are to be hooked.
    hooks_due: HashMap<u32, Time>,
    system_loader: Option<(Arc<Scanned>, Arc<File>)>,
    locate: OwnedFd,
    lives: RingBuf<MapData>,
    processes: maps::HashMap<MapData, u32, Wire<Followed>>,
    waiting: maps::HashMap<MapData, Wire<Ticket>, u8>,
    _pause_server: PauseServer,
    lost_lives: u64,
    /// With `--all`: the processes that lost a race, and were never seen to have a traced library.
    unseen_bystanders: u64,
}

/// The follower at work on its own thread.
pub struct Running {
    stop: PipeWriter,
    thread: JoinHandle<Follower>,
    reporter: Reporter,
}

/// What is left when following has stopped.
#[derive(Default)]
pub struct Stopped {
    /// It has begun to close all links; `None` if they are closed already.
    pub remover: Option<Remover>,
    /// The processes that are still running.
    pub survivors: Vec<u32>,
}

impl Running {
    pub fn stop(self) -> Stopped {
        // A byte rather than the pipe's end, which a child could hold open.
        let _ = io::Write::write_all(&mut &self.stop, b"!");
        let asked = Instant::now();
        while !self.thread.is_finished() && asked.elapsed() < STOP_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
        let Some(Follower {
            members, linker, ..
        }) = self
            .thread
            .is_finished()
            .then(|| self.thread.join().ok())
            .flatten()
        else {
            self.reporter.gap(GapKind::LostEvents, None, "ibtrace got stuck looking at the job's files; later processes and libraries were not probed");
            return Stopped::default();
        };
        let mut survivors: Vec<u32> = members.keys().copied().collect();
        survivors.sort_unstable();
        let live = members.into_values().flat_map(|mut it| it.take_links());
        Stopped {
            remover: linker.hand_over(live.collect()),
            survivors,
        }
    }
}

impl Follower {
    pub fn new(
        side: LinkSide,
        options: &Options,
        notices: UnboundedSender<(Time, Notice)>,
        paused_views: SyncSender<PausedView>,
        wants_hooks: UnixDatagram,
    ) -> Result<Self> {
        let reporter = Reporter(notices);
        let pause_server = PauseServer::start(side.pauses, paused_views, reporter.clone())?;
        let mut files = Files::new(options.selection.clone(), reporter.clone());
        let system_loader = files.get(Path::new(SYSTEM_LOADER)).ok().flatten();
        let mut linker = Linker::new(side.prober, side.shared, reporter.clone());
        if let Some(share) = options.budget {
            let costs = linker.costs().unwrap_or(Costs::DEAREST);
            let words = &mut linker.shared;
            words.set(shared::CALL_COST, costs.call.as_nanos() as u64);
            words.set(shared::STEP_COST, costs.step.as_nanos() as u64);
            words.set(shared::BUDGET, ((share * 1e6) as u64).max(1));
        }
        if !linker.prober.sleepable {
            let detail = "this kernel's probes cannot sleep, so a library's first calls may be missed, and an argument in an untouched page shows as its address";
            reporter.gap(GapKind::LateProbe, None, detail);
        }
        Ok(Self {
            surveyor: Surveyor {
                files,
                reporter,
                sockets_anywhere: true,
            },
            linker,
            target: None,
            members: HashMap::new(),
            has_had_members: false,
            pauses: Pauses::default(),
            wants_hooks,
            hooks_due: HashMap::new(),
            system_loader,
            locate: side.locate,
            lives: side.lives,
            processes: side.processes,
            waiting: side.waiting,
            _pause_server: pause_server,
            lost_lives: 0,
            unseen_bystanders: 0,
        })
    }

    pub fn start(mut self) -> Result<Running> {
        let (stopped, stop) = io::pipe()?;
        let reporter = self.surveyor.reporter.clone();
        let thread = thread::Builder::new()
            .name("follow".into())
            .spawn(move || {
                self.run(&stopped);
                self
            })?;
        Ok(Running {
            stop,
            thread,
            reporter,
        })
    }

    fn run(&mut self, stopped: &PipeReader) {
        take_priority();
        let _ = sys::run_once(self.locate.as_fd());
        let (mut last_poll, mut last_patrol) = (Instant::now(), Instant::now());
        loop {
            self.linker.shared.set(shared::IDLE, 0);
            self.serve();
            let has_more_to_close = self.linker.closer.close_one_slow();
            self.end_pauses();
            self.hook_proxies();
            if last_poll.elapsed() >= CGROUP_POLL {
                last_poll = Instant::now();
                self.poll_cgroup();
            }
            if last_patrol.elapsed() >= PATROL {
                last_patrol = Instant::now();
                self.patrol(false);
            }
            self.linker.shared.set(shared::IDLE, 1);
            self.linker.closer.start();
            if self.is_job_gone() {
                self.surveyor
                    .reporter
                    .tell_at(Time(u64::MAX), Notice::JobGone);
            }

            let wake_ups = [
                has_more_to_close.then_some(CLOSE_POLL),
                (!self.linker.requests.is_empty()).then_some(Duration::ZERO),
                matches!(self.target, Some(Target::Cgroup(_))).then_some(CGROUP_POLL),
                self.pauses
                    .next_end()
                    .map(|end| end.saturating_duration_since(Instant::now())),
                (self.hooks_due.values().min()).map(|due| due.since(clock::now())),
            ];
            // `poll` counts whole milliseconds, and must not wake before the time.
            let wait = wake_ups.into_iter().flatten().fold(PATROL, Duration::min);
            let timeout = PollTimeout::try_from(wait + Duration::from_millis(1)).ok();
            let mut ready = [
                PollFd::new(stopped.as_fd(), PollFlags::POLLIN),
                PollFd::new(self.lives.as_fd(), PollFlags::POLLIN),
                PollFd::new(self.wants_hooks.as_fd(), PollFlags::POLLIN),
            ];
            if poll(&mut ready, timeout.unwrap_or(PollTimeout::NONE)).is_ok()
                && ready[0].any() == Some(true)
            {
                break;
            }
        }
        self.serve();
        self.patrol(true);
        if self.unseen_bystanders > 0 {
            let detail = format!(
                "{} programs on the host ran for a moment before they were looked at",
                self.unseen_bystanders
            );
            self.surveyor.reporter.gap(GapKind::LateProbe, None, detail);
        }
    }

    fn patrol(&mut self, is_last: bool) {
        for pid in self.members.keys().copied().collect::<Vec<_>>() {
            self.with_member(pid, |follower, member| {
                follower.settle_doubt(member, is_last);
                patches::recheck(member, &follower.surveyor.reporter, is_last);
                if !is_last {
                    follower.take_back_from_debugger(member);
                }
            });
            // Those who wait must not wait for all of this.
            self.serve();
        }
    }

    fn with_member(&mut self, pid: u32, work: impl FnOnce(&mut Self, &mut JobMember)) {
        if let Some(mut member) = self.members.remove(&pid) {
            work(self, &mut member);
            self.members.insert(pid, member);
        }
    }

    /// Handles the events that have come.
    fn serve(&mut self) {
        let mut queue = VecDeque::new();
        // A job that forks without end must not keep the loop from its other duties.
        let start = Instant::now();
        loop {
            self.release_parents();
            self.linker.closer.close_one_slow();
            if start.elapsed() < MAX_SERVING {
                queue.extend(std::iter::from_fn(|| {
                    bytemuck::try_pod_read_unaligned::<Life>(&self.lives.next()?).ok()
                }));
            }
            let is_birth = |it: &Life| {
                matches!(
                    it.head.kind,
                    kind::FORK | kind::VFORK | kind::START_GATE | kind::EXEC_GATE
                )
            };
            self.linker.newborns_wait = queue.iter().any(is_birth);
            if let Some(event) = queue.remove(self.most_urgent(&queue)) {
                self.linker.closer.postpone_slow();
                self.handle(&event);
                self.linker.prober.show_progress();
                self.linker.shared.set(shared::UNRESPONSIVE, 0);
            } else if let Some(pid) = self.linker.put_off.pop_first() {
                self.with_member(pid, |follower, member| {
                    let _ = follower.linker.gate_all(member);
                });
            } else {
                break;
            }
        }
        let lost = self.linker.shared.get(shared::LOST_LIVES);
        if lost != std::mem::replace(&mut self.lost_lives, lost) {
            self.resynchronise();
        }
    }

    /// The oldest event; but where a thread that waits at a gate blocks new links to that gate,
    /// such threads are let go first. Each process's events keep their order.
    fn most_urgent(&self, queue: &VecDeque<Life>) -> usize {
        let waiting = || {
            queue.iter().filter(|event| {
                matches!(event.head.kind, kind::GATE | kind::FIRST_CALL_GATE)
                    && self.linker.prober.handlers_block_links
            })
        };
        let first = waiting()
            .find(|event| event.value != 0)
            .or_else(|| waiting().next());
        let own = first.and_then(|first| {
            queue
                .iter()
                .position(|event| event.head.pid == first.head.pid)
        });
        // A fork must follow all that its parent did before.
        own.filter(|at| !matches!(queue[*at].head.kind, kind::FORK | kind::VFORK))
            .unwrap_or(0)
    }

    /// Probes each file that the process has mapped since the last look.
    fn cover(&mut self, member: &mut JobMember) -> Result<(), Gone> {
        self.surveyor.look(member)?;
        // Until a new gate was in place, its loader could map files that the look missed.
        while self.linker.gate_all(member)? {
            self.surveyor.look(member)?;
        }
        if member.image.has_libraries() {
            patches::recheck_soon(member);
        }
        self.probe(member)
    }

    /// Tells the probes what they must know of the process.
    fn publish(&mut self, member: &JobMember) {
        let _ = self
            .processes
            .insert(member.pid(), Wire(member.followed()), BPF_EXIST);
    }

    fn probe(&mut self, member: &mut JobMember) -> Result<(), Gone> {
        self.publish(member);
        self.linker.probe_all(member)
    }

    fn gate_system_loader(&mut self, member: &mut JobMember) {
        // A process that has another loader is in a container, and so is whatever it executes.
        let has_loader = member
            .image
            .modules()
            .any(|module| module.file.contents.has(Gate::Loader));
        if let Some((file, handle)) = self.system_loader.as_ref().filter(|_| !has_loader) {
            let _ = self
                .linker
                .gate(member, Gate::Loader, file, handle, SYSTEM_LOADER);
        }
    }

    /// It may have entered a container, and its next program would then bring another loader.
    fn gate_loader_in_root(&mut self, member: &mut JobMember) -> Option<()> {
        let root = Root::at(format!("/proc/{}/root", member.scope.tid).as_ref()).ok()?;
        let found = root.find(SYSTEM_LOADER).ok()?;
        let (file, handle) = self.surveyor.files.get(&path_of(&found)).ok()??;
        (self
            .linker
            .gate(member, Gate::Loader, &file, &handle, SYSTEM_LOADER))
        .map(drop)
        .ok()
    }

    /// After events were lost, brings the members back in line with the kernel's table.
    fn resynchronise(&mut self) {
        self.surveyor.reporter.gap(GapKind::LostEvents, None, "processes started faster than they could be followed; some may have run without probes");
        let mut earlier = std::mem::take(&mut self.members);
        for pid in self.processes.keys().flatten().collect::<Vec<_>>() {
            let mut member = earlier
                .remove(&pid)
                .unwrap_or_else(|| JobMember::new(pid, Vec::new()));
            let _ = self.cover(&mut member);
            self.members.insert(pid, member);
        }
        self.linker.closer.add(
            earlier
                .into_values()
                .flat_map(|mut member| member.take_links()),
        );
    }
}

/// Lets this thread run ahead of a child that was just forked. Without the right to, more races are
/// lost, and each is recorded.
fn take_priority() {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: a plain system call that reads `priority`. The flag keeps our own new threads ordinary.
    unsafe {
        libc::sched_setscheduler(
            0,
            libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK,
            &raw const priority,
        )
    };
}
