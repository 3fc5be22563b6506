//! Sends events to the ring of calls, and counts those that find it full.

use core::hint::black_box;

use aya_ebpf::{bindings::BPF_RB_AVAIL_DATA, helpers::generated::bpf_probe_read_user_str};
use ibtrace_ebpf::{
    event::Call,
    spec::{Block, COPIES, Phase, Room, size},
    state::shared,
};

use crate::{
    life,
    maps::{self, CALLS, CALLS_BYTES},
    task,
};

/// Sends any event but a call's.
#[inline(always)]
pub fn fact<T>(event: &T) -> bool {
    let sent = CALLS.output::<T>(event, 0).is_ok();
    if !sent {
        maps::count(shared::LOST_EVENTS);
    }
    sent
}

/// Sends the entry or the exit of a call, with the blocks of memory that `phase` names.
#[inline(always)]
pub fn call(event: &Call, phase: &Phase) -> bool {
    send_call(event, phase) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_call(event: *const Call, phase: *const Phase) -> u32 {
    // SAFETY: the only caller passes references.
    let (Some(event), Some(phase)) = (unsafe { (event.as_ref(), phase.as_ref()) }) else {
        return 0;
    };
    let sent = match phase.size {
        size::BRIEF => {
            type Brief = [u64; Call::BRIEF_WORDS];
            // SAFETY: these are the first words of the event.
            CALLS
                .output::<Brief>(unsafe { &*(&raw const *event).cast::<Brief>() }, 0)
                .is_ok()
        }
        size::PLAIN => CALLS.output::<Call>(event, 0).is_ok(),
        size::SMALL => send::<{ Room::SMALL.bytes() }>(event, phase, Room::SMALL),
        _ => send::<{ Room::LARGE.bytes() }>(event, phase, Room::LARGE),
    };
    if !sent {
        lose(event);
    } else if event.cookie.is_entry()
        && CALLS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(CALLS_BYTES / 8)
    {
        life::urge(&event.head, event.head.time);
    }
    sent.into()
}

#[inline(always)]
pub fn lose(event: &Call) {
    maps::count(shared::LOST_EVENTS);
    if event.cookie.is_entry() && event.read & Call::NESTED == 0 {
        maps::count(shared::LOST_CALLS);
    }
}

#[repr(C)]
struct Loaded<const N: usize> {
    call: Call,
    payload: [u8; N],
}

/// Builds the event in the ring itself: a per-CPU buffer would be shared with whichever thread
/// runs while this one sleeps on a page fault.
#[inline(always)]
fn send<const N: usize>(event: &Call, phase: &Phase, room: Room) -> bool {
    let Some(mut entry) = CALLS.reserve::<Loaded<N>>(0) else {
        return false;
    };
    let loaded = entry.as_mut_ptr();
    // SAFETY: `loaded` points to reserved memory of that type.
    let (call, payload) = unsafe {
        (&raw mut (*loaded).call).write(*event);
        (
            &mut (*loaded).call,
            (&raw mut (*loaded).payload).cast::<u8>(),
        )
    };
    for (index, block) in phase.blocks.iter().enumerate().take(COPIES) {
        if index >= usize::from(phase.count) {
            break;
        }
        // SAFETY: the payload has `room.bytes()` bytes.
        call.read |= unsafe {
            copy(
                call,
                block,
                payload,
                room.max_place.into(),
                room.max_len.into(),
            )
        } << index;
    }
    entry.submit(0);
    true
}

/// Returns 1 if the block could be read, else 0.
///
/// # Safety
/// `payload` must have room for `max_place + max_len` bytes.
#[inline(always)]
unsafe fn copy(call: &Call, block: &Block, payload: *mut u8, max_place: u64, max_len: u64) -> u32 {
    let Some(from) = address(call, block) else {
        return 0;
    };
    let mut len = u64::from(block.len);
    if block.unit != 0 && block.unit != Block::TEXT {
        let count = argument(call, block.count_slot).unwrap_or(0) as u32;
        len = len.min(u64::from(count) * u64::from(block.unit));
    }
    // The helper for strings cannot fault a page in, so one byte is read ahead of it.
    let is_text = block.unit == Block::TEXT;
    if is_text && task::user::<u8>(from).is_none() {
        return 0;
    }
    // Hidden from the optimiser, so that the verifier sees each bound on the register that is used.
    // No call may come between the check and the use: older verifiers lose a spilled bound.
    let (place, len) = (black_box(u64::from(block.place)), black_box(len));
    if place > max_place || len > max_len {
        return 0;
    }
    // SAFETY: `place + len` is within the room that the caller vouches for.
    unsafe {
        let to = payload.add(place as usize);
        if is_text {
            return (bpf_probe_read_user_str(to.cast(), len as u32, from as *const _) > 0).into();
        }
        task::copy_from_user(to, len as u32, from).into()
    }
}

#[inline(always)]
fn argument(call: &Call, slot: u8) -> Option<u64> {
    call.args.get(black_box(usize::from(slot))).copied()
}

#[inline(always)]
fn address(call: &Call, block: &Block) -> Option<u64> {
    let mut address = match block.base {
        Block::RESULT => call.result,
        Block::STACK => call.frame,
        slot => argument(call, slot)?,
    };
    if address == 0 {
        return None;
    }
    if block.hop_count > 0 {
        address = task::user(address.wrapping_add(block.hops[0].into()))?;
    }
    if block.hop_count > 1 {
        address = task::user(address.wrapping_add(block.hops[1].into()))?;
    }
    Some(address.wrapping_add(block.offset.into()))
}
