//! The eBPF programs of ibtrace. They only read from a target, and never write to it.
//!
//! The functions with loops are exported. The verifier checks an exported function once, and any
//! other again for each path that reaches it, which made loading take seconds. It assumes that their
//! pointers may be null, so they take raw ones and check.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(
    internal_features,
    reason = "the BPF target has no stable atomic addition"
)]
#![allow(missing_docs, reason = "aya's macros export each program and map")]

mod budget;
mod call;
mod connection;
mod emit;
mod evidence;
mod fold;
mod frames;
mod gate;
mod life;
mod maps;
mod pause;
mod proxy;
mod registers;
mod task;
mod task_work;
mod wait;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never reached: the verifier refuses a program with a path into this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
