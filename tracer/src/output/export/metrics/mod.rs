//! Prometheus metrics. No label holds a pid, an address or anything else that grows with time.

mod findings;
mod pinned;
mod ports;
mod series;
pub mod server;
mod speed;

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use findings::Findings;
use ibtrace_collective::verbs::QpState;
use pinned::Pinned;
use ports::Ports;
use series::{Histogram, Page, Series};
use speed::Speeds;

use super::{
    Exporter, Item, Pulse, count, name_of, only_enqueues, queue_pairs::QueuePairs,
    unfinished::Unfinished,
};
use crate::{
    analysis::speed::Speed,
    trace::{Call, Record, Time},
};

const REWRITE_EVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Metrics {
    calls: Series<2>,
    errors: Series<2>,
    durations: Series<1, Histogram>,
    enqueues: Series<1, Histogram>,
    completions: Series<2>,
    connections: Series<1>,
    stalls: Series<1>,
    failed_exits: f64,
    findings: Findings,
    gaps: Series<1>,
    lost_calls: f64,
    states: Series<2>,
    queue_pairs: QueuePairs,
    pinned: Pinned,
    ports: Ports,
    speeds: Speeds,
    unfinished: Unfinished,
    /// The oldest call that was in flight when a trace ended.
    left_in_flight: Duration,
    pulse: Option<Pulse>,
    is_tracing: bool,
    latest: Time,
}

fn seconds(time: Time) -> f64 {
    (time.0 / 1_000_000) as f64 / 1e3
}

impl Metrics {
    pub fn new(is_tracing: bool) -> Self {
        Self {
            is_tracing,
            ..Self::default()
        }
    }

    fn add_call(&mut self, call: &Call) {
        let (name, calls) = (call.name.as_str(), count(call));
        *self.calls.at([&name_of(call.family()), name]) += calls as f64;
        if let Some(error) = call.failure() {
            *self.errors.at([name, &error]) += calls as f64;
        }
        if let Some(nanos) = call.duration_ns {
            let histograms = if only_enqueues(call) {
                &mut self.enqueues
            } else {
                &mut self.durations
            };
            histograms.at([name]).add(nanos, calls);
        }
    }

    fn add(&mut self, item: &Item) {
        self.latest = self.latest.max(item.time);
        self.pinned.follow(item);
        for change in self.queue_pairs.follow(item) {
            let mut add = |state: Option<QpState>, step| {
                if let Some(state) = state {
                    *self.states.at([&change.device, &state.to_string()]) += step;
                }
            };
            add(change.from, -1.0);
            add(change.to, 1.0);
        }
        let held = self.unfinished.follow(item);
        match &item.record {
            Record::Call(call) => self.add_call(call),
            Record::Completion(it) => {
                let device = it.device.as_deref().unwrap_or("unknown");
                *self.completions.at([device, &it.status.name]) += 1.0;
            }
            Record::Connection(it) => {
                if let Some(error) = &it.error {
                    *self.connections.at([&error.name]) += 1.0;
                }
            }
            Record::Counters(it) => self.ports.add(&item.subject.host, it),
            Record::Stall(it) => *self.stalls.at([&it.call.name]) += 1.0,
            Record::Exit(it) if item.subject.rank.is_some() && !it.status.is_success() => {
                self.failed_exits += 1.0;
            }
            Record::Gap(it) => {
                *self.gaps.at([&name_of(it.kind)]) += 1.0;
                self.lost_calls += it.calls.unwrap_or(0) as f64;
            }
            Record::Finding(it) => self.findings.open(it, self.latest),
            Record::Resolved(it) => self.findings.resolve(it),
            // The queue pairs that an earlier trace left stay counted.
            Record::Header(_) => drop((self.queue_pairs.end(|_| true), self.unfinished.rest())),
            Record::End(end) => {
                self.is_tracing = false;
                let calls = held.iter().map(|held| &held.call);
                for call in calls.filter(|call| !call.waits_by_design()) {
                    self.left_in_flight = self.left_in_flight.max(end.time.since(call.time));
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, pulse: &Pulse) {
        self.latest = self.latest.max(pulse.time);
        self.pinned.pulse(pulse);
        self.speeds.update(&pulse.speeds, Some(pulse.time));
        self.pulse = Some(pulse.clone());
    }

    #[rustfmt::skip]
    fn render(&self) -> String {
        let mut page = Page::default();
        let mut version = Series::default();
        *version.at([env!("CARGO_PKG_VERSION")]) = 1.0;
        let in_flight = self.pulse.as_ref().and_then(|pulse| pulse.oldest_in_flight);
        let oldest = in_flight.unwrap_or(self.left_in_flight).as_secs_f64();

        page.many("build_info", ["version"], "The version of ibtrace.", &version);
        page.one("tracing", "1 while ibtrace traces, and 0 if these are the figures of a trace that has ended.", u8::from(self.is_tracing).into());
        page.one("last_update_timestamp_seconds", "The time up to which these figures reach.", seconds(self.latest));
        page.many("calls_total", ["family", "name"], "Traced calls, with those that were folded.", &self.calls);
        page.many("call_errors_total", ["name", "error"], "Failed calls, by errno or the library's own code. Routine answers are none.", &self.errors);
        page.histograms("call_duration_seconds", "How long calls took, other than those that only enqueue.", &self.durations);
        page.histograms("enqueue_duration_seconds", "How long it took to put work on a stream. This is not the time of the collective or the kernel.", &self.enqueues);
        page.many("completion_errors_total", ["device", "status"], "Failed work requests. They are seen only with --data-path.", &self.completions);
        page.many("connection_errors_total", ["error"], "TCP handshakes that failed.", &self.connections);
        page.many("queue_pairs", ["device", "state"], "Queue pairs, by the last state that was seen.", &self.states);
        self.pinned.write(&mut page);
        self.ports.write(&mut page);
        self.speeds.write(&mut page);
        page.one("oldest_call_in_flight_seconds", "The age of the oldest call that has not returned.", oldest);
        page.many("stalls_total", ["name"], "Calls that were in flight for as long as --stall gives.", &self.stalls);
        page.one("failed_exits_total", "Ranks that ended with an error or by a signal.", self.failed_exits);
        self.findings.write(&mut page);
        page.many("gaps_total", ["kind"], "Times that something was not seen.", &self.gaps);
        page.one("lost_calls_total", "Calls that were made and are in no figure here.", self.lost_calls);
        if let Some(pulse) = &self.pulse {
            let mut dropped = Series::default();
            for (export, records) in &pulse.dropped {
                *dropped.at([export]) = *records as f64;
            }
            page.many("export_dropped_records_total", ["export"], "Records that an export lost. The trace has them.", &dropped);
            page.one("cpu_seconds_total", "The CPU time of ibtrace itself, without that of its probes in the job.", pulse.cpu.as_secs_f64());
            page.one("resident_memory_bytes", "The resident memory of ibtrace itself.", pulse.resident_bytes as f64);
        }
        page.0
    }
}

/// Metrics as a text that `write` is given whole: at the end, and in a live run every few seconds.
pub struct Text<F> {
    metrics: Metrics,
    write: F,
    written: Option<Instant>,
}

impl<F: FnMut(&str) -> io::Result<()> + Send> Text<F> {
    pub fn new(metrics: Metrics, write: F) -> Self {
        Self {
            metrics,
            write,
            written: None,
        }
    }
}

impl<F: FnMut(&str) -> io::Result<()> + Send> Exporter for Text<F> {
    fn take(&mut self, item: &Item) -> Result<()> {
        self.metrics.add(item);
        Ok(())
    }

    fn pulse(&mut self, pulse: &Pulse) {
        self.metrics.note(pulse);
    }

    fn take_speeds(&mut self, speeds: &[Speed]) {
        self.metrics.speeds.update(speeds, None);
    }

    fn flush(&mut self) -> Result<()> {
        let is_due = self.written.is_none_or(|it| it.elapsed() >= REWRITE_EVERY);
        if self.metrics.is_tracing && is_due {
            self.written = Some(Instant::now());
            // A disk that is full for a while must not end a daemon's metrics. The file's own time
            // stamp shows the lapse, and the last attempt reports it.
            let _ = self.finish();
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok((self.write)(&self.metrics.render())?)
    }
}
