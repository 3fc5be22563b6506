//! Hangs across hosts whose clocks disagree, and the look-alikes of each.

mod endings;
mod found;
mod graphs;
mod headlines;
mod helpers;
mod identity;
mod logged;
mod nonblocking;
mod outside;
mod proxy;
mod resized;
mod unread;

use super::*;

const WAIT: u64 = 60;

/// A rank on a host of its own, whose clock is `1000 * rank` seconds behind the next one's.
struct Rank {
    script: Script,
    second: u64,
}

impl Rank {
    fn new(rank: u32, size: u32) -> Self {
        let mut new = Self::started(rank, size);
        let init = json!({"comm": "0xa", "nranks": size, "commId": "0x1234567890", "rank": rank});
        new.call("ncclCommInitRank", init);
        new
    }

    fn started(rank: u32, size: u32) -> Self {
        let mut script = Script::on(&format!("node{rank}"));
        let env = json!({"RANK": rank.to_string(), "WORLD_SIZE": size.to_string()});
        script
            .process(100, &[], env)
            .libcuda("/lib/libcuda.so.1", "550.1");
        let second = 1000 * u64::from(size - rank);
        Self { script, second }
    }

    fn call(&mut self, name: &str, args: Value) -> &mut Script {
        self.script.call(name, args).at(self.second)
    }

    fn enqueue(&mut self, name: &str, changes: Value) -> &mut Self {
        let mut args = json!({"count": 8, "sendcount": 8, "datatype": "ncclFloat32", "op": "ncclSum", "comm": "0xa", "stream": "0x5"});
        args.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        self.call(name, args);
        self
    }

    fn steps(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            self.reduce()
                .call("cuStreamSynchronize", json!({"hStream": "0x5"}));
        }
        self
    }

    fn reduce(&mut self) -> &mut Self {
        self.enqueue("ncclAllReduce", json!({}))
    }

    fn waits(&mut self) -> &mut Self {
        let call = self.call("cuStreamSynchronize", json!({"hStream": "0x5"}));
        call.set("/duration_ns", Value::Null);
        self.idles(WAIT)
    }

    fn idles(&mut self, seconds: u64) -> &mut Self {
        self.second += seconds;
        self.fact("network", json!({}))
    }

    fn fact(&mut self, kind: &str, fields: Value) -> &mut Self {
        self.script.fact(kind, fields).at(self.second);
        self
    }
}

/// Four ranks after three steps. Rank 2 then does as `odd` says, and the others as `rest` does.
fn job(odd: impl Fn(&mut Rank) -> &mut Rank, rest: impl Fn(&mut Rank) -> &mut Rank) -> Report {
    let mut ranks: Vec<_> = (0..4).map(|rank| Rank::new(rank, 4)).collect();
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.steps(3);
        if number == 2 {
            odd(rank)
        } else {
            rest(rank)
        };
    }
    report(&ranks.iter().map(|rank| &rank.script).collect::<Vec<_>>())
}

fn waiting(rank: &mut Rank) -> &mut Rank {
    rank.reduce().waits()
}

#[track_caller]
fn blames_rank_2(report: Report, rule: &str) -> Finding {
    let finding = only(report);
    assert_eq!(
        (finding.rule, &finding.ranks[..]),
        (rule, &[2][..]),
        "{finding:#?}"
    );
    finding
}

#[track_caller]
fn blames_nobody(report: Report) {
    assert!(
        report.findings.iter().all(|it| it.ranks.is_empty()),
        "{report:#?}"
    );
}

#[test]
fn a_communicator_that_was_slow_to_make_is_still_one() {
    let slow = |number| {
        let mut rank = Rank::new(number, 4);
        let records = &mut rank.script.records;
        let init = records.pop().unwrap();
        let mut begun = init.clone();
        for unknown in ["/duration_ns", "/ret", "/args/comm"] {
            *begun.pointer_mut(unknown).unwrap() = Value::Null;
        }
        records.push(json!({"type": "stall", "time": init["time"], "pid": 100, "call": begun, "waited_ns": 1}));
        rank.call("accept", json!({"sockfd": 3}))
            .with(json!({"repeats": 9}));
        rank.script.records.push(init);
        rank.steps(3);
        match number {
            2 => rank.idles(WAIT),
            _ => waiting(&mut rank),
        };
        rank.script
    };
    let ranks = [0, 1, 2, 3].map(slow);
    blames_rank_2(report(&ranks.each_ref()), "straggler-rank");
}

#[test]
fn a_rank_in_a_data_loader_is_named_with_its_place() {
    let frame = |function, file| json!({"function": function, "file": file, "line": 7});
    let python = json!([
        frame("wait", "/usr/lib/python3.11/threading.py"),
        frame("get", "/usr/lib/python3.11/queue.py"),
        frame(
            "_get_data",
            "/v/lib/python3.11/site-packages/torch/utils/data/dataloader.py"
        ),
        frame("main", "/job/train.py"),
    ]);
    let thread = json!({"state": "sleeping", "python": python});
    let report = job(
        |rank| rank.idles(WAIT).fact("thread", thread.clone()),
        waiting,
    );
    assert_eq!(
        report.rank_status[0].text,
        "ranks 0-1, 3 on 3 hosts wait in all-reduce 4"
    );
    let finding = blames_rank_2(report, "straggler-rank");
    assert_eq!(
        finding.cause,
        "3 ranks wait in all-reduce 4; rank 2 on node2 is in a data loader"
    );
    assert_eq!(
        finding.expected.stage,
        "busy outside NCCL, in `main` (train.py:7)"
    );
    assert!(
        finding
            .evidence
            .iter()
            .any(|line| line.ends_with("< main (train.py:7)"))
    );
    assert_eq!(
        (finding.confidence, finding.consequences.len()),
        (Likely, 3)
    );
}

#[test]
fn a_trace_that_merely_ends_sooner_makes_no_straggler() {
    blames_nobody(job(|rank| rank.idles(1), waiting));
    // The others have completed what it seems not to have begun.
    blames_nobody(job(
        |rank| rank.idles(WAIT),
        |rank| rank.steps(2).reduce().waits(),
    ));
}

#[test]
fn counts_with_a_hole_are_not_compared() {
    let lost = json!({"kind": "lost-events", "detail": ""});
    let report = job(|rank| rank.fact("gap", lost.clone()).idles(WAIT), waiting);
    assert!(
        report
            .gaps
            .iter()
            .any(|it| it.rank == Some(2) && it.gap.detail.contains("not compared"))
    );
    blames_nobody(report);
    let report = job(
        |rank| {
            rank.enqueue("ncclAllGather", json!({}))
                .fact("gap", lost.clone())
        },
        waiting,
    );
    is_silent(report, "collective-mismatch");
}

#[test]
fn a_short_wait_is_where_tracing_stopped() {
    let report = job(
        |rank| rank.idles(2),
        |rank| {
            let call = rank
                .reduce()
                .call("cuStreamSynchronize", json!({"hStream": "0x5"}));
            call.set("/duration_ns", Value::Null);
            rank.idles(2)
        },
    );
    assert_eq!(report.verdict, Verdict::Inconclusive);
}

#[test]
fn a_mismatch_names_its_field() {
    for (name, value, reference) in [
        ("count", json!(9), json!(8)),
        ("datatype", json!("ncclInt32"), json!("ncclFloat32")),
        ("op", json!("ncclMax"), json!("ncclSum")),
    ] {
        let report = job(
            |rank| rank.enqueue("ncclAllReduce", json!({name: value})).waits(),
            waiting,
        );
        let finding = blames_rank_2(report, "collective-mismatch");
        assert_eq!(wrong_argument(&finding), json!([name, reference, value]));
        assert_eq!(
            (finding.confidence, &finding.call.unwrap().args[name]),
            (Proven, &value)
        );
    }
    let report = job(
        |rank| rank.enqueue("ncclBroadcast", json!({"root": 2})),
        |rank| rank.enqueue("ncclBcast", json!({"root": 0})),
    );
    let finding = blames_rank_2(report, "collective-mismatch");
    assert_eq!(wrong_argument(&finding), json!(["root", 0, 2]));
}

#[test]
fn what_may_differ_is_no_mismatch() {
    let same_bytes = json!({"root": 0, "count": 32, "datatype": "ncclUint8"});
    let report = job(
        |rank| {
            rank.enqueue("ncclBroadcast", same_bytes.clone())
                .enqueue("ncclAllGather", json!({"sendcount": 0}))
                .enqueue("ncclAllReduce", json!({"op": 5}))
        },
        |rank| {
            rank.enqueue("ncclBcast", json!({"root": 0}))
                .enqueue("ncclAllReduce", json!({"op": 6}))
        },
    );
    assert_eq!(report.verdict, Verdict::Healthy, "{report:#?}");
}

#[test]
fn a_mismatch_from_before_the_window_is_not_put_on_a_later_call() {
    let report = job(
        |rank| {
            rank.enqueue("ncclAllReduce", json!({"count": 1}))
                .steps(1100)
        },
        |rank| rank.steps(1101),
    );
    let finding = blames_rank_2(report, "collective-mismatch");
    assert!(finding.call.is_none() && finding.cause.contains("at or before"));
}

#[test]
fn a_rank_that_dies_first_is_told_from_one_that_is_killed_last() {
    let killed = json!({"signal": 9});
    let report = job(|rank| rank.idles(1).fact("exit", killed.clone()), waiting);
    blames_rank_2(report, "peer-failed-first");
    let report = job(
        |rank| rank.idles(WAIT + 3).fact("exit", killed.clone()),
        |rank| waiting(rank).fact("exit", json!({"signal": 6})),
    );
    blames_rank_2(report, "straggler-rank");
}

#[test]
fn a_rank_that_worked_on_after_its_watchdogs_last_look_did_not_give_up() {
    fn leaves(rank: &mut Rank) -> &mut Rank {
        let poll = rank.call("cuEventQuery", json!({"hEvent": "0xe"}));
        poll.with(json!({"ret": 600, "tid": 999}));
        rank.idles(1).steps(2).fact("exit", json!({"code": 3}))
    }
    fn is_stopped(rank: &mut Rank) -> &mut Rank {
        let waits = rank.idles(1).steps(2).reduce().idles(1);
        waits.fact("exit", json!({"signal": 15}))
    }
    blames_rank_2(job(leaves, is_stopped), "peer-failed-first");
}

#[test]
fn a_failed_call_is_the_cause_of_the_wait_that_follows_it() {
    let report = job(
        |rank| {
            rank.idles(1)
                .call("cuMemAlloc", json!({"bytesize": 8}))
                .fails("CUDA_ERROR_ECC_UNCORRECTABLE");
            rank.idles(WAIT)
        },
        waiting,
    );
    assert_eq!(blames_rank_2(report, "gpu-stall").consequences.len(), 3);
}

#[test]
fn a_rank_that_still_waits_for_what_the_others_have_completed_has_a_stalled_gpu() {
    let report = job(waiting, |rank| rank.steps(1).reduce().waits());
    blames_rank_2(report, "gpu-stall");
}

#[test]
fn ranks_that_have_merely_run_ahead_less_far_are_no_stragglers() {
    let report = job(waiting, |rank| rank.reduce().reduce().waits());
    fires(report, "fabric-loss", Possible);
}

#[test]
fn host_facts_decide_a_collective_that_none_completes() {
    let xid = |rank: &mut Rank| {
        let time = Time(rank.second * 1_000_000_000).to_string();
        let line = json!({"time": time, "kind": "xid", "code": 79, "text": "Xid 79"});
        rank.fact("hardware", json!({"kernel_lines": [line]}));
    };
    blames_rank_2(
        job(
            |rank| {
                xid(rank);
                waiting(rank)
            },
            waiting,
        ),
        "gpu-stall",
    );

    let losses = json!({"device": "dev0", "port": 1, "changes": {"packet_seq_err": 9}});
    let report = job(
        |rank| {
            rank.script.init(17, 0, IPV4_A);
            let mut losses = losses.clone();
            losses["since"] = Time(rank.second * 1_000_000_000).to_string().into();
            waiting(rank).fact("counters", losses)
        },
        waiting,
    );
    assert!(fires(report, "fabric-loss", Likely).cause.contains("node2"));
}

fn split(rank: &mut Rank) -> &mut Rank {
    rank.call(
        "ncclCommSplit",
        json!({"comm": "0xa", "color": 0, "key": 0, "newcomm": "0xb"}),
    );
    rank
}

fn on_twin(rank: &mut Rank) -> &mut Rank {
    rank.enqueue("ncclAllReduce", json!({"comm": "0xb"}))
}

#[test]
fn opposite_orders_are_a_circle_unless_they_are_in_a_group() {
    fn usual(rank: &mut Rank) -> &mut Rank {
        on_twin(split(rank).reduce()).waits()
    }
    let report = job(|rank| on_twin(split(rank)).reduce().waits(), usual);
    assert_eq!(
        blames_rank_2(report, "communicator-order").confidence,
        Likely
    );

    let report = job(
        |rank| on_twin(split(rank)).waits(),
        |rank| waiting(split(rank)),
    );
    assert_eq!(
        blames_rank_2(report, "communicator-order").confidence,
        Proven
    );

    let report = job(
        |rank| {
            split(rank).call("ncclGroupStart", json!({}));
            on_twin(rank).reduce().call("ncclGroupEnd", json!({}));
            rank.waits()
        },
        usual,
    );
    is_silent(report, "communicator-order");
}

#[test]
fn a_few_ranks_without_a_trace_are_named_and_most_are_not() {
    let traces = |ranks: &[u32]| {
        let mut ranks: Vec<_> = ranks.iter().map(|rank| Rank::new(*rank, 4)).collect();
        ranks.iter_mut().for_each(|rank| {
            waiting(rank.steps(1));
        });
        report(&ranks.iter().map(|rank| &rank.script).collect::<Vec<_>>())
    };
    assert_eq!(
        blames_rank_2(traces(&[0, 1, 3]), "rank-missing").confidence,
        Possible
    );
    blames_nobody(traces(&[0]));
    // The traces of two runs.
    blames_nobody(traces(&[0, 1, 1, 3]));
}

#[test]
fn a_thread_that_waits_for_async_events_is_no_stall() {
    fn listening(rank: &mut Rank) -> &mut Rank {
        rank.call("ibv_get_async_event", json!({}))
            .set("/duration_ns", Value::Null);
        rank.idles(WAIT).steps(1)
    }
    assert_eq!(job(listening, listening).verdict, Verdict::Healthy);
}

#[test]
fn a_rank_that_runs_out_of_data_is_not_excused_by_a_slow_step_before() {
    fn slow_step(rank: &mut Rank) -> &mut Rank {
        let call = rank
            .reduce()
            .call("cuStreamSynchronize", json!({"hStream": "0x5"}));
        call.set("/duration_ns", WAIT * 1_000_000_000 - 1);
        rank.idles(WAIT)
    }
    let report = job(
        |rank| slow_step(rank).fact("exit", json!({"code": 0})),
        |rank| {
            let lost = json!({"comm": "0xa", "asyncError": "ncclRemoteError"});
            slow_step(rank).steps(1).call("ncclCommGetAsyncError", lost);
            rank.fact("exit", json!({"code": 1}))
        },
    );
    assert!(report.rank_status.is_empty());
    blames_rank_2(report, "peer-failed-first");
}

/// Ranks of one host, each of which makes one all-reduce at this second that fails after so many more.
fn failing(calls: [(u64, u64, &str); 2]) -> Report {
    let mut script = Script::on("node");
    for (rank, (second, length, error)) in (0_u32..).zip(calls) {
        script.process(100 + rank, &[], json!({"RANK": rank.to_string()}));
        let init = json!({"comm": "0xa", "nranks": 2, "commId": "0x1", "rank": rank});
        script.call("ncclCommInitRank", init);
        let args = json!({"count": 8, "datatype": "ncclFloat32", "op": "ncclSum", "comm": "0xa", "stream": "0x0"});
        script
            .call("ncclAllReduce", args)
            .fails(error)
            .at(second)
            .set("/duration_ns", length * 1_000_000_000);
        script.exit(1).at(second + length + 1);
    }
    script.report()
}

#[test]
fn a_rank_that_comes_after_a_time_out_is_a_straggler() {
    let report = failing([(1, WAIT, "ncclTimeout"), (2 * WAIT, 0, "ncclRemoteError")]);
    let finding = only(report);
    assert_eq!((finding.rule, finding.ranks), ("straggler-rank", vec![1]));

    let report = failing([(1, WAIT, "ncclTimeout"), (2, WAIT, "ncclRemoteError")]);
    is_silent(report, "straggler-rank");
}

#[test]
fn a_hang_that_only_the_threads_show_outlasts_the_end_of_its_job() {
    let ended = |gap: &str, exit: Value| {
        let mut script = Script::on("node");
        let python = json!([{"function": "main", "file": "/job/train.py", "line": 7}]);
        for (rank, calls) in (0_u32..).zip([json!(["ncclAllReduce"]), json!([])]) {
            script
                .process(100 + rank, &[], json!({"RANK": rank.to_string()}))
                .nccl("/lib/libnccl.so.2", "2.27.3")
                .fact("gap", json!({"kind": gap, "detail": ""}));
            let thread = json!({"state": "sleeping", "python": python, "calls": calls});
            script.fact("thread", thread).at(10);
            script.fact("exit", exit.clone()).at(WAIT);
        }
        script.report()
    };
    for (gap, signal) in [("late-attach", 15), ("late-attach", 9), ("late-probe", 2)] {
        let finding = fires(
            ended(gap, json!({"signal": signal})),
            "straggler-rank",
            Likely,
        );
        assert_eq!(finding.ranks, [1]);
    }
    is_silent(ended("late-attach", json!({"code": 0})), "straggler-rank");
}

#[test]
fn a_slow_making_of_a_communicator_is_shown_to_have_returned() {
    let mut ranks = [Rank::new(0, 2), Rank::new(1, 2)];
    let script = &mut ranks[1].script;
    let made = script.records.pop().unwrap();
    let mut open = made.clone();
    open["duration_ns"] = Value::Null;
    script.fact("stall", json!({"waited_ns": 1, "call": open}));
    script.records.push(made);
    waiting(ranks[0].steps(1));
    ranks[1].steps(1).idles(WAIT);
    let report = report(&[&ranks[0].script, &ranks[1].script]);
    let steps = format!("{:?}", fires(report, "straggler-rank", Likely).steps);
    assert!(
        steps.contains("ncclCommInitRank") && !steps.contains("did not return"),
        "{steps}"
    );
}

#[test]
fn what_is_known_of_an_unexplained_hang_is_told_whichever_rank_comes_first() {
    let mut ranks = [Rank::new(0, 2), Rank::new(1, 2)];
    for rank in &mut ranks {
        waiting(rank);
    }
    let report = report(&[&ranks[1].script, &ranks[0].script]);
    let evidence = fires(report, "unexplained-failure", Possible).evidence;
    assert!(
        evidence
            .iter()
            .any(|it| it.contains("all have enqueued it")),
        "{evidence:?}"
    );
}

#[test]
fn a_communicator_whose_handle_was_missed_makes_no_straggler() {
    let mut ranks = [Rank::new(0, 2), Rank::new(1, 2)];
    ranks[1]
        .script
        .set("/duration_ns", Value::Null)
        .set("/args/comm", Value::Null);
    waiting(&mut ranks[0]);
    ranks[1].idles(1).reduce().idles(WAIT);
    blames_nobody(report(&[&ranks[0].script, &ranks[1].script]));
}

#[test]
fn a_job_on_the_cpu_that_hangs_is_not_blamed_for_having_no_gpu() {
    let mut script = Script::rank(0, &[]);
    script
        .call("cuInit", json!({}))
        .fails("CUDA_ERROR_NO_DEVICE");
    let init = json!({"nranks": 2, "commId": "0x1", "rank": 0});
    script
        .call("ncclCommInitRank", init)
        .set("/duration_ns", Value::Null);
    script.fact("network", json!({})).at(WAIT);
    assert_eq!(fires(script.report(), "rank-missing", Possible).ranks, [1]);
}
