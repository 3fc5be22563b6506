//! The reference command, the engine's NCCL API, and CUDA streams.

use anyhow::{Result, ensure};
use support::{OldKernel, Scratch, Test, ibtrace};

use super::GUEST;
use super::run::Run;
use crate::host::gpu::GPU;

pub fn tests() -> Vec<Test> {
    let needs = [GUEST, GPU];
    let test = Test::new("nccl_api::streams_over_verbs", &needs, streams_over_verbs);
    vec![test.on_old_kernel(OldKernel::Never)]
}

/// All three layers at once: NCCL's API, the stand-in driver's streams, and real queue pairs.
fn streams_over_verbs(scratch: &Scratch) -> Result<()> {
    let mut job = std::process::Command::new("env");
    job.args([
        "LD_LIBRARY_PATH=/run/lab/gpu",
        "STANDIN_GPUS=1",
        "STANDIN_GUARD=1",
    ]);
    job.arg(ibtrace().get_program());
    job.args("reference --count 70000 -n 1 --collective all_reduce,sendrecv".split(' '));
    let run = Run::job_with(scratch, &["--launches"], &job)?;
    run.expect_healthy()?;
    let ranks = run
        .live
        .stdout
        .lines()
        .filter(|line| line.contains("rxe0") && line.ends_with("GPU 0"));
    ensure!(ranks.count() == 2, "{}", run.live);
    let counts = run.trace.counts();
    let groups = ["ncclAllReduce", "ncclAllGather", "ncclGroupEnd"].map(|name| counts[name]);
    assert_eq!(counts["cuLaunchHostFunc"], groups.iter().sum::<usize>());
    Ok(())
}
