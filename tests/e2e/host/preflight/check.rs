//! `ibtrace check`, as a user without privileges.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Need, Report, Scratch, Test, Trace, ibtrace, ibtrace_path, lab};

use super::{cause, first};
use crate::host::{PROBES, gpu::GPU, job};

const STORED: &str = "out/check.jsonl";

pub struct Checked {
    pub trace: Trace,
    pub report: Report,
    /// What `check` itself printed.
    pub json: Value,
}

impl Checked {
    /// Runs `setup` as root in a mount namespace, and then `check` as nobody.
    pub fn after(scratch: &Scratch, setup: &str) -> Result<Self> {
        // No test may depend on how fast the machine is.
        Self::within(scratch, setup, "120s")
    }

    fn within(scratch: &Scratch, setup: &str, timeout: &str) -> Result<Self> {
        // The binary may lie where only its owner can go.
        if !scratch.path("out").exists() {
            fs::write(scratch.path("ibtrace"), "")?;
            fs::create_dir(scratch.path("out"))?;
            fs::set_permissions(scratch.path("out"), fs::Permissions::from_mode(0o777))?;
        }
        let script = format!(
            "mount --bind \"$0\" ibtrace\n{setup}
            exec setpriv --reuid 65534 --regid 65534 --clear-groups \
                ./ibtrace check --json -o {STORED} --timeout {timeout}"
        );
        let mut unshare = job::command("unshare");
        unshare
            .args(["--mount", "sh", "-ec", &script])
            .arg(ibtrace_path());
        let run = scratch.run("check", &mut unshare)?;
        ensure!(
            scratch.path(STORED).exists() && run.stderr.is_empty(),
            "{run}"
        );
        fs::copy(scratch.path(STORED), scratch.path(job::TRACE))?;
        let report = Report::of(scratch, &scratch.path(job::TRACE))?;
        let json: Value = serde_json::from_str(&run.stdout)?;
        for part in ["verdict", "findings", "gaps"] {
            assert_eq!(
                json[part], report.json[part],
                "the stored trace gives another report"
            );
        }
        let code = ["healthy", "diverged", "", "inconclusive"]
            .iter()
            .position(|it| *it == report.verdict());
        assert_eq!(run.status.code().map(|code| code as usize), code);
        let trace = job::trace(scratch)?;
        Ok(Self {
            trace,
            report,
            json,
        })
    }

    pub fn has_gap(&self, words: &str) -> bool {
        let says = |gap: &Value| gap["detail"].as_str().is_some_and(|it| it.contains(words));
        self.trace
            .of_type("gap")
            .any(|gap| gap["kind"] == "unreadable" && says(gap))
    }

    pub fn has_note(&self, words: &str) -> bool {
        self.json["notes"].to_string().contains(words)
    }
}

/// What it takes to trace a fixture on the stand-in driver.
pub const DRIVER: &[Need] = &[PROBES[0], PROBES[1], GPU];

/// Installs the stand-in driver as `FOLDER/libcuda.so.1`, which leads to a file with this version.
pub fn driver(scratch: &Scratch, folder: &str, version: &str) -> Result<()> {
    fs::create_dir(scratch.path(folder))?;
    let name = format!("libcuda.so.{version}");
    fs::copy(lab("gpu/libcuda.so.1"), scratch.path(folder).join(&name))?;
    Ok(std::os::unix::fs::symlink(
        name,
        scratch.path(folder).join("libcuda.so.1"),
    )?)
}

/// Hides the machine's own GPUs, if it has any.
const NO_GPU: &str = "export CUDA_VISIBLE_DEVICES=\n";

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("healthy", DRIVER, healthy),
        Test::new(
            "real_libcuda_without_a_gpu",
            &[Need::Root, Need::Libcuda],
            |scratch| {
                fs::write(scratch.path("libcuda.so.1"), "")?;
                let real = lab("cuda/libcuda.so.1");
                let setup = format!(
                    "{NO_GPU}mount --bind '{}' libcuda.so.1; export LD_LIBRARY_PATH=$PWD",
                    real.display()
                );
                let checked = Checked::after(scratch, &setup)?;
                assert_eq!(first(&checked.trace, "library")?["version"], "595.45.04");
                assert_eq!(
                    first(&checked.trace, "trial")?["error"]["name"],
                    "CUDA_ERROR_NO_DEVICE"
                );
                cause(&checked.report, "no-cuda-device").map(drop)
            },
        ),
        Test::new("driver_that_hangs", DRIVER, |scratch| {
            let checked = Checked::within(scratch, &broken(scratch, "hang")?, "1s")?;
            ensure!(
                checked.has_gap("starting CUDA did not finish"),
                "{}",
                checked.report.text
            );
            checked.report.expect_verdict("inconclusive")
        }),
        Test::new("driver_that_crashes", DRIVER, |scratch| {
            let checked = Checked::after(scratch, &broken(scratch, "crash")?)?;
            let message = &first(&checked.trace, "trial")?["message"];
            assert_eq!(message, "the process that tried it was killed by SIGSEGV");
            checked.report.expect_verdict("diverged")
        }),
        Test::new("without_sysfs", &[Need::Root], |scratch| {
            let checked = Checked::after(scratch, "mount -t tmpfs none /sys")?;
            assert_eq!(first(&checked.trace, "hardware")?["gpus"], json!(null));
            assert_eq!(
                first(&checked.trace, "allowance")?["rdma_access"],
                json!(null)
            );
            assert!(checked.has_gap("the PCI bus") && checked.has_gap("the list of RDMA devices"));
            ensure!(
                checked.report.findings().is_empty(),
                "{}",
                checked.report.text
            );
            Ok(())
        }),
        Test::new("unwritable_output", &[], |scratch| {
            let run = scratch.run("check", ibtrace().args(["check", "-o", "missing/file"]))?;
            job::expect_message(&run.expect_code(2)?, &["missing/file", "-o"])
        }),
    ]
}

/// A driver whose cuInit prints half a line, and then will `hang` or `crash`.
fn broken(scratch: &Scratch, how: &str) -> Result<String> {
    driver(scratch, "driver", "550.54.15")?;
    Ok(format!(
        "export LD_LIBRARY_PATH=$PWD/driver STANDIN_FAIL=cuInit:{how}"
    ))
}

fn healthy(scratch: &Scratch) -> Result<()> {
    driver(scratch, "driver", "550.54.15")?;
    let setup = format!(
        "{}export LD_LIBRARY_PATH=$PWD/driver NCCL_IB_TC=5; ulimit -n 4000",
        super::hardware::kernel_driver("550.54.15")
    );
    let checked = Checked::after(scratch, &setup)?;
    let trace = &checked.trace;
    assert_eq!(trace.records[0]["mode"], "check");
    assert_eq!(first(trace, "process")?["env"]["NCCL_IB_TC"], "5");
    assert_eq!(first(trace, "library")?["version"], "550.54.15");
    assert_eq!(first(trace, "allowance")?["uid"], 65534);
    assert_eq!(first(trace, "network")?["interfaces"][0]["name"], "lo");
    assert_eq!(first(trace, "trial")?["failed_call"], json!(null));
    first(trace, "end")?;
    for words in ["open files 4000", "kernel driver 550.54.15", "CUDA starts"] {
        ensure!(
            checked.has_note(words),
            "{words} is not in {}",
            checked.json
        );
    }
    checked.report.expect_verdict("healthy")
}
