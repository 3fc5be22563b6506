//! The commands. Each returns its exit code.

pub mod check;
pub mod compare;
pub mod diff;
pub mod explain;
pub mod export;
mod load;
pub mod manual;
pub mod reference;
pub mod rules;
pub mod snapshot;
pub mod trace;

use std::{io, path::Path};

use anyhow::{Context, Result};

use crate::{
    analysis::Report,
    host,
    outfile::Access,
    output::{report, terminal::Stream},
    trace::writer::Writer,
};

const CANNOT_PRINT: &str = "cannot write to standard output (send it to a place that has room)";

pub mod exit {
    use crate::analysis::Verdict;

    pub const DONE: u8 = 0;
    pub const FINDING: u8 = 1;
    pub const UNUSABLE: u8 = 2;
    pub const INCONCLUSIVE: u8 = 3;
    /// Stands for `UNUSABLE` where the other codes are a command's.
    const OWN_FAILURE: u8 = 125;

    pub fn failure(launching: bool) -> u8 {
        if launching { OWN_FAILURE } else { UNUSABLE }
    }

    pub fn of(verdict: Verdict) -> u8 {
        match verdict {
            Verdict::Healthy => DONE,
            Verdict::Diverged => FINDING,
            Verdict::Inconclusive => INCONCLUSIVE,
        }
    }
}

/// Prints a report, and gives its exit code.
fn show(report: &Report, json: bool) -> Result<u8> {
    print(&if json {
        serde_json::to_string_pretty(report)? + "\n"
    } else {
        report::render(report, Stream::Output.painter())
    })?;
    Ok(exit::of(report.verdict))
}

/// Opens the file of `-o`, if one was given, with its placeholders expanded.
fn create_trace(path: Option<&Path>, access: Access) -> Result<Option<Writer>> {
    let path = path.map(|path| trace::expand(path, &host::identity().0, std::process::id()));
    path.map(|path| Writer::create(&path, access)).transpose()
}

/// Writes a result to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match Stream::Output.write(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context(CANNOT_PRINT),
    }
}
