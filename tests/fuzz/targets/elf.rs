//! `cargo xtask fuzz elf`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::ELF);
