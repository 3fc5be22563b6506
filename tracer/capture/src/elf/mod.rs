//! Finds in an ELF file all that is worth a probe. Only the tables and the functions themselves
//! are read, so a library of gigabytes costs little more than a small one.

mod aarch64;
#[cfg(test)]
mod aarch64_tests;
pub mod accesses;
pub mod code;
mod entry;
#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod entry_tests;
mod exits;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gates;
pub mod machine;
pub mod parts;
#[cfg(test)]
mod tests;
pub mod x86_64;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
};

use anyhow::{Result, ensure};
use code::Code;
pub use entry::Site;
pub use exits::Exits;
pub use gates::Gate;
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

pub type Header = FileHeader64<Endianness>;
pub const LITTLE: Endianness = Endianness::Little;

const ERRNO_FUNCTION: &str = "__errno_location";
const NCCL_VERSION: &str = "ncclGetVersion";
/// What UCX writes its hooks with.
const HOOK_WRITER: &str = "ucm_bistro_patch";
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
    /// Each call passes one of these first.
    pub sites: Vec<Site>,
    pub exits: Exits,
}

impl Function {
    pub fn offset_of(&self, site: &Site) -> u64 {
        self.offset.saturating_add(site.distance)
    }

    /// Whether a hook may be written over it without touching a probe.
    pub fn has_room_for_hook(&self) -> bool {
        self.sites.iter().all(|site| site.is_past_hook)
    }

    fn new(code: &Code, entry: &'static Entry, name: String, symbol: Symbol, offset: u64) -> Self {
        let Symbol { address, size } = symbol;
        let exits = exits::find(code, address, size);
        let signature = &entry.signature;
        let past_hook = (signature.is_hooked)
            .then(|| entry::past_hook(code, address, size, signature.args.len()))
            .flatten();
        Self {
            entry,
            symbol: name,
            offset,
            sites: past_hook
                .unwrap_or_else(|| vec![entry::choose(code, address, offset, size, &exits)]),
            exits,
        }
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    pub functions: Vec<Function>,
    /// Functions that the linker folded into one, whose calls cannot be told apart.
    pub folded: Vec<String>,
    /// The offset and the cookie of each place where a thread can be held.
    pub gates: BTreeMap<Gate, Vec<(u64, u64)>>,
    /// The gates of the C library that its calls lead to.
    pub passes: BTreeSet<Gate>,
    pub writes_hooks: bool,
    pub errno: Option<Errno>,
    /// Whether it uses any of the C library's traced calls.
    pub uses_sockets: bool,
    pub nccl_version: Option<u32>,
}

impl Contents {
    pub fn has(&self, gate: Gate) -> bool {
        self.gates.contains_key(&gate)
    }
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
    let mut contents = Contents::default();
    for table in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
        collect(&sections, parts, table, &mut symbols, &mut contents)?;
    }

    let mut contents = Contents {
        errno: symbols
            .get(ERRNO_FUNCTION)
            .and_then(|symbol| machine.errno(&code, symbol.address)),
        nccl_version: symbols
            .get(NCCL_VERSION)
            .and_then(|symbol| machine.stored_constant(&code, symbol.address)),
        gates: gates::find(&code, &symbols),
        writes_hooks: symbols.contains_key(HOOK_WRITER),
        ..contents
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

/// Where to probe the entry of a function whose exits do not matter.
pub fn entry_site(code: &Code, address: u64, offset: u64, size: u64) -> Site {
    entry::choose(
        code,
        address,
        offset,
        size,
        &exits::find(code, address, size),
    )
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

/// Adds the wanted symbols of one table, and notes in `contents` what it imports.
fn collect<'data, R: ReadRef<'data>>(
    sections: &SectionTable<'data, Header, R>,
    data: R,
    kind: elf::SectionType,
    into: &mut BTreeMap<String, Symbol>,
    contents: &mut Contents,
) -> Result<()> {
    let table = sections.symbols(LITTLE, data, kind)?;
    if table.is_empty() {
        return Ok(());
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

    for (index, symbol) in table.enumerate() {
        // Another symbol of the same name is the default version, which programs bind to.
        let superseded = versions
            .and_then(|(versions, _)| versions.get(index.0))
            .is_some_and(|version| version.0.get(LITTLE).is_hidden());
        let start = names
            .get(symbol.st_name(LITTLE) as usize..)
            .unwrap_or_default();
        if symbol.is_undefined(LITTLE) {
            contents.uses_sockets |= kind == elf::SHT_DYNSYM && catalog::is_socket_call(start);
            contents.passes.extend(gates::behind(start));
        } else if !superseded
            && matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_OBJECT)
            // Most names of a large library are mangled, and none that is wanted is.
            && !start.starts_with(b"_Z")
        {
            let Some(name) = known_name(start, symbol.st_type() == elf::STT_FUNC) else {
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
    Ok(())
}

/// The terminated name at `start`, if it is one that is looked for.
fn known_name(start: &[u8], is_function: bool) -> Option<&str> {
    let end = start.iter().take(MAX_NAME_BYTES).position(|it| *it == 0)?;
    let is_known = |name: &&str| match *name {
        gates::LOADER_STATE => !is_function,
        ERRNO_FUNCTION | HOOK_WRITER => is_function,
        name => {
            is_function
                && (gates::is_wanted(name)
                    || (catalog::may_hold(start) && catalog::find(name).is_some()))
        }
    };
    str::from_utf8(&start[..end]).ok().filter(is_known)
}
