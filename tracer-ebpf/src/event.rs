//! What the probes send to the tracer.

use bytemuck::{Pod, Zeroable};

use crate::{
    spec::{ARG_SLOTS, Cookie},
    state::{Fold, FoldKey},
};

/// The values of [`Head::kind`].
pub mod kind {
    /// A [`Call`](super::Call), followed by its payload.
    pub const CALL: u32 = 0;
    /// [`Limits`](super::Limits), just before the return event of a failed call.
    pub const LIMITS: u32 = 1;
    /// A [`Life`](super::Life) of the new process; `value` is its parent.
    pub const FORK: u32 = 2;
    /// Like `FORK`, for a child that borrows its parent's memory until it executes a program.
    pub const VFORK: u32 = 3;
    /// `value` is 1 if a thread other than the main one executed the program.
    pub const EXEC: u32 = 4;
    /// `value` is the wait status.
    pub const EXIT: u32 = 5;
    /// The thread waits at a gate: the loader has mapped files, or `value` is a new verbs context.
    pub const GATE: u32 = 6;
    /// A thread left the gate before the tracer let it.
    pub const GATE_EXPIRED: u32 = 7;
    /// The thread that the process's links are tied to has exited, and others live on.
    pub const ANCHOR_EXIT: u32 = 8;
    /// The function numbered `value` takes its thread over the budget.
    pub const HOT: u32 = 9;
    /// The function numbered `value` has nothing more to tell.
    pub const SPENT: u32 = 10;
    /// A [`Folded`](super::Folded).
    pub const FOLDED: u32 = 11;
    /// A [`Stack`](super::Stack), just before the return event of a failed call.
    pub const STACK: u32 = 12;
    /// A [`Completion`](super::Completion), just before the events of the poll that found it.
    pub const COMPLETION: u32 = 13;
    /// A [`File`](super::File), just before the entry event of the call that names it.
    pub const FILE: u32 = 14;
    /// A [`Connection`](super::Connection).
    pub const CONNECTION: u32 = 15;
    /// The thread pauses at the end of a call, until a view of its environment has been taken.
    pub const PAUSE: u32 = 16;
    /// The ring of calls should be read now: it holds bad news, or is filling up.
    pub const URGENT: u32 = 17;
    /// A new process waits where it leaves `fork`.
    pub const START_GATE: u32 = 18;
    /// The thread waits in a call, numbered `value`, with which its process starts to use a library.
    pub const FIRST_CALL_GATE: u32 = 19;
    /// A debugger has taken the process. `value` is 1 if that is starting a program.
    pub const DEBUGGED: u32 = 20;
    /// The thread is about to make its process's first child of a kind; `value` is the gate's cookie.
    pub const PARENT_GATE: u32 = 21;
    /// The thread waits where it enters `execve`.
    pub const EXEC_GATE: u32 = 22;
    /// A [`proxy::Event`](crate::proxy::Event).
    pub const PROXY: u32 = 23;
    /// The hooks take a proxy thread over the budget.
    pub const HOT_PROXY: u32 = 24;
}

/// The start of every event. Ids are those of the tracer's pid namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Head {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub pid: u32,
    pub tid: u32,
    pub kind: u32,
    /// The low bits of the number of events lost so far, which places each loss in the stream.
    pub lost: u32,
}

/// The entry or the exit of a call; the cookie's role tells which.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Call {
    pub head: Head,
    pub cookie: Cookie,
    /// The stack pointer at the call's entry.
    pub frame: u64,
    /// One bit for each block that was copied, with [`Call::STACK_READ`] and [`Call::ERRNO_READ`].
    pub read: u32,
    pub errno: i32,
    pub result: u64,
    pub args: [u64; ARG_SLOTS],
}

impl Call {
    /// An event without a payload may end after so many argument slots, which halves what the job writes.
    pub const BRIEF_SLOTS: usize = 3;
    pub const BRIEF_WORDS: usize = size_of::<Self>() / 8 - ARG_SLOTS + Self::BRIEF_SLOTS;

    /// On an entry: a call of the same family is in progress further up the stack, or jumped here.
    pub const NESTED: u32 = 1 << 26;
    /// On an exit: calls like this one will be folded into it.
    pub const FOLDS: u32 = 1 << 29;
    pub const STACK_READ: u32 = 1 << 30;
    pub const ERRNO_READ: u32 = 1 << 31;
}

/// What the kernel consults before it pins memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Limits {
    pub head: Head,
    pub pinned_pages: u64,
    pub memlock_soft: u64,
    pub memlock_hard: u64,
    /// The first 32 effective capabilities.
    pub capabilities: u32,
    pub user_namespace_level: u32,
}

/// A step in the life of a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Life {
    pub head: Head,
    pub value: u64,
}

/// Calls that were only counted.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Folded {
    pub head: Head,
    pub key: FoldKey,
    pub fold: Fold,
}

/// The registers of a failed call's caller. The top of the stack follows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Stack {
    pub head: Head,
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    /// The bytes that were copied, from the start of the page that the stack pointer is in.
    pub len: u64,
}

impl Stack {
    pub const PAGE: usize = 4096;
    /// NCCL keeps a connection's metadata on the stack, tens of kilobytes of it.
    pub const PAGES: usize = 16;
}

/// A work completion that failed: the start of its `struct ibv_wc`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Completion {
    pub head: Head,
    pub wc: [u8; 32],
}

/// The name of a file in shared memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct File {
    pub head: Head,
    pub name: [u8; 48],
}

/// The end of a TCP handshake. The head is of the moment and the thread that began it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    pub head: Head,
    pub ended: u64,
    /// The peer, as an IPv6 or IPv4-mapped address.
    pub address: [u8; 16],
    pub port: [u8; 2],
    pub established: u16,
    /// 0 if it was established, or if its process gave up on it.
    pub error: i32,
}
