//! The engine on hosts with two Soft-RoCE rails each, which `tests/lab/rails` makes.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use support::{Finished, Need, OldKernel, Scratch, Test, ibtrace_path, source};

use crate::lab::GUEST;

/// `pairs HOSTS RANKS_A_HOST FLAG...` runs all ranks, and ends as rank 0 does.
const PRELUDE: &str = r#"set -e
on() { "$0" --on "$@"; }
switch() { "$0" --switch "$@"; }
pairs() {
    for ((rank = $1 * $2 - 1; rank >= 0; rank--)); do
        RANK=$rank WORLD_SIZE=$(($1 * $2)) MASTER_ADDR=127.0.0.1 on $((rank / $2)) "$IBTRACE" reference --pairs --json "${@:3}" &
    done
    status=0; wait $! || status=$?; wait; return $status
}"#;

pub fn tests() -> Vec<Test> {
    let needs = [GUEST, Need::Program("tc")];
    let tests = [
        Test::new("a_throttled_and_a_dead_rail", &needs, two_faults),
        Test::new("ranks_spread_over_the_ports", &needs, spread),
        Test::new("a_clean_cluster", &needs, clean).only_in_full(),
        Test::new("two_hosts_cannot_tell_the_end", &needs, two_hosts).only_in_full(),
        Test::new("a_pulled_cable_and_a_late_link", &needs, down_and_late).only_in_full(),
        Test::new("a_rank_takes_the_port_next_to_its_gpu", &needs, nearest).only_in_full(),
    ];
    let place = |test: Test| test.under("pairs").on_old_kernel(OldKernel::Never);
    tests.map(place).into()
}

fn on_hosts(scratch: &Scratch, hosts: usize, script: &str) -> Result<Finished> {
    let mut command = Command::new(source("lab/rails"));
    command
        .args([
            &hosts.to_string(),
            "bash",
            "-c",
            &format!("{PRELUDE}\n{script}"),
        ])
        .arg(source("lab/rails"))
        .env("IBTRACE", ibtrace_path())
        .env("WITH_GPUS", source("lab/gpu/with-gpus"));
    scratch.run("run", &mut command)
}

/// The findings are just these, as `FAULT SCOPE DEVICE...`, and all else was tested.
fn expect(run: Finished, findings: &[&str], drain: &[&str]) -> Result<Value> {
    let run = run.expect_code((!findings.is_empty()).into())?;
    let report: Value = serde_json::from_str(&run.stdout)?;
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default().into_iter();
    let gist = |it: Value| {
        let devices = each(&it["ports"]).map(|port| port["device"].clone());
        let words = [it["fault"].clone(), it["scope"].clone()]
            .into_iter()
            .chain(devices);
        Vec::from_iter(words.filter_map(|it| it.as_str().map(String::from))).join(" ")
    };
    assert_eq!(
        Vec::from_iter(each(&report["findings"]).map(gist)),
        findings
    );
    assert_eq!(
        (&report["drain"], &report["not_tested"]),
        (&json!(drain), &json!([]))
    );
    Ok(report)
}

/// The dead port stays `ACTIVE`, and the throttled one is slow only towards its host.
fn two_faults(scratch: &Scratch) -> Result<()> {
    let script = "switch tc qdisc add dev n1r0 root netem rate 600kbit
        switch ip link set n2r1 nomaster
        pairs 4 1";
    let findings = ["dead port rxe21", "slow port rxe10"];
    let report = expect(
        on_hosts(scratch, 4, script)?,
        &findings,
        &["node1", "node2"],
    )?;
    let bandwidth = report["findings"][1]["bandwidth"].as_f64();
    ensure!(
        bandwidth.is_some_and(|it| it > 0.0 && it < 0.0001),
        "{bandwidth:?}"
    );
    Ok(())
}

fn clean(scratch: &Scratch) -> Result<()> {
    let report = expect(on_hosts(scratch, 4, "pairs 4 2")?, &[], &[])?;
    assert_eq!(report["summary"], "no outlier among 8 ports of 4 hosts");
    Ok(())
}

fn two_hosts(scratch: &Scratch) -> Result<()> {
    let script = "switch tc qdisc add dev n1r0 root netem loss 100%; pairs 2 1";
    expect(
        on_hosts(scratch, 2, script)?,
        &["dead either-end rxe00 rxe10"],
        &[],
    )
    .map(drop)
}

fn down_and_late(scratch: &Scratch) -> Result<()> {
    let script = "switch ip link set n0r1 down
        until grep -q DOWN /sys/class/infiniband/rxe01/ports/1/state; do sleep 0.1; done
        switch tc qdisc add dev n2r0 root netem delay 100ms
        pairs 3 1";
    let run = on_hosts(scratch, 3, script)?;
    // A delay also cuts the bandwidth, and that is named first where the machine is fast enough to show it.
    let delayed = match run.stdout.contains("a latency of") {
        true => "latency port rxe20",
        false => "slow port rxe20",
    };
    let report = expect(run, &["down port rxe01", delayed], &["node0", "node2"])?;
    // Half of a round trip, of which one way is delayed.
    let latency = report["findings"][1]["latency_us"].as_f64();
    ensure!(latency >= Some(50_000.0), "{latency:?}");
    Ok(())
}

/// Puts both ports of node0 on one switch, runs two ranks, and gives the words of each for its choice.
fn choices(scratch: &Scratch, script: &str) -> Result<Vec<String>> {
    let script = format!(
        "switch ip link set n0r1 master rail0\n{script} \"$IBTRACE\" reference --count 8 -n 1"
    );
    let run = on_hosts(scratch, 1, &script)?.expect_code(0)?;
    let choice = |line: &str| {
        let words = line.split_once("verbs on ")?.1.split(';').next()?;
        Some(format!(
            "{}: {}",
            words.split(' ').next()?,
            words.rsplit(", ").next()?
        ))
    };
    Ok(run.stdout.lines().filter_map(choice).collect())
}

fn spread(scratch: &Scratch) -> Result<()> {
    let mut found = choices(scratch, "on 0")?;
    ensure!(
        found[1].ends_with("local rank 1's of 2 active ports"),
        "{found:?}"
    );
    found.sort();
    ensure!(
        found[0].starts_with("rxe00") && found[1].starts_with("rxe01"),
        "{found:?}"
    );
    let found = choices(scratch, "IBTRACE_FIRST_PORT=1 on 0")?;
    ensure!(
        found[0] == found[1] && found[0].ends_with("the first active port"),
        "{found:?}"
    );
    Ok(())
}

/// Soft-RoCE is on no PCI bus, so sysfs gets one: both stand-in GPUs share a switch with rxe01.
fn nearest(scratch: &Scratch) -> Result<()> {
    let script = r#"cat >inside <<'END'
        tree=$PWD/devices; mkdir -p class bus
        slot() { mkdir -p "$tree/$1"; echo 0 >"$tree/$1/numa_node"; ln -sfn "$tree/$1" "$2"; }
        for n in 0 1; do
            mkdir class/rxe0$n; ln -s /sys/devices/virtual/infiniband/rxe0$n/* class/rxe0$n
            slot pci0000:0$n/switch/nic class/rxe0$n/device
        done
        for bus in a0 a1; do slot pci0000:01/switch/gpu bus/0000:$bus:00.0; done
        mount --bind class /sys/class/infiniband; mount --bind bus /sys/bus/pci/devices
        exec "$@"
END
        on 0 bash -e inside "$WITH_GPUS""#;
    let expected = "rxe01: the nearest to its GPU of 2 active ports";
    assert_eq!(choices(scratch, script)?, [expected; 2]);
    Ok(())
}
