//! Main threads that exit early, pids that are used again, and processes that a signal ends.

use anyhow::Result;
use serde_json::json;
use support::{Need, Process, Scratch, Test, Trace, ibtrace_path, wait_until};

use super::PROBES;
use super::job::{self, STANDIN, caller, only};
use super::steps::{build_extras, state, table, watch};

pub fn tests() -> Vec<Test> {
    let unshare = [PROBES, &[Need::Program("unshare")]].concat();
    vec![
        Test::new("main_thread_exits::before", PROBES, |scratch| {
            leaderless(scratch, true)
        }),
        Test::new("main_thread_exits::during", PROBES, |scratch| {
            leaderless(scratch, false)
        }),
        Test::new("pid_reused::by_a_stranger", &unshare, by_a_stranger),
        Test::new("pid_reused::within_the_job", &unshare, within_the_job),
        Test::new("several_pids", PROBES, several_pids),
        killed("sigsegv", libc::SIGSEGV),
        killed("sigkill", libc::SIGKILL),
    ]
}

fn leaderless(scratch: &Scratch, before_attach: bool) -> Result<()> {
    let _turn = job::classic_links();
    job::build(scratch)?;
    build_extras(scratch)?;
    job::link(scratch, "leaderless.c", "leaderless", &[])?;
    let mut job = job::start(scratch, "job", &mut job::command("./leaderless"))?;
    let pid = job.pid();
    let attach = || watch(scratch, &["-p", &pid.to_string()]);
    let early = (!before_attach).then(attach);
    job.send("\n")?;
    job.wait_for_output("alone")?;
    wait_until("the main thread to exit", || Ok(state(pid)? == 'Z'))?;
    let mut tracer = early.unwrap_or_else(attach)?;
    if !before_attach {
        // The links move to the remaining thread, and the moment between is recorded as a gap.
        tracer.wait_for_output("before the probes were in place")?;
    }
    job.wait()?.expect_code(7)?;
    tracer.wait()?;

    let trace = job::trace(scratch)?;
    assert_eq!(
        table(trace.calls(), &["/name", "/pid", "/ret"]),
        json!([["cuInit", pid, 0], ["cuEventCreate", pid, 0]])
    );
    assert_eq!(
        table(trace.of_type("exit"), &["/pid", "/code"]),
        json!([[pid, 7]])
    );
    Ok(())
}

/// Runs a script in a new pid namespace, where `as_5000 STEP...` runs `./caller` with that pid.
fn in_pid_namespace(scratch: &Scratch, script: &str) -> Result<Trace> {
    job::build(scratch)?;
    // A new thread of the tracer may take the pid first. Each process that ends makes it start more,
    // so the shell waits for that one without a process.
    let as_5000 = r#"
        echo 4999 > /proc/sys/kernel/ns_last_pid
        until sh -c '[ $$ = 5000 ] && exec ./caller "load ./libstandin.so" "$@"' sh "$@"; do
            while [ -e /proc/5000 ]; do :; done
            echo 4999 > /proc/sys/kernel/ns_last_pid
        done"#;
    let mut shell = job::command("unshare");
    shell
        .args(["--pid", "--fork", "--mount-proc", "sh", "-ec", script])
        .env("AS_5000", format!("as_5000() {{ {as_5000}\n}}"))
        .env("IBTRACE", ibtrace_path());
    scratch.run("script", &mut shell)?.expect_code(0)?;
    job::trace(scratch)
}

fn by_a_stranger(scratch: &Scratch) -> Result<()> {
    // The second target keeps the tracer running after the first has gone.
    let script = r#"
        eval "$AS_5000"
        mkfifo first.in first.out keeper.in
        cat keeper.in & keeper=$!
        exec 4> keeper.in
        as_5000 wait cuInit < first.in > first.out 4>&- & first=$!
        exec 3> first.in 5< first.out
        read -r _ <&5
        "$IBTRACE" -o trace.jsonl --ready-file ready -p 5000,$keeper 3>&- 4>&- & tracer=$!
        until [ -e ready ]; do kill -0 $tracer; sleep 0.02; done
        exec 3>&-
        wait $first
        as_5000 'cuDeviceGetCount []' fork 'cuDeviceGetCount []'
        exec 4>&-
        wait $tracer"#;
    let trace = in_pid_namespace(scratch, script)?;
    assert_eq!(
        table(trace.calls(), &["/name", "/pid"]),
        json!([["cuInit", 5000]])
    );
    for kind in ["process", "exit"] {
        let records = trace.of_type(kind).filter(|record| record["pid"] == 5000);
        assert_eq!(records.count(), 1, "{kind}");
    }
    Ok(())
}

fn within_the_job(scratch: &Scratch) -> Result<()> {
    let script = r#"
        "$IBTRACE" -o trace.jsonl --full-command-line -- sh -ec '
            eval "$AS_5000"
            as_5000 cuInit
            as_5000 cuEventQuery'"#;
    let trace = in_pid_namespace(scratch, script)?;
    let story = trace.records.iter().filter(|record| {
        record["pid"] == 5000
            && (record["type"] == "call"
                || record["type"] == "exit"
                || record["command"][0] == "./caller")
    });
    assert_eq!(
        table(story, &["/type", "/command/2", "/name"]),
        json!([
            ["process", "cuInit", null],
            ["call", null, "cuInit"],
            ["exit", null, null],
            ["process", "cuEventQuery", null],
            ["call", null, "cuEventQuery"],
            ["exit", null, null],
        ])
    );
    Ok(())
}

/// Tracing lasts until the last has ended, and a pid that is named twice counts once.
fn several_pids(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let start = |label, exit| {
        let steps = [STANDIN, "wait", "cuInit", exit];
        job::start(scratch, label, &mut caller(&steps))
    };
    let mut jobs = [start("first", "exit 0")?, start("second", "exit 5")?];
    let [first, second] = jobs.each_ref().map(Process::pid);
    let both = format!("{first},{second}");
    let mut tracer = watch(scratch, &["-p", &both, "-p", &first.to_string()])?;
    jobs[0].wait()?.expect_code(0)?;
    tracer.wait_for_output("cuInit(")?;
    jobs[1].wait()?.expect_code(5)?;
    tracer.wait()?;
    let trace = job::trace(scratch)?;
    assert_eq!(table(trace.calls(), &["/pid"]), json!([[first], [second]]));
    assert_eq!(
        table(trace.of_type("exit"), &["/pid", "/code"]),
        json!([[first, 0], [second, 5]])
    );
    Ok(())
}

fn killed(name: &str, signal: i32) -> Test {
    Test::new(format!("killed::{name}"), PROBES, move |scratch| {
        job::build(scratch)?;
        // Its parent hides the signal from the tracer's own wait.
        let script = format!("ulimit -c 0; ./caller '{STANDIN}' cuInit 'raise {signal}'; true");
        let (_, trace) = job::launch(scratch, &job::shell(&script))?;
        let pid = &only(&trace, "cuInit")?["pid"];
        let exits = trace.of_type("exit").filter(|exit| exit["pid"] == *pid);
        assert_eq!(table(exits, &["/code", "/signal"]), json!([[null, signal]]));
        Ok(())
    })
}
