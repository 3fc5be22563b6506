//! `ibtrace reference` as one rank of a job that something else has started.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use support::{Finished, Need, Process, Scratch, Test, ibtrace_path, source, wait_until};

use super::trainer::{self, reference, use_gpu};
use crate::host::gpu::GPU;

/// A launcher listens on every interface, so it gets a network of its own.
const ISOLATED: [&str; 5] = ["--net", "sh", "-ec", "ip link set lo up; exec \"$@\"", "sh"];

pub fn tests() -> Vec<Test> {
    let isolated = |launcher| {
        [
            Need::Root,
            GPU,
            Need::Program("unshare"),
            Need::Program("ip"),
            launcher,
        ]
    };
    vec![
        Test::new("srun_by_its_variables", &[GPU], srun),
        Test::new("a_stray_connection_is_dropped", &[], stray),
        Test::new("a_dead_peer_is_named", &[], dead_peer),
        Test::new("an_absent_peer_is_named", &[], |scratch| {
            let mut alone = by_flags(scratch, 0, free_port()?, "");
            let run = scratch
                .run("run", alone.env("IBTRACE_TIMEOUT", "1"))?
                .expect_code(1)?;
            ensure!(run.stderr.contains("rank 1"), "{run}");
            Ok(())
        }),
        Test::new("ranks_with_other_flags_are_refused", &[], |scratch| {
            let port = free_port()?;
            let mut first = scratch.spawn("0", &mut by_flags(scratch, 0, port, "--count 8"))?;
            let second = scratch
                .run("1", &mut by_flags(scratch, 1, port, "--count 9"))?
                .expect_code(1)?;
            let said = first.wait()?.expect_code(1)?.stderr + &second.stderr;
            ensure!(said.contains('8') && said.contains('9'), "{said}");
            Ok(())
        }),
        Test::new(
            "real_torchrun",
            &isolated(Need::Lab("torch/2.8.0")),
            |scratch| {
                real(
                    scratch,
                    Command::new("env")
                        .arg("TORCH=2.8.0")
                        .arg(source("lab/gpu/with-gpus"))
                        .args(["python3", "-m", "torch.distributed.run"])
                        .args("--nproc-per-node 3 --master-addr 127.0.0.1 --no-python".split(' ')),
                )
            },
        )
        .only_in_full(),
        Test::new(
            "real_mpirun",
            &isolated(Need::Program("mpirun.openmpi")),
            |scratch| {
                real(
                    scratch,
                    Command::new("mpirun.openmpi")
                        .args("--allow-run-as-root --oversubscribe -n 3".split(' ')),
                )
            },
        )
        .only_in_full(),
    ]
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

fn by_flags(scratch: &Scratch, rank: usize, port: u16, flags: &str) -> Command {
    reference(
        scratch,
        &format!("--ranks 2 --rank {rank} --address 127.0.0.1:{port} {flags}"),
    )
}

/// The output must be one report, of ranks on these devices.
fn expect_gpus(run: Finished, gpus: [usize; 3]) -> Result<()> {
    let report: Value = serde_json::from_str(&run.expect_code(0)?.stdout)?;
    assert_eq!(report["verdict"], "healthy");
    assert_eq!(report["ranks"].as_array().map(Vec::len), Some(3));
    for (rank, gpu) in gpus.iter().enumerate() {
        let description = report["ranks"][rank]["description"]
            .as_str()
            .unwrap_or_default();
        ensure!(description.ends_with(&format!("GPU {gpu}")), "{report}");
    }
    Ok(())
}

fn real(scratch: &Scratch, launcher: &Command) -> Result<()> {
    use_gpu(scratch)?;
    let mut command = trainer::command(scratch, "unshare");
    command
        .args(ISOLATED)
        .arg(launcher.get_program())
        .args(launcher.get_args());
    command
        .arg(ibtrace_path())
        .args(["reference", "--json"])
        .env("STANDIN_GPUS", "8");
    expect_gpus(scratch.run("run", &mut command)?, [0, 1, 2])
}

fn srun(scratch: &Scratch) -> Result<()> {
    use_gpu(scratch)?;
    let port = free_port()?.to_string();
    let start = |(rank, local_rank): (&str, &str)| {
        let mut task = reference(scratch, "--json");
        task.envs([
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", local_rank),
            ("MASTER_PORT", port.as_str()),
            ("STANDIN_GPUS", "8"),
        ]);
        task.envs([
            ("SLURM_JOB_ID", "41"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_STEP_NUM_TASKS", "3"),
        ]);
        task.envs([
            ("SLURM_STEP_NODELIST", "127.0.0.[1-2]"),
            ("SLURM_STEP_TASKS_PER_NODE", "2,1"),
        ]);
        scratch.spawn(rank, task.env_remove("MASTER_ADDR"))
    };
    // Rank 0 comes last, so the others must wait for it.
    let tasks = [("2", "0"), ("1", "1"), ("0", "0")].map(start);
    let mut tasks = tasks.into_iter().collect::<Result<Vec<Process>>>()?;
    expect_gpus(tasks[2].wait()?, [0, 1, 0])?;
    for task in &mut tasks[..2] {
        assert_eq!(task.wait()?.expect_code(0)?.stdout, "");
    }
    Ok(())
}

fn stray(scratch: &Scratch) -> Result<()> {
    let port = free_port()?;
    let mut first = scratch.spawn("0", &mut by_flags(scratch, 0, port, "--job ours"))?;
    let mut strays = Vec::new();
    wait_until("rank 0 to listen", || {
        strays.extend(TcpStream::connect(("127.0.0.1", port)));
        Ok(strays.len() == 2)
    })?;
    // The other stays silent.
    strays[0].write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n")?;
    let mut foreign = by_flags(scratch, 1, port, "--job theirs");
    scratch
        .run("foreign", foreign.env("IBTRACE_TIMEOUT", "2"))?
        .expect_code(1)?;
    scratch
        .run("1", &mut by_flags(scratch, 1, port, "--job ours"))?
        .expect_code(0)?;
    let run = first.wait()?.expect_code(0)?;
    ensure!(
        run.stdout.contains("every result is right over 2 ranks"),
        "{run}"
    );
    Ok(())
}

fn dead_peer(scratch: &Scratch) -> Result<()> {
    let port = free_port()?;
    let start = |rank| {
        let mut endless = by_flags(scratch, rank, port, "-n 4000000000");
        scratch.spawn(&rank.to_string(), endless.env("IBTRACE_TIMEOUT", "off"))
    };
    let (mut first, second) = (start(0)?, start(1)?);
    first.wait_for_output("# rank 1 on")?;
    second.signal(libc::SIGKILL)?;
    let run = first.wait()?.expect_code(1)?;
    ensure!(
        run.stderr.contains("rank 0: ncclAllReduce: rank 1"),
        "{run}"
    );
    Ok(())
}
