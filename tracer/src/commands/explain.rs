//! `ibtrace explain`: the report on stored traces and logs.

use std::path::PathBuf;

use anyhow::Result;

use super::{diff, exit, load};
use crate::{analysis::Analysis, outfile::Outputs, output::html};

#[derive(clap::Args)]
pub struct Options {
    /// Traces and job logs, or folders that hold some; `-` is standard input
    #[arg(required = true, value_name = "FILE|DIR")]
    pub paths: Vec<PathBuf>,
    #[command(flatten)]
    pub form: diff::Form,
}

pub fn run(options: &Options) -> Result<u8> {
    let form = &options.form;
    let page = form.open(&mut Outputs::new(|file| {
        load::would_read(file, &options.paths)
    }))?;
    if form.html.is_none() {
        let mut analysis = Analysis::default();
        load::records(&options.paths, |record| analysis.feed(record))?;
        return super::show(&analysis.report(), form.json);
    }
    let run = diff::read(&options.paths)?;
    if form.write_page(page, || html::report(&run))? {
        super::show(&run.report, form.json)?;
    }
    Ok(exit::of(run.report.verdict))
}
