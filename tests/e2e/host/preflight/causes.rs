//! Failures whose cause lies in the facts of the host.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Need, Report, Scratch, Test, ibtrace_path, lab};

use super::{
    cause,
    check::{DRIVER, driver},
    facts::confined,
    first,
    hardware::kernel_driver,
};
use crate::host::{
    PROBES,
    gpu::cuda_headers,
    job::{self, TRACE},
};

pub fn tests() -> Vec<Test> {
    let exhausted = |how: &'static str, rule: &'static str| {
        Test::new(rule, PROBES, move |scratch| {
            confined(scratch, how)?;
            cause(&Report::of(scratch, &scratch.path(TRACE))?, rule).map(drop)
        })
    };
    vec![
        exhausted("shm", "shm-exhausted"),
        exhausted("descriptors", "fd-limit"),
        Test::new(
            "no-cuda-device",
            &[PROBES, &[Need::Libcuda]].concat(),
            no_device,
        ),
        Test::new("gpu-out-of-memory", DRIVER, |scratch| {
            let calls = "'cuInit 0' 'cuMemAlloc_v2 [0] 1073741824'";
            let report = on_stand_in(scratch, "STANDIN_FAIL=cuMemAlloc:2", calls)?;
            cause(&report, "gpu-out-of-memory").map(drop)
        }),
        Test::new("fabric-manager", DRIVER, |scratch| {
            let report = on_stand_in(scratch, "STANDIN_FAIL=cuInit:802", "'cuInit 0'")?;
            // The machine has no NVSwitch, so CUDA's answer is all the evidence.
            assert_eq!(cause(&report, "fabric-manager")?["confidence"], "likely");
            Ok(())
        }),
        Test::new(
            "cuda-driver-mismatch",
            DRIVER,
            some_ranks_without_compatibility,
        ),
    ]
}

/// The report on a process that makes these calls of the stand-in driver, and then fails.
fn on_stand_in(scratch: &Scratch, setting: &str, calls: &str) -> Result<Report> {
    job::build(scratch)?;
    driver(scratch, "driver", "550.54.15")?;
    let script =
        format!("{setting} ./caller 'load driver/libcuda.so.1' 'probed cuInit' {calls} 'exit 1'");
    let mut traced = job::traced(&[], &job::shell(&script));
    scratch.run("live", &mut traced)?.expect_code(1)?;
    Report::of(scratch, &scratch.path(TRACE))
}

fn no_device(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let script = format!(
        "./caller 'load {}' 'probed cuInit' 'cuInit 0'; exit 1",
        lab("cuda/libcuda.so.1").display()
    );
    let mut traced = job::traced(&[], job::shell(&script).env("CUDA_VISIBLE_DEVICES", ""));
    scratch.run("live", &mut traced)?.expect_code(1)?;
    cause(
        &Report::of(scratch, &scratch.path(TRACE))?,
        "no-cuda-device",
    )
    .map(drop)
}

/// The kernel driver is old. Ranks 1 and 3 lack the compatibility folder, and so get the old libcuda.
fn some_ranks_without_compatibility(scratch: &Scratch) -> Result<()> {
    const OLD: &str = "470.82.01";
    const COMPATIBLE: &str = "535.104.05";
    driver(scratch, "system", OLD)?;
    driver(scratch, "compat", COMPATIBLE)?;
    scratch.compile("needs_new_driver.c", "rank", &[&cuda_headers()])?;
    let ranks = "export WORLD_SIZE=4 STANDIN_GPUS=4
        for n in 0 2; do RANK=$n LD_LIBRARY_PATH=$PWD/compat STANDIN_VERSION=12020 ./rank & done
        for n in 1 3; do RANK=$n LD_LIBRARY_PATH=$PWD/system STANDIN_VERSION=11040 \
            STANDIN_FAIL=cuStreamCreate:36 ./rank & done
        wait; exit 1";
    let script = format!(
        "{}exec \"$0\" -o {TRACE} -- sh -c \"$1\"",
        kernel_driver(OLD)
    );
    let mut unshare = job::command("unshare");
    unshare
        .args(["--mount", "sh", "-ec", &script])
        .arg(ibtrace_path())
        .arg(ranks);
    scratch.run("live", &mut unshare)?.expect_code(1)?;

    let trace = job::trace(scratch)?;
    assert_eq!(first(&trace, "hardware")?["gpu_driver_version"], OLD);
    let mut versions: Vec<_> = trace
        .of_type("library")
        .filter_map(|it| it["version"].as_str())
        .collect();
    versions.sort_unstable();
    assert_eq!(versions, [OLD, OLD, COMPATIBLE, COMPATIBLE]);

    let report = Report::of(scratch, &scratch.path(TRACE))?;
    let finding = cause(&report, "cuda-driver-mismatch")?;
    assert_eq!(
        (report.findings().len(), &finding["ranks"]),
        (1, &json!([1, 3]))
    );
    let table = Value::to_string(&finding["table"]);
    ensure!(table.contains(OLD) && table.contains(COMPATIBLE), "{table}");
    Ok(())
}
