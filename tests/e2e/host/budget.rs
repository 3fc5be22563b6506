//! A poll that costs too much goes untraced for a while, and nothing else does.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use support::{Scratch, Test, ibtrace, wait_until};

use super::PROBES;
use super::job;
use super::steps::{gaps, watch};

/// `int3`.
const BREAKPOINT: u8 = 0xcc;

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("spinning_poll", PROBES, spinning_poll),
        Test::new("bad_value", &[], bad_value),
    ]
}

fn spinning_poll(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    job::link(scratch, "spinner.c", "spinner", &[])?;
    let mut job = job::start(scratch, "job", &mut job::command("./spinner"))?;
    let mut tracer = watch(scratch, &["--json", "-p", &job.pid().to_string()])?;
    let printed = fs::read_to_string(scratch.path("job.stdout"))?;
    let address = printed.split_whitespace().next().context("no address")?;
    let address = address.parse()?;
    let memory = File::open(format!("/proc/{}/mem", job.pid()))?;
    let is_poll_probed = || {
        // The probe is on the first instruction, or follows an `endbr64`.
        let mut code = [0; 5];
        let read = memory.read_exact_at(&mut code, address);
        read.map(|()| code.contains(&BREAKPOINT))
    };
    assert!(is_poll_probed()?);
    job.send("\n")?;
    tracer.wait_for_output(r#""kind":"shed""#)?;
    // Only once the probe is gone can a later record show that it came back.
    wait_until("the poll's probe to go", || Ok(!is_poll_probed()?))?;
    job.send("\n")?;
    tracer.wait_for_output(r#""hEvent":"0x200""#)?;
    let run = job.wait()?.expect_code(0)?;
    tracer.wait()?;

    let trace = job::trace(scratch)?;
    let streams = trace.calls_to("cuStreamCreate").len();
    assert_eq!(
        run.stdout,
        format!("{address} waiting\n{streams} streams\n")
    );
    let shed = gaps(&trace, "shed");
    assert!(!shed.is_empty());
    for gap in shed {
        assert_eq!(gap["pid"], job.pid());
        assert!(gap["detail"].to_string().contains("cuEventQuery"), "{gap}");
    }
    Ok(())
}

fn bad_value(scratch: &Scratch) -> Result<()> {
    for value in ["0", "-1", "101", "nan", "much", ""] {
        let mut tracer = ibtrace();
        tracer.arg(format!("--budget={value}"));
        let run = scratch.run("live", tracer.args(["--", "echo", "started"]))?;
        assert!(!run.status.success() && run.stdout.is_empty(), "{run}");
        assert!(run.stderr.contains("give a percentage"), "{run}");
    }
    Ok(())
}
