//! Secrets never reach a trace, and `export --redact` leaves the report as it was.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Report, Scratch, Test, Trace, ibtrace, source};

use super::kept;
use crate::host::PROBES;
use crate::host::job::{self, TRACE};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("secrets", PROBES, secrets),
        Test::new("a_trace_of_this_host", PROBES, this_host),
        Test::new("real_traces_and_logs", &[], |scratch| {
            let logs = fs::read_dir(source("fixtures/logs"))?
                .flatten()
                .map(|entry| entry.path());
            let logs = logs.filter(|path| path.extension().is_some_and(|ending| ending == "log"));
            let mut all = kept::TRACES
                .iter()
                .map(|(name, _)| kept::path(name))
                .chain(logs);
            all.try_for_each(|path| redact(scratch, &path).map(drop))
        }),
    ]
}

fn secrets(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    fs::write(
        scratch.path("nccl.conf"),
        "NCCL_A=https://u:hunter2@h\nNCCL_API_KEY=hunter2\n",
    )?;
    let script =
        "HF_TOKEN=hunter2 ./caller 'load ./libstandin.so' cuInit wait; : --password hunter2";
    let mut job = job::command("bash");
    job.args([
        "-c",
        script,
        "--wandb-key",
        "hunter2 x",
        "--lr",
        "3",
        "s3://u:hunter2@h",
    ]);
    job.envs([
        ("AWS_REGION", "hunter2"),
        ("NCCL_AUTH", "hunter2"),
        ("NCCL_B_FILE", "token=hunter2"),
        ("NCCL_CONF_FILE", "nccl.conf"),
    ]);
    let mut job = job::start(scratch, "job", &mut job)?;
    let mut tracer = job::attach(scratch, &job, &["--json"])?;
    job.wait()?;
    let (live, stored) = (tracer.wait()?, fs::read_to_string(scratch.path(TRACE))?);
    for text in [&live.stdout, &live.stderr, &stored] {
        ensure!(!text.contains("hunter2"), "{text}");
    }
    for masked in [
        r#""bash","-c","***""#,
        r#""--wandb-key","***","--lr","3""#,
        r#""NCCL_B_FILE":"token=***""#,
    ] {
        ensure!(stored.contains(masked), "no {masked} in {stored}");
    }
    Ok(())
}

/// Gives the redacted trace, once its report is seen to be the same.
fn redact(scratch: &Scratch, trace: &Path) -> Result<String> {
    let outline = |trace| -> Result<Value> {
        let report = Report::of(scratch, trace)?;
        let findings = report.findings().iter().map(|it| {
            json!([
                it["rule"],
                it["confidence"],
                it["ranks"],
                it["expected"]["step"],
                it["evidence"].as_array().map(Vec::len)
            ])
        });
        let gaps = report.json["gaps"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|gap| &gap["kind"]);
        Ok(json!([
            report.json["summary"],
            findings.collect::<Vec<_>>(),
            gaps.collect::<Vec<_>>()
        ]))
    };
    let redacted = scratch.path("redacted.jsonl");
    let mut export = ibtrace();
    export
        .args(["export", "--redact", "-o"])
        .args([&redacted, trace]);
    scratch.run("export", &mut export)?.expect_code(0)?;
    assert_eq!(outline(&redacted)?, outline(trace)?, "{}", trace.display());
    Ok(fs::read_to_string(redacted)?)
}

fn this_host(scratch: &Scratch) -> Result<()> {
    let (_, trace) = job::launch_steps(scratch, &["cuInit", "ibv_alloc_pd 22"])?;
    let redacted = redact(scratch, &scratch.path(TRACE))?;
    let addresses = |trace: &Trace| -> Vec<Value> {
        let interfaces = trace
            .of_type("network")
            .filter_map(|it| it["interfaces"].as_array())
            .flatten();
        let outer = interfaces
            .filter(|interface| interface["name"] != "lo" && interface["name"] != "docker0");
        outer
            .filter_map(|it| it["addresses"].as_array())
            .flatten()
            .cloned()
            .collect()
    };
    let (old, new) = (addresses(&trace), addresses(&Trace::parse(&redacted)?));
    assert!(
        old.len() == new.len() && old.iter().zip(&new).all(|(old, new)| old != new),
        "{new:?}"
    );
    assert_eq!(Trace::parse(&redacted)?.records[0]["host"], "host1");
    let original = fs::read_to_string(scratch.path(TRACE))?;
    for word in ["ibtrace-e2e", "standin", "/caller"] {
        ensure!(
            original.contains(word) && !redacted.contains(word),
            "{word} in {redacted}"
        );
    }
    Ok(())
}
