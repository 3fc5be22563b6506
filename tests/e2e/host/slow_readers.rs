//! A reader that pauses holds up no other output, and gets the rest when it goes on.
//!
//! Each test waits for another output to be whole while one is still blocked. The calls fit into the
//! kernel's ring, so a loaded machine loses none.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use support::{Need, Process, Report, Scratch, Test, Trace, ibtrace, wait_until};

use super::PROBES;
use super::code::{is_standin_probed, patched_files};
use super::export::prometheus::{ask, metrics_address};
use super::job::{self, STANDIN, TRACE, caller, shell};
use super::steps::gaps;

const CALL: &str = "cuCtxSetCurrent";
/// Far more than a pipe holds.
const CALLS: usize = 4000;
/// More than a terminal's backlog holds, or one of 64K.
const FLOOD: usize = 16_000;
/// Of the report on the job's last call.
const VERDICT: &str = "diverged: 1 finding";

pub fn tests() -> Vec<Test> {
    let terminal = [PROBES, &[Need::Program("script")]].concat();
    vec![
        Test::new("pager_and_ctrl_c", PROBES, pager),
        Test::new("ctrl_s", &terminal, ctrl_s),
        Test::new("standard_error_of_a_command", PROBES, standard_error),
        Test::new("status_lines", PROBES, status_lines),
        Test::new("json", PROBES, |scratch| json(scratch, false)),
        Test::new("json_beyond_the_backlog", PROBES, |scratch| {
            json(scratch, true)
        }),
        Test::new("trace", PROBES, |scratch| trace(scratch, false)),
        Test::new("trace_beyond_the_backlog", PROBES, |scratch| {
            trace(scratch, true)
        }),
        Test::new("export_and_scraper", PROBES, export_and_scraper),
    ]
}

/// Waits, makes `count` calls that succeed and one that fails, and waits again.
fn busy(scratch: &Scratch, count: usize) -> Result<Command> {
    job::build(scratch)?;
    let scattered = |at: u64| format!("{CALL} {}", at.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mut job = caller(&[STANDIN, "wait"]);
    job.args((1..=count as u64).map(scattered));
    job.args(["ibv_alloc_pd 12", "wait"]);
    Ok(job)
}

fn attaching(job: &Process, options: &[&str]) -> Command {
    let mut tracer = ibtrace();
    tracer.args(["--budget=off", "--ready-file=ready", "-p"]);
    tracer.arg(job.pid().to_string()).args(options);
    tracer
}

fn spawn(scratch: &Scratch, mut tracer: Command, [out, err]: [Stdio; 2]) -> Result<Process> {
    tracer.current_dir(scratch.path("")).stdin(Stdio::piped());
    Process::spawn(tracer.stdout(out).stderr(err))
}

fn release(scratch: &Scratch, tracer: &mut Process, job: &mut Process) -> Result<()> {
    tracer.wait_until_it_makes(&scratch.path("ready"))?;
    job.send("\n")
}

fn wait_for_text(scratch: &Scratch, file: &str, text: &str) -> Result<()> {
    wait_until(&format!("{text} in {file}"), || {
        Ok(fs::read_to_string(scratch.path(file)).is_ok_and(|it| it.contains(text)))
    })
}

fn wait_for_the_end(scratch: &Scratch, file: &str) -> Result<()> {
    wait_for_text(scratch, file, r#""type":"end""#)
}

fn expect_whole(trace: &Trace, count: usize) {
    assert_eq!(trace.calls_to(CALL).len(), count);
    assert_eq!(gaps(trace, "lost-events").len(), 0);
}

/// Every call is there or counted in a gap, and what a verdict needs is there.
fn expect_loss_stated(trace: &Trace, count: usize) -> Result<()> {
    let lost = gaps(trace, "lost-events").into_iter();
    let lost: u64 = lost.filter_map(|gap| gap["calls"].as_u64()).sum();
    assert!(lost > 0, "the backlog has no bound");
    assert_eq!(trace.calls_to(CALL).len() + lost as usize, count);
    assert_eq!(trace.of_type("end").count(), 1);
    job::only(trace, "ibv_alloc_pd").map(drop)
}

fn read_all(mut reader: impl Read) -> Result<String> {
    let mut text = String::new();
    reader.read_to_string(&mut text)?;
    Ok(text)
}

fn full_pipe() -> Result<(PipeReader, Stdio)> {
    let (reader, mut writer) = io::pipe()?;
    // SAFETY: it only asks for the size.
    let size = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
    writer.write_all(&vec![b'\n'; size.try_into()?])?;
    Ok((reader, writer.into()))
}

/// A FIFO whose reader opens it, and reads nothing.
fn fifo(scratch: &Scratch) -> Result<JoinHandle<io::Result<File>>> {
    (scratch.run("mkfifo", &mut shell("mkfifo pipe"))?).expect_code(0)?;
    let path = scratch.path("pipe");
    Ok(thread::spawn(move || File::open(path)))
}

fn pager(scratch: &Scratch) -> Result<()> {
    let mut job = job::start(scratch, "job", &mut busy(scratch, CALLS)?)?;
    let (pager, writer) = io::pipe()?;
    let streams = [writer.try_clone()?.into(), writer.into()];
    let mut tracer = spawn(scratch, attaching(&job, &["-v", "-o", TRACE]), streams)?;
    release(scratch, &mut tracer, &mut job)?;
    wait_for_text(scratch, TRACE, "ENOMEM")?;
    assert!(is_standin_probed(job.pid())?);

    tracer.signal(libc::SIGINT)?;
    wait_for_the_end(scratch, TRACE)?;
    wait_until("the probes to go", || {
        Ok(patched_files(job.pid())?.is_empty())
    })?;
    let shown = read_all(pager)?;
    tracer.wait()?.expect_code(1)?;
    expect_whole(&job::trace(scratch)?, CALLS);
    assert_eq!(shown.matches(&format!("] {CALL}(")).count(), CALLS);
    assert!(shown.ends_with(&Report::of(scratch, &scratch.path(TRACE))?.text));
    Ok(())
}

fn ctrl_s(scratch: &Scratch) -> Result<()> {
    let mut job = job::start(scratch, "job", &mut busy(scratch, FLOOD)?)?;
    let script = format!(
        r#"echo waiting; read -r line
        NO_COLOR=1 exec "$IBTRACE" -v --budget=off -o {TRACE} --ready-file=ready -p {}"#,
        job.pid()
    );
    let mut terminal = job::start(scratch, "terminal", &mut job::on_terminal(&script))?;
    terminal.send("\x13\n")?;
    release(scratch, &mut terminal, &mut job)?;
    job.wait()?.expect_code(0)?;
    wait_for_the_end(scratch, TRACE)?;

    terminal.send("\x11")?;
    terminal.wait_for_output(VERDICT)?;
    let screen = terminal.wait()?.expect_code(1)?.stdout;
    expect_whole(&job::trace(scratch)?, FLOOD);
    let counts = screen.split("--- skipped ").skip(1);
    let skipped: usize = counts
        .filter_map(|rest| {
            rest.split(' ')
                .next()?
                .replace(',', "")
                .parse::<usize>()
                .ok()
        })
        .sum();
    assert!(skipped > 0 && screen.contains("] ibv_alloc_pd("));
    assert_eq!(
        screen.matches(&format!("] {CALL}(")).count() + skipped,
        FLOOD
    );
    Ok(())
}

/// The job ends while the view is blocked, on a descriptor that the job shares and finds as it was.
fn standard_error(scratch: &Scratch) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let shared = writer.try_clone()?;
    let tracer = job::traced(&["-v", "--budget=off"], &busy(scratch, CALLS)?);
    let output = File::create(scratch.path("job.stdout"))?;
    let mut tracer = spawn(scratch, tracer, [output.into(), writer.into()])?;
    tracer.send("\n")?;
    wait_for_text(scratch, TRACE, "ENOMEM")?;
    // SAFETY: it only asks for the flags.
    let flags = unsafe { libc::fcntl(shared.as_raw_fd(), libc::F_GETFL) };
    assert_eq!(flags & libc::O_NONBLOCK, 0);
    drop(shared);

    tracer.send("\n")?;
    wait_for_the_end(scratch, TRACE)?;
    let shown = read_all(reader)?;
    tracer.wait()?.expect_code(0)?;
    expect_whole(&job::trace(scratch)?, CALLS);
    assert!(shown.ends_with(&Report::of(scratch, &scratch.path(TRACE))?.text));
    Ok(())
}

/// They come from the main thread and from that of an export which fails.
fn status_lines(scratch: &Scratch) -> Result<()> {
    let mut job = job::start(scratch, "job", &mut busy(scratch, CALLS)?)?;
    let (reader, errors) = full_pipe()?;
    let output = File::create(scratch.path("report"))?;
    let options = ["-q", "-o", TRACE, "--export=jsonl=/dev/full"];
    let mut tracer = spawn(scratch, attaching(&job, &options), [output.into(), errors])?;
    release(scratch, &mut tracer, &mut job)?;
    job.wait()?.expect_code(0)?;
    wait_for_text(scratch, "report", VERDICT)?;

    let said = read_all(reader)?;
    tracer.wait()?.expect_code(2)?;
    expect_whole(&job::trace(scratch)?, CALLS);
    assert!(said.contains("tracing;") && said.contains("/dev/full"));
    Ok(())
}

fn json(scratch: &Scratch, overflows: bool) -> Result<()> {
    let count = if overflows { FLOOD } else { CALLS };
    let mut job = job::start(scratch, "job", &mut busy(scratch, count)?)?;
    let mut tracer = attaching(&job, &["--json", "-o", TRACE]);
    tracer.args(overflows.then_some("--backlog=64K"));
    let (reader, writer) = io::pipe()?;
    let mut tracer = spawn(scratch, tracer, [writer.into(), Stdio::null()])?;
    release(scratch, &mut tracer, &mut job)?;
    job.wait()?.expect_code(0)?;
    wait_for_the_end(scratch, TRACE)?;

    let lines = read_all(reader)?;
    tracer.wait()?.expect_code(1)?;
    if overflows {
        return expect_loss_stated(&Trace::parse(&lines)?, count);
    }
    expect_whole(&Trace::parse(&lines)?, count);
    assert!(lines == fs::read_to_string(scratch.path(TRACE))?);
    Ok(())
}

/// A FIFO blocks a write just as a file system does that does not answer.
fn trace(scratch: &Scratch, overflows: bool) -> Result<()> {
    let count = if overflows { FLOOD } else { CALLS };
    let mut job = job::start(scratch, "job", &mut busy(scratch, count)?)?;
    let reader = fifo(scratch)?;
    let mut tracer = attaching(&job, &["-o", "pipe", "--export=jsonl=export"]);
    tracer.args(overflows.then_some("--backlog=64K"));
    let mut tracer = scratch.spawn("live", &mut tracer)?;
    release(scratch, &mut tracer, &mut job)?;
    job.wait()?.expect_code(0)?;
    tracer.wait_for_output(VERDICT)?;
    wait_for_text(scratch, "export", r#""type":"finding""#)?;
    expect_whole(&Trace::read(&scratch.path("export"))?, count);

    let trace = Trace::parse(&read_all(reader.join().expect("it only opens")?)?)?;
    let run = tracer.wait()?.expect_code(1)?;
    assert_eq!(run.stderr.contains("raise --backlog"), overflows, "{run}");
    if overflows {
        return expect_loss_stated(&trace, count);
    }
    expect_whole(&trace, count);
    Ok(())
}

fn export_and_scraper(scratch: &Scratch) -> Result<()> {
    let mut job = job::start(scratch, "job", &mut busy(scratch, CALLS)?)?;
    let reader = fifo(scratch)?;
    let options = ["-q", "-o", TRACE, "--export=jsonl=pipe", "--metrics=0"];
    let mut tracer = scratch.spawn("live", &mut attaching(&job, &options))?;
    wait_for_text(scratch, "live.stderr", "/metrics")?;
    let address = metrics_address(scratch)?;
    let mut never_reads = TcpStream::connect(&address)?;
    never_reads.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    release(scratch, &mut tracer, &mut job)?;
    wait_until("another scraper to see every call", || {
        let page = ask(&address, "GET /metrics")?;
        Ok(page.contains(&format!("name=\"{CALL}\"}} {CALLS}\n")))
    })?;
    job.wait()?.expect_code(0)?;
    tracer.wait_for_output(VERDICT)?;

    let exported = read_all(reader.join().expect("it only opens")?)?;
    tracer.wait()?.expect_code(1)?;
    expect_whole(&Trace::parse(&exported)?, CALLS);
    expect_whole(&job::trace(scratch)?, CALLS);
    Ok(())
}
