//! Other libraries rewrite the openings of traced functions, before or after the probes are there.

use std::process::Command;

use anyhow::Result;
use support::{Need, Scratch, Test, Trace, lab};

use super::PROBES;
use super::job::{self, STANDIN, caller, only};

const HOOKS: &str = "load ./libhooks.so";
/// What `start_ucx` gives when UCX has written its long jump, which begins with 48 b8.
const HOOKED: &str = "start_ucx = 18616\n";
const ALLOCATE: &str = "cuMemAlloc_v2 [] 1024";
const COUNT: &str = "cuDeviceGetCount []";

pub fn tests() -> Vec<Test> {
    let mut tests = Vec::from(with_ucx());
    tests.extend([
        Test::new("written_before", PROBES, written_before),
        Test::new("written_afterwards", PROBES, written_afterwards),
        Test::new("no_room_beside_one", PROBES, no_room),
    ]);
    tests
}

pub fn with_ucx() -> [Test; 2] {
    let needs = [PROBES, &[Need::Libcuda, Need::Lab("ucx"), Need::Lab("gpu")]].concat();
    [
        Test::new("ucx::attach", &needs, ucx_attach),
        Test::new("ucx::launch", &needs, ucx_launch),
    ]
}

fn build(scratch: &Scratch, flags: &[&str]) -> Result<()> {
    job::build(scratch)?;
    scratch.compile(
        "hooks.c",
        "libhooks.so",
        &[&["-shared", "-fPIC"], flags].concat(),
    )?;
    Ok(())
}

/// Real UCX on the real libcuda. Only the NVML that it links is the stand-in's.
fn ucx_job(scratch: &Scratch, steps: &[&str]) -> Result<Command> {
    build(scratch, &[])?;
    let mut job = caller(&["load libcuda.so.1", HOOKS, "start_ucx"]);
    let folders = ["cuda", "ucx/libucx/lib", "gpu"].map(lab);
    job.args(steps)
        .env("LD_LIBRARY_PATH", std::env::join_paths(folders)?);
    Ok(job)
}

/// The calls that gaps name.
fn given_up(trace: &Trace) -> Vec<&str> {
    let gaps = trace
        .of_type("gap")
        .filter(|gap| gap["kind"] == "probe-refused");
    gaps.map(|gap| gap["call"].as_str().unwrap_or_default())
        .collect()
}

fn expect_allocation(trace: &Trace) -> Result<()> {
    let call = only(trace, "cuMemAlloc")?;
    assert!(
        call["args"]["bytesize"] == 1024 && call["ret"] == 3,
        "{call}"
    );
    assert_eq!(given_up(trace), [""; 0]);
    Ok(())
}

fn ucx_attach(scratch: &Scratch) -> Result<()> {
    let steps = ["wait", ALLOCATE, "wait", ALLOCATE];
    let mut job = job::start(scratch, "job", &mut ucx_job(scratch, &steps)?)?;
    let mut tracer = job::attach(scratch, &job, &["--calls", "cuMemAlloc,cuMemFree"])?;
    job.send("\n")?;
    job.wait_for_output("cuMemAlloc_v2 = ")?;
    tracer.signal(libc::SIGTERM)?;
    tracer.wait()?;
    let run = job.wait()?.expect_code(0)?;
    assert_eq!(
        run.stdout,
        HOOKED.to_owned() + &"waiting\ncuMemAlloc_v2 = 3\n".repeat(2)
    );
    expect_allocation(&job::trace(scratch)?)
}

fn ucx_launch(scratch: &Scratch) -> Result<()> {
    let mut tracer = job::traced(
        &["--calls", "cuMemAlloc,cuMemFree"],
        &ucx_job(scratch, &[ALLOCATE])?,
    );
    let run = scratch.run("live", &mut tracer)?.expect_code(0)?;
    assert_eq!(run.stdout, HOOKED.to_owned() + "cuMemAlloc_v2 = 3\n");
    expect_allocation(&job::trace(scratch)?)
}

fn written_before(scratch: &Scratch) -> Result<()> {
    build(scratch, &[])?;
    let steps = [
        STANDIN, HOOKS, "rewrite", "wait", COUNT, "cuInit", "wait", COUNT,
    ];
    let mut job = job::start(scratch, "job", &mut caller(&steps))?;
    let mut tracer = job::attach(scratch, &job, &[])?;
    job.send("\n")?;
    job.wait_for_output("cuInit = 0")?;
    tracer.signal(libc::SIGTERM)?;
    tracer.wait()?;
    let run = job.wait()?.expect_code(0)?;
    assert_eq!(
        run.stdout.matches("cuDeviceGetCount = 42\n").count(),
        2,
        "{run}"
    );
    let trace = job::trace(scratch)?;
    only(&trace, "cuInit")?;
    assert_eq!(given_up(&trace), ["cuDeviceGetCount"]);
    Ok(())
}

fn written_afterwards(scratch: &Scratch) -> Result<()> {
    build(scratch, &[])?;
    let job = caller(&[STANDIN, HOOKS, "rewrite", COUNT, "wait"]);
    let mut tracer = job::start(scratch, "live", &mut job::traced(&[], &job))?;
    support::wait_until("word of the patch", || {
        Ok(std::fs::read_to_string(scratch.path("live.stderr"))?.contains("has rewritten"))
    })?;
    let run = tracer.wait()?.expect_code(0)?;
    assert!(run.stdout.contains("cuDeviceGetCount = 42\n"), "{run}");
    assert_eq!(given_up(&job::trace(scratch)?), ["cuDeviceGetCount"]);
    Ok(())
}

/// The stand-in's function changes its arguments' registers, or ends, within the hook's reach.
fn no_room(scratch: &Scratch) -> Result<()> {
    build(scratch, &["-DLIKE_UCX"])?;
    let job = caller(&[STANDIN, ALLOCATE, HOOKS, "rewrite_alloc", ALLOCATE]);
    let (run, trace) = job::launch(scratch, &job)?;
    assert_eq!(
        run.stdout,
        "cuMemAlloc_v2 = 0\nrewrite_alloc = 0\ncuMemAlloc_v2 = 42\n"
    );
    only(&trace, "cuMemAlloc")?;
    assert_eq!(given_up(&trace), ["cuMemAlloc"]);
    Ok(())
}
