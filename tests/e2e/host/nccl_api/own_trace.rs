//! The ibtrace binary as the tracer sees it, since it exports NCCL's API.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use support::{Need, Report, Scratch, Test, engine_library, ibtrace_path};

use super::trainer::{self, use_gpu};
use crate::host::gpu::GPU;
use crate::host::job::{self, TRACE};
use crate::host::steps::table;

pub fn tests() -> Vec<Test> {
    let needs = [Need::Root, GPU, Need::Program("strip"), Need::Program("nm")];
    vec![
        Test::new("a_stripped_copy_shows_its_calls", &needs, stripped),
        Test::new("another_command_is_no_rank", &[Need::Root], another_command),
    ]
}

fn stripped(scratch: &Scratch) -> Result<()> {
    use_gpu(scratch)?;
    scratch
        .run(
            "strip",
            Command::new("strip")
                .args(["-o", "ibtrace"])
                .arg(ibtrace_path()),
        )?
        .expect_code(0)?;
    let exports = |file| -> Result<BTreeSet<String>> {
        let listing = scratch.run(
            "nm",
            Command::new("nm").args(["-D", "--defined-only"]).arg(file),
        )?;
        Ok(listing
            .stdout
            .split_whitespace()
            .filter(|word| word.starts_with("nccl"))
            .map(String::from)
            .collect())
    };
    assert_eq!(
        exports(scratch.path("ibtrace"))?,
        exports(engine_library())?
    );

    let mut reference = trainer::command(scratch, "./ibtrace");
    reference.args("reference --count 5 -n 3 --collective all_reduce,sendrecv".split(' '));
    let (_, trace) = job::launch(scratch, &reference)?;
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    report.expect_verdict("healthy")?;
    let processes = report.json["processes"].as_array().into_iter().flatten();
    let ranks = processes.filter(|process| !process["rank"].is_null());
    assert_eq!(
        table(ranks, &["/rank", "/rank_source"]),
        json!([[0, "communicator"], [1, "communicator"]])
    );
    let libraries = trace
        .of_type("library")
        .filter(|library| library["family"] == "nccl");
    let versions: BTreeSet<_> = libraries
        .map(|library| library["version"].as_str())
        .collect();
    assert_eq!(versions, [Some("reference")].into());

    let counts = trace.counts();
    let names = [
        "ncclGetUniqueId",
        "ncclCommInitRank",
        "ncclSend",
        "ncclGroupEnd",
        "ncclCommDestroy",
    ];
    assert_eq!(names.map(|name| counts[name]), [1, 2, 8, 8, 2]);
    let mut sums = trace.calls_to("ncclAllReduce");
    sums.retain(|call| call["args"]["datatype"] == "ncclFloat32" && call["ret"] == 0);
    // Two ranks, in and out of place, one checked call and three timed.
    assert_eq!(sums.len(), 2 * 2 * 4);
    Ok(())
}

/// Neither the tracer nor the traced `explain` may pass for a program that has NCCL.
fn another_command(scratch: &Scratch) -> Result<()> {
    let script = r#"RANK=3 "$IBTRACE" explain absent.jsonl; exit 0"#;
    let (_, trace) = job::launch(scratch, &job::shell(script))?;
    assert_eq!(trace.of_type("library").count(), 0);
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    report.expect_verdict("inconclusive")?;
    assert_eq!(report.json["processes"], json!([]));
    Ok(())
}
