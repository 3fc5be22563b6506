//! The registers of the thread that hit a probe, as the kernel passes them.

use core::hint::black_box;

use aya_ebpf::{EbpfContext, programs::ProbeContext};
use ibtrace_ebpf::{
    abi::{AARCH64, ADDRESS_BITS, REGISTER_SLOTS},
    spec::ARG_SLOTS,
};

use crate::task;

/// Places, in words, in x86-64's `struct pt_regs` or in aarch64's `struct user_pt_regs`.
const ARGUMENTS: [usize; 8] = if AARCH64 {
    [0, 1, 2, 3, 4, 5, 6, 7]
} else {
    // rdi, rsi, rdx, rcx, r8 and r9.
    [14, 13, 12, 11, 9, 8, 0, 0]
};
const RESULT: usize = if AARCH64 { 0 } else { 10 };
const FRAME_POINTER: usize = if AARCH64 { 29 } else { 4 };
const STACK_POINTER: usize = if AARCH64 { 31 } else { 19 };
const INSTRUCTION_POINTER: usize = if AARCH64 { 32 } else { 16 };
const LINK: usize = 30;

/// How far a chain of frame records is followed.
const MAX_RECORDS: u32 = 32;

#[derive(Clone, Copy)]
pub struct Registers(*const u64);

impl Registers {
    #[inline(always)]
    pub fn of(context: &ProbeContext) -> Self {
        Self(context.as_ptr().cast())
    }

    #[inline(always)]
    fn word<const PLACE: usize>(self) -> u64 {
        // SAFETY: each place is within the context. The read is volatile so that it is not merged
        // with another, which would take a computed pointer that the verifier refuses.
        unsafe { self.0.add(PLACE).read_volatile() }
    }

    /// The argument slots, with 0 in those that are on the stack.
    #[inline(always)]
    pub fn arguments(self) -> [u64; ARG_SLOTS] {
        // A zero that the compiler can see would be written by a loop over bytes.
        let mut slots = [black_box(0); ARG_SLOTS];
        slots[0] = self.word::<{ ARGUMENTS[0] }>();
        slots[1] = self.word::<{ ARGUMENTS[1] }>();
        slots[2] = self.word::<{ ARGUMENTS[2] }>();
        slots[3] = self.word::<{ ARGUMENTS[3] }>();
        slots[4] = self.word::<{ ARGUMENTS[4] }>();
        slots[5] = self.word::<{ ARGUMENTS[5] }>();
        if REGISTER_SLOTS == 8 {
            slots[6] = self.word::<{ ARGUMENTS[6] }>();
            slots[7] = self.word::<{ ARGUMENTS[7] }>();
        }
        slots
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        self.word::<RESULT>()
    }

    #[inline(always)]
    pub fn frame_pointer(self) -> u64 {
        self.word::<FRAME_POINTER>()
    }

    #[inline(always)]
    pub fn stack_pointer(self) -> u64 {
        self.word::<STACK_POINTER>()
    }

    #[inline(always)]
    pub fn instruction_pointer(self) -> u64 {
        self.word::<INSTRUCTION_POINTER>()
    }

    /// Where the call at `frame` returns to, while the thread is at its first or last instruction.
    #[inline(always)]
    pub fn return_address(self, frame: u64) -> Option<u64> {
        if AARCH64 {
            Some(self.word::<LINK>() & ADDRESS_BITS)
        } else {
            task::user(frame)
        }
    }

    /// The word that holds the return address of the call at `outer`, if that is still in progress,
    /// as seen from the entry of a call at `frame`.
    #[inline(always)]
    pub fn outer_return_address(self, frame: u64, outer: u64) -> Option<u64> {
        if !AARCH64 || frame == outer {
            return self.return_address(outer);
        }
        Some(saved_link(self.frame_pointer(), outer)).filter(|address| *address != 0)
    }
}

/// The return address in the last frame record below `limit`, or 0. On aarch64 a function that makes
/// calls saves it beside its caller's frame pointer, at a place of its own choosing.
#[cfg_attr(feature = "aarch64", unsafe(no_mangle))]
#[inline(never)]
extern "C" fn saved_link(mut record: u64, limit: u64) -> u64 {
    let mut link = 0;
    for _ in 0..MAX_RECORDS {
        if record >= limit {
            break;
        }
        let Some(saved) = task::user::<[u64; 2]>(record) else {
            return 0;
        };
        [record, link] = saved;
    }
    link & ADDRESS_BITS
}
