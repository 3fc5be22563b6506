//! GPUs that are slowed, and an NVML that is broken, on the stand-in GPU.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Need, Process, Report, Scratch, Test, ibtrace, lab, wait_for_file, wait_until};

use super::{
    gpu::{GPU, nccl, run::launcher},
    job::{self, TRACE},
    preflight::{Checked, cause, check::driver, hardware::kernel_driver},
};

const NEEDS: &[Need] = &[Need::Root, GPU, Need::Nccl(nccl::DEFAULT)];
/// As tests/lab/gpu/nvml.c reads them: the load, the clock, the reasons, the heat and the power limit.
const HOT: &str = "100 600 60 91 400";
const AT_ITS_LIMIT: &str = "100 1200 4 70 400";
const IDLE_AND_BRAKED: &str = "0 210 88 30 400";

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("own_gpu_is_hot", NEEDS, own_gpu_is_hot),
        Test::new("nvml_hangs", NEEDS, nvml_hangs),
        Test::new("check", NEEDS, check),
    ]
}

/// ibtrace's loader finds the stand-in's NVML, whose GPUs are in these states.
fn with_nvml<'a>(
    scratch: &Scratch,
    command: &'a mut Command,
    states: &[(u32, &str)],
) -> Result<&'a mut Command> {
    fs::create_dir_all(scratch.path("nvml"))?;
    for (gpu, state) in states {
        fs::write(scratch.path(&format!("nvml/{gpu}")), state)?;
    }
    Ok(command
        .env("STANDIN_NVML", scratch.path("nvml"))
        .env("LD_LIBRARY_PATH", lab("gpu")))
}

fn expect_rank_1(report: &Report) -> Result<()> {
    let found = report.findings().iter();
    let found: Value = found
        .map(|it| json!([it["cause"], it["effect"], it["ranks"], it["action"]]))
        .collect();
    let expected = json!([[
        "GPU 1 (0000:a1:00.0) is slowed by heat",
        "slowdown",
        [1],
        "drain"
    ]]);
    ensure!(found == expected, "{}", report.text);
    Ok(())
}

/// Of two ranks, one has a hot GPU and one is at its power limit. A third GPU is hot, and not the job's.
fn own_gpu_is_hot(scratch: &Scratch) -> Result<()> {
    let mut ranks = launcher("job", &["steady"]);
    ranks.envs([
        ("STEPS", "100000"),
        ("COUNT", "256"),
        ("STANDIN_SLOW", "50000"),
    ]);
    ranks.envs([("STEP", "2"), ("NCCL_IB_DISABLE", "1")]);
    let states = [(0, AT_ITS_LIMIT), (1, HOT), (5, HOT)];
    let job = scratch.spawn("job", with_nvml(scratch, &mut ranks, &states)?)?;
    job.wait_for_output(&"at the fault\n".repeat(2))?;
    let pid = job.pid().to_string();

    let mut snapshot = ibtrace();
    snapshot.args([
        "snapshot",
        "--timeout",
        "120s",
        "-o",
        "shot.jsonl",
        "-p",
        &pid,
    ]);
    scratch
        .run("snapshot", with_nvml(scratch, &mut snapshot, &[])?)?
        .expect_code(1)?;
    expect_rank_1(&Report::of(scratch, &scratch.path("shot.jsonl"))?)?;

    let mut attach = ibtrace();
    attach.args(["--quiet", "-o", TRACE, "--ready-file", "ready", "-p", &pid]);
    let mut tracer = scratch.spawn("live", with_nvml(scratch, &mut attach, &[])?)?;
    wait_for_file(&scratch.path("ready"))?;
    let readings = || {
        Ok(fs::read_to_string(scratch.path(TRACE))?
            .matches("hw_thermal_slowdown")
            .count()
            >= 2)
    };
    wait_until("two readings", readings)?;
    tracer.signal(libc::SIGINT)?;
    tracer.wait()?.expect_code(1)?;
    ensure!(
        job::trace(scratch)?
            .of_type("gpu")
            .all(|it| it["index"] != 5)
    );
    expect_rank_1(&Report::of(scratch, &scratch.path(TRACE))?)
}

/// The child of ibtrace that calls NVML.
fn nvml_child(tracer: &Process) -> Result<Option<String>> {
    let threads = fs::read_dir(format!("/proc/{}/task", tracer.pid()))?.flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let is_it = |pid: &&str| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"ibtrace-nvml"))
    };
    Ok(String::from_iter(lists)
        .split(' ')
        .find(is_it)
        .map(String::from))
}

fn nvml_hangs(scratch: &Scratch) -> Result<()> {
    let mut rank = launcher("with-gpus", &["rank", "id", "steady"]);
    rank.envs([
        ("WORLD_SIZE", "1"),
        ("STEP", "0"),
        ("PAUSE", "3"),
        ("NCCL_IB_DISABLE", "1"),
    ]);
    let mut traced = job::traced(&["--quiet", "--stall", "200s"], &rank);
    let mut tracer = scratch.spawn("live", with_nvml(scratch, &mut traced, &[(0, "hang")])?)?;
    let mut child = None;
    wait_until("the child that calls NVML", || {
        child = nvml_child(&tracer)?;
        Ok(child.is_some())
    })?;
    tracer.send("\n")?;
    tracer.wait()?.expect_code(0)?;
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    report.expect_verdict("healthy")?;
    ensure!(
        report.json["gaps"]
            .to_string()
            .contains("could not be read from NVML"),
        "{}",
        report.text
    );
    let command = format!("/proc/{}/cmdline", child.unwrap_or_default());
    wait_until("the end of that child", || {
        Ok(fs::read(&command).unwrap_or_default().is_empty())
    })
}

fn check(scratch: &Scratch) -> Result<()> {
    const VERSION: &str = "550.54.15";
    driver(scratch, "driver", VERSION)?;
    let setup = kernel_driver(VERSION)
        + "export LD_LIBRARY_PATH=$PWD/driver STANDIN_NVML=$PWD/nvml STANDIN_GPUS=2";
    let with = |state| {
        with_nvml(scratch, &mut Command::new("true"), &[(1, state)])?;
        Checked::after(scratch, &setup)
    };
    // A machine that has a real NVML finds that one.
    let absent = with("")?;
    ensure!(
        absent.has_gap("cannot be loaded") || absent.has_note("the clocks of"),
        "{}",
        absent.json
    );

    fs::copy(
        lab("gpu/libnvidia-ml.so.1"),
        scratch.path("driver/libnvidia-ml.so.1"),
    )?;
    let idle = with("")?;
    ensure!(
        idle.has_note("the clocks of 2 GPUs") && !idle.has_gap("NVML"),
        "{}",
        idle.json
    );
    idle.report.expect_verdict("healthy")?;
    let braked = with(IDLE_AND_BRAKED)?.report;
    let finding = cause(&braked, "gpu-throttled")?;
    assert_eq!(
        finding["cause"],
        "GPU 1 (0000:a1:00.0) is slowed by its power supply's alarm"
    );
    for (state, why) in [("crash", "has crashed"), ("lost", "NVML (GPU 1: ")] {
        let broken = with(state)?;
        ensure!(
            broken.has_gap(why) && broken.report.findings().is_empty(),
            "{}",
            broken.json
        );
    }
    Ok(())
}
