//! What a live run shows and stores.

use std::fs;

use anyhow::Result;
use support::{Need, Report, Scratch, Test, ibtrace};

use super::PROBES;
use super::job::{self, STANDIN, TRACE, caller};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("lines_come_while_the_job_runs", PROBES, lines),
        Test::new("steady_work_is_folded", PROBES, folded),
        colour("colour_on_a_terminal", "", "", true),
        colour("no_color", "NO_COLOR=1", "", false),
        colour("no_colour_on_a_pipe", "", "2>&1 | cat", false),
        Test::new("json_equals_the_file", PROBES, json),
        Test::new("compressed_with_placeholders", PROBES, compressed),
        Test::new("escape_codes_stay_text", PROBES, escapes),
    ]
}

fn lines(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let steps = [
        STANDIN,
        "wait",
        "cuDeviceGetCount []",
        "cuEventQuery 0x10",
        "wait",
    ];
    let mut job = job::start(scratch, "job", &mut caller(&steps))?;
    let tracer = job::attach(scratch, &job, &[])?;
    job.send("\n")?;
    tracer.wait_for_output(&format!(
        "[pid {}] cuDeviceGetCount(count=8) = 0 <",
        job.pid()
    ))?;
    tracer.wait_for_output("cuEventQuery(hEvent=0x10) = 600 CUDA_ERROR_NOT_READY")
}

fn folded(scratch: &Scratch) -> Result<()> {
    const ROUND: usize = 100;
    job::build(scratch)?;
    let round = ["cuCtxSetCurrent 0x10"; ROUND];
    let steps = [&[STANDIN, "wait"][..], &round, &["wait"], &round];
    let mut steps = caller(&steps.concat());
    let mut job = job::start(scratch, "job", steps.args(["ibv_alloc_pd 12"; 2]))?;
    let mut tracer = job::attach(scratch, &job, &[])?;
    job.send("\n")?;
    // No later call brings the summary about.
    tracer.wait_for_output(&format!("[pid {}] ... ", job.pid()))?;
    job.wait()?;
    let shown = tracer.wait()?.expect_code(1)?.stdout;
    let counts = shown.split("] ... ").skip(1);
    let counts = counts.filter_map(|rest| rest.split(' ').next()?.parse::<usize>().ok());
    assert_eq!(counts.sum::<usize>(), 2 * ROUND - 1, "{shown}");
    assert_eq!(shown.matches("] cuCtxSetCurrent(").count(), 1, "{shown}");
    assert_eq!(shown.matches("] ibv_alloc_pd(").count(), 2, "{shown}");
    assert!(shown.rfind("] ... ") < shown.find("+++ exited"), "{shown}");
    let stored = job::trace(scratch)?.calls_to("cuCtxSetCurrent").len();
    assert_eq!(stored, 2 * ROUND);
    Ok(())
}

fn colour(name: &str, before: &'static str, after: &'static str, coloured: bool) -> Test {
    Test::new(
        name,
        &[PROBES, &[Need::Program("script")]].concat(),
        move |scratch| {
            job::build(scratch)?;
            let script =
                format!(r#"{before} "$IBTRACE" -- ./caller '{STANDIN}' 'ibv_alloc_pd 12' {after}"#);
            let run = scratch
                .run("terminal", &mut job::on_terminal(&script))?
                .expect_code(0)?;
            assert!(run.stdout.contains("ENOMEM"), "{run}");
            assert_eq!(run.stdout.contains('\x1b'), coloured, "{run}");
            Ok(())
        },
    )
}

fn json(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let steps = [STANDIN, "wait", "cuInit", "ibv_alloc_pd 12"];
    let run = scratch
        .run("launch", &mut job::traced(&["--json"], &caller(&steps)))?
        .expect_code(0)?;
    assert_eq!(run.stderr, fs::read_to_string(scratch.path(TRACE))?);
    assert_eq!(job::trace(scratch)?.calls().count(), 2);

    let mut job = job::start(scratch, "job", &mut caller(&steps))?;
    let mut tracer = job::attach(scratch, &job, &["--json"])?;
    job.wait()?;
    assert_eq!(
        tracer.wait()?.expect_code(1)?.stdout,
        fs::read_to_string(scratch.path(TRACE))?
    );
    assert_eq!(job::trace(scratch)?.calls().count(), 2);
    Ok(())
}

fn compressed(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let words = ["-o", "%h.%p.jsonl.zst", "--", "./caller", STANDIN, "cuInit"];
    let mut tracer = scratch.spawn("live", ibtrace().args(words))?;
    tracer.wait()?.expect_code(0)?;
    let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
    let path = scratch.path(&format!("{}.{}.jsonl.zst", host.trim(), tracer.pid()));
    assert!(fs::read(&path)?.starts_with(&[0x28, 0xb5, 0x2f, 0xfd]));
    let report = Report::of(scratch, &path)?;
    assert_eq!(report.json["processes"][0]["calls"], 1);
    assert_eq!(report.json["gaps"], serde_json::json!([]));
    report.expect_verdict("healthy")
}

fn escapes(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let name = "./\x1b[31mred\x07\nline";
    fs::rename(scratch.path("caller"), scratch.path(name))?;
    let (run, trace) = job::launch(
        scratch,
        job::command(name).args([STANDIN, "ibv_alloc_pd 12"]),
    )?;
    assert!(
        trace
            .of_type("process")
            .any(|process| process["command"][0] == name)
    );
    assert!(run.stderr.contains("[31mred"), "{run}");
    for text in [run.stderr, Report::of(scratch, &scratch.path(TRACE))?.text] {
        assert!(
            !text.contains(['\x1b', '\x07']) && !text.contains("\nline"),
            "{text:?}"
        );
    }
    Ok(())
}
