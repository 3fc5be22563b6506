//! The time of collectives on a cable of a known rate, and what the metrics, the page and a diff make of it.
//!
//! No load can make a transfer faster than the cable, and a late rank is later than any load makes it.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Need, Report, Scratch, Test, ibtrace, source, wait_until};

use super::{
    communicators::workers::{for_versions, needs},
    export::prometheus::{PROMETHEUS, Prometheus, metrics_address},
    gpu::{
        compile,
        nccl::{DEFAULT, NEWEST, OLDEST},
        pytorch::RELEASES,
        run::{Run, launcher, text},
    },
    job::{self, TRACE},
};

/// Of 50 Mb/s, what TCP's headers leave, in GB/s.
const CABLE: f64 = 50e-3 / 8.0 * 1448.0 / 1514.0;
const LATE_MS: u64 = 500;
pub const KINDS: [&str; 3] = ["all-gather", "all-reduce", "reduce-scatter"];

pub fn tests() -> Vec<Test> {
    let mut tests = for_versions("a_late_rank", "2.27", &[DEFAULT], |scratch, version| {
        on_a_cable(scratch, version, "late")
    });
    let with_prometheus = [needs(DEFAULT), vec![PROMETHEUS]].concat();
    tests.extend([
        Test::new("a_late_gpu", &needs(NEWEST), |scratch| {
            on_a_cable(scratch, NEWEST, "late-gpu")
        }),
        Test::new("after_an_attach_and_as_metrics", &with_prometheus, attached),
        Test::new("a_flood_is_sampled_without_a_gap", &needs(DEFAULT), flood).only_in_full(),
        Test::new("none_over_shared_memory", &needs(DEFAULT), |scratch| {
            expect_none(
                scratch,
                timed(scratch, "job", DEFAULT, "even")?.env("STANDIN_P2P", "0"),
            )
        }),
        Test::new("none_from_an_old_nccl", &needs(OLDEST), |scratch| {
            expect_none(
                scratch,
                timed(scratch, "job", OLDEST, "even")?.env("PER_HOST", "1"),
            )
        }),
        Test::new("a_slow_cable_in_a_diff", &needs(DEFAULT), diffed),
    ]);
    for case in ["even", "rotating"] {
        let body = move |scratch: &Scratch| on_a_cable(scratch, DEFAULT, case);
        tests.push(Test::new(format!("ranks::{case}"), &needs(DEFAULT), body).only_in_full());
    }
    for release in &RELEASES {
        let needs = [needs(DEFAULT), vec![Need::Lab(release.folder)]].concat();
        let name = format!("pytorch::{}", release.version());
        let test = Test::new(name, &needs, |scratch| pytorch(scratch, release.version()));
        tests.push(test.only_in_full());
    }
    tests
}

pub fn timed(scratch: &Scratch, script: &str, version: &str, case: &str) -> Result<Command> {
    let mut job = launcher(script, &[case]);
    job.env("PROGRAM", compile(scratch, "timed", version)?);
    job.envs([("USE_NCCL", version), ("KIB", "512"), ("ROUNDS", "3")]);
    job.env("LATE_MS", LATE_MS.to_string());
    Ok(job)
}

fn rows(report: &Report) -> &[Value] {
    report.json["bandwidth"].as_array().map_or(&[], |it| it)
}

/// Each of these kinds of this size has a time that the cable allows, and that holds no late rank's delay.
pub fn expect_true_times(report: &Report, kinds: &[&str], bytes: u64, cable: f64) -> Result<()> {
    let rows = Vec::from_iter(rows(report).iter().filter(|it| it["bytes"] == bytes));
    let found = BTreeSet::from_iter(rows.iter().map(|it| text(&it["kind"])));
    ensure!(found.iter().eq(kinds), "{}", report.text);
    for row in rows {
        let number = |name: &str| row[name].as_f64().unwrap_or(f64::NAN);
        let share = if row["kind"] == "all-reduce" {
            1.0
        } else {
            0.5
        };
        let on_the_cable = bytes as f64 * share / cable;
        let is_true = (0.9 * on_the_cable..on_the_cable + LATE_MS as f64 * 0.8e6)
            .contains(&number("time_ns"))
            && (number("algbw") * number("time_ns") / bytes as f64 - 1.0).abs() < 1e-6
            && (number("busbw") / number("algbw") - share).abs() < 1e-6;
        ensure!(is_true && report.text.contains(", busbw "), "{row}");
    }
    Ok(())
}

fn on_a_cable(scratch: &Scratch, version: &str, case: &str) -> Result<()> {
    let mut job = timed(scratch, "two-nodes", version, case)?;
    let run = Run::on_two_nodes(scratch, job.env("RATE", "50"))?;
    expect_true_times(&run.report, &KINDS, 512 << 10, CABLE)?;
    // One host alone cannot tell a late peer from a slow cable.
    let alone = Report::of(scratch, &scratch.path("node0.jsonl"))?;
    let figures = rows(&alone)
        .iter()
        .map(|it| json!([it["basis"], it["time_ns"], it["busbw"]]));
    assert_eq!(Vec::from_iter(figures), [json!(["span", null, null])]);
    Ok(())
}

fn pytorch(scratch: &Scratch, version: &str) -> Result<()> {
    let mut job = launcher("two-nodes", &["slow"]);
    job.envs([("TORCH", version), ("STEPS", "100"), ("RATE", "5")]);
    let run = Run::on_two_nodes(scratch, job.env("SCRIPT", source("lab/gpu/pace.py")))?;
    expect_true_times(&run.report, &["all-reduce"], 64 << 10, CABLE / 10.0)
}

fn expect_none(scratch: &Scratch, job: &mut Command) -> Result<()> {
    let run = Run::on_one_host(scratch, job)?;
    assert_eq!(run.trace.of_type("proxy_span").count(), 0);
    ensure!(rows(&run.report).is_empty() && !run.report.text.contains("busbw"));
    run.report.expect_verdict("healthy")
}

fn attached(scratch: &Scratch) -> Result<()> {
    let mut job = timed(scratch, "two-nodes", DEFAULT, "even")?;
    let mut job = scratch.spawn("job", job.envs([("RATE", "50"), ("UNTIL", "stop")]))?;
    for rank in 0..2 {
        job.wait_for_output(&format!("rank {rank}: running"))?;
    }
    let mut tracer = job::attach(scratch, &job, &["--quiet", "--metrics", "127.0.0.1:0"])?;
    let prometheus = Prometheus::scraping(scratch, &metrics_address(scratch)?)?;
    let busbw = r#"ibtrace_collective_busbw_bytes_per_second{basis="transfer"}"#;
    prometheus.wait_for(&format!("count({busbw} < {}) == 3", 1.1e9 * CABLE))?;
    prometheus.wait_for("count(ibtrace_rank_operations_total > 12) == 2")?;
    // They do nothing but wait.
    let share =
        "rate(ibtrace_rank_waiting_seconds_total[1m]) / rate(ibtrace_rank_seconds_total[1m])";
    prometheus.wait_for(&format!("count({share} > 0.5 <= 1.01) == 2"))?;
    fs::write(scratch.path("stop"), "")?;
    job.wait()?.expect_code(0)?;
    tracer.wait()?;
    let report = Report::of(scratch, &scratch.path(TRACE))?;
    expect_true_times(&report, &KINDS, 512 << 10, CABLE)
}

/// The budget is so small that the hooks are paused within a few hundred collectives.
fn flood(scratch: &Scratch) -> Result<()> {
    let mut job = timed(scratch, "job", DEFAULT, "even")?;
    job.envs([("PER_HOST", "1"), ("KIB", "4"), ("UNTIL", "stop")]);
    let options = ["--quiet", "--budget", "0.1%"];
    let mut tracer = scratch.spawn("live", &mut job::traced(&options, &job))?;
    wait_until("the hooks to be paused, and to come back", || {
        let text = fs::read_to_string(scratch.path(TRACE)).unwrap_or_default();
        let spans = text.lines().filter(|it| it.contains("\"proxy_span\""));
        let spans = spans.filter_map(|it| serde_json::from_str::<Value>(it).ok());
        let numbers = BTreeSet::from_iter(spans.filter_map(|it| it["operation"].as_u64()));
        let mut steps = numbers.iter().zip(numbers.iter().skip(1));
        Ok(steps.any(|(before, after)| after - before > 2 * before.max(&200)))
    })?;
    fs::write(scratch.path("stop"), "")?;
    let run = Run::of(scratch, tracer.wait()?.expect_code(0)?)?;
    let spans = run.trace.of_type("proxy_span").count();
    ensure!(spans < run.trace.calls_to("ncclAllReduce").len(), "{spans}");
    let mut gaps = run.trace.of_type("gap");
    ensure!(gaps.all(|it| !it.to_string().to_lowercase().contains("proxy")));
    run.report.expect_verdict("healthy")
}

fn diffed(scratch: &Scratch) -> Result<()> {
    for (name, rate) in [("fast", "1000"), ("slow", "5")] {
        let mut job = timed(scratch, "two-nodes", DEFAULT, "even")?;
        job.envs([("RATE", rate), ("KIB", "256"), ("ROUNDS", "5")]);
        Run::on_two_nodes(scratch, &mut job)?;
        fs::rename(scratch.path(TRACE), scratch.path(name))?;
    }
    let mut diff = ibtrace();
    diff.args(["diff", "--json", "--html=page.html", "fast", "slow"]);
    let diff: Value = serde_json::from_str(&scratch.run("diff", &mut diff)?.stdout)?;
    let slowdown = &diff["slowdown"];
    ensure!(
        slowdown["slower"] == "B" && slowdown["cause"] == "network",
        "{slowdown}"
    );
    let page = fs::read_to_string(scratch.path("page.html"))?;
    for words in [
        text(&slowdown["text"]),
        "Bus bandwidth",
        "rank 1 on node1",
        "<svg",
    ] {
        ensure!(page.contains(words), "the page lacks {words}");
    }
    ensure!(!diff["timing"].to_string().contains("ncclAllReduce"));
    Ok(())
}
