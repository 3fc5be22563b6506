//! Reads of the kernel's task structures and of the current process's memory.

use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_probe_read_kernel,
    generated::{bpf_copy_from_user, bpf_get_current_task, bpf_ktime_get_ns},
};
use ibtrace_ebpf::{
    event::{Head, Limits},
    state::shared,
};

use crate::maps;

const RLIMIT_MEMLOCK: u32 = 8;
const SIGNAL_GROUP_EXIT: u32 = 4;
/// In a task's `ptrace` flags.
const PT_SEIZED: u32 = 0x1_0000;
const TMPFS_MAGIC: u64 = 0x0102_1994;

/// The offset of one member, read alone because a copy of the whole table would fill the stack.
macro_rules! offset {
    ($member:ident) => {
        // SAFETY: `Global` is a transparent wrapper of its value, which nothing writes after the load.
        unsafe { (&raw const (*(&raw const $crate::maps::OFFSETS).cast::<ibtrace_ebpf::state::Offsets>()).$member).read_volatile() }
    };
}
pub(crate) use offset;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn kernel<T>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and `T` is always integers.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T).ok() }
}

/// Copies from the current process, faulting pages in if need be. Where programs cannot sleep, the
/// tracer swaps this helper for one that does not.
///
/// # Safety
/// `to` must have room for `len` bytes.
#[inline(always)]
pub unsafe fn copy_from_user(to: *mut u8, len: u32, from: u64) -> bool {
    // SAFETY: the caller vouches for `to`, and the helper checks `from`.
    unsafe { bpf_copy_from_user(to.cast(), len, from as *const _) == 0 }
}

#[inline(always)]
pub fn user<T: bytemuck::Pod>(address: u64) -> Option<T> {
    let mut value = T::zeroed();
    // SAFETY: the length is that of `value`, for which any bytes are valid.
    unsafe { copy_from_user((&raw mut value).cast(), size_of::<T>() as u32, address) }
        .then_some(value)
}

/// The kernel's address of a `task_struct`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn leader(self) -> Option<Self> {
        kernel(self.0, offset!(task_group_leader)).map(Self)
    }

    #[inline(always)]
    pub fn mm(self) -> Option<u64> {
        kernel(self.0, offset!(task_mm))
    }

    #[inline(always)]
    pub fn state(self) -> Option<u32> {
        kernel(self.0, offset!(task_state))
    }

    /// Debuggers attach with `PTRACE_ATTACH` or `PTRACE_TRACEME`. strace and samplers, which leave
    /// the code alone, use `PTRACE_SEIZE`.
    #[inline(always)]
    pub fn is_debugged(self) -> bool {
        kernel::<u32>(self.0, offset!(task_ptrace))
            .is_some_and(|flags| flags != 0 && flags & PT_SEIZED == 0)
    }

    /// Where its command line is, which is an address that every process has mapped.
    #[inline(always)]
    pub fn arguments(self) -> Option<u64> {
        kernel(self.mm()?, offset!(mm_arguments))
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> Option<u64> {
        kernel(self.0, offset!(task_thread_pointer))
    }

    /// The address of the task's `struct upid` for the pid namespace at `level`.
    #[inline(always)]
    fn upid(self, level: u32) -> Option<u64> {
        let pid: u64 = kernel(self.0, offset!(task_thread_pid))?;
        let offset = offset!(pid_numbers).wrapping_add(level.wrapping_mul(offset!(upid_size)));
        (level <= kernel(pid, offset!(pid_level))?).then_some(pid.wrapping_add(offset.into()))
    }

    /// The depth and the address of the task's own pid namespace.
    #[inline(always)]
    pub fn pid_namespace(self) -> Option<(u32, u64)> {
        let level = kernel(
            kernel(self.0, offset!(task_thread_pid))?,
            offset!(pid_level),
        )?;
        Some((level, kernel(self.upid(level)?, offset!(upid_ns))?))
    }

    /// The thread's id as the tracer sees it, if it does.
    #[inline(always)]
    pub fn id(self) -> Option<u32> {
        let upid = self.upid(maps::load(shared::PID_LEVEL) as u32)?;
        if kernel::<u64>(upid, offset!(upid_ns))? != maps::load(shared::PID_NAMESPACE) {
            return None;
        }
        kernel(upid, 0)
    }

    /// The process's wait status, if this exiting thread is its last.
    #[inline(always)]
    pub fn final_status(self) -> Option<u32> {
        let signal: u64 = kernel(self.0, offset!(task_signal))?;
        if kernel::<u32>(signal, offset!(signal_live))? != 0 {
            return None;
        }
        match kernel(signal, offset!(signal_group_exit_code))? {
            0 => kernel(self.0, offset!(task_exit_code)),
            status => Some(status),
        }
    }

    /// Whether the process's threads are all on their way out, or all but one that executes a program.
    #[inline(always)]
    pub fn is_group_exiting(self) -> Option<bool> {
        let signal: u64 = kernel(self.0, offset!(task_signal))?;
        Some(
            kernel::<u32>(signal, offset!(signal_flags))? & SIGNAL_GROUP_EXIT != 0
                || kernel::<u64>(signal, offset!(signal_exec_task))? != 0,
        )
    }

    /// The kernel's address of the name of an open file, if that is in shared memory.
    #[inline(always)]
    pub fn shared_file_name(self, descriptor: u32) -> Option<u64> {
        let table: u64 = kernel(kernel(self.0, offset!(task_files))?, offset!(files_table))?;
        if descriptor >= kernel(table, offset!(table_size))? {
            return None;
        }
        let file: u64 = kernel(
            kernel(table, offset!(table_files))?,
            descriptor.wrapping_mul(8),
        )?;
        let dentry: u64 = kernel(file, offset!(file_dentry))?;
        let magic: u64 = kernel(
            kernel(dentry, offset!(dentry_superblock))?,
            offset!(superblock_magic),
        )?;
        kernel(dentry, offset!(dentry_name)).filter(|_| magic == TMPFS_MAGIC)
    }

    #[inline(always)]
    pub fn limits(self, head: Head) -> Option<Limits> {
        let signal: u64 = kernel(self.0, offset!(task_signal))?;
        let cred: u64 = kernel(self.0, offset!(task_cred))?;
        let memlock = offset!(signal_rlim).wrapping_add(RLIMIT_MEMLOCK * 16);
        Some(Limits {
            head,
            pinned_pages: kernel(self.mm()?, offset!(mm_pinned_vm))?,
            memlock_soft: kernel(signal, memlock)?,
            memlock_hard: kernel(signal, memlock.wrapping_add(8))?,
            capabilities: kernel(cred, offset!(cred_cap_effective))?,
            user_namespace_level: kernel(
                kernel(cred, offset!(cred_user_ns))?,
                offset!(user_ns_level),
            )?,
        })
    }
}

/// The head of an event of the current thread; `None` if the tracer's namespace does not hold it.
#[inline(always)]
pub fn head(kind: u32) -> Option<Head> {
    let (pid, tid) = if maps::load(shared::PID_LEVEL) == 0 {
        let ids = bpf_get_current_pid_tgid();
        ((ids >> 32) as u32, ids as u32)
    } else {
        let task = Task::current();
        (task.leader()?.id()?, task.id()?)
    };
    Some(Head {
        time: now(),
        pid,
        tid,
        kind,
        lost: maps::load(shared::LOST_EVENTS) as u32,
    })
}
