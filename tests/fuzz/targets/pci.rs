//! `cargo xtask fuzz pci`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::PCI);
