//! Tests on the machine's own kernel, with no RDMA device.

mod accounting;
mod attach;
mod bad_output;
mod bad_target;
mod bad_trace;
pub mod bandwidth;
mod budget;
mod causes;
mod cgroup;
mod code;
mod communicators;
mod cuda_runtime;
pub mod debuggers;
mod decoding;
pub mod deploy;
mod dumps;
pub mod engine;
mod explain;
pub mod export;
mod fallbacks;
mod filters;
pub mod first_call;
pub mod forks;
pub mod gpu;
mod group_signal;
mod hangs;
mod harmless;
pub mod hooks;
mod interruptions;
pub mod job;
mod library_files;
mod lifetimes;
mod live_view;
mod logs;
mod nccl_api;
pub mod preflight;
mod ranks;
mod real_libraries;
mod rendezvous;
mod runs;
mod schema;
mod signals;
mod slow_rank;
mod slow_readers;
pub mod snapshot;
mod stacks;
mod steps;
mod storage;
mod throttling;
pub mod top;
mod torchrun;
mod transparency;

use support::{Need, Test};

/// What it takes to trace a fixture.
const PROBES: &[Need] = &[Need::Root, Need::Program("cc")];

/// A group of tests under one name.
fn group(topic: &str, tests: Vec<Test>) -> impl Iterator<Item = Test> {
    tests.into_iter().map(move |test| test.under(topic))
}

pub fn tests() -> Vec<Test> {
    let groups = [
        group("accounting", accounting::tests()),
        group("attach", attach::tests()),
        group("bad_output", bad_output::tests()),
        group("bad_target", bad_target::tests()),
        group("bad_trace", bad_trace::tests()),
        group("bandwidth", bandwidth::tests()),
        group("budget", budget::tests()),
        group("cgroup", cgroup::tests()),
        group("cuda_runtime", cuda_runtime::tests()),
        group("debuggers", debuggers::tests()),
        group("decoding", decoding::tests()),
        group("explain", explain::tests()),
        group("fallbacks", fallbacks::tests()),
        group("filters", filters::tests()),
        group("first_call", first_call::tests()),
        group("forks", forks::tests()),
        group("group_signal", group_signal::tests()),
        group("harmless", harmless::tests()),
        group("hooks", hooks::tests()),
        group("interruptions", interruptions::tests()),
        group("library_files", library_files::tests()),
        group("lifetimes", lifetimes::tests()),
        group("live_view", live_view::tests()),
        group("ranks", ranks::tests()),
        group("real_libraries", real_libraries::tests()),
        group("rendezvous", rendezvous::tests()),
        group("schema", schema::tests()),
        group("signals", signals::tests()),
        group("slow_rank", slow_rank::tests()),
        group("slow_readers", slow_readers::tests()),
        group("stacks", stacks::tests()),
        group("top", top::tests()),
        group("throttling", throttling::tests()),
        group("torchrun", torchrun::tests()),
        group("transparency", transparency::tests()),
        group("gpu", gpu::tests()),
        group("engine", engine::tests()),
        group("nccl_api", nccl_api::tests()),
        group("runs", runs::tests()),
        group("causes", causes::tests()),
        group("logs", logs::tests()),
        group("preflight", preflight::tests()),
        group("snapshot", snapshot::tests()),
        group("communicators", communicators::tests()),
        group("hangs", hangs::tests()),
        group("dumps", dumps::tests()),
        group("storage", storage::tests()),
        group("export", export::tests()),
        group("deploy", deploy::tests()),
    ];
    groups.into_iter().flatten().collect()
}
