//! Where the records of a live run go: the file, the live view, the analysis and the exports.

use std::{
    io, mem,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{BRIEFLY, Files, Trace, View, files::prune, jobs::LiveJob};
use crate::{
    analysis::{
        Report, Verdict,
        diff::Recording,
        jobs::{Job, Jobs, Weight},
    },
    commands::{
        export::{Live, News},
        top::{Display, Moment},
    },
    host::clock,
    outfile::{Keeper, OutFile},
    output::{
        store::Store,
        terminal::{Stream, status},
    },
    trace::{Record, Time, secrets::Scrubber},
};

/// How long the ready file waits for the trace to have its name, and ibtrace before it says that it waits.
const FILE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Sinks {
    scrubber: Scrubber,
    /// These two are `None` once they cannot be written.
    file: Option<Store>,
    view: Option<View>,
    pub jobs: Jobs<LiveJob>,
    /// Of the reports so far.
    worst: Option<Weight>,
    exports: Option<Live>,
    keeper: Option<Keeper>,
    /// What waits for `begin`.
    unbegun: (Vec<Record>, Vec<OutFile>),
    publishing: Option<JoinHandle<Result<()>>>,
    is_json_on_errors: bool,
    /// Whether a file is the same stream as the report's.
    shares_stream: bool,
    /// For a run that is to be compared. It takes the place of the analysis and of all that is shown.
    pub recording: Option<Recording>,
    /// Whether an output could not take what it was given.
    pub failed: bool,
}

impl Sinks {
    /// Writes the `first` records to the file, so that a full disk is found before the job is touched.
    /// No earlier file is replaced before [`Self::begin`].
    pub fn open(
        options: &Trace,
        files: Files,
        recording: Option<Recording>,
        first: Vec<Record>,
    ) -> Result<Self> {
        let exports = Live::open(&options.exports, files.exports)?;
        let start = |file| Store::start(file, options.ring, options.backlog);
        let mut file = files.trace.map(start).transpose()?;
        if let Some(file) = &mut file {
            file.take(&first)?;
            file.wait(FILE_TIMEOUT);
            file.check()?;
        }
        let view = recording.is_none().then(|| View::open(options));
        Ok(Self {
            scrubber: options.secrets.scrubber(),
            file,
            view: view.transpose()?,
            jobs: Jobs::default(),
            worst: None,
            exports,
            keeper: files.keeper,
            unbegun: (first, files.at_start),
            publishing: None,
            is_json_on_errors: options.json && View::stream(options) == Stream::Error,
            shares_stream: files.include_standard_stream,
            recording,
            failed: false,
        })
    }

    /// The job is being traced, so the files take their names.
    pub fn begin(&mut self) {
        let (first, mut others) = mem::take(&mut self.unbegun);
        let named = self.file.as_ref().map(Store::publish);
        self.exports.iter().for_each(Live::begin);
        if !others.is_empty() {
            let publish = move || {
                // Whoever sees the ready file may look for the trace.
                let _ = named.map(|named| named.recv_timeout(FILE_TIMEOUT));
                others.iter_mut().try_for_each(|file| {
                    (file.publish())
                        .with_context(|| format!("cannot create {}", file.path.display()))
                })
            };
            match thread::Builder::new().spawn(publish) {
                Ok(thread) => self.publishing = Some(thread),
                Err(error) => self.fail(format!("cannot start a thread: {error}")),
            }
        }
        self.show(View::begin);
        self.show_and_analyse(first);
    }

    /// Whether there is no point in tracing on.
    pub fn is_useless(&self) -> bool {
        let is_kept = self.file.is_some() || self.exports.is_some() || self.recording.is_some();
        self.failed || (self.view.is_none() && !is_kept)
    }

    /// Waits for no output.
    pub fn take(&mut self, mut records: Vec<Record>) {
        if !records.is_empty() {
            self.scrubber.scrub_all(&mut records);
            self.store(|file| file.take(&records));
            self.show_and_analyse(records);
        }
    }

    /// When `tick` is to be called at the latest.
    pub fn due(&self) -> Option<Instant> {
        self.view.as_ref().map(|view| view.beat.due)
    }

    /// Called at least once a second. Reports on the jobs that have ended, and tells collectors of
    /// findings and of what no record holds.
    pub fn tick(&mut self, now: Time, oldest_in_flight: Option<Duration>) {
        self.view.iter_mut().for_each(|view| view.tick(now));
        // An output may have failed or caught up since its last record.
        self.store(|file| file.take(&[]));
        self.show_and_analyse(Vec::new());
        if self
            .publishing
            .as_ref()
            .is_some_and(JoinHandle::is_finished)
        {
            self.finish_publishing();
        }
        for job in self.jobs.take_ended(now) {
            if let Some((report, view)) = self.conclude(job).zip(self.view.as_mut()) {
                view.add_early_report(&report);
            }
        }
        let shows_records = self.view.as_ref().is_some_and(View::shows_records);
        let has_collector = self.file.is_some() || self.exports.is_some() || shows_records;
        if has_collector && self.recording.is_none() {
            for id in self.jobs.ids() {
                let news = self.jobs.get_mut(id).map(|job| {
                    let (name, job) = (job.name().map(String::from), &mut job.sink);
                    let derive = || job.analysis.report().of_job(name.as_deref());
                    job.watch.look(Instant::now(), derive)
                });
                self.tell(news.unwrap_or_default());
            }
        }
        if let Some(exports) = &mut self.exports {
            let jobs = self.jobs.ids().into_iter();
            let speeds = jobs.filter_map(|id| Some(self.jobs.get(id)?.sink.analysis.speed()));
            exports.tick(oldest_in_flight, speeds);
        }
    }

    /// Has `top` show the jobs anew, if that is due.
    pub fn refresh(&mut self, moment: impl FnOnce() -> Moment) {
        let Some(View {
            top: Some(top),
            beat,
            ..
        }) = &mut self.view
        else {
            return;
        };
        if beat.has_come() && top.is_live {
            let moment = moment();
            for id in self.jobs.ids() {
                if let Some(job) = self.jobs.get_mut(id) {
                    let name = job.name().map(String::from);
                    (top.meter).add(name.as_deref(), &mut job.sink.analysis, &moment);
                }
            }
            top.refresh(moment.now);
        }
    }

    fn top(&mut self) -> Option<&mut Display> {
        self.view.as_mut()?.top.as_mut()
    }

    /// `top` shows no further interval, and gives the terminal back.
    pub fn stop_refreshing(&mut self) {
        self.top().into_iter().for_each(Display::stop);
    }

    fn tell(&mut self, news: Vec<News>) {
        if let Some(exports) = &self.exports {
            exports.tell(&news);
        }
        self.take(news.into_iter().map(|news| news.record).collect());
    }

    /// Tells what is left to tell of a job, and gives its report if it is worth one.
    fn conclude(&mut self, mut job: Job<LiveJob>) -> Option<Arc<Report>> {
        let recorded = self.recording.as_ref().map(Recording::report);
        let report = recorded.unwrap_or_else(|| job.sink.analysis.report().of_job(job.name()));
        self.tell(job.sink.watch.finish(&report));
        let weight = Some(Weight::of(&report)).filter(|it| *it != Weight::Bystander)?;
        self.worst = self.worst.max(Some(weight));
        if let Some(exports) = &mut self.exports {
            exports.conclude(&report, job.sink.analysis.speed());
        }
        let report = Arc::new(report);
        if let Some(top) = self.top() {
            (top.meter).add_ended(&job.sink.analysis, &report, clock::now());
        }
        Some(report)
    }

    /// Stores the findings that have not been told, and ends the file. Gives the reports that are still due.
    pub fn close_trace(&mut self) -> Vec<Arc<Report>> {
        let jobs = self.jobs.finish(None).into_iter();
        let mut reports = Vec::from_iter(jobs.filter_map(|job| self.conclude(job)));
        if self.worst.is_none() {
            reports.extend(self.conclude(self.jobs.idle_host()));
        }
        self.top().into_iter().for_each(Display::finish);
        self.store(Store::close);
        self.exports.iter_mut().for_each(Live::close);
        reports
    }

    /// A status line, unless standard error is meant to hold nothing but JSON.
    pub fn progress(&self, message: String) {
        if !self.is_json_on_errors {
            status(message);
        }
    }

    /// Shows the reports, and waits for every output. They are the last thing said, unless a file or a
    /// collector would hold them up. Gives the worst verdict of the run.
    pub fn show_reports(&mut self, reports: &[Arc<Report>]) -> Verdict {
        let deadline = Instant::now() + BRIEFLY;
        let is_prompt = self.file.as_ref().is_none_or(|file| file.wait(BRIEFLY))
            && self.exports.as_ref().is_none_or(|it| it.wait(deadline));
        if is_prompt || self.shares_stream {
            self.finish_files();
        }
        if let Some(view) = &mut self.view {
            reports.iter().for_each(|report| view.add_report(report));
        }
        self.finish_files();
        self.show(View::finish);
        self.keeper.iter().for_each(|keeper| prune(keeper, true));
        self.worst.map_or(Verdict::Inconclusive, Weight::verdict)
    }

    fn finish_files(&mut self) {
        self.finish_publishing();
        if let Some(file) = self.file.as_ref().filter(|file| !file.wait(FILE_TIMEOUT)) {
            self.progress(format!(
                "tracing has ended; waiting to write the rest of the trace to {} (press Ctrl-C again to abort)",
                file.path.display()
            ));
            file.wait(Duration::MAX);
        }
        self.store(|file| file.check());
        if let Some(file) = self.file.take().filter(|file| file.skips.total > 0) {
            self.progress(format!(
                "{} fell behind and lacks {} records, as its gaps say; give -o a faster disk, or raise --backlog",
                file.path.display(),
                file.skips.total
            ));
        }
        self.failed |= self.exports.take().is_some_and(|exports| !exports.finish());
    }

    fn finish_publishing(&mut self) {
        if let Some(Ok(Err(error))) = self.publishing.take().map(JoinHandle::join) {
            self.fail(format!("{error:#}"));
        }
    }

    fn fail(&mut self, message: String) {
        status(message);
        self.failed = true;
    }

    fn store(&mut self, write: impl FnOnce(&mut Store) -> Result<()>) {
        if let Some(Err(error)) = self.file.as_mut().map(write) {
            self.file = None;
            self.fail(format!(
                "{error:#}; what was written until now can still be explained"
            ));
        }
    }

    fn show_and_analyse(&mut self, records: Vec<Record>) {
        if let Some(recording) = &mut self.recording {
            for record in records {
                // The job must exist to have its stalls looked at.
                if matches!(record, Record::Header(_)) {
                    self.jobs.feed(record.clone());
                }
                recording.feed(record);
            }
            return;
        }
        self.view.iter_mut().for_each(View::begin_batch);
        for record in records {
            let exported = self.exports.as_ref().map(|_| record.clone());
            match self.view.as_mut().filter(|view| view.wants(&record)) {
                None => self.jobs.feed(record),
                Some(view) if view.shows_records() => {
                    view.add_json(&record);
                    self.jobs.feed(record);
                }
                Some(view) => {
                    // A call can make its process a rank, and an exit ends one.
                    let exiting = if let Record::Exit(exit) = &record {
                        rank_of(&mut self.jobs, exit.pid)
                    } else {
                        None
                    };
                    self.jobs.feed(record.clone());
                    let rank = if let Record::Call(call) = &record {
                        rank_of(&mut self.jobs, call.pid)
                    } else {
                        exiting
                    };
                    let job = record.pid().and_then(|pid| self.jobs.id_of(pid));
                    let job = job.and_then(|id| self.jobs.get(id)?.name());
                    view.add_text(&record, job, rank);
                }
            }
            if let Some((exports, record)) = self.exports.as_mut().zip(exported) {
                exports.add(record, |pid| rank_of(&mut self.jobs, pid));
            }
        }
        if let Some(exports) = &mut self.exports {
            exports.offer();
        }
        self.show(View::end_batch);
    }

    fn show(&mut self, write: impl FnOnce(&mut View) -> io::Result<()>) {
        if let Some(Err(error)) = self.view.as_mut().map(write) {
            self.view = None;
            // A reader that has seen enough, such as `head`, is no error.
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.fail(format!(
                    "cannot write the live view (disk is full or not writable; redirect it elsewhere, or use --quiet): {error}"
                ));
            }
        }
    }
}

fn rank_of(jobs: &mut Jobs<LiveJob>, pid: u32) -> Option<u32> {
    jobs.get_mut(jobs.id_of(pid)?)?.sink.analysis.rank_of(pid)
}
