//! Records in the forms that other systems read.
//!
//! The [`Roster`] makes each record an [`Item`], which says whose it is. Every [`Exporter`] takes the
//! same items, from a stored trace directly and from a live run through a [`queue::Worker`].

pub mod chrome;
mod file;
pub mod json;
pub mod metrics;
mod nesting;
pub mod otlp;
pub mod parquet;
pub mod queue;
mod queue_pairs;
mod roster;
mod unfinished;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
pub use file::Output;
pub use roster::Roster;
use roster::Subject;

use crate::{
    analysis::speed::Speed,
    trace::{Call, Record, Time},
};

/// A record, with what earlier records have said of it.
pub struct Item {
    pub record: Record,
    time: Time,
    subject: Arc<Subject>,
    /// Of a call, or of the call at which a finding diverged.
    span: Option<nesting::Span>,
}

impl Item {
    /// The pid whose program this record ends, by an exit or an exec.
    fn ends(&self) -> Option<u32> {
        match &self.record {
            Record::Exit(exit) => Some(exit.pid),
            Record::Process(process) => Some(process.pid),
            _ => None,
        }
    }
}

/// What only a live run knows, about once a second.
#[derive(Clone, Default)]
pub struct Pulse {
    pub time: Time,
    pub oldest_in_flight: Option<Duration>,
    /// `VmPin`, by pid.
    pub pinned_bytes: Vec<(u32, u64)>,
    /// Those of ibtrace itself.
    pub cpu: Duration,
    pub resident_bytes: u64,
    /// How many records each export has lost.
    pub dropped: BTreeMap<&'static str, u64>,
    /// Of each job that runs, or has just ended.
    pub speeds: Arc<[Speed]>,
}

pub trait Exporter: Send {
    /// Which records it has a use for. It is given no others.
    fn wants(&self) -> fn(&Record) -> bool {
        |_| true
    }

    fn take(&mut self, item: &Item) -> Result<()>;

    fn pulse(&mut self, _: &Pulse) {}

    /// For stored traces, in place of pulses.
    fn take_speeds(&mut self, _: &[Speed]) {}

    /// In a live run, several times a second.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()>;
}

/// Whether a call only puts work on a stream, so that its duration is not that of the work.
fn only_enqueues(call: &Call) -> bool {
    call.signature().is_some_and(|it| it.is_async)
}

/// How many calls a record stands for.
fn count(call: &Call) -> u64 {
    call.repeats.saturating_add(1)
}

/// The name that a unit variant has in JSON.
pub fn name_of(variant: impl serde::Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}
