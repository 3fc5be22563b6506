//! Keeps the entry events of calls in progress until their exits.
//!
//! A thread's innermost one is kept with the thread. Only when another call begins inside it does it
//! move to `FRAMES`, whose locks would otherwise be a third of what the program costs.

use ibtrace_ebpf::{event::Call, state::shared};

use crate::maps::{self, FRAMES, Frame, Frames};

#[inline(always)]
fn key(event: &Call) -> Frame {
    Frame {
        stack_pointer: event.frame,
        tid: event.head.tid,
        function: event.cookie.function(),
    }
}

/// Word by word: the compiler's own copy is a loop over bytes.
#[inline(always)]
pub fn copy<const WORDS: usize, T>(to: &mut T, from: &T) {
    const { assert!(size_of::<T>() == WORDS * 8 && align_of::<T>() == 8) };
    let (to, from) = (
        (&raw mut *to).cast::<u64>(),
        (&raw const *from).cast::<u64>(),
    );
    for word in 0..WORDS {
        // SAFETY: both are `WORDS` aligned words of plain integers.
        unsafe { to.add(word).write_volatile(from.add(word).read()) };
    }
}

impl Frames {
    #[inline(always)]
    fn is_innermost(&self, event: &Call) -> bool {
        self.innermost.frame == event.frame
            && self.innermost.cookie.function() == event.cookie.function()
    }

    /// The entry of the call that `event` belongs to.
    #[inline(always)]
    pub fn entry_of(&self, event: &Call) -> Option<&Call> {
        if self.is_innermost(event) {
            return Some(&self.innermost);
        }
        if self.any_moved == 0 {
            return None;
        }
        // SAFETY: the value is this thread's, and stays until it calls `end`.
        unsafe { FRAMES.get(key(event)) }
    }

    #[inline(always)]
    pub fn begin(&mut self, event: &Call) {
        if self.innermost.frame != 0 && !self.is_innermost(event) {
            let outer: &Call = &self.innermost;
            if FRAMES.insert(key(outer), outer, 0).is_ok() {
                self.any_moved = 1;
            } else {
                maps::count(shared::LOST_EVENTS);
            }
        }
        copy::<{ size_of::<Call>() / 8 }, _>(&mut self.innermost, event);
    }

    #[inline(always)]
    pub fn end(&mut self, event: &Call) {
        if self.is_innermost(event) {
            self.innermost.frame = 0;
        } else {
            let _ = FRAMES.remove(key(event));
        }
    }
}
