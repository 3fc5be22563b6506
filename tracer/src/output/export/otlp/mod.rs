//! OpenTelemetry's protocol: batches of spans and logs, for a file or for a collector.

mod client;
mod resource;
mod settings;
mod signals;
mod tls;
mod wire;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
pub use client::{Client, Patience};
pub use resource::Given;
pub use settings::{Settings, environment};
use wire::Node::{self, Message, Repeated, Text};

use super::{Exporter, Item, Output, Subject, json};
use crate::trace::Record;

const BATCH: usize = 512;
const DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Traces,
    Logs,
}

impl Signal {
    pub const ALL: [Self; 2] = [Self::Traces, Self::Logs];

    fn either<T>(self, traces: T, logs: T) -> T {
        if self == Self::Traces { traces } else { logs }
    }

    pub fn plural(self) -> &'static str {
        self.either("spans", "logs")
    }

    fn wants(self) -> fn(&Record) -> bool {
        self.either::<fn(&Record) -> bool>(
            |record| matches!(record, Record::Call(_)),
            signals::is_logged,
        )
    }
}

/// The next request of one signal.
struct Batch {
    signal: Signal,
    given: Given,
    resources: Vec<(Arc<Subject>, Vec<Node>)>,
    count: usize,
    begun: Instant,
}

impl Batch {
    fn new(signal: Signal, given: Given) -> Self {
        Self {
            signal,
            given,
            resources: Vec::new(),
            count: 0,
            begun: Instant::now(),
        }
    }

    fn add(&mut self, item: &Item) {
        let node = match self.signal {
            Signal::Traces => signals::span(item),
            Signal::Logs => signals::log(item),
        };
        let Some(node) = node else {
            return;
        };
        if self.count == 0 {
            self.begun = Instant::now();
        }
        self.count += 1;
        let mut known = self.resources.iter_mut().rev();
        match known.find(|(subject, _)| Arc::ptr_eq(subject, &item.subject)) {
            Some((_, nodes)) => nodes.push(node),
            None => self.resources.push((item.subject.clone(), vec![node])),
        }
    }

    /// The request and the number of its records, if it has `size` of them or has waited for `delay`.
    fn take(&mut self, size: usize, delay: Duration) -> Option<(Node, u64)> {
        if self.count == 0 || (self.count < size && self.begun.elapsed() < delay) {
            return None;
        }
        let [resources, scopes, records] = self.signal.either(
            ["resourceSpans", "scopeSpans", "spans"],
            ["resourceLogs", "scopeLogs", "logRecords"],
        );
        let all = self.resources.drain(..).map(|(subject, nodes)| {
            let ibtrace = vec![
                ("name", 1, Text("ibtrace".into())),
                ("version", 2, Text(env!("CARGO_PKG_VERSION").into())),
            ];
            let scope = Message(vec![
                ("scope", 1, Message(ibtrace)),
                (records, 2, Repeated(nodes)),
            ]);
            Message(vec![
                ("resource", 1, self.given.resource(&subject)),
                (scopes, 2, Repeated(vec![scope])),
            ])
        });
        let request = Message(vec![(resources, 1, Repeated(all.collect()))]);
        Some((request, std::mem::take(&mut self.count) as u64))
    }
}

/// OTLP JSON, one request a line.
pub struct Lines {
    out: Output,
    batches: [Batch; 2],
}

impl Lines {
    pub fn new(out: Output, given: &Given) -> Self {
        let batches = Signal::ALL.map(|signal| Batch::new(signal, given.clone()));
        Self { out, batches }
    }

    fn write(&mut self, delay: Duration) -> Result<()> {
        let mut due = self
            .batches
            .iter_mut()
            .filter_map(|batch| batch.take(BATCH, delay));
        Ok(due.try_for_each(|(request, _)| json::write_line(&mut self.out, &request))?)
    }
}

impl Exporter for Lines {
    fn wants(&self) -> fn(&Record) -> bool {
        |record| Signal::ALL.iter().any(|signal| signal.wants()(record))
    }

    fn take(&mut self, item: &Item) -> Result<()> {
        self.batches.iter_mut().for_each(|batch| batch.add(item));
        self.write(Duration::MAX)
    }

    fn flush(&mut self) -> Result<()> {
        self.write(DELAY)?;
        Ok(self.out.publish()?)
    }

    fn finish(&mut self) -> Result<()> {
        self.write(Duration::ZERO)?;
        Ok(self.out.finish()?)
    }
}

/// One signal, sent to a collector.
pub struct Sender {
    batch: Batch,
    client: Client,
}

impl Sender {
    pub fn new(client: Client, given: &Given) -> Self {
        Self {
            batch: Batch::new(client.settings.signal, given.clone()),
            client,
        }
    }

    fn send(&mut self, delay: Duration) -> Result<()> {
        let due = self.batch.take(self.client.settings.batch, delay);
        due.map_or(Ok(()), |(request, count)| self.client.send(&request, count))
    }
}

impl Exporter for Sender {
    fn wants(&self) -> fn(&Record) -> bool {
        self.batch.signal.wants()
    }

    fn take(&mut self, item: &Item) -> Result<()> {
        self.batch.add(item);
        self.send(Duration::MAX)
    }

    fn flush(&mut self) -> Result<()> {
        self.send(self.client.settings.delay)
    }

    fn finish(&mut self) -> Result<()> {
        self.send(Duration::ZERO)
    }
}
