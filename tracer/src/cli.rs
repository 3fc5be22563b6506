//! The command line.

use clap::{Parser, Subcommand};

use crate::commands::{
    check, compare, diff, explain, export, manual, reference, rules, snapshot, top, trace::Trace,
};

const EXAMPLES: &str = "\
Examples:
  sudo ibtrace -- torchrun --nproc-per-node 2 train.py
  sudo ibtrace -p 4121 --duration 30s -o trace.jsonl
  sudo ibtrace top -p 4121
  ibtrace explain trace.jsonl

Exit codes: with `-- COMMAND`, the command's own (128 + n for a signal), or 125 if ibtrace failed.
Otherwise 0 healthy, 1 a finding, 2 a usage error or unusable input, 3 inconclusive.";

/// Traces the libibverbs, libcuda and NCCL calls of a job, and shows where it failed or hung, why, and the fix
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, arg_required_else_help = true, after_help = EXAMPLES)]
#[command(
    override_usage = "sudo ibtrace [OPTIONS] -- COMMAND...\n       sudo ibtrace [OPTIONS] -p PID[,PID] | --cgroup PATH | --all\n       ibtrace SUBCOMMAND"
)]
// So that a site can add to the options of a recipe.
#[command(args_override_self = true)]
#[command(subcommand_help_heading = "Subcommands")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub trace: Trace,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show each rank and port of a running job every second, with the diagnosis so far
    Top(top::Options),
    /// Record what a stuck job is doing, on one host or on all, without stopping it
    Snapshot(snapshot::Options),
    /// Report on stored traces and job logs, from any number of hosts
    Explain(explain::Options),
    /// Show two traces side by side, with the first difference on top
    Diff(diff::Options),
    /// Run the bundled collective engine, and check its results
    Reference(reference::Options),
    /// Trace the reference engine and then COMMAND, and say which failed and why
    Compare(compare::Options),
    /// Check this host, as this user, for what would stop a job
    Check(check::Options),
    /// Write stored traces for Perfetto, OpenTelemetry, Prometheus, ClickHouse or DuckDB
    Export(export::Options),
    /// List the diagnoses, or describe one
    Rules(rules::Options),
    /// Print the JSON Schema of a trace's records
    Schema,
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Write the man pages into a folder
    Manual(manual::Pages),
}
