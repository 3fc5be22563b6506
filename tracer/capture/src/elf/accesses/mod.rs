//! Which fields of one of its arguments a function uses, by its machine code.
//!
//! The code is followed along every branch, each instruction once, so a loop is seen in its first
//! round. What a register holds is known only as a constant added to something: to nothing, to the
//! argument, or to a pointer that was loaded through the argument. An index that is not known
//! counts as 0, so an access to an array is one to its first element.

pub(super) mod aarch64;
pub(super) mod x86_64;

use std::collections::{BTreeMap, BTreeSet};

use super::machine::{Flow, Machine};

/// Several times the largest function that is looked at.
pub const MAX_BYTES: u64 = 64 << 10;
const MAX_POINTERS: usize = 3;
const MAX_SPILLS: usize = 64;
const REGISTERS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Read,
    Write,
    /// An atomic change.
    Update,
    /// Its address is computed. Such an access has no size.
    Address,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    /// The offsets of the pointers that lead from the argument to the structure.
    pub through: Vec<u64>,
    pub offset: u64,
    pub bytes: u64,
    pub kind: Use,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Base {
    Zero,
    #[default]
    Unknown,
    Stack,
    /// The offsets of `Access::through`, and how many of them count.
    Argument([u64; MAX_POINTERS], usize),
}

#[derive(Clone, Copy, Debug, Default)]
struct Value {
    base: Base,
    offset: u64,
}

impl Value {
    fn at(base: Base) -> Self {
        Self { base, offset: 0 }
    }

    fn constant(offset: u64) -> Self {
        let base = Base::Zero;
        Self { base, offset }
    }

    fn as_constant(self) -> Option<u64> {
        (self.base == Base::Zero).then_some(self.offset)
    }

    fn plus(self, other: Self) -> Self {
        let base = match (self.base, other.base) {
            (Base::Zero, base) | (base, Base::Zero) => base,
            (Base::Unknown, base) | (base, Base::Unknown) if base != Base::Stack => base,
            _ => return Self::default(),
        };
        let offset = self.offset.wrapping_add(other.offset);
        Self { base, offset }
    }

    fn times(self, factor: u64) -> Self {
        let offset = self.offset.wrapping_mul(factor);
        match self.base {
            Base::Zero | Base::Unknown => Self { offset, ..self },
            _ if factor == 1 => self,
            _ => Self::default(),
        }
    }
}

#[derive(Clone, Default)]
struct Frame {
    registers: [Value; REGISTERS],
    /// The words on the stack, by their distance from the stack pointer at the function's start.
    spills: BTreeMap<u64, Value>,
}

/// A function's state at one instruction, and what it has accessed on any branch.
#[derive(Default)]
pub struct Run {
    frame: Frame,
    accesses: BTreeSet<Access>,
}

impl Run {
    fn get(&self, register: usize) -> Value {
        self.frame.registers[register]
    }

    fn set(&mut self, register: usize, value: Value) {
        self.frame.registers[register] = value;
    }

    fn note(&mut self, at: Value, bytes: u64, kind: Use) {
        if let Base::Argument(pointers, count) = at.base {
            self.accesses.insert(Access {
                through: pointers[..count].to_vec(),
                offset: at.offset,
                bytes,
                kind,
            });
        }
    }

    fn load(&mut self, at: Value, bytes: u64) -> Value {
        self.note(at, bytes, Use::Read);
        match at.base {
            Base::Stack => (self.frame.spills.get(&at.offset).copied()).unwrap_or_default(),
            Base::Argument(mut pointers, count) if bytes == 8 && count < MAX_POINTERS => {
                pointers[count] = at.offset;
                Value::at(Base::Argument(pointers, count + 1))
            }
            _ => Value::default(),
        }
    }

    fn store(&mut self, at: Value, bytes: u64, value: Value) {
        self.note(at, bytes, Use::Write);
        let spills = &mut self.frame.spills;
        if at.base == Base::Stack {
            spills.remove(&at.offset);
            if bytes == 8 && spills.len() < MAX_SPILLS {
                spills.insert(at.offset, value);
            }
        }
    }
}

/// The registers in which a function starts with its first four arguments and its stack.
pub struct Convention {
    arguments: [usize; 4],
    stack: usize,
}

#[derive(Clone, Copy)]
pub enum Argument {
    First,
    Second,
}

/// The accesses of the function whose `bytes` are at `address`, without those of what it calls.
pub fn of(machine: &dyn Machine, bytes: &[u8], address: u64, which: Argument) -> BTreeSet<Access> {
    follow(machine, bytes, address, which, |_, _, _| {}).accesses
}

/// The addresses at which that function calls `target`, each with the fourth argument if that is a
/// constant on the first way there.
pub fn calls(
    machine: &dyn Machine,
    bytes: &[u8],
    address: u64,
    target: u64,
) -> Vec<(u64, Option<u64>)> {
    let (mut found, fourth) = (Vec::new(), machine.convention().arguments[3]);
    follow(machine, bytes, address, Argument::First, |rest, at, run| {
        if machine.leads_to(rest, at, target) {
            found.push((at, run.get(fourth).as_constant()));
        }
    });
    found
}

/// `before` sees each instruction, with its address, before it is applied.
fn follow(
    machine: &dyn Machine,
    bytes: &[u8],
    address: u64,
    which: Argument,
    mut before: impl FnMut(&[u8], u64, &Run),
) -> Run {
    let Convention { arguments, stack } = machine.convention();
    let argument = arguments[which as usize];
    let mut run = Run::default();
    run.set(argument, Value::at(Base::Argument([0; MAX_POINTERS], 0)));
    run.set(stack, Value::at(Base::Stack));
    let mut seen = vec![false; bytes.len()];
    let mut branches = vec![(address, run.frame.clone())];
    while let Some((mut at, frame)) = branches.pop() {
        run.frame = frame;
        while let into = at.wrapping_sub(address) as usize
            && let Some(is_seen @ false) = seen.get_mut(into)
        {
            before(&bytes[into..], at, &run);
            let Some(step) = machine.execute(&bytes[into..], at, &mut run) else {
                break;
            };
            *is_seen = true;
            at = match step.flow {
                Flow::Next | Flow::Call => step.next,
                Flow::Jump(target) => target,
                Flow::Branch(target) => {
                    branches.push((target, run.frame.clone()));
                    step.next
                }
                Flow::Return | Flow::Indirect | Flow::Stop => break,
            };
        }
    }
    run
}
