//! The reference engine over verbs. `programs.rs` holds its trace to the plan.

mod rails;

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Finished, Need, OldKernel, Scratch, Test, ibtrace, ibtrace_path};

use super::GUEST;
use super::run::Run;
use crate::host::engine::properties::{self, CASES};

pub fn tests() -> Vec<Test> {
    let compiler = [GUEST, properties::NEEDS[0], properties::NEEDS[1]];
    let limits = [GUEST, Need::Program("prlimit"), Need::Program("setpriv")];
    let tests = [
        Test::new("properties_hold", &compiler, sample),
        Test::new("settings_reach_the_verbs", &[GUEST], settings),
        Test::new("says_what_it_chose_and_why", &[GUEST], choices),
        Test::new("ranks_must_agree_on_the_transport", &[GUEST], disagreement),
        Test::new("a_dead_peer_is_named", &[GUEST], dead_peer),
        Test::new("meets_the_limit_that_nccl_meets", &limits, limit),
    ];
    let place = |test: Test| test.under("transport").on_old_kernel(OldKernel::Never);
    tests.map(place).into_iter().chain(rails::tests()).collect()
}

fn sample(scratch: &Scratch) -> Result<()> {
    properties::build(scratch)?;
    // Each stride is short enough to meet every collective.
    for (size, stride) in [(2, 7), (3, 9)] {
        let start = |rank: usize| {
            let mut command = Command::new("./properties");
            command.args([rank, size, 200 + size, stride].map(|n| n.to_string()));
            command.envs([("NCCL_NET", "IB"), ("IBTRACE_CUDA", "0")]);
            scratch.spawn(&format!("rank{rank}"), &mut command)
        };
        let ranks = (0..size).map(start).collect::<Result<_>>()?;
        properties::expect_cases(ranks, CASES.div_ceil(stride))?;
    }
    Ok(())
}

fn settings(scratch: &Scratch) -> Result<()> {
    let mut job = Command::new("env");
    job.args(["NCCL_IB_GID_INDEX=0", "NCCL_IB_TC=106", "NCCL_IB_SL=3"])
        .args(["NCCL_IB_TIMEOUT=19", "NCCL_IB_RETRY_CNT=5"])
        .arg(ibtrace_path())
        .args(["reference", "--count", "8"]);
    let run = Run::job(scratch, &job)?;
    run.expect_healthy()?;
    let calls = run.trace.calls_to("ibv_modify_qp");
    for (path, value) in [
        ("ah_attr/grh/sgid_index", 0),
        ("ah_attr/grh/traffic_class", 106),
        ("ah_attr/sl", 3),
        ("timeout", 19),
        ("retry_cnt", 5),
    ] {
        let pointer = format!("/args/attr/{path}");
        let given: Vec<_> = calls.iter().filter_map(|it| it.pointer(&pointer)).collect();
        assert_eq!(given, [&json!(value); 4], "{path}");
    }
    Ok(())
}

/// A short run of one rank, with variables given as `NAME=VALUE` words.
fn alone(scratch: &Scratch, variables: &str) -> Result<Finished> {
    let mut command = ibtrace();
    command.args("reference --ranks 1 --count 8 -n 1".split(' '));
    let variables = variables.split(' ').filter_map(|it| it.split_once('='));
    scratch.run("run", command.envs(variables))
}

fn choices(scratch: &Scratch) -> Result<()> {
    #[rustfmt::skip]
    let cases = [
        ("", 0, "verbs on rxe0 port 1, Ethernet, GID 1 (::ffff:192.0.2.1, RoCE v2), MTU 1024, the first active port;"),
        ("NCCL_IB_HCA==mlx5_0,rxe0:1", 0, "the first active port that NCCL_IB_HCA admits"),
        ("NCCL_IB_HCA=^rxe", 0, "because no RDMA port is usable (rxe0: excluded by NCCL_IB_HCA)"),
        ("NCCL_IB_HCA=rxe0:2", 0, "(rxe0: every port is excluded by NCCL_IB_HCA)"),
        ("NCCL_IB_HCA==rxe NCCL_NET=IB", 1, "no usable RDMA port (rxe0: excluded by NCCL_IB_HCA)"),
        ("NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME=lo", 0, "TCP on lo (127.0.0.1), because NCCL_IB_DISABLE is set"),
        ("NCCL_IB_GID_INDEX=3", 1, "GID index 3 of rxe0 port 1 is empty; unset NCCL_IB_GID_INDEX, or choose from 0 (fe80:"),
    ];
    for (variables, code, words) in cases {
        let run = alone(scratch, variables)?.expect_code(code)?;
        let said = if code == 0 { &run.stdout } else { &run.stderr };
        ensure!(said.contains(words), "{variables}: {run}");
    }
    Ok(())
}

fn rank_of_two(rank: usize) -> Command {
    let mut command = ibtrace();
    command.args("reference --ranks 2 --address 127.0.0.1 --count 8 -n 4000000000".split(' '));
    command.args(["--rank", &rank.to_string()]);
    command
}

fn disagreement(scratch: &Scratch) -> Result<()> {
    let mut first = scratch.spawn("0", &mut rank_of_two(0))?;
    let second = scratch.run("1", rank_of_two(1).env("NCCL_IB_DISABLE", "1"))?;
    for run in [first.wait()?, second] {
        let run = run.expect_code(1)?;
        let both = ["chose verbs on rxe0", "because NCCL_IB_DISABLE is set"];
        ensure!(both.iter().all(|it| run.stderr.contains(it)), "{run}");
    }
    Ok(())
}

fn dead_peer(scratch: &Scratch) -> Result<()> {
    let mut first = scratch.spawn("0", rank_of_two(0).env("IBTRACE_TIMEOUT", "off"))?;
    let second = scratch.spawn("1", &mut rank_of_two(1))?;
    first.wait_for_output("# rank 1 on localhost: verbs")?;
    second.signal(libc::SIGKILL)?;
    let run = first.wait()?.expect_code(1)?;
    ensure!(run.stderr.contains("rank 1 left the job"), "{run}");
    Ok(())
}

/// 8 MiB is systemd's default, and too little for one connection of NCCL's.
fn limit(scratch: &Scratch) -> Result<()> {
    // The checkout may be closed to that user.
    std::fs::copy(ibtrace_path(), scratch.path("ibtrace"))?;
    let with = |mebibytes: usize| {
        let mut command = Command::new("prlimit");
        command
            .arg(format!("--memlock={}", mebibytes << 20))
            .args("setpriv --reuid 1000 --regid 1000 --clear-groups".split(' '))
            .args("./ibtrace reference --ranks 1 --count 8 -n 1".split(' '));
        scratch.run("run", &mut command)
    };
    let run = with(8)?.expect_code(1)?;
    ensure!(
        run.stderr.contains("ibv_reg_mr failed") && run.stderr.contains("ulimit -l"),
        "{run}"
    );
    with(20)?.expect_code(0).map(drop)
}
