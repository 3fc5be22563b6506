//! `ibtrace -- COMMAND`, and the tracing of running processes.

mod choices;
mod signals;
mod sinks;
mod stalls;

use std::time::Duration;

use anyhow::{Context, Result};
pub use choices::find_process;
pub use signals::Signals;
use sinks::Sinks;
pub use sinks::expand;
use stalls::Stalls;
use tokio::{sync::oneshot, time};

use super::exit;
use crate::{
    analysis::{
        Verdict,
        diff::{Recording, Run},
        words::bytes,
    },
    capture::{self, Capture, Loaded, Target, launch::Job},
    cli::Trace,
    host::{
        self, clock,
        invoker::{Invoker, Limits},
        rdma,
    },
    output::terminal::{ProbeLog, status},
    trace::{End, Ending, FORMAT, Header, Mode, Record, Status},
};

/// How long the command's descendants are followed after it has ended.
const STRAGGLERS: Duration = Duration::from_secs(2);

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
    if let Some(Some(shortfall)) = target.as_ref().map(capture::check_reach).transpose()? {
        status(shortfall);
    }
    let origin = target.is_none().then(|| Origin::find(options.as_root));
    let signals = Signals::hold()?;
    in_runtime(async {
        let (loaded, mut sinks) = begin(options, &probing, None)?;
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

/// Traces the command of `options` and shows nothing, for a comparison.
pub fn record(options: &Trace, origin: Origin, signals: Signals) -> Result<Run> {
    let probing = choices::probing(options)?;
    in_runtime(async {
        let (loaded, mut sinks) = begin(options, &probing, Some(Recording::default()))?;
        launch(options, loaded, &mut sinks, signals, origin).await?;
        Ok(sinks.recording.unwrap_or_default().finish())
    })
}

fn in_runtime<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build()?.block_on(work)
}

/// Loads the probes, and starts the trace.
fn begin(
    options: &Trace,
    probing: &capture::Options,
    recording: Option<Recording>,
) -> Result<(Loaded, Sinks)> {
    let loaded = Loaded::new(probing, ProbeLog)?;
    // Only now, so that a run that cannot start leaves an earlier trace alone.
    let mut sinks = Sinks::open(options)?;
    sinks.recording = recording;
    let mode = if options.job.is_empty() {
        Mode::Attach
    } else {
        Mode::Launch
    };
    let mut first = header(mode, options.data_path);
    if let Record::Header(header) = &mut first {
        header.stall_ns = Some(options.stall.as_nanos().try_into().unwrap_or(u64::MAX));
    }
    sinks.begin(first)?;
    sinks.take(choices::filter_gap(options, probing).into_iter().collect());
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
    })
}

fn announce_ready(options: &Trace) -> Result<()> {
    let Some(path) = &options.ready_file else {
        return Ok(());
    };
    options.access.create(path).map(drop).with_context(|| {
        format!(
            "cannot create {} (give --ready-file a writable place)",
            path.display()
        )
    })
}

async fn attach(
    options: &Trace,
    loaded: Loaded,
    mut sinks: Sinks,
    signals: Signals,
    target: Target,
) -> Result<u8> {
    let mut capture = loaded.attach(target)?;
    announce_ready(options)?;
    if !options.json {
        status("tracing; the report follows when the job ends, or on Ctrl-C");
    }
    let reason = match follow(
        &mut capture,
        &mut sinks,
        &mut Stalls::new(options.stall),
        options.duration,
        &mut signals.stop_request()?,
        true,
    )
    .await
    {
        Ok(_) => Ending::Signal,
        Err(reason) => reason,
    };
    let verdict = conclude(capture, &mut sinks, reason, None);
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
    let (child, (mut capture, watch)) = loaded.launch(job, || announce_ready(options))?;
    let mut ended = signals.supervise(child, watch)?;

    let stalls = &mut Stalls::new(options.stall);
    let outcome = follow(
        &mut capture,
        sinks,
        stalls,
        options.duration,
        &mut ended,
        false,
    )
    .await;
    if outcome.is_ok() {
        let (_never, mut pending) = oneshot::channel();
        let _ = follow(
            &mut capture,
            sinks,
            stalls,
            Some(STRAGGLERS),
            &mut pending,
            true,
        )
        .await;
    }
    conclude(
        capture,
        sinks,
        outcome.err().unwrap_or(Ending::JobExited),
        outcome.ok().flatten(),
    );

    Ok(match outcome {
        Ok(status) => status,
        Err(_) => ended.await.ok().flatten(),
    })
}

/// Ends the trace, removes the probes and shows the report, in that order.
fn conclude(
    capture: Capture,
    sinks: &mut Sinks,
    reason: Ending,
    command: Option<Status>,
) -> Verdict {
    let detaching = capture.stop(command.is_some(), |records| sinks.take(records));
    sinks.take(vec![Record::End(End {
        time: detaching.since,
        reason,
        command,
    })]);
    let report = sinks.close_trace();
    detaching.finish(|left| sinks.progress(format!("recording has stopped; {left} probes are left to remove, and the kernel takes its time over each")));
    sinks.show_report(&report);
    report.verdict
}

/// Moves records to the sinks until `awaited` resolves, which gives `Ok`, or tracing must end for
/// another reason. With `self_ending`, those include the job's end and outputs that have failed.
async fn follow(
    capture: &mut Capture,
    sinks: &mut Sinks,
    stalls: &mut Stalls,
    limit: Option<Duration>,
    awaited: &mut oneshot::Receiver<Option<Status>>,
    self_ending: bool,
) -> Result<Option<Status>, Ending> {
    let deadline = time::sleep(limit.unwrap_or(Duration::MAX));
    let tick = time::sleep_until(stalls.due);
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
                stalls.tick(capture, sinks, now);
                sinks.tick(capture.oldest_in_flight(now));
                tick.as_mut().reset(stalls.due);
            }
            records = capture.next() => sinks.take(records),
        }
    }
}
