//! Takes the facts about a call that would be gone by the time the tracer looked.

use aya_ebpf::{bindings::BPF_RB_AVAIL_DATA, helpers::generated::bpf_probe_read_kernel_str};
use ibtrace_ebpf::{
    abi::{AARCH64, PUSHED_BYTES},
    event::{Call, Completion, File, Head, Stack, kind},
    spec::{Spec, fails, role},
};

use crate::{
    emit,
    maps::{CALLS, CALLS_BYTES, PROCESSES, ThreadState},
    registers::Registers,
    task::{self, Task},
};

/// A thread earns a stack this often, and may send `STACK_BURST` at once.
const STACK_NS: u64 = 100_000_000;
const STACK_BURST: u64 = 16;

/// The size of `struct ibv_wc`, and where its status is.
const WC_BYTES: u64 = 48;
const WC_STATUS: u64 = 8;
/// How many completions of one poll are looked at.
const MAX_COMPLETIONS: u64 = 64;

/// The registers of a call's caller that are not in its event.
pub struct Caller {
    /// 0 if it cannot be read.
    instruction_pointer: u64,
    frame_pointer: u64,
}

impl Caller {
    #[inline(always)]
    pub fn at_exit(event: &Call, registers: Registers) -> Self {
        Self {
            instruction_pointer: if event.cookie.role() == role::RETURN {
                registers.instruction_pointer()
            } else {
                registers.return_address(event.frame).unwrap_or(0)
            },
            frame_pointer: registers.frame_pointer(),
        }
    }
}

/// Whether the call failed, and its error code. Puts errno into the event where the convention uses it.
///
/// It is no `Option`, since the compiler computes with whatever a `None` holds, and a verifier
/// refuses that if it happens to be a pointer.
#[inline(always)]
pub fn failure(spec: &Spec, event: &mut Call) -> (bool, i32) {
    let int = event.result as i32;
    match spec.fails {
        fails::NULL if event.result == 0 => {}
        fails::NONZERO | fails::NEGATIVE if int == -1 => {}
        fails::NONZERO if int != 0 => return (true, int),
        fails::NEGATIVE if int < 0 => return (true, int),
        _ => return (false, 0),
    }
    if let Some(errno) = read_errno(event.head.pid) {
        event.errno = errno;
        event.read |= Call::ERRNO_READ;
    }
    (true, event.errno)
}

#[inline(always)]
fn read_errno(pid: u32) -> Option<i32> {
    // SAFETY: the value is copied at once, and any bytes are valid for it.
    let place = unsafe { PROCESSES.get(pid) }?.errno;
    let offset = if place.slot == 0 {
        place.offset
    } else {
        task::user(place.slot)?
    };
    if offset == 0 {
        return None;
    }
    let thread = Task::current().thread_pointer()?;
    if AARCH64 && place.slot != 0 && !is_glibc_thread(thread, offset)? {
        return None;
    }
    task::user(thread.wrapping_add(offset))
}

/// On aarch64 a program sets its thread pointer without the kernel, whose copy is that of the program
/// before until the thread is next switched out. A real one points to glibc's table of the thread's
/// variables, whose first block lies between the pointer and errno.
#[inline(always)]
fn is_glibc_thread(pointer: u64, errno_offset: u64) -> Option<bool> {
    const FIRST_BLOCK: u64 = 16;
    let block: u64 = task::user(task::user::<u64>(pointer)?.wrapping_add(FIRST_BLOCK))?;
    Some(block.wrapping_sub(pointer) <= errno_offset)
}

/// Sends what goes with a failure: the memory limits, and the stack.
#[inline(never)]
pub fn explain(
    spec: &Spec,
    event: &Call,
    code: i32,
    thread: &mut ThreadState,
    caller: &Caller,
) -> bool {
    if spec.fails == fails::NULL
        && let Some(limits) = Task::current().limits(Head {
            kind: kind::LIMITS,
            ..event.head
        })
    {
        emit::fact(&limits);
    }
    let earned_at = thread.stacks_earned_at.max(event.head.time) + STACK_NS;
    // Stacks are large, and must not crowd out calls.
    if spec.is_benign(code)
        || earned_at > event.head.time + STACK_BURST * STACK_NS
        || CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALLS_BYTES / 2)
    {
        return false;
    }
    thread.stacks_earned_at = earned_at;
    send_stack(event, caller.instruction_pointer, caller.frame_pointer) != 0
}

#[repr(C)]
struct Snapshot {
    stack: Stack,
    pages: [[u8; Stack::PAGE]; Stack::PAGES],
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_stack(event: *const Call, instruction_pointer: u64, frame_pointer: u64) -> u32 {
    // SAFETY: the only caller passes a reference.
    unsafe { event.as_ref() }
        .and_then(|event| {
            stack(
                event,
                &Caller {
                    instruction_pointer,
                    frame_pointer,
                },
            )
        })
        .is_some()
        .into()
}

#[inline(always)]
fn stack(event: &Call, caller: &Caller) -> Option<()> {
    let instruction_pointer = Some(caller.instruction_pointer).filter(|address| *address != 0)?;
    let stack_pointer = event.frame.wrapping_add(PUSHED_BYTES);
    let first_page = stack_pointer & !(Stack::PAGE as u64 - 1);
    let mut entry = CALLS.reserve::<Snapshot>(0)?;
    let snapshot = entry.as_mut_ptr();
    let mut len = 0;
    for page in 0..Stack::PAGES {
        // SAFETY: `snapshot` points to reserved memory of that type, and one page is copied into one.
        if !unsafe {
            task::copy_from_user(
                (&raw mut (*snapshot).pages[page]).cast(),
                Stack::PAGE as u32,
                first_page.wrapping_add(len),
            )
        } {
            break;
        }
        len += Stack::PAGE as u64;
    }
    let head = Head {
        kind: kind::STACK,
        ..event.head
    };
    // SAFETY: as above.
    unsafe {
        (&raw mut (*snapshot).stack).write(Stack {
            head,
            instruction_pointer,
            stack_pointer,
            frame_pointer: caller.frame_pointer,
            len,
        })
    };
    entry.submit(0);
    Some(())
}

/// Sends each failed completion that a poll returned. Returns 0 if there was none.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn send_failed_completions(event: *const Call) -> u32 {
    // SAFETY: the only caller passes a reference.
    let Some(event) = (unsafe { event.as_ref() }) else {
        return 0;
    };
    let mut failed = 0;
    let mut completion = Completion {
        head: Head {
            kind: kind::COMPLETION,
            ..event.head
        },
        wc: [0; 32],
    };
    let returned = u64::from((event.result as i32).max(0) as u32);
    for index in 0..MAX_COMPLETIONS {
        let (to, from) = (
            completion.wc.as_mut_ptr(),
            event.args[2].wrapping_add(index * WC_BYTES),
        );
        // SAFETY: the length is that of the field.
        if index >= returned || !unsafe { task::copy_from_user(to, 32, from) } {
            break;
        }
        if completion.wc[WC_STATUS as usize] != 0 {
            emit::fact(&completion);
            failed = 1;
        }
    }
    failed
}

/// Sends the name of the file that a call is about. `None` if it is not in shared memory.
#[inline(always)]
pub fn shared_file(event: &Call) -> Option<()> {
    send_name(
        event,
        Task::current().shared_file_name(event.args[0] as u32)?,
    )
    .then_some(())
}

#[inline(never)]
fn send_name(event: &Call, name: u64) -> bool {
    let mut file = File {
        head: Head {
            kind: kind::FILE,
            ..event.head
        },
        name: [0; 48],
    };
    // SAFETY: the length is that of the field, and the helper checks the address.
    unsafe { bpf_probe_read_kernel_str(file.name.as_mut_ptr().cast(), 48, name as *const _) };
    emit::fact(&file)
}
