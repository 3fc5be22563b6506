//! The work that a process has given its GPU, how much of it is done, and what it waits for.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use super::{
    communicator::Id,
    communicators::{Communicators, WaitTarget},
    pace::Pace,
    streams::Streams,
};
use crate::{
    catalog::{
        meaning::{IN_PROGRESS, NOT_READY},
        types::{Signature, Tier},
    },
    hash::HashMap,
    trace::{Call, Family, Time},
};

/// More than a trainer has in flight.
const MAX_WAITS: usize = 1024;
/// A wait that ends this shortly before the job gives up was ended by that.
const MOMENT: Duration = Duration::from_secs(1);
const RECOVERY: Duration = Duration::from_secs(60);

/// A call that has not returned, or a poll that keeps answering "not yet".
#[derive(Clone, Debug)]
pub struct Wait {
    pub call: Rc<Call>,
    /// When the poll last answered, if it is one.
    pub polled: Option<Time>,
    pub targets: Vec<WaitTarget>,
    /// The work was merely enqueued earlier, and the streams do not show that it is in the way.
    pub is_guess: bool,
    /// Whether a `stall` record has told of it.
    pub is_announced: bool,
}

impl Wait {
    pub(super) fn new(call: &Rc<Call>, targets: Vec<WaitTarget>) -> Self {
        Self {
            call: call.clone(),
            polled: None,
            targets,
            is_guess: false,
            is_announced: false,
        }
    }

    /// Whether it is a poll that has long answered "not yet", for work after the turn that is `done`.
    fn is_long_poll(&self, done: impl Fn(Id) -> Option<u64>) -> bool {
        let is_open =
            |it: &WaitTarget| done(it.communicator()).is_some_and(|turn| turn < until(it));
        (self.polled).is_some_and(|latest| latest.since(self.call.time) >= MOMENT)
            && self.targets.iter().any(is_open)
    }
}

/// Waits that came to an end.
#[derive(Debug)]
pub struct Ended {
    pub waits: Vec<Wait>,
    pub time: Time,
    /// When the first of them let its thread go on. That can be before an abort of the process's own.
    pub released: Time,
    /// How far each communicator was known to be before that.
    done: Vec<(Id, u64)>,
}

#[derive(Debug, Default)]
pub struct Work {
    pub communicators: Communicators,
    pub streams: Streams,
    pub pace: Pace,
    /// What the process was waiting for when it aborted a communicator, or NCCL gave up. An abort
    /// ends the GPU's kernels, so what seems to complete after it has not.
    pub given_up: Option<Ended>,
    /// When a call last returned that does more than ask.
    pub last_active: Time,
    /// When work that it gave its GPU was last seen to complete.
    pub last_completed: Option<Time>,
    /// The longest of its waits for the GPU that came to their proper end.
    pub longest_wait: Duration,
    /// By thread.
    open: BTreeMap<u32, Wait>,
    /// By the handle of the event, stream or communicator.
    polls: HashMap<u64, Wait>,
    latest: Option<Ended>,
}

fn polled_handle(call: &Call) -> Option<u64> {
    match call.name.as_str() {
        "cuEventQuery" | "cuEventSynchronize" => call.address("hEvent"),
        "cuEventRecord" | "cuEventRecordWithFlags" | "cuEventDestroy" => call.address("hEvent"),
        "cuStreamQuery" | "cuStreamSynchronize" | "cuStreamDestroy" => call.address("hStream"),
        "ncclCommGetAsyncError" | "ncclCommDestroy" => call.address("comm"),
        _ => None,
    }
}

/// Whether a call shows that its program moves. A watchdog polls, and sets its context, in any case.
fn is_activity(call: &Call) -> bool {
    let only_asks = |it: &Signature| it.sheddable && it.tier == Tier::Always && !it.is_async;
    matches!(call.family(), Family::Cuda | Family::Nccl) && !call.signature().is_some_and(only_asks)
}

impl Work {
    /// What it is waiting for.
    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.open.values().chain(self.polls.values())
    }

    pub fn polls(&self) -> impl Iterator<Item = &Wait> {
        self.polls.values()
    }

    /// Takes note of a call that a `stall` record holds. Its own record may still come.
    pub fn add_stall(&mut self, call: &Rc<Call>) {
        let wait = if call.duration_ns.is_some() {
            polled_handle(call).and_then(|handle| self.polls.get_mut(&handle))
        } else {
            self.add(call);
            self.open.get_mut(&call.tid)
        };
        wait.into_iter().for_each(|wait| wait.is_announced = true);
    }

    pub fn add(&mut self, call: &Rc<Call>) {
        let is_inner = (call.within.as_ref()).is_some_and(|outer| !outer.starts_with("cuda"));
        if is_inner {
            // NCCL makes the first context, if the job has none.
            if call.name == "cuDevicePrimaryCtxRetain" {
                self.streams.add(call);
            }
            return;
        }
        // A count of repeats can be written while its thread is already in a later call.
        // Nor does it say what it was within, so only NCCL's next call shows that one of NCCL has ended.
        let can_end =
            |open: &&Wait| open.call.family() != Family::Nccl || call.family() == Family::Nccl;
        let earlier = self
            .open
            .get(&call.tid)
            .filter(can_end)
            .map(|open| open.call.time);
        let begun = earlier.filter(|time| *time <= call.time);
        let begun = begun.and_then(|_| self.open.remove(&call.tid));
        let wait = match begun.filter(|open| open.call.time == call.time) {
            Some(announced) => announced,
            None => self.enter(call),
        };
        if call.duration_ns.is_some() {
            self.leave(call, wait);
        } else if !call.waits_by_design() && self.open.len() < MAX_WAITS {
            self.open.insert(call.tid, wait);
        }
    }

    fn enter(&mut self, call: &Rc<Call>) -> Wait {
        match call.family() {
            Family::Nccl => {
                if call.name == "ncclCommAbort" {
                    self.give_up(call.time, call.tid, None);
                }
                Wait::new(call, self.communicators.enter(call, &mut self.streams))
            }
            Family::Cuda => {
                self.communicators.replay(call, &mut self.streams);
                self.wait_on_gpu(call)
            }
            _ => Wait::new(call, Vec::new()),
        }
    }

    fn wait_on_gpu(&self, call: &Rc<Call>) -> Wait {
        let name = call.name.as_str();
        let is_awaiting = name.ends_with("Synchronize") || name.ends_with("Query");
        if !is_awaiting && call.duration_ns.is_some() {
            return Wait::new(call, Vec::new());
        }
        let all = &self.communicators.all;
        let pending = |id: Id, until: u64, time: Time| {
            let communicator = all.get(&id).filter(|known| known.done < until)?;
            let (after, until) = (communicator.done, communicator.turn_at(time, until));
            (after < until).then_some(WaitTarget::Work {
                of: id,
                after,
                until,
            })
        };
        let (clock, time) = (self.streams.awaited_by(call).filter(|_| is_awaiting))
            .unwrap_or_else(|| (Rc::default(), call.time));
        let behind = |(id, turn): &(Id, u64)| pending(*id, *turn, time);
        let mut wait = Wait::new(call, clock.iter().filter_map(behind).collect());
        let is_whole = name == "cuCtxSynchronize" && self.streams.devices.len() <= 1;
        if wait.targets.is_empty() && (is_whole || !call.succeeded()) {
            let earlier = all.keys().filter_map(|id| pending(*id, u64::MAX, time));
            (wait.targets, wait.is_guess) = (earlier.collect(), !is_whole);
        }
        wait
    }

    fn leave(&mut self, call: &Rc<Call>, mut wait: Wait) {
        let outcome = call.reported_error();
        let outcome = outcome.as_deref();
        match call.family() {
            Family::Nccl => self.communicators.leave(call, &wait.targets),
            Family::Cuda => self.communicators.follow_graphs(call),
            _ => {}
        }
        (self.pace).add(call, &wait.targets, &self.communicators, &self.streams);
        let is_report = call.args.contains_key("asyncError");
        if is_activity(call) {
            self.last_active = self.last_active.max(call.end());
        }
        let handle = polled_handle(call);
        match (call.family(), outcome) {
            (_, Some(NOT_READY)) => self.note_poll(handle, wait),
            (Family::Nccl, Some(IN_PROGRESS)) if is_report => {
                wait.targets = self.in_progress(call);
                self.note_poll(handle, wait);
            }
            (Family::Nccl, Some(IN_PROGRESS | "ncclInvalidArgument")) => {}
            (Family::Nccl, Some(_)) if is_report || !wait.targets.is_empty() => {
                self.give_up(call.end(), call.tid, Some(wait));
            }
            (family, None) => {
                let polled = handle.and_then(|handle| self.polls.remove(&handle));
                self.note_end(call.end(), polled.iter().chain([&wait]));
                match family {
                    Family::Cuda => self.complete(call, &wait, polled.as_ref()),
                    // A job that makes new communicators has recovered.
                    _ if matches!(wait.targets[..], [WaitTarget::Join(_), ..]) => {
                        let has_recovered = self.given_up.take().is_some();
                        self.polls.retain(|_, _| !has_recovered);
                    }
                    // So has one that goes on with its other ones.
                    _ if call.enqueues() => {
                        self.given_up
                            .take_if(|ended| call.time.since(ended.time) > RECOVERY);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// What a non-blocking communicator is busy with.
    fn in_progress(&mut self, call: &Call) -> Vec<WaitTarget> {
        let communicators = &mut self.communicators;
        let target = communicators.named_by(call).and_then(|id| {
            let known = communicators.all.get(&id)?;
            let is_busy = !known.is_ready || call.text("asyncError") == Some(IN_PROGRESS);
            let busy_with = known.busy_with.filter(|_| is_busy);
            busy_with.or_else(|| communicators.pending(id))
        });
        target.into_iter().collect()
    }

    fn note_poll(&mut self, handle: Option<u64>, wait: Wait) {
        if self.polls.len() >= MAX_WAITS {
            let is_recent = |time: Time| wait.call.time.since(time) < MOMENT;
            self.polls
                .retain(|_, poll| poll.polled.is_some_and(is_recent));
        }
        let has_room =
            |handle: &u64| self.polls.len() < MAX_WAITS || self.polls.contains_key(handle);
        let Some(handle) = handle.filter(has_room) else {
            return;
        };
        let answered = wait.call.end();
        let known = self.polls.entry(handle).or_insert_with(|| wait.clone());
        // A stream that is given more work is busy, and not stuck.
        let ends = |wait: &Wait| wait.targets.iter().map(until).max();
        if wait.call.name == "cuStreamQuery" && ends(&wait) > ends(known) {
            *known = wait;
        }
        known.polled = known.polled.max(Some(answered));
    }

    /// `polled` is the wait that the call ends, if earlier polls had answered "not yet".
    fn complete(&mut self, call: &Call, wait: &Wait, polled: Option<&Wait>) {
        self.streams.add(call);
        if wait.is_guess || self.given_up.is_some() {
            return;
        }
        // An idle stream, or an event from before the trace, is ready in a job that hangs too.
        let is_new = || match call.name.as_str() {
            "cuEventQuery" => polled.is_some() || self.streams.awaited_by(call).is_some(),
            "cuStreamQuery" => polled.is_some() || !wait.targets.is_empty(),
            name => name.ends_with("Synchronize"),
        };
        if is_new() {
            let waited = call.end().since(polled.unwrap_or(wait).call.time);
            self.last_completed = self.last_completed.max(Some(call.end()));
            self.longest_wait = self.longest_wait.max(waited);
        }
        for target in &wait.targets {
            if let WaitTarget::Work { of, until, .. } = target
                && let Some(communicator) = self.communicators.all.get_mut(of)
            {
                communicator.complete(*until, call.end());
            }
        }
    }

    /// Remembers the long ones among waits that have ended, in case an abort turns out to be why.
    fn note_end<'a>(&mut self, time: Time, waits: impl Iterator<Item = &'a Wait>) {
        // A short one may follow a long copy to the host, which is not traced.
        let all = &self.communicators.all;
        let is_polled = |poll: &Wait| poll.is_long_poll(|id| Some(all.get(&id)?.done));
        let is_long = |wait: &&Wait| {
            matches!(wait.targets[..], [WaitTarget::Work { .. }, ..])
                && (time.since(wait.call.time) >= MOMENT || self.polls.values().any(is_polled))
        };
        for wait in waits.filter(is_long) {
            self.latest.take_if(|last| time.since(last.time) > MOMENT);
            let ended = self.latest.get_or_insert_with(|| Ended {
                waits: Vec::new(),
                time,
                released: time,
                done: all.iter().map(|(id, known)| (*id, known.done)).collect(),
            });
            if ended.waits.len() < MAX_WAITS {
                ended.waits.push(wait.clone());
            }
        }
    }

    /// `tid` is the thread that aborts, or is told of the error.
    fn give_up(&mut self, time: Time, tid: u32, mut failed: Option<Wait>) {
        if self.given_up.is_some() {
            return;
        }
        let recent = self.latest.take();
        // A wait after which the job went on had come to its proper end.
        // So had one that ended before an abort which no error led to.
        let went_on =
            |ended: &Ended| failed.is_none() || self.communicators.last_launch > Some(ended.time);
        // A watchdog times out well before it aborts. Meanwhile the abort of another rank frees the work.
        let had_timed_out = |ended: &Ended| {
            let mut own = self.polls.values().filter(|poll| poll.call.tid == tid);
            let done = |id| Some(ended.done.iter().find(|it| it.0 == id)?.1);
            own.any(|poll| poll.call.time <= ended.time && poll.is_long_poll(done))
        };
        let recent = recent.filter(|ended| {
            ended.time >= time
                || (time.since(ended.time) <= MOMENT && !went_on(ended))
                || had_timed_out(ended)
        });
        let released = recent.as_ref().map_or(time, |ended| ended.time.min(time));
        let (mut waits, done) = recent
            .map(|ended| (ended.waits, ended.done))
            .unwrap_or_default();
        for (id, turn) in &done {
            if let Some(communicator) = self.communicators.all.get_mut(id) {
                communicator.undo(*turn);
            }
        }
        if let Some(report) = failed.as_mut().filter(|it| it.targets.is_empty()) {
            let id = self.communicators.named_by(&report.call);
            // An error lets the stream go on, so the work that seemed to complete last may have met it.
            let broken = id.and_then(|id| self.communicators.all.get_mut(&id));
            broken
                .into_iter()
                .filter(|_| done.is_empty())
                .for_each(|it| it.undo(it.done_before));
            report.targets = self.in_progress(&report.call);
        }
        waits.extend(self.waits().cloned().chain(failed));
        self.given_up = (!waits.is_empty()).then_some(Ended {
            waits,
            time,
            released,
            done,
        });
    }
}

fn until(target: &WaitTarget) -> u64 {
    match target {
        WaitTarget::Work { until, .. } => *until,
        _ => 0,
    }
}
