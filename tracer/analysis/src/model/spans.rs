//! The sampled spans of one communicator's proxy thread, each tied to the call that enqueued it.
//!
//! A span has no size, and its number may count from before the trace. But no span is queued before
//! its call, and most right after it, which gives the distance between the two counts.

use std::collections::{BTreeMap, VecDeque};

use super::operation::Operation;
use crate::trace::{ProxySpan, Time};

/// The collectives that have a number in the proxy. NCCL makes sends and receives of the others.
const NUMBERED: [&str; 5] = [
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "reduce",
];
const MAX_VOTES: usize = 32;
/// The latest are all kept, and the others thinned out evenly.
const LATEST: usize = 64;
const MAX_SAMPLES: usize = 320;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub operation: u64,
    pub rank: u32,
    pub kind: &'static str,
    /// Of the count that the call was given.
    pub bytes: u64,
    pub is_ring: bool,
    pub queued: Time,
    pub first_sent: Option<Time>,
    pub end: Time,
}

#[derive(Debug, Default)]
pub struct Spans {
    /// The communicator's hash and size.
    pub identity: Option<(String, u32)>,
    pub samples: Vec<Sample>,
    launched: u64,
    /// For the latest spans: how many numbered calls had been made, less the span's own number.
    distances: VecDeque<i128>,
    level: u32,
}

impl Spans {
    pub fn launch(&mut self, operation: &Operation) {
        self.launched += u64::from(NUMBERED.contains(&operation.kind.words));
    }

    /// `window` has the latest operations. `is_whole` says that all before them were launched here too.
    pub fn add(&mut self, span: &ProxySpan, window: &VecDeque<Operation>, is_whole: bool) {
        let identity = (span.id.clone(), span.size);
        if *self.identity.get_or_insert_with(|| identity.clone()) != identity {
            return;
        }
        let Some(call) = self.call_of(span, window, is_whole) else {
            return;
        };
        let after = |nanos: u64| Time(span.time.0.saturating_add(nanos));
        self.samples.push(Sample {
            operation: span.operation,
            rank: span.rank,
            kind: call.kind.words,
            bytes: call.bytes(),
            is_ring: span.is_ring,
            queued: span.time,
            first_sent: span.first_sent_ns.map(after),
            end: after(span.duration_ns),
        });
        if self.samples.len() >= MAX_SAMPLES {
            self.thin_out();
        }
    }

    fn call_of<'a>(
        &mut self,
        span: &ProxySpan,
        window: &'a VecDeque<Operation>,
        is_whole: bool,
    ) -> Option<&'a Operation> {
        let numbered = (window.iter().enumerate().rev())
            .filter(|(_, it)| NUMBERED.contains(&it.kind.words))
            .zip((0..self.launched).rev());
        let mut possible = numbered
            .filter(|((_, it), _)| it.time <= span.time && span.call == it.kind.call)
            .map(|((at, it), number)| (at, it, i128::from(number) - i128::from(span.operation)))
            .peekable();
        let (_, latest, distance) = *possible.peek()?;
        // A graph's collectives are queued only once the GPU comes to them.
        let distance = match latest.is_replayed {
            true => is_whole.then_some(0)?,
            false => distance,
        };
        if self.distances.len() == MAX_VOTES {
            self.distances.pop_front();
        }
        self.distances.push_back(distance);
        let mut votes = BTreeMap::<_, usize>::new();
        for distance in &self.distances {
            *votes.entry(*distance).or_default() += 1;
        }
        // A late proxy gives too large a distance. Too small a one is rare: the span came before the call's record.
        let most = *votes.values().max()?;
        let (distance, votes) = votes.into_iter().find(|it| 4 * it.1 >= most)?;
        if votes == 1 && !(is_whole && distance == 0) {
            return None;
        }
        let (at, call, _) = possible.find(|it| it.2 == distance)?;
        // The operations of a group run side by side, and in another order.
        let neighbours = [at.wrapping_sub(1), at + 1].map(|at| window.get(at));
        let is_grouped = neighbours.iter().flatten().any(|it| it.turn == call.turn);
        (call.is_replayed || !is_grouped).then_some(call)
    }

    fn thin_out(&mut self) {
        let latest = self.samples.split_off(self.samples.len() - LATEST);
        loop {
            (self.samples).retain(|it| ProxySpan::priority(it.operation) >= self.level);
            if self.samples.len() <= MAX_SAMPLES - 2 * LATEST {
                break;
            }
            self.level += 1;
        }
        self.samples.extend(latest);
    }
}
