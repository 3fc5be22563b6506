//! `ibtrace top`: traces a running job, and shows its ranks and ports anew at each interval.

mod display;
mod meter;
mod ports;
mod ranks;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{ArgGroup, Args, value_parser};
pub use display::Display;
pub use meter::{Meter, Moment};

use super::{
    args::duration,
    trace::{self, Trace},
};
use crate::output::top::Column;

const AFTER_HELP: &str = "\
On a terminal, ? lists the keys and what the columns mean, and q quits. The report follows at the end.

Exit codes: 0 healthy, 1 a finding, 2 a usage error, 3 inconclusive.";

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["pids", "cgroup", "all"])))]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// Show these running processes and their descendants, such as torchrun with its ranks
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pids: Vec<u32>,
    /// Show the processes of this cgroup, such as a Slurm job or a pod
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Show every job on this host
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    form: Form,
    /// Stop after this long, as in 30s or 5m; the job keeps running
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Call the job hung once it has stood still for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = trace::stall)]
    stall: Duration,
    /// Also store the trace, for `ibtrace explain`; `.zst` compresses
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, Args)]
pub struct Form {
    /// The time between two refreshes, which the rates are of
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    pub interval: Duration,
    /// The order of the ranks
    #[arg(short, long, value_name = "COLUMN", default_value = "rank")]
    sort: Column,
    /// Print a block of text for each interval, even on a terminal
    #[arg(short, long)]
    batch: bool,
    /// Print one JSON object for each interval; the report goes to standard error
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let time = Some(duration(text)?).filter(|time| allowed.contains(time));
    time.ok_or_else(|| "give a time from 100ms to 1h, such as 5s".into())
}

pub fn run(options: &Options) -> Result<u8> {
    trace::run(&Trace {
        pids: options.pids.clone(),
        cgroup: options.cgroup.clone(),
        all: options.all,
        duration: options.duration,
        stall: options.stall,
        output: options.output.clone(),
        json: options.form.json,
        top: Some(options.form),
        ..Trace::parse(["--quiet", "--all"])?
    })
}
