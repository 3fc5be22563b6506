//! `ibtrace export`, and the exports of a live run.

mod format;
mod live;
mod watch;

use std::{
    collections::HashSet,
    io::{self, BufWriter, Seek},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
pub use format::Destination;
use format::{Format, Target};
pub use live::{Live, LiveOptions};
use tempfile::SpooledTempFile;
pub use watch::{News, Watch};

use super::{exit, load};
use crate::{
    analysis::{Analysis, Report},
    cli::duration,
    outfile::{Access, Outputs},
    output::export::{
        Exporter, Item, Roster,
        otlp::{self, Client, Given, Patience, Settings, Signal},
        queue::Ledger,
    },
    trace::{GapKind, Mode, Record, Time, Who, reader, writer::write_line},
};

/// Records wait in memory up to this size, compressed, and then in a temporary file.
const SPOOL_BYTES: usize = 16 << 20;
const NO_ROOM: &str = "cannot use a temporary file (set TMPDIR to a folder that has room)";

#[derive(clap::Args)]
#[command(group(ArgGroup::new("form").required(true).multiple(true).args(["format", "otlp", "redact"])))]
pub struct Options {
    /// The form in which to write the records, and the findings that they give
    #[arg(short, long)]
    format: Option<Format>,
    /// Write to this file instead of standard output; `.zst` and `.gz` compress
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace hosts, users, paths and addresses consistently, for sharing; by default as jsonl
    #[arg(long)]
    redact: bool,
    #[command(flatten)]
    access: Access,
    /// Send spans and logs to an OpenTelemetry collector, over OTLP/HTTP [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    otlp: Option<Option<String>>,
    /// How long to try again a request that the collector does not take
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    otlp_wait: Duration,
    /// The traces and logs of one job, or folders that hold them; `-` is standard input
    #[arg(required = true, value_name = "TRACE")]
    paths: Vec<PathBuf>,
}

impl Options {
    /// `None` if the records are only sent.
    fn format(&self) -> Option<Format> {
        let is_written = self.otlp.is_none() || self.output.is_some();
        self.format.or(is_written.then_some(Format::Jsonl))
    }
}

/// The records are gone through twice, since a rank is known only once all of them have been seen.
struct Reading {
    analysis: Analysis,
    spool: SpooledTempFile,
    earliest: Time,
}

fn read(options: &Options) -> Result<Reading> {
    let mut analysis = Analysis::default();
    let mut spool = BufWriter::new(zstd::Encoder::new(SpooledTempFile::new(SPOOL_BYTES), 1)?);
    let (mut starts, mut written) = (Vec::new(), Ok(()));
    let take = |record: Record| {
        if let Record::Header(header) = &record {
            starts.extend(Some(header.time).filter(|_| header.mode != Mode::Log));
        }
        if written.is_ok() {
            written = write_line(&mut spool, &record);
        }
        analysis.feed(record);
    };
    if options.redact {
        load::redacted(&options.paths, take)?;
    } else {
        load::records(&options.paths, take)?;
    }
    let spool = written.and_then(|()| spool.into_inner()?.finish());
    let mut spool = spool.context(NO_ROOM)?;
    spool.rewind()?;
    Ok(Reading {
        analysis,
        spool,
        earliest: starts.into_iter().min().unwrap_or_default(),
    })
}

pub fn run(options: &Options) -> Result<u8> {
    match export(options) {
        // A reader that has seen enough, such as `head`, is no error.
        Err(error) if options.otlp.is_none() && error.chain().any(is_broken_pipe) => Ok(exit::DONE),
        outcome => outcome.map(|()| exit::DONE),
    }
}

fn is_broken_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    (error.downcast_ref())
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn export(options: &Options) -> Result<()> {
    let mut outputs = Outputs::new(|file| load::would_read(file, &options.paths));
    let destination = options.format().map(|format| match &options.output {
        Some(path) if path.as_os_str() != "-" => {
            Destination::open(&mut outputs, "-o", format, path, options.access)
        }
        _ => Destination::standard_output(format),
    });
    let destination = destination.transpose()?;
    let ledger = Arc::new(Ledger::default());
    // Each with what to say if it fails.
    let mut exporters: Vec<(Box<dyn Exporter>, Option<String>)> = Vec::new();
    if let Some(url) = &options.otlp {
        let given = Given::read(&otlp::environment);
        for signal in Signal::ALL {
            let settings = Settings::read(signal, url.as_deref(), &otlp::environment)?;
            let client = Client::new(
                settings,
                ledger.clone(),
                Patience::Stored(options.otlp_wait),
            )?;
            exporters.push((Box::new(otlp::Sender::new(client, &given)), None));
        }
    }
    let Reading {
        analysis,
        spool,
        earliest,
    } = read(options)?;
    if let Some(destination) = destination {
        let advice = Some(destination.advice());
        exporters.insert(0, (destination.exporter(earliest, false)?, advice));
    }
    let (report, mut roster) = (analysis.report(), Roster::knowing(analysis.final_ranks()));
    drop(analysis);

    let advised = |outcome: Result<()>, advice: &Option<String>| match advice {
        Some(advice) => outcome.with_context(|| advice.clone()),
        None => outcome,
    };
    let mut offer = |item: &Item, skipped: usize| {
        let exporters = exporters.iter_mut().skip(skipped);
        (exporters.filter(|(exporter, _)| exporter.wants()(&item.record)))
            .try_for_each(|(exporter, advice)| advised(exporter.take(item), advice))
    };
    let (mut recorded, mut outcome) = (RecordedGaps::default(), Ok(()));
    let records = zstd::Decoder::new(spool)?;
    reader::read(records, |record| {
        if outcome.is_ok() {
            recorded.note(&record);
            outcome = offer(&roster.item(record, |_| None), 0);
        }
    })
    .context(NO_ROOM)?;
    outcome?;
    // A trace that held the gaps which are derived from it would have each of them twice.
    let traces = usize::from(options.format() == Some(Format::Jsonl));
    for item in recorded.others(&report, &roster) {
        offer(&item, traces)?;
    }
    for finding in report.findings {
        offer(
            &roster.item(Record::Finding(Box::new(finding)), |_| None),
            0,
        )?;
    }
    (exporters.iter_mut()).try_for_each(|(exporter, advice)| advised(exporter.finish(), advice))?;
    let rejected = ledger.dropped();
    ensure!(
        rejected == 0,
        "the collector rejected {rejected} of the spans and logs; see its own log"
    );
    Ok(())
}

/// The gaps that have a record. A report has others, which the analysis derives.
#[derive(Default)]
struct RecordedGaps(HashSet<(u64, GapKind, Option<u32>)>);

impl RecordedGaps {
    fn note(&mut self, record: &Record) {
        if let Record::Gap(gap) = record {
            self.0.insert((gap.time.0, gap.kind, gap.pid));
        }
    }

    fn others(&self, report: &Report, roster: &Roster) -> Vec<Item> {
        (report.gaps.iter())
            .filter(|it| !self.0.contains(&(it.gap.time.0, it.gap.kind, it.gap.pid)))
            .map(|unseen| {
                let who = Who {
                    rank: unseen.rank,
                    pid: unseen.gap.pid,
                    host: unseen.host.clone(),
                };
                roster.derived(Record::Gap(unseen.gap.clone()), &who)
            })
            .collect()
    }
}
