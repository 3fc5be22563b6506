//! What the past keeps, and that a verdict does not depend on where the ring was cut.

#[path = "../../../analysis/src/tests/mod.rs"]
mod rule_tests;

use std::fs::File;

use serde_json::{Value, json};

use super::*;
use crate::{
    analysis::{Analysis, Report, Verdict, rules},
    outfile::{Access, Outputs},
    trace::{Time, reader},
};

const ROOMY: usize = 1 << 20;

fn read(source: impl io::Read) -> Vec<Record> {
    let mut records = Vec::new();
    reader::read(source, |record| records.push(record)).unwrap();
    records
}

pub fn past_of(records: &[Record], room: usize) -> Vec<Record> {
    let mut past = Past::new(room);
    for record in records {
        let mut line = Vec::new();
        write_line(&mut line, record).unwrap();
        past.add(record, line);
    }
    let text = past.text();
    assert!(text.len() <= room);
    read(text.as_slice())
}

fn outline(records: impl IntoIterator<Item = Record>) -> Value {
    outline_and_slow(records).0
}

/// The verdict and the findings, and apart from them the slow ranks.
fn outline_and_slow(records: impl IntoIterator<Item = Record>) -> (Value, Vec<u32>) {
    let mut analysis = Analysis::default();
    records.into_iter().for_each(|record| analysis.feed(record));
    let mut report = analysis.report();
    let slow = report.findings.extract_if(.., |it| it.rule == "slow-rank");
    let slow = Vec::from_iter(slow.flat_map(|it| it.ranks));
    if !slow.is_empty() && report.findings.is_empty() {
        report.verdict = Verdict::Healthy;
    }
    let findings = report.findings.iter();
    let findings = Vec::from_iter(findings.map(|it| json!([it.rule, it.confidence, it.ranks])));
    (json!([report.verdict, findings]), slow)
}

/// A ring keeps the verdict. It may have too few steps left to name a slow rank, but names no other.
/// The tests of the rules pass each of their traces through this.
fn cross_check(text: &str) {
    let records = read(text.as_bytes());
    let (whole, slow) = outline_and_slow(records.clone());
    for quarters in 1..=4 {
        let traces = records.chunk_by(|_, next| !matches!(next, Record::Header(_)));
        let cut = traces.flat_map(|trace| {
            let (past, window) = trace.split_at((trace.len() * quarters).div_ceil(4));
            [past_of(past, ROOMY), window.to_vec()].concat()
        });
        let (kept, named) = outline_and_slow(cut);
        assert_eq!(kept, whole, "a ring that is cut after {quarters} quarters");
        assert!(
            slow.is_empty() || named.is_empty() || named == slow,
            "{named:?}"
        );
    }
}

#[test]
fn real_traces_keep_their_verdicts() {
    for packed in ibtrace_fuzzkit::files("tests/fixtures/format-1", ".jsonl.zst") {
        let text = zstd::decode_all(&packed[..]).unwrap();
        cross_check(str::from_utf8(&text).unwrap());
    }
}

struct Job(Vec<Record>);

impl Job {
    fn new() -> Self {
        let mut job = Self(Vec::new());
        job.add(json!({"type": "header", "format": 1, "ibtrace": "0", "host": "a", "kernel": "0", "mode": "launch"}));
        job.add(json!({"type": "process", "pid": 7}));
        job.call(
            "ncclCommInitRank",
            json!({"comm": "0xc", "nranks": 1, "commId": "0x1", "rank": 0}),
        );
        job
    }

    fn add(&mut self, mut record: Value) {
        record["time"] = Time(self.0.len() as u64 * 1000).to_string().into();
        self.0
            .push(reader::record(record.to_string().as_bytes()).unwrap());
    }

    fn ends(&mut self, name: &str, args: Value, error: Option<&str>) {
        let error = error.map(|name| json!({"code": 1, "name": name}));
        self.add(json!({"type": "call", "pid": 7, "tid": 7, "name": name, "args": args, "error": error, "duration_ns": 1}));
    }

    fn call(&mut self, name: &str, args: Value) {
        self.ends(name, args, None);
    }

    /// A step of a trainer, with all that comes and goes in one.
    fn step(&mut self, step: u64) {
        let event = format!("{:#x}", 0x1000 + step);
        self.call("ncclGroupStart", json!({}));
        self.call(
            "ncclSend",
            json!({"comm": "0xc", "stream": "0x5", "peer": 0, "count": 1}),
        );
        self.call(
            "ncclRecv",
            json!({"comm": "0xc", "stream": "0x5", "peer": 0, "count": 1}),
        );
        self.call("ncclGroupEnd", json!({}));
        self.call(
            "ncclAllReduce",
            json!({"comm": "0xc", "stream": "0x5", "count": step + 1}),
        );
        self.call("cuEventCreate", json!({"phEvent": event}));
        self.call("cuEventRecord", json!({"hEvent": event, "hStream": "0x5"}));
        self.ends(
            "cuEventQuery",
            json!({"hEvent": event}),
            Some("CUDA_ERROR_NOT_READY"),
        );
        self.call("cuEventQuery", json!({"hEvent": event}));
        self.call("cuEventDestroy", json!({"hEvent": event}));
        self.ends(
            "cuMemAlloc",
            json!({"bytesize": 9}),
            Some("CUDA_ERROR_OUT_OF_MEMORY"),
        );
        self.call("cuMemAlloc", json!({"dptr": event, "bytesize": 8}));
        self.call("cuMemFree", json!({"dptr": event}));
        self.ends(
            "connect",
            json!({"addr": "192.0.2.1:29500"}),
            Some("ECONNREFUSED"),
        );
        self.call("connect", json!({"addr": "192.0.2.1:29500"}));
        self.add(json!({"type": "process", "pid": 100 + step}));
        self.add(json!({"type": "exit", "pid": 100 + step, "code": 0}));
        self.add(json!({"type": "gap", "kind": "shed", "pid": 7, "detail": step.to_string(), "call": "cuCtxSetCurrent"}));
    }

    fn of(steps: u64) -> Self {
        let mut job = Self::new();
        (0..steps).for_each(|step| job.step(step));
        job
    }

    fn end(&mut self) {
        self.add(json!({"type": "exit", "pid": 7, "code": 0}));
        self.add(json!({"type": "end", "reason": "job-exited"}));
    }
}

/// Collectives, sends, receives and all calls, kept or counted.
fn totals(records: &[Record]) -> [u64; 4] {
    let mut sums = [0; 4];
    for record in records {
        let more = match record {
            Record::Omitted(it) => [
                it.collectives,
                it.sends.values().sum(),
                it.receives.values().sum(),
                0,
            ],
            Record::Gap(gap) => [0, 0, 0, gap.calls.unwrap_or(0)],
            Record::Call(call) => ["ncclAllReduce", "ncclSend", "ncclRecv", &call.name]
                .map(|name| u64::from(call.name.as_str() == name)),
            _ => continue,
        };
        sums = [0, 1, 2, 3].map(|at| sums[at] + more[at]);
    }
    sums
}

#[test]
fn wherever_it_is_cut_the_counts_add_up_and_nothing_is_found() {
    let mut job = Job::of(150);
    job.end();
    for room in [ROOMY, 16 << 10] {
        for cut in job.0.len() - 40..=job.0.len() {
            let (past, window) = job.0.split_at(cut);
            let ring = [past_of(past, room), window.to_vec()].concat();
            assert!(ring.len() < job.0.len() / 2);
            assert_eq!(totals(&ring), totals(&job.0), "cut at {cut}");
            assert_eq!(
                outline(ring),
                json!(["healthy", []]),
                "cut at {cut} with {room}"
            );
        }
    }
}

#[test]
fn churn_does_not_make_the_past_grow() {
    let [short, long] = [256, 2048].map(|steps| past_of(&Job::of(steps).0, usize::MAX).len());
    assert!(long <= short, "{short} records, and then {long}");
}

#[test]
fn of_the_readings_of_a_communicator_the_first_and_the_latest_stay() {
    let mut job = Job::new();
    for count in 0..100 {
        job.add(json!({"type": "communicator", "pid": 7, "id": "0x1", "comm": "0xc", "size": 1, "launched": {"ncclReduce": count}}));
    }
    let past = past_of(&job.0, ROOMY);
    let counts = past.iter().filter_map(|record| match record {
        Record::Communicator(state) => Some(state.launched.as_ref()?["ncclReduce"]),
        _ => None,
    });
    assert_eq!(Vec::from_iter(counts), [0, 99]);
}

#[test]
fn a_failure_outlasts_the_window_and_so_does_its_survival() {
    for (goes_on, rule) in [(false, json!("use-after-destroy")), (true, Value::Null)] {
        let mut job = Job::new();
        job.call("ncclCommDestroy", json!({"comm": "0x9"}));
        job.ends(
            "ncclCommCount",
            json!({"comm": "0x9"}),
            Some("ncclInvalidArgument"),
        );
        for step in 0..300 {
            match goes_on {
                true => job.step(step),
                false => job.call("cuStreamSynchronize", json!({"hStream": "0x5"})),
            }
        }
        job.end();
        let ring = outline(past_of(&job.0, 16 << 10));
        assert_eq!((&ring, &ring[1][0][0]), (&outline(job.0), &rule));
    }
}

#[test]
fn set_up_that_does_not_fit_leaves_the_verdict_open() {
    let mut job = Job::new();
    for number in 0..200 {
        job.add(json!({"type": "call", "pid": 7, "tid": 7, "name": "ibv_alloc_pd", "object": {"device": "d"}, "ret": format!("{number:#x}"), "error": null, "duration_ns": 1}));
    }
    job.end();
    assert_eq!(outline(past_of(&job.0, ROOMY)), json!(["healthy", []]));
    assert_eq!(
        outline(past_of(&job.0, 8 << 10)),
        json!(["inconclusive", []])
    );
}

#[test]
fn the_files_never_outgrow_the_size_and_are_whole_after_each_write() {
    let folder = tempfile::tempdir().unwrap();
    for (name, steps) in [("ring.jsonl", 200), ("ring.zst", 1500)] {
        let (path, job) = (folder.path().join(name), Job::of(steps));
        let mut current = (Outputs::new(|_| false).open("-o", &path, Access::default())).unwrap();
        current.publish().unwrap();
        let (place, successor) = (place(&current).unwrap(), None);
        let files = Spool::start(Files { current, successor }, usize::MAX).unwrap();
        let mut ring = Ring::new(files.clone(), place, SMALLEST, name.ends_with("zst")).unwrap();
        let mut was_cut = false;
        for (at, record) in job.0.iter().enumerate() {
            ring.write(record).unwrap();
            if at % 7 == 0 {
                ring.flush().unwrap();
            }
            let (sender, length) = std::sync::mpsc::channel();
            files.then(0, move |files| {
                let successor = files.successor.as_mut();
                let length = successor.map(|draft| draft.file().metadata().unwrap().len());
                sender.send(length).map_err(io::Error::other)
            });
            let successor = length.recv().unwrap();
            assert!(path.metadata().unwrap().len() + successor.unwrap_or(0) <= SMALLEST);
            if at % (7 * steps as usize / 5) == 0 {
                let stored = read(File::open(&path).unwrap());
                assert_eq!(totals(&stored), totals(&job.0[..=at]));
                was_cut |= stored
                    .iter()
                    .any(|record| matches!(record, Record::Omitted(_)));
            }
        }
        ring.finish().unwrap();
        assert!(files.wait(std::time::Duration::MAX) && files.check().is_ok());
        assert!(was_cut, "{name}");
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn sizes() {
    let sizes = [
        "64K", "1.5m", "2GiB", "1 MB", "65536", "1000", "K", "1KK", "nan",
    ]
    .map(|text| size(text).ok());
    assert_eq!(
        sizes[..5],
        [64 << 10, 3 << 19, 2 << 30, 1 << 20, 64 << 10].map(Some)
    );
    assert_eq!(sizes[5..], [None; 4]);
}

#[test]
fn sizes_count_in_powers_of_1024() {
    for text in ["1M", "1m", "1MB", "1 MiB", "1024K", "1048576"] {
        assert_eq!(size(text), Ok(1 << 20), "{text}");
    }
    assert_eq!(size("1.5G"), Ok(3 << 29));
    for text in ["", "63K", "-1M", "1X", "1e30"] {
        assert!(size(text).is_err(), "{text}");
    }
}
