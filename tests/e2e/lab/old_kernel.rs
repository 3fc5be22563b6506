//! Classic links take long to remove: recording ends first, and the wait is explained.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use support::{OldKernel, Scratch, Test, Trace, wait_until};

use super::ring::Ring;
use super::run::Run;
use super::tracer::Tracer;
use super::{GUEST, NCCL, RING};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new("slow_detach", &[GUEST, RING, NCCL], slow_detach),
        Test::new(
            "exits_before_links_are_closed",
            &[GUEST, RING, NCCL],
            exits_first,
        ),
    ];
    tests.map(|test| test.on_old_kernel(OldKernel::Only)).into()
}

/// The processes that are closing links.
fn removers() -> Result<HashSet<PathBuf>> {
    let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    let is_remover = |process: &PathBuf| {
        fs::read(process.join("cmdline")).is_ok_and(|it| it == b"ibtrace-remove-probes\0")
    };
    Ok(processes.filter(is_remover).collect())
}

/// Once the job has ended, its hundreds of links are in nobody's way.
fn exits_first(scratch: &Scratch) -> Result<()> {
    let earlier = removers()?;
    let run = Run::case(scratch, "healthy-2.20.5", &[])?;
    ensure!(
        !removers()?.is_subset(&earlier),
        "ibtrace waited for its links"
    );
    run.expect_healthy()
}

/// The ranks call all the time, so a trace that still recorded would grow.
fn slow_detach(scratch: &Scratch) -> Result<()> {
    let ring = Ring::start(scratch)?;
    let options = ["--data-path", "--budget", "off"];
    let tracer = Tracer::attach(scratch, &ring.ranks.each_ref(), &options)?;
    tracer.wait_for_call(&ring.ranks[0], "ibv_poll_cq")?;
    tracer.process.signal(libc::SIGINT)?;
    wait_until("word of the probes that are left", || {
        let said = fs::read_to_string(scratch.path("live.stderr"))?;
        Ok(said.contains("probes are left to remove"))
    })?;
    let early = Trace::read(&tracer.trace())?.records;
    let last = early.last().map(|record| &record["type"]);
    ensure!(
        last.is_some_and(|kind| kind == "end"),
        "it ends in {last:?}"
    );

    let run = tracer.finish()?;
    ensure!(run.trace.records == early, "the trace grew after its end");
    ensure!(run.report.findings().is_empty(), "{}", run.report.text);
    Ok(())
}
