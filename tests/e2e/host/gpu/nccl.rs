//! Each version of NCCL moves its data over each transport, and the trace has every call of it.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use support::{Need, Scratch, Test};

use super::GPU;
use super::run::{NODES, Run, launcher, text};

/// One release of each series.
pub const VERSIONS: [&str; 10] = [
    OLDEST, "2.24.3", "2.25.1", "2.26.5", DEFAULT, "2.28.9", "2.29.7", "2.30.7", "2.31.2", NEWEST,
];
pub const OLDEST: &str = "2.23.4";
pub const DEFAULT: &str = "2.27.5";
pub const NEWEST: &str = "2.32.7";
/// What it takes to make tests/lab/nodes.
pub const NAMESPACES: [Need; 2] = [Need::Program("ip"), Need::Program("nsenter")];
/// The floats in a buffer. Two, three and four ranks can share them evenly.
const COUNT: u64 = 49152;
const STEPS: usize = 10;

type Body = fn(&Scratch, &str) -> Result<()>;

pub fn tests() -> Vec<Test> {
    // Each with the versions that a plain run of the tests tries.
    let cases: [(_, Body, &[_]); _] = [
        ("two_nodes", two_nodes, &[OLDEST, DEFAULT, NEWEST]),
        ("shared_memory", shared_memory, &[DEFAULT]),
        ("graph", graph, &[DEFAULT, NEWEST]),
    ];
    let mut tests = Vec::new();
    for (name, body, core) in cases {
        for version in VERSIONS {
            let needs = [&[Need::Root, GPU, Need::Nccl(version)], &NAMESPACES[..]].concat();
            let name = format!("nccl::{version}::{name}");
            let test = Test::new(name, &needs, move |scratch| body(scratch, version));
            tests.push(match core.contains(&version) {
                true => test,
                false => test.only_in_full(),
            });
        }
    }
    tests
}

/// The healthy case of rank.c, under this launcher. NCCL logs into the scratch folder.
pub fn healthy(script: &str, version: &str, ranks: u64) -> Command {
    let mut job = launcher(script, &["healthy"]);
    job.env("USE_NCCL", version).envs([
        ("RANKS", &*ranks.to_string()),
        ("COUNT", &*COUNT.to_string()),
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_DEBUG_FILE", "nccl.%p.log"),
    ]);
    job
}

/// The transports that NCCL itself says it has connected.
pub fn transports(scratch: &Scratch) -> Result<Vec<String>> {
    let mut found = BTreeSet::new();
    for entry in fs::read_dir(scratch.path(""))? {
        let path = entry?.path();
        if path.extension().is_none_or(|ending| ending != "log") {
            continue;
        }
        for line in fs::read_to_string(path)?.lines() {
            // Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0
            if let Some((_, way)) = line.split_once("] via ") {
                let way = way.strip_prefix("NET/").unwrap_or(way);
                found.extend(way.split(['/', ' ']).next().map(String::from));
            }
        }
    }
    Ok(Vec::from_iter(found))
}

/// Holds the trace and the report to what rank.c does when it is healthy.
pub fn expect_every_call(run: &Run, version: &str, ranks: u64) -> Result<()> {
    let steps = ["ncclAllReduce"; STEPS];
    expect_calls(run, version, ranks, &steps)?;
    let (whole, share) = (4 * COUNT, 4 * COUNT / ranks);
    let world = json!({
        "ranks": Vec::from_iter(0..ranks), "is_split": false,
        "all-reduce": [STEPS, STEPS as u64 * whole],
        "broadcast": [1, whole], "reduce": [1, whole],
        "all-gather": [1, share], "reduce-scatter": [1, share],
        "send": [1, whole], "receive": [1, whole],
    });
    let reversed = Vec::from_iter((0..ranks).rev());
    let split = json!({"ranks": reversed, "is_split": true, "all-reduce": [1, whole]});
    assert_eq!(run.communicators(), json!([world, split]));
    Ok(())
}

/// Each rank's calls of NCCL and its captures, in order, if `steps` are those of its ten steps.
fn expect_calls(run: &Run, version: &str, ranks: u64, steps: &[&str]) -> Result<()> {
    run.expect_all_say(ranks, "done, all results right")?;
    assert_eq!(run.libraries("nccl"), [("libnccl.so.2", version)]);
    let afterwards = "ncclBroadcast ncclReduce ncclAllGather ncclReduceScatter \
        ncclGroupStart ncclSend ncclRecv ncclGroupEnd \
        ncclCommSplit ncclAllReduce ncclCommDestroy ncclCommDestroy";
    for rank in 0..ranks {
        let mut expected = Vec::from_iter((rank == 0).then_some("ncclGetUniqueId"));
        expected.push("ncclCommInitRank");
        expected.extend(steps.iter().copied().chain(afterwards.split(' ')));
        let traced: Vec<_> = run
            .calls_of(rank)
            .map(|call| text(&call["name"]))
            .filter(|name| name.starts_with("nccl") || name.ends_with("Capture"))
            // NCCL and the stand-in ask for this themselves.
            .filter(|name| *name != "ncclGetVersion")
            .collect();
        assert_eq!(traced, expected, "rank {rank}:\n{}", run.report.text);
    }
    Ok(())
}

fn two_nodes(scratch: &Scratch, version: &str) -> Result<()> {
    let mut job = healthy("two-nodes", version, 4);
    let run = Run::on_two_nodes(scratch, job.env("NCCL_MAX_NCHANNELS", "2"))?;
    assert_eq!(transports(scratch)?, ["P2P", "Socket"]);
    expect_every_call(&run, version, 4)?;
    assert_eq!(run.hosts(), NODES.map(|node| [node; 2]).concat());
    run.report.expect_verdict("healthy")
}

fn shared_memory(scratch: &Scratch, version: &str) -> Result<()> {
    let mut job = healthy("job", version, 3);
    let run = Run::on_one_host(scratch, job.env("STANDIN_P2P", "0"))?;
    assert_eq!(transports(scratch)?, ["SHM"]);
    expect_every_call(&run, version, 3)?;
    run.report.expect_verdict("healthy")
}

/// NCCL is called once, in the capture. Over a network, each replay must also wake its proxy thread.
fn graph(scratch: &Scratch, version: &str) -> Result<()> {
    let mut job = healthy("two-nodes", version, 2);
    let run = Run::on_two_nodes(scratch, job.env("GRAPH", "1"))?;
    assert_eq!(transports(scratch)?, ["Socket"]);
    let capture = [
        "cuStreamBeginCapture",
        "ncclReduce",
        "ncclBroadcast",
        "cuStreamEndCapture",
    ];
    expect_calls(&run, version, 2, &capture)?;
    run.report.expect_verdict("healthy")
}
