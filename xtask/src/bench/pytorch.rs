//! A job of real PyTorch on the stand-in GPU.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::command::Running;
use crate::lab::gpu;
use crate::paths;

pub const RANKS: usize = 8;

/// Returns once each rank of `tests/fixtures/SCRIPT STORE_FILE ARGUMENT` has printed "waiting".
pub fn start(
    script: &str,
    argument: impl ToString,
    scratch: &Path,
    lab: &Path,
) -> Result<Vec<Running>> {
    let start = |rank: usize| {
        let (root, argument) = (paths::root(), argument.to_string());
        cmd!(
            "{root}/tests/lab/gpu/with-gpus python3 {root}/tests/fixtures/{script} {scratch}/store {argument}"
        )
        .envs([
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", RANKS.to_string()),
        ])
        .env("IBTRACE_LAB", lab)
        .envs([("TORCH", gpu::PYTORCH), ("NCCL_RAS_ADDR", "127.0.0.1:0")])
        .stdout(Stdio::piped())
        .spawn()
        .map(Running)
        .context("cannot start the lab's PyTorch")
    };
    let mut ranks = (0..RANKS).map(start).collect::<Result<Vec<_>>>()?;
    for rank in &mut ranks {
        let output = BufReader::new(rank.0.stdout.as_mut().context("no pipe")?);
        let waits = output
            .lines()
            .map_while(Result::ok)
            .any(|line| line.ends_with("waiting"));
        ensure!(waits, "a rank did not start");
    }
    Ok(ranks)
}
