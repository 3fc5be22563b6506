//! `cargo xtask bench`: the benchmarks, a file each. docs/performance.md has their methods.

mod attach;
mod dumps;
mod explain;
mod gloo;
mod overhead;
mod pairs;
mod pytorch;
mod snapshot;
mod spread;
mod starts;
mod top;
mod tracer;
mod traces;

use std::{fs, path::PathBuf, thread};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
pub use overhead::check_source;

type Benchmark = fn(&Options) -> Result<()>;

const ALL: &[(&str, Benchmark)] = &[
    // Attaching to a process that has real NCCL and libcuda, and detaching.
    ("attach", attach::run),
    // Many ranks of real NCCL that start at once, and a rank that forks workers.
    ("starts", starts::ranks),
    ("forks", starts::forks),
    // The CPU time that tracing adds: to one call, to a trainer, and over ten minutes.
    ("calls", overhead::calls::run),
    ("trainer", overhead::trainer::run),
    ("soak", overhead::soak::run),
    // The engine's all-reduce over TCP, beside Gloo's.
    ("gloo", gloo::run),
    // The schedule and the table of `reference --pairs`, for a large cluster.
    ("pairs", pairs::run),
    // `explain` on many traces, on one long one, and on a job in which everything comes and goes.
    ("ranks", explain::ranks),
    ("read", explain::read),
    ("churn", explain::churn),
    // `explain` on many dumps of the Flight Recorder, beside PyTorch's own analyser.
    ("dumps", dumps::run),
    // A snapshot of a hung PyTorch job.
    ("snapshot", snapshot::run),
    // The CPU time of `top` on a PyTorch job at work.
    ("top", top::run),
];

#[derive(clap::Args)]
pub struct Options {
    /// The benchmark to run; without one, all
    #[arg(value_parser = PossibleValuesParser::new(ALL.iter().map(|(name, _)| name)))]
    name: Option<String>,
    /// How many runs to measure
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Another ibtrace, which `ranks`, `read`, `churn` and `dumps` run in turn with this one
    #[arg(long, value_name = "PATH")]
    beside: Option<PathBuf>,
    /// How many dumps `dumps` reads, before ten times as many
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(16..=2048))]
    ranks: u32,
    /// How long `soak` lasts
    #[arg(long, default_value_t = 10)]
    minutes: u32,
}

pub fn run(options: &Options) -> Result<()> {
    for (name, benchmark) in ALL {
        if options.name.as_ref().is_none_or(|chosen| chosen == name) {
            println!("== {name}: {}", machine()?);
            benchmark(options)?;
        }
    }
    Ok(())
}

fn machine() -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split_once(": "));
    Ok(format!(
        "Linux {}, {} CPUs, {}",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        thread::available_parallelism()?,
        model.map_or("unknown model", |(_, name)| name)
    ))
}
