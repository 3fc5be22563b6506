//! The lives of streams, events and communicators, as the report tells them.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use support::{Report, Scratch, Test, Trace};

use super::trainer::{self, TRACED_NEEDS};
use crate::host::job::{self, TRACE};

/// A scenario of trainer.c, the rule that it must meet, and the guilty call.
const MISTAKES: [(&str, &str, &str); 5] = [
    ("stream-after-destroy", "use-after-destroy", "cuEventRecord"),
    ("event-after-destroy", "use-after-destroy", "cuEventRecord"),
    (
        "communicator-after-destroy",
        "use-after-destroy",
        "ncclAllReduce",
    ),
    ("open-group", "group-never-ended", "ncclGroupStart"),
    ("empty-grid", "unexplained-failure", "cuLaunchKernel"),
];
const UNKNOWN_ERROR: u32 = 999;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new("healthy_ranks_follow_the_plan", TRACED_NEEDS, healthy),
        Test::new("each_spoiled_step_is_named", TRACED_NEEDS, spoil_each_step),
        Test::new("a_kernel_that_faults_later", TRACED_NEEDS, late_fault),
    ];
    tests.extend(MISTAKES.map(|(scenario, rule, call)| {
        Test::new(scenario.replace('-', "_"), TRACED_NEEDS, move |scratch| {
            trainer::build(scratch)?;
            let (_, report) = explain(scratch, &trainer::rank(scratch, scenario, 0, 1))?;
            report.expect_verdict("diverged")?;
            let [finding] = report.findings() else {
                anyhow::bail!("expected one finding:\n{}", report.text);
            };
            ensure!(
                finding["rule"] == rule && finding["call"]["name"] == call,
                "{}",
                report.text
            );
            Ok(())
        })
    }));
    tests
}

fn explain(scratch: &Scratch, job: &Command) -> Result<(Trace, Report)> {
    scratch.run("live", &mut job::traced(&["--launches"], job))?;
    Ok((
        job::trace(scratch)?,
        Report::of(scratch, &scratch.path(TRACE))?,
    ))
}

fn name(call: &Value) -> &str {
    call["name"].as_str().unwrap_or_default()
}

/// The driver's calls that a process made inside NCCL's, with a run of polls as one.
fn engine_steps<'a>(trace: &'a Trace, pid: &Value) -> Vec<&'a Value> {
    let mut calls: Vec<_> = trace.calls().filter(|call| call["pid"] == *pid).collect();
    calls.retain(|call| name(call).starts_with("cu") && call["within"].is_string());
    calls.dedup_by(|a, b| [a, b].iter().all(|call| name(call) == "cuStreamQuery"));
    calls
}

fn planned(scratch: &Scratch) -> Result<Vec<String>> {
    let run = scratch.run(
        "plan",
        &mut trainer::reference(scratch, "--print-plan --json"),
    )?;
    let plan: Value = serde_json::from_str(&run.expect_code(0)?.stdout)?;
    let steps = plan["steps"].as_array().context("the plan has no steps")?;
    let calls = steps
        .iter()
        .filter(|step| step["library"] == "cuda")
        .filter_map(|step| step["call"].as_str());
    Ok(calls.map(String::from).collect())
}

/// Each rank is traced in turn, as the command itself: a shell's child could outrun its probes.
fn healthy(scratch: &Scratch) -> Result<()> {
    trainer::build(scratch)?;
    let plan = planned(scratch)?;
    for rank in 0..2 {
        let mut peer = scratch.spawn("peer", &mut trainer::rank(scratch, "train", 1 - rank, 2))?;
        let (trace, report) = explain(scratch, &trainer::rank(scratch, "train", rank, 2))?;
        peer.wait()?.expect_code(0)?;
        report.expect_verdict("healthy")?;
        let steps = engine_steps(&trace, &job::only(&trace, "ncclCommInitRank")?["pid"]);
        assert_eq!(steps.into_iter().map(name).collect::<Vec<_>>(), plan);
        std::fs::remove_file(scratch.path("id"))?;
    }
    Ok(())
}

fn spoil_each_step(scratch: &Scratch) -> Result<()> {
    trainer::build(scratch)?;
    let train = || trainer::rank(scratch, "train", 0, 1);
    let (healthy, _) = explain(scratch, &train())?;
    let steps = engine_steps(&healthy, &job::only(&healthy, "ncclCommInitRank")?["pid"]);
    assert_eq!(steps.len(), planned(scratch)?.len());
    for step in steps {
        let same = healthy.calls_to(name(step));
        let nth = same.iter().take_while(|call| **call != step).count();
        let switch = format!("{}:{UNKNOWN_ERROR}:{}", name(step), nth + 1);
        let (trace, report) = explain(scratch, train().env("STANDIN_FAIL", &switch))?;
        let spoiled = trace.calls_to(name(step))[nth];
        assert_eq!(spoiled["error"]["code"], UNKNOWN_ERROR, "{switch}");
        let is_it = |finding: &Value| {
            ["name", "time"]
                .iter()
                .all(|key| finding["call"][key] == spoiled[key])
        };
        ensure!(
            matches!(report.findings(), [finding] if is_it(finding)),
            "{switch}:\n{}",
            report.text
        );
    }
    Ok(())
}

/// The launch itself succeeds, so the first call to learn of the fault is the one to name.
fn late_fault(scratch: &Scratch) -> Result<()> {
    trainer::build(scratch)?;
    let (_, report) = explain(
        scratch,
        trainer::rank(scratch, "train", 0, 1).env("STANDIN_FAULT", "3:719"),
    )?;
    report.expect_verdict("diverged")?;
    let call = &report.findings()[0]["call"];
    ensure!(
        call["name"] == "cuStreamSynchronize"
            && call["error"]["name"] == "CUDA_ERROR_LAUNCH_FAILED",
        "{}",
        report.text
    );
    Ok(())
}
