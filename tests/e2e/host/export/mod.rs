//! Exports, each read by its real consumer.

mod chrome;
mod collector;
mod files;
mod otlp;
pub mod prometheus;
mod scrape;
mod sql;

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use support::{Need, Process, Scratch, Test, Trace, ibtrace, lab, source, wait_until};

use super::group;
use super::job::TRACE;

const PYTHON: Need = Need::Lab("python");
/// A name with which a process could break out of a string, a label or a terminal's line.
const HOSTILE: &str = "a\"b\\c\nd\x1b[2J\u{9b}1m\u{202e}'";

pub fn tests() -> Vec<Test> {
    let groups = [
        group("files", files::tests()),
        group("chrome", chrome::tests()),
        group("otlp", otlp::tests()),
        group("collector", collector::tests()),
        group("prometheus", scrape::tests()),
        group("sql", sql::tests()),
    ];
    groups.into_iter().flatten().collect()
}

/// Copies a trace of a case of the lab to `HOST.jsonl`, as if it came from that host and Slurm job.
fn recorded(scratch: &Scratch, case: &str, host: &str, job: &str) -> Result<Trace> {
    let mut trace = Trace::read(&source(&format!("fixtures/export/{case}.jsonl")))?;
    for record in &mut trace.records {
        match text(&record["type"]) {
            "header" => record["host"] = host.into(),
            "process" => record["env"]["SLURM_JOB_ID"] = job.into(),
            _ => {}
        }
    }
    store(scratch, &format!("{host}.jsonl"), &trace)?;
    Ok(trace)
}

fn store(scratch: &Scratch, name: &str, trace: &Trace) -> Result<()> {
    let lines = trace.records.iter().map(|record| format!("{record}\n"));
    Ok(fs::write(scratch.path(name), lines.collect::<String>())?)
}

/// Runs `ibtrace export --format FORMAT ARGUMENTS`, which leaves its output in `FORMAT.stdout`.
fn export(scratch: &Scratch, format: &str, arguments: &[&str]) -> Result<String> {
    let mut command = ibtrace();
    command.args(["export", "--format", format]).args(arguments);
    Ok(scratch.run(format, &mut command)?.expect_code(0)?.stdout)
}

/// Lets a shell's child that waits for its input go on, once it is the `count`-th to have been probed.
fn release(scratch: &Scratch, tracer: &mut Process, count: usize) -> Result<()> {
    wait_until("the probes", || {
        let lines = fs::read_to_string(scratch.path(TRACE)).unwrap_or_default();
        Ok(lines.matches(r#""family":"cuda""#).count() >= count)
    })?;
    tracer.send("\n")
}

fn python(script: &str) -> Command {
    let mut python = Command::new("python3");
    python.arg(source("fixtures/export").join(script));
    python.env("PYTHONPATH", lab("python"));
    python
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
