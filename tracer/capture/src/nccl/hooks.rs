//! Where the profiler's hooks are in one build of NCCL, and whose proxy thread passes them.
//!
//! NCCL calls them with or without a plugin, and each tests for one inside itself.

use std::{fs::File, sync::Arc};

use ibtrace_ebpf::proxy::{Cookie, SEND_WAIT, hook};

use super::{
    binary::Binary,
    layout::{Build, MAX_SUBS},
    library::Library,
    proxy::DONE_TO_RANK,
};
use crate::{
    elf::accesses::{Argument, Use},
    host::remote_memory::RemoteMemory,
    kernel::sys::Site,
    trace::communicator::CommunicatorState,
};

const START: &str = "ncclProfilerStartProxyOpEvent";
const STOP: &str = "ncclProfilerStopProxyOpEvent";
const STEP: &str = "ncclProfilerRecordProxyStepEventState";
const SENDER: &str = "sendProxyProgress";
const PRINTER: &str = "printProxyOp";
const NAMES: &[&str] = &["ncclCommUserRank", START, STOP, STEP, SENDER, PRINTER];
/// `ncclProfilerProxyStepSendGPUWait`. Some compilers make one call of this and of `SEND_WAIT`.
const GPU_WAIT: u32 = 8;
const MAX_SITES: usize = 8;
/// How far `pools` lies behind `active`, and `NCCL_MAX_OPS`, the operations in a pool.
const ACTIVE_TO_POOLS: u64 = 16;
const POOL_OPERATIONS: u64 = 2048;
const MAX_POOLS: usize = 64;

#[derive(Debug)]
pub struct Hooks {
    /// Offsets in the file with their cookies.
    pub sites: Vec<Site>,
    build: Arc<Build>,
}

impl Hooks {
    /// `None` before NCCL 2.27, and for a file that is stripped or whose code is not understood.
    pub fn of(file: &File) -> Option<Self> {
        let binary = Binary::open(file, NAMES)?;
        let (start, stop) = (binary.entry(START)?, binary.entry(STOP)?);
        let build = Build::of(file)?;
        let layout = build.comm.as_ref()?.proxy.as_ref()?;
        // The only byte that NCCL's dump of an operation reads, among the few before its state.
        let (_, printed) = binary.accesses(PRINTER, Argument::First).next()?;
        let pattern = printed.iter().find(|it| {
            (it.kind, it.bytes, it.through.len()) == (Use::Read, 1, 0)
                && (layout.state.saturating_sub(8)..layout.state).contains(&it.offset)
        })?;
        let offsets = Cookie {
            number: layout.number.try_into().ok()?,
            pattern: pattern.offset.try_into().ok()?,
            sub_words: (layout.progress / MAX_SUBS / 8).try_into().ok()?,
            rank_ints: ((layout.done + DONE_TO_RANK) / 4).try_into().ok()?,
            ..Cookie::default()
        };
        let site = |hook, (offset, is_stepped): (u64, bool)| {
            let steps = is_stepped.into();
            let cookie = Cookie {
                hook,
                steps,
                ..offsets
            };
            (offset, bytemuck::cast(cookie))
        };
        // The function itself cannot be probed: a sender whose peer is late calls it in a loop.
        let calls = binary.calls(SENDER, STEP);
        let passing = |state: u32| {
            let with_it = calls.iter().filter(|it| it.1 == Some(state.into()));
            let sites = with_it.map(|it| site(hook::SENT, (it.0, false)));
            Some(sites.collect::<Vec<_>>()).filter(|it| (1..=MAX_SITES).contains(&it.len()))
        };
        let mut sites = passing(SEND_WAIT).or_else(|| passing(GPU_WAIT))?;
        sites.extend([site(hook::DONE, stop), site(hook::QUEUED, start)]);
        let build = Arc::new(build);
        Some(Self { sites, build })
    }

    /// The communicator among `handles` whose proxy owns the operation at `args`. `None` if several
    /// share that proxy.
    pub fn owner(&self, tid: u32, handles: &[u64], args: u64) -> Option<CommunicatorState> {
        let (memory, comm) = (RemoteMemory(tid), self.build.comm.as_ref()?);
        let layout = comm.proxy.as_ref()?;
        let distance = |handle: u64| {
            // Its first field counts its users.
            let state = memory.word(handle, comm.proxy_state)?;
            memory.int(state, 0).filter(|users| *users == 1)?;
            let first = memory.word(state, layout.active + ACTIVE_TO_POOLS);
            let pools = std::iter::successors(first, |pool| memory.word(*pool, 0));
            let below = pools.take(MAX_POOLS).filter_map(|it| args.checked_sub(it));
            below.min().filter(|it| *it < POOL_OPERATIONS * layout.next)
        };
        let library = Library {
            memory,
            build: self.build.clone(),
            bias: 0,
            path: String::new(),
        };
        let owners = handles
            .iter()
            .filter_map(|handle| Some((distance(*handle)?, library.identity(comm, *handle)?)));
        Some(owners.min_by_key(|it| it.0)?.1)
    }
}
