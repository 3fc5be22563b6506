//! Each kind of hang, traced from the start of its ranks.

use std::{fs, ops::Range};

use anyhow::Result;
use support::{Report, Scratch, Test, wait_for_file};

use super::hanger::{
    self, Expected, NOTHING_FINISHES, ODD, ON_HOST, POLLING, STALL, Variables, expect,
};
use crate::host::{nccl_api::trainer::TRACED_NEEDS, preflight::hardware};

const CHECKING: Variables = &[("IBTRACE_CHECK_COLLECTIVES", "1")];
const BEHIND: &[&str] = &[
    "3 ranks wait in all-reduce 6; rank 2 on node0 is asleep",
    "load_batch",
];

/// A name, the scenario of four ranks, its variables and the finding.
#[rustfmt::skip]
const HANGS: [(&str, &str, Variables, Expected); 18] = [
    ("straggler", "straggler", &[], expect("straggler-rank", &[ODD], BEHIND)),
    ("straggler_polled", "straggler", POLLING, expect("straggler-rank", &[ODD], BEHIND)),
    ("straggler_on_host", "straggler", ON_HOST, expect("straggler-rank", &[ODD], BEHIND)),
    ("chain", "chain", &[], expect("straggler-rank", &[ODD], &["and rank 1 on node0 waits", "for rank 3"])),
    ("count", "count", &[], expect("collective-mismatch", &[ODD], &["in the count of all-reduce 6"])),
    ("datatype", "datatype", CHECKING, expect("collective-mismatch", &[ODD], &["in the datatype of all-reduce 6"])),
    ("call", "call", ON_HOST, expect("collective-mismatch", &[ODD], &["calls ncclBroadcast where 3 ranks made all-reduce 6"])),
    ("never_joins", "never-joins", &[], expect("rank-missing", &[ODD], &["has not joined", "load_batch"])),
    ("killed", "killed", &[], expect("peer-failed-first", &[ODD], &["was killed by SIGKILL"])),
    ("finishes_early_on_gpus", "finishes-early", &[], expect("peer-failed-first", &[ODD], &["exited with 0"])),
    ("finishes_early", "finishes-early", ON_HOST, expect("peer-failed-first", &[ODD], &["exited with 0"])),
    ("order", "order", &[], expect("communicator-order", &[ODD], &["the other way round"])),
    ("order_enqueued", "order-enqueued", POLLING, expect("communicator-order", &[ODD], &["the other way round"])),
    ("receive_first", "receive-first", &[], expect("communicator-order", &[0, 1, 2, 3], &["transfer 1 from"])),
    ("gpu_before", "gpu-before", &[], expect("gpu-stall", &[ODD], &["waits for its own GPU", "drain node0"])),
    ("gpu_behind", "gpu-behind", POLLING, expect("gpu-stall", &[ODD], &["has not got to it on its GPU"])),
    ("same_gpu", "same-gpu", NOTHING_FINISHES, expect("rank-gpu-mapping", &[ODD], &["use the same GPU, 0"])),
    ("nothing_to_blame", "later", &[], expect("unexplained-failure", &[], &["all have enqueued it"])),
];

/// The ranks that one tracer follows, and what makes their host.
type Host<'a> = (Range<u32>, &'a str);

pub fn tests() -> Vec<Test> {
    let of_one_host = HANGS.map(|(name, scenario, variables, expected)| {
        Test::new(name, TRACED_NEEDS, move |scratch| {
            run(scratch, scenario, variables, &[(0..4, "")], expected).map(drop)
        })
    });
    let others = [
        Test::new("two_gpus_behind_acs", TRACED_NEEDS, |scratch| {
            let tree = hardware::two_gpus_behind_acs(scratch)?;
            let expected = expect("pcie-acs-iommu", &[], &["2 ranks wait in all-reduce 1"]);
            let report = run(
                scratch,
                "first",
                NOTHING_FINISHES,
                &[(0..2, &tree)],
                expected,
            )?;
            assert_eq!(report.findings()[0]["confidence"], "likely");
            Ok(())
        }),
        Test::new(
            "acs_after_collectives_have_worked",
            TRACED_NEEDS,
            |scratch| {
                let tree = hardware::two_gpus_behind_acs(scratch)?;
                let expected = expect("unexplained-failure", &[], &["all have enqueued it"]);
                run(scratch, "later", &[], &[(0..2, &tree)], expected).map(drop)
            },
        ),
        Test::new("none_completes_across_hosts", TRACED_NEEDS, |scratch| {
            let expected = expect("fabric-loss", &[], &["4 ranks wait in all-reduce 6"]);
            run(scratch, "later", &[], &[(0..2, ""), (2..4, "")], expected).map(drop)
        }),
        Test::new("straggler_across_hosts", TRACED_NEEDS, across_hosts),
    ];
    of_one_host.into_iter().chain(others).collect()
}

fn across_hosts(scratch: &Scratch) -> Result<()> {
    let hosts = [(0..2, ""), (2..3, ""), (3..4, "")];
    let words = &["3 ranks wait in all-reduce 6; rank 2 on node1"];
    run(
        scratch,
        "straggler",
        &[],
        &hosts,
        expect("straggler-rank", &[ODD], words),
    )?;

    let folder = hanger::folder(scratch)?;
    fs::remove_file(folder.join("node1"))?;
    expect("rank-missing", &[ODD], &["no call of rank 2"]).check(&Report::of(scratch, &folder)?)
}

/// Traces a job until its report is the expected one, and checks that again once tracing has ended.
fn run(
    scratch: &Scratch,
    scenario: &str,
    variables: Variables,
    hosts: &[Host],
    expected: Expected,
) -> Result<Report> {
    hanger::build(scratch)?;
    let folder = hanger::folder(scratch)?;
    let size = hosts.iter().map(|(ranks, _)| ranks.end).max().unwrap_or(0);
    let (mut jobs, mut tracers) = (Vec::new(), Vec::new());
    for (number, (ranks, setup)) in hosts.iter().enumerate() {
        let name = format!("node{number}");
        let mut job = hanger::job(scratch, scenario, ranks.clone(), size);
        let mut job = hanger::start(
            scratch,
            &name,
            job.envs(variables.iter().copied()).env("GO", "go"),
        )?;
        let mut tracer = hanger::ibtrace_after(&format!("hostname {name}\n{setup}"));
        let (ready, pid) = (format!("{name}.ready"), job.pid().to_string());
        tracer
            .args(STALL)
            .args(["--ready-file", &ready, "-p", &pid]);
        tracer.arg("-o").arg(folder.join(&name));
        tracers.push(scratch.spawn(&format!("{name}-tracer"), &mut tracer)?);
        wait_for_file(&scratch.path(&ready))?;
        job.send("\n")?;
        jobs.push(job);
    }
    let traces: Vec<_> = (0..hosts.len())
        .map(|it| folder.join(format!("node{it}")))
        .collect();
    hanger::go(scratch, &traces, size)?;
    hanger::wait_for_report(scratch, &folder, |report| Ok(expected.is_met_by(report)))?;
    for tracer in &mut tracers {
        // It has ended by itself if its ranks have.
        let _ = tracer.signal(libc::SIGTERM);
        tracer.wait()?;
    }
    let report = Report::of(scratch, &folder)?;
    expected.check(&report)?;
    Ok(report)
}
