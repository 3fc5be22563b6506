//! Links that lose packets or run below their rate, and GPUs that are slowed.

mod degraded;
mod loss;
mod spares;
mod throttled;

use super::*;
use crate::trace::{Action, Effect};

const SECOND: u64 = 1_000_000_000;

fn time(second: u64) -> String {
    Time(second * SECOND).to_string()
}

/// A check of a host, with a port of each device. The fields are beside those of an active one.
fn checked(host: &str, ports: &[Value]) -> Script {
    let mut script = Script::on(host);
    script.set("/mode", "check").process(1, &[], json!({}));
    for (number, fields) in ports.iter().enumerate() {
        let device = format!("dev{number}");
        let active =
            json!({"device": device, "state": "ACTIVE", "rate_mbps": 400_000, "model": "A"});
        script
            .port("InfiniBand", &[LINK_LOCAL])
            .with(active)
            .with(fields.clone());
    }
    script.fact("trial", json!({"device": "dev0", "port": 1}));
    script
}

fn has_note(report: &Report, words: &str) -> bool {
    report.notes.iter().any(|note| note.contains(words))
}

#[track_caller]
fn is_only_noted(report: Report, words: &str) {
    assert!(
        report.findings.is_empty() && has_note(&report, words),
        "{report:#?}"
    );
}

/// The one finding, which must be a slowdown of this rule.
#[track_caller]
fn slows(report: Report, rule: &str, confidence: Confidence) -> Finding {
    let finding = only(report);
    let expected = (rule, confidence, Effect::Slowdown);
    assert_eq!(
        (finding.rule, finding.confidence, finding.effect),
        expected,
        "{finding:#?}"
    );
    assert_eq!(finding.action == Action::Drain, !finding.drain.is_empty());
    finding
}

/// A rank on a host of its own, with a connection to each of these ranks.
fn connected(rank: u32, peers: &[u32]) -> Script {
    let gid = |rank: u32| format!("::ffff:192.0.2.{}", rank + 1);
    let mut script = Script::rank(rank, &[&gid(rank)]);
    script.with(json!({"state": "ACTIVE", "rate_mbps": 400_000}));
    let mask = [
        "STATE",
        "TIMEOUT",
        "RETRY_CNT",
        "RNR_RETRY",
        "SQ_PSN",
        "MAX_QP_RD_ATOMIC",
    ];
    let mask = mask.map(|it| format!("IBV_QP_{it}"));
    let ready = json!({"qp_state": "IBV_QPS_RTS", "timeout": 20, "retry_cnt": 7, "rnr_retry": 7});
    for peer in peers {
        script
            .init(17 + peer, 0, &gid(rank))
            .rtr(17 + peer, 17 + rank, 0, &gid(*peer));
        script.modify(
            17 + peer,
            "RTR",
            ready.clone(),
            &mask.each_ref().map(String::as_str),
        );
    }
    script
        .call("ibv_poll_cq", json!({"cq": "0x1"}))
        .set("/ret", 1);
    script
}

/// The port's counters at this second, when it has moved 100,000 packets each way in every second.
fn counters(script: &mut Script, second: u64, changes: Value) -> &mut Script {
    let packets = second * 100_000;
    let users = json!([{"pid": 100, "since": time(0), "time": time(second)}]);
    let fields = json!({"device": "dev0", "port": 1, "since": time(0), "state": "ACTIVE", "changes": changes,
        "sent_packets": packets, "received_packets": packets, "users": users});
    script.fact("counters", fields).at(second)
}
