//! All that needs root: loading the probes, following the job, and reading its events as records.

#![allow(missing_docs, reason = "the crate has no API for other programs")]

mod calls;
mod connections;
pub mod counters;
mod elf;
mod environment;
mod facts;
mod folds;
mod follow;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod host;
mod kernel;
pub mod launch;
mod memo;
pub mod nccl;
pub mod nvml;
mod pace;
mod periodic;
mod ports;
mod proxy_spans;
mod samples;
pub mod snapshot;
mod stack;
mod stream;
pub mod threads;
mod trigger;

use std::{fs::File, os::unix::net::UnixDatagram, process::Child, sync::Arc, time::Duration};

use anyhow::Result;
use aya::Ebpf;
use aya_log::EbpfLogger;
use environment::Environment;
use folds::Folds;
use follow::{Follower, Running, Scanned};
pub use follow::{remover, versions};
use ibtrace_record::{catalog, hash, trace};
use kernel::Shared;
pub use kernel::{
    SignalWatch,
    permission::{check as check_permission, check_reach},
};
use launch::Job;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use remover::Remover;
use stream::Stream;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc,
};

use crate::{
    catalog::{Entry, Selection},
    host::{cgroup::Cgroup, clock, memory::Mapping, rdma::Sysfs, view::Variables},
    trace::{Call, Gap, GapKind, Record, Time},
};

/// How long a file system or a driver may take to answer. The ring holds the calls meanwhile.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PAUSED_VIEWS: usize = 1024;

pub struct Options {
    pub selection: Selection,
    /// The share of a thread's time that probes may take, from 0 to 1.
    pub budget: Option<f64>,
}

/// Running processes to trace. Their descendants are always included.
pub enum Target {
    Processes(Vec<u32>),
    Cgroup(Cgroup),
    All,
}

/// A probed function of one file.
struct Traced {
    entry: &'static Entry,
    symbol: String,
}

/// A file from which a process can run code.
struct Module {
    mapping: Mapping,
    file: Arc<Scanned>,
    handle: Arc<File>,
}

/// What the thread that makes links tells the thread that reads calls. Each is sent with a time,
/// and is heard before any event from then on.
enum Notice {
    /// These take the next numbers in cookies.
    Functions(Vec<Traced>),
    Record(Box<Record>),
    /// A process's view of the RDMA devices.
    Sysfs(u32, Sysfs),
    /// Those that a process's program was started with.
    Variables(u32, Variables),
    /// A device that a process had open before tracing began.
    Device(u32, String),
    /// A process that had a traced library before tracing began.
    Adopted(u32),
    /// All the code that a process has now.
    Modules(u32, Vec<Arc<Module>>),
    /// A process has lost its probes, so the calls that it is in will not be seen to end.
    Unprobed(u32),
    /// The hooks of a process's proxy threads are all there from now on, or no longer.
    Hooks(u32, Option<Arc<nccl::hooks::Hooks>>),
    /// The ring should be read now.
    Urgent,
    JobGone,
}

pub fn allow_many_descriptors() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Probes that are in the kernel, but in no process yet.
pub struct Loaded {
    follower: Follower,
    stream: Stream,
    shared: Shared,
    ebpf: Ebpf,
}

impl Loaded {
    /// Must be called within a tokio runtime. `log` gets the probes' own messages.
    pub fn new(options: &Options, log: impl log::Log + 'static) -> Result<Self> {
        // Each process takes a few links, and each link a descriptor.
        allow_many_descriptors();
        let (link_side, mut read_side) = kernel::load()?;
        let logger = EbpfLogger::init_with_logger(&mut read_side.ebpf, log)?;
        // SAFETY: the logger owns its descriptor, and never changes it.
        let mut logger = unsafe { AsyncFd::register_with_interest(logger, Interest::READABLE) }
            .map_err(std::io::Error::from)?;
        tokio::spawn(async move {
            while let Ok(mut guard) = logger.readable_mut().await {
                guard.get_inner_mut().flush();
                guard.clear_ready();
            }
        });
        let (sender, receiver) = mpsc::unbounded_channel();
        // The thread that takes views waits for nobody, and each view holds descriptors.
        let (view_sender, paused_views) = std::sync::mpsc::sync_channel(MAX_PAUSED_VIEWS);
        let (asks_for_hooks, wants_hooks) = UnixDatagram::pair()?;
        asks_for_hooks.set_nonblocking(true)?;
        wants_hooks.set_nonblocking(true)?;
        let mut loaded = Self {
            follower: Follower::new(link_side, options, sender, view_sender, wants_hooks)?,
            shared: read_side.shared.try_clone()?,
            stream: Stream::new(
                read_side.calls,
                read_side.shared,
                Folds::new(read_side.folds),
                receiver,
                Environment::new(paused_views),
                proxy_spans::ProxySpans::new(asks_for_hooks),
            )?,
            ebpf: read_side.ebpf,
        };
        loaded.stream.calls().is_lean = options.selection.lean;
        Ok(loaded)
    }

    pub fn attach(mut self, target: Target) -> Result<Capture> {
        self.follower.adopt(target)?;
        Ok(Capture {
            follower: self.follower.start()?,
            stream: self.stream,
            ebpf: self.ebpf,
        })
    }

    /// Starts `job`, with the probes live before it runs.
    pub fn launch(self, job: Job) -> Result<(Child, (Capture, SignalWatch))> {
        let Self {
            mut follower,
            stream,
            shared,
            mut ebpf,
        } = self;
        job.start(|pid| {
            follower.adopt_unstarted(pid)?;
            let watch = SignalWatch::start(&mut ebpf, shared, pid)?;
            Ok((
                Capture {
                    follower: follower.start()?,
                    stream,
                    ebpf,
                },
                watch,
            ))
        })
    }
}

/// A job that is being traced.
pub struct Capture {
    follower: Running,
    stream: Stream,
    ebpf: Ebpf,
}

/// Probes that report nothing any more, and are being removed.
pub struct Detaching {
    /// When recording stopped.
    pub since: Time,
    remover: Option<Remover>,
    /// Whether the job goes on, and so would feel the probes that are left.
    job_goes_on: bool,
}

impl Detaching {
    /// Returns when a job that goes on has no probe left. If that takes long, `progress` hears how
    /// many links it has.
    pub fn finish(self, progress: impl FnMut(usize)) {
        if let Some(remover) = self.remover {
            remover.wait(self.job_goes_on, progress);
        }
    }
}

impl Capture {
    /// The next records; there may be none. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Vec<Record> {
        self.stream.ready().await;
        self.stream.take()
    }

    /// Hands the records of all that has happened so far to `each`, and returns that moment. Until
    /// then a call that seems to be in flight may have its return in the ring.
    pub fn catch_up(&mut self, mut each: impl FnMut(Vec<Record>)) -> Time {
        let now = clock::now();
        loop {
            each(self.stream.take());
            if self.stream.has_passed(now) {
                return now;
            }
        }
    }

    /// A `stall` record for each call that had been in flight for `limit` at `now`, and has had none.
    /// Before them come the periodic readings that have ended.
    pub fn stalled(&mut self, now: Time, limit: Duration) -> Vec<Record> {
        let mut records = self.stream.sample();
        records.extend(self.stream.calls().stalled(now, limit));
        records
    }

    /// Has the ports read each second from now on, even while the job is idle.
    pub fn watch_closely(&mut self) {
        self.stream.watch_closely();
    }

    /// The ports' counters, and the hardware if the kernel has logged something new.
    pub fn read_host(&mut self) -> Vec<Record> {
        self.stream.read_host()
    }

    pub fn oldest_in_flight(&mut self, now: Time) -> Option<Duration> {
        self.stream.calls().oldest(now)
    }

    /// The call that each thread is in, without its result.
    pub fn in_flight(&mut self) -> Vec<Call> {
        self.stream.calls().open()
    }

    /// When the latest periodic reading of the ports began that has ended.
    pub fn ports_read(&self) -> Option<Time> {
        self.stream.ports_read()
    }

    pub fn job_gone(&self) -> bool {
        self.stream.job_gone()
    }

    /// Stops recording, and hands the remaining records to `each`. With `expect_gone`, each process
    /// that is still running is recorded as a gap.
    pub fn stop(self, expect_gone: bool, mut each: impl FnMut(Vec<Record>)) -> Detaching {
        let Self {
            follower,
            mut stream,
            ebpf,
        } = self;
        stream.stop_recording();
        let since = clock::now();
        // First, so that the job goes free even if an output is slow to take the rest.
        let stopped = follower.stop();
        drop(ebpf);
        loop {
            each(stream.take());
            if !stream.is_behind() {
                break;
            }
        }
        each(stream.finish());
        let detail = "it outlived the command; its later calls are unknown";
        let left = |pid| Record::Gap(Gap::new(since, GapKind::LeftRunning, Some(pid), detail));
        if expect_gone {
            each(stopped.survivors.into_iter().map(left).collect());
        }
        Detaching {
            since,
            remover: stopped.remover,
            job_goes_on: !expect_gone,
        }
    }
}
