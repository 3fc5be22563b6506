//! The values of the maps that both sides use.

use bytemuck::{Pod, Zeroable};

use crate::{event::Head, spec::fold};

/// Processes that can be followed at one time.
pub const MAX_PROCESSES: u32 = 16_384;

/// Live threads that can be traced at one time.
pub const MAX_THREADS: u32 = 16_384;

/// How long a thread waits for a tracer that is stopped, or asleep with nothing to do.
pub const IDLE_NS: u64 = 100_000_000;
/// How long it waits for one that sleeps in the middle of its work.
pub const BLOCKED_NS: u64 = 2_000_000_000;
/// How long it waits at most, for one that works, or lacks a CPU or a lock: at a gate, and
/// after a failure.
pub const GATE_NS: u64 = 10_000_000_000;
pub const PAUSE_NS: u64 = 250_000_000;

/// The number of a helper that no kernel has. The tracer puts the kernel's function
/// `bpf_task_work_schedule_resume` in its place.
pub const SCHEDULE_TASK_WORK: i32 = 0x7a5c;

/// The least time between two `URGENT` events.
pub const URGE_NS: u64 = 50_000_000;

/// The time over which the budget is averaged. A thread may use its share of that in one burst.
pub const BUDGET_WINDOW_NS: u64 = 5_000_000_000;

/// Byte offsets in the running kernel's structures, from its BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Offsets {
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_mm: u32,
    pub task_signal: u32,
    pub task_cred: u32,
    pub task_exit_code: u32,
    pub task_thread_pointer: u32,
    pub task_state: u32,
    pub task_ptrace: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_ns: u32,
    pub mm_pinned_vm: u32,
    pub mm_arguments: u32,
    pub signal_live: u32,
    pub signal_group_exit_code: u32,
    pub signal_rlim: u32,
    pub cred_cap_effective: u32,
    pub cred_user_ns: u32,
    pub user_ns_level: u32,
    pub signal_flags: u32,
    pub signal_exec_task: u32,
    pub task_files: u32,
    pub files_table: u32,
    pub table_size: u32,
    pub table_files: u32,
    pub file_dentry: u32,
    pub dentry_name: u32,
    pub dentry_superblock: u32,
    pub superblock_magic: u32,
    pub sock_family: u32,
    pub sock_port: u32,
    pub sock_ipv4: u32,
    pub sock_ipv6: u32,
    pub sock_error: u32,
}

/// Indices of the `SHARED` array of words.
pub mod shared {
    /// How deep the tracer's pid namespace is.
    pub const PID_LEVEL: u32 = 0;
    /// The kernel's address of that namespace.
    pub const PID_NAMESPACE: u32 = 1;
    /// 0 while the tracer works on requests from the gate. 1 while it is idle, or in a system call
    /// that a waiting thread can block.
    pub const IDLE: u32 = 2;
    /// Set by a gate that expired, so that a stopped tracer costs the job one wait and no more.
    pub const UNRESPONSIVE: u32 = 3;
    /// Events that found the ring of calls, or the table of threads, full.
    pub const LOST_EVENTS: u32 = 4;
    /// Those among them that were the entry of an outermost call.
    pub const LOST_CALLS: u32 = 5;
    /// Events that found the ring of process events full, and children that found no room.
    pub const LOST_LIVES: u32 = 6;
    /// Set when recording has ended, so that probes which take long to remove report nothing.
    pub const STOPPED: u32 = 7;
    /// The millionths of a thread's time that probes may take; 0 for no limit.
    pub const BUDGET: u32 = 8;
    /// What the probes of one call cost, in nanoseconds, beside `STEP_COST`.
    pub const CALL_COST: u32 = 9;
    /// Whose new programs join the job: 0, the id of a cgroup, or [`EVERYONE`].
    pub const ADOPT: u32 = 10;
    /// The pids of the tracer, and of the command that it started.
    pub const TRACER: u32 = 11;
    pub const COMMAND: u32 = 12;
    /// Like `UNRESPONSIVE`, for pauses.
    pub const PAUSE_EXPIRED: u32 = 13;
    /// What each of a call's probes costs more if its instruction is single-stepped.
    pub const STEP_COST: u32 = 14;
    /// When the last `URGENT` event was sent.
    pub const URGED_AT: u32 = 15;
    /// Set when a call was lost because its thread found no room.
    pub const CROWDED: u32 = 16;
    /// The kernel's address of the thread that serves the gates; 0 once it has exited.
    pub const FOLLOWER: u32 = 17;
    /// When that thread last finished something, or was seen to be runnable.
    pub const ALIVE_AT: u32 = 18;
    /// The first of [`SIGNALS`] words: when another process last sent each signal to the command.
    pub const SIGNALLED: u32 = 19;
    pub const SIGNALS: u32 = 32;
    pub const WORDS: u32 = SIGNALLED + SIGNALS;

    pub const EVERYONE: u64 = u64::MAX;
}

/// Where a followed process keeps errno, relative to each thread's pointer. All zero if unknown.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ErrnoPlace {
    /// The address of the word that holds the offset, or 0 if `offset` is the offset.
    pub slot: u64,
    pub offset: u64,
}

/// What the probes know of a process of the job. An exec resets it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Followed {
    pub errno: ErrnoPlace,
    /// The thread that its links are tied to; 0 for the main one.
    pub anchor: u32,
    /// Whether its connections are reported.
    pub sockets: u8,
    /// Whether it waits for the rest of its probes when it starts to use a library.
    pub lacks_probes: u8,
    /// Whether a child that it forks, and one that it spawns, has a gate to wait at.
    pub holds_forks: u8,
    pub holds_spawns: u8,
}

/// Names one counter of folded calls.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct FoldKey {
    pub pid: u32,
    pub tid: u32,
    pub function: u32,
    pub result: u32,
    pub subject: u64,
}

impl FoldKey {
    /// Runs share a few counters for each thread, since handles such as events come and go without end.
    pub const fn new(
        mode: u8,
        pid: u32,
        tid: u32,
        function: u32,
        subject: u64,
        result: u64,
    ) -> Self {
        if mode == fold::COUNT {
            return Self {
                pid,
                tid,
                function,
                result: result as u32,
                subject,
            };
        }
        Self {
            pid,
            tid,
            function,
            result: 0,
            subject: subject.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58,
        }
    }
}

/// The calls that were folded since the last one was reported.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fold {
    pub subject: u64,
    pub outcome: u64,
    pub reported_at: u64,
    pub count: u64,
    pub first_at: u64,
    pub total_ns: u64,
}

/// Names one wait at the gate. The tracer ends the wait by deleting it from `WAITING`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Ticket {
    pub time: u64,
    pub tid: u64,
}

impl Ticket {
    #[inline(always)]
    pub const fn of(head: &Head) -> Self {
        Self {
            time: head.time,
            tid: head.tid as u64,
        }
    }
}
