//! Real losses, by netem, and real ports that are down, slow or flapping, between Soft-RoCE devices.

use std::{fs, process::Command};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use support::{Need, OldKernel, Process, Report, Scratch, Test, Trace, wait_until};

use super::{
    GUEST,
    run::{Run, TRACE, text},
};
use crate::host::{
    gpu::{self, GPU, nccl},
    job,
    preflight::{Checked, cause},
};

const PERFTEST: Need = Need::Program("ib_send_bw");

pub fn tests() -> Vec<Test> {
    let core = [
        Test::new("twenty_collectives", &[GUEST], twenty_collectives),
        Test::new("check", &[GUEST], check),
    ];
    let on_nccl = [GUEST, GPU, Need::Nccl(nccl::DEFAULT)];
    let long = [
        Test::new("attach", &[GUEST, PERFTEST], attach),
        Test::new("neighbour", &[GUEST, PERFTEST], neighbour),
        Test::new("flaps", &[GUEST, PERFTEST], flaps),
        Test::new("nccl::roce", &on_nccl, |scratch| {
            of_nccl(scratch, "IB", "node0 port 1", "node1 port 1")
        }),
        Test::new("nccl::tcp", &on_nccl, |scratch| {
            of_nccl(scratch, "Socket", "203.0.113.10", "203.0.113.11")
        }),
    ];
    let all = core.into_iter().chain(long.map(Test::only_in_full));
    all.map(|test| test.on_old_kernel(OldKernel::Never).under("links"))
        .collect()
}

fn shell(script: &str) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-ec", script]);
    shell
}

/// The devices `end0` and `end1`, on the two ends of a veth, which are `wire0` and `wire1`.
struct Cable<'a>(&'a Scratch);

impl<'a> Cable<'a> {
    fn lay(scratch: &'a Scratch) -> Result<Self> {
        let cable = Self(scratch);
        cable.run(
            "ip link add wire0 type veth peer name wire1
            for n in 0 1; do ip link set wire$n up; rdma link add end$n type rxe netdev wire$n; done
            chmod 666 /dev/infiniband/*",
        )?;
        cable.wait_for("ACTIVE")?;
        Ok(cable)
    }

    fn run(&self, script: &str) -> Result<()> {
        self.0
            .run("cable", &mut shell(script))?
            .expect_code(0)
            .map(drop)
    }

    fn wait_for(&self, state: &str) -> Result<()> {
        let read = |n| fs::read_to_string(format!("/sys/class/infiniband/end{n}/ports/1/state"));
        wait_until(state, || {
            Ok(read(0)?.contains(state) && read(1)?.contains(state))
        })
    }

    fn lose(&self, share: &str) -> Result<()> {
        self.run(&format!(
            "tc qdisc replace dev wire0 root netem loss {share}"
        ))
    }

    /// Both ends of a transfer from `end0` that outlasts any test. Its time-out bears a starved guest.
    fn busy(&self, label: &str, port: u16) -> Result<Process> {
        let script = format!(
            "options=(-x 0 -n 1000000 -N -F -s 16384 -t 4 -u 18 -e -p {port})
            ib_send_bw -d end1 \"${{options[@]}}\" >/dev/null &
            until [[ $(ss -Hltn 'sport = {port}') ]]; do sleep 0.2; done
            stdbuf -oL ib_send_bw -d end0 \"${{options[@]}}\" 127.0.0.1; wait"
        );
        let job = self.0.spawn(label, &mut shell(&script))?;
        job.wait_for_output("#bytes")?;
        Ok(job)
    }
}

impl Drop for Cable<'_> {
    fn drop(&mut self) {
        let _ = self.run("rdma link delete end0; rdma link delete end1; ip link delete wire0");
    }
}

fn findings(report: &Report) -> Value {
    let all = report.findings().iter();
    all.map(|it| json!([it["rule"], it["confidence"], it["effect"], it["action"]]))
        .collect()
}

fn expect_lossy(report: &Report, confidence: &str, words: &str) -> Result<()> {
    let expected = json!([["lossy-link", confidence, "slowdown", "investigate"]]);
    ensure!(
        findings(report) == expected && report.text.contains(words),
        "{}",
        report.text
    );
    Ok(())
}

/// Of the reference engine: two rows of one checked call and nine timed ones.
fn twenty_collectives(scratch: &Scratch) -> Result<()> {
    let cable = Cable::lay(scratch)?;
    let job = shell(&format!(
        "for n in 0 1; do
            NCCL_IB_HCA=end$n NCCL_IB_TIMEOUT=16 '{}' reference --ranks 2 --rank $n --address 127.0.0.1:29400 --count 16384 -n 9 &
            ranks[n]=$!
        done; wait ${{ranks[0]}}; wait ${{ranks[1]}}",
        support::ibtrace_path().display()
    ));
    let clean = Run::job(scratch, &job)?;
    clean.expect_healthy()?;
    let sent = |it: &Value| it["sent_packets"].as_u64().min(it["sent_bytes"].as_u64());
    ensure!(clean.trace.of_type("counters").filter_map(sent).max() > Some(1000));

    cable.lose("2%")?;
    let lossy = Run::job(scratch, &job)?;
    ensure!(lossy.live.status.success(), "{}", lossy.live);
    expect_lossy(
        &lossy.report,
        "likely",
        "between end0 port 1 on localhost and end1 port 1",
    )
}

/// The most that a counter of `end0` has risen by, in the trace so far.
fn rise(scratch: &Scratch, name: &str) -> Result<u64> {
    let text = fs::read_to_string(scratch.path(TRACE))?;
    let trace = Trace::parse(text.rsplit_once('\n').map_or("", |(whole, _)| whole))?;
    let own = trace
        .of_type("counters")
        .filter(|it| it["device"] == "end0");
    Ok(own
        .filter_map(|it| it["changes"][name].as_u64())
        .max()
        .unwrap_or(0))
}

/// Attaches to a job, and reports once `meanwhile` has raised a counter so far.
fn watch(
    scratch: &Scratch,
    job: &Process,
    meanwhile: impl Fn() -> Result<()>,
    until: (&str, u64),
) -> Result<Report> {
    let mut tracer = job::attach(scratch, job, &["--quiet"])?;
    wait_until("a sample", || {
        Ok(fs::read_to_string(scratch.path(TRACE))?.contains("\"counters\""))
    })?;
    meanwhile()?;
    wait_until(until.0, || Ok(rise(scratch, until.0)? >= until.1))?;
    tracer.signal(libc::SIGINT)?;
    tracer.wait()?;
    Report::of(scratch, &scratch.path(TRACE))
}

const LOSSES: (&str, u64) = ("rcvd_seq_err", 20);

fn attach(scratch: &Scratch) -> Result<()> {
    let cable = Cable::lay(scratch)?;
    let job = cable.busy("job", 18515)?;
    expect_lossy(
        &watch(scratch, &job, || cable.lose("1%"), LOSSES)?,
        "likely",
        "end0 port 1",
    )
}

/// The traced job is stopped, so all that is lost is the other's.
fn neighbour(scratch: &Scratch) -> Result<()> {
    let cable = Cable::lay(scratch)?;
    let job = cable.busy("job", 18515)?;
    cable.run(&format!("kill -STOP -- -{}", job.pid()))?;
    let _other = cable.busy("other", 18516)?;
    let report = watch(scratch, &job, || cable.lose("2%"), LOSSES)?;
    expect_lossy(&report, "possible", "which was not traced with it")
}

/// The job is stopped meanwhile, since its retries would not outlast a fall.
fn flaps(scratch: &Scratch) -> Result<()> {
    let cable = Cable::lay(scratch)?;
    let job = cable.busy("job", 18515)?;
    cable.run(&format!("kill -STOP -- -{}", job.pid()))?;
    let flap = |(change, state)| {
        cable.run(&format!("ip link set wire1 {change}"))?;
        cable.wait_for(state)
    };
    let twice = || {
        [("down", "DOWN"), ("up", "ACTIVE")]
            .repeat(2)
            .into_iter()
            .try_for_each(flap)
    };
    let report = watch(scratch, &job, twice, ("link_downed", 2))?;
    let finding = cause(&report, "link-degraded")?;
    ensure!(
        text(&finding["cause"]).ends_with("port 1 flaps"),
        "{}",
        report.text
    );
    assert_eq!(report.json["drain"], json!(["localhost"]));
    Ok(())
}

fn of_nccl(scratch: &Scratch, net: &str, first: &str, second: &str) -> Result<()> {
    let mut job = gpu::run::launcher("two-nodes", &["steady"]);
    // A connection is sampled only while it is open, so that job must last for several samples.
    let (steps, count) = if net == "IB" {
        ("20", "16384")
    } else {
        ("300", "65536")
    };
    job.envs([("NET", net), ("STEPS", steps), ("COUNT", count)]);
    job.envs([("NETEM", "loss 2%"), ("NCCL_IB_TIMEOUT", "16")]);
    let report = gpu::run::Run::on_two_nodes(scratch, &mut job)?.report;
    let mut found = report
        .findings()
        .iter()
        .filter(|it| it["rule"] == "lossy-link");
    let (Some(finding), None) = (found.next(), found.next()) else {
        bail!("{}", report.text);
    };
    let link = format!("the link between {first} on node0 and {second} on node1 loses");
    ensure!(
        text(&finding["cause"]).starts_with(&link),
        "{}",
        report.text
    );
    assert_eq!(report.json["drain"], json!([]));
    Ok(())
}

/// The guest's own port, on a dummy interface, has a quarter of the rate of those on a veth.
fn check(scratch: &Scratch) -> Result<()> {
    const ROOMY: &str = "ulimit -l unlimited";
    let cable = Cable::lay(scratch)?;
    let slow = Checked::after(scratch, ROOMY)?.report;
    let finding = cause(&slow, "link-degraded")?;
    assert_eq!(
        finding["cause"],
        "rxe0 port 1 runs at 2.5 Gb/s instead of 10 Gb/s"
    );
    let up = fs::read_to_string(scratch.path(TRACE))?;

    cable.run("ip link set wire1 down")?;
    cable.wait_for("DOWN")?;
    let spare = Checked::after(scratch, ROOMY)?;
    spare.report.expect_verdict("healthy")?;
    ensure!(
        spare.has_note("spare") && spare.has_note("end0:1, end1:1"),
        "{}",
        spare.json
    );

    let both = up.replace("\"localhost\"", "\"other\"") + &fs::read_to_string(scratch.path(TRACE))?;
    fs::write(scratch.path("both.jsonl"), both)?;
    let together = Report::of(scratch, &scratch.path("both.jsonl"))?;
    let is_down = |it: &&Value| it["rule"] == "port-down" && it["drain"] == json!(["localhost"]);
    ensure!(
        together.findings().iter().filter(is_down).count() == 1,
        "{}",
        together.text
    );

    cable.run("ip address add 198.51.100.1/24 dev wire1")?;
    let meant = Checked::after(scratch, ROOMY)?.report;
    let evidence = &cause(&meant, "port-down")?["evidence"];
    let expected = "end1 port 1 is DOWN (Disabled), although wire1 has the address 198.51.100.1/24";
    assert_eq!(*evidence, json!([expected]));
    Ok(())
}
