//! Each release of PyTorch runs across nodes and from a CUDA graph, and no collective is missed.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Need, Scratch, Test};

use super::GPU;
use super::nccl::NAMESPACES;
use super::run::{NODES, Run, launcher, text};

pub struct Release {
    /// Its folder in the lab.
    pub folder: &'static str,
    nccl: &'static str,
    runtime: &'static str,
    /// The backend `nccl2` splits a new group from the first. The old one gives it an id of its own.
    splits: bool,
}

pub static RELEASES: [Release; 2] = [
    Release {
        folder: "torch/2.8.0",
        nccl: "2.27.3",
        runtime: "libcudart.so.12",
        splits: false,
    },
    Release {
        folder: "torch/2.16.0",
        nccl: "2.32.3",
        runtime: "libcudart.so.13",
        splits: true,
    },
];

pub fn tests() -> Vec<Test> {
    let of_release = |release: &'static Release| {
        let needs = [
            &[Need::Root, GPU, Need::Lab(release.folder)],
            &NAMESPACES[..],
        ]
        .concat();
        [
            Test::new("two_nodes", &needs, |scratch| {
                let run = Run::on_two_nodes(scratch, &mut release.on_two_nodes())?;
                release.expect_every_collective(&run)?;
                run.report.expect_verdict("healthy")
            }),
            Test::new("graph", &needs, |scratch| graph(scratch, release)).only_in_full(),
        ]
        .map(|test| test.under(release.version()).under("pytorch"))
    };
    RELEASES.iter().flat_map(of_release).collect()
}

impl Release {
    pub fn version(&self) -> &str {
        self.folder.trim_start_matches("torch/")
    }

    /// The healthy case of train.py, with one rank on each node.
    pub fn on_two_nodes(&self) -> Command {
        let mut job = launcher("two-nodes", &["healthy"]);
        job.env("TORCH", self.version());
        job
    }

    /// Each of its ten steps reduces 1 MiB in one group and 4 KiB in another. A barrier follows.
    pub fn expect_every_collective(&self, run: &Run) -> Result<()> {
        run.expect_all_say(2, "done")?;
        assert_eq!(run.libraries("nccl"), [("libnccl.so.2", self.nccl)]);
        let runtimes = run.libraries("cuda_runtime");
        ensure!(runtimes.contains(&(self.runtime, "")), "{runtimes:?}");
        assert_eq!(run.hosts(), NODES);
        let expected = json!([
            {"ranks": [0, 1], "is_split": false, "all-reduce": [11, (10 << 20) + 4]},
            {"ranks": [0, 1], "is_split": self.splits, "all-reduce": [10, 10 << 12]},
        ]);
        assert_eq!(run.communicators(), expected, "{}", run.report.text);
        for rank in 0..2 {
            let calls = run.calls_of(rank);
            assert_eq!(calls.filter(|it| it["name"] == "ncclAllReduce").count(), 21);
        }
        Ok(())
    }
}

fn graph(scratch: &Scratch, release: &Release) -> Result<()> {
    let mut job = launcher("torchrun", &["graphs", "healthy"]);
    job.envs([("TORCH", release.version()), ("RANKS", "2")]);
    let run = Run::on_one_host(scratch, &job)?;
    run.expect_all_say(2, "done")?;
    let expected = [
        "ncclAllReduce",
        "cuStreamBeginCapture",
        "ncclAllReduce",
        "cuStreamEndCapture",
        // The barrier at the end.
        "ncclAllReduce",
    ];
    for rank in 0..2 {
        let names = run.calls_of(rank).map(|call| text(&call["name"]));
        let traced: Vec<_> = names.filter(|name| expected.contains(name)).collect();
        assert_eq!(traced, expected, "rank {rank}");
    }
    run.report.expect_verdict("healthy")
}
