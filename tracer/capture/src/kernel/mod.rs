//! Loads the embedded probes into the kernel.

mod btf;
mod offsets;
pub mod permission;
pub mod prober;
mod shared;
pub mod sys;
pub mod trials;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap, Map, MapData, RingBuf},
    programs::{RawTracePoint, raw_trace_point::RawTracePointLink},
};
use ibtrace_ebpf::{
    spec::Spec,
    state::{Fold, FoldKey, Followed, Ticket, shared as words},
};
use prober::Prober;
pub use shared::Shared;

use crate::{
    catalog,
    host::{clock, heap},
    trace::Time,
};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../probes/x86_64.bpf.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../probes/aarch64.bpf.o");
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("ibtrace has probes for x86-64 and aarch64 only");

/// What the kernel writes over a probed instruction: `brk #5`, or `int3`.
#[cfg(target_arch = "aarch64")]
pub const BREAKPOINT: [u8; 4] = 0xd420_00a0_u32.to_le_bytes();
#[cfg(target_arch = "x86_64")]
pub const BREAKPOINT: [u8; 1] = [0xcc];

/// Lets a wire type into aya's maps.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Wire<T>(pub T);

// SAFETY: `bytemuck::Pod` promises more than `aya::Pod` asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Wire<T> {}

/// What the thread that makes links works with.
pub struct LinkSide {
    pub prober: Prober,
    /// The program that makes the thread that runs it the one that the gates wait for.
    pub locate: OwnedFd,
    pub lives: RingBuf<MapData>,
    pub processes: HashMap<MapData, u32, Wire<Followed>>,
    pub waiting: HashMap<MapData, Wire<Ticket>, u8>,
    pub shared: Shared,
    pub pauses: PauseSide,
}

/// What the thread that serves pauses works with.
pub struct PauseSide {
    pub paused: RingBuf<MapData>,
    pub waiting: HashMap<MapData, Wire<Ticket>, u8>,
    pub shared: Shared,
}

/// What the thread that reads calls works with.
pub struct ReadSide {
    pub calls: RingBuf<MapData>,
    pub folds: HashMap<MapData, Wire<FoldKey>, Wire<Fold>>,
    pub shared: Shared,
    /// Owns the tracepoints' links, and the ring of the probes' log.
    pub ebpf: Ebpf,
}

pub fn load() -> Result<(LinkSide, ReadSide)> {
    let layouts = offsets::read()?;
    let mut loader = EbpfLoader::new();
    let offsets = Wire(layouts.offsets);
    // The probes take their offsets from `OFFSETS`, and have nothing for aya to relocate.
    loader.btf(None);
    // aya has parsed the kernel's BTF into tens of megabytes.
    heap::trim();
    // Each processor sets 128 entries of such a map aside, and then evicts others' live ones.
    let processors = aya::util::nr_cpus().map_or(256, |count| count as u32);
    for name in ["FRAMES", "HANDSHAKES", "PROXIES"] {
        loader.map_max_entries(name, 16_384 + 128 * processors);
    }
    let mut ebpf = loader
        .override_global("OFFSETS", &offsets, true)
        .load(OBJECT)
        .map_err(|error| {
            refused(
                "BPF maps with ring buffers (CONFIG_BPF_SYSCALL)",
                error.into(),
            )
        })?;
    let prober = Prober::new(&ebpf, &layouts)?;

    let mut specs: Array<_, Wire<Spec>> = take(&mut ebpf, "CATALOG")?.try_into()?;
    for entry in catalog::entries() {
        specs.set(entry.index.into(), Wire(entry.recipe.spec), 0)?;
    }
    let locate = attach_tracepoints(&mut ebpf)
        .map_err(|error| refused("raw tracepoints (CONFIG_BPF_EVENTS)", error))?;

    let Map::Array(shared) = take(&mut ebpf, "SHARED")? else {
        bail!("the embedded probes are damaged: SHARED is no array");
    };
    let Map::HashMap(waiting) = take(&mut ebpf, "WAITING")? else {
        bail!("the embedded probes are damaged: WAITING is no hash map");
    };
    let link_side = LinkSide {
        prober,
        locate,
        lives: take(&mut ebpf, "LIVES")?.try_into()?,
        processes: take(&mut ebpf, "PROCESSES")?.try_into()?,
        waiting: Map::HashMap(duplicate(&waiting)?).try_into()?,
        shared: Shared::new(&shared)?,
        pauses: PauseSide {
            paused: take(&mut ebpf, "PAUSED")?.try_into()?,
            waiting: Map::HashMap(waiting).try_into()?,
            shared: Shared::new(&shared)?,
        },
    };
    Ok((
        link_side,
        ReadSide {
            calls: take(&mut ebpf, "CALLS")?.try_into()?,
            folds: take(&mut ebpf, "FOLDS")?.try_into()?,
            shared: Shared::new(&shared)?,
            ebpf,
        },
    ))
}

fn take(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name)
        .with_context(|| format!("the embedded probes lack the map {name}"))
}

/// Another handle on the same map.
fn duplicate(map: &MapData) -> Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

/// Words the kernel's refusal of `feature`, which a policy can cause as well as its absence.
fn refused(feature: &str, error: anyhow::Error) -> anyhow::Error {
    let cause = error
        .chain()
        .find_map(|cause| cause.downcast_ref::<io::Error>());
    let reason = cause.map_or_else(|| error.to_string(), ToString::to_string);
    // The verifier answers EACCES; only EPERM is about who asks.
    if cause.is_some_and(|cause| {
        reason.contains("os error 1)") && cause.kind() == io::ErrorKind::PermissionDenied
    }) {
        return anyhow!(
            "no permission to use eBPF: CAP_SYS_ADMIN counts only in the host's user namespace, and a seccomp filter \
             or kernel lockdown can forbid it; run `sudo ibtrace` on the host itself"
        );
    }
    anyhow!(
        "this kernel lacks {feature}, which ibtrace needs; use a newer or a distribution's kernel ({reason})"
    )
}

/// Returns the program `locate`.
fn attach_tracepoints(ebpf: &mut Ebpf) -> Result<OwnedFd> {
    // All are loaded now, while aya still holds the maps that their instructions name.
    for name in [
        "locate",
        "on_exit",
        "on_exec",
        "on_fork",
        "on_socket_state",
        "on_signal",
        "on_stop",
    ] {
        tracepoint_program(ebpf, name)?.load()?;
    }
    let locate = tracepoint_program(ebpf, "locate")?.fd()?.as_fd();
    let locate = locate.try_clone_to_owned()?;
    ensure!(
        sys::run_once(locate.as_fd())? == 0,
        "cannot read this process's pid namespace"
    );
    for (name, tracepoint) in [
        ("on_exit", "sched_process_exit"),
        ("on_exec", "sched_process_exec"),
        ("on_fork", "sched_process_fork"),
        ("on_socket_state", "inet_sock_set_state"),
        ("on_stop", "signal_generate"),
    ] {
        tracepoint_program(ebpf, name)?.attach(tracepoint)?;
    }
    Ok(locate)
}

fn tracepoint_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    Ok(ebpf
        .program_mut(name)
        .context("the embedded probes are damaged")?
        .try_into()?)
}

/// Tells which signals other processes have sent to the command. It outlives the tracing.
pub struct SignalWatch {
    shared: Shared,
    _link: RawTracePointLink,
}

impl SignalWatch {
    pub fn start(ebpf: &mut Ebpf, mut shared: Shared, command: u32) -> Result<Self> {
        shared.set(words::TRACER, std::process::id().into());
        shared.set(words::COMMAND, command.into());
        let program = tracepoint_program(ebpf, "on_signal")?;
        let link = program.attach("signal_generate")?;
        Ok(Self {
            shared,
            _link: program.take_link(link)?,
        })
    }

    /// When `signal` was last sent.
    pub fn last(&self, signal: u32) -> Time {
        clock::at(self.shared.get(words::SIGNALLED + signal))
    }
}
