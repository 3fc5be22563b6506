//! What a live run shows: its records, as text or JSON, and then the report.

use std::{io, mem, time::Duration};

use super::{Trace, beat::Beat};
use crate::{
    analysis::{Report, words::counted},
    commands::top::Display,
    host::clock,
    output::{
        export::json::write_line,
        live, report,
        skips::Skips,
        spool::{Room, Spool},
        steady::Steady,
        terminal::{self, Painter, Stream, UNSURE},
    },
    trace::{Record, Time},
};

const SUMMARY_EVERY: Duration = Duration::from_secs(1);

pub struct View {
    stream: Stream,
    spool: Spool<Stream>,
    painter: Painter,
    json: bool,
    quiet: bool,
    failures_only: bool,
    /// As it was when this batch began.
    room: Room,
    lines: Vec<u8>,
    skips: Skips,
    /// `None` where each call is shown.
    steady: Option<Steady>,
    pub beat: Beat,
    pub top: Option<Display>,
}

impl View {
    pub fn open(options: &Trace) -> io::Result<Self> {
        let stream = Self::stream(options);
        let spool = stream.spool(Self::backlog(options, stream))?;
        Ok(Self {
            stream,
            top: (options.top).map(|form| Display::new(form, spool.clone())),
            spool,
            painter: stream.painter(),
            json: options.json,
            quiet: options.quiet,
            failures_only: options.failures,
            room: Room::Everything,
            lines: Vec::new(),
            skips: Skips::default(),
            steady: (!options.verbose).then(Steady::default),
            beat: Beat::new(options.top.map_or(SUMMARY_EVERY, |form| form.interval)),
        })
    }

    /// A command keeps standard output for itself.
    pub fn stream(options: &Trace) -> Stream {
        if options.job.is_empty() {
            Stream::Output
        } else {
            Stream::Error
        }
    }

    /// Someone who watches a terminal is better served by what happens now than by every line.
    pub fn backlog(options: &Trace, stream: Stream) -> usize {
        const FOR_A_PERSON: usize = 128 << 10;
        if stream.is_terminal() && !options.json {
            options.backlog.min(FOR_A_PERSON)
        } else {
            options.backlog
        }
    }

    /// The probes are live.
    pub fn begin(&mut self) -> io::Result<()> {
        self.beat.restart();
        self.top.as_mut().map_or(Ok(()), Display::begin)
    }

    /// Whether the stream holds nothing but JSON Lines, so that reports go to standard error.
    fn is_json_lines(&self) -> bool {
        self.shows_records() || (self.json && self.top.is_some())
    }

    pub fn wants(&self, record: &Record) -> bool {
        !(self.quiet || self.failures_only && live::is_uneventful(record))
    }

    pub fn shows_records(&self) -> bool {
        self.json && !self.quiet
    }

    pub fn begin_batch(&mut self) {
        self.room = self.spool.room();
    }

    pub fn add_json(&mut self, record: &Record) {
        if self.skips.admit(record, self.room) {
            self.state_loss();
            let _ = write_line(&mut self.lines, record);
        }
    }

    /// `job` and `rank` are those of the record's process.
    pub fn add_text(&mut self, record: &Record, job: Option<&str>, rank: Option<u32>) {
        if let Some(steady) = &mut self.steady {
            match record {
                _ if steady.fold(record, job, rank) => return,
                Record::Exit(exit) if steady.holds(exit.pid) => self.summarise(exit.time),
                Record::End(end) => {
                    self.room = Room::Everything;
                    self.summarise(end.time);
                }
                _ => {}
            }
        }
        // A reading has hundreds of these, and the report has its gist.
        if !matches!(
            record,
            Record::Thread(_) | Record::Socket(_) | Record::Communicator(_)
        ) && let Some(line) = live::line(record, rank, self.painter)
            && self.skips.admit(record, self.room)
        {
            self.state_loss();
            self.lines.extend(line.bytes());
        }
    }

    /// The view has had the records of all that happened until `now`.
    pub fn tick(&mut self, now: Time) {
        if self.top.is_none() && self.beat.has_come() {
            self.begin_batch();
            self.summarise(now);
        }
    }

    /// While the reader is behind, the counts grow instead.
    fn summarise(&mut self, now: Time) {
        if let Some(steady) = (self.steady.as_mut()).filter(|_| self.room == Room::Everything) {
            let lines = steady.take_lines(now, self.painter);
            self.lines.extend(lines.bytes());
        }
    }

    fn state_loss(&mut self) {
        if self.json {
            if let Some(gap) = self.skips.take_gap(clock::now) {
                let _ = write_line(&mut self.lines, &gap);
            }
        } else if let Some(count) = self.skips.take_count() {
            let notice = format!(
                "--- skipped {} here, because this view fell behind; the report and the trace do not depend on it ---",
                counted(count, "line")
            );
            let notice = self.painter.paint(UNSURE, notice) + "\n";
            self.lines.extend(notice.bytes());
        }
    }

    /// Never waits. An error may be that of earlier lines.
    pub fn end_batch(&mut self) -> io::Result<()> {
        if self.room == Room::Everything {
            self.state_loss();
        }
        self.spool.push(&mem::take(&mut self.lines));
        self.spool.check()
    }

    /// A reader that has stopped must not make the reports of job after job pile up.
    pub fn add_early_report(&mut self, report: &Report) {
        let is_full = |spool: &Spool<Stream>| spool.room() == Room::Nothing;
        let errors = self.is_json_lines().then(|| Stream::Error.spool(0).ok());
        if is_full(errors.flatten().as_ref().unwrap_or(&self.spool)) {
            let job = report.job.as_deref().unwrap_or_default();
            return terminal::status(format!(
                "skipped the report on {job}, because the output fell behind"
            ));
        }
        self.add_report(report);
    }

    /// A last report is never left out, however far behind the reader is.
    pub fn add_report(&mut self, report: &Report) {
        self.state_loss();
        let text = match (self.json, self.quiet) {
            _ if self.is_json_lines() => {
                if self.stream == Stream::Output {
                    terminal::write_error(&report::render(report, Stream::Error.painter()));
                }
                String::new()
            }
            (true, _) => serde_json::to_string(report).unwrap_or_default() + "\n",
            (false, true) if report.job.is_some() => report::render(report, self.painter) + "\n",
            (false, true) => report::render(report, self.painter),
            (false, false) => format!("\n{}", report::render(report, self.painter)),
        };
        self.lines.extend(text.bytes());
        self.spool.push(&mem::take(&mut self.lines));
    }

    /// Waits for the reader, for as long as it takes.
    pub fn finish(&mut self) -> io::Result<()> {
        self.spool.wait(Duration::MAX);
        self.spool.check()
    }
}
