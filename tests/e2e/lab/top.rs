//! `ibtrace top --all`, with two jobs on a real port.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Scratch, Test, ibtrace, lab, source};

use super::{FAULTS, GUEST};
use crate::host::top::wait_for_board;

/// Soft-RoCE's bytes are those of the dummy interface beneath it, which its own loopback does not pass.
const TRAFFIC: &str = "while printf %1000s >/dev/udp/192.0.2.2/9; do sleep 0.2; done";

pub fn tests() -> Vec<Test> {
    vec![Test::new(
        "top::two_jobs_and_their_port",
        &[GUEST, FAULTS],
        two_jobs,
    )]
}

fn two_jobs(scratch: &Scratch) -> Result<()> {
    let mut top = scratch.spawn("top", ibtrace().args(["top", "--all", "--json"]))?;
    wait_for_board(scratch, |it| it["jobs"] == json!([]))?;
    let (mut pair, mut idle) = (Command::new("nice"), Command::new(lab("bin/faults")));
    idle.arg("wait_then_send").env("SLURM_JOB_ID", "18");
    let mut other = scratch.spawn("idle", &mut idle)?;
    pair.arg(source("lab/pair")).env("SLURM_JOB_ID", "17");
    let _busy = scratch.spawn(
        "busy",
        pair.args(["ibv_rc_pingpong", "-e", "-n", "100000000"]),
    )?;
    let traffic = scratch.spawn("traffic", Command::new("bash").args(["-c", TRAFFIC]))?;
    let rows = |board: &Value, job: &str| {
        let ranks = board["ranks"].as_array().into_iter().flatten();
        ranks.filter(|it| it["job"] == job).count()
    };
    let sent = |board: &Value| board["ports"][0]["sent_bytes_per_second"].as_f64();
    let board = wait_for_board(scratch, |it| {
        (rows(it, "slurm-17"), rows(it, "slurm-18")) == (2, 1) && sent(it) > Some(500.0)
    })?;
    let ports = board["ports"].as_array().into_iter().flatten();
    let ports = Value::from_iter(ports.map(|it| json!([it["device"], it["port"], it["state"]])));
    assert_eq!(ports, json!([["rxe0", 1, "ACTIVE"]]));
    // They do not use NCCL.
    ensure!(
        board["ranks"][0]["collectives_per_second"].is_null(),
        "{board:#}"
    );

    other.wait()?.expect_code(0)?;
    wait_for_board(scratch, |it| {
        (rows(it, "slurm-17"), rows(it, "slurm-18")) == (2, 0)
    })?;
    drop(traffic);
    wait_for_board(scratch, |it| sent(it) == Some(0.0))?;
    top.signal(libc::SIGINT)?;
    let said = top.wait()?.stderr;
    ensure!(
        said.contains("slurm-17") && said.contains("slurm-18"),
        "{said}"
    );
    Ok(())
}
