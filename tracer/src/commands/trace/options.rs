//! The options of tracing.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, Command, FromArgMatches, ValueEnum, value_parser};

use crate::commands::{
    args::{Secrets, duration},
    export, top,
};

const CALLS: &str = "Which calls";

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["pids", "cgroup", "all", "job"])))]
pub struct Trace {
    /// Trace these running processes and their descendants
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pids: Vec<u32>,
    /// Trace the processes of this cgroup, such as a Slurm job or a pod, until it is empty
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
    /// Trace every process on this host that has loaded, or later loads, an RDMA, CUDA or NCCL library, with a report for each job
    #[arg(long)]
    pub all: bool,
    /// Store the trace; `.zst` compresses, %h is the host and %p ibtrace's pid
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Keep the stored trace within this size, as in 200M: its set-up, and the latest records
    #[arg(long, value_name = "SIZE", requires = "output", value_parser = crate::output::ring::size)]
    pub ring: Option<u64>,
    /// Remove the oldest traces that runs with --keep have left in the folder of -o, beyond this size
    #[arg(long, value_name = "SIZE", requires = "output", value_parser = crate::output::ring::size)]
    pub keep: Option<u64>,
    /// Apply --keep to this folder and the folders in it, instead of that of -o
    #[arg(long, value_name = "DIR", requires = "keep")]
    pub keep_in: Option<PathBuf>,
    #[command(flatten)]
    pub access: crate::outfile::Access,
    /// The buffer for the trace, and that for the live view, while a disk or a reader is slow
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = backlog)]
    pub backlog: usize,
    #[command(flatten)]
    pub secrets: Secrets,
    /// Print the live view as JSON Lines; with --quiet, the report as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Print only the report, with no live view
    #[arg(short, long)]
    pub quiet: bool,
    /// Show every call in the live view; otherwise repeated work is folded into a summary a second
    #[arg(short, long)]
    pub verbose: bool,
    /// Stop tracing after this long, as in 30s or 5m; the job keeps running
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Report a call that has not returned after this long, with the diagnosis so far
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = stall)]
    pub stall: Duration,
    /// Create this file once the probes are live
    #[arg(long, value_name = "FILE")]
    pub ready_file: Option<PathBuf>,
    /// Under sudo, run COMMAND as root instead of as the user who typed it
    #[arg(long, conflicts_with_all = ["pids", "cgroup", "all"])]
    pub as_root: bool,
    /// Also count posts and polls, and record each failed completion
    #[arg(long, help_heading = CALLS)]
    pub data_path: bool,
    /// Also trace kernel launches and copies
    #[arg(long, help_heading = CALLS)]
    pub launches: bool,
    /// Trace only these libraries
    #[arg(long, value_name = "LIBRARY", value_delimiter = ',', help_heading = CALLS)]
    pub library: Vec<Library>,
    /// Trace only these calls; `*` is a wildcard, as in 'ibv_*_qp'
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = CALLS)]
    pub calls: Vec<String>,
    /// Show only failures in the live view; the trace and the report still have every call
    #[arg(long, help_heading = CALLS)]
    pub failures: bool,
    /// The share of a thread's time that probes may take; above this, probes on polling calls are paused
    #[arg(long, value_name = "PERCENT|off", default_value = "2", value_parser = budget, help_heading = CALLS)]
    pub budget: Budget,
    #[command(flatten)]
    pub exports: export::LiveOptions,
    /// Start this command and trace it from its first call
    #[arg(last = true, value_name = "COMMAND")]
    pub job: Vec<OsString>,
    /// For `ibtrace top`: how the board is shown, which takes the place of the live view.
    #[arg(skip)]
    pub top: Option<top::Form>,
}

impl Trace {
    /// What `ibtrace WORDS` is given.
    pub fn parse(
        words: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> clap::error::Result<Self> {
        let parser = Self::augment_args(Command::new("ibtrace").no_binary_name(true));
        let words = words.into_iter().map(Into::into);
        Self::from_arg_matches(&parser.try_get_matches_from::<_, OsString>(words)?)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Library {
    #[value(alias = "libibverbs", alias = "ibverbs")]
    Verbs,
    #[value(alias = "libcuda")]
    Cuda,
    #[value(alias = "libnccl")]
    Nccl,
    #[value(alias = "libc")]
    Sockets,
}

/// A share from 0 to 1.
#[derive(Clone, Copy)]
pub struct Budget(pub Option<f64>);

fn budget(text: &str) -> Result<Budget, String> {
    match text.trim_end_matches('%').parse::<f64>() {
        _ if text == "off" => Ok(Budget(None)),
        Ok(percent) if percent > 0.0 && percent <= 100.0 => Ok(Budget(Some(percent / 100.0))),
        _ => Err("give a percentage above 0 and up to 100, such as 0.5, or `off`".into()),
    }
}

fn backlog(text: &str) -> Result<usize, String> {
    crate::output::ring::size(text).map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
}

pub fn stall(text: &str) -> Result<Duration, String> {
    let time = Some(duration(text)?).filter(|time| !time.is_zero());
    time.ok_or_else(|| "give a time above 0, such as 30s".into())
}
