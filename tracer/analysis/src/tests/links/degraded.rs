use super::*;

const RULE: &str = "link-degraded";

fn link(width: u8, max_width: u8, speed: u32) -> Value {
    json!({"width": width, "max_width": max_width, "speed": speed, "max_speed": 32_000})
}

/// A device of 16 lanes in a slot of `slot`, to which it has trained at `width` and `speed`.
fn card(number: u8, slot: u8, width: u8, speed: u32) -> Value {
    let bridge = json!({"address": format!("0000:00:0{number}.0"), "acs_control": 0, "link": link(width, slot, speed)});
    json!({"address": format!("0000:0{number}:00.0"), "bridges": [bridge], "link": link(width, 16, speed)})
}

fn gpus(widths: &[u8]) -> Value {
    let cards = widths
        .iter()
        .zip(1..)
        .map(|(width, number)| card(number, 16, *width, 2500));
    json!({"gpus": Vec::from_iter(cards), "virtual_machine": false})
}

fn host_with(name: &str, hardware: Value) -> Script {
    let mut script = checked(name, &[json!({})]);
    script.fact("hardware", hardware);
    script
}

#[test]
fn a_narrow_pcie_link_is_as_sure_as_what_it_can_be_compared_with() {
    let with = |hardware| host_with("node", hardware).report();
    let finding = slows(with(gpus(&[16, 4, 16, 16])), RULE, Likely);
    assert_eq!(
        finding.cause,
        "the PCIe link of the GPU at 0000:02:00.0 runs at x4 instead of x16"
    );
    assert_eq!(finding.drain, ["node"]);
    for widths in [&[8][..], &[8, 8, 16]] {
        assert!(slows(with(gpus(widths)), RULE, Possible).drain.is_empty());
    }
    is_only_noted(with(gpus(&[8, 8])), "may be how it is built");
    let mut guest = gpus(&[8]);
    guest["virtual_machine"] = true.into();
    is_only_noted(with(guest), "may be how it is built");
    // Idle GPUs at their lowest speed, one of them in a slot of four lanes.
    let report = with(json!({"gpus": [card(1, 16, 16, 2500), card(2, 4, 4, 2500)]}));
    assert_eq!((report.verdict, report.notes.len()), (Verdict::Healthy, 0));
}

#[test]
fn other_hosts_tell_a_fault_from_a_design() {
    let three = |first, rest| {
        let hosts =
            [("a", first), ("b", rest), ("c", rest)].map(|(name, it)| host_with(name, gpus(it)));
        report(&hosts.each_ref())
    };
    assert_eq!(slows(three(&[8, 8], &[16, 16]), RULE, Likely).drain, ["a"]);
    is_only_noted(
        three(&[16, 8, 16], &[16, 8, 16]),
        "on a, b, c, the PCIe link",
    );
}

#[test]
fn an_adapters_speed_and_the_link_above_a_switch_count() {
    let mut adapter = card(1, 16, 16, 8000);
    adapter["name"] = "dev0".into();
    let slow = slows(
        host_with("node", json!({"adapters": [adapter]})).report(),
        RULE,
        Possible,
    );
    assert!(
        slow.cause
            .ends_with("dev0 (0000:01:00.0) runs at 8 GT/s instead of 32 GT/s")
    );

    let mut hardware = gpus(&[16, 16, 16]);
    let above = ["0000:00:08.0", "0000:08:00.0"]
        .map(|it| json!({"address": it, "acs_control": 0, "link": link(8, 16, 32_000)}));
    hardware["gpus"][0]["bridges"]
        .as_array_mut()
        .unwrap()
        .splice(..0, above);
    let narrow = slows(host_with("node", hardware).report(), RULE, Likely);
    assert!(
        narrow
            .cause
            .starts_with("the PCIe link at 0000:00:08.0, above the GPU at 0000:01:00.0,")
    );
}

#[test]
fn a_job_is_told_only_of_its_own_gpus() {
    let on = |bus: &str| {
        let mut script = connected(0, &[1]);
        script
            .fact("hardware", gpus(&[16, 4, 16]))
            .fact("gpu", json!({"bus": bus}))
            .report()
    };
    assert_eq!(slows(on("0000:02:00.0"), RULE, Likely).ranks, [0]);
    is_silent(on("0000:01:00.0"), RULE);
}

#[test]
fn a_port_is_slow_beside_its_like() {
    let (fast, half) = (json!({}), json!({"rate_mbps": 200_000}));
    let host =
        |name, ports: &[&Value]| checked(name, &Vec::from_iter(ports.iter().copied().cloned()));
    let finding = slows(host("a", &[&fast, &half, &fast]).report(), RULE, Likely);
    assert_eq!(
        finding.cause,
        "dev1 port 1 runs at 200 Gb/s instead of 400 Gb/s"
    );
    is_only_noted(
        host("a", &[&fast, &fast, &fast, &half, &half]).report(),
        "runs at 200 Gb/s",
    );
    let storage = json!({"rate_mbps": 100_000, "model": "B"});
    assert_eq!(
        host("a", &[&fast, &fast, &storage]).report().verdict,
        Verdict::Healthy
    );
    is_silent(
        host("a", &[&fast, &half, &fast])
            .env("NCCL_IB_HCA", "^dev1")
            .report(),
        RULE,
    );

    let alike = ["a", "b"].map(|name| host(name, &[&fast, &half, &fast]));
    is_only_noted(report(&alike.each_ref()), "on a, b, dev1 port 1 runs");
    let hosts = [
        host("a", &[&fast]),
        host("b", &[&half]),
        host("c", &[&fast]),
    ];
    assert_eq!(slows(report(&hosts.each_ref()), RULE, Likely).drain, ["b"]);
}

#[test]
fn a_port_flaps_or_loses_its_rate_under_a_job() {
    let falls =
        |times: u64| counters(&mut connected(0, &[1]), 900, json!({"link_downed": times})).report();
    assert_eq!(slows(falls(2), RULE, Likely).drain, ["node0"]);
    is_silent(falls(1), RULE);
    let mut script = connected(0, &[1]);
    counters(&mut script, 9, json!({})).with(json!({"rate_mbps": 100_000}));
    assert!(
        slows(script.report(), RULE, Likely)
            .cause
            .ends_with("100 Gb/s instead of 400 Gb/s")
    );

    let mut check = checked("node", &[json!({})]);
    slows(
        counters(&mut check, 1, json!({"link_downed": 1})).report(),
        RULE,
        Likely,
    );
}
