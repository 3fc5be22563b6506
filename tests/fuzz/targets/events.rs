//! `cargo xtask fuzz events`

#![cfg_attr(fuzzing, no_main)]

ibtrace_fuzz::target!(ibtrace::fuzz::EVENTS);
