//! What is left of a trace after SIGKILL, a full disk or a closed pipe.

use anyhow::Result;
use support::{Need, Report, Scratch, Test, ibtrace, wait_until};

use super::{ZSTD, records};
use crate::host::PROBES;
use crate::host::job::{self, STANDIN, caller, expect_message, shell};

pub fn tests() -> Vec<Test> {
    let needs = [PROBES, &[ZSTD, Need::Program("unshare")]].concat();
    vec![
        Test::new("killed_plain", &needs, |scratch| {
            killed(scratch, "trace.jsonl")
        }),
        Test::new("killed_compressed", &needs, |scratch| {
            killed(scratch, "trace.zst")
        }),
        Test::new("killed_quiet", &needs, killed_quiet),
        Test::new("disk_fills_compressed", &needs, disk_fills),
        Test::new("pipe_closes", &needs, pipe_closes),
        Test::new("pipe_closes_compressed", &needs, compressed_pipe_closes),
    ]
}

/// A call reaches the file with nothing after it to push it there.
fn killed(scratch: &Scratch, file: &str) -> Result<()> {
    job::build(scratch)?;
    let mut job = job::start(
        scratch,
        "job",
        &mut caller(&[STANDIN, "wait", "ibv_alloc_pd 22", "wait"]),
    )?;
    let pid = job.pid().to_string();
    let mut tracer = scratch.spawn(
        "live",
        ibtrace().args(["-o", file, "--ready-file", "ready", "-p", &pid]),
    )?;
    tracer.wait_until_it_makes(&scratch.path("ready"))?;
    job.send("\n")?;
    wait_until("the call", || {
        Ok(super::unpack(scratch, &scratch.path(file))?.contains("EINVAL"))
    })?;
    tracer.signal(libc::SIGKILL)?;
    tracer.wait()?;
    job.wait()?.expect_code(0)?;

    job::only(&records(scratch, file)?, "ibv_alloc_pd")?;
    let report = Report::of(scratch, &scratch.path(file))?;
    report.expect_verdict("diverged")?;
    assert!(report.text.contains("cut off"), "{}", report.text);
    Ok(())
}

/// So does a call that succeeds, and is not shown.
fn killed_quiet(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let steps = [STANDIN, "wait", "cuInit", "wait"];
    let mut job = job::start(scratch, "job", &mut caller(&steps))?;
    let mut tracer = ibtrace();
    tracer.args(["--quiet", "-o", "trace.zst", "--ready-file", "ready"]);
    let mut tracer = scratch.spawn("live", tracer.args(["-p", &job.pid().to_string()]))?;
    tracer.wait_until_it_makes(&scratch.path("ready"))?;
    job.send("\n")?;
    wait_until("the call", || has_call(scratch, "trace.zst"))?;
    tracer.signal(libc::SIGKILL)?;
    tracer.wait()?;
    job.wait()?.expect_code(0)?;
    let report = Report::of(scratch, &scratch.path("trace.zst"))?;
    assert_eq!(report.json["processes"][0]["calls"], 1, "{}", report.text);
    Ok(())
}

fn has_call(scratch: &Scratch, file: &str) -> Result<bool> {
    Ok(super::unpack(scratch, &scratch.path(file))?.contains(r#""name":"cuInit""#))
}

/// Calls that were shown while there was room are in the file.
fn disk_fills(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let script = r#"mkdir small && mount -t tmpfs -o size=16k tmpfs small || exit
        "$IBTRACE" -o small/trace.zst -- ./caller "$@"
        code=$?; cp small/trace.zst .; exit $code"#;
    let mut command = job::command("unshare");
    command.args([
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        STANDIN,
        "ibv_alloc_pd 22",
        "wait",
    ]);
    command.args(
        (1..=8000_u64)
            .map(|at| format!("cuCtxSetCurrent {}", at.wrapping_mul(0x9e37_79b9_7f4a_7c15))),
    );
    let mut tracer = scratch.spawn("live", command.env("IBTRACE", support::ibtrace_path()))?;
    let shown = || Ok(std::fs::read_to_string(scratch.path("live.stderr"))?.contains("EINVAL"));
    wait_until("the first call", shown)?;
    let run = tracer.wait()?.expect_code(125)?;
    expect_message(&run, &["small/trace.zst", "No space left"])?;
    assert_eq!(run.stdout.matches("cuCtxSetCurrent = 0").count(), 8000);

    let report = Report::of(scratch, &scratch.path("trace.zst"))?;
    assert_eq!(report.findings()[0]["call"]["name"], "ibv_alloc_pd");
    assert!(report.text.contains("cut off"), "{}", report.text);
    Ok(())
}

fn pipe_closes(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let script = r#"mkfifo pipe; (head -n 1 pipe >trace.jsonl; echo) |
        "$IBTRACE" --quiet -o pipe -- ./caller "load ./libstandin.so" wait cuInit"#;
    let run = scratch.run("live", &mut shell(script))?.expect_code(125)?;
    expect_message(&run, &["pipe", "Broken pipe"])?;
    assert_eq!(run.stdout, "waiting\ncuInit = 0\n");
    Report::of(scratch, &scratch.path("trace.jsonl"))?.expect_verdict("inconclusive")
}

/// What the reader of a pipe got before it left can be unpacked and explained.
fn compressed_pipe_closes(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    (scratch.run("mkfifo", &mut shell("mkfifo pipe.zst; : >trace.zst"))?).expect_code(0)?;
    let mut reader = scratch.spawn("reader", &mut shell("exec cat pipe.zst >trace.zst"))?;
    let mut tracer = ibtrace();
    tracer.args(["--quiet", "-o", "pipe.zst", "--", "./caller", STANDIN]);
    let mut tracer = scratch.spawn("live", tracer.args(["cuInit", "wait", "cuCtxSetCurrent 1"]))?;
    wait_until("the call", || has_call(scratch, "trace.zst"))?;
    reader.signal(libc::SIGKILL)?;
    reader.wait()?;
    let run = tracer.wait()?.expect_code(125)?;
    expect_message(&run, &["pipe.zst", "Broken pipe"])?;
    assert_eq!(run.stdout, "cuInit = 0\nwaiting\ncuCtxSetCurrent = 0\n");
    let report = Report::of(scratch, &scratch.path("trace.zst"))?;
    assert_eq!(report.json["processes"][0]["calls"], 1, "{}", report.text);
    assert!(report.text.contains("cut off"), "{}", report.text);
    Ok(())
}
