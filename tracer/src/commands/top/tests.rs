//! Boards of written records, for what the lab cannot bring about at will.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Meter, Moment, ports};
use crate::{
    analysis::{Analysis, PortSeries, Sample},
    fuzz::records::read,
    trace::{Call, Record, Time},
};

const PID: u32 = 7;

fn at(second: f64) -> Time {
    Time((second * 1e9) as u64)
}

/// One rank, to which `top` has attached at second 100.
struct Job {
    analysis: Analysis,
    meter: Meter,
    in_flight: Vec<Call>,
}

/// A header, and the record.
fn trace(second: f64, mut record: Value) -> [Record; 2] {
    record["time"] = at(second).to_string().into();
    (record["pid"], record["tid"]) = (PID.into(), PID.into());
    let header = json!({"type": "header", "time": at(100.0), "format": 1, "ibtrace": "0", "host": "node1", "kernel": "0", "mode": "attach"});
    let records = read(format!("{header}\n{record}\n").as_bytes()).unwrap();
    [0, 1].map(|at| records[at].clone())
}

fn call(name: &str, args: Value, seconds: Option<f64>) -> Value {
    let duration_ns = seconds.map(|it| at(it).0);
    json!({"type": "call", "name": name, "args": args, "duration_ns": duration_ns})
}

fn all_reduce() -> Value {
    let args = json!({"count": 8, "datatype": "ncclFloat32", "op": "ncclSum", "comm": "0xa", "stream": "0x5"});
    call("ncclAllReduce", args, Some(0.0))
}

fn synchronise(seconds: Option<f64>) -> Value {
    call("cuStreamSynchronize", json!({"hStream": "0x5"}), seconds)
}

impl Job {
    fn attach() -> Self {
        let mut job = Self {
            analysis: Analysis::default(),
            meter: Meter::new(at(100.0), Duration::ZERO),
            in_flight: Vec::new(),
        };
        let first = trace(100.0, json!({"type": "process", "env": {"RANK": "3"}}));
        first.into_iter().for_each(|it| job.analysis.feed(it));
        job.add(
            100.0,
            json!({"type": "gap", "kind": "late-attach", "detail": ""}),
        );
        job
    }

    fn add(&mut self, second: f64, value: Value) {
        let [_, record] = trace(second, value);
        self.analysis.feed(record);
    }

    /// Ten steps in this second, each of which waits for a quarter of its time.
    fn work(&mut self, second: f64) {
        for step in 0..10 {
            let start = second + f64::from(step) / 10.0 + 0.05;
            self.add(start, all_reduce());
            self.add(start, synchronise(Some(0.025)));
        }
    }

    /// The job's status, and the rank's state, rate and percentage of waiting.
    fn look(&mut self, second: f64) -> Value {
        let moment = Moment {
            now: at(second),
            in_flight: self.in_flight.clone(),
            ports_read: None,
        };
        self.meter.add(None, &mut self.analysis, &moment);
        let board = serde_json::to_value(self.meter.take_board(moment.now)).unwrap();
        let rank = &board["ranks"][0];
        assert_eq!(rank["waiting"].is_null(), rank["unknown"].is_string());
        let waiting = rank["waiting"].as_f64().map(|it| (it * 100.0).round());
        let status = &board["jobs"][0]["status"];
        json!([
            status,
            rank["state"],
            rank["collectives_per_second"],
            waiting
        ])
    }
}

#[test]
fn a_long_wait_counts_while_it_lasts_and_not_again_when_it_ends() {
    let mut job = Job::attach();
    job.work(100.0);
    assert_eq!(job.look(101.0), json!(["healthy", "running", 10.0, 25.0]));
    job.add(101.5, all_reduce());
    if let [_, Record::Call(open)] = trace(101.5, synchronise(None)) {
        job.in_flight.push(open);
    }
    assert_eq!(job.look(102.0), json!(["healthy", "running", 1.0, 50.0]));
    assert_eq!(job.look(103.0), json!(["healthy", "waiting", 0.0, 100.0]));
    assert_eq!(job.look(104.0), json!(["quiet", "waiting", 0.0, 100.0]));
    job.in_flight.clear();
    job.add(101.5, synchronise(Some(2.6)));
    assert_eq!(job.look(105.0), json!(["healthy", "running", 0.0, 10.0]));
    // By now, such a pause is known to be part of a step.
    assert_eq!(job.look(107.0), json!(["healthy", "quiet", 0.0, 0.0]));
}

#[test]
fn what_was_not_seen_is_unknown_and_not_zero() {
    let replay = json!({"hGraph": "0x9", "hStream": "0x5"});
    let gap = |kind, call| json!({"type": "gap", "kind": kind, "detail": "", "call": call});
    for (cause, rate, next) in [
        (gap("lost-events", None), json!(null), json!(10.0)),
        (
            call("cuGraphLaunch", replay, Some(0.0)),
            json!(null),
            json!(10.0),
        ),
        (gap("shed", Some("cuGraphLaunch")), json!(null), json!(null)),
        (
            gap("shed", Some("cuStreamSynchronize")),
            json!(10.0),
            json!(10.0),
        ),
    ] {
        let mut job = Job::attach();
        job.work(100.0);
        job.add(100.99, cause.clone());
        let seen = job.look(101.0);
        assert_eq!((&seen[2], &seen[3]), (&rate, &Value::Null), "{cause}");
        job.work(101.0);
        assert_eq!(job.look(102.0)[2], next, "{cause}");
    }
    let mut job = Job::attach();
    job.add(100.5, synchronise(Some(0.2)));
    assert_eq!(job.look(101.0), json!(["healthy", "running", null, null]));
}

#[test]
fn a_failure_is_only_suspect_until_a_process_has_failed() {
    let mut job = Job::attach();
    let mut failed = all_reduce();
    failed["error"] = json!({"code": 2, "name": "ncclSystemError"});
    job.add(100.5, failed);
    let seen = job.look(101.0);
    assert_eq!([&seen[0], &seen[1]], ["suspect"; 2]);
}

#[test]
fn a_port_has_rates_only_while_it_is_read() {
    let sample = |second, sent_bytes, errors| Sample {
        time: at(second),
        sent_bytes,
        counters: vec![("symbol_error".into(), errors), ("np_cnp_sent".into(), 900)],
        ..Sample::default()
    };
    let samples = [
        sample(100.0, 0, 0),
        sample(101.0, 500, 0),
        sample(102.0, 2500, 4),
    ];
    let rates = |counts_bytes, read: Option<f64>, now, interval| {
        let port = PortSeries {
            host: "node1",
            device: "mlx5_0",
            port: 1,
            state: Some("ACTIVE"),
            rate_mbps: None,
            counts_bytes,
            samples: &samples,
        };
        let row = ports::row(&port, read.map(at), at(now), Duration::from_secs(interval));
        assert_eq!(row.errors, [("symbol_error".into(), 4)]);
        (row.sent_bytes_per_second, row.errors_per_second)
    };
    assert_eq!(
        rates(true, Some(102.0), 103.0, 1),
        (Some(2000.0), Some(4.0))
    );
    assert_eq!(
        rates(true, Some(102.0), 103.0, 2),
        (Some(1250.0), Some(2.0))
    );
    assert_eq!(rates(true, Some(103.0), 104.0, 1), (Some(0.0), Some(0.0)));
    assert_eq!(rates(false, Some(102.0), 103.0, 1), (None, Some(4.0)));
    assert_eq!(rates(true, Some(103.0), 130.0, 1), (None, None));
    assert_eq!(rates(true, None, 103.0, 1), (None, None));
}
