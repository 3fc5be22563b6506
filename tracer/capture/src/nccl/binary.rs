//! A file that holds NCCL: its functions and variables by name, and what their code accesses.

use std::{collections::BTreeSet, fs::File};

use object::{
    elf,
    read::elf::{FileHeader, SectionHeader, Sym},
};

use crate::elf::{
    Header, LITTLE,
    accesses::{self, Access, Argument},
    code::Code,
    entry_site, machine,
    parts::Parts,
};

/// Every NCCL has this function.
const MARK: &str = "ncclCommUserRank";
/// The GPU's code. Only the tables of a file that has some are read.
const KERNEL_SECTIONS: [&[u8]; 2] = [b".nv_fatbin", b".hip_fatbin"];
const MAX_SYMBOLS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

struct Symbol {
    name: &'static str,
    address: u64,
    size: u64,
}

pub struct Binary<'a> {
    code: Code<'a>,
    symbols: Vec<Symbol>,
}

/// The name in the source of a symbol of no namespace, such as `_ZL11commReclaimP12ncclAsyncJob`.
/// Any other stays as it is. A compiler's copies and cold parts of a function have no name.
fn plain_name(start: &[u8]) -> Option<&[u8]> {
    let symbol = &start[..memchr::memchr(0, &start[..start.len().min(MAX_NAME_BYTES)])?];
    if symbol.contains(&b'.') {
        return None;
    }
    let Some(mangled) = (symbol.strip_prefix(b"_ZL")).or_else(|| symbol.strip_prefix(b"_Z")) else {
        return Some(symbol);
    };
    let (digits, rest) = mangled.split_at(mangled.iter().position(|it| !it.is_ascii_digit())?);
    match str::from_utf8(digits).ok()?.parse() {
        Ok(length) => rest.get(..length),
        Err(_) => Some(symbol),
    }
}

impl<'a> Binary<'a> {
    /// Keeps the symbols that have one of these `names`. `None` for a file without NCCL.
    pub fn open(file: &'a File, names: &[&'static str]) -> Option<Self> {
        let parts = Parts::of(file);
        let header = Header::parse(&parts).ok()?;
        let code = Code::new(
            file,
            machine::any(header)?,
            parts.program_headers(header).ok()?,
        );
        let sections = header.sections(LITTLE, &parts).ok()?;
        (KERNEL_SECTIONS.iter()).find_map(|name| sections.section_by_name(LITTLE, name))?;
        let mut symbols = Vec::new();
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            let table = sections.symbols(LITTLE, &parts, kind).ok()?;
            if table.is_empty() {
                continue;
            }
            let strings = sections.section(table.string_section()).ok()?;
            let strings = strings.data(LITTLE, &parts).ok()?;
            for symbol in table.iter() {
                let name = (strings.get(symbol.st_name(LITTLE) as usize..)).and_then(plain_name);
                let Some(name) = names.iter().find(|it| Some(it.as_bytes()) == name) else {
                    continue;
                };
                if symbol.is_undefined(LITTLE) || symbols.len() == MAX_SYMBOLS {
                    // It is a user of NCCL, as PyTorch is, whose larger table need not be read.
                    return None;
                }
                let (address, size) = (symbol.st_value(LITTLE), symbol.st_size(LITTLE));
                symbols.push(Symbol {
                    name,
                    address,
                    size,
                });
            }
        }
        let binary = Self { code, symbols };
        binary.address(MARK).map(|_| binary)
    }

    /// The addresses of all that has this name, which several files of the source may use.
    pub fn addresses(&self, name: &str) -> Vec<u64> {
        let named = self.symbols.iter().filter(|it| it.name == name);
        named.map(|it| it.address).collect()
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        self.addresses(name).first().copied()
    }

    /// The address of some of its code, and the offset of that in the file.
    pub fn anchor(&self) -> Option<(u64, u64)> {
        let address = self.address(MARK)?;
        Some((address, self.code.offset(address)?))
    }

    pub fn constant(&self, function: &str) -> Option<u32> {
        (self.code.machine).stored_constant(&self.code, self.address(function)?)
    }

    /// Where in the file a function's entry is probed, and whether the kernel single-steps there.
    pub fn entry(&self, function: &str) -> Option<(u64, bool)> {
        let symbol = self.symbols.iter().find(|it| it.name == function)?;
        let offset = self.code.offset(symbol.address)?;
        let site = entry_site(&self.code, symbol.address, offset, symbol.size);
        Some((offset.checked_add(site.distance)?, site.is_stepped))
    }

    /// Where in the file the functions named `caller` call `callee`, each with the fourth argument
    /// if that is a constant.
    pub fn calls(&self, caller: &str, callee: &str) -> Vec<(u64, Option<u64>)> {
        let Some(target) = self.address(callee) else {
            return Vec::new();
        };
        let callers = self.symbols.iter().filter(|it| it.name == caller);
        let calls = callers.flat_map(|it| {
            let bytes = (self.code).bytes(it.address, it.size.min(accesses::MAX_BYTES));
            accesses::calls(self.code.machine, &bytes, it.address, target)
        });
        let in_file = calls.filter_map(|(at, fourth)| Some((self.code.offset(at)?, fourth)));
        in_file.collect()
    }

    /// What the functions of this name do with an argument, each after its address.
    pub fn accesses(
        &self,
        function: &str,
        which: Argument,
    ) -> impl Iterator<Item = (u64, BTreeSet<Access>)> {
        let named = self.symbols.iter().filter(move |it| it.name == function);
        named.map(move |it| {
            let bytes = self
                .code
                .bytes(it.address, it.size.min(accesses::MAX_BYTES));
            (
                it.address,
                accesses::of(self.code.machine, &bytes, it.address, which),
            )
        })
    }
}
