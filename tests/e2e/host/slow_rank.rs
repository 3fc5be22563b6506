//! Real PyTorch with a rank that is slow, and with what only looks so. tests/lab/gpu/pace.py has the cases.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Need, Report, Scratch, Test, ibtrace_path, source};

use super::gpu::nccl::NAMESPACES;
use super::gpu::run::{NODES, Run, launcher, text};
use super::gpu::{GPU, pytorch::RELEASES};
use super::job::{self, TRACE};

const LOAD_BATCH: &str = "in `load_batch` (pace.py:";

/// Model-labelled: a case, its steps, and what the advice must say of rank 2.
const SLOW: [(&str, u32, &str); 12] = [
    ("slow", 100, LOAD_BATCH),
    // Less than a minute. So small a delay need not show in the samples.
    ("slightly", 1800, ""),
    ("later", 200, LOAD_BATCH),
    ("to-cpu", 100, LOAD_BATCH),
    ("polls", 100, LOAD_BATCH),
    ("no-wait", 100, LOAD_BATCH),
    ("first-waits", 100, LOAD_BATCH),
    ("metrics", 100, LOAD_BATCH),
    ("loader", 150, "waits for data"),
    ("gpu", 100, "its GPU"),
    ("kernels", 100, "its GPU"),
    ("starved", 60, "starved of CPU"),
];
/// A case in which no rank is at fault, its steps, and how often it is run.
const EVEN: [(&str, u32, u32); 6] = [
    ("even", 400, 10),
    ("rotating", 100, 10),
    ("pipeline", 150, 10),
    ("checkpoint", 120, 10),
    ("shifts", 120, 1),
    ("overlapped", 60, 1),
];

pub fn tests() -> Vec<Test> {
    let needs = |folder| [&[Need::Root, GPU, Need::Lab(folder)], &NAMESPACES[..]].concat();
    let (old, new) = (needs(RELEASES[0].folder), needs(RELEASES[1].folder));
    let mut tests = Vec::new();
    for (case, steps, advice) in SLOW {
        tests.push(Test::new(case, &old, move |scratch| {
            let run = Run::on_one_host(scratch, &torchrun(case, steps))?;
            expect_slow(&run.report, &[2], advice)
        }));
    }
    tests.push(Test::new("nccl2", &new, |scratch| {
        let mut job = torchrun("slow", 100);
        let run = Run::on_one_host(scratch, job.env("TORCH", RELEASES[1].version()))?;
        expect_slow(&run.report, &[2], LOAD_BATCH)
    }));
    tests.push(Test::new("queued", &old, |scratch| {
        let mut job = launcher("two-nodes", &["queued"]);
        job.env("TORCH", RELEASES[0].version());
        let run = Run::on_two_nodes(scratch, job.env("SCRIPT", source("lab/gpu/pace.py")))?;
        expect_slow(&run.report, &[1], "its GPU")
    }));
    for (case, steps, runs) in EVEN {
        let test = |run| {
            let name = format!("run_{run:02}");
            Test::new(&name, &old, move |it| raises_nothing(it, case, steps)).under(case)
        };
        tests.extend((0..runs).map(test));
    }
    let full = tests.into_iter().map(Test::only_in_full);
    let host = Test::new("a_host_after_an_attach", &old, host_after_an_attach);
    full.chain([host]).collect()
}

fn torchrun(case: &str, steps: u32) -> Command {
    let mut job = launcher("torchrun", &["pace", case]);
    job.env("STEPS", steps.to_string());
    job
}

fn expect_slow(report: &Report, ranks: &[u32], advice: &str) -> Result<()> {
    let told = report.findings().iter();
    let told = Vec::from_iter(told.map(|it| json!([it["rule"], it["ranks"], it["effect"]])));
    ensure!(
        told == [json!(["slow-rank", ranks, "slowdown"])]
            && report.text.starts_with("SLOW ")
            && text(&report.json["advice"]).contains(advice)
            && report.json["drain"] == json!([]),
        "{}",
        report.text
    );
    Ok(())
}

/// Beside a process that spins for each core.
fn raises_nothing(scratch: &Scratch, case: &str, steps: u32) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let spin = |core| {
        scratch.spawn(
            &format!("spin{core}"),
            &mut job::shell("while :; do :; done"),
        )
    };
    let _busy = (0..cores).map(spin).collect::<Result<Vec<_>>>()?;
    let run = Run::on_one_host(scratch, &torchrun(case, steps))?;
    run.report.expect_verdict("healthy")
}

/// Each node's ibtrace attaches to its rank once that is at work. The second node's clock is four years ahead.
fn host_after_an_attach(scratch: &Scratch) -> Result<()> {
    let attach = r#"ibtrace=$1 out=$(hostname).out; shift
        "$@" >"$out" &
        until grep -q 'at work' "$out"; do kill -0 $! || exit 1; sleep 0.1; done
        "$ibtrace" --quiet -o %h.jsonl -p $!
        wait $!"#;
    let mut job = launcher("two-nodes", &["host", "sh", "-c", attach, "sh"]);
    job.arg(ibtrace_path()).env("STEPS", "250");
    job.env("TORCH", RELEASES[0].version());
    job.env("SCRIPT", source("lab/gpu/pace.py"));
    let mut job = scratch.spawn("live", job.env_remove("NCCL_RAS_ENABLE"))?;
    job.wait_at_most(Duration::from_secs(200))?.expect_code(0)?;

    let [first, second] = NODES.map(|it| fs::read_to_string(scratch.path(&format!("{it}.jsonl"))));
    let second = second?;
    let (_, rest) = second.split_once(r#""time":""#).unwrap_or_default();
    let year: u32 = rest.get(..4).unwrap_or_default().parse()?;
    let second = second.replace(&format!("\"{year}-"), &format!("\"{}-", year + 4));
    fs::write(scratch.path(TRACE), first? + &second)?;
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    ensure!(
        report.text.contains("rank 1 on node1 keeps"),
        "{}",
        report.text
    );
    expect_slow(&report, &[1], LOAD_BATCH)
}
