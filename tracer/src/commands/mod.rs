//! The commands. Each returns its exit code.

mod args;
pub mod check;
pub mod compare;
pub mod diff;
pub mod explain;
pub mod export;
mod inputs;
mod load;
pub mod manual;
mod node_list;
pub mod reference;
pub mod rules;
pub mod snapshot;
pub mod top;
pub mod trace;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    analysis::{
        Report,
        jobs::{self, Weight},
    },
    host,
    outfile::{Access, OutFile, Outputs},
    output::{report, terminal::Stream},
    trace::{
        Record,
        writer::{Writer, cannot_write, is_compressed},
    },
};

const CANNOT_PRINT: &str =
    "cannot write to standard output (disk is full or not writable; redirect it elsewhere)";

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
    show_all(&[report], json)
}

/// Prints the report of each job, and gives the exit code of the worst.
fn show_all(reports: &[&Report], json: bool) -> Result<u8> {
    let text = |report: &&Report| report::render(report, Stream::Output.painter());
    print(&match reports {
        _ if !json => Vec::from_iter(reports.iter().map(text)).join("\n"),
        [only] if only.job.is_none() => serde_json::to_string_pretty(only)? + "\n",
        _ => serde_json::to_string_pretty(&jobs::combined_json(reports)?)? + "\n",
    })?;
    let worst = reports.iter().copied().map(Weight::of).max();
    Ok(worst.map_or(exit::INCONCLUSIVE, |it| exit::of(it.verdict())))
}

/// Opens the file of `-o`, if one was given, with its placeholders expanded.
fn open_trace(
    outputs: &mut Outputs,
    path: Option<&Path>,
    access: Access,
) -> Result<Option<OutFile>> {
    (path.map(|path| outputs.open("-o", &expanded(path), access))).transpose()
}

/// Writes a whole trace, which only then takes its name.
fn store_trace(file: OutFile, records: &[Record]) -> Result<()> {
    let path = file.path.clone();
    let store = || {
        let mut writer = Writer::new(file, is_compressed(&path))?;
        records.iter().try_for_each(|record| writer.write(record))?;
        writer.finish()?.publish()
    };
    store().with_context(|| cannot_write(&path))
}

fn expanded(template: &Path) -> PathBuf {
    expand(template, &host::identity().0, std::process::id())
}

/// Replaces `%h`, `%p` and `%%`.
fn expand(template: &Path, host: &str, pid: u32) -> PathBuf {
    let mut path = Vec::new();
    let mut rest = template.as_os_str().as_bytes();
    while let [first, tail @ ..] = rest {
        let (text, used) = match (first, tail.first()) {
            (b'%', Some(b'h')) => (host.into(), 2),
            (b'%', Some(b'p')) => (pid.to_string().into_bytes(), 2),
            (b'%', Some(b'%')) => (vec![b'%'], 2),
            _ => (vec![*first], 1),
        };
        path.extend::<Vec<u8>>(text);
        rest = &rest[used..];
    }
    OsString::from_vec(path).into()
}

/// Writes a result to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match Stream::Output.write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context(CANNOT_PRINT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_expand() {
        assert_eq!(
            expand(Path::new("t/%h.%p.%%p.%x%"), "node1", 42),
            Path::new("t/node1.42.%p.%x%")
        );
    }
}
