//! How a rank's time divides between its own work and waiting for collectives, by its own clock alone.
//!
//! A collective ends on all its ranks at about one moment, so the rank that came last waits least.

use std::{collections::VecDeque, time::Duration};

use super::{
    communicators::{Communicators, WaitTarget},
    streams::Streams,
};
use crate::{
    catalog::meaning::{Effect, NOT_READY},
    trace::{Call, Family, Time},
};

/// The least time between two marks, and how many there may be before older ones are thinned out.
const SPACING: Duration = Duration::from_millis(100);
const MAX_MARKS: usize = 384;
/// A step ends after this many waits, whatever they were for.
const MAX_WAITS_IN_STEP: u32 = 16;
/// A wait is usual if a third of this many steps have one as long.
const RECENT_STEPS: usize = 12;
const MIN_STEPS: u64 = 12;
const MIN_RUN: Duration = Duration::from_secs(2);
const MAX_STEP_ENDS: usize = 512;
const MAX_THREADS: usize = 16;
const COPY: &str = "cuMemcpyDtoH";
/// A call that returns sooner has not blocked.
const BLOCKING: Duration = Duration::from_millis(1);

/// Totals from the rank's first operation until `time`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub time: Time,
    /// Collectives, sends and receives that it has enqueued.
    pub operations: u64,
    /// Blocked in NCCL, or for its GPU with such operations before it.
    pub waiting: Duration,
    /// The same, with each group of them counted once.
    pub(crate) launches: u64,
    /// A step is a wait for the bulk of the data, with the waits for small things before it.
    pub(crate) steps: u64,
    /// The same as `waiting`, but no more for any step than is usual, so without checkpoints.
    pub(crate) usual_ns: u64,
    /// Blocked for its GPU with no such operation before it.
    pub(crate) gpu_ns: u64,
    /// From a wait until its GPU was next seen to be idle. No queued work can have hidden this time.
    pub(crate) exposed_ns: u64,
    /// From its last operation to the wait for it. This delays nobody while the GPU is busy.
    pub(crate) overlapped_ns: u64,
    /// While waits or polls showed an operation to be unfinished, whether or not the rank was blocked.
    pub(crate) queued_ns: u64,
}

#[derive(Debug, Default)]
struct Step {
    waits: u32,
    /// The most bytes that one of its waits was for.
    bulk: u64,
}

#[derive(Debug, Default)]
pub struct Pace {
    marks: Vec<Mark>,
    total: Mark,
    /// The thread that last waited for a collective.
    pub waiter: Option<u32>,
    /// The calls in which it has been blocked.
    pub blocked_in: Vec<&'static str>,
    /// Whether it has enqueued operations by launching a CUDA graph.
    pub replays: bool,
    awaits_streams: bool,
    has_copied: bool,
    /// For each of the latest steps: when it last enqueued, and when it came out of its wait.
    pub step_ends: VecDeque<(Time, Time)>,
    enqueued: Time,
    launchers: Vec<u32>,
    /// When it last returned from enqueuing or from waiting for that.
    launched: Time,
    /// The turn and the bytes up to which it has waited, and when that ended.
    awaited: (u64, u64, Time),
    blocked_until: Time,
    exposed_until: Time,
    queued_until: Time,
    /// Since when its own thread has been told "not ready", and whether that also asks NCCL for errors.
    polling_since: Option<Time>,
    asks_for_errors: bool,
    step: Step,
    last_bulk: u64,
    step_began_at: Duration,
    recent_waits: VecDeque<Duration>,
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Adds the time from `start` to `end` that lies after `counted`, and moves that on.
fn uncounted(counted: &mut Time, start: Time, end: Time) -> Duration {
    let new = end.since(start.max(*counted));
    *counted = end.max(*counted);
    new
}

fn awaits_gpu(name: &str) -> bool {
    name.ends_with("Synchronize") || name.starts_with(COPY)
}

/// The latest turn of operations that a call which waits for the GPU has before it.
fn awaited_turn(call: &Call, communicators: &Communicators, streams: &Streams) -> Option<u64> {
    let names_one = call.args.contains_key("hStream") || call.args.contains_key("hEvent");
    match names_one {
        true => streams
            .awaited_by(call)
            .and_then(|(clock, _)| clock.iter().map(|(_, turn)| *turn).max()),
        false => Some(communicators.turn),
    }
}

impl Pace {
    /// From the first operation to the latest call that counts, at most a few hundred.
    pub fn marks(&self) -> Vec<Mark> {
        let newer = self.marks.last().is_some_and(|last| *last != self.total);
        let all = self.marks.iter().chain(newer.then_some(&self.total));
        all.copied().collect()
    }

    pub fn total(&self) -> &Mark {
        &self.total
    }

    /// From when on a wait that has not ended will count as waiting, given the calls that are in flight.
    pub fn waiting_since<'a>(
        &self,
        in_flight: impl Iterator<Item = &'a Call>,
        communicators: &Communicators,
        streams: &Streams,
    ) -> Option<Time> {
        let is_wait = |call: &&Call| match call.effect() {
            _ if call.tid != call.pid && !self.launchers.contains(&call.tid) => false,
            Effect::Enqueues(_) | Effect::EndsGroup => true,
            _ if call.creates_communicator() => true,
            _ => {
                awaits_gpu(&call.name)
                    && awaited_turn(call, communicators, streams) > Some(self.awaited.0)
            }
        };
        let spinning = self.polling_since.filter(|_| self.asks_for_errors);
        let begun = in_flight.filter(is_wait).map(|call| call.time);
        Some(begun.chain(spinning).min()?.max(self.blocked_until))
    }

    /// Since its first operation, if it has made steps enough to tell.
    pub fn share_waiting(&self) -> Option<f64> {
        let whole = self.total.time.since(self.marks.first()?.time);
        (self.total.steps >= MIN_STEPS && whole >= MIN_RUN)
            .then(|| self.total.waiting.div_duration_f64(whole).min(1.0))
    }

    /// PyTorch follows a copy to the host by a wait for its stream. Traces of 0.1.0 lack those copies.
    pub fn may_block_in_copies(&self) -> bool {
        self.awaits_streams && !self.has_copied
    }

    /// Takes note of a call that has returned, before `streams` does.
    pub(super) fn add(
        &mut self,
        call: &Call,
        targets: &[WaitTarget],
        communicators: &Communicators,
        streams: &Streams,
    ) {
        let has_launched = communicators.operations > self.total.operations;
        if has_launched {
            self.launch(call, communicators.operations);
        }
        if self.marks.is_empty() {
            return;
        }
        let name = call.name.as_str();
        let is_own = call.tid == call.pid || self.launchers.contains(&call.tid);
        let is_poll = matches!(name, "cuEventQuery" | "cuStreamQuery");
        if is_poll && call.error_name() == Some(NOT_READY) {
            let first = targets.iter().filter_map(|it| match *it {
                WaitTarget::Work { of, after, until } => {
                    let mut unfinished = communicators.all.get(&of)?.between(after, until);
                    Some(unfinished.next_back()?.time)
                }
                _ => None,
            });
            if let Some(enqueued) = first.max() {
                let new = nanos(uncounted(&mut self.queued_until, enqueued, call.end()));
                self.total.queued_ns = self.total.queued_ns.saturating_add(new);
                if is_own && call.time >= self.launched.max(self.awaited.2) {
                    self.polling_since.get_or_insert(call.time);
                }
            }
            return;
        }
        if !is_own || !call.was_accepted() {
            return;
        }
        if name == "ncclCommGetAsyncError" {
            self.asks_for_errors |= self.polling_since.is_some() || call.time > self.launched;
            return;
        }
        // PyTorch's allocator polls events too, between other work.
        let is_spin = is_poll && (name == "cuStreamQuery" || self.asks_for_errors);
        if call.family() == Family::Nccl && !targets.is_empty() {
            let new = self.blocked(call, call.time);
            self.total.waiting = self.total.waiting.saturating_add(new);
        } else if is_spin || awaits_gpu(name) {
            let since = self.polling_since.take_if(|_| is_spin);
            self.wait(call, since.unwrap_or(call.time), communicators, streams);
        } else if !has_launched {
            return;
        }
        self.mark(call.end());
    }

    fn launch(&mut self, call: &Call, operations: u64) {
        if self.marks.is_empty() {
            self.total.time = call.time;
            self.marks.push(self.total);
            (self.awaited.2, self.exposed_until) = (call.time, call.time);
        }
        if !self.launchers.contains(&call.tid) {
            self.launchers.insert(0, call.tid);
            self.launchers.truncate(MAX_THREADS);
        }
        self.total.operations = operations;
        self.total.launches += 1;
        self.enqueued = call.time;
        self.replays |= call.family() == Family::Cuda;
        self.launched = self.launched.max(call.end());
        (self.polling_since, self.asks_for_errors) = (None, false);
    }

    fn blocked(&mut self, call: &Call, since: Time) -> Duration {
        let new = uncounted(&mut self.blocked_until, since, call.end());
        if let Some(entry) = call.name.entry().filter(|_| new >= BLOCKING)
            && !self.blocked_in.contains(&entry.name)
        {
            self.blocked_in.push(entry.name);
        }
        new
    }

    fn wait(&mut self, call: &Call, since: Time, communicators: &Communicators, streams: &Streams) {
        let turn = awaited_turn(call, communicators, streams);
        let new = self.blocked(call, since);
        // An asynchronous copy blocks only into pageable memory, so its return proves nothing.
        let is_over = !call.name.ends_with("Async");
        self.has_copied |= call.name.starts_with(COPY);
        let total = &mut self.total;
        let Some(turn) = turn.filter(|turn| *turn > self.awaited.0) else {
            total.gpu_ns = total.gpu_ns.saturating_add(nanos(new));
            let is_idle = is_over && !call.args.contains_key("hEvent");
            if is_idle && self.launched <= self.awaited.2 {
                let new = uncounted(&mut self.exposed_until, self.awaited.2, call.end());
                total.exposed_ns = total.exposed_ns.saturating_add(nanos(new));
            }
            return;
        };
        total.waiting = total.waiting.saturating_add(new);
        let queued = uncounted(&mut self.queued_until, since, call.end());
        total.queued_ns = total.queued_ns.saturating_add(nanos(queued));
        let overlapped = since.since(self.launched.max(self.awaited.2));
        total.overlapped_ns = total.overlapped_ns.saturating_add(nanos(overlapped));
        self.launched = self.launched.max(call.end());
        if is_over {
            let bytes = communicators.bytes.wrapping_sub(self.awaited.1);
            self.awaited = (turn, communicators.bytes, call.end());
            self.waiter = Some(call.tid);
            self.awaits_streams |= call.name == "cuStreamSynchronize";
            self.end_wait(bytes);
        }
    }

    fn end_wait(&mut self, bytes: u64) {
        self.step.waits += 1;
        self.step.bulk = self.step.bulk.max(bytes);
        if bytes < self.last_bulk / 2 && self.step.waits < MAX_WAITS_IN_STEP {
            return;
        }
        self.last_bulk = std::mem::take(&mut self.step).bulk;
        let waited = self.total.waiting.saturating_sub(self.step_began_at);
        self.step_began_at = self.total.waiting;
        if self.recent_waits.len() == RECENT_STEPS {
            self.recent_waits.pop_front();
        }
        self.recent_waits.push_back(waited);
        let mut sorted = Vec::from(self.recent_waits.clone());
        sorted.sort_unstable();
        let usual = waited.min(sorted[sorted.len().saturating_sub(RECENT_STEPS / 3)]);
        self.total.usual_ns = self.total.usual_ns.saturating_add(nanos(usual));
        self.total.steps += 1;
        if self.step_ends.len() == MAX_STEP_ENDS {
            self.step_ends.pop_front();
        }
        self.step_ends.push_back((self.enqueued, self.awaited.2));
    }

    /// Keeps marks a 64th of the whole apart, and closer where they are recent.
    fn mark(&mut self, time: Time) {
        self.total.time = self.total.time.max(time);
        let (now, last) = (self.total.time, self.marks.last().map(|it| it.time));
        if last.is_some_and(|last| now.since(last) < SPACING) {
            return;
        }
        if self.marks.len() >= MAX_MARKS {
            let (whole, mut kept) = (now.since(self.marks[0].time), None);
            self.marks.retain(|mark| {
                let spacing = (whole / 64).min(now.since(mark.time) / 12);
                let stays = kept.is_none_or(|kept| mark.time.since(kept) >= spacing);
                kept = if stays { Some(mark.time) } else { kept };
                stays
            });
        }
        self.marks.push(self.total);
    }
}

/// The value of a total at `time`, between the marks around it.
pub fn value_at(marks: &[Mark], time: Time, of: impl Fn(&Mark) -> f64) -> f64 {
    let after = marks.partition_point(|mark| mark.time < time);
    match (after.checked_sub(1).map(|at| &marks[at]), marks.get(after)) {
        (Some(before), Some(after)) => {
            let part = (time.since(before.time)).div_duration_f64(after.time.since(before.time));
            of(before) + part * (of(after) - of(before))
        }
        (Some(only), None) | (None, Some(only)) => of(only),
        (None, None) => 0.0,
    }
}
