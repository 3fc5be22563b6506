//! `cargo xtask fuzz python`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::PYTHON);
