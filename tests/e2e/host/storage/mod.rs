//! How traces are written, shared and read.

mod command_lines;
mod files;
mod kept;
mod limits;
mod losses;
mod replacing;
mod ring;
mod sharing;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use support::{Need, Scratch, Test, Trace};

use super::group;

const ZSTD: Need = Need::Program("zstd");
const HEADER: &str = r#"{"type":"header","format":1,"time":"2026-01-01T00:00:00Z","ibtrace":"0.1.0","host":"a","kernel":"6.12","mode":"launch"}"#;

pub fn tests() -> Vec<Test> {
    let groups = [
        group("command_lines", command_lines::tests()),
        group("files", files::tests()),
        group("kept", kept::tests()),
        group("limits", limits::tests()),
        group("losses", losses::tests()),
        group("replacing", replacing::tests()),
        group("ring", ring::tests()),
        group("sharing", sharing::tests()),
    ];
    groups.into_iter().flatten().collect()
}

/// The whole lines of a trace, as far as the stock `zstd` can unpack it.
fn unpack(scratch: &Scratch, file: &Path) -> Result<String> {
    let mut zstd = Command::new("zstd");
    let text = scratch.run("zstd", zstd.arg("-dcf").arg(file))?.stdout;
    Ok(text[..text.rfind('\n').map_or(0, |end| end + 1)].into())
}

fn records(scratch: &Scratch, name: &str) -> Result<Trace> {
    Trace::parse(&unpack(scratch, &scratch.path(name))?)
}
