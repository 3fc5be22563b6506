//! `cargo xtask fuzz bootstrap`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace_collective::fuzz::BOOTSTRAP);
