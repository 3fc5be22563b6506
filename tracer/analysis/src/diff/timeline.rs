//! When a process was in which library, in a fixed amount of room.

use std::collections::BTreeMap;

use super::step::shortened;
use crate::trace::{Call, Family, Status, Time, Who};

/// About as many as a page has room for.
const MAX_SPANS: usize = 160;
const MAX_FAILURES: usize = 16;
/// More than the catalog has.
const MAX_NAMES: usize = 512;

/// One call, or several that are too close to be drawn apart.
#[derive(Clone, Debug)]
pub struct Span {
    pub start: Time,
    pub end: Time,
    pub calls: u64,
    /// The longest of the calls, and its nanoseconds.
    pub longest: (String, u64),
    /// Whether that call only put work on a stream.
    pub only_enqueues: bool,
}

#[derive(Debug, Default)]
pub struct Lane {
    pub spans: Vec<Span>,
    /// Spans this many nanoseconds apart are one.
    resolution: u64,
}

#[derive(Debug, Default)]
pub struct Activity {
    pub lanes: BTreeMap<Family, Lane>,
    /// The first failures, each with its step and error.
    pub failures: Vec<(Time, String)>,
    /// The calls that were not seen to return.
    pub unfinished: Vec<(Time, String)>,
    /// For each function that does more than enqueue, its calls and their nanoseconds.
    pub totals: BTreeMap<String, (u64, u64)>,
}

/// One process's part of the timeline.
#[derive(Debug)]
pub struct Track {
    pub who: Who,
    pub command: Vec<String>,
    pub start: Time,
    pub end: Time,
    pub exit: Option<Status>,
    pub activity: Activity,
}

impl Activity {
    pub fn add(&mut self, call: &Call, failure: Option<&str>) {
        let name = || shortened(&call.name);
        if let Some(failure) = failure {
            self.add_failure(
                call.end(),
                &format!("{}: {failure}", super::step::label(call)),
            );
        }
        // The time in these is spent waiting for something that need not come.
        if call.waits_by_design() {
            return;
        }
        let Some(nanos) = call.duration_ns else {
            let has_room = self.unfinished.len() < MAX_FAILURES;
            return self
                .unfinished
                .extend(has_room.then(|| (call.time, name())));
        };
        let calls = call.repeats.saturating_add(1);
        let only_enqueues = call.signature().is_some_and(|it| it.is_async);
        let has_room =
            self.totals.len() < MAX_NAMES || self.totals.contains_key(call.name.as_str());
        if has_room && !only_enqueues {
            let total = self.totals.entry(name()).or_default();
            total.0 = total.0.saturating_add(calls);
            total.1 = total.1.saturating_add(nanos.saturating_mul(calls));
        }
        let family = match call.family() {
            Family::CudaRuntime => Family::Cuda,
            family => family,
        };
        self.lanes.entry(family).or_default().add(Span {
            start: call.time,
            end: call.end(),
            calls,
            longest: (name(), nanos),
            only_enqueues,
        });
    }

    pub fn add_failure(&mut self, time: Time, text: &str) {
        if self.failures.len() < MAX_FAILURES {
            self.failures.push((time, shortened(text)));
        }
    }
}

impl Lane {
    fn add(&mut self, span: Span) {
        self.spans.push(span);
        if self.spans.len() < MAX_SPANS {
            return;
        }
        // Records are written as calls return, which is not the order in which they began.
        self.spans.sort_by_key(|span| span.start);
        self.merge();
        while self.spans.len() > MAX_SPANS * 3 / 4 {
            self.resolution = self.resolution.saturating_mul(2).max(1000);
            self.merge();
        }
    }

    fn merge(&mut self) {
        self.spans.dedup_by(|next, span| {
            let is_close = next.start.0.saturating_sub(span.end.0) <= self.resolution;
            if is_close {
                span.end = span.end.max(next.end);
                span.calls = span.calls.saturating_add(next.calls);
                if next.longest.1 > span.longest.1 {
                    std::mem::swap(&mut span.longest, &mut next.longest);
                    span.only_enqueues = next.only_enqueues;
                }
            }
            is_close
        });
    }
}
