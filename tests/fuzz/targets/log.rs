//! `cargo xtask fuzz log`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::LOG);
