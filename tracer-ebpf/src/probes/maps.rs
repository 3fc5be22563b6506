//! The maps, and the settings that the tracer fills in at load time.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    Global,
    macros::map,
    maps::{Array, HashMap, LruHashMap, RingBuf},
};
use ibtrace_ebpf::{
    event::{Call, Head},
    spec::{FAMILIES, SPECS, Spec},
    state::{Fold, FoldKey, Followed, MAX_PROCESSES, MAX_THREADS, Offsets, Ticket, shared},
};

#[unsafe(no_mangle)]
// SAFETY: `Offsets` is plain integers.
pub static OFFSETS: Global<Offsets> = Global::new(unsafe { core::mem::zeroed() });

#[map]
pub static CATALOG: Array<Spec> = Array::with_max_entries(SPECS, 0);

#[map]
static SHARED: Array<u64> = Array::with_max_entries(shared::WORDS, 0);

/// The processes of the job, by pid.
#[map]
pub static PROCESSES: HashMap<u32, Followed> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// The children that have yet to wait at a gate, by pid.
#[map]
pub static NEWBORN: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// Names a call in progress.
#[repr(C)]
pub struct Frame {
    pub stack_pointer: u64,
    pub tid: u32,
    pub function: u32,
}

/// The entry events of calls that have another inside. Calls that never return age out.
/// The tracer adds room for each processor, as it does to `HANDSHAKES`.
#[map]
pub static FRAMES: LruHashMap<Frame, Call> = LruHashMap::with_max_entries(16_384, 0);

/// The outermost call of one family that a thread is in, unless it has left it unseen.
#[repr(C)]
pub struct Outer {
    /// 0 for none.
    pub frame: u64,
    pub return_address: u64,
    pub function: u32,
    /// If not 0, one more than the only spec whose calls can be inside it.
    pub only: u32,
}

/// A thread's calls in progress.
#[repr(C)]
pub struct Frames {
    /// Its `frame` is 0 if there is none.
    pub innermost: Call,
    /// 0 until one has moved to `FRAMES`.
    pub any_moved: u64,
}

#[repr(C)]
pub struct Thread {
    pub frames: Frames,
    pub state: ThreadState,
}

#[repr(C)]
pub struct ThreadState {
    pub outer: [Outer; FAMILIES],
    /// Probe time that the budget has not yet paid for, as of `charged_at`.
    pub debt: u64,
    pub charged_at: u64,
    /// Sheddable calls beyond the budget.
    pub excess: u32,
    /// The last function that was reported as hot, and when.
    pub reported: u32,
    pub reported_at: u64,
    /// When the thread will have earned all the stacks that it has sent.
    pub stacks_earned_at: u64,
    pub pauses_earned_at: u64,
}

/// By tid, for as long as the thread lives. Never evicts, since it holds calls in progress.
#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(MAX_THREADS, 0);

/// Never evicts, since a counter holds calls that are not yet accounted for. When it is full,
/// calls are simply not folded.
#[map]
pub static FOLDS: HashMap<FoldKey, Fold> = HashMap::with_max_entries(32_768, 0);

/// The (pid, function) pairs that have been reported as spent.
#[map]
pub static SPENT: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// Like the fields of [`ThreadState`] with these names.
#[repr(C)]
pub struct ProxyAccount {
    pub debt: u64,
    pub charged_at: u64,
    pub reported_at: u64,
}

/// NCCL's proxy threads, by tid. The tracer adds room for each processor.
#[map]
pub static PROXIES: LruHashMap<u32, ProxyAccount> = LruHashMap::with_max_entries(16_384, 0);

/// Who began each TCP handshake that is under way, by the address of its socket.
#[map]
pub static HANDSHAKES: LruHashMap<u64, Head> = LruHashMap::with_max_entries(16_384, 0);

#[map]
pub static WAITING: HashMap<Ticket, u8> = HashMap::with_max_entries(4096, 0);

/// Calls, and the facts that go with them, in the order in which they happened.
#[map]
pub static CALLS: RingBuf = RingBuf::with_byte_size(CALLS_BYTES, 0);
pub const CALLS_BYTES: u32 = 16 << 20;

/// Events that need new links. They have their own ring so that a flood of calls cannot delay them.
#[map]
pub static LIVES: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// The head of each pause.
#[map]
pub static PAUSED: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

#[inline(always)]
pub fn load(word: u32) -> u64 {
    // SAFETY: the pointer is to a live map value; the tracer may change it at any time.
    SHARED
        .get_ptr(word)
        .map_or(0, |at| unsafe { at.read_volatile() })
}

#[inline(always)]
pub fn store(word: u32, value: u64) {
    if let Some(at) = SHARED.get_ptr_mut(word) {
        // SAFETY: the pointer is to a live map value, and an aligned store is atomic.
        unsafe { at.write_volatile(value) };
    }
}

#[inline(always)]
pub fn count(word: u32) {
    if let Some(at) = SHARED.get_ptr_mut(word) {
        // SAFETY: the pointer is to a live, aligned map value.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(at, 1) };
    }
}
