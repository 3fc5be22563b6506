//! Pairs the probes' entry and exit events into call records.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
    time::Duration,
};

use ibtrace_ebpf::{event, spec::role, state::FoldKey};

use super::Traced;
use crate::{
    catalog::{
        Entry,
        decode::{self, Capture},
    },
    host::clock,
    trace::{Call, Family, Frame, Gap, GapKind, Record, Time, threads::Stall},
};

/// Enough to show why a call failed, even where it tried many things.
const MAX_INNER: usize = 8;
/// Far deeper than any library nests its own calls.
const MAX_DEPTH: usize = 64;

/// A call that has been entered.
struct Open {
    entry: &'static Entry,
    event: event::Call,
    payload: Vec<u8>,
    /// Whether it is part of an open call of its own family.
    nested: bool,
    inner: Vec<Call>,
    extras: Extras,
    is_announced: bool,
}

/// What the probe sent just before an event of a call.
#[derive(Default)]
pub struct Extras {
    pub file: Option<String>,
    pub stack: Vec<Frame>,
}

#[derive(Default)]
pub struct Calls {
    /// By the number in their cookies.
    functions: Vec<Traced>,
    /// The calls in progress on each (pid, tid), the outermost first.
    threads: BTreeMap<(u32, u32), Vec<Open>>,
    /// The (pid, function) pairs of which it has been said that a result is missing.
    reported: HashSet<(u32, u32)>,
    /// The (pid, name) pairs whose probes have been shed, and so may have missed an exit.
    shed: HashSet<(u32, String)>,
    /// Whether the calls with which NCCL orders its own streams get no record if they succeed.
    pub is_lean: bool,
}

impl Calls {
    pub fn add_functions(&mut self, functions: Vec<Traced>) {
        self.functions.extend(functions);
    }

    pub fn note_shed(&mut self, gap: &Gap) {
        self.shed.extend(gap.pid.zip(gap.call.clone()));
    }

    /// Returns the counter that calls like the last in `out` will be folded into, if any will.
    pub fn on_event(
        &mut self,
        capture: Capture,
        extras: Extras,
        out: &mut Vec<Record>,
    ) -> Option<FoldKey> {
        let event = capture.event;
        let entry = self.functions.get(event.cookie.function() as usize)?.entry;
        let (mut extras, mut folds) = (Some(extras), false);
        let thread = (event.head.pid, event.head.tid);
        let mut stack = self.threads.remove(&thread).unwrap_or_default();
        if event.cookie.is_entry() {
            let shallow = &stack[..stack.len().min(MAX_DEPTH - 1)];
            let caller = shallow
                .iter()
                .rposition(|open| encloses(&open.event, event));
            self.abandon_from(caller.map_or(0, |at| at + 1), &mut stack, out);
            let nested = event.read & event::Call::NESTED != 0;
            // The probe has looked at the stack, and found no call of this family in progress.
            let was_left =
                |open: &Open| open.entry.family == entry.family && !open.entry.signature.sheddable;
            if !nested && let Some(at) = stack.iter().position(was_left) {
                self.abandon_from(at, &mut stack, out);
            }
            stack.push(Open {
                entry,
                nested,
                event: *event,
                payload: capture.payload.into(),
                inner: Vec::new(),
                is_announced: false,
                extras: extras.take().unwrap_or_default(),
            });
        }
        let is_this = |open: &Open| {
            open.event.frame == event.frame
                && open.event.cookie.function() == event.cookie.function()
        };
        // An exit without an entry is of a call that began before its probes, or whose entry was lost.
        if let Some(at) = stack
            .iter()
            .rposition(is_this)
            .filter(|_| event.cookie.role() != role::ENTRY)
        {
            self.abandon_from(at + 1, &mut stack, out);
            stack[at].extras.stack = extras.map(|extras| extras.stack).unwrap_or_default();
            match event.cookie.role() {
                role::RETURN | role::RET_SITE => {
                    folds = self.close(&mut stack, Some(capture), out)
                        && event.read & event::Call::FOLDS != 0
                }
                _ => self.abandon_from(at, &mut stack, out),
            }
        }
        if !stack.is_empty() {
            self.threads.insert(thread, stack);
        }
        folds.then(|| {
            FoldKey::new(
                entry.signature.fold,
                thread.0,
                thread.1,
                event.cookie.function(),
                event.args[0],
                event.result,
            )
        })
    }

    /// For each thread, the place in its stack of the outermost call that it can be waiting in.
    fn in_flight(&self) -> impl Iterator<Item = ((u32, u32), usize)> {
        self.threads.iter().filter_map(|(thread, stack)| {
            let can_stall = |Open { entry, .. }: &Open| {
                entry.family != Family::CudaRuntime
                    && !entry.signature.waits_by_design
                    && !self.shed.contains(&(thread.0, entry.name.into()))
            };
            Some((*thread, stack.iter().position(can_stall)?))
        })
    }

    pub fn open(&self) -> Vec<Call> {
        let call = |(thread, at): (_, usize)| self.decode(&self.threads[&thread][at], None);
        self.in_flight().map(call).collect()
    }

    pub fn oldest(&self, now: Time) -> Option<Duration> {
        let began = |(thread, at): (_, usize)| self.threads[&thread][at].event.head.time;
        let first = self.in_flight().map(began).min()?;
        Some(now.since(clock::at(first)))
    }

    /// A `stall` record for each call that has been in flight for `limit`, and has had none.
    pub fn stalled(&mut self, now: Time, limit: Duration) -> Vec<Record> {
        let mut out = Vec::new();
        for (thread @ (pid, tid), at) in self.in_flight().collect::<Vec<_>>() {
            let open = &self.threads[&thread][at];
            let waited = now.since(clock::at(open.event.head.time));
            if open.is_announced || waited < limit {
                continue;
            }
            // A thread that was cancelled never returns from its call.
            if Path::new(&format!("/proc/{pid}/task/{tid}")).exists() {
                out.push(Stall::of(&self.decode(open, None), now, waited).into());
                if let Some(stack) = self.threads.get_mut(&thread) {
                    stack[at].is_announced = true;
                }
            } else if let Some(mut stack) = self.threads.remove(&thread) {
                self.abandon_from(0, &mut stack, &mut out);
            }
        }
        out
    }

    /// Writes the calls that `pid`, or every process, is still in.
    pub fn flush(&mut self, pid: Option<u32>, out: &mut Vec<Record>) {
        let range = pid.map_or((0, 0)..=(u32::MAX, u32::MAX), |pid| {
            (pid, 0)..=(pid, u32::MAX)
        });
        let stacks: Vec<_> = self.threads.extract_if(range, |_, _| true).collect();
        for (_, mut stack) in stacks {
            while !stack.is_empty() {
                self.close(&mut stack, None, out);
            }
        }
        self.shed
            .retain(|(owner, _)| pid.is_some_and(|pid| pid != *owner));
        self.reported
            .retain(|(owner, _)| pid.is_some_and(|pid| pid != *owner));
    }

    /// Ends each call that `pid` is in, whose result will not be seen.
    pub fn abandon_all(&mut self, pid: u32, out: &mut Vec<Record>) {
        let own = self
            .threads
            .extract_if((pid, 0)..=(pid, u32::MAX), |_, _| true);
        for (_, mut stack) in own.collect::<Vec<_>>() {
            self.abandon_from(0, &mut stack, out);
        }
    }

    /// Ends the call at `depth` and those inside it, which the thread has left without our seeing
    /// their results.
    fn abandon_from(&mut self, depth: usize, stack: &mut Vec<Open>, out: &mut Vec<Record>) {
        while let Some(&Open { entry, event, .. }) = stack.get(depth..).and_then(<[Open]>::last) {
            let key = (event.head.pid, event.cookie.function());
            if !self.close(stack, None, out) || !self.reported.insert(key) {
                continue;
            }
            let name = entry.name;
            let detail = format!(
                "the result of {name} was not seen: it left by a jump or an exception, or the event was lost"
            );
            let (time, pid) = (clock::at(event.head.time), Some(event.head.pid));
            out.push(Gap::new(time, GapKind::ReturnNotSeen, pid, detail).about(name));
        }
    }

    /// Ends the innermost call. Returns whether it got a record of its own.
    fn close(
        &self,
        stack: &mut Vec<Open>,
        returned: Option<Capture>,
        out: &mut Vec<Record>,
    ) -> bool {
        let Some(open) = stack.pop() else {
            return false;
        };
        let entry = open.entry;
        if returned.is_none()
            && self
                .shed
                .contains(&(open.event.head.pid, entry.name.into()))
        {
            return false;
        }
        // They are four in ten of what is left, and waits are followed without them.
        if self.is_lean
            && matches!(entry.name, "cuEventRecord" | "cuStreamWaitEvent")
            && returned.is_some_and(|it| it.event.result as u32 == 0)
            && (stack.last()).is_some_and(|outer| outer.entry.family == Family::Nccl)
        {
            return false;
        }
        let mut call = self.decode(&open, returned);
        (call.inner, call.stack) = (open.inner, open.extras.stack);
        if let Some(name) = open.extras.file {
            call.object.insert("file", name.into());
        }
        if let Some(outer) = stack
            .iter_mut()
            .rev()
            .find(|outer| open.nested && outer.entry.family == entry.family)
        {
            let failures = if call.error.is_some() {
                vec![Call {
                    stack: Vec::new(),
                    ..call
                }]
            } else {
                call.inner
            };
            outer.inner.extend(failures);
            // The last failures are the ones that decided the outcome.
            outer
                .inner
                .drain(..outer.inner.len().saturating_sub(MAX_INNER));
            return false;
        }
        if open.nested {
            // The call that it is part of was lost, and has been counted as that.
            return false;
        }
        call.within = stack
            .iter()
            .find(|outer| !outer.entry.signature.sheddable)
            .map(|outer| outer.entry.name.into());
        out.push(Record::Call(call));
        true
    }

    fn decode(&self, open: &Open, returned: Option<Capture>) -> Call {
        let (event, payload) = (&open.event, &open.payload[..]);
        let Traced { entry, symbol } = &self.functions[event.cookie.function() as usize];
        let time = clock::at(event.head.time);
        Call {
            symbol: (symbol != entry.name).then(|| symbol.clone()),
            ..decode::call(entry, time, Capture { event, payload }, returned)
        }
    }
}

/// Whether `open` can still be in progress when `entered` begins on the same thread. Stacks grow
/// down, and a tail call reuses its caller's frame.
fn encloses(open: &event::Call, entered: &event::Call) -> bool {
    let tail_call = entered.read & event::Call::NESTED != 0
        && open.cookie.function() != entered.cookie.function();
    open.frame > entered.frame || (open.frame == entered.frame && tail_call)
}
