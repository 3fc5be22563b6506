//! What the instructions of aarch64 do to addresses.

use super::{Convention, Run, Use, Value};
use crate::elf::{
    aarch64::{Instruction, LINK, SPECIAL},
    machine::{Flow, Step},
};

pub const CONVENTION: Convention = Convention {
    arguments: [0, 1, 2, 3],
    stack: SPECIAL,
};
/// A call may change the registers below this one.
const FIRST_SAVED: usize = 19;

pub fn execute(bytes: &[u8], address: u64, run: &mut Run) -> Option<Step> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let it = Instruction { address, word };
    match it.flow() {
        Flow::Call => {
            for register in (0..FIRST_SAVED).chain([LINK]) {
                run.set(register, Value::default());
            }
        }
        Flow::Next if it.is(0x0a00_0000, 0x0800_0000) => transfer(it, run),
        Flow::Next => compute(it, run),
        _ => {}
    }
    Some(it.step())
}

/// Where the number 31 means the zero register.
fn get(run: &Run, register: usize) -> Value {
    match register {
        SPECIAL => Value::constant(0),
        _ => run.get(register),
    }
}

fn set(run: &mut Run, register: usize, value: Value) {
    if register != SPECIAL {
        run.set(register, value);
    }
}

fn compute(it: Instruction, run: &mut Run) {
    let (to, first, second) = (it.register(0), it.register(5), it.register(16));
    let (half, shift) = (it.field(5, 16), 16 * it.field(21, 2));
    let sign = if it.field(30, 1) == 1 { u64::MAX } else { 1 };
    let sum = |first: Value, addend: Value| first.plus(addend.times(sign));
    // add and sub, of a constant and of an extended register, may read and write sp.
    let addend = match () {
        () if it.is(0x3f80_0000, 0x1100_0000) => {
            Some(Value::constant(it.field(10, 12) << (12 * it.field(22, 1))))
        }
        () if it.is(0x3fe0_0000, 0x0b20_0000) => Some(get(run, second).times(1 << it.field(10, 3))),
        () => None,
    };
    if let Some(addend) = addend {
        let result = sum(run.get(first), addend);
        run.note(result, 0, Use::Address);
        return run.set(to, result);
    }
    let result = match () {
        // add and sub of a register that is shifted left
        () if it.is(0x3fe0_0000, 0x0b00_0000) => {
            let result = sum(
                get(run, first),
                get(run, second).times(1 << it.field(10, 6)),
            );
            run.note(result, 0, Use::Address);
            result
        }
        // mov, sxtw
        () if it.is(0x7fe0_ffe0, 0x2a00_03e0) => get(run, second),
        () if it.is(0xffff_fc00, 0x9340_7c00) => get(run, first),
        // lsl
        () if it.is(0xffc0_0000, 0xd340_0000) && it.field(10, 6) + 1 == it.field(16, 6) => {
            get(run, first).times(1 << (64 - it.field(16, 6)))
        }
        // movz, movk
        () if it.is(0x7f80_0000, 0x5280_0000) => Value::constant(half << shift),
        () if it.is(0x7f80_0000, 0x7280_0000) => (get(run, to).as_constant())
            .map(|old| Value::constant(old & !(0xffff << shift) | half << shift))
            .unwrap_or_default(),
        // madd and smaddl, which index an array
        () if it.is(0xffc0_8000, 0x9b00_0000) => get(run, it.register(10)).plus(Value::default()),
        // ccmp, and whatever only writes a vector register
        () if it.is(0x1fe0_0000, 0x1a40_0000) || it.is(0xfffe_fc00, 0x9e67_0000) => return,
        () => Value::default(),
    };
    set(run, to, result);
}

/// A load or a store.
fn transfer(it: Instruction, run: &mut Run) {
    let (data, base) = (it.register(0), it.register(5));
    let is_vector = it.field(26, 1) == 1;
    let start = run.get(base);
    let offset = |by: i64| start.plus(Value::constant(by.cast_unsigned()));
    let access = |run: &mut Run, register, at, bytes, is_load: bool| match (is_load, is_vector) {
        (true, _) => {
            let value = run.load(at, bytes);
            set(run, if is_vector { SPECIAL } else { register }, value);
        }
        (false, false) => run.store(at, bytes, get(run, register)),
        (false, true) => run.store(at, bytes, Value::default()),
    };
    let bytes = match is_vector && it.field(23, 1) == 1 {
        true => 16,
        false => 1 << it.field(30, 2),
    };
    let is_load = it.field(22, if is_vector { 1 } else { 2 }) != 0;
    // The place, and then the base: unchanged (0, 2), changed afterwards (1), or before (3).
    let indexed = |run: &mut Run, by: i64, mode: u64| {
        if mode % 2 == 1 {
            run.set(base, offset(by));
        }
        offset(if mode == 1 { 0 } else { by })
    };
    match () {
        // ldp, stp
        () if it.is(0x3a00_0000, 0x2800_0000) => {
            let bytes = 4 << (it.field(30, 2) >> u32::from(!is_vector));
            let at = indexed(run, it.signed(15, 7) * bytes, it.field(23, 2));
            for (register, by) in [(data, 0), (it.register(10), bytes)] {
                let at = at.plus(Value::constant(by.cast_unsigned()));
                let is_load = it.field(22, 1) == 1;
                access(run, register, at, bytes.cast_unsigned(), is_load);
            }
        }
        // with an offset that is scaled, one that is not, and one in a register
        () if it.is(0x3b00_0000, 0x3900_0000) => {
            let at = start.plus(Value::constant(it.field(10, 12) * bytes));
            access(run, data, at, bytes, is_load);
        }
        () if it.is(0x3b20_0000, 0x3800_0000) => {
            let at = indexed(run, it.signed(12, 9), it.field(10, 2));
            access(run, data, at, bytes, is_load);
        }
        () if it.is(0x3b20_0c00, 0x3820_0800) => {
            let scale = if it.field(12, 1) == 1 { bytes } else { 1 };
            let at = start.plus(get(run, it.register(16)).times(scale));
            access(run, data, at, bytes, is_load);
        }
        // ldar, stlr and ldxr; ldapr
        () if it.is(0x3fa0_0000, 0x0880_0000) || it.is(0x3fe0_0000, 0x0840_0000) => {
            access(run, data, start, bytes, it.field(22, 1) == 1);
        }
        () if it.is(0x3fff_fc00, 0x38bf_c000) => access(run, data, start, bytes, true),
        // stxr, which writes its outcome; ldadd and the like
        () if it.is(0x3fe0_0000, 0x0800_0000) => {
            run.note(start, bytes, Use::Update);
            set(run, it.register(16), Value::default());
        }
        () if it.is(0x3f20_0c00, 0x3820_0000) => {
            run.note(start, bytes, Use::Update);
            set(run, data, Value::default());
        }
        () => set(run, data, Value::default()),
    }
}
