//! `ibtrace -- COMMAND` sees the first call of each descendant.

use std::fs;

use anyhow::Result;
use serde_json::Value;
use support::{Need, Scratch, Test, Trace};

use super::PROBES;
use super::job::{self, STANDIN, caller, only, shell};

pub fn tests() -> Vec<Test> {
    vec![
        seen("in_a_thread", &["thread", STANDIN, "cuInit 7"]),
        seen("after_exec", &[STANDIN, "exec", STANDIN, "cuInit 7"]),
        seen("after_vfork", &["vfork", STANDIN, "cuInit 7"]),
        seen("after_posix_spawn", &["spawn", STANDIN, "cuInit 7"]),
        seen(
            "after_spawn_by_a_thread",
            &["thread", "spawn", STANDIN, "cuInit 7"],
        ),
        Test::new("after_exec_by_a_thread", PROBES, |scratch| {
            job::build(scratch)?;
            let job = caller(&["thread", "exec", STANDIN, "cuInit 7"]);
            expect_seen_or_gap(&job::launch(scratch, &job)?.1)
        }),
        Test::new("in_a_static_program", PROBES, |scratch| {
            let standin = support::source("fixtures/standin.c");
            let flags = ["-DPROGRAM", "-static", &standin.to_string_lossy()];
            scratch.compile("constructor.c", "early", &flags)?;
            expect_seen_or_gap(&job::launch(scratch, &shell("./early; true"))?.1)
        }),
        seen(
            "in_a_grandchild",
            &["fork", "exec", "fork", "exec", STANDIN, "cuInit 7"],
        ),
        Test::new("odd_path", PROBES, odd_path),
        Test::new("constructor_of_a_program", PROBES, |scratch| {
            job::build(scratch)?;
            job::link(scratch, "constructor.c", "early", &["-DPROGRAM"])?;
            expect_seen(&job::launch(scratch, &job::command("./early"))?.1)
        }),
        Test::new("constructor_of_a_library", PROBES, |scratch| {
            job::build(scratch)?;
            job::link(scratch, "constructor.c", "early.so", &["-shared", "-fPIC"])?;
            expect_seen(&job::launch(scratch, &caller(&["load ./early.so"]))?.1)
        }),
        Test::new("right_after_fork", PROBES, right_after_fork),
        each_way_in_turn(),
        all_ways_at_once(),
        Test::new(
            "in_a_container",
            &[PROBES, &[Need::Program("unshare")]].concat(),
            in_a_container,
        ),
        Test::new("in_borrowed_memory", PROBES, |scratch| {
            let (_, trace) = job::launch_steps(scratch, &["clone", "cuInit 7"])?;
            expect_seen_or_gap(&trace)
        }),
        Test::new(
            "own_pid_namespace",
            &[PROBES, &[Need::Program("unshare")]].concat(),
            pid_namespace,
        ),
    ]
}

fn seen(name: &str, steps: &'static [&str]) -> Test {
    Test::new(name, PROBES, move |scratch| {
        job::build(scratch)?;
        expect_seen(&job::launch(scratch, &caller(steps))?.1)
    })
}

fn expect_seen(trace: &Trace) -> Result<()> {
    let call = only(trace, "cuInit")?;
    assert!(call["args"]["Flags"] == 7 && call["ret"] == 0, "{call}");
    assert_eq!(trace.of_type("gap").find(|gap| is_late(gap)), None);
    Ok(())
}

/// For a start that passes no gate.
fn expect_seen_or_gap(trace: &Trace) -> Result<()> {
    if trace.of_type("gap").any(is_late) {
        return Ok(());
    }
    expect_seen(trace)
}

fn is_late(gap: &Value) -> bool {
    gap["kind"] == "late-probe"
}

fn odd_path(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let path = "./.dépôt (deleted)/a b.bin";
    fs::create_dir(scratch.path(".dépôt (deleted)"))?;
    fs::rename(scratch.path("libstandin.so"), scratch.path(path))?;
    let steps = [
        "load libm.so.6",
        "wait",
        &format!("load {path}"),
        "cuInit 7",
    ];
    let (_, trace) = job::launch(scratch, &caller(&steps))?;
    let paths: Vec<_> = trace
        .of_type("library")
        .filter_map(|library| library["path"].as_str())
        .collect();
    assert!(
        paths.iter().any(|seen| seen.ends_with(&path[1..])),
        "{paths:?}"
    );
    expect_seen(&trace)
}

fn right_after_fork(scratch: &Scratch) -> Result<()> {
    let (run, trace) = job::launch_steps(scratch, &["fork", "cuInit", "getpid"].repeat(20))?;
    let pids: Vec<_> = run
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("getpid = "))
        .collect();
    let callers = trace.calls_to("cuInit").into_iter();
    let callers: Vec<_> = callers.map(|call| call["pid"].to_string()).collect();
    assert_eq!(pids.len(), 20);
    assert_eq!(callers, pids);
    Ok(())
}

/// Each program has a copy of the loader in the place of the system's.
fn in_a_container(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let loader = "$(readlink -f /lib64/ld-linux-x86-64.so.2)";
    let enter = format!(
        "cp {loader} ld$$ && mount --bind ld$$ {loader} && exec ./caller '{STANDIN}' cuInit"
    );
    let mut job = shell(r#"for rank in $(seq 16); do unshare --mount sh -c "$ENTER" & done; wait"#);
    let (_, trace) = job::launch(scratch, job.env("ENTER", enter))?;
    assert_eq!(trace.calls_to("cuInit").len(), 16);
    assert_eq!(trace.of_type("gap").find(|gap| is_late(gap)), None);
    Ok(())
}

pub fn each_way_in_turn() -> Test {
    Test::new("each_way_in_turn", PROBES, |scratch| {
        let steps = [
            "spawn", STANDIN, "cuInit", "vfork", STANDIN, "cuInit", "fork", "cuInit",
        ];
        let (_, trace) = job::launch_steps(scratch, &steps)?;
        assert_eq!(trace.calls_to("cuInit").len(), 3);
        Ok(())
    })
}

pub fn all_ways_at_once() -> Test {
    Test::new("among_busy_siblings", PROBES, among_busy_siblings)
}

/// ibtrace has no right to a real-time priority, and so gets just its share of the processors.
fn among_busy_siblings(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let call = format!("'{STANDIN}' 'cuInit 7'");
    let rank = format!("./caller {call} spawn {call} vfork {call} fork 'cuInit 7'");
    let ranks = format!("for rank in $(seq 16); do {rank} & done; wait");
    let mut starved = shell(
        r#"ulimit -r 0; setpriv --bounding-set -sys_nice "$IBTRACE" -q -o trace.jsonl -- sh -c "$RANKS""#,
    );
    scratch
        .run("live", starved.env("RANKS", ranks))?
        .expect_code(0)?;
    let trace = job::trace(scratch)?;
    assert_eq!(trace.calls_to("cuInit").len(), 16 * 4);
    Ok(())
}

fn pid_namespace(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let script = format!(
        r#"unshare --pid --fork --mount-proc "$IBTRACE" -o trace.jsonl -- ./caller fork exec '{STANDIN}' 'cuInit 7' getpid"#
    );
    let run = scratch.run("live", &mut shell(&script))?.expect_code(0)?;
    let trace = job::trace(scratch)?;
    assert_eq!(
        run.stdout,
        format!("cuInit = 0\ngetpid = {}\n", only(&trace, "cuInit")?["pid"])
    );
    expect_seen(&trace)
}
