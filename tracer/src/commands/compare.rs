//! `ibtrace compare`: the reference and then the job, each traced under the same conditions.

use std::{
    ffi::OsString,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use nix::unistd::dup2_stdout;

use super::{
    diff::Form,
    exit, inputs, print,
    trace::{self, Files, Origin, Signals},
};
use crate::{
    analysis::diff::Comparison,
    capture,
    commands::{args::Secrets, trace::Trace},
    outfile::{OutFile, Outputs},
    output::{
        self, html,
        terminal::{Stream, status, write_error},
    },
};

#[derive(Args)]
pub struct Options {
    /// How many ranks the reference runs on this host
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=256))]
    ranks: u32,
    /// Store the two traces in this folder, as reference.jsonl and job.jsonl
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Also count posts and polls, and record each failed completion
    #[arg(long)]
    data_path: bool,
    /// Under sudo, run both as root instead of as the user who typed it
    #[arg(long)]
    as_root: bool,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    secrets: Secrets,
    /// The job. With --json or --html, its standard output goes to standard error
    #[arg(last = true, required = true, value_name = "COMMAND")]
    job: Vec<OsString>,
}

impl Options {
    /// What `ibtrace --quiet -- JOB` would be given.
    fn tracing(&self, job: &[OsString]) -> Result<Trace> {
        let words = ["--quiet", "--"].map(OsString::from);
        let mut tracing = Trace::parse(words.iter().chain(job))?;
        tracing.secrets = self.secrets;
        tracing.data_path = self.data_path;
        Ok(tracing)
    }
}

pub fn run(options: &Options) -> Result<u8> {
    let form = &options.form;
    capture::check_permission()?;
    let has_placeholder = |folder: &Path| folder.to_string_lossy().contains('%');
    ensure!(
        !options.output.as_deref().is_some_and(has_placeholder),
        "the folder of -o takes no % placeholders; give a plain name, such as \"$(hostname)\""
    );
    let missing = options.output.as_ref().filter(|folder| !folder.is_dir());
    let made = missing.map(|folder| {
        (form.access.create_folder(folder))
            .with_context(|| format!("cannot create {} (give -o a folder)", folder.display()))
    });
    let _removed_if_empty = made.transpose()?;
    let origin = Origin::find(options.as_root);
    let search_path = origin.search_path();
    let mut outputs = Outputs::new(|file| inputs::is_in_command(file, &options.job, search_path));
    let mut open = |name| {
        let path = options.output.as_ref().map(|folder| folder.join(name));
        (path.map(|path| outputs.open("-o", &path, form.access))).transpose()
    };
    let (of_reference, of_job) = (open("reference.jsonl")?, open("job.jsonl")?);
    let page = form.open(&mut outputs)?;
    drop(outputs);
    let signals = Signals::hold()?;
    trace::spool_status(&options.tracing(&options.job)?)?;
    origin.announce("both");

    let own = std::env::current_exe().context("cannot find ibtrace's own file")?;
    let ranks = format!("--ranks={}", options.ranks);
    // Two rails of a sound host need not reach each other.
    let reference = [
        own.into(),
        "reference".into(),
        ranks.into(),
        "--first-port".into(),
    ];
    status("tracing the reference");
    let reference = with_output_diverted(true, || {
        let files = Files {
            trace: of_reference.as_ref().map(OutFile::writer).transpose()?,
            ..Files::default()
        };
        trace::record(
            &options.tracing(&reference)?,
            files,
            origin.clone(),
            signals.lend()?,
        )
    })?;
    ensure!(
        !signals.was_asked_to_stop(),
        "stopped before the job was started"
    );

    status("tracing the job; if it hangs, Ctrl-C ends it and gives the report");
    let is_for_program = form.json || form.prints_page();
    let job = with_output_diverted(is_for_program, || {
        // An earlier pair of traces is replaced together, or not at all.
        let files = Files {
            trace: of_job,
            at_start: Vec::from_iter(of_reference),
            ..Files::default()
        };
        trace::record(&options.tracing(&options.job)?, files, origin, signals)
    })?;

    let comparison = Comparison::of([&reference, &job]);
    // First, since the reader of the rest may pause. The result is shown even if it fails.
    let written = form.write_page(page, || html::comparison(&comparison));
    if form.json {
        print(&(serde_json::to_string_pretty(&comparison)? + "\n"))?;
    } else if !is_for_program {
        let text = output::diff::comparison(&comparison, Stream::Error.painter());
        write_error(&text);
    }
    written.map(|_| exit::of(comparison.verdict))
}

/// Runs `work`, with standard output going to standard error if `diverted`.
fn with_output_diverted<T>(diverted: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let saved = io::stdout().as_fd().try_clone_to_owned()?;
    if diverted {
        dup2_stdout(io::stderr())?;
    }
    let result = work();
    dup2_stdout(saved)?;
    // As a plain error, a command that cannot be run has this command's exit code and not a shell's.
    result.map_err(|error| anyhow!("{error:#}"))
}
