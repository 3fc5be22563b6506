//! Finds in an ELF file all that is worth a probe. Only the tables and the functions themselves
//! are read, so a library of gigabytes costs little more than a small one.

mod aarch64;
mod code;
mod entry;
#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod entry_tests;
mod exits;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod image;
mod machine;
pub mod namer;
mod parts;
pub mod symbols;
#[cfg(test)]
mod tests;
pub mod unwind_tables;
mod x86_64;

use std::{collections::BTreeMap, fs::File};

use anyhow::{Result, ensure};
use code::Code;
pub use entry::Site;
pub use exits::Exits;
pub use machine::Errno;
use machine::Machine;
use object::{
    Endianness, ReadRef,
    elf::{self, FileHeader64},
    read::elf::{FileHeader, SectionHeader, SectionTable, Sym},
};
use parts::Parts;

use crate::{
    catalog::{self, Entry},
    trace::Family,
};

type Header = FileHeader64<Endianness>;
const LITTLE: Endianness = Endianness::Little;

/// Where `struct r_debug` keeps `r_state`.
const R_STATE: u64 = 24;
const LOADER_HOOK: &str = "_dl_debug_state";
const LOADER_STATE: &str = "_r_debug";
/// What every way of opening a device goes through.
const CONTEXT_MAKER: &str = "verbs_open_device";
const ERRNO_FUNCTION: &str = "__errno_location";
const NCCL_VERSION: &str = "ncclGetVersion";
/// Each is many times what any real library has.
const MAX_NAME_BYTES: usize = 128;
const MAX_FUNCTIONS: usize = 4096;
const MAX_EXITS: usize = 1 << 16;

/// A traced function. Its places are offsets in the file.
#[derive(Clone, Debug)]
pub struct Function {
    pub entry: &'static Entry,
    pub symbol: String,
    pub offset: u64,
    pub site: Site,
    pub exits: Exits,
}

impl Function {
    /// Where its entry is probed.
    pub fn site_offset(&self) -> u64 {
        self.offset.saturating_add(self.site.distance)
    }

    fn new(code: &Code, entry: &'static Entry, name: String, symbol: Symbol, offset: u64) -> Self {
        let exits = exits::find(code, symbol.address, symbol.size);
        Self {
            entry,
            symbol: name,
            offset,
            site: entry::choose(code, symbol.address, offset, symbol.size, &exits),
            exits,
        }
    }
}

/// The function that a dynamic loader calls around each change to the set of libraries.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    pub offset: u64,
    /// The distance in memory to the loader's state; 0 if unknown.
    pub to_state: u64,
}

#[derive(Debug, Default)]
pub struct Contents {
    pub functions: Vec<Function>,
    /// Functions that the linker folded into one, whose calls cannot be told apart.
    pub folded: Vec<String>,
    pub hook: Option<Hook>,
    /// The function that returns a new verbs context.
    pub context_maker: Option<u64>,
    pub errno: Option<Errno>,
    /// Whether it uses any of the C library's traced calls.
    pub uses_sockets: bool,
    pub nccl_version: Option<u32>,
}

#[derive(Clone, Copy)]
struct Symbol {
    address: u64,
    size: u64,
}

/// Reads `file`. One that is no ELF file for this processor has no contents.
pub fn scan(file: &File) -> Result<Contents> {
    scan_with(file, machine::native)
}

fn scan_with(
    file: &File,
    decoder: impl FnOnce(&Header) -> Option<&'static dyn Machine>,
) -> Result<Contents> {
    let parts = Parts::of(file);
    let header = Header::parse(&parts).ok();
    let contents = match header.zip(header.and_then(decoder)) {
        Some((header, machine)) => contents(file, &parts, header, machine),
        None => Ok(Contents::default()),
    };
    ensure!(
        !parts.was_refused(),
        "its tables do not fit in the {} MiB that they may take, or in the {} GiB for those of all files",
        parts::MAX_BYTES >> 20,
        parts::MAX_HELD_BYTES >> 30
    );
    contents
}

fn contents(
    file: &File,
    parts: &Parts,
    header: &Header,
    machine: &'static dyn Machine,
) -> Result<Contents> {
    let code = Code::new(file, machine, parts.program_headers(header)?);
    let sections = header.sections(LITTLE, parts)?;
    let mut symbols = BTreeMap::new();
    // Exports come last, so that they win over a local symbol of the same name.
    collect(&sections, parts, elf::SHT_SYMTAB, &mut symbols)?;
    let uses_sockets = collect(&sections, parts, elf::SHT_DYNSYM, &mut symbols)?;

    let mut contents = Contents {
        errno: symbols
            .get(ERRNO_FUNCTION)
            .and_then(|symbol| machine.errno(&code, symbol.address)),
        nccl_version: symbols
            .get(NCCL_VERSION)
            .and_then(|symbol| machine.stored_constant(&code, symbol.address)),
        hook: symbols.get(LOADER_HOOK).and_then(|hook| {
            let state = symbols.get(LOADER_STATE);
            let to_state = state.map_or(0, |state| {
                state
                    .address
                    .wrapping_add(R_STATE)
                    .wrapping_sub(hook.address)
            });
            Some(Hook {
                offset: code.offset(hook.address)?,
                to_state,
            })
        }),
        context_maker: symbols
            .get(CONTEXT_MAKER)
            .and_then(|symbol| code.offset(symbol.address)),
        uses_sockets,
        ..Contents::default()
    };

    let mut by_offset = BTreeMap::<_, Vec<_>>::new();
    for (name, symbol) in symbols {
        // Any program may have a function named `connect`; only the C library's is meant.
        let entry = catalog::find(&name)
            .filter(|entry| entry.family != Family::Sockets || contents.errno.is_some());
        if let (Some(entry), Some(offset)) = (entry, code.offset(symbol.address)) {
            by_offset
                .entry(offset)
                .or_default()
                .push((entry, name, symbol));
        }
    }
    let mut sites = 0;
    for (offset, mut aliases) in by_offset {
        let index = aliases[0].0.index;
        if aliases.iter().any(|(entry, ..)| entry.index != index) {
            contents
                .folded
                .extend(aliases.into_iter().map(|(_, name, _)| name));
            continue;
        }
        let (entry, name, symbol) = aliases.swap_remove(0);
        let function = Function::new(&code, entry, name, symbol, offset);
        sites += function.exits.returns.len() + function.exits.jumps.len();
        ensure!(
            sites <= MAX_EXITS && !code.is_spent(),
            "its traced functions are larger than any real library's"
        );
        contents.functions.push(function);
    }
    Ok(contents)
}

/// The function at `offset`, which was found through a pointer and has no symbol.
pub fn function_at(file: &File, offset: u64, entry: &'static Entry) -> Option<Function> {
    let code = Code::of(file, &Parts::of(file))?;
    // The pointer came from the target's memory, and a probe at any other place would corrupt it.
    let address = code
        .address(offset)
        .filter(|address| code.next_function(address.wrapping_sub(1)) == Some(*address))?;
    Some(Function::new(
        &code,
        entry,
        entry.signature.symbol.into(),
        Symbol { address, size: 0 },
        offset,
    ))
}

/// Adds the wanted symbols of one table. Returns whether it imports a traced call of the C library.
fn collect<'data, R: ReadRef<'data>>(
    sections: &SectionTable<'data, Header, R>,
    data: R,
    kind: elf::SectionType,
    into: &mut BTreeMap<String, Symbol>,
) -> Result<bool> {
    let table = sections.symbols(LITTLE, data, kind)?;
    if table.is_empty() {
        return Ok(false);
    }
    // One read for all the names; the table's own accessor would make one for each.
    let names = sections
        .section(table.string_section())?
        .data(LITTLE, data)?;
    let versions = if kind == elf::SHT_DYNSYM {
        sections.gnu_versym(LITTLE, data)?
    } else {
        None
    };

    let mut imports_sockets = false;
    for (index, symbol) in table.enumerate() {
        // Another symbol of the same name is the default version, which programs bind to.
        let superseded = versions
            .and_then(|(versions, _)| versions.get(index.0))
            .is_some_and(|version| version.0.get(LITTLE).is_hidden());
        let start = names
            .get(symbol.st_name(LITTLE) as usize..)
            .unwrap_or_default();
        let wanted = match symbol.st_type() {
            elf::STT_FUNC => {
                catalog::may_hold(start)
                    || [LOADER_HOOK, ERRNO_FUNCTION, CONTEXT_MAKER]
                        .iter()
                        .any(|name| start.starts_with(name.as_bytes()))
            }
            elf::STT_OBJECT => start.starts_with(LOADER_STATE.as_bytes()),
            _ => false,
        };
        imports_sockets |= symbol.is_undefined(LITTLE) && catalog::is_socket_call(start);
        if wanted && !superseded && !symbol.is_undefined(LITTLE) {
            let Some(name) = known_name(start) else {
                continue;
            };
            into.insert(
                name.into(),
                Symbol {
                    address: symbol.st_value(LITTLE),
                    size: symbol.st_size(LITTLE),
                },
            );
            ensure!(
                into.len() <= MAX_FUNCTIONS,
                "it has over {MAX_FUNCTIONS} traced functions"
            );
        }
    }
    Ok(imports_sockets)
}

/// The terminated name at `start`, if it is one that is looked for.
fn known_name(start: &[u8]) -> Option<&str> {
    let end = start.iter().take(MAX_NAME_BYTES).position(|it| *it == 0)?;
    let others = [
        LOADER_HOOK,
        LOADER_STATE,
        ERRNO_FUNCTION,
        CONTEXT_MAKER,
        NCCL_VERSION,
    ];
    let is_known = |name: &&str| others.contains(name) || catalog::find(name).is_some();
    str::from_utf8(&start[..end]).ok().filter(is_known)
}
