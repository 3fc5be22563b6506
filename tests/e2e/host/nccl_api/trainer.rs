//! The programs that run the engine: trainer.c, and `ibtrace reference`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use support::{Need, Scratch, engine_library, ibtrace_path, lab, source};

use crate::host::gpu::{GPU, cuda_headers};
use crate::host::job;

pub const NEEDS: &[Need] = &[GPU, Need::Program("cc"), Need::Lab("include/nccl.h")];
pub const TRACED_NEEDS: &[Need] = &[Need::Root, NEEDS[0], NEEDS[1], NEEDS[2]];

/// Gives the commands below one stand-in GPU, whose memory faults if the host touches it.
pub fn use_gpu(scratch: &Scratch) -> Result<()> {
    fs::copy(lab("gpu/libcuda.so.1"), scratch.path("libcuda.so.1"))?;
    Ok(())
}

/// Builds `./trainer`, with the engine and the stand-in GPU.
pub fn build(scratch: &Scratch) -> Result<()> {
    use_gpu(scratch)?;
    let [ours, nccl] = [source("fixtures/include"), lab("include")]
        .map(|folder| format!("-I{}", folder.display()));
    let (cuda, engine) = (cuda_headers(), engine_library().display().to_string());
    let flags: [&str; _] = [&ours, &nccl, &cuda, &engine, "libcuda.so.1", "-pthread"];
    scratch.compile("trainer.c", "trainer", &flags)?;
    Ok(())
}

/// A command whose engine uses TCP on loopback, and a GPU only if it is the stand-in.
pub fn command(scratch: &Scratch, program: impl AsRef<Path>) -> Command {
    let mut command = job::command(program);
    command.env("NCCL_IB_DISABLE", "1");
    if scratch.path("libcuda.so.1").exists() {
        command
            .env("LD_LIBRARY_PATH", scratch.path(""))
            .envs([("STANDIN_GPUS", "1"), ("STANDIN_GUARD", "1")])
            .env_remove("CUDA_VISIBLE_DEVICES");
    } else {
        command.env("IBTRACE_CUDA", "0");
    }
    command
}

pub fn rank(scratch: &Scratch, scenario: &str, rank: usize, ranks: usize) -> Command {
    let mut trainer = command(scratch, "./trainer");
    trainer.args([scenario, &rank.to_string(), &ranks.to_string()]);
    trainer
}

/// `ibtrace reference`, with these words after it.
pub fn reference(scratch: &Scratch, flags: &str) -> Command {
    let mut reference = command(scratch, ibtrace_path());
    reference.arg("reference").args(flags.split_whitespace());
    reference
}
