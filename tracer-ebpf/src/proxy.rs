//! What both sides know of the probes on the profiler's hooks in NCCL's proxy thread.

use bytemuck::{Pod, Zeroable};

use crate::event::Head;

/// Where a probe sits. Each has the arguments `(int sub, ncclProxyArgs *args, ...)`.
pub mod hook {
    /// `ncclProfilerStartProxyOpEvent`: a send or receive of one channel is queued.
    pub const QUEUED: u8 = 0;
    /// A call of `ncclProfilerRecordProxyStepEventState`, which is reported for the first step that
    /// is handed to the network.
    pub const SENT: u8 = 1;
    /// `ncclProfilerStopProxyOpEvent`: its last step is done.
    pub const DONE: u8 = 2;
}

/// `ncclProfilerProxyStepSendWait`, of NCCL's public interface for profilers.
pub const SEND_WAIT: u32 = 9;

/// The attach cookie of a hook. It holds the offsets of the loaded build.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Cookie {
    /// In `ncclProxyArgs`: `opCount`, and `pattern`, which `coll` follows.
    pub number: u16,
    pub pattern: u16,
    /// The size of `ncclProxySubArgs` in words, and the offset of its `rank` in ints.
    pub sub_words: u8,
    pub rank_ints: u8,
    pub hook: u8,
    /// 1 if the kernel single-steps the instruction.
    pub steps: u8,
}

/// One hook's event, for a collective.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    pub head: Head,
    /// The address of its `ncclProxyArgs`.
    pub args: u64,
    /// How many collectives its communicator had before it.
    pub number: u64,
    pub rank: u32,
    /// `ncclPattern_t` and `ncclFunc_t`.
    pub pattern: u8,
    pub function: u8,
    pub hook: u16,
}
