//! Merges the ring of calls with the follower's notices into one ordered stream of records.

use std::{collections::VecDeque, time::Duration};

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use bytemuck::{Pod, Zeroable, bytes_of_mut, try_pod_read_unaligned};
use ibtrace_ebpf::{
    event::{self, Head, kind},
    state::{MAX_THREADS, shared},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc::UnboundedReceiver,
    time::{self, Instant},
};

use super::{
    Notice,
    calls::{Calls, Extras},
    environment::Environment,
    facts,
    folds::Folds,
    kernel::Shared,
    pace::Pace,
    proxy_spans::ProxySpans,
    stack::failed_call::CallStacks,
};
use crate::{
    catalog::decode::{Capture, c_string},
    hash::HashMap,
    host::clock,
    trace::{Completion, Exit, Gap, GapKind, Process, Record, Time},
};

/// Events to take before the caller may look at signals again. So few records stay in the cache.
const BATCH: usize = 512;

pub struct Stream {
    ring: AsyncFd<RingBuf<MapData>>,
    notices: UnboundedReceiver<(Time, Notice)>,
    /// Notices that wait for the ring to catch up with them.
    held: VecDeque<(Time, Notice)>,
    /// Whether the last `take` stopped at the end of its batch.
    behind: bool,
    /// Of the last event that was taken.
    latest: Time,
    /// Until when the ring is left alone.
    nap: Option<Instant>,
    state: State,
}

struct State {
    shared: Shared,
    calls: Calls,
    environment: Environment,
    stacks: CallStacks,
    folds: Folds,
    proxy_spans: ProxySpans,
    /// What waits for the next event of a call, by thread.
    extras: HashMap<u32, Extras>,
    completions: Vec<Completion>,
    /// Empty between events, and kept for its memory.
    made: Vec<Record>,
    /// The events, and the calls among them, whose loss has been recorded.
    lost: (u64, u64),
    job_gone: bool,
    pace: Pace,
}

impl Stream {
    pub fn new(
        ring: RingBuf<MapData>,
        shared: Shared,
        folds: Folds,
        notices: UnboundedReceiver<(Time, Notice)>,
        environment: Environment,
        proxy_spans: ProxySpans,
    ) -> Result<Self> {
        let state = State {
            shared,
            calls: Calls::default(),
            environment,
            stacks: CallStacks::new(),
            folds,
            proxy_spans,
            extras: HashMap::default(),
            completions: Vec::new(),
            made: Vec::new(),
            lost: (0, 0),
            job_gone: false,
            pace: Pace::default(),
        };
        // SAFETY: the ring owns its descriptor, and never changes it.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
            .map_err(std::io::Error::from)?;
        Ok(Self {
            ring,
            notices,
            held: VecDeque::new(),
            behind: false,
            latest: Time::default(),
            nap: None,
            state,
        })
    }

    /// Waits until `take` has something to do.
    pub async fn ready(&mut self) {
        if self.behind {
            return tokio::task::yield_now().await;
        }
        tokio::select! {
            Ok(mut guard) = self.ring.readable(), if self.nap.is_none() => guard.clear_ready(),
            () = time::sleep_until(self.nap.unwrap_or_else(Instant::now)), if self.nap.is_some() => {}
            Some(notice) = self.notices.recv() => self.held.push_back(notice),
        }
    }

    /// Whether every process of the job has exited, and all that it did has been taken.
    pub fn job_gone(&self) -> bool {
        self.state.job_gone
    }

    /// The next batch of records.
    pub fn take(&mut self) -> Vec<Record> {
        let mut out = Vec::with_capacity(BATCH / 2);
        out.extend(self.state.environment.begin());
        self.behind = true;
        for _ in 0..BATCH {
            // A notice is sent before the links that it concerns are made. So those received before
            // the ring is found empty follow all its events, and those that an event needs have come.
            let settled = self.held.len();
            let item = self.ring.get_mut().next();
            self.held
                .extend(std::iter::from_fn(|| self.notices.try_recv().ok()));
            let event = item
                .as_deref()
                .and_then(|bytes| Some((read::<Head>(bytes)?, bytes)));
            let Some((head, bytes)) = event else {
                self.held
                    .drain(..settled)
                    .for_each(|(_, notice)| self.state.on_notice(notice, &mut out));
                self.state.note_losses(clock::now(), &mut out);
                self.behind = !self.held.is_empty();
                let nap = self
                    .state
                    .pace
                    .emptied(Duration::from_nanos(clock::monotonic()));
                self.nap = (!nap.is_zero()).then(|| Instant::now() + nap);
                break;
            };
            self.state.pace.count();
            self.latest = clock::at(head.time);
            while let Some((_, notice)) = self.held.pop_front_if(|(time, _)| *time <= self.latest) {
                self.state.on_notice(notice, &mut out);
            }
            self.state.on_event(head, bytes, &mut out);
        }
        out
    }

    /// Makes the probes report nothing more, however long they take to remove.
    pub fn stop_recording(&mut self) {
        self.state.shared.set(shared::STOPPED, 1);
    }

    pub fn calls(&mut self) -> &mut Calls {
        &mut self.state.calls
    }

    pub fn sample(&mut self) -> Vec<Record> {
        self.state.environment.sample()
    }

    pub fn ports_read(&self) -> Option<Time> {
        self.state.environment.ports.last_read()
    }

    pub fn watch_closely(&mut self) {
        self.state.environment.is_watched = true;
    }

    /// Whether the last `take` emptied the ring, or came to an event that is later than `time`.
    pub fn has_passed(&self, time: Time) -> bool {
        !self.behind || self.latest > time
    }

    pub fn is_behind(&self) -> bool {
        self.behind
    }

    /// The calls that are still in progress, and those that have only been counted.
    pub fn finish(&mut self) -> Vec<Record> {
        let mut out = self.state.environment.finish();
        self.state.end_program(None, &mut out);
        self.state.environment.ports.end_pause();
        out.extend(self.read_host());
        out
    }

    pub fn read_host(&mut self) -> Vec<Record> {
        let mut out = self.state.environment.ports.counters();
        out.extend(self.state.environment.renew());
        out
    }
}

fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    try_pod_read_unaligned(bytes.get(..size_of::<T>())?).ok()
}

impl State {
    fn on_notice(&mut self, notice: Notice, out: &mut Vec<Record>) {
        self.pace.alert(Duration::from_nanos(clock::monotonic()));
        match notice {
            Notice::Functions(functions) => self.calls.add_functions(functions),
            Notice::Sysfs(pid, sysfs) => self.environment.ports.set_view(pid, sysfs),
            Notice::Variables(pid, variables) => self.environment.note_variables(pid, variables),
            Notice::Device(pid, device) => {
                out.extend(self.environment.ports.read(pid, &device, None))
            }
            Notice::Adopted(pid) => self.environment.adopt(pid, out),
            Notice::Modules(pid, modules) => self.stacks.set_modules(pid, &modules),
            Notice::Unprobed(pid) => self.calls.abandon_all(pid, out),
            Notice::Hooks(pid, hooks) => self.proxy_spans.set_hooks(pid, hooks),
            Notice::Urgent => {}
            Notice::JobGone => self.job_gone = true,
            Notice::Record(record) => {
                if let Record::Process(Process { pid, .. }) | Record::Exit(Exit { pid, .. }) =
                    *record
                {
                    self.end_program(Some(pid), out);
                    self.environment.ports.forget(pid);
                    self.stacks.forget(pid);
                    self.proxy_spans.forget(pid);
                }
                match &*record {
                    Record::Gap(gap) if gap.kind == GapKind::Shed => self.calls.note_shed(gap),
                    Record::Library(library) => self.environment.note_library(library),
                    Record::Exit(exit) => self.environment.exited(exit.pid),
                    _ => {}
                }
                out.push(*record);
            }
        }
    }

    fn on_event(&mut self, head: Head, bytes: &[u8], out: &mut Vec<Record>) -> Option<()> {
        if head.lost.wrapping_sub(self.lost.0 as u32).cast_signed() > 0 {
            self.note_losses(clock::at(head.time), out);
        }
        match head.kind {
            kind::CALL => {
                let mut event = event::Call::zeroed();
                let (sent, payload) = bytes.split_at(bytes.len().min(size_of_val(&event)));
                bytes_of_mut(&mut event)[..sent.len()].copy_from_slice(sent);
                self.on_call(
                    Capture {
                        event: &event,
                        payload,
                    },
                    out,
                );
            }
            kind::FOLDED => {
                let folded = read::<event::Folded>(bytes)?;
                out.extend(self.folds.end(&folded.key, &folded.fold));
            }
            kind::STACK => {
                let stack = read::<event::Stack>(bytes)?;
                self.extras.entry(head.tid).or_default().stack =
                    self.stacks.unwind(stack, &bytes[size_of_val(&stack)..]);
            }
            kind::FILE => {
                let name = c_string(&read::<event::File>(bytes)?.name);
                self.extras.entry(head.tid).or_default().file = Some(name);
            }
            kind::COMPLETION => self.completions.push(facts::completion(&read(bytes)?)?),
            kind::PROXY => out.push(Record::ProxySpan(self.proxy_spans.on_event(&read(bytes)?)?)),
            kind::LIMITS => out.push(Record::Memory(facts::memory(&read(bytes)?))),
            kind::CONNECTION => {
                let connection = facts::connection(&read(bytes)?);
                if !connection.established {
                    self.environment.before_refusal(connection.pid, out);
                }
                out.push(Record::Connection(connection));
            }
            _ => {}
        }
        Some(())
    }

    fn on_call(&mut self, capture: Capture, out: &mut Vec<Record>) {
        let mut made = std::mem::take(&mut self.made);
        let extras = self
            .extras
            .remove(&capture.event.head.tid)
            .unwrap_or_default();
        if let Some((key, Record::Call(call))) = self
            .calls
            .on_event(capture, extras, &mut made)
            .zip(made.last())
        {
            self.folds.begin(key, call, out);
        }
        for record in made.drain(..) {
            if let Record::Call(call) = &record {
                self.proxy_spans.note_call(call);
                let work_failed = self.completions.iter().any(|failed| failed.tid == call.tid);
                self.environment.before(call, work_failed, out);
                // Only the poll knows its device.
                let own = self
                    .completions
                    .extract_if(.., |completion| completion.tid == call.tid);
                out.extend(own.map(|completion| {
                    Record::Completion(Completion {
                        device: call.device().map(String::from),
                        ..completion
                    })
                }));
            }
            out.push(record);
        }
        self.made = made;
    }

    /// Writes all that is held back of `pid`, or of every process.
    fn end_program(&mut self, pid: Option<u32>, out: &mut Vec<Record>) {
        out.extend(
            self.completions
                .extract_if(.., |completion| pid.is_none_or(|pid| pid == completion.pid))
                .map(Record::Completion),
        );
        self.folds.sweep(pid, out);
        self.calls.flush(pid, out);
        self.environment.end_program(pid, out);
    }

    fn note_losses(&mut self, time: Time, out: &mut Vec<Record>) {
        let lost = (
            self.shared.get(shared::LOST_EVENTS),
            self.shared.get(shared::LOST_CALLS),
        );
        let (events, calls) = (lost.0 - self.lost.0, lost.1 - self.lost.1);
        if events + calls > 0 {
            let detail = if self.shared.get(shared::CROWDED) == 0 {
                format!(
                    "ibtrace fell behind and {calls} calls were lost ({events} events); --quiet and a faster -o help"
                )
            } else {
                self.shared.set(shared::CROWDED, 0);
                format!(
                    "{calls} calls were lost, as ibtrace has room for {MAX_THREADS} threads; trace fewer processes"
                )
            };
            out.push(Record::Gap(Gap {
                calls: Some(calls),
                ..Gap::new(time, GapKind::LostEvents, None, detail)
            }));
            self.lost = lost;
            self.proxy_spans.note_loss();
        }
    }
}
