//! The stacks of CPython 3.8 to 3.14, read from a process that runs on.
//!
//! Every pointer is the target's and may change under the reader, so each list and text has a bound,
//! and a stack counts as far as two readings of it agree.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod layout;
mod lines;

use std::{collections::HashMap, fs, rc::Rc};

use ibtrace_ebpf::abi::AARCH64;
use layout::Layout;

use super::AddressSpace;
use crate::{
    host::remote_memory::RemoteMemory,
    trace::threads::{PythonFrame, Thread},
};

const MAX_INTERPRETERS: usize = 16;
const MAX_THREADS: usize = 4096;
const MAX_FRAMES: usize = 256;
const MAX_CHARACTERS: u64 = 512;
const MAX_LINE_TABLE_BYTES: u64 = 256 << 10;
/// What the names and line tables of one process may take: those kept for a second use, and those in its stacks.
const MAX_BYTES: usize = 16 << 20;
const TRIES: usize = 8;
/// Where glibc and musl keep a thread's id, from its `pthread_t`.
const ID_IN_HANDLE: [u64; 2] = if AARCH64 { [0xd0, 0x20] } else { [0x2d0, 0x30] };
/// Frames of this owner and later ones are the interpreter's own.
const OWNED_BY_INTERPRETER: u8 = 3;
/// Before `Py_Version`, a version shows by a variable that came with it.
const NEW_IN: [(u8, &str); 3] = [
    (10, "PyExc_EncodingWarning"),
    (9, "Py_GenericAliasType"),
    (8, "PyPickleBuffer_Type"),
];

struct Interpreter {
    memory: RemoteMemory,
    runtime: u64,
    code_type: u64,
    layout: Layout,
    codes: HashMap<u64, Rc<Code>>,
    code_bytes: usize,
    stack_bytes: usize,
}

struct Code {
    name: String,
    file: String,
    first_line: i32,
    line_table: Vec<u8>,
}

struct RawFrame {
    address: u64,
    code: u64,
    /// In bytes of its code.
    offset: i64,
}

/// Adds its Python stack to each thread that has one. A thread comes with the id that it has in its
/// own namespace, by which the interpreter knows it.
pub fn read<'a>(space: &AddressSpace, threads: impl Iterator<Item = (u32, &'a mut Thread)>) {
    let Some(found) = Interpreter::find(space) else {
        return;
    };
    let mut threads: HashMap<_, _> = threads.collect();
    let mut miss = |why: &str| {
        for thread in threads.values_mut() {
            thread.unread.push(format!("its Python stack: {why}"));
        }
    };
    let Some(mut python) = found else {
        return miss("only CPython 3.8 to 3.14 can be read");
    };
    let mut matched = false;
    for state in python.states() {
        let id = python.ids(state).find(|id| threads.contains_key(id));
        let Some(thread) = id.and_then(|id| threads.get_mut(&id)) else {
            continue;
        };
        matched = true;
        if thread.python.is_empty() {
            let (frames, missing) = python.stack(state);
            thread.python = frames;
            thread.unread.extend(missing.map(String::from));
        }
    }
    for thread in threads.values_mut().filter(|_| !matched) {
        thread
            .unread
            .push("its Python stack: none of the interpreter's threads was found".into());
    }
}

/// Reads the stack of one thread again and again.
pub struct Follower {
    python: Interpreter,
    state: u64,
    readings: u32,
}

impl Follower {
    /// A code object's address may go to another, so what is known of them is forgotten this often.
    const READINGS: u32 = 256;

    /// `id` is that which the thread has in its own namespace.
    pub fn of(space: &AddressSpace, id: u32) -> Option<Self> {
        let python = Interpreter::find(space)??;
        let mut states = python.states().into_iter();
        let state = states.find(|state| python.ids(*state).any(|own| own == id))?;
        Some(Self {
            python,
            state,
            readings: 0,
        })
    }

    /// As far as two readings agree on it, the nearest frame first.
    pub fn stack(&mut self) -> Option<Vec<PythonFrame>> {
        self.readings = (self.readings + 1) % Self::READINGS;
        if self.readings == 0 {
            self.python.codes.clear();
            self.python.code_bytes = 0;
        }
        Some(self.python.steady_stack(self.state).0).filter(|frames| !frames.is_empty())
    }
}

impl Interpreter {
    /// `None` where there is no CPython, and `Some(None)` for one that cannot be read.
    fn find(space: &AddressSpace) -> Option<Option<Self>> {
        let memory = space.memory;
        let program = fs::read_link(format!("/proc/{}/exe", memory.0)).unwrap_or_default();
        // The program comes first, as for the loader.
        let mut files = space.files(|path| program.as_os_str() == path);
        files.extend(space.files(|path| path.contains("/libpython")));
        let variable = |name, size| files.iter().find_map(|file| file.variable(name, size));
        let code_type = variable("PyCode_Type", 256)?;
        let known = || {
            let minor = match variable("Py_Version", 4) {
                Some(version) => memory.bytes::<4>(version, 0)?[2],
                None => {
                    NEW_IN
                        .iter()
                        .find(|(_, name)| variable(name, 8).is_some())?
                        .0
                }
            };
            let runtime = variable("_PyRuntime", 256)?;
            Self::at(memory, minor, runtime, code_type)
        };
        Some(known())
    }

    fn at(memory: RemoteMemory, minor: u8, runtime: u64, code_type: u64) -> Option<Self> {
        Some(Self {
            memory,
            runtime,
            code_type,
            layout: Layout::of(minor, memory, runtime)?,
            codes: HashMap::new(),
            code_bytes: 0,
            stack_bytes: 0,
        })
    }

    fn list(&self, holder: u64, first: u64, next: u64) -> impl Iterator<Item = u64> {
        let follow = move |from, offset| self.memory.word(from, offset).filter(|it| *it != 0);
        std::iter::successors(follow(holder, first), move |item| follow(*item, next))
    }

    /// The address of each `PyThreadState`.
    fn states(&self) -> Vec<u64> {
        let it = &self.layout;
        (self
            .list(self.runtime, it.first_interpreter, it.next_interpreter)
            .take(MAX_INTERPRETERS))
        .flat_map(|interpreter| self.list(interpreter, it.first_thread, it.next_thread))
        .take(MAX_THREADS)
        .collect()
    }

    /// What may be its id. Early 3.11 keeps that of the parent after a fork.
    fn ids(&self, state: u64) -> impl Iterator<Item = u32> + use<> {
        let memory = self.memory;
        let stated = self.layout.thread_id.and_then(|at| memory.int(state, at));
        let handle = memory.word(state, self.layout.thread_handle);
        let kept = ID_IN_HANDLE
            .into_iter()
            .filter_map(move |at| memory.int(handle?, at));
        stated.into_iter().chain(kept).map(i32::cast_unsigned)
    }

    /// The nearest first. `None` if a pointer leads nowhere.
    fn raw_frames(&self, state: u64) -> Option<Vec<RawFrame>> {
        let (memory, it) = (self.memory, &self.layout);
        let mut address = memory.word(state, it.thread_frame)?;
        if let Some(inner) = it.inner_frame.filter(|_| address != 0) {
            address = memory.word(address, inner)?;
        }
        let mut frames = Vec::new();
        for _ in 0..MAX_FRAMES * 2 {
            if address == 0 || frames.len() == MAX_FRAMES {
                return Some(frames);
            }
            let owner = it
                .owner
                .map_or(Some([0]), |owner| memory.bytes(address, owner))?;
            if owner[0] < OWNED_BY_INTERPRETER {
                // From 3.14 the low bits say who holds the reference.
                let code = memory.word(address, it.frame_code)? & !3;
                let offset = match it.minor {
                    ..=9 => memory.int(address, it.instruction)?.into(),
                    10 => i64::from(memory.int(address, it.instruction)?) * 2,
                    _ => (memory.word(address, it.instruction)?)
                        .wrapping_sub(self.bytecode(address, code)?)
                        .cast_signed(),
                };
                frames.push(RawFrame {
                    address,
                    code,
                    offset,
                });
            }
            address = memory.word(address, it.caller)?;
        }
        None
    }

    /// Where the instructions that `frame` runs begin.
    fn bytecode(&self, frame: u64, code: u64) -> Option<u64> {
        let Some((index, copies)) = self.layout.copies else {
            return code.checked_add(self.layout.bytecode);
        };
        // The list begins with its length.
        let index = u64::from(self.memory.int(frame, index)?.cast_unsigned());
        self.memory
            .word(self.memory.word(code, copies)?, 8 + index * 8)
    }

    /// The frames, and what is missing from them.
    fn stack(&mut self, state: u64) -> (Vec<PythonFrame>, Option<&'static str>) {
        if self.stack_bytes > MAX_BYTES {
            let why = "its Python stack: those of the other threads have taken all the room";
            return (Vec::new(), Some(why));
        }
        let (frames, missing) = self.steady_stack(state);
        let bytes = frames.iter().map(|it| it.function.len() + it.file.len());
        self.stack_bytes += bytes.sum::<usize>();
        (frames, missing)
    }

    fn steady_stack(&mut self, state: u64) -> (Vec<PythonFrame>, Option<&'static str>) {
        let (mut agreed, mut missing) = (
            Vec::new(),
            Some("its Python stack: it changed while it was read"),
        );
        for _ in 0..TRIES {
            let Some((earlier, mut later)) = self.raw_frames(state).zip(self.raw_frames(state))
            else {
                continue;
            };
            let pairs = earlier.iter().rev().zip(later.iter().rev());
            let same = pairs
                .take_while(|(a, b)| (a.address, a.code) == (b.address, b.code))
                .count();
            let is_whole = same == later.len();
            let frames = later.split_off(later.len() - same);
            let Some(frames) = frames
                .iter()
                .map(|frame| self.frame(frame))
                .collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            if is_whole {
                return (
                    frames,
                    (same == MAX_FRAMES)
                        .then_some("its outer Python frames: the stack is too deep"),
                );
            }
            if frames.len() > agreed.len() {
                (agreed, missing) = (
                    frames,
                    Some("its nearest Python frames: they changed while they were read"),
                );
            }
        }
        (agreed, missing)
    }

    fn frame(&mut self, raw: &RawFrame) -> Option<PythonFrame> {
        let code = match self.codes.get(&raw.code) {
            Some(known) => known.clone(),
            None => {
                let code = Rc::new(self.code(raw.code)?);
                self.code_bytes += size_of::<Code>() + code.name.len() + code.file.len();
                self.code_bytes += code.line_table.capacity();
                if self.code_bytes <= MAX_BYTES {
                    self.codes.insert(raw.code, code.clone());
                }
                code
            }
        };
        // A frame that has yet to start is one instruction before its code.
        let line = (raw.offset >= -2)
            .then(|| lines::line(self.layout.minor, &code.line_table, raw.offset));
        Some(PythonFrame {
            function: code.name.clone(),
            file: code.file.clone(),
            line: line
                .flatten()
                .and_then(|line| (line + i64::from(code.first_line)).try_into().ok()),
        })
    }

    fn code(&self, address: u64) -> Option<Code> {
        let (memory, it) = (self.memory, &self.layout);
        memory
            .word(address, it.object_type)
            .filter(|kind| *kind == self.code_type)?;
        let table = memory.word(address, it.line_table)?;
        let length = memory.word(table, it.length)?.min(MAX_LINE_TABLE_BYTES);
        Some(Code {
            name: self.text(memory.word(address, it.name)?)?,
            file: self.text(memory.word(address, it.file)?)?,
            first_line: memory.int(address, it.first_line)?,
            line_table: memory.read(table.checked_add(it.bytes)?, length as usize),
        })
    }

    fn text(&self, address: u64) -> Option<String> {
        let (memory, it) = (self.memory, &self.layout);
        let state = memory.int(address, it.text_state)? >> it.text_shift;
        let (width, is_compact, is_ascii) = (state as usize & 7, state & 8 != 0, state & 16 != 0);
        matches!(width, 1 | 2 | 4).then_some(())?;
        let start = match (is_compact, is_ascii) {
            (true, true) => address.checked_add(it.ascii)?,
            (true, false) => address.checked_add(it.other_text)?,
            (false, _) => memory.word(address, it.other_text)?,
        };
        let bytes = memory.read(
            start,
            memory.word(address, it.length)?.min(MAX_CHARACTERS) as usize * width,
        );
        let character = |unit: &[u8]| {
            let point = unit
                .iter()
                .rev()
                .fold(0, |point, byte| point << 8 | u32::from(*byte));
            char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks_exact(width).map(character).collect())
    }
}
