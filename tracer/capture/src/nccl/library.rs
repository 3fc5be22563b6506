//! The communicators of one copy of NCCL in a running process, which may change them at any time.

use std::sync::Arc;

use super::{
    layout::{Build, Comm, List},
    proxy::{self, Activity},
};
use crate::{
    catalog::RESULTS,
    host::remote_memory::RemoteMemory,
    trace::communicator::{CommunicatorState, Phase, StateSource},
};

/// The first and the last word of a communicator. NCCL overwrites both as it frees one.
pub const MAGIC: u64 = 0x0280_0280_0280_0280;
/// In the order of `ncclFunc_t`.
pub const COUNTED: [&str; 5] = [
    "ncclBroadcast",
    "ncclReduce",
    "ncclAllGather",
    "ncclReduceScatter",
    "ncclAllReduce",
];
const IN_PROGRESS: i32 = 7;
pub const MAX_COMMUNICATORS: usize = 1024;
const MAX_SLOTS: usize = 1 << 16;
const MAX_RANKS: u32 = 1 << 24;
const TRIES: usize = 4;

#[derive(Clone)]
pub struct Library {
    pub memory: RemoteMemory,
    pub build: Arc<Build>,
    /// What the process adds to the file's addresses.
    pub bias: u64,
    pub path: String,
}

/// A communicator at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub address: u64,
    pub state: CommunicatorState,
    pub activity: Activity,
}

#[derive(Debug, PartialEq)]
pub enum Listing {
    /// No communicator has ever been put in it.
    Unused,
    Known(Vec<u64>),
    /// Why it does not tell.
    Unknown(&'static str),
}

/// What `read` gives twice in a row.
pub fn steady<T: PartialEq>(mut read: impl FnMut() -> T) -> Option<T> {
    let mut last = read();
    (0..TRIES).find_map(|_| {
        let before = std::mem::replace(&mut last, read());
        (before == last).then_some(before)
    })
}

impl Library {
    fn int(&self, variable: u64) -> Option<i32> {
        self.memory.int(variable.wrapping_add(self.bias), 0)
    }

    fn word(&self, variable: u64) -> Option<u64> {
        self.memory.word(variable.wrapping_add(self.bias), 0)
    }

    /// Whether it may have communicators. Many a process only loads it.
    pub fn is_in_use(&self) -> bool {
        (self.build.is_started).is_none_or(|flag| self.int(flag) != Some(0))
    }

    /// Whether it was first used by the process with this id in its own namespace.
    pub fn was_started_by(&self, pid: u32) -> bool {
        (self.build.pids.iter()).any(|it| self.int(*it) == Some(pid.cast_signed()))
    }

    pub fn listing(&self) -> Listing {
        let Some(list) = self.build.list else {
            return Listing::Unknown("there is no list of them");
        };
        match steady(|| self.slots(list)).flatten() {
            Some(Listing::Unused) if list.is_enabled.and_then(|it| self.word(it)) == Some(0) => {
                Listing::Unknown("with NCCL_RAS_ENABLE=0, NCCL keeps no list of them")
            }
            Some(listing) => listing,
            None => Listing::Unknown("their list is damaged, or kept changing"),
        }
    }

    fn slots(&self, list: List) -> Option<Listing> {
        let (slots, capacity) = (self.word(list.slots)?, self.int(list.capacity)?);
        if slots == 0 {
            return Some(Listing::Unused);
        }
        let capacity = (usize::try_from(capacity).ok()).filter(|it| *it <= MAX_SLOTS)?;
        let bytes = self.memory.read(slots, 8 * capacity);
        let words = bytes.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it));
        (words.len() == capacity).then(|| Listing::Known(words.filter(|it| *it != 0).collect()))
    }

    /// `None` unless the same communicator is at `address` both before and after the reading.
    pub fn sample(&self, address: u64) -> Option<Sample> {
        let layout = self.build.comm.as_ref()?;
        let mut state = self.identity(layout, address)?;
        let identity = state.clone();
        let proxy_state = self.memory.word(address, layout.proxy_state)?;
        let errors = [(address, layout.error), (proxy_state, layout.proxy_error)];
        let errors = errors
            .into_iter()
            .filter_map(|it| self.memory.int(it.0, it.1));
        let failures = errors.filter(|code| ![0, IN_PROGRESS].contains(code));
        state.error = (failures.map(|code| RESULTS.iter().find(|it| it.0 == code.cast_unsigned())))
            .find_map(|known| Some(known?.1.into()));
        state.phase = self.phase(layout, address).unwrap_or_default();
        if let Some(offset) = layout.counts {
            let counts: [u8; 8 * COUNTED.len()] = self.memory.bytes(address, offset)?;
            let counts = (counts.as_chunks().0.iter()).map(|it| u64::from_ne_bytes(*it));
            state.launched = Some(COUNTED.map(String::from).into_iter().zip(counts).collect());
        }
        let activity = match &layout.proxy {
            Some(layout) if proxy_state != 0 => proxy::read(self, layout, proxy_state, &state),
            _ => Activity::Unknown,
        };
        state.transfers = activity.transfers();
        (self.identity(layout, address)? == identity).then_some(Sample {
            address,
            state,
            activity,
        })
    }

    /// Whether what gave no sample is still in the list, and still gives none. NCCL lists a
    /// communicator after it has set the magic numbers, and until just before it spoils them.
    pub fn is_misread(&self, address: u64) -> bool {
        let is_listed = || matches!(self.listing(), Listing::Known(all) if all.contains(&address));
        (0..TRIES).all(|_| is_listed() && self.sample(address).is_none())
    }

    pub fn identity(&self, layout: &Comm, address: u64) -> Option<CommunicatorState> {
        let has_magic = |offset| self.memory.word(address, offset) == Some(MAGIC);
        let number = |by| u32::try_from(self.memory.int(address, layout.rank + by)?).ok();
        let (rank, size) = (number(0)?, number(4)?);
        let hash = layout.hash.and_then(|at| self.memory.word(address, at));
        let state = CommunicatorState {
            source: StateSource::Memory,
            id: (hash.filter(|hash| *hash != 0)).map(|hash| format!("{hash:#x}")),
            comm: Some(format!("{address:#x}")),
            rank,
            size,
            device: number(8),
            ..CommunicatorState::default()
        };
        let is_sound = rank < size && size <= MAX_RANKS;
        (is_sound && has_magic(0) && has_magic(layout.end_magic)).then_some(state)
    }

    fn phase(&self, layout: &Comm, address: u64) -> Option<Phase> {
        let (flags, memory) = (layout.flags?, self.memory);
        let is_closing = memory.int(address, flags.destroy)? != 0
            || memory.bytes(address, flags.finalize)? != [0];
        let abort_flag = memory.int(memory.word(address, flags.abort)?, 0);
        Some(match () {
            // A destruction also raises it in the end, to stop the proxy.
            () if abort_flag.is_some_and(|it| it != 0) => Phase::Aborted,
            () if is_closing => Phase::Closing,
            () if memory.int(address, flags.init_state)? != 0 => Phase::Initializing,
            () => Phase::Running,
        })
    }
}
