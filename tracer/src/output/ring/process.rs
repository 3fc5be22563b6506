//! What is kept of one process.

use std::collections::HashMap;

use super::{
    kept::{Kept, Readings, Slots},
    objects::{COMM, Gathering, Objects, Shared},
    operations::Operations,
    sockets::Sockets,
};
use crate::{
    analysis::{benign, jobs::Id},
    catalog::meaning::Effect,
    trace::{Call, Family, Record, Time},
};

/// Of failures that are alike, the first ones and the latest.
const MAX_ALIKE: usize = 16;
const MAX_FAILURES: usize = 256;
const KEPT_SPANS: u64 = 32;
const MAX_THREADS: usize = 4096;
/// The arguments that tell apart the calls which name no object.
const DISTINCTIONS: [&str; 4] = ["dev", "ordinal", "peerDev", "peerContext"];

/// A failure that the process has not got past, with how things stood.
struct Failure {
    call: Call,
    outcome: String,
    lines: Vec<Kept>,
    objects: Vec<Shared>,
}

/// The records that precede a thread's next call.
#[derive(Default)]
struct Prelude {
    lines: Vec<Kept>,
    /// Of failed completions: the queue pair and the status.
    completions: Vec<(u64, String)>,
}

#[derive(Default)]
pub struct Process {
    /// The places of its first record and, once it has ended, of its last.
    pub began: u64,
    pub ended: Option<u64>,
    /// Whether it has used a traced library, or ended badly.
    pub matters: bool,
    /// Under `--all`: its job, and the place by which that had ended.
    pub job: Option<Id>,
    pub job_ended: Option<u64>,
    /// Its `process`, `library`, `queue_pair` and `exit` records.
    identity: Vec<Kept>,
    facts: Slots,
    pub others: Slots,
    /// Of its connections and GPUs.
    pub samples: Readings,
    /// The first reading of each, from which the traced calls count on, and the latest.
    pub communicators: Slots,
    pub objects: Objects,
    pub operations: Operations,
    pub sockets: Sockets,
    failures: Vec<Failure>,
    preludes: HashMap<u32, Prelude>,
    /// By thread: a call that was not seen to return, or a stall with the object that it polls.
    waits: HashMap<u32, (Kept, Time, Option<String>)>,
    /// The latest reading of its threads and sockets.
    reading: (Time, Vec<Kept>),
    /// The one before it, which shows whether a thread has woken since.
    earlier_reading: Vec<Kept>,
}

/// What a poll asks about.
fn subject(call: &Call) -> Option<&str> {
    call.subject().or_else(|| {
        call.text("comm")
            .filter(|_| call.args.contains_key("asyncError"))
    })
}

impl Process {
    pub fn add(&mut self, record: &Record, line: &Kept) {
        match record {
            Record::Call(call) => self.add_call(call, line),
            Record::Connection(connection) => self.sockets.add_connection(connection, line),
            Record::Port(port) => self
                .facts
                .put(format!("port {} {}", port.device, port.port), line),
            Record::Allowance(_) => self.facts.replace("allowance".into(), line),
            Record::Network(_) => self.facts.replace("network".into(), line),
            Record::Retransmits(it) => {
                let ends = format!("{} {}", it.local, it.peer);
                self.samples.add(ends, line);
            }
            Record::Gpu(gpu) => self.samples.add(gpu.bus.clone(), line),
            Record::Library(library) => {
                self.facts.put(format!("library {}", library.path), line);
            }
            Record::Memory(memory) => self.prelude(memory.tid).lines.push(line.clone()),
            Record::Completion(completion) => {
                let prelude = self.prelude(completion.tid);
                prelude.lines.push(line.clone());
                prelude
                    .completions
                    .push((completion.qp_num, completion.status.name.clone()));
            }
            Record::Stall(stall) => {
                let polled = subject(&stall.call).filter(|_| stall.call.duration_ns.is_some());
                self.wait(&stall.call, line, polled);
            }
            Record::Thread(thread) => self.add_to_reading(thread.time, line),
            Record::Socket(socket) => self.add_to_reading(socket.time, line),
            Record::Communicator(state) => {
                self.matters = true;
                let key = format!("{:?} {:?}", state.comm, state.id);
                self.communicators.put(key, line);
            }
            Record::Profile(_) => {}
            Record::ProxySpan(span) => {
                let key = format!("span {}", span.operation % KEPT_SPANS);
                self.facts.replace(key, line);
            }
            Record::Exit(exit) => {
                self.matters |= exit.status.is_crash();
                self.identity.push(line.clone());
            }
            _ => self.identity.push(line.clone()),
        }
    }

    fn prelude(&mut self, tid: u32) -> &mut Prelude {
        if self.preludes.len() >= MAX_THREADS {
            self.preludes.clear();
        }
        self.preludes.entry(tid).or_default()
    }

    fn wait(&mut self, call: &Call, line: &Kept, polled: Option<&str>) {
        if self.waits.len() < MAX_THREADS {
            self.waits.insert(
                call.tid,
                (line.clone(), call.time, polled.map(String::from)),
            );
        }
    }

    fn add_to_reading(&mut self, time: Time, line: &Kept) {
        if self.reading.0 != time {
            self.earlier_reading = std::mem::replace(&mut self.reading, (time, Vec::new())).1;
        }
        self.reading.1.push(line.clone());
    }

    fn add_call(&mut self, call: &Call, line: &Kept) {
        let family = call.family();
        self.matters |= !matches!(family, Family::Sockets | Family::Other);
        self.waits.retain(|tid, (_, since, polled)| match polled {
            Some(polled) => subject(call) != Some(polled) || call.reported_error().is_some(),
            // A count of repeats can be written while its thread is already in a later call.
            None => *tid != call.tid || call.time < *since,
        });
        let has_failed = self.add_failure(call, line);
        let worked = call.was_accepted();
        if worked && !has_failed {
            self.failures.retain(|failure| {
                failure.call.error.is_none() || !benign::recovers(call, &failure.call)
            });
        }
        if call.duration_ns.is_none() {
            self.wait(call, line, None);
        }
        if family == Family::Cuda {
            self.operations.follow_graphs(call, line);
        }
        match call.effect() {
            Effect::StartsGroup | Effect::EndsGroup | Effect::DiscardsGroup => {
                self.operations.add_bracket(call, line)
            }
            Effect::Enqueues(_) if let Some(handle) = call.text("comm") => {
                let communicator = self.objects.get(COMM, handle, line.place);
                self.operations.add(call, line, communicator);
            }
            _ if has_failed && call.error.is_some() || call.duration_ns.is_none() => {}
            _ if family == Family::Sockets => self.sockets.add_call(call, line),
            _ => {
                if family == Family::Cuda && worked {
                    self.operations.add_follower(call, line);
                }
                // The thread's context says which GPU a communicator is on.
                let context = || self.others.latest("cuCtx").cloned().collect();
                if !self.objects.add(call, line, context) {
                    self.add_other(call, line);
                }
            }
        }
    }

    fn add_other(&mut self, call: &Call, line: &Kept) {
        let mut kind = call.name.to_string();
        for value in DISTINCTIONS.into_iter().filter_map(|name| call.arg(name)) {
            kind += &format!(" {value}");
        }
        if call.name.starts_with("cuCtx") {
            kind += &format!(" {}", call.tid);
        }
        self.others.put(kind, line);
    }

    fn add_failure(&mut self, call: &Call, line: &Kept) -> bool {
        let prelude = self.preludes.remove(&call.tid).unwrap_or_default();
        let status = prelude
            .completions
            .first()
            .map(|(_, status)| status.clone());
        let Some(outcome) = status.or_else(|| benign::failure(call, true)) else {
            return false;
        };
        let is_alike = |known: &Failure| known.call.name == call.name && known.outcome == outcome;
        if self.failures.iter().filter(|known| is_alike(known)).count() >= MAX_ALIKE {
            self.failures
                .iter()
                .rposition(is_alike)
                .map(|latest| self.failures.remove(latest));
        }
        self.failures.truncate(MAX_FAILURES - 1);
        let numbers = prelude.completions.iter().map(|(number, _)| *number);
        let mut objects = self.objects.named_by(call);
        objects.extend(numbers.filter_map(|number| self.objects.queue_pair(number)));
        let mut lines = prelude.lines;
        lines.extend(self.facts.latest("").chain([line]).cloned());
        let call = Call {
            inner: Vec::new(),
            stack: Vec::new(),
            ..call.clone()
        };
        self.failures.push(Failure {
            call,
            outcome,
            lines,
            objects,
        });
        self.matters = true;
        true
    }

    /// Drops the later half of its failures, and says whether it had more than one.
    pub fn halve_failures(&mut self) -> bool {
        let before = self.failures.len();
        self.failures.truncate(before.div_ceil(2));
        before > 1
    }

    pub fn gather(&self, into: &mut Gathering) {
        into.add(
            self.identity
                .iter()
                .chain(self.facts.lines())
                .chain(self.others.lines()),
        );
        into.add(self.communicators.lines().chain(self.samples.lines()));
        into.add(self.sockets.lines().chain(&self.reading.1));
        into.add(&self.earlier_reading);
        into.add(self.preludes.values().flat_map(|prelude| &prelude.lines));
        into.add(self.waits.values().map(|(line, ..)| line));
        self.objects.gather(into);
        self.operations.gather(into);
        for failure in &self.failures {
            into.add(&failure.lines);
            failure
                .objects
                .iter()
                .for_each(|object| into.add_object(object));
        }
    }
}
