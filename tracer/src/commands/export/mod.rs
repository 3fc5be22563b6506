//! `ibtrace export`, and the exports of a live run.

mod format;
mod live;
mod watch;

use std::{
    collections::HashSet,
    io::{self, BufWriter, Read, Seek, SeekFrom},
    panic::resume_unwind,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    thread,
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
    analysis::{Analysis, Report, exported::Ranks, jobs::Jobs, speed::Speed},
    commands::args::duration,
    outfile::{Access, Outputs},
    output::export::{
        Exporter, Item, Roster,
        otlp::{self, Client, Given, RetryPolicy, Settings, Signal},
        queue::Ledger,
    },
    trace::{GapKind, Mode, Record, Time, Who, reader, writer::write_line},
};

/// Records wait in memory up to this size, compressed, and then in a temporary file.
const SPOOL_BYTES: usize = 16 << 20;
const MAX_RECORDED_GAPS: usize = 1 << 20;
const TEMP_FILE_ERROR: &str =
    "cannot use a temporary file (disk is full or not writable; set TMPDIR to another folder)";

#[derive(clap::Args)]
#[command(group(ArgGroup::new("form").required(true).multiple(true).args(["format", "otlp", "redact"])))]
pub struct Options {
    /// The output format for the records and their findings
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
    /// How long to retry a request that the collector rejects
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
fn read(options: &Options) -> Result<Job> {
    let mut jobs = Jobs::<Analysis>::default();
    let mut spool = BufWriter::new(zstd::Encoder::new(SpooledTempFile::new(SPOOL_BYTES), 1)?);
    let (mut starts, mut written) = (Vec::new(), Ok(()));
    let take = |record: Record| {
        if let Record::Header(header) = &record {
            starts.extend(Some(header.time).filter(|_| header.mode != Mode::Log));
        }
        if written.is_ok() {
            written = write_line(&mut spool, &record);
        }
        jobs.feed(record);
    };
    if options.redact {
        load::redacted(&options.paths, take)?;
    } else {
        load::records(&options.paths, take)?;
    }
    let spool = written.and_then(|()| spool.into_inner()?.finish());
    let (mut ranks, mut speeds) = (Ranks::new(), Vec::new());
    let reports = load::jobs::conclusions(jobs, None, |job| {
        ranks.extend(job.sink.final_ranks());
        speeds.push(job.sink.speed());
        job.report()
    })?;
    Ok(Job {
        spool: Mutex::new(spool.context(TEMP_FILE_ERROR)?),
        reports,
        ranks,
        speeds,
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
    let mut senders: Vec<Box<dyn Exporter>> = Vec::new();
    if let Some(url) = &options.otlp {
        let given = Given::read(&otlp::environment);
        for signal in Signal::ALL {
            let settings = Settings::read(signal, url.as_deref(), &otlp::environment)?;
            let client = Client::new(
                settings,
                ledger.clone(),
                RetryPolicy::Stored(options.otlp_wait),
            )?;
            senders.push(Box::new(otlp::Sender::new(client, &given)));
        }
    }
    let job = read(options)?;

    let write = |destination: Destination| {
        let (advice, is_trace) = (destination.advice(), destination.format == Format::Jsonl);
        let exporter = destination.exporter(job.earliest, false)?;
        job.give_to(vec![exporter], is_trace)?.context(advice)
    };
    // Side by side, so that neither the file nor the collector waits for the other, or fails with it.
    thread::scope(|scope| {
        let send = || job.give_to(senders, false)?;
        let sending =
            (options.otlp.as_ref()).map(|_| thread::Builder::new().spawn_scoped(scope, send));
        let sending = sending.transpose()?;
        let written = destination.map_or(Ok(()), write);
        let sent = sending.map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
        written.and(sent.unwrap_or(Ok(())))
    })?;
    let rejected = ledger.dropped();
    ensure!(
        rejected == 0,
        "the collector rejected {rejected} of the spans and logs; see its own log"
    );
    Ok(())
}

/// What has been read. Any number of threads can go through it.
struct Job {
    reports: Vec<Report>,
    ranks: Ranks,
    speeds: Vec<Speed>,
    earliest: Time,
    spool: Mutex<SpooledTempFile>,
}

impl Job {
    /// The outer error is the spool's, and the inner one an exporter's.
    fn give_to(&self, mut exporters: Vec<Box<dyn Exporter>>, is_trace: bool) -> Result<Result<()>> {
        (exporters.iter_mut()).for_each(|it| it.take_speeds(&self.speeds));
        let mut roster = Roster::knowing(self.ranks.clone());
        let mut offer = |item: &Item| {
            (exporters.iter_mut().filter(|it| it.wants()(&item.record)))
                .try_for_each(|it| it.take(item))
        };
        let (mut recorded, mut outcome) = (RecordedGaps::default(), Ok(()));
        let records = zstd::Decoder::new(Cursor(&self.spool, 0))?;
        reader::read(records, |record| {
            if outcome.is_ok() {
                recorded.note(&record);
                outcome = offer(&roster.item(record, |_| None));
            }
        })
        .context(TEMP_FILE_ERROR)?;
        let gaps = (self.reports.iter()).flat_map(|it| recorded.others(it, &roster));
        let mut derived = Vec::from_iter(gaps);
        // A trace that held the gaps which are derived from it would have each of them twice.
        derived.retain(|_| !is_trace);
        let findings = self.reports.iter().flat_map(|it| it.findings.clone());
        derived.extend(findings.map(|it| roster.item(Record::Finding(Box::new(it)), |_| None)));
        let outcome = outcome.and_then(|()| derived.iter().try_for_each(offer));
        Ok(outcome.and_then(|()| exporters.iter_mut().try_for_each(|it| it.finish())))
    }
}

/// One reader's position in the spool.
struct Cursor<'a>(&'a Mutex<SpooledTempFile>, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut spool = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        spool.seek(SeekFrom::Start(self.1))?;
        spool.read(buffer).inspect(|count| self.1 += *count as u64)
    }
}

/// The gaps that have a record. A report has others, which the analysis derives.
#[derive(Default)]
struct RecordedGaps(HashSet<(u64, GapKind, Option<u32>)>);

impl RecordedGaps {
    fn note(&mut self, record: &Record) {
        if let Record::Gap(gap) = record {
            self.0.insert((gap.time.0, gap.kind, gap.pid));
        }
        // A gap that is forgotten may be exported twice.
        if self.0.len() > MAX_RECORDED_GAPS {
            let mut times = Vec::from_iter(self.0.iter().map(|(time, ..)| *time));
            let middle = *times.select_nth_unstable(MAX_RECORDED_GAPS / 2).1;
            self.0.retain(|(time, ..)| *time > middle);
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
                roster.derived(Record::Gap(unseen.gap.clone()), Some(&who))
            })
            .collect()
    }
}
