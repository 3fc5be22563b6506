//! Bandwidth, and the diff of two speeds, on written traces of jobs with one rank on each host.

use std::ops::Range;

use serde_json::{Value, json};

use crate::{
    diff::{Diff, Likeness, Recording, Run},
    speed::Basis,
    trace::{Time, reader},
};

const MS: u64 = 1_000_000;

/// Each step is some work, and a collective of 10 MB that ends `transfer` after the last rank came.
#[derive(Clone)]
struct Job {
    steps: u64,
    /// These three give milliseconds, by the rank and the step.
    work: fn(u32, u64) -> u64,
    /// How much later than its CPU the rank's GPU comes to the collective.
    gpu: fn(u32, u64) -> u64,
    /// How much sooner than the last one its proxy is done.
    early: fn(u32, u64) -> u64,
    transfer: u64,
    /// How far the clock of rank 0 is ahead.
    skew: u64,
    traced: Range<u32>,
    call: &'static str,
    count: u64,
    is_rdma: bool,
    is_ring: bool,
    is_attached: bool,
}

const EVEN: Job = Job {
    steps: 40,
    work: |_, _| 20,
    gpu: |_, _| 0,
    early: |_, _| 0,
    transfer: 10,
    skew: 0,
    traced: 0..4,
    call: "ncclAllReduce",
    count: 2_500_000,
    is_rdma: true,
    is_ring: true,
    is_attached: false,
};
const LATE: Job = Job {
    work: |rank, _| if rank == 3 { 80 } else { 20 },
    ..EVEN
};

struct Trace {
    rank: u32,
    start: u64,
    text: String,
}

impl Trace {
    fn of(rank: u32, start: u64, is_attached: bool) -> Self {
        let mut new = Self {
            rank,
            start,
            text: String::new(),
        };
        new.add(0, json!({"type": "header", "format": 1, "ibtrace": "0", "host": format!("node{rank}"), "kernel": "6", "mode": "launch"}));
        new.add(
            0,
            json!({"type": "process", "env": {"RANK": rank.to_string()}}),
        );
        if !is_attached {
            let args = json!({"comm": "0xa", "nranks": 4, "commId": "0x12", "rank": rank});
            new.call(0, 0, "ncclCommInitRank", args);
        }
        new
    }

    fn add(&mut self, at: u64, mut record: Value) {
        record["time"] = json!(Time((self.start + at) * MS));
        (record["pid"], record["tid"]) = (7.into(), 7.into());
        self.text += &format!("{record}\n");
    }

    fn call(&mut self, at: u64, length: u64, name: &str, args: Value) {
        self.add(at, json!({"type": "call", "name": name, "args": args, "ret": 0, "duration_ns": length * MS}));
    }

    fn enqueue(&mut self, at: u64, name: &str, count: u64) {
        let args = json!({"count": count, "sendcount": count, "datatype": "ncclFloat32", "comm": "0xa", "stream": "0x1"});
        self.call(at, 0, name, args);
    }

    fn span(&mut self, job: &Job, number: u64, [queued, sent, end]: [u64; 3]) {
        let number = number + if job.is_attached { 5000 } else { 0 };
        self.add(queued, json!({
            "type": "proxy_span", "comm": "0xa", "id": "0x5", "rank": self.rank, "size": 4, "operation": number, "call": job.call,
            "is_ring": job.is_ring, "first_sent_ns": (sent - queued) * MS, "duration_ns": (end - queued) * MS,
        }));
    }
}

fn read(traces: impl Iterator<Item = Trace>) -> Run {
    let mut recording = Recording::default();
    let text = String::from_iter(traces.map(|it| it.text));
    reader::read(text.as_bytes(), |record| recording.feed(record)).unwrap();
    recording.finish()
}

impl Job {
    fn trace(&self, rank: u32) -> Trace {
        let skew = if rank == 0 { self.skew } else { 0 };
        let (mut trace, mut now) = (Trace::of(rank, 1000 + skew, self.is_attached), 0);
        if self.is_rdma {
            trace.add(0, json!({"type": "queue_pair", "device": "dev0", "qp_num": 17, "qp_type": "IBV_QPT_RC", "state": "IBV_QPS_RTS"}));
        }
        for step in 0..self.steps {
            let start = |rank| now + (self.work)(rank, step) + (self.gpu)(rank, step);
            let (queued, sent) = (now + (self.work)(rank, step), start(rank));
            now = (0..4).map(start).max().unwrap() + self.transfer;
            trace.enqueue(queued, self.call, self.count);
            trace.span(self, step, [queued, sent, now - (self.early)(rank, step)]);
            let stream = json!({"hStream": "0x1"});
            trace.call(queued, now - queued, "cuStreamSynchronize", stream);
        }
        trace.add(now, json!({"type": "exit", "code": 0}));
        trace.add(now, json!({"type": "end", "reason": "job-exited"}));
        trace
    }

    fn run(&self) -> Run {
        read(self.traced.clone().map(|rank| self.trace(rank)))
    }

    /// The milliseconds in its report, and what they stand for.
    fn time(&self) -> Option<(u64, Basis)> {
        let rows = self.run().report.bandwidth;
        assert!(rows.len() <= 1, "{rows:?}");
        let row = rows.first()?;
        assert_eq!(row.busbw.is_some(), row.basis == Basis::Transfer);
        Some((row.span_ns / MS, row.basis))
    }
}

const TRUE: Option<(u64, Basis)> = Some((10, Basis::Transfer));

#[test]
fn bandwidths_are_those_of_nccl_tests() {
    for (call, bytes, algbw, busbw) in [
        ("ncclAllReduce", 10_000_000, 1.0, 1.5),
        ("ncclAllGather", 40_000_000, 4.0, 3.0),
    ] {
        let row = &Job { call, ..EVEN }.run().report.bandwidth[0];
        assert_eq!(
            (row.bytes, row.algbw, row.busbw),
            (bytes, Some(algbw), Some(busbw))
        );
    }
    let call = "ncclBroadcast";
    assert_eq!(Job { call, ..EVEN }.time(), None);
}

#[rustfmt::skip]
#[test]
fn no_wait_for_a_rank_or_a_gpu_is_counted_whatever_the_clocks() {
    let rotating = Job { work: |rank, step| if u64::from(rank) == step % 4 { 80 } else { 20 }, ..EVEN };
    let behind = Job { gpu: |rank, _| 300 + 50 * u64::from(rank), ..EVEN };
    for job in [EVEN, LATE, rotating, behind] {
        for (is_rdma, skew) in [(true, 0), (true, 7), (true, 9000), (false, 0)] {
            assert_eq!(Job { is_rdma, skew, ..job.clone() }.time(), TRUE);
        }
    }
    assert_eq!(Job { is_attached: true, ..LATE }.time(), TRUE);
    // Over sockets, only the clocks tell how much of the late rank's data was still on its way.
    assert_eq!(Job { is_rdma: false, skew: 9000, ..EVEN }.time(), TRUE);
    assert_eq!(Job { is_rdma: false, skew: 9000, ..LATE }.time().map(|it| it.1), Some(Basis::Span));
}

#[rustfmt::skip]
#[test]
fn data_that_stays_in_a_socket_has_not_arrived() {
    let buffered = Job { call: "ncclAllGather", is_rdma: false, early: |rank, _| if rank == 3 { 9 } else { 0 }, ..LATE };
    assert_eq!(buffered.time(), TRUE);
    assert_eq!(Job { skew: 9000, ..buffered.clone() }.time(), None);
    assert_eq!(Job { traced: 3..4, ..buffered }.time(), None);
}

#[rustfmt::skip]
#[test]
fn without_the_late_rank_there_is_only_a_bound() {
    assert_eq!(Job { traced: 0..3, ..LATE }.time(), Some((70, Basis::AtMost)));
    assert_eq!(Job { traced: 0..3, is_rdma: false, ..LATE }.time(), Some((70, Basis::Span)));
}

#[rustfmt::skip]
#[test]
fn a_tree_is_timed_only_where_all_hosts_agree() {
    assert_eq!(Job { is_ring: false, ..EVEN }.time(), TRUE);
    assert_eq!(Job { is_ring: false, ..LATE }.time(), None);
    assert_eq!(Job { is_ring: false, traced: 0..3, ..EVEN }.time(), None);
}

#[test]
fn a_long_run_keeps_few_samples_of_all_its_length() {
    let run = Job {
        steps: 3000,
        traced: 0..1,
        ..EVEN
    }
    .run();
    let times = Vec::from_iter(run.speed.collectives.iter().map(|it| it.time.0 / MS));
    assert!((100..=320).contains(&times.len()), "{}", times.len());
    assert!(times[0] < 10_000 && times[times.len() - 1] > 90_000);
}

/// The proxy comes to each burst only once all its calls have been made.
#[test]
fn a_span_gets_the_size_of_its_own_call() {
    let sizes = |is_grouped: bool| {
        let job = Job {
            is_attached: true,
            ..EVEN
        };
        let traces = (0..4).map(|rank| {
            let mut trace = Trace::of(rank, 0, true);
            for burst in 0..20 {
                let at = 100 * burst;
                let mark = |trace: &mut Trace, name| {
                    is_grouped.then(|| trace.call(at, 0, name, json!({})))
                };
                mark(&mut trace, "ncclGroupStart");
                (1..=3).for_each(|size| trace.enqueue(at, job.call, size));
                mark(&mut trace, "ncclGroupEnd");
                for size in 1..=3 {
                    let sent = at + 10 * size;
                    trace.span(&job, 3 * burst + size, [at + 1, sent, sent + size]);
                }
            }
            trace
        });
        let rows = read(traces).report.bandwidth.into_iter();
        Vec::from_iter(rows.map(|it| (it.bytes / 4, it.span_ns / MS)))
    };
    assert_eq!(sizes(false), [(3, 3), (2, 2), (1, 1)]);
    assert_eq!(sizes(true), []);
}

/// What a diff says of `job` beside the even one. Swapping them changes only the letter.
fn slowdown(job: &Job) -> Option<String> {
    let (a, b, names) = (EVEN.run(), job.run(), || ["a", "b"].map(String::from));
    let [diff, swapped] = [[&a, &b], [&b, &a]].map(|runs| Diff::of_runs(names(), runs));
    let gist = |diff: &Diff| (diff.slowdown.as_ref()).map(|it| (it.factor, it.cause));
    assert_eq!(gist(&diff), gist(&swapped));
    let is_different = diff.verdict == Likeness::Different;
    assert_eq!(is_different, !diff.differences.is_empty());
    Some(diff.slowdown?.text)
}

#[rustfmt::skip]
#[test]
fn a_diff_says_where_a_run_is_slower() {
    for (job, words) in [
        (LATE, "B is 3.0 times slower than A: the own work of rank 3 takes longer"),
        (Job { work: |_, _| 50, steps: 25, ..EVEN }, "B is 2.0 times slower than A: every rank's own work takes longer"),
        (Job { transfer: 100, ..EVEN }, "B is 4.0 times slower than A: collectives take longer over the network"),
        (Job { work: |_, _| 5, transfer: 5, steps: 100, ..EVEN }, "A is 3.0 times slower than B: every rank's own work"),
        (Job { gpu: |_, _| 60, ..EVEN }, "and not for the network"),
        (Job { traced: 0..3, ..LATE }, "for their GPUs, for the network, or for other ranks"),
    ] {
        let text = slowdown(&job).unwrap_or_default();
        assert!(text.contains(words), "{text}, not {words}");
    }
}

#[rustfmt::skip]
#[test]
fn noise_length_pauses_and_other_work_are_no_slowdown() {
    for job in [
        Job { work: |rank, step| 12 + (step * 7 + u64::from(rank) * 13) % 19, ..EVEN },
        Job { steps: 400, ..EVEN },
        Job { steps: 12, ..EVEN },
        Job { work: |_, step| if step == 0 { 30_000 } else { 20 }, ..EVEN },
        Job { work: |rank, step| if (rank, step % 60) == (0, 59) { 9000 } else { 20 }, steps: 200, ..EVEN },
        Job { count: 10 * EVEN.count, work: |_, _| 200, transfer: 100, ..EVEN },
    ] {
        assert_eq!(slowdown(&job), None);
    }
}
