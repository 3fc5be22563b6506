//! Rules and ordering, on written-out traces of what the lab cannot produce: other hardware,
//! several hosts, and the look-alike of each rule.
//!
//! The tests of the ring, in the top crate, include this module too. Each trace goes through the
//! parent's `cross_check`: a redaction here, and a ring there.

mod arguments;
mod attempts;
mod checks;
mod churn;
mod clusters;
mod devices;
mod endings;
mod fabric;
mod gids;
mod gpus;
mod hangs;
mod links;
mod logs;
mod memory;
mod ranks;
mod rendezvous;
mod root_cause;
mod slow;
mod survival;
mod transport;
mod verdicts;

use serde_json::{Value, json};

use super::{Analysis, Report, Verdict};
use crate::trace::{
    Confidence::{self, Likely, Possible, Proven},
    Finding, Time, reader,
};

const IPV4_A: &str = "::ffff:192.0.2.1";
const IPV4_B: &str = "::ffff:192.0.2.2";
const LINK_LOCAL: &str = "fe80::1";
const RTR_MASK: [&str; 7] = [
    "IBV_QP_STATE",
    "IBV_QP_AV",
    "IBV_QP_PATH_MTU",
    "IBV_QP_RQ_PSN",
    "IBV_QP_MIN_RNR_TIMER",
    "IBV_QP_MAX_DEST_RD_ATOMIC",
    "IBV_QP_DEST_QPN",
];

/// One host's trace, written record by record. Each goes to the process that was last named.
struct Script {
    records: Vec<Value>,
    pid: u32,
}

impl Script {
    fn on(host: &str) -> Self {
        let mut script = Self {
            records: Vec::new(),
            pid: 0,
        };
        script.add(json!({"type": "header", "format": 1, "ibtrace": "0", "host": host, "kernel": "0", "mode": "launch", "rdma_devices": ["dev0"]}));
        script
    }

    /// A host with one rank, on a RoCE port with these GIDs.
    fn rank(rank: u32, gids: &[&str]) -> Self {
        let mut script = Self::on(&format!("node{rank}"));
        script
            .process(100, &[], json!({"RANK": rank.to_string()}))
            .port("Ethernet", gids);
        script
    }

    fn add(&mut self, mut record: Value) -> &mut Self {
        record["time"] = Time(self.records.len() as u64 * 1_000_000)
            .to_string()
            .into();
        (record["pid"], record["tid"]) = (self.pid.into(), self.pid.into());
        self.records.push(record);
        self
    }

    /// Changes the latest record.
    fn set(&mut self, pointer: &str, value: impl Into<Value>) -> &mut Self {
        *self
            .records
            .last_mut()
            .unwrap()
            .pointer_mut(pointer)
            .unwrap() = value.into();
        self
    }

    fn process(&mut self, pid: u32, ancestors: &[u32], env: Value) -> &mut Self {
        self.pid = pid;
        self.add(json!({"type": "process", "ancestors": ancestors, "env": env}))
    }

    fn nccl(&mut self, path: &str, version: &str) -> &mut Self {
        self.add(json!({"type": "library", "path": path, "family": "nccl", "version": version, "functions": 1}))
    }

    fn port(&mut self, link_layer: &str, gids: &[&str]) -> &mut Self {
        let gids: Vec<_> = gids
            .iter()
            .zip(0..)
            .map(|(gid, index)| json!({"index": index, "gid": gid, "gid_type": "RoCE v2"}))
            .collect();
        self.add(json!({"type": "port", "device": "dev0", "port": 1, "driver": "mlx5_core", "link_layer": link_layer, "lid": 1, "gid_slots": 8, "gids": gids}))
    }

    fn call(&mut self, name: &str, args: Value) -> &mut Self {
        let object = if name.starts_with("ibv_") {
            json!({"device": "dev0"})
        } else {
            json!({})
        };
        self.add(json!({"type": "call", "name": name, "args": args, "object": object, "ret": 0, "error": null, "duration_ns": 1000, "inner": []}))
    }

    fn fails(&mut self, error: &str) -> &mut Self {
        self.set("/error", json!({"code": 1, "name": error}))
    }

    fn modify(&mut self, qp: u32, from: &str, attr: Value, mask: &[&str]) -> &mut Self {
        let object = json!({"device": "dev0", "qp_num": qp, "qp_type": "IBV_QPT_RC", "state": format!("IBV_QPS_{from}")});
        self.call(
            "ibv_modify_qp",
            json!({"qp": format!("{qp:#x}"), "attr": attr, "attr_mask": mask}),
        )
        .set("/object", object)
    }

    /// Takes a queue pair to INIT, and reads the GID that the process will send to its peer.
    fn init(&mut self, qp: u32, index: u8, gid: &str) -> &mut Self {
        let mask = [
            "IBV_QP_STATE",
            "IBV_QP_ACCESS_FLAGS",
            "IBV_QP_PKEY_INDEX",
            "IBV_QP_PORT",
        ];
        self.modify(
            qp,
            "RESET",
            json!({"qp_state": "IBV_QPS_INIT", "port_num": 1}),
            &mask,
        );
        self.call(
            "ibv_query_gid",
            json!({"port_num": 1, "index": index, "gid": gid}),
        )
    }

    fn rtr(&mut self, qp: u32, peer: u32, sgid_index: u8, dgid: &str) -> &mut Self {
        let address = json!({"grh": {"dgid": dgid, "sgid_index": sgid_index}, "dlid": 0, "is_global": 1, "port_num": 1});
        let attr = json!({"qp_state": "IBV_QPS_RTR", "path_mtu": "IBV_MTU_1024", "rq_psn": 0, "dest_qp_num": peer, "ah_attr": address});
        self.modify(qp, "INIT", attr, &RTR_MASK)
    }

    /// Adds a record of this type.
    fn fact(&mut self, kind: &str, mut fields: Value) -> &mut Self {
        fields["type"] = kind.into();
        self.add(fields)
    }

    /// Adds or changes fields of the latest record.
    fn with(&mut self, fields: Value) -> &mut Self {
        let record = self.records.last_mut().unwrap().as_object_mut().unwrap();
        record.extend(fields.as_object().unwrap().clone());
        self
    }

    /// Moves the latest record to this second of the run.
    fn at(&mut self, second: u64) -> &mut Self {
        self.set("/time", Time(second * 1_000_000_000).to_string())
    }

    fn env(&mut self, name: &str, value: &str) -> &mut Self {
        let process = self
            .records
            .iter_mut()
            .rfind(|record| record["type"] == "process");
        process.unwrap()["env"][name] = value.into();
        self
    }

    fn libcuda(&mut self, path: &str, version: &str) -> &mut Self {
        self.fact(
            "library",
            json!({"path": path, "family": "cuda", "version": version, "functions": 1}),
        )
    }

    /// A transfer on queue pair 17 that ends with `status`.
    fn completes(&mut self, status: &str) -> &mut Self {
        self.fact("completion", json!({"qp_num": 17, "status": {"code": 1, "name": status}, "vendor_err": 129, "wr_id": "0x0"}));
        self.call("ibv_poll_cq", json!({"cq": "0x1"}))
    }

    /// A non-blocking connect, and how it ends.
    fn connects(&mut self, peer: &str, error: Option<&str>) -> &mut Self {
        self.call("connect", json!({"addr": peer}))
            .fails("EINPROGRESS");
        self.fact("connection", json!({"addr": peer, "established": error.is_none(), "error": error.map(|name| json!({"code": 1, "name": name})), "duration_ns": 1}))
    }

    fn exit(&mut self, code: u8) -> &mut Self {
        self.add(json!({"type": "exit", "code": code}))
    }

    fn killed(&mut self, signal: i32) -> &mut Self {
        self.add(json!({"type": "exit", "signal": signal}))
    }

    fn text(&self) -> String {
        self.records
            .iter()
            .map(|record| format!("{record}\n"))
            .collect()
    }

    fn report(&self) -> Report {
        report(&[self])
    }
}

fn report_on(text: &str) -> Report {
    super::cross_check(text);
    let mut analysis = Analysis::default();
    reader::read(text.as_bytes(), |record| analysis.feed(record)).unwrap();
    analysis.report()
}

fn report(scripts: &[&Script]) -> Report {
    let end = |script: &Script| json!({"type": "end", "reason": "job-exited", "time": script.records.last().unwrap()["time"]});
    report_on(
        &scripts
            .iter()
            .map(|script| format!("{}{}\n", script.text(), end(script)))
            .collect::<String>(),
    )
}

fn only(report: Report) -> Finding {
    assert_eq!(
        (report.verdict, report.findings.len()),
        (Verdict::Diverged, 1),
        "{report:#?}"
    );
    report.findings.into_iter().next().unwrap()
}

/// The first finding, which must be of this rule and this sure.
#[track_caller]
fn fires(report: Report, rule: &str, confidence: Confidence) -> Finding {
    let first = report
        .findings
        .first()
        .map(|finding| (finding.rule, finding.confidence));
    assert_eq!(first, Some((rule, confidence)), "{report:#?}");
    report.findings.into_iter().next().unwrap()
}

#[track_caller]
fn is_silent(report: Report, rule: &str) {
    assert!(super::rules::by_id(rule).is_some());
    assert!(
        report.findings.iter().all(|finding| finding.rule != rule),
        "{report:#?}"
    );
}

/// The finding's one argument: its name, the reference's value and the process's.
fn wrong_argument(finding: &Finding) -> Value {
    let [argument] = &finding.expected.arguments[..] else {
        panic!("{finding:#?}")
    };
    json!([argument.name, argument.reference, argument.actual])
}
