//! The exports of a live run. None of them can make the tracer wait before tracing has ended.

use std::{
    collections::BTreeMap,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::time::ClockId;

use super::{Destination, Format, News, RecordedGaps, Target};
use crate::{
    analysis::{Report, speed::Speed},
    commands::args::duration,
    commands::expanded,
    host::{clock, process::Status},
    outfile::{Access, Outputs},
    output::{
        export::{
            Exporter, Item, Pulse, Roster,
            metrics::server::{self, Server},
            otlp::{self, Client, Given, RetryPolicy, Settings, Signal},
            queue::{CAPACITY, Ledger, Worker},
        },
        terminal::status,
    },
    trace::{Gap, GapKind, Record, Time},
};

const HEADING: &str = "Exports";
/// How long a file may take over what is queued for it when tracing ends.
const FILE_TIMEOUT: Duration = Duration::from_secs(120);
/// Of how many processes the pinned memory is read each second.
const MAX_READINGS: usize = 256;

#[derive(clap::Args)]
pub struct LiveOptions {
    /// Serve Prometheus metrics at /metrics; a bare port listens on loopback
    #[arg(long, value_name = "ADDR", value_parser = server::address, help_heading = HEADING)]
    metrics: Option<SocketAddr>,
    /// Keep the metrics in this file, for the node exporter's textfile collector
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    metrics_file: Option<PathBuf>,
    /// Send spans and logs to an OpenTelemetry collector, over OTLP/HTTP [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL", help_heading = HEADING)]
    otlp: Option<Option<String>>,
    /// How long to wait for the collector once tracing has ended
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "5s", help_heading = HEADING)]
    otlp_wait: Duration,
    /// Also write the records as jsonl, chrome, otlp, prometheus or parquet; may be repeated
    #[arg(long, value_name = "FORMAT=FILE", value_parser = Target::parse, help_heading = HEADING)]
    export: Vec<Target>,
}

impl LiveOptions {
    pub fn open_files(&self, outputs: &mut Outputs, access: Access) -> Result<Vec<Destination>> {
        let exports = (self.export.iter()).map(|it| ("--export", it.format, &it.path));
        let metrics =
            (self.metrics_file.iter()).map(|it| ("--metrics-file", Format::Prometheus, it));
        let open = |(option, format, path): (_, _, &PathBuf)| {
            // `--mode` of a live run is meant for its trace.
            let mode = access.mode.filter(|_| format != Format::Prometheus);
            Destination::open(outputs, option, format, &expanded(path), Access { mode })
        };
        exports.chain(metrics).map(open).collect()
    }
}

enum Kind {
    File(Target),
    Server,
    Collector(Signal),
}

struct Outlet {
    kind: Kind,
    worker: Worker,
}

impl Outlet {
    fn name(&self) -> &'static str {
        match &self.kind {
            Kind::File(target) => target.format.name(),
            Kind::Server => "metrics",
            Kind::Collector(_) => "otlp",
        }
    }

    fn writes(&self, formats: &[Format]) -> bool {
        matches!(&self.kind, Kind::File(target) if formats.contains(&target.format))
    }

    /// Whether it is read only once it is whole, so that it takes the findings of the final report.
    fn is_document(&self) -> bool {
        self.writes(&[Format::Chrome, Format::Parquet])
    }
}

pub struct Live {
    outlets: Vec<Outlet>,
    roster: Roster,
    /// Those that have not been offered yet.
    items: Vec<Arc<Item>>,
    recorded: RecordedGaps,
    /// For each outlet: how many of its dropped records it has been told of.
    reported: Vec<u64>,
    otlp_wait: Duration,
    /// Of the jobs that have ended since the last pulse.
    ended: Vec<Speed>,
}

impl Live {
    /// `None` if no export is asked for.
    pub fn open(options: &LiveOptions, files: Vec<Destination>) -> Result<Option<Self>> {
        let mut outlets = Vec::new();
        let mut start = |kind, exporter: Box<dyn Exporter>, capacity, ledger, advice| {
            Worker::start(exporter, capacity, ledger, advice)
                .map(|worker| outlets.push(Outlet { kind, worker }))
        };
        let stopped = || "an export has stopped".to_owned();
        if let Some(url) = &options.otlp {
            let given = Given::read(&otlp::environment);
            for signal in Signal::ALL {
                let settings = Settings::read(signal, url.as_deref(), &otlp::environment)?;
                let (capacity, ledger) = (settings.queue, Arc::new(Ledger::default()));
                let client = Client::new(settings, ledger.clone(), RetryPolicy::Live)?;
                let sender = Box::new(otlp::Sender::new(client, &given));
                start(Kind::Collector(signal), sender, capacity, ledger, stopped())?;
            }
        }
        if let Some(address) = options.metrics {
            let listener = TcpListener::bind(address).with_context(|| {
                format!("cannot listen on {address} (give --metrics a free port)")
            })?;
            if address.port() == 0 {
                status(format!(
                    "metrics are at http://{}/metrics",
                    listener.local_addr()?
                ));
            }
            start(
                Kind::Server,
                Box::new(Server::start(&listener)?),
                CAPACITY,
                Arc::default(),
                stopped(),
            )?;
        }
        for file in files {
            let (format, path) = (file.format, file.path.clone().unwrap_or_default());
            let (kind, advice) = (Kind::File(Target { format, path }), file.advice());
            let exporter = file.exporter(clock::now(), true)?;
            start(kind, exporter, CAPACITY, Arc::default(), advice)?;
        }
        Ok((!outlets.is_empty()).then(|| Self {
            reported: vec![0; outlets.len()],
            outlets,
            roster: Roster::default(),
            items: Vec::new(),
            recorded: RecordedGaps::default(),
            otlp_wait: options.otlp_wait,
            ended: Vec::new(),
        }))
    }

    /// The job is being traced. Until now, no file has been replaced.
    pub fn begin(&self) {
        self.outlets.iter().for_each(|it| it.worker.begin());
    }

    /// Keeps a record for the next `offer`. Findings go through `tell`.
    pub fn add(&mut self, record: Record, rank_of: impl FnOnce(u32) -> Option<u32>) {
        if !record.is_derived() {
            self.recorded.note(&record);
            self.items.push(Arc::new(self.roster.item(record, rank_of)));
        }
    }

    pub fn offer(&mut self) {
        let items = std::mem::take(&mut self.items);
        self.offer_to(|_| true, &items);
    }

    fn offer_to(&self, chosen: impl Fn(&Outlet) -> bool, items: &[Arc<Item>]) {
        let outlets = self.outlets.iter().filter(|outlet| chosen(outlet));
        outlets.for_each(|outlet| outlet.worker.offer(items));
    }

    pub fn tell(&self, news: &[News]) {
        let item = |news: &News| {
            Arc::new(match (news.record.clone(), news.about.as_ref()) {
                (Record::Finding(finding), about) => self.roster.finding(*finding, about),
                (record, about) => self.roster.derived(record, about),
            })
        };
        self.offer_to(
            |outlet| !outlet.is_document(),
            &Vec::from_iter(news.iter().map(item)),
        );
    }

    /// `running` is gone through only if there are metrics.
    pub fn tick(
        &mut self,
        oldest_in_flight: Option<Duration>,
        running: impl Iterator<Item = Speed>,
    ) {
        let (time, ended) = (clock::now(), std::mem::take(&mut self.ended));
        self.report_drops(time);
        let shows_metrics = |outlet: &&Outlet| {
            matches!(outlet.kind, Kind::Server) || outlet.writes(&[Format::Prometheus])
        };
        if !self.outlets.iter().any(|outlet| shows_metrics(&outlet)) {
            return;
        }
        let bytes = |pid, line| Some(u64::from(Status::of(pid).ok()?.number(line)?) << 10);
        let pinning = self.roster.verbs_users().take(MAX_READINGS);
        let mut dropped = BTreeMap::new();
        for outlet in &self.outlets {
            *dropped.entry(outlet.name()).or_default() += outlet.worker.ledger.dropped();
        }
        let pulse = Arc::new(Pulse {
            time,
            oldest_in_flight,
            pinned_bytes: pinning
                .filter_map(|pid| Some((pid, bytes(pid, "VmPin")?)))
                .collect(),
            cpu: ClockId::CLOCK_PROCESS_CPUTIME_ID
                .now()
                .map(Duration::from)
                .unwrap_or_default(),
            resident_bytes: bytes(std::process::id(), "VmRSS").unwrap_or(0),
            dropped,
            speeds: running.chain(ended).collect(),
        });
        self.outlets
            .iter()
            .filter(shows_metrics)
            .for_each(|outlet| outlet.worker.pulse(&pulse));
    }

    /// Gives each export a gap for the records that it has lost, so that its readers know.
    fn report_drops(&mut self, time: Time) {
        for (outlet, reported) in self.outlets.iter().zip(&mut self.reported) {
            let dropped = outlet.worker.ledger.dropped();
            // A gap about lost logs would be one more of them.
            if dropped == *reported || matches!(outlet.kind, Kind::Collector(Signal::Logs)) {
                continue;
            }
            let lost = dropped - std::mem::replace(reported, dropped);
            let detail =
                format!("{lost} records were dropped from this export; the trace has them");
            let gap = Record::Gap(Gap::new(time, GapKind::LostEvents, None, detail));
            let item = [Arc::new(self.roster.item(gap, |_| None))];
            let is_reader = |other: &&Outlet| match outlet.kind {
                Kind::Collector(_) => matches!(other.kind, Kind::Collector(_)),
                _ => std::ptr::eq(*other, outlet),
            };
            self.outlets
                .iter()
                .filter(is_reader)
                .for_each(|reader| reader.worker.offer(&item));
        }
    }

    /// Hands over what only a job's final report has.
    pub fn conclude(&mut self, report: &Report, speed: Speed) {
        self.ended.push(speed);
        let gaps = self.recorded.others(report, &self.roster);
        let gaps = Vec::from_iter(gaps.into_iter().map(Arc::new));
        self.offer_to(|outlet| !outlet.writes(&[Format::Jsonl]), &gaps);
        let findings = (report.findings.iter())
            .map(|it| Arc::new(self.roster.finding(it.clone(), it.processes.first())));
        self.offer_to(Outlet::is_document, &Vec::from_iter(findings));
    }

    /// Asks every export to finish.
    pub fn close(&mut self) {
        self.tick(None, std::iter::empty());
        for outlet in &self.outlets {
            let is_remote = matches!(outlet.kind, Kind::Collector(_));
            outlet.worker.close(if is_remote {
                self.otlp_wait
            } else {
                FILE_TIMEOUT
            });
        }
    }

    /// Whether every export has ended by `deadline`.
    pub fn wait(&self, deadline: Instant) -> bool {
        (self.outlets.iter()).all(|it| it.worker.wait(Some(deadline)).is_some())
    }

    /// Waits for the exports, says what they lost, and returns whether every file was written.
    pub fn finish(self) -> bool {
        let mut is_written = true;
        for Outlet { kind, worker } in &self.outlets {
            let outcome = worker.wait(None);
            let (offered, missing) = worker.ledger.balance();
            let dropped = worker.ledger.dropped();
            match kind {
                Kind::Collector(signal) if missing > 0 => status(format!(
                    "{missing} of {offered} {} did not reach the collector and were dropped; a trace from -o can be sent later with: ibtrace export --otlp URL TRACE",
                    signal.plural()
                )),
                Kind::File(Target { path, .. }) => {
                    is_written &= outcome == Some(true);
                    let path = path.display();
                    if outcome.is_none() {
                        status(format!(
                            "timed out writing {path}; the export is incomplete"
                        ));
                    } else if outcome == Some(true) && dropped > 0 {
                        status(format!(
                            "{dropped} of {offered} records came too fast for {path} and were dropped; `ibtrace export` of a trace from -o drops none"
                        ));
                    }
                }
                _ => {}
            }
        }
        is_written
    }
}
