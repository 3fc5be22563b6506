//! Ranks that are late again and again in a job that goes on, and their look-alikes.

use super::*;

const MS: u64 = 1_000_000;
/// What an all-reduce takes once all have come, in milliseconds.
const TRANSFER: u64 = 2;

/// A job in lockstep, with a rank on each host. The hosts' clocks are an hour apart.
struct Job {
    scripts: Vec<Script>,
    /// The true time of each rank, in milliseconds.
    now: Vec<u64>,
    has_one_clock: bool,
    /// How long each rank takes to get from the end of a collective out of its wait.
    tail: Vec<u64>,
}

impl Job {
    fn new(size: usize) -> Self {
        Self::on(size, false)
    }

    fn on(size: usize, has_one_clock: bool) -> Self {
        let host = |rank| Script::on(&format!("node{}", if has_one_clock { 0 } else { rank }));
        let mut job = Self {
            scripts: (0..size).map(host).collect(),
            now: vec![1000; size],
            has_one_clock,
            tail: vec![0; size],
        };
        for rank in 0..size {
            let env = json!({"RANK": rank.to_string(), "WORLD_SIZE": size.to_string()});
            job.scripts[rank].process(100 + rank as u32, &[], env);
        }
        job.join("0xa", &Vec::from_iter(0..size));
        job
    }

    fn time(&self, rank: usize) -> String {
        let offset = if self.has_one_clock {
            0
        } else {
            rank as u64 * 3_600_000
        };
        Time((self.now[rank] + offset) * MS).to_string()
    }

    fn call(&mut self, rank: usize, name: &str, args: Value, millis: u64) {
        let time = self.time(rank);
        let call = self.scripts[rank].call(name, args);
        call.set("/time", time).set("/duration_ns", millis * MS);
        self.now[rank] += millis;
    }

    fn join(&mut self, comm: &str, ranks: &[usize]) {
        let id = format!("{comm}{:09}", ranks[0]);
        for (place, rank) in ranks.iter().enumerate() {
            let args = json!({"comm": comm, "nranks": ranks.len(), "commId": id, "rank": place});
            self.call(*rank, "ncclCommInitRank", args, 0);
        }
    }

    fn work(&mut self, millis: impl Fn(usize) -> u64) {
        (0..self.now.len()).for_each(|rank| self.now[rank] += millis(rank));
    }

    fn enqueue(&mut self, rank: usize, name: &str, comm: &str, count: u64, peer: usize) {
        let args = json!({"count": count, "datatype": "ncclFloat32", "op": "ncclSum", "peer": peer, "comm": comm, "stream": "0x5"});
        self.call(rank, name, args, 0);
    }

    fn wait(&mut self, rank: usize, end: u64) {
        let millis = (end + self.tail[rank]).saturating_sub(self.now[rank]);
        self.call(rank, "cuCtxSynchronize", json!({}), millis);
    }

    /// Enqueues an all-reduce, and gives the time at which it ends.
    fn begin(&mut self, comm: &str, ranks: &[usize], count: u64) -> u64 {
        for rank in ranks {
            self.enqueue(*rank, "ncclAllReduce", comm, count, 0);
        }
        ranks.iter().map(|rank| self.now[*rank]).max().unwrap() + TRANSFER
    }

    fn reduce_on(&mut self, comm: &str, ranks: &[usize], count: u64) {
        let end = self.begin(comm, ranks, count);
        ranks.iter().for_each(|rank| self.wait(*rank, end));
    }

    fn all(&self) -> Vec<usize> {
        (0..self.now.len()).collect()
    }

    fn steps(&mut self, count: usize, millis: impl Fn(usize, usize) -> u64) -> &mut Self {
        for step in 0..count {
            self.work(|rank| millis(rank, step));
            self.reduce_on("0xa", &self.all(), 1 << 20);
        }
        self
    }

    /// Says how a rank has spent the whole run.
    fn profile(&mut self, rank: usize, mut fields: Value) -> &mut Self {
        fields["duration_ns"] = ((self.now[rank] - 1000) * MS).into();
        let time = self.time(rank);
        self.scripts[rank]
            .fact("profile", fields)
            .set("/time", time);
        self
    }

    fn report(&mut self) -> Report {
        for rank in self.all() {
            let time = self.time(rank);
            self.scripts[rank].exit(0).set("/time", time);
        }
        report(&Vec::from_iter(&self.scripts))
    }
}

fn late(odd: usize, millis: u64) -> impl Fn(usize, usize) -> u64 {
    move |rank, _| if rank == odd { millis } else { 20 }
}

/// 100 samples, of which these many were in `load` and the rest in `wait`.
fn sampled(count: u32, nearest: &str) -> Value {
    let frame = |function, file| json!({"function": function, "file": file, "line": 7});
    json!({"samples": 100, "stacks": [
        {"count": count, "python": [frame("inner", nearest), frame("load", "/job/train.py")]},
        {"count": 100 - count, "python": [frame("wait", "/job/train.py")]},
    ]})
}

#[track_caller]
fn names(report: Report, ranks: &[u32], confidence: Confidence) -> Finding {
    let finding = only(report);
    let told = (finding.rule, &finding.ranks[..], finding.confidence);
    assert_eq!(told, ("slow-rank", ranks, confidence), "{finding:#?}");
    assert_eq!(finding.effect, crate::trace::Effect::Slowdown);
    assert!(finding.drain.is_empty());
    finding
}

#[track_caller]
fn is_healthy(report: &Report, note: Option<&str>) {
    assert_eq!(report.verdict, Verdict::Healthy, "{report:#?}");
    let told = report.notes.iter().find(|it| it.contains("wait for"));
    assert_eq!(told.is_some(), note.is_some(), "{told:?}");
    assert!(
        told.zip(note).is_none_or(|(told, it)| told.contains(it)),
        "{told:?}"
    );
}

#[test]
fn the_rank_and_its_cost_are_named_whatever_the_clocks_say() {
    for (size, has_one_clock) in [(2, false), (4, false), (4, true)] {
        let report = Job::on(size, has_one_clock)
            .steps(100, late(1, 80))
            .report();
        // 60 ms of each 82.
        let cause = names(report, &[1], Likely).cause;
        assert!(
            cause.ends_with("keeps the others waiting for 73% of the time"),
            "{cause}"
        );
    }
}

#[test]
fn a_small_delay_counts_once_it_has_cost_a_second_and_a_tiny_one_never() {
    names(Job::new(3).steps(500, late(2, 23)).report(), &[2], Likely);
    is_healthy(&Job::new(3).steps(200, late(2, 23)).report(), None);
    is_healthy(&Job::new(3).steps(1500, late(2, 21)).report(), None);
}

#[test]
fn half_of_the_ranks_may_be_late_and_one_early_rank_blames_nobody() {
    let half = Job::new(4)
        .steps(100, |rank, _| [20, 20, 60, 60][rank])
        .report();
    names(half, &[2, 3], Likely);
    is_healthy(&Job::new(4).steps(200, late(0, 5)).report(), None);
}

#[test]
fn a_rank_that_turns_slow_after_an_hour_is_named_and_so_is_one_that_has_recovered() {
    let report = Job::new(3)
        .steps(720, |_, _| 5000)
        .steps(20, |rank, _| [5000, 9000, 5000][rank])
        .report();
    assert!(names(report, &[1], Likely).cause.contains(" keeps "));
    let report = Job::new(3)
        .steps(200, late(0, 80))
        .steps(200, late(0, 20))
        .report();
    assert!(names(report, &[0], Likely).cause.contains(" kept "));
}

#[test]
fn work_that_moves_between_ranks_is_a_note() {
    for (size, period) in [(2, 1), (3, 1), (8, 1), (2, 40), (3, 15), (4, 60)] {
        let turns = |rank, step| if step / period % size == rank { 80 } else { 20 };
        is_healthy(
            &Job::on(size, true).steps(240, turns).report(),
            Some("uneven"),
        );
    }
}

#[test]
fn checkpoints_are_a_note_unless_the_pauses_are_a_data_loaders() {
    for every in [5, 20, 150] {
        let saves = |rank, step| {
            if (rank, step % every) == (0, 4) {
                3000
            } else {
                20
            }
        };
        is_healthy(
            &Job::new(3).steps(200, saves).report(),
            Some("only in some steps"),
        );
    }
    let mut job = Job::new(2);
    job.steps(
        200,
        |rank, step| if (rank, step % 4) == (1, 0) { 300 } else { 20 },
    );
    let loader = "/lib/site-packages/torch/utils/data/dataloader.py";
    let report = job
        .profile(0, sampled(2, loader))
        .profile(1, sampled(80, loader))
        .report();
    let finding = names(report, &[1], Likely);
    assert!(
        finding
            .advice
            .contains("waits for data, in `load` (train.py:7)"),
        "{finding:#?}"
    );
}

#[test]
fn small_reductions_between_the_steps_hide_nothing() {
    let mut job = Job::new(3);
    for _ in 0..60 {
        job.work(|rank| late(2, 80)(rank, 0));
        for count in [1, 1 << 20, 1, 1, 1, 1, 1] {
            job.reduce_on("0xa", &[0, 1, 2], count);
        }
    }
    names(job.report(), &[2], Likely);
}

/// Two replicas of two stages. The second stage takes twice as long, and rank 3 `extra` more.
fn pipelines(extra: u64) -> Report {
    let mut job = Job::new(4);
    job.join("0xb", &[0, 2]);
    job.join("0xb", &[1, 3]);
    for _ in 0..60 {
        for first in [0, 2] {
            job.now[first] += 20;
            job.enqueue(first, "ncclSend", "0xa", 1024, first + 1);
            job.enqueue(first + 1, "ncclRecv", "0xa", 1024, first);
            job.wait(first + 1, job.now[first] + TRANSFER);
        }
        job.work(|rank| [0, 40, 0, 40 + extra][rank]);
        job.reduce_on("0xb", &[0, 2], 1 << 20);
        job.reduce_on("0xb", &[1, 3], 1 << 20);
        job.reduce_on("0xa", &[0, 1, 2, 3], 1);
    }
    job.report()
}

#[test]
fn a_stage_is_compared_only_with_the_same_stage_of_other_replicas() {
    is_healthy(&pipelines(0), None);
    names(pipelines(60), &[3], Likely);
}

#[test]
fn a_gather_or_a_ring_of_sends_makes_no_pipeline() {
    let to_root: &[_] = &[(1, 0), (2, 0)];
    for (sends, every) in [
        (to_root, 1),
        (&[(1, 0)], 100),
        (&[(0, 1), (1, 2), (2, 0)], 1),
    ] {
        let mut job = Job::new(3);
        for step in 0..60 {
            (0..3).for_each(|rank| job.call(rank, "ncclGroupStart", json!({}), 0));
            for (from, to) in sends.iter().filter(|_| step % every == 0) {
                job.enqueue(*from, "ncclSend", "0xa", 1024, *to);
                job.enqueue(*to, "ncclRecv", "0xa", 1024, *from);
            }
            (0..3).for_each(|rank| job.call(rank, "ncclGroupEnd", json!({}), 0));
            job.steps(1, late(2, 80));
        }
        names(job.report(), &[2], Likely);
    }
}

#[test]
fn stages_in_a_circle_are_a_pipeline() {
    let mut job = Job::new(3);
    for _ in 0..60 {
        for rank in 0..3 {
            job.enqueue(rank, "ncclRecv", "0xa", 1024, (rank + 2) % 3);
            job.enqueue(rank, "ncclSend", "0xa", 1024, (rank + 1) % 3);
        }
        job.steps(1, late(2, 80));
    }
    is_healthy(&job.report(), None);
}

#[test]
fn stages_that_hand_over_by_broadcasts_are_a_pipeline() {
    let mut job = Job::on(2, true);
    job.join("0xb", &[0, 1]);
    for _ in 0..60 {
        (0..2).for_each(|rank| job.enqueue(rank, "ncclBroadcast", "0xb", 1024, 0));
        job.steps(1, late(1, 80));
    }
    is_healthy(&job.report(), None);
}

#[test]
fn a_rank_that_waits_for_requests_is_only_a_suspect() {
    let (mut job, queue) = (Job::new(2), "/usr/lib/python3.12/threading.py");
    job.steps(100, late(0, 80));
    let report = job
        .profile(0, sampled(75, queue))
        .profile(1, sampled(0, queue))
        .report();
    assert!(names(report, &[0], Possible).advice.contains("merely idle"));
}

#[test]
fn a_rank_that_is_late_in_every_third_step_is_named() {
    let third = |rank, step| if (rank, step % 3) == (1, 0) { 200 } else { 20 };
    names(Job::new(3).steps(90, third).report(), &[1], Likely);
}

#[test]
fn a_rank_that_waits_for_the_slow_one_in_another_communicator_is_not_named() {
    let mut job = Job::new(4);
    let grid = [
        ("0xb", [0, 1]),
        ("0xb", [2, 3]),
        ("0xc", [0, 2]),
        ("0xc", [1, 3]),
    ];
    grid.iter().for_each(|(comm, ranks)| job.join(comm, ranks));
    for _ in 0..60 {
        job.work(|rank| late(1, 80)(rank, 0));
        grid.iter()
            .for_each(|(comm, ranks)| job.reduce_on(comm, ranks, 1 << 20));
    }
    names(job.report(), &[1], Likely);
}

/// The GPUs take 200 ms for each step, during which rank 1's CPU takes 50 ms more than the others'.
fn bound_by_gpus(is_before_the_collective: bool) -> Report {
    let mut job = Job::new(3);
    for _ in 0..60 {
        let end = job.now[0] + 200;
        let extra = |is_now: bool| move |rank| if is_now && rank == 1 { 70 } else { 20 };
        job.work(extra(is_before_the_collective));
        job.begin("0xa", &[0, 1, 2], 1 << 20);
        job.work(extra(!is_before_the_collective));
        (0..3).for_each(|rank| job.wait(rank, end));
    }
    job.report()
}

#[test]
fn a_late_cpu_whose_gpu_has_work_queued_is_not_blamed_with_confidence() {
    is_healthy(&bound_by_gpus(false), Some("may not show"));
    names(bound_by_gpus(true), &[1], Possible);
}

#[test]
fn a_gpu_that_finishes_each_step_later_is_named() {
    let mut job = Job::on(3, true);
    job.tail[2] = 30;
    let finding = names(job.steps(100, late(0, 20)).report(), &[2], Likely);
    assert!(finding.advice.contains("its GPU"), "{finding:#?}");
}

#[test]
fn a_short_lag_is_a_suspect_or_a_note() {
    let lagging = |millis| {
        let mut job = Job::on(3, true);
        job.tail[2] = millis;
        job.steps(100, |_, _| 100).report()
    };
    names(lagging(6), &[2], Possible);
    is_healthy(&lagging(2), Some("kernels are not timed"));
}

#[test]
fn a_gpu_that_is_the_last_to_send_is_named_although_all_ranks_wait_alike() {
    let run = |gpu: &dyn Fn(usize, usize) -> u64| {
        let mut job = Job::new(3);
        for step in 0..60 {
            job.work(|_| 5);
            let end = job.begin("0xa", &[0, 1, 2], 1 << 20) + 90;
            for rank in 0..3 {
                let span = json!({"comm": "0xa", "id": "0x77", "rank": rank, "size": 3, "operation": step, "call": "ncclAllReduce",
                    "is_ring": true, "first_sent_ns": gpu(rank, step) * MS, "duration_ns": 92 * MS});
                let time = job.time(rank);
                job.scripts[rank]
                    .fact("proxy_span", span)
                    .set("/time", time);
                job.wait(rank, end);
            }
        }
        job.report()
    };
    let finding = names(run(&late(1, 90)), &[1], Likely);
    assert!(
        finding.cause.ends_with("for up to 71% of the time"),
        "{finding:#?}"
    );
    is_silent(
        run(&|rank, step| if step % 3 == rank { 90 } else { 20 }),
        "slow-rank",
    );
}

#[test]
fn the_samples_say_where_the_time_goes() {
    let cpu = |running: u64, runnable: u64, throttled: u64| json!({"running_ns": running * MS, "runnable_ns": runnable * MS, "throttled_ns": throttled * MS});
    let at = |count| sampled(count, "/job/lib.py");
    for (usual, own, advice) in [
        (cpu(2000, 100, 0), cpu(2000, 6000, 0), "starved of CPU"),
        (
            cpu(2000, 100, 0),
            cpu(2000, 6000, 6000),
            "throttled by a cgroup",
        ),
        (
            cpu(1000, 1000, 0),
            cpu(4200, 4200, 0),
            "find what that rank does",
        ),
        (at(25), at(97), "in `inner` (lib.py:7)"),
        (at(25), at(30), "find what that rank does"),
    ] {
        let mut job = Job::new(2);
        let report = job
            .steps(100, late(1, 80))
            .profile(0, usual)
            .profile(1, own)
            .report();
        let told = names(report, &[1], Likely).advice;
        assert!(told.contains(advice), "{told}");
    }
}

#[test]
fn a_rank_whose_waits_may_have_been_missed_is_not_named() {
    let gloo = "/lib/site-packages/torch/distributed/distributed_c10d.py";
    let mut job = Job::new(3);
    job.steps(100, late(1, 80));
    for (rank, count) in [1, 75, 1].into_iter().enumerate() {
        job.profile(rank, sampled(count, gloo));
    }
    is_silent(job.report(), "slow-rank");

    let mut job = Job::new(3);
    job.steps(100, late(1, 80)).scripts[1]
        .fact("gap", json!({"kind": "lost-events", "detail": "x"}));
    is_silent(job.report(), "slow-rank");
}

#[test]
fn without_the_waits_the_order_of_enqueues_gives_a_suspect() {
    let unseen = |millis: &dyn Fn(usize, usize) -> u64| {
        let mut job = Job::on(3, true);
        for script in &mut job.steps(100, millis).scripts {
            script.records.retain(|it| it["name"] != "cuCtxSynchronize");
        }
        job.report()
    };
    names(unseen(&late(1, 80)), &[1], Possible);
    let saves = |rank, step| if (rank, step % 8) == (0, 4) { 900 } else { 20 };
    is_silent(unseen(&saves), "slow-rank");
}

#[test]
fn waiting_for_ranks_that_were_not_traced_is_a_note() {
    let mut job = Job::new(3);
    job.steps(100, late(2, 80)).scripts.pop();
    job.now.pop();
    is_healthy(&job.report(), Some("among the 1 that were not traced"));
}

#[test]
fn after_an_attach_the_counts_of_nccl_line_the_hosts_up() {
    let mut job = Job::new(2);
    for rank in 0..2 {
        job.scripts[rank].records.pop();
        let state = json!({"source": "memory", "id": "0x77", "comm": "0xa", "rank": rank, "size": 2, "phase": "running", "launched": {"ncclAllReduce": 5000}});
        job.enqueue(rank, "ncclAllReduce", "0xa", 1 << 20, 0);
        let time = job.time(rank);
        job.scripts[rank]
            .fact("communicator", state)
            .set("/time", time);
    }
    names(job.steps(100, late(0, 80)).report(), &[0], Likely);
}

#[test]
fn a_long_run_keeps_few_marks_and_exact_totals() {
    let mut job = Job::new(2);
    let mut analysis = Analysis::default();
    let text = job.steps(2000, late(1, 500)).scripts[0].text();
    let records = text
        .lines()
        .filter_map(|line| reader::record(line.as_bytes()));
    records.for_each(|record| analysis.feed(record));
    let marks = &analysis.paces()[0].marks;
    assert!((64..=385).contains(&marks.len()), "{}", marks.len());
    let last = marks.last().unwrap();
    assert_eq!(
        (last.operations, last.waiting.as_millis()),
        (2000, 2000 * 482)
    );
}
