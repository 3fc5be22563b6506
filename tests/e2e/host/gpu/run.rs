//! One traced run of a job of tests/lab/gpu.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Finished, Report, Scratch, Trace, ibtrace_path, source};

use crate::host::job::{self, TRACE};

pub const NODES: [&str; 2] = ["node0", "node1"];

pub struct Run {
    pub job: Finished,
    /// Those of all hosts together.
    pub trace: Trace,
    pub report: Report,
}

/// The seconds that only a hang will outlast. In the guest, importing PyTorch takes minutes.
fn limit() -> u64 {
    match Path::new("/run/guest").exists() {
        true => 900,
        false => 190,
    }
}

/// A launcher of tests/lab/gpu.
pub fn launcher(script: &str, words: &[&str]) -> Command {
    let mut launcher = job::command(source("lab/gpu").join(script));
    launcher.args(words).env("LIMIT", limit().to_string());
    launcher.env_remove("CUDA_VISIBLE_DEVICES");
    launcher
}

impl Run {
    /// Traces a job that must succeed.
    pub fn on_one_host(scratch: &Scratch, job: &Command) -> Result<Self> {
        Self::of(scratch, job::launch(scratch, job)?.0)
    }

    /// The same for a command of `two-nodes`. Each node has an ibtrace of its own.
    pub fn on_two_nodes(scratch: &Scratch, job: &mut Command) -> Result<Self> {
        // Under emulation, a rank can take longer than the default to connect.
        let stall = format!("{}s", limit());
        let options = ["--quiet", "--stall", &stall, "-o", "%h.jsonl", "--"];
        let mut job = scratch.spawn("live", job.arg(ibtrace_path()).args(options))?;
        let job = job.wait_at_most(Duration::from_secs(limit() + 10))?;
        let job = job.expect_code(0)?;
        let [first, second] = NODES.map(|node| fs::read(scratch.path(&format!("{node}.jsonl"))));
        fs::write(scratch.path(TRACE), [first?, second?].concat())?;
        Self::of(scratch, job)
    }

    pub fn of(scratch: &Scratch, job: Finished) -> Result<Self> {
        let report = Report::of(scratch, &scratch.path(TRACE))?;
        let trace = job::trace(scratch)?;
        Ok(Self { job, trace, report })
    }

    /// Fails unless each rank printed this line, and none met a function that the stand-in lacks.
    pub fn expect_all_say(&self, ranks: u64, words: &str) -> Result<()> {
        let said = |rank| self.job.stdout.contains(&format!("rank {rank}: {words}\n"));
        let is_clean = !self.job.stdout.contains("wrong") && !self.job.stderr.contains("stand-in:");
        ensure!((0..ranks).all(said) && is_clean, "{}", self.job);
        Ok(())
    }

    /// The calls of one rank, which is told by its variable and not by ibtrace's opinion.
    pub fn calls_of(&self, rank: u64) -> impl Iterator<Item = &Value> {
        let (processes, rank) = (self.trace.of_type("process"), rank.to_string());
        let own = processes.filter(|process| process["env"]["RANK"].as_str() == Some(&rank));
        let pids: Vec<_> = own.map(|process| &process["pid"]).collect();
        let calls = self.trace.calls();
        calls.filter(move |call| pids.contains(&&call["pid"]))
    }

    /// The file names of the libraries of one family, each with its version.
    pub fn libraries(&self, family: &str) -> Vec<(&str, &str)> {
        let libraries = self.trace.of_type("library");
        let mut found: Vec<_> = libraries
            .filter(|library| library["family"] == family)
            .map(|library| (text(&library["path"]), text(&library["version"])))
            .map(|(path, version)| (path.rsplit('/').next().unwrap_or(path), version))
            .collect();
        found.sort();
        found.dedup();
        found
    }

    /// Each rank's host, as the report has it.
    pub fn hosts(&self) -> Vec<&str> {
        let processes = self.report.json["processes"].as_array().into_iter();
        let mut ranks: Vec<_> = processes
            .flatten()
            .filter_map(|process| Some((process["rank"].as_u64()?, text(&process["host"]))))
            .collect();
        ranks.sort();
        ranks.into_iter().map(|(_, host)| host).collect()
    }

    /// The report's communicators: each one's `ranks`, whether it `is_split`, and for each kind of
    /// operation the calls and their bytes.
    pub fn communicators(&self) -> Value {
        let summary = |communicator: &Value| {
            let mut summary = json!({
                "ranks": communicator["ranks"],
                "is_split": text(&communicator["name"]).contains('/'),
            });
            for operation in communicator["operations"].as_array().into_iter().flatten() {
                summary[text(&operation["kind"])] = json!([operation["calls"], operation["bytes"]]);
            }
            summary
        };
        let communicators = self.report.json["communicators"].as_array().into_iter();
        communicators.flatten().map(summary).collect()
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
