//! `ibtrace reference --pairs` over TCP, among hosts that differ in their names: launchers, and
//! ranks that are lost. `lab::pairs` has the bad rails.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Need, Process, Scratch, Test, ibtrace, ibtrace_path, source, wait_until};

const NEEDS: [Need; 2] = [Need::Root, Need::Program("ip")];
/// These tests are not about speed, which a busy machine decides.
const QUICK: &str = "reference --pairs --json --slow-below 1 --burst 5ms";
/// Ten seconds or more, in which to lose a rank.
const LONG: &str = "reference --pairs --json --slow-below 1 --burst 1s";
const NAMED: &str =
    r#"hostname "node$((${OMPI_COMM_WORLD_RANK:-${RANK:-$SLURM_PROCID}} / $0))"; exec "$@""#;

pub fn tests() -> Vec<Test> {
    let with = |need| [NEEDS[0], NEEDS[1], need];
    vec![
        Test::new("five_hosts_of_two_ranks", &NEEDS, clean),
        Test::new("one_host_is_inconclusive", &[], alone),
        Test::new("bad_flags_are_refused", &[], bad_flags),
        Test::new("a_host_never_starts", &NEEDS, |it| absent(it, 2)),
        Test::new("the_first_host_never_starts", &NEEDS, |it| absent(it, 0)),
        Test::new("a_host_dies", &NEEDS, |it| lost(it, 2, libc::SIGKILL)),
        Test::new("the_first_host_dies", &NEEDS, |it| {
            lost(it, 0, libc::SIGKILL)
        }),
        Test::new("a_host_freezes", &NEEDS, |it| lost(it, 2, libc::SIGSTOP)).only_in_full(),
        Test::new("the_first_host_freezes", &NEEDS, |it| {
            lost(it, 0, libc::SIGSTOP)
        })
        .only_in_full(),
        Test::new("a_signal_gives_the_report_so_far", &NEEDS, stopped),
        Test::new(
            "real_mpirun",
            &with(Need::Program("mpirun.openmpi")),
            |it| {
                real(
                    it,
                    Command::new("mpirun.openmpi")
                        .args("--allow-run-as-root --oversubscribe -n 4".split(' ')),
                )
            },
        )
        .only_in_full(),
        Test::new("real_torchrun", &with(Need::Lab("torch/2.8.0")), |it| {
            let mut torchrun = Command::new("env");
            torchrun.arg("TORCH=2.8.0").arg(source("lab/gpu/with-gpus"));
            torchrun.args("python3 -m torch.distributed.run --nproc-per-node 4".split(' '));
            real(
                it,
                torchrun.args(["--master-addr", "127.0.0.1", "--no-python"]),
            )
        })
        .only_in_full(),
    ]
}

/// A network of its own, since the leader listens on every interface.
struct Cluster<'a> {
    scratch: &'a Scratch,
    network: Process,
}

impl<'a> Cluster<'a> {
    fn new(scratch: &'a Scratch) -> Result<Self> {
        let script = "ip link set lo up; echo up; exec cat";
        let network = scratch.spawn(
            "network",
            Command::new("unshare").args(["--net", "sh", "-ec", script]),
        )?;
        network.wait_for_output("up")?;
        Ok(Self { scratch, network })
    }

    /// Runs the command through `launcher`, on the host that its rank gives.
    fn command(&self, launcher: &Command, ranks_a_host: usize, flags: &str) -> Command {
        let mut command = Command::new("nsenter");
        command
            .arg(format!("--net=/proc/{}/ns/net", self.network.pid()))
            .arg(launcher.get_program())
            .args(launcher.get_args())
            .args([
                "unshare",
                "--uts",
                "sh",
                "-ec",
                NAMED,
                &ranks_a_host.to_string(),
            ])
            .arg(ibtrace_path())
            .args(flags.split(' '))
            .env("NCCL_IB_DISABLE", "1")
            .env_remove("NCCL_SOCKET_IFNAME")
            .env_remove("MASTER_ADDR");
        command
    }

    /// As srun would start it, on hosts of so many ranks. Slurm knows them by addresses.
    fn task(
        &self,
        rank: usize,
        [hosts, each]: [usize; 2],
        flags: &str,
        timeout: &str,
    ) -> Result<Process> {
        let mut task = self.command(&Command::new("env"), each, flags);
        let numbers = [
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", rank % each),
            ("SLURM_NODEID", rank / each),
            ("SLURM_STEP_NUM_TASKS", hosts * each),
            ("SLURM_STEP_ID", 0),
        ];
        task.envs(numbers.map(|(name, number)| (name, number.to_string())))
            .env("SLURM_STEP_NODELIST", format!("127.0.0.1[0-{}]", hosts - 1))
            .env("IBTRACE_TIMEOUT", timeout);
        self.scratch.spawn(&rank.to_string(), &mut task)
    }

    /// Three hosts, once their trials have begun.
    fn at_work(&self, timeout: &str) -> Result<Vec<Process>> {
        let tasks = (0..3).map(|rank| self.task(rank, [3, 1], LONG, timeout));
        let tasks = tasks.collect::<Result<_>>()?;
        let said = || fs::read_to_string(self.scratch.path("0.stderr"));
        wait_until("the first round", || {
            Ok(said()?.contains("testing 1 rail among 3 hosts"))
        })?;
        Ok(tasks)
    }
}

/// The one report of ranks that all end with this code.
fn report<'a>(ranks: impl IntoIterator<Item = &'a mut Process>, code: i32) -> Result<Value> {
    let mut printed = String::new();
    for rank in ranks {
        printed += &rank.wait()?.expect_code(code)?.stdout;
    }
    Ok(serde_json::from_str(&printed)?)
}

fn clean(scratch: &Scratch) -> Result<()> {
    let cluster = Cluster::new(scratch)?;
    let tasks = (0..10)
        .rev()
        .map(|rank| cluster.task(rank, [5, 2], QUICK, "off"));
    let report = report(&mut tasks.collect::<Result<Vec<_>>>()?, 0)?;
    assert_eq!(report["summary"], "no outlier among 5 ports of 5 hosts");
    assert_eq!(report["rails"][0]["transport"], "TCP");
    ensure!(
        report["rails"][0]["bandwidth"].as_f64() > Some(0.0),
        "{report}"
    );
    Ok(())
}

fn real(scratch: &Scratch, launcher: &Command) -> Result<()> {
    let cluster = Cluster::new(scratch)?;
    let report = report(
        [&mut scratch.spawn("run", &mut cluster.command(launcher, 2, QUICK))?],
        0,
    )?;
    assert_eq!(report["summary"], "no outlier among 2 ports of 2 hosts");
    Ok(())
}

fn alone(scratch: &Scratch) -> Result<()> {
    let run = scratch
        .run("run", ibtrace().args(["reference", "--pairs"]))?
        .expect_code(3)?;
    ensure!(
        run.stdout.starts_with("INCONCLUSIVE  nothing was tested"),
        "{run}"
    );
    ensure!(run.stdout.contains("two hosts or more"), "{run}");
    Ok(())
}

fn bad_flags(scratch: &Scratch) -> Result<()> {
    for (flags, words) in [
        ("--rounds 2", "--pairs"),
        ("--pairs --rounds 0", "or all"),
        ("--pairs --min-bandwidth nan", "GB/s above 0"),
        ("--pairs --burst 0", "1ms to 60s"),
        ("--pairs -b 1M", "cannot be used with"),
    ] {
        let run = scratch.run("run", ibtrace().arg("reference").args(flags.split(' ')))?;
        ensure!(
            run.status.code() == Some(2) && run.stderr.contains(words),
            "{flags}: {run}"
        );
    }
    Ok(())
}

/// The other two hosts were tested, and nobody is blamed.
fn expect_without(report: &Value, rank: usize) -> Result<()> {
    assert_eq!(
        (&report["findings"], &report["drain"]),
        (&json!([]), &json!([]))
    );
    let untested = report["not_tested"].as_array().into_iter().flatten();
    assert_eq!(
        Vec::from_iter(untested.map(|it| &it["ranks"])),
        [&json!([rank])]
    );
    let ports = report["ports"].as_array().into_iter().flatten();
    let others = ports.filter(|it| it["host"] != format!("node{rank}"));
    ensure!(
        others.filter(|it| it["bandwidth"].is_number()).count() == 2,
        "{report}"
    );
    Ok(())
}

fn absent(scratch: &Scratch, missing: usize) -> Result<()> {
    let cluster = Cluster::new(scratch)?;
    let ranks = (0..3).filter(|rank| *rank != missing);
    let tasks = ranks.map(|rank| cluster.task(rank, [3, 1], QUICK, "3"));
    let report = report(&mut tasks.collect::<Result<Vec<_>>>()?, 3)?;
    assert_eq!(
        report["not_tested"][0]["hosts"],
        json!([format!("127.0.0.1{missing}")])
    );
    expect_without(&report, missing)
}

fn lost(scratch: &Scratch, rank: usize, signal: i32) -> Result<()> {
    let cluster = Cluster::new(scratch)?;
    let mut tasks = cluster.at_work(if signal == libc::SIGSTOP { "5" } else { "off" })?;
    let mut victim = tasks.remove(rank);
    victim.signal(signal)?;
    let report = report(&mut tasks, 3)?;
    assert_eq!(
        report["not_tested"][0]["hosts"],
        json!([format!("node{rank}")])
    );
    if signal == libc::SIGSTOP {
        victim.signal(libc::SIGCONT)?;
        assert_eq!(victim.wait()?.expect_code(3)?.stdout, "");
    }
    expect_without(&report, rank)
}

fn stopped(scratch: &Scratch) -> Result<()> {
    let cluster = Cluster::new(scratch)?;
    let mut tasks = cluster.at_work("off")?;
    tasks[0].signal(libc::SIGTERM)?;
    let report = report(&mut tasks, 3)?;
    assert_eq!(report["not_tested"][0]["why"], "a signal stopped the run");
    Ok(())
}
