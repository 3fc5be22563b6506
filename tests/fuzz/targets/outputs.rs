//! `cargo xtask fuzz outputs`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::OUTPUTS);
