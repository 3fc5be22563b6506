//! How long a snapshot of a hung PyTorch job takes.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use super::Options;
use super::attach::{prepare, summary};
use super::pytorch::{self, RANKS};
use crate::command::Running;
use crate::lab::gpu;
use crate::tracer;

const THREADS: usize = 60;
const TARGET: Duration = Duration::from_secs(3);

pub fn run(options: &Options) -> Result<()> {
    gpu::provide()?;
    gpu::provide_pytorch(gpu::PYTORCH)?;
    let Some((ibtrace, lab)) = prepare("snapshot", options)? else {
        return Ok(());
    };
    let scratch = tempfile::tempdir()?;
    let ranks = pytorch::start("hung_rank.py", THREADS, scratch.path(), &lab)?;
    let once = |_| measure(&ibtrace, &ranks, scratch.path());
    // The ranks say that they wait just before they do.
    let _ = once(0);
    let times = (0..options.runs).map(once).collect::<Result<_>>()?;
    println!(
        "{} runs on {RANKS} ranks of PyTorch on NCCL, with {THREADS} threads each",
        options.runs
    );
    summary("snapshot", times, TARGET);
    Ok(())
}

/// From the start to the exit. The limit is lifted, so that it is the whole work that is timed.
fn measure(ibtrace: &Path, ranks: &[Running], scratch: &Path) -> Result<Duration> {
    let trace = scratch.join("trace.jsonl");
    let pids = ranks.iter().map(|rank| rank.0.id()).join(",");
    let start = Instant::now();
    let run =
        cmd!("{ibtrace} snapshot --timeout 60s --json --pid {pids} --output {trace}").output()?;
    let time = start.elapsed();

    let complaint = String::from_utf8_lossy(&run.stderr);
    let records =
        tracer::records(&trace).with_context(|| format!("ibtrace failed: {complaint}"))?;
    let count = |wanted: fn(&Value) -> bool| records.iter().filter(|it| wanted(it)).count();
    let stacks = count(|it| it["type"] == "thread" && it["stack"][1].is_object());
    let counted = count(|it| it["type"] == "communicator" && it["launched"].is_object());
    let report: Value = serde_json::from_slice(&run.stdout)?;
    let named = &report["findings"][0]["ranks"];
    ensure!(
        stacks >= RANKS * THREADS && counted == RANKS && *named == json!([RANKS - 1]),
        "the run does not count: it has {stacks} stacks and {counted} communicators, and names {named}"
    );
    Ok(time)
}
