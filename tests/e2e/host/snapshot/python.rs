//! Python stacks, against what the interpreter itself says of them.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use support::{Need, Scratch, Test, lab, source};

use super::shot::{Shot, functions};
use crate::host::job;

const PYTHON: &[Need] = &[Need::Root, Need::Program("python3")];
const OTHERS: [&str; 9] = [
    "python-3.8",
    "python-3.9",
    "python-3.10",
    "python-3.11",
    "python-3.12",
    "python-3.13",
    "python-3.13t",
    "python-3.14",
    "python-3.14t",
];

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new("blocked_and_spinning", PYTHON, |scratch| {
            stacks(scratch, job::command("python3"), &[])
        }),
        Test::new("after_a_fork", PYTHON, |scratch| {
            stacks(scratch, job::command("python3"), &["fork"])
        }),
        Test::new("in_a_container", PYTHON, |scratch| {
            stacks(scratch, contained("python3"), &[])
        }),
    ];
    tests.extend(OTHERS.map(|folder| {
        let test = Test::new(folder, &[Need::Root, Need::Lab(folder)], move |scratch| {
            let python = lab(folder).join("bin/python3");
            stacks(scratch, contained(&python.to_string_lossy()), &["fork"])
        });
        test.only_in_full()
    }));
    tests
}

/// With ids, mounts, users and a network of its own.
fn contained(python: &str) -> Command {
    let mut unshare = job::command("unshare");
    unshare.args([
        "--map-root-user",
        "--pid",
        "--fork",
        "--mount-proc",
        "--net",
        python,
    ]);
    unshare
}

fn rows(thread: &Value) -> Vec<Value> {
    let frames = thread["python"].as_array().into_iter().flatten();
    frames
        .map(|it| json!([it["function"], it["file"], it["line"]]))
        .collect()
}

fn stacks(scratch: &Scratch, mut python: Command, words: &[&str]) -> Result<()> {
    python.arg(source("fixtures/stuck.py")).args(words);
    let job = job::start(scratch, "job", &mut python)?;
    let printed = fs::read_to_string(scratch.path("job.stdout"))?;
    let stated: Value = serde_json::from_str(printed.lines().next().context("no output")?)?;
    let shot = Shot::of(scratch, &[&job])?;
    let thread = |function: &str| {
        let mut threads = shot.trace.of_type("thread");
        let found = threads.find(|it| it["python"][0]["function"] == function);
        found.with_context(|| format!("no thread is in {function}: {}", shot.run))
    };

    let blocked = thread("batches")?;
    assert_eq!(json!(rows(blocked)), stated["blocked"]);
    ensure!(functions(&blocked["python"]).starts_with(&["batches", "größe", "far"]));
    let spinning = thread("spin")?;
    let callers = stated["spinning"].as_array().context("no stack")?;
    assert_eq!(rows(spinning)[1..], callers[1..]);
    for thread in [blocked, spinning] {
        ensure!(functions(&thread["stack"]).len() > 3, "{thread}");
    }
    let is_main = |it: &&Value| it["pid"] == blocked["pid"] && it["tid"] == it["pid"];
    let main = shot
        .trace
        .of_type("thread")
        .find(is_main)
        .context("no main thread")?;
    assert_eq!(functions(&main["python"]), ["main", "<module>"]);
    Ok(())
}
