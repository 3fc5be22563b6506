//! Folds the calls that a job makes over and over into summaries, and lets through what is news.

use std::{cmp::Reverse, collections::BTreeMap, mem, time::Duration};

use super::{
    live,
    terminal::{FAINT, PLAIN, Painter},
};
use crate::{
    analysis::words,
    catalog::meaning::{Effect, Object},
    hash::HashMap,
    trace::{Call, Record, Time, Who},
};

/// A call of the set-up has become steady work once it was made so often, or in so many seconds.
const SET_UP_CALLS: u64 = 1000;
const SET_UP_SECONDS: u64 = 5;
/// After such a pause, a call is news again.
const FORGOTTEN: Duration = Duration::from_secs(60);
/// A call is news if it took this long, and twice as long as any like it.
const LONG: Duration = Duration::from_secs(1);
/// Of one process, and in one summary.
const MAX_KINDS: usize = 4096;
const MAX_PROCESSES: usize = 4096;
const MAX_NAMED: usize = 3;

/// What calls must share to count as repeats.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    name: &'static str,
    /// Of a routine error, such as "not ready".
    error: Option<i64>,
    /// Of a collective: its communicator, and the order of magnitude of its count, which may vary by step.
    operation: Option<(Option<u64>, Option<u32>)>,
}

#[derive(Default)]
struct History {
    calls: u64,
    seconds: u64,
    latest: Time,
    longest: Duration,
}

/// The folded calls of one job since its last summary.
#[derive(Default)]
struct Summary {
    since: Time,
    /// By pid.
    ranks: BTreeMap<u32, Option<u32>>,
    /// By whether they are operations of NCCL, and by name: how many, and the time in them.
    calls: HashMap<(bool, &'static str), (u64, Duration)>,
}

#[derive(Default)]
pub struct Steady {
    /// By pid.
    histories: HashMap<u32, HashMap<Kind, History>>,
    /// By the job's name, which is empty unless there can be several.
    summaries: BTreeMap<String, Summary>,
}

/// Whether a job makes such a call at every step. The others set something up or take it down.
fn is_work(call: &Call) -> bool {
    match call.effect() {
        Effect::Creates(object) | Effect::Modifies(object) | Effect::Destroys(object) => {
            object == Object::Event
        }
        Effect::None => {
            call.signature().is_some_and(|it| it.sheddable)
                || call.name.ends_with("Synchronize")
                || ["hEvent", "hStream"]
                    .iter()
                    .any(|it| call.args.contains_key(it))
        }
        _ => true,
    }
}

impl Kind {
    fn of(call: &Call) -> Option<Self> {
        let operation = call.enqueues().then(|| {
            let count = call.args.iter().find(|(name, _)| name.ends_with("count"));
            let magnitude = count.and_then(|(_, it)| it.as_u64()?.checked_ilog10());
            (call.address("comm"), magnitude)
        });
        Some(Self {
            name: call.name.entry()?.name,
            error: call.error.as_ref().map(|error| error.code),
            operation,
        })
    }
}

impl History {
    /// Takes note of a call, and says whether it is news.
    fn add(&mut self, call: &Call, took: Duration) -> bool {
        if call.time.since(self.latest) > FORGOTTEN {
            *self = Self::default();
        }
        let second = |time: Time| time.0 / 1_000_000_000;
        self.seconds += u64::from(second(call.end()) > second(self.latest));
        self.latest = self.latest.max(call.end());
        self.calls += 1;
        let is_long = took >= LONG.max(self.longest.saturating_mul(2));
        self.longest = self.longest.max(took);
        let is_setting_up = self.calls <= SET_UP_CALLS && self.seconds <= SET_UP_SECONDS;
        self.calls == 1 || is_long || (is_setting_up && !is_work(call))
    }
}

impl Steady {
    /// Whether `record` has gone into a summary, and needs no line. `job` and `rank` are its process's.
    pub fn fold(&mut self, record: &Record, job: Option<&str>, rank: Option<u32>) -> bool {
        match record {
            Record::Call(call) if live::is_uneventful(record) => self
                .fold_call(call, job.unwrap_or_default(), rank)
                .is_some(),
            Record::Process(_) | Record::Exit(_) => {
                self.histories.retain(|pid, _| Some(*pid) != record.pid());
                false
            }
            _ => false,
        }
    }

    fn fold_call(&mut self, call: &Call, job: &str, rank: Option<u32>) -> Option<()> {
        let (kind, took) = (Kind::of(call)?, Duration::from_nanos(call.duration_ns?));
        let (name, histories) = (kind.name, self.histories.entry(call.pid).or_default());
        if histories.len() >= MAX_KINDS {
            histories.clear();
        }
        if histories.entry(kind).or_default().add(call, took) {
            return None;
        }
        let summary = match self.summaries.get_mut(job) {
            Some(summary) => summary,
            None => self.summaries.entry(job.into()).or_insert(Summary {
                since: call.end(),
                ..Summary::default()
            }),
        };
        if summary.ranks.len() < MAX_PROCESSES {
            summary.ranks.insert(call.pid, rank);
        }
        let count = call.repeats.saturating_add(1);
        let (calls, time) = summary.calls.entry((call.enqueues(), name)).or_default();
        *calls = calls.saturating_add(count);
        *time = time.saturating_add(took.saturating_mul(count.try_into().unwrap_or(u32::MAX)));
        Some(())
    }

    /// Whether a summary is yet to be shown that has calls of this process.
    pub fn holds(&self, pid: u32) -> bool {
        (self.summaries.values()).any(|summary| summary.ranks.contains_key(&pid))
    }

    /// A line for each job that has had calls folded since the last time.
    pub fn take_lines(&mut self, now: Time, painter: Painter) -> String {
        let line = |(job, summary): (String, Summary)| {
            let who = summary.ranks.iter().map(|(pid, rank)| Who {
                rank: *rank,
                pid: Some(*pid),
                host: String::new(),
            });
            let who = format!("{job} {}", words::processes(&Vec::from_iter(who)));
            let start = format!("{} [{}]", live::clock_time(now), who.trim_start());
            let text = summary.text(now);
            let (start, text) = (painter.paint(FAINT, start), painter.paint(PLAIN, text));
            format!("{start} {text}\n")
        };
        mem::take(&mut self.summaries)
            .into_iter()
            .map(line)
            .collect()
    }
}

impl Summary {
    /// It names every kind of collective, and then the calls in which the most time went.
    fn text(self, now: Time) -> String {
        let mut calls = Vec::from_iter(self.calls);
        calls.sort_by_key(|((enqueues, name), (_, time))| (Reverse((*enqueues, *time)), *name));
        let operations = calls.iter().filter(|((enqueues, _), _)| *enqueues).count();
        let named = MAX_NAMED.max(operations + 1);
        let count = |calls: &[(_, (u64, _))]| {
            let counts = calls.iter().map(|(_, (count, _))| *count);
            counts.fold(0, u64::saturating_add)
        };
        let parts = calls.iter().take(named);
        let parts = parts.map(|((_, name), (count, time))| format!("{count} {name} <{time:.1?}>"));
        let rest = (calls.len() > named).then(|| words::counted(count(&calls[named..]), "other"));
        format!(
            "... {} in {}: {}",
            words::counted(count(&calls), "more call"),
            words::seconds(now.since(self.since)),
            Vec::from_iter(parts.chain(rest)).join(", ")
        )
    }
}

#[cfg(test)]
mod tests;
