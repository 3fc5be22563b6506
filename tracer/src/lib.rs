//! ibtrace: traces the libibverbs, libcuda and NCCL calls of a job, and shows where it diverged.
//!
//! Data flows one way: `capture` and `host` make the records of `trace`, `analysis` turns records
//! into a report, and `output` shows both. `commands` wires them together.
//!
//! This is a library so that the fuzz targets can link it. It has no API for other programs.

mod cli;
mod commands;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod outfile;
mod output;
#[cfg(test)]
mod snapshot_tests;

use std::process::ExitCode;

use capture::launch::CannotRun;
use clap::{CommandFactory, Parser};
use cli::{Cli, Command};
use commands::exit;
use ibtrace_analysis as analysis;
use ibtrace_capture::{self as capture, host};
use ibtrace_record::{catalog, hash, trace};

/// Runs the command line of this process.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let children: [(_, fn()); 2] = [
        (capture::remover::NAME, capture::remover::serve),
        (capture::nvml::NAME, capture::nvml::serve),
    ];
    let name = std::env::args_os().next().unwrap_or_default();
    if let Some((_, serve)) = children.iter().find(|(known, _)| name == *known) {
        serve();
        return ExitCode::SUCCESS;
    }
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if let Err(error) = commands::diff::check_page_name(&words) {
        output::terminal::status(error.to_string());
        return exit::UNUSABLE.into();
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // With a command, every code but 125 could be taken for the command's own.
            let launching = words
                .first()
                .is_some_and(|first| first.as_encoded_bytes().starts_with(b"-"))
                && words.iter().any(|word| word == "--");
            return if error.use_stderr() {
                exit::failure(launching)
            } else {
                exit::DONE
            }
            .into();
        }
    };
    // The engine moves large buffers, which gain from huge pages.
    if !matches!(cli.command, Some(Command::Reference(_))) {
        host::heap::use_small_pages();
    }
    let outcome = match &cli.command {
        None => commands::trace::run(&cli.trace),
        Some(Command::Top(options)) => commands::top::run(options),
        Some(Command::Snapshot(options)) => commands::snapshot::run(options),
        Some(Command::Explain(options)) => commands::explain::run(options),
        Some(Command::Reference(options)) => commands::reference::run(options),
        Some(Command::Diff(options)) => commands::diff::run(options),
        Some(Command::Compare(options)) => commands::compare::run(options),
        Some(Command::Check(options)) => commands::check::run(options),
        Some(Command::Export(options)) => commands::export::run(options),
        Some(Command::Rules(options)) => commands::rules::run(options),
        Some(Command::Completions(options)) => {
            commands::manual::completions(options, Cli::command())
        }
        Some(Command::Manual(options)) => commands::manual::pages(options, Cli::command()),
        Some(Command::Schema) => commands::print(&trace::schema()).map(|()| exit::DONE),
    };
    let code = outcome.unwrap_or_else(|error| {
        output::terminal::status(format!("{error:#}"));
        error.downcast_ref().map_or(
            exit::failure(!cli.trace.job.is_empty()),
            CannotRun::exit_code,
        )
    });
    commands::trace::wait_for_status();
    code.into()
}
