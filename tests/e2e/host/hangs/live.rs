//! What is said and stored while a job stalls, and what becomes of it.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;
use support::{Process, Report, Scratch, Test, ibtrace, wait_until};

use super::ranks::{self, NEEDS, ODD, POLLING, STALL, Variables, expect};
use crate::host::{
    PROBES,
    job::{self, TRACE},
    steps::watch,
};

const SO_FAR: &str = "so far, straggler-rank";

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("a_slow_step_is_no_hang", NEEDS, slow_step),
        Test::new("a_stall_outlasts_its_tracer", NEEDS, tracer_killed),
        Test::new("a_watchdog_ends_the_job", NEEDS, watchdog),
        Test::new("an_attach_to_a_hung_job", NEEDS, late_attach),
        Test::new("a_stall_beside_a_busy_thread", PROBES, beside_a_busy_thread),
        Test::new("a_stall_of_no_time_is_refused", &[], |scratch| {
            let run = scratch.run("live", ibtrace().args(["--stall", "0", "-p", "1"]))?;
            ensure!(run.expect_code(2)?.stderr.contains("above 0"));
            Ok(())
        }),
    ]
}

fn launch(scratch: &Scratch, case: &str, variables: Variables) -> Result<Process> {
    let mut job = ranks::job(case, 0..4, 4);
    let mut traced = job::traced(&STALL, job.envs(variables.iter().copied()));
    let mut tracer = scratch.spawn("live", &mut traced)?;
    tracer.send("\n")?;
    Ok(tracer)
}

fn wait_for_status(scratch: &Scratch, words: &str) -> Result<()> {
    let said = || Ok(fs::read_to_string(scratch.path("live.stderr"))?.contains(words));
    wait_until(&format!("ibtrace to say {words:?}"), said)
}

fn stalled_calls(scratch: &Scratch) -> Result<Vec<Value>> {
    let trace = job::trace(scratch)?;
    let stalls = trace.of_type("stall");
    Ok(stalls.map(|stall| stall["call"]["name"].clone()).collect())
}

fn slow_step(scratch: &Scratch) -> Result<()> {
    let mut tracer = launch(scratch, "slow", &[])?;
    wait_for_status(scratch, SO_FAR)?;
    let is_sent = || Ok(fs::read_to_string(scratch.path(TRACE))?.contains(r#""provisional":true"#));
    wait_until("a provisional finding", is_sent)?;
    tracer.send("\n")?;
    let live = tracer.wait()?.expect_code(0)?;
    let trace = job::trace(scratch)?;
    let first = |kind| trace.of_type(kind).next().cloned().unwrap_or_default();
    let resolved = trace
        .of_type("resolved")
        .last()
        .cloned()
        .unwrap_or_default();
    assert_eq!(resolved["reason"], "continued");
    assert_eq!(resolved["rule"], "straggler-rank");
    assert_eq!(first("finding")["effect"], "hang");
    ensure!(stalled_calls(scratch)?.contains(&"cuStreamSynchronize".into()));
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    // The rank is late for each later step too.
    let told = report.findings().iter();
    let told = Vec::from_iter(told.map(|it| (it["rule"].as_str(), it["ranks"][0].as_u64())));
    assert_eq!(
        told,
        [(Some("slow-rank"), Some(ODD.into()))],
        "{}",
        report.text
    );
    ensure!(live.stderr.ends_with(&report.text), "{live}");

    let traffic = &report.json["communicators"][0];
    let all_reduces = &traffic["operations"][0];
    assert_eq!(all_reduces["calls"], 36);
    assert_eq!(all_reduces["bytes"], 36 * 1024);
    assert_eq!(traffic["last"][0]["rank"], ODD, "{}", report.text);
    ensure!(
        report.text.contains("36 all-reduce of 1 KiB"),
        "{}",
        report.text
    );
    Ok(())
}

fn tracer_killed(scratch: &Scratch) -> Result<()> {
    let mut tracer = launch(scratch, "straggler", POLLING)?;
    let expected = expect("straggler-rank", &[ODD], &["3 ranks wait in all-reduce 6"]);
    let trace = scratch.path(TRACE);
    ranks::wait_for_report(scratch, &trace, |report| Ok(expected.is_met_by(report)))?;
    wait_for_status(scratch, SO_FAR)?;
    tracer.signal(libc::SIGKILL)?;
    tracer.wait()?;
    ensure!(stalled_calls(scratch)?.contains(&"cuEventQuery".into()));
    expected.check(&Report::of(scratch, &trace)?)
}

fn beside_a_busy_thread(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    job::link(scratch, "busy.c", "busy", &["-pthread"])?;
    let mut job = job::start(scratch, "job", &mut job::command("./busy"))?;
    let _tracer = watch(
        scratch,
        &["--quiet", "--stall=1s", "-p", &job.pid().to_string()],
    )?;
    job.send("\n")?;
    wait_for_status(scratch, "in cuStreamSynchronize")
}

/// The abort makes the events finish, and the ranks that waited are the first to die.
fn watchdog(scratch: &Scratch) -> Result<()> {
    let _tracer = launch(scratch, "straggler", &[("TIMEOUT", "5")])?;
    let trace = scratch.path(TRACE);
    ranks::wait_for_report(scratch, &trace, |report| {
        let processes = report["processes"].as_array().into_iter().flatten();
        let ended = processes.filter(|it| it["rank"].is_u64() && it["exit"].is_object());
        Ok(ended.count() == 3)
    })?;
    ensure!(!job::trace(scratch)?.calls_to("ncclCommAbort").is_empty());
    expect("straggler-rank", &[ODD], &["all-reduce 6"]).check(&Report::of(scratch, &trace)?)
}

fn late_attach(scratch: &Scratch) -> Result<()> {
    let job = ranks::hang(scratch, &mut ranks::job("straggler", 0..4, 4), 4)?;
    let mut tracer = job::attach(scratch, &job, &STALL)?;
    wait_for_status(scratch, SO_FAR)?;
    tracer.signal(libc::SIGTERM)?;
    tracer.wait()?.expect_code(1)?;
    let expected = expect("straggler-rank", &[ODD], &["load_batch", "all-reduce 6"]);
    expected.check(&Report::of(scratch, &scratch.path(TRACE))?)
}
