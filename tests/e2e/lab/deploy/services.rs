//! tests/lab/slurm and tests/lab/systemd start the daemons, and run a script with them.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use anyhow::{Context, Result};
use support::{Finished, Need, OldKernel, Report, Scratch, Test, ibtrace_path, source};

use super::expect_memlock;
use crate::{
    host::deploy::recipes::{self, PROLOG, UNIT, WRAPPER},
    lab::{GUEST, NCCL, RING},
};

/// `sub` runs a command as the user 1000.
const PROLOG_JOB: &str = r#"sub sbatch --wait --wrap '
    until [ -e /run/ibtrace-slurm/$SLURM_JOB_ID/ready ]; do sleep 0.2; done
    cat /proc/$(pidof -s ibtrace)/status >status
    /run/work/job /run/lab 2.20.5 "prlimit --memlock=65536" env' || echo "job: $?"
    until [[ $(stat -c %u /var/log/ibtrace-slurm/1/*) == 1000 && ! -e /run/ibtrace-slurm/1 ]]; do sleep 0.2; done
    cp -a /var/log/ibtrace-slurm/1 traces
    echo IBTRACE=false >/etc/default/ibtrace-slurm
    sub srun sh -c 'sleep 1; echo ran with a broken ibtrace'
    echo "reason: $(sinfo --noheader --format %E)""#;

const WRAPPED_STEP: &str = r#"export IBTRACE_DIR=traces IBTRACE_WAIT=150
    echo '#1000 ALL=NOPASSWD: ALL' >/etc/sudoers.d/lab
    sub srun --overcommit --ntasks 2 /run/work/slurm/ibtrace-task \
        sh -c 'cat /proc/$(pidof -s ibtrace)/status >status.$SLURM_PROCID
            for pid in $$ $(pgrep -f "^[^ ]*ibtrace --pid"); do cat /proc/$pid/cgroup; done >cgroups.$SLURM_PROCID
            exec ibtrace reference'
    rm /etc/sudoers.d/lab
    sub srun /run/work/slurm/ibtrace-task echo ran without sudo"#;

const SERVICE: &str = r#"systemctl start ibtrace
    until [[ -e /run/ibtrace/ready ]]; do systemctl --quiet is-active ibtrace; sleep 0.2; done
    cat /proc/$(systemctl show --value -p MainPID ibtrace)/status >status
    "$LAB/case" memlock || echo "job: $?"
    { printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3 >metrics; } 3<>/dev/tcp/127.0.0.1/9464
    systemctl stop ibtrace
    echo "result: $(systemctl show --value -p Result ibtrace)"
    cp -a /var/log/ibtrace traces"#;

pub fn tests() -> Vec<Test> {
    let slurm = [GUEST, RING, NCCL, Need::Lab("slurm")];
    let systemd = [GUEST, RING, NCCL, Need::Program("systemd-sysusers")];
    let tests = [
        Test::new("slurm::prolog", &slurm, prolog),
        Test::new("slurm::wrapper", &slurm, wrapper),
        Test::new("systemd", &systemd, systemd_unit),
    ];
    tests
        .map(|test| test.on_old_kernel(OldKernel::Never))
        .into()
}

fn with(scratch: &Scratch, daemon: &str, words: &[&str]) -> Result<Finished> {
    let mut command = Command::new(source("lab").join(daemon));
    scratch
        .run(daemon, command.arg(ibtrace_path()).args(words))?
        .expect_code(0)
}

fn prolog(scratch: &Scratch) -> Result<()> {
    let scripts = [
        "Prolog=/run/work/slurm/prolog",
        "Epilog=/run/work/slurm/epilog",
    ];
    let run = with(scratch, "slurm", &[PROLOG_JOB, scripts[0], scripts[1]])?;
    assert!(
        run.stdout
            .ends_with("job: 1\nran with a broken ibtrace\nreason: none\n"),
        "{run}"
    );
    recipes::expect_held(PROLOG, &fs::read_to_string(scratch.path("status"))?)?;
    expect_memlock(scratch, "traces")
}

fn wrapper(scratch: &Scratch) -> Result<()> {
    let run = with(scratch, "slurm", &[WRAPPED_STEP])?;
    assert!(run.stdout.ends_with("ran without sudo\n"), "{run}");
    assert_eq!(run.stderr.matches("runs untraced").count(), 1, "{run}");
    let owners = fs::read_dir(scratch.path("traces"))?.map(|file| Ok(file?.metadata()?.uid()));
    assert_eq!(owners.collect::<Result<Vec<_>>>()?, [1000, 1000]);
    let report = Report::of(scratch, &scratch.path("traces"))?;
    report.expect_verdict("healthy")?;
    assert!(report.text.contains("2 processes"), "{}", report.text);
    // Slurm would kill a tracer in the step's cgroup, and drain the node if it took long to die.
    let cgroups = fs::read_to_string(scratch.path("cgroups.0"))?;
    let in_slurm: Vec<_> = cgroups.lines().map(|it| it.contains("slurm")).collect();
    assert!(
        matches!(in_slurm[..], [true, false] | [true, false, false]),
        "{cgroups}"
    );
    // The task that came first saw no process of that name but tracers.
    let statuses = [0, 1].map(|task| fs::read_to_string(scratch.path(&format!("status.{task}"))));
    let status = statuses
        .into_iter()
        .flatten()
        .find(|status| !status.contains("CapEff:\t0000000000000000"));
    recipes::expect_held(WRAPPER, &status.context("no tracer was seen")?)
}

fn systemd_unit(scratch: &Scratch) -> Result<()> {
    let run = with(scratch, "systemd", &[SERVICE])?;
    assert!(run.stdout.ends_with("job: 1\nresult: success\n"), "{run}");
    let status = fs::read_to_string(scratch.path("status"))?;
    assert!(!status.contains("Uid:\t0"), "{status}");
    recipes::expect_held(UNIT, &status)?;
    let metrics = fs::read_to_string(scratch.path("metrics"))?;
    assert!(metrics.contains("\nibtrace_tracing 1\n"), "{metrics}");
    expect_memlock(scratch, "traces")
}
