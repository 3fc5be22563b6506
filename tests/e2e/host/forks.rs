//! A rank whose data loader forks short workers, each with all its libraries.

use std::fs;
use std::process::Command;

use anyhow::Result;
use support::{Need, Report, Scratch, Test, lab, wait_until};

use super::PROBES;
use super::job::{self, STANDIN, TRACE, caller, only};

const NCCL: &str = "2.27.5";

pub fn tests() -> Vec<Test> {
    vec![
        take_few_links(),
        Test::new("child_is_shed", PROBES, child_is_shed),
    ]
}

fn rank() -> Command {
    let libraries = ["cuda/libcuda.so.1", &format!("nccl/{NCCL}/libnccl.so.2")].map(lab);
    let mut rank = caller(&[]);
    rank.args(libraries.map(|file| format!("load {}", file.display())));
    rank
}

/// The links that `pid` holds.
fn links(pid: u32) -> Result<usize> {
    let files = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let targets = files.filter_map(|file| fs::read_link(file.path()).ok());
    Ok(targets
        .filter(|it| it.to_string_lossy().contains("bpf_link"))
        .count())
}

/// The time that ibtrace takes to exit goes with the links that a child has taken.
pub fn take_few_links() -> Test {
    let needs = [PROBES, &[Need::Libcuda, Need::Nccl(NCCL)]].concat();
    Test::new("take_few_links", &needs, few_links)
}

fn few_links(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let mut rank = rank();
    rank.args([
        "workers 4",
        "wait",
        "fork",
        "getpid",
        "wait",
        "ncclGroupStart",
        "ncclGroupEnd",
    ]);
    let mut tracer = job::start(scratch, "live", &mut job::traced(&[], &rank))?;
    let before = links(tracer.pid())?;
    tracer.send("\n")?;
    tracer.wait_for_output("getpid")?;
    wait_until("the child's record", || {
        let text = fs::read_to_string(scratch.path(TRACE))?;
        Ok(text.matches(r#""family":"nccl""#).count() == 6)
    })?;
    let after = links(tracer.pid())?;
    assert!(
        after <= before + (before / 10).max(12),
        "{before} links, and then {after}"
    );
    tracer.wait()?.expect_code(0)?;
    let trace = job::trace(scratch)?;
    assert_eq!(only(&trace, "ncclGroupStart")?["ret"], 0);
    assert_eq!(only(&trace, "ncclGroupEnd")?["ret"], 0);
    Report::of(scratch, &scratch.path(TRACE))?.expect_verdict("healthy")
}

/// A child's probes share their links, until one of them has to go.
fn child_is_shed(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let polls = std::iter::repeat_n("cuEventQuery", 20_000);
    let mut job = caller(&[STANDIN, "fork"]);
    job.args(polls).args(["wait", "cuInit 7"]);
    let mut tracer = job::start(
        scratch,
        "live",
        &mut job::traced(&["--budget", "0.01%"], &job),
    )?;
    wait_until("the probe to be shed", || {
        Ok(fs::read_to_string(scratch.path("live.stderr"))?.contains("too often"))
    })?;
    tracer.wait()?.expect_code(0)?;
    assert_eq!(only(&job::trace(scratch)?, "cuInit")?["ret"], 0);
    Ok(())
}
