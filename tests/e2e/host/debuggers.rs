//! A debugger works on a traced job as it does on any other.

use std::process::Command;

use anyhow::Result;
use serde_json::json;
use support::{Need, Scratch, Test, wait_until};

use super::PROBES;
use super::code::is_standin_probed;
use super::job::{self, STANDIN, caller, has_gap, only};

const GDB: Need = Need::Program("gdb");

pub fn tests() -> Vec<Test> {
    let with = |need| [PROBES, &[need]].concat();
    vec![
        backtrace(),
        as_untraced(
            "breakpoint",
            &["break cuInit", "run", "bt", "stepi", "finish"],
        ),
        as_untraced(
            "breakpoint_in_libc",
            &["break main", "run", "break *getaddrinfo", "continue", "bt"],
        ),
        as_untraced(
            "breakpoint_where_its_shell_has_a_gate",
            &["break main", "run", "break *fork", "continue", "bt"],
        ),
        Test::new("attaches", &with(GDB), attaches),
        Test::new("strace", &with(Need::Program("strace")), strace),
    ]
}

fn gdb(commands: &[&str]) -> Command {
    let mut gdb = job::command("gdb");
    gdb.args(["-batch", "-nx", "-ex", "set breakpoint pending on"]);
    gdb.args(commands.iter().flat_map(|command| ["-ex", command]));
    gdb.env("DEBUGINFOD_URLS", "");
    gdb
}

/// The names of the functions in the backtraces that gdb has printed.
fn frames(output: &str) -> Vec<&str> {
    let frames = output.lines().filter(|line| line.starts_with('#'));
    frames
        .filter_map(|line| line.split(" (").next()?.rsplit(' ').next())
        .collect()
}

pub fn backtrace() -> Test {
    as_untraced("backtrace", &["run", "bt"])
}

fn as_untraced(name: &str, commands: &'static [&str]) -> Test {
    Test::new(name, &[PROBES, &[GDB]].concat(), move |scratch| {
        job::build(scratch)?;
        let mut gdb = gdb(commands);
        gdb.args([
            "--args",
            "./caller",
            STANDIN,
            "cuInit",
            "getaddrinfo 0 0 0 []",
            "workers 1",
            "abort",
        ]);
        // A traced shell stays above it.
        let mut shell = job::shell(r#"DEBUGINFOD_URLS= gdb "$@" && /bin/true"#);
        shell.arg("sh").args(gdb.get_args());
        let mut gdb = shell;
        let untraced = scratch.run("untraced", &mut gdb)?.expect_code(0)?;
        let (traced, trace) = job::launch(scratch, &gdb)?;
        let expected = frames(&untraced.stdout);
        assert!(
            expected.contains(&"main") && !expected.contains(&"??"),
            "{untraced}"
        );
        assert_eq!(frames(&traced.stdout), expected, "{traced}");
        assert_eq!(
            traced.stdout.lines().count(),
            untraced.stdout.lines().count(),
            "{traced}"
        );
        assert!(
            trace
                .of_type("gap")
                .any(|gap| gap["kind"] == "probe-refused")
        );
        Ok(())
    })
}

/// The probes are back once it has gone.
fn attaches(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let steps = [STANDIN, "wait", "cuEventQuery", "wait", "cuInit 7"];
    let mut job = job::start(scratch, "job", &mut caller(&steps))?;
    let mut tracer = job::attach(scratch, &job, &[])?;
    let mut gdb = gdb(&["break *cuEventQuery", "echo ready\\n", "continue", "bt"]);
    let mut gdb = scratch.spawn("gdb", gdb.args(["-p", &job.pid().to_string()]))?;
    gdb.wait_for_output("ready")?;
    job.send("\n")?;
    job.wait_for_output("cuEventQuery = 600")?;
    let session = gdb.wait()?.expect_code(0)?;
    assert_eq!(
        frames(&session.stdout).first(),
        Some(&"cuEventQuery"),
        "{session}"
    );
    wait_until("the probes to return", || is_standin_probed(job.pid()))?;
    tracer.wait_for_output("ran under a debugger")?;
    job.wait()?.expect_code(0)?;
    tracer.wait()?;
    let trace = job::trace(scratch)?;
    assert_eq!(only(&trace, "cuInit")?["args"]["Flags"], 7);
    assert!(has_gap(&trace, "probe-refused", &json!(job.pid())));
    Ok(())
}

/// It sets no breakpoints, so its job stays traced.
fn strace(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let mut strace = job::command("strace");
    strace.args([
        "-f",
        "-o",
        "/dev/null",
        "./caller",
        "fork",
        STANDIN,
        "cuInit",
    ]);
    let (_, trace) = job::launch(scratch, &strace)?;
    only(&trace, "cuInit")?;
    assert_eq!(
        trace
            .of_type("gap")
            .find(|gap| gap["kind"] == "probe-refused"),
        None
    );
    Ok(())
}
