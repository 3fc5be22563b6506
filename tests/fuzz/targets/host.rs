//! `cargo xtask fuzz host`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::HOST);
