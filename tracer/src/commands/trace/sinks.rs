//! Where the records of a live run go: the file, the live view, the analysis and the exports.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    analysis::{Analysis, Report, diff::Recording},
    cli::Trace,
    commands::export::{Live, News, Watch},
    host,
    output::{
        export::json::write_line,
        live, report,
        ring::Store,
        terminal::{Painter, Stream, status},
    },
    trace::{Record, secrets::Scrubber},
};

pub struct Sinks {
    scrubber: Scrubber,
    file: Option<Store>,
    /// `None` once it cannot be written.
    stream: Option<Stream>,
    painter: Painter,
    json: bool,
    quiet: bool,
    failures_only: bool,
    analysis: Analysis,
    exports: Option<Live>,
    watch: Watch,
    /// For a run that is to be compared. It takes the place of the analysis and of all that is shown.
    pub recording: Option<Recording>,
    /// Whether an output could not take what it was given.
    pub failed: bool,
}

impl Sinks {
    pub fn open(options: &Trace) -> Result<Self> {
        // A command keeps standard output for itself.
        let stream = if options.job.is_empty() {
            Stream::Output
        } else {
            Stream::Error
        };
        // First, so that a port that is taken or a wrong URL leaves an earlier trace alone.
        let exports = Live::open(options)?;
        let file = options.output.as_ref().map(|path| {
            Store::create(
                &expand(path, &host::identity().0, std::process::id()),
                options.access,
                options.ring,
            )
        });
        Ok(Self {
            scrubber: options.secrets.scrubber(),
            file: file.transpose()?,
            stream: Some(stream),
            painter: stream.painter(),
            json: options.json,
            quiet: options.quiet,
            failures_only: options.failures,
            analysis: Analysis::default(),
            exports,
            watch: Watch::default(),
            recording: None,
            failed: false,
        })
    }

    /// Writes the header to the file at once, so that a full disk is found before the job is touched.
    pub fn begin(&mut self, header: Record) -> Result<()> {
        if let Some(file) = &mut self.file {
            file.write(&header)?;
            file.flush()?;
        }
        self.show_and_analyse(vec![header]);
        Ok(())
    }

    /// Whether there is no point in tracing on.
    pub fn is_useless(&self) -> bool {
        let is_kept = self.file.is_some() || self.exports.is_some() || self.recording.is_some();
        self.failed || (self.stream.is_none() && !is_kept)
    }

    pub fn take(&mut self, mut records: Vec<Record>) {
        if !records.is_empty() {
            self.scrubber.scrub_all(&mut records);
            self.store(|file| {
                records
                    .iter()
                    .try_for_each(|record| file.write(record))
                    .and_then(|()| file.flush())
            });
            self.show_and_analyse(records);
        }
    }

    pub fn analysis(&self) -> &Analysis {
        &self.analysis
    }

    /// The report on the records so far.
    pub fn report(&self) -> Report {
        let recorded = self.recording.as_ref().map(Recording::report);
        recorded.unwrap_or_else(|| self.analysis.report())
    }

    /// Called at least once a second. Tells collectors of findings, and of what no record holds.
    pub fn tick(&mut self, oldest_in_flight: Option<Duration>) {
        let has_collector =
            self.file.is_some() || self.exports.is_some() || (self.json && !self.quiet);
        if has_collector && self.recording.is_none() {
            let news = self.watch.look(Instant::now(), || self.analysis.report());
            self.tell(news);
        }
        if let Some(exports) = &mut self.exports {
            exports.tick(oldest_in_flight);
        }
    }

    fn tell(&mut self, news: Vec<News>) {
        if let Some(exports) = &self.exports {
            exports.tell(&news);
        }
        let record = |news: News| Record::Finding(Box::new(news.finding));
        self.take(news.into_iter().map(record).collect());
    }

    /// Stores the findings that have not been told, and ends the file.
    pub fn close_trace(&mut self) -> Report {
        let report = self.report();
        let news = self.watch.tell(&report.findings);
        self.tell(news);
        self.store(Store::finish);
        if let Some(exports) = &mut self.exports {
            exports.close(&report);
        }
        report
    }

    /// A status line, unless standard error is meant to hold nothing but JSON.
    pub fn progress(&self, message: String) {
        if !(self.json && self.stream == Some(Stream::Error)) {
            status(message);
        }
    }

    /// Waits for the exports first, so that the report is the last thing said.
    pub fn show_report(&mut self, report: &Report) {
        self.failed |= self.exports.take().is_some_and(|exports| !exports.finish());
        match (self.json, self.quiet) {
            _ if self.recording.is_some() => {}
            (true, true) => {
                self.show((serde_json::to_string(report).unwrap_or_default() + "\n").as_bytes())
            }
            (true, false) if self.stream == Some(Stream::Error) => {}
            // Standard output holds nothing but records.
            (true, false) => drop(
                Stream::Error.write(report::render(report, Stream::Error.painter()).as_bytes()),
            ),
            (false, quiet) => self.show(
                format!(
                    "{}{}",
                    if quiet { "" } else { "\n" },
                    report::render(report, self.painter)
                )
                .as_bytes(),
            ),
        }
    }

    fn store(&mut self, write: impl FnOnce(&mut Store) -> Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(write) {
            status(format!(
                "{error:#}; what was written until now can still be explained"
            ));
            (self.file, self.failed) = (None, true);
        }
    }

    fn show_and_analyse(&mut self, records: Vec<Record>) {
        if let Some(recording) = &mut self.recording {
            return records
                .into_iter()
                .for_each(|record| recording.feed(record));
        }
        let mut lines = Vec::new();
        for record in records {
            self.watch.note(&record);
            let exported = self.exports.as_ref().map(|_| record.clone());
            if self.quiet
                || self.stream.is_none()
                || (self.failures_only && live::is_uneventful(&record))
            {
                self.analysis.feed(record);
            } else if self.json {
                let _ = write_line(&mut lines, &record);
                self.analysis.feed(record);
            } else {
                // A call can make its process a rank, and an exit ends one.
                let exiting = if let Record::Exit(exit) = &record {
                    self.analysis.rank_of(exit.pid)
                } else {
                    None
                };
                self.analysis.feed(record.clone());
                let rank = if let Record::Call(call) = &record {
                    self.analysis.rank_of(call.pid)
                } else {
                    exiting
                };
                lines.extend(
                    live::line(&record, rank, self.painter)
                        // A reading has hundreds of these, and the report has its gist.
                        .filter(|_| !matches!(record, Record::Thread(_) | Record::Socket(_)))
                        .unwrap_or_default()
                        .bytes(),
                );
            }
            if let Some((exports, record)) = self.exports.as_mut().zip(exported) {
                exports.add(record, |pid| self.analysis.rank_of(pid));
            }
        }
        if let Some(exports) = &mut self.exports {
            exports.offer();
        }
        self.show(&lines);
    }

    fn show(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self.stream.map(|stream| stream.write(bytes)) {
            self.stream = None;
            // A reader that has seen enough, such as `head`, is no error.
            if error.kind() != io::ErrorKind::BrokenPipe {
                status(format!(
                    "cannot write the live view (send it to a place that has room, or use --quiet): {error}"
                ));
                self.failed = true;
            }
        }
    }
}

/// Replaces `%h`, `%p` and `%%`.
pub fn expand(template: &Path, host: &str, pid: u32) -> PathBuf {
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
