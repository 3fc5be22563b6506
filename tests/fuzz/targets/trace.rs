//! `cargo xtask fuzz trace`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::TRACE);
