//! What the instructions of x86-64 do to addresses.

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};

use super::{Convention, Run, Use, Value};
use crate::elf::{
    machine::{Flow, Step},
    x86_64::step,
};

/// rdi, rsi, rdx, rcx and rsp.
pub const CONVENTION: Convention = Convention {
    arguments: [7, 6, 2, 1],
    stack: 4,
};
/// What a call may change: rax, rcx, rdx, rsi, rdi and r8 to r11.
const SCRATCH: [usize; 9] = [0, 1, 2, 6, 7, 8, 9, 10, 11];

fn number(register: Register) -> Option<usize> {
    register.is_gpr().then(|| register.full_register().number())
}

fn is_written(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess
    )
}

fn address(it: &Instruction, run: &Run) -> Value {
    let part = |register| match (register, number(register)) {
        (Register::None, _) => Value::constant(0),
        (_, Some(number)) => run.get(number),
        _ => Value::default(),
    };
    if it.is_ip_rel_memory_operand() || it.has_segment_prefix() {
        return Value::default();
    }
    (part(it.memory_base()))
        .plus(part(it.memory_index()).times(it.memory_index_scale().into()))
        .plus(Value::constant(it.memory_displacement64()))
}

pub fn execute(bytes: &[u8], at: u64, run: &mut Run) -> Option<Step> {
    let it = Decoder::with_ip(64, bytes, at, DecoderOptions::NONE).decode();
    if it.is_invalid() {
        return None;
    }
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(&it);
    let (place, size) = (address(&it, run), it.memory_size().size() as u64);
    let mut operands = [Value::default(); 3];
    for (index, value) in (0..it.op_count()).zip(&mut operands) {
        *value = match (it.op_kind(index), info.op_access(index)) {
            (OpKind::Memory, OpAccess::NoMemAccess) => place,
            (OpKind::Memory, OpAccess::Write) => Value::default(),
            (OpKind::Memory, _) => run.load(place, size),
            (OpKind::Register, _) => {
                number(it.op_register(index)).map_or_else(Value::default, |it| run.get(it))
            }
            _ => (it.try_immediate(index)).map_or_else(|_| Value::default(), Value::constant),
        };
    }
    let [first, second, third] = operands;
    let scaled = |value: Value, by: Option<u64>| by.map(|by| value.times(by)).unwrap_or_default();
    let result = match it.mnemonic() {
        Mnemonic::Mov | Mnemonic::Movsxd | Mnemonic::Movzx | Mnemonic::Lea => second,
        Mnemonic::Add => first.plus(second),
        Mnemonic::Sub => first.plus(second.times(u64::MAX)),
        Mnemonic::Shl => scaled(first, second.as_constant().map(|by| 1 << (by % 64))),
        Mnemonic::Imul => scaled(second, third.as_constant()),
        _ => Value::default(),
    };
    if matches!(it.mnemonic(), Mnemonic::Lea | Mnemonic::Add) {
        run.note(result, 0, Use::Address);
    }

    let (step, stack) = (step(&it), run.get(CONVENTION.stack));
    let written = info.used_registers().iter();
    let written = written.filter(|used| is_written(used.access()));
    for register in written.filter_map(|used| number(used.register())) {
        run.set(register, Value::default());
    }
    if step.flow == Flow::Call {
        for register in SCRATCH {
            run.set(register, Value::default());
        }
        run.set(CONVENTION.stack, stack);
    } else if it.is_stack_instruction() {
        let moved = i64::from(it.stack_pointer_increment()).cast_unsigned();
        run.set(CONVENTION.stack, stack.plus(Value::constant(moved)));
    } else if is_written(info.op0_access()) {
        match (it.op0_kind(), number(it.op0_register())) {
            (OpKind::Memory, _) if it.has_lock_prefix() => run.note(place, size, Use::Update),
            (OpKind::Memory, _) => run.store(place, size, result),
            (OpKind::Register, Some(register)) => run.set(register, result),
            _ => {}
        }
    }
    Some(step)
}
