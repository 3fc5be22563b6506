//! `ibtrace -- COMMAND`, and the tracing of running processes.

mod beat;
mod choices;
mod files;
mod jobs;
mod options;
mod signals;
mod sinks;
mod stalls;
mod view;

use std::{ffi::OsStr, time::Duration};

use anyhow::{Context, Result};
pub use choices::find_process;
pub use files::Files;
use jobs::Patrol;
pub use options::{Trace, stall};
pub use signals::Signals;
use sinks::Sinks;
use tokio::{sync::oneshot, time};
use view::View;

use super::{exit, top::Moment};
use crate::{
    analysis::{
        Verdict,
        diff::{Recording, Run},
        words::bytes,
    },
    capture::{self, Capture, Loaded, Target, launch::Job},
    host::{self, clock, invoker::Invoker, limits::Limits, rdma},
    output::terminal::{ProbeLog, Stream, status, wait_for_errors},
    trace::{End, Ending, FORMAT, Header, Mode, Record, Status, Time},
};

/// How long the command's descendants are followed after it has ended.
const STRAGGLERS: Duration = Duration::from_secs(2);
/// How long an attach goes on for readings that have begun. Each has a limit of its own.
const LAST_READING: Duration = stalls::ONLY_READING.saturating_add(Duration::from_secs(10));
/// How long an output is waited for where that only keeps things in order.
const BRIEFLY: Duration = Duration::from_secs(1);

/// What a command inherits. It is taken before ibtrace changes any of it for its own sake.
#[derive(Clone)]
pub struct Origin {
    user: Option<Invoker>,
    limits: Limits,
}

impl Origin {
    pub fn find(as_root: bool) -> Self {
        Self {
            user: Invoker::find().filter(|_| !as_root),
            limits: Limits::of(std::process::id()),
        }
    }

    /// The command's `PATH`, unless it is ibtrace's own.
    pub fn search_path(&self) -> Option<&OsStr> {
        Some(self.user.as_ref()?.environment.get(OsStr::new("PATH"))?)
    }

    /// Says as whom `what` will run, unless that is ibtrace's own user.
    pub fn announce(&self, what: &str) {
        let Some(user) = &self.user else {
            return;
        };
        let memlock = user
            .limits
            .memlock()
            .map_or_else(|| "unlimited".into(), bytes);
        let caveat = if user.restored {
            ""
        } else {
            "; sudo's process was not found, so the limits and variables are ibtrace's own"
        };
        status(format!(
            "running {what} as {} (locked memory: {memlock}){caveat}",
            user.name
        ));
    }
}

pub fn run(options: &Trace) -> Result<u8> {
    let (target, probing) = (choices::target(options)?, choices::probing(options)?);
    capture::check_permission()?;
    let shortfall = target.as_ref().map(capture::check_reach).transpose()?;
    let origin = target.is_none().then(|| Origin::find(options.as_root));
    // While Ctrl-C can still end the wait for a FIFO's reader.
    let files = Files::open(options, target.as_ref(), origin.as_ref())?;
    let signals = Signals::hold()?;
    spool_status(options)?;
    shortfall.into_iter().flatten().for_each(status);
    in_runtime(async {
        let (loaded, mut sinks) = begin(options, &probing, files, None)?;
        if let Some(target) = target {
            return attach(options, loaded, sinks, signals, target).await;
        }
        let origin = origin.context("there is neither a process nor a command to trace")?;
        if !options.json {
            origin.announce("the command");
        }
        let ended = launch(options, loaded, &mut sinks, signals, origin).await?;
        Ok(ended
            .filter(|_| !sinks.failed)
            .map_or(exit::failure(true), Status::shell_code))
    })
}

/// From here on no thread waits for standard error. The signals must be held already.
pub fn spool_status(options: &Trace) -> Result<()> {
    Stream::Error.spool(View::backlog(options, Stream::Error))?;
    Ok(())
}

/// Before ibtrace exits: waits until standard error has taken all that was spooled for it.
pub fn wait_for_status() {
    if !wait_for_errors(BRIEFLY) {
        signals::release();
        wait_for_errors(Duration::MAX);
    }
}

/// Traces the command of `options` and shows nothing, for a comparison.
pub fn record(options: &Trace, files: Files, origin: Origin, signals: Signals) -> Result<Run> {
    let probing = choices::probing(options)?;
    in_runtime(async {
        let (loaded, mut sinks) = begin(options, &probing, files, Some(Recording::default()))?;
        launch(options, loaded, &mut sinks, signals, origin).await?;
        Ok(sinks.recording.unwrap_or_default().finish())
    })
}

fn in_runtime<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build()?.block_on(work)
}

/// Loads the probes, and begins a trace that has no name yet.
fn begin(
    options: &Trace,
    probing: &capture::Options,
    files: Files,
    recording: Option<Recording>,
) -> Result<(Loaded, Sinks)> {
    let loaded = Loaded::new(probing, ProbeLog)?;
    let mode = if options.job.is_empty() {
        Mode::Attach
    } else {
        Mode::Launch
    };
    let mut first = header(mode, options.data_path);
    if let Record::Header(header) = &mut first {
        header.stall_ns = Some(options.stall.as_nanos().try_into().unwrap_or(u64::MAX));
        header.whole_host = options.all;
        header.keep = files.keeper.as_ref().map(|keeper| keeper.mark.clone());
    }
    let first = [first]
        .into_iter()
        .chain(choices::filter_gap(options, probing));
    let sinks = Sinks::open(options, files, recording, first.collect())?;
    Ok((loaded, sinks))
}

pub fn header(mode: Mode, data_path: bool) -> Record {
    let (host, kernel) = host::identity();
    Record::Header(Header {
        format: FORMAT,
        time: clock::now(),
        ibtrace: env!("CARGO_PKG_VERSION").into(),
        host,
        kernel,
        mode,
        rdma_devices: rdma::devices(),
        data_path,
        stall_ns: None,
        whole_host: false,
        keep: None,
    })
}

async fn attach(
    options: &Trace,
    loaded: Loaded,
    mut sinks: Sinks,
    signals: Signals,
    target: Target,
) -> Result<u8> {
    wait_for_errors(BRIEFLY);
    let mut tracing = Tracing::begin(options, loaded.attach(target)?, &mut sinks);
    if !options.json && options.top.is_none() {
        let job = if options.all { "each" } else { "the" };
        status(format!(
            "tracing; the report follows when {job} job ends, or on Ctrl-C"
        ));
    }
    let mut stop = signals.stop_request()?;
    let outcome = tracing.follow(options.duration, &mut stop, true).await;
    tracing.sinks.stop_refreshing();
    tracing.finish_reading().await;
    let verdict = tracing.conclude(outcome.err().unwrap_or(Ending::Signal), None, None);
    Ok(if sinks.failed {
        exit::failure(false)
    } else {
        exit::of(verdict)
    })
}

/// Gives the command's status, once it has ended.
async fn launch(
    options: &Trace,
    loaded: Loaded,
    sinks: &mut Sinks,
    signals: Signals,
    origin: Origin,
) -> Result<Option<Status>> {
    let job = Job {
        command: options.job.clone(),
        user: origin.user,
        limits: origin.limits,
        signal_mask: signals.original_mask,
    };
    // What ibtrace has said comes before the job's own lines.
    wait_for_errors(BRIEFLY);
    let (child, (capture, watch)) = loaded.launch(job)?;
    let mut tracing = Tracing::begin(options, capture, sinks);
    let stop_requested = signals.stop_requested.clone();
    let mut ended = signals.supervise(child, watch)?;
    let outcome = tracing.follow(options.duration, &mut ended, false).await;
    if outcome.is_ok() {
        let (_never, mut pending) = oneshot::channel();
        let _ = tracing.follow(Some(STRAGGLERS), &mut pending, true).await;
    }
    let reason = outcome.err().unwrap_or(Ending::JobExited);
    tracing.conclude(
        reason,
        outcome.ok().flatten(),
        stop_requested.get().copied(),
    );

    Ok(match outcome {
        Ok(status) => status,
        Err(_) => ended.await.ok().flatten(),
    })
}

/// A job whose probes are live.
struct Tracing<'a> {
    capture: Capture,
    sinks: &'a mut Sinks,
    patrol: Patrol,
}

impl<'a> Tracing<'a> {
    fn begin(options: &Trace, mut capture: Capture, sinks: &'a mut Sinks) -> Self {
        if options.top.is_some() {
            capture.watch_closely();
        }
        sinks.begin();
        Self {
            capture,
            sinks,
            patrol: Patrol::new(options.stall),
        }
    }

    /// However short an attach is, it holds the reading that a silent job has brought about.
    async fn finish_reading(&mut self) {
        let (_never, mut pending) = oneshot::channel();
        let deadline = time::Instant::now() + LAST_READING;
        while self.patrol.is_worth_waiting_for() && time::Instant::now() < deadline {
            let outcome = self.follow(Some(BRIEFLY / 20), &mut pending, true).await;
            if outcome != Err(Ending::Duration) {
                return;
            }
        }
    }

    /// Ends the trace, removes the probes and shows the report, in that order.
    fn conclude(
        self,
        reason: Ending,
        command: Option<Status>,
        stop_requested: Option<Time>,
    ) -> Verdict {
        let Self { capture, sinks, .. } = self;
        let detaching = capture.stop(command.is_some(), |records| sinks.take(records));
        sinks.take(vec![Record::End(End {
            time: detaching.since,
            reason,
            command,
            stop_requested,
        })]);
        let reports = sinks.close_trace();
        detaching.finish(|left| sinks.progress(format!("recording has stopped; {left} probes are left to remove, and the kernel takes its time over each")));
        sinks.show_reports(&reports)
    }

    /// Moves records to the sinks until `awaited` resolves, which gives `Ok`, or tracing must end for
    /// another reason. With `self_ending`, those include the job's end and outputs that have failed.
    async fn follow(
        &mut self,
        limit: Option<Duration>,
        awaited: &mut oneshot::Receiver<Option<Status>>,
        self_ending: bool,
    ) -> Result<Option<Status>, Ending> {
        let (capture, sinks, patrol) = (&mut self.capture, &mut *self.sinks, &mut self.patrol);
        let deadline = time::sleep(limit.unwrap_or(Duration::MAX));
        let tick = time::sleep_until(patrol.due);
        tokio::pin!(deadline, tick);
        loop {
            if self_ending && capture.job_gone() {
                return Err(Ending::JobExited);
            }
            if self_ending && sinks.is_useless() {
                return Err(Ending::OutputFailed);
            }
            tokio::select! {
                biased;
                outcome = &mut *awaited => return Ok(outcome.ok().flatten()),
                () = &mut deadline => return Err(Ending::Duration),
                () = &mut tick => {
                    let now = capture.catch_up(|records| sinks.take(records));
                    patrol.tick(capture, sinks, now);
                    sinks.tick(now, capture.oldest_in_flight(now));
                    sinks.refresh(|| Moment {
                        now,
                        in_flight: capture.in_flight(),
                        ports_read: capture.ports_read(),
                    });
                    let due = sinks.due().map_or(patrol.due, |due| patrol.due.min(due.into()));
                    tick.as_mut().reset(due);
                }
                records = capture.next() => sinks.take(records),
            }
        }
    }
}
