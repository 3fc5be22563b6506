use serde_json::{Value, json};

use super::*;
use crate::trace::CallError;

const MILLISECOND: u64 = 1_000_000;
const START: u64 = 86_400_000;
const PAINTER: Painter = Painter { colour: false };

fn at(milliseconds: u64) -> Time {
    Time((START + milliseconds) * MILLISECOND)
}

fn call(milliseconds: u64, name: &str, args: Value) -> Call {
    Call {
        args: serde_json::from_str(&args.to_string()).unwrap(),
        duration_ns: Some(MILLISECOND),
        ..Call::new(at(milliseconds), 7, 7, name)
    }
}

fn all_reduce(milliseconds: u64, comm: &str, count: u64) -> Call {
    let args = json!({"count": count, "comm": comm});
    call(milliseconds, "ncclAllReduce", args)
}

fn is_shown(steady: &mut Steady, call: Call) -> bool {
    !steady.fold(&Record::Call(call), None, Some(0))
}

fn shown(calls: impl Iterator<Item = Call>) -> usize {
    let mut steady = Steady::default();
    calls.filter(|it| is_shown(&mut steady, it.clone())).count()
}

#[test]
fn each_call_is_shown_or_counted_in_the_summary_of_its_job() {
    let (mut steady, mut lines) = (Steady::default(), 0);
    for (step, pid) in (0..50).flat_map(|step| [7, 8, 9].map(|pid| (step * 20, pid))) {
        let lasting = |name, milliseconds| Call {
            duration_ns: Some(milliseconds * MILLISECOND),
            ..call(step, name, json!({"hStream": "0x1"}))
        };
        for call in [
            all_reduce(step, "0x10", 1024),
            lasting("cuStreamWaitEvent", 1),
            lasting("cuEventRecord", 2),
            lasting("cuStreamSynchronize", 10),
        ] {
            let job = if pid == 9 { "slurm-2" } else { "slurm-1" };
            let record = Record::Call(Call { pid, ..call });
            lines += u32::from(!steady.fold(&record, Some(job), Some(pid % 7)));
        }
    }
    assert_eq!(lines, 12);
    assert!(steady.holds(8));
    assert_eq!(
        steady.take_lines(at(1000), PAINTER),
        "00:00:01.000000 [slurm-1 ranks 0-1] ... 392 more calls in 1.0 s: 98 ncclAllReduce <98.0ms>, \
         98 cuStreamSynchronize <980.0ms>, 98 cuEventRecord <196.0ms>, 98 others\n\
         00:00:01.000000 [slurm-2 rank 2] ... 196 more calls in 1.0 s: 49 ncclAllReduce <49.0ms>, \
         49 cuStreamSynchronize <490.0ms>, 49 cuEventRecord <98.0ms>, 49 others\n"
    );
    assert_eq!(steady.take_lines(at(2000), PAINTER), "");
}

#[test]
fn news_is_shown_amid_steady_work() {
    let mut steady = Steady::default();
    let usual = || all_reduce(0, "0x10", 1024);
    let lasting = |seconds: u64| Call {
        duration_ns: Some(seconds * 1000 * MILLISECOND),
        ..usual()
    };
    let failed = || Call {
        error: Some(CallError {
            code: 2,
            name: "ncclSystemError".into(),
        }),
        ..usual()
    };
    let unfinished = Call {
        duration_ns: None,
        ..usual()
    };
    for (what, call, is_news) in [
        ("the first", usual(), true),
        ("the second", usual(), false),
        ("a like size", all_reduce(0, "0x10", 3000), false),
        ("another size", all_reduce(0, "0x10", 1), true),
        ("another communicator", all_reduce(0, "0x20", 1024), true),
        ("another process", Call { pid: 8, ..usual() }, true),
        ("a failure", failed(), true),
        ("the same failure", failed(), true),
        ("no return", unfinished, true),
        ("a long one", lasting(2), true),
        ("one about as long", lasting(3), false),
        ("after a pause", all_reduce(70_000, "0x10", 1024), true),
    ] {
        assert_eq!(is_shown(&mut steady, call), is_news, "{what}");
    }
}

#[test]
fn set_up_is_shown_until_it_turns_out_to_be_steady_work() {
    let every =
        |pause: u64, count: u64, name| (0..count).map(move |it| call(it * pause, name, json!({})));
    assert_eq!(shown(every(2, 600, "ibv_modify_qp")), 600);
    assert_eq!(shown(every(100, 600, "cuMemAlloc")), 50);
    assert_eq!(shown(every(0, 5000, "ibv_reg_mr")), 1000);
    assert_eq!(shown(every(2, 600, "cuEventCreate")), 1);
}
