use super::*;

const RULE: &str = "lossy-link";

fn lossy(rank: u32, peers: &[u32], changes: Value) -> Script {
    let mut script = connected(rank, peers);
    counters(&mut script, 20, changes);
    script
}

#[test]
fn both_ends_of_a_link_make_one_finding_that_drains_neither() {
    let sender = lossy(0, &[1], json!({"packet_seq_err": 40_000}));
    let receiver = lossy(1, &[0], json!({"out_of_sequence": 39_000}));
    let finding = slows(report(&[&sender, &receiver]), RULE, Likely);
    let link = "the link between dev0 port 1 on node0 and dev0 port 1 on node1";
    assert_eq!(
        finding.cause,
        format!("{link} loses at least 2.0% of the packets")
    );
    assert_eq!(
        (finding.action, finding.processes.len()),
        (Action::Investigate, 2)
    );

    let alone = slows(sender.report(), RULE, Likely);
    assert!(
        alone
            .cause
            .contains("between dev0 port 1 on node0 and 192.0.2."),
        "{}",
        alone.cause
    );
}

#[test]
fn a_port_that_loses_with_every_peer_is_named_and_only_its_own_errors_drain_it() {
    let ring = |own| {
        let peers = [0, 2].map(|rank| lossy(rank, &[1, 2 - rank], json!({"packet_seq_err": 9000})));
        let ranks = [&peers[0], &lossy(1, &[0, 2], own), &peers[1]];
        slows(report(&ranks), RULE, Likely)
    };
    let damaged = ring(json!({"out_of_sequence": 18_000, "port_rcv_errors": 17_000}));
    assert!(
        damaged
            .cause
            .starts_with("the cable of dev0 port 1 on node1 damages")
    );
    assert_eq!(damaged.drain, ["node1"]);
    // Each of three ports is a peer of both others, so none stands out.
    assert!(
        ring(json!({"out_of_sequence": 18_000}))
            .cause
            .starts_with("the links of node0, node1")
    );

    let [a, b] = [0, 2].map(|rank| lossy(rank, &[1], json!({"packet_seq_err": 9000})));
    let hub = lossy(1, &[0, 2], json!({"out_of_sequence": 8000}));
    let finding = slows(report(&[&a, &hub, &b]), RULE, Likely);
    assert!(
        finding
            .cause
            .starts_with("the link of dev0 port 1 on node1 loses")
            && finding.drain.is_empty()
    );
}

#[test]
fn waits_for_a_receiver_congestion_and_strays_are_no_loss() {
    for changes in [
        json!({"rnr_nak_retry_err": 9000, "packet_seq_err": 9000}),
        json!({"out_of_buffer": 100, "out_of_sequence": 90_000}),
        json!({"np_cnp_sent": 90_000, "np_ecn_marked_roce_packets": 90_000, "port_xmit_wait": 9_000_000}),
        json!({"packet_seq_err": 3, "duplicate_request": 5000}),
    ] {
        let report = lossy(0, &[1], changes).report();
        assert!(
            report.findings.is_empty() && !has_note(&report, "lost"),
            "{report:#?}"
        );
    }
    for changes in [
        json!({"packet_seq_err": 500}),
        json!({"local_ack_timeout_err": 1}),
    ] {
        is_only_noted(lossy(0, &[1], changes).report(), "too little");
    }
}

#[test]
fn a_few_time_outs_count_by_the_time_that_they_stall() {
    let within = |second| {
        counters(
            &mut connected(0, &[1]),
            second,
            json!({"local_ack_timeout_err": 3}),
        )
        .report()
    };
    slows(within(20), RULE, Likely);
    is_only_noted(within(600), "too little");
}

/// As Soft-RoCE gave them on a clean link, in a guest that was starved of CPU.
#[test]
fn short_time_outs_without_a_gap_in_the_sequence_may_be_late_answers() {
    let mut script = connected(0, &[1]);
    let ready = script.records.len() - 2;
    script.records[ready]["args"]["attr"]["timeout"] = 16.into();
    counters(&mut script, 36, json!({"completer_retry_err": 8})).set("/sent_packets", 1534);
    is_only_noted(script.report(), "too little");
    slows(
        script.set("/changes/completer_retry_err", 80).report(),
        RULE,
        Possible,
    );
}

#[test]
fn what_may_be_another_jobs_loss_is_never_likely() {
    let beside = |users: Value| {
        lossy(0, &[1], json!({"packet_seq_err": 40_000}))
            .set("/users", users)
            .report()
    };
    let user = |pid: Option<u32>, since, until| json!([{"pid": pid, "since": time(since), "time": time(until)}]);
    for users in [user(Some(7), 0, 20), user(None, 20, 20), Value::Null] {
        slows(beside(users), RULE, Possible);
    }
    slows(beside(user(Some(7), 30, 40)), RULE, Likely);

    let mut unused = Script::rank(0, &[IPV4_A]);
    is_silent(
        counters(&mut unused, 20, json!({"packet_seq_err": 40_000})).report(),
        RULE,
    );
}

/// A job whose port loses 2% from second 10 to 20. In each second it runs as many collectives as `pace` says.
fn paced(pace: impl Fn(u64) -> u64) -> Report {
    let mut script = connected(0, &[1]);
    script.call(
        "ncclCommInitRank",
        json!({"comm": "0xa", "nranks": 2, "commId": "0x12", "rank": 0}),
    );
    let reduce = json!({"count": 8, "datatype": "ncclFloat32", "op": "ncclSum", "comm": "0xa", "stream": "0x5"});
    for second in 1..30 {
        for at in 0..pace(second) {
            let (step, compute) = (SECOND / pace(second), SECOND / 10);
            let start = Time(second * SECOND + at * step + compute).to_string();
            script
                .call("ncclAllReduce", reduce.clone())
                .set("/time", &*start);
            script.call("cuStreamSynchronize", json!({"hStream": "0x5"}));
            script.with(json!({"time": start, "duration_ns": step - compute}));
        }
        let lost = 2000 * (second + 1).clamp(10, 20) - 20_000;
        counters(&mut script, second + 1, json!({"packet_seq_err": lost}));
    }
    // A ring keeps only the latest waits, and so has less to compare.
    let mut analysis = Analysis::default();
    reader::read(script.text().as_bytes(), |record| analysis.feed(record)).unwrap();
    analysis.report()
}

#[test]
fn a_loss_is_a_finding_only_if_the_job_was_slower_then() {
    let during = |then, otherwise| {
        paced(|second| {
            if (10..20).contains(&second) {
                then
            } else {
                otherwise
            }
        })
    };
    let finding = slows(during(1, 5), RULE, Likely);
    // It waited for 0.9 s of each second, where one collective otherwise takes 0.1 s.
    let cost = "that cost the job 8";
    let is_cost = |it: &String| {
        it.starts_with(cost) && it.contains("it ran 1.0 collectives a second, and otherwise 5.")
    };
    assert!(finding.evidence.iter().any(is_cost), "{finding:#?}");
    for (then, otherwise) in [(5, 5), (5, 1), (0, 5)] {
        is_only_noted(during(then, otherwise), "no slower for it");
    }
}

#[test]
fn a_link_that_then_fails_is_one_cause() {
    let mut script = connected(0, &[1]);
    counters(
        &mut script,
        20,
        json!({"packet_seq_err": 40_000, "link_downed": 2}),
    );
    script.completes("IBV_WC_RETRY_EXC_ERR").at(20);
    let at = script.records.len() - 2;
    script.records[at]["qp_num"] = 18.into();
    let finding = only(script.report());
    assert_eq!(
        (finding.rule, finding.effect),
        ("fabric-loss", Effect::Failure)
    );
}

#[test]
fn tcp_bears_more_loss_and_its_peer_is_known_by_its_address() {
    let resends = |segments: u64| {
        let counts = json!({"local": "192.0.2.1", "peer": "192.0.2.2", "since": time(0), "previous": time(0),
            "sent_segments": 100_000, "retransmitted": segments});
        let (mut sender, mut peer) = (Script::rank(0, &[]), Script::rank(1, &[]));
        sender.fact("retransmits", counts).at(9);
        peer.fact(
            "network",
            json!({"interfaces": [{"name": "eth0", "addresses": ["192.0.2.2/24"]}]}),
        );
        report(&[&sender, &peer])
    };
    let finding = slows(resends(2000), RULE, Likely);
    assert!(
        finding
            .cause
            .contains("between 192.0.2.1 on node0 and 192.0.2.2 on node1")
    );
    slows(resends(600), RULE, Possible);
    is_only_noted(resends(200), "too little");
}
