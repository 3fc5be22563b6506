//! Real NCCL's collectives between two nodes, over Soft-RoCE, on the stand-in GPU.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Need, OldKernel, Scratch, Test};

use super::GUEST;
use crate::host::bandwidth;
use crate::host::gpu::run::{NODES, Run, text};
use crate::host::gpu::{GPU, nccl, pytorch};

pub fn tests() -> Vec<Test> {
    let of_nccl = nccl::VERSIONS.map(|version| {
        let needs = [GUEST, GPU, Need::Nccl(version)];
        let name = format!("gpu::nccl::{version}");
        let test = Test::new(name, &needs, move |scratch| collectives(scratch, version));
        match version {
            nccl::DEFAULT => test,
            _ => test.only_in_full().on_old_kernel(OldKernel::Never),
        }
    });
    let of_pytorch = pytorch::RELEASES.each_ref().map(|release| {
        let needs = [GUEST, GPU, Need::Lab(release.folder)];
        let name = format!("gpu::pytorch::{}", release.version());
        let test = Test::new(name, &needs, |scratch| {
            let run = over_soft_roce(scratch, &mut release.on_two_nodes())?;
            release.expect_every_collective(&run)?;
            expect_connected(&run, 2)
        });
        test.only_in_full().on_old_kernel(OldKernel::Never)
    });
    let needs = [
        GUEST,
        GPU,
        Need::Nccl(nccl::DEFAULT),
        Need::Lab("include/nccl.h"),
    ];
    let timed = Test::new("gpu::bandwidth", &needs, on_a_cable).only_in_full();
    of_pytorch
        .into_iter()
        .chain(of_nccl)
        .chain([timed])
        .collect()
}

fn over_soft_roce(scratch: &Scratch, job: &mut Command) -> Result<Run> {
    let run = Run::on_two_nodes(scratch, job);
    if run.is_err() {
        // A launcher that was killed has left its adapters, which the guest's next test would find.
        scratch.run(
            "unplug",
            Command::new("ip").args(["link", "delete", "roce0"]),
        )?;
    }
    run
}

fn on_a_cable(scratch: &Scratch) -> Result<()> {
    let mut job = bandwidth::timed(scratch, "two-nodes", nccl::DEFAULT, "late")?;
    job.envs([("RATE", "1"), ("KIB", "32"), ("ROUNDS", "8")]);
    let run = over_soft_roce(scratch, &mut job)?;
    bandwidth::expect_true_times(&run.report, &bandwidth::KINDS, 32 << 10, 1e-3 / 8.0)
}

fn collectives(scratch: &Scratch, version: &str) -> Result<()> {
    let run = over_soft_roce(scratch, &mut nccl::healthy("two-nodes", version, 2))?;
    assert_eq!(nccl::transports(scratch)?, ["IB"]);
    nccl::expect_every_call(&run, version, 2)?;
    assert_eq!(run.hosts(), NODES);
    // The ring, the sends, and the ring of the split.
    expect_connected(&run, 3)
}

/// For each of these `connections`, each node has a queue pair to send on and one to receive on.
fn expect_connected(run: &Run, connections: usize) -> Result<()> {
    let [first, second] = [0, 1].map(|rank| {
        let calls = run.calls_of(rank);
        let ready = calls.filter(|call| call["args"]["attr"]["qp_state"] == "IBV_QPS_RTR");
        let ends = ready.map(|call| {
            assert_eq!(text(&call["object"]["device"]), NODES[rank as usize]);
            let peer = &call["args"]["attr"]["dest_qp_num"];
            (call["object"]["qp_num"].as_u64(), peer.as_u64())
        });
        BTreeSet::from_iter(ends)
    });
    assert_eq!(first.len(), 2 * connections);
    let mirrored = second.into_iter().map(|(own, peer)| (peer, own));
    assert_eq!(first, mirrored.collect());

    // The stand-in has no GPUDirect RDMA, and that is all there is to find.
    let findings = run.report.findings().iter();
    let findings = Vec::from_iter(findings.map(|it| json!([it["rule"], it["ranks"]])));
    let expected = [json!(["gdr-disabled", [0, 1]])];
    ensure!(findings == expected, "{findings:?}\n{}", run.report.text);
    Ok(())
}
