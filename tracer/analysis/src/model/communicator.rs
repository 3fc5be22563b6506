//! One process's end of a communicator: where it came from, and what was enqueued on it.

use std::{
    collections::{BTreeMap, VecDeque},
    rc::Rc,
};

use super::{
    communicators::WaitTarget,
    found::Found,
    operation::{Lane, Operation},
    spans::Spans,
};
use crate::trace::{Call, Time, communicator::CommunicatorState};

/// A CPU can run about this many launches ahead of its GPU, and so of other ranks.
const WINDOW: usize = 1024;
/// Far more than one rank has peers.
const MAX_LANES: usize = 1 << 16;

/// Names a communicator within its process. Unlike a handle, it is never used again.
pub type Id = u64;

/// What ties it to its ends in other processes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    /// `uses` counts the earlier times that the process joined this id as this rank.
    Joined {
        id: String,
        uses: usize,
        rank: u32,
        size: u32,
    },
    /// With its siblings, by one `ncclCommInitAll`.
    Local { first: Id, rank: u32, size: u32 },
    Split {
        parent: Id,
        number: u64,
        color: i64,
        key: i64,
    },
    /// `uses` counts the earlier times that the process resized this parent in this way.
    Resized {
        parent: Id,
        change: Resize,
        uses: usize,
        /// By which new ranks join. Only one of the parent's ranks need have it.
        id: Option<String>,
    },
    /// It was made before tracing began, or by a call whose other ranks cannot be told.
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resize {
    /// Without these ranks, which are sorted.
    Shrink(Vec<u32>),
    /// To this size.
    Grow(u32),
}

impl Resize {
    /// The new rank and size of a rank of the parent, as in NCCL's src/init.cc.
    pub fn apply(&self, rank: u32, size: u32) -> Option<(u32, u32)> {
        let (rank, size) = match self {
            Self::Shrink(excluded) => (
                rank.checked_sub(excluded.binary_search(&rank).err()? as u32)?,
                size.checked_sub(excluded.len() as u32)?,
            ),
            Self::Grow(size) => (rank, *size),
        };
        (rank < size).then_some((rank, size))
    }
}

/// The calls of one kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub calls: u64,
    pub bytes: u64,
    pub smallest: u64,
    pub largest: u64,
}

#[derive(Debug, Default)]
pub struct Communicator {
    pub origin: Origin,
    /// 0 until the call that makes it has returned.
    pub handle: u64,
    pub created: Option<Rc<Call>>,
    pub is_ready: bool,
    /// The call that began to finalize or destroy it.
    pub closed: Option<Rc<Call>>,
    /// Whether a call on it failed, or reported an error.
    pub has_failed: bool,
    /// The ordinal of its GPU, among those that the process sees.
    pub device: Option<u64>,
    /// Whether work on it was captured into a CUDA graph.
    pub is_captured: bool,
    /// How much of that is in graphs whose launches cannot be told from others.
    pub unfollowed: u64,
    /// What it goes on with after a call has returned, if it does not block.
    pub busy_with: Option<WaitTarget>,
    pub splits: u64,
    /// The latest turn that is known to have completed.
    pub done: u64,
    pub done_before: u64,
    /// When that became known.
    pub done_at: Time,
    /// The latest operations, in their order.
    pub window: VecDeque<Operation>,
    pub tallies: BTreeMap<&'static str, Tally>,
    /// How many operations a ring dropped.
    pub omitted: u64,
    /// What readings of it have shown.
    pub found: Option<Box<Found>>,
    pub spans: Spans,
    issued: BTreeMap<Lane, u64>,
    history: Option<u32>,
}

impl Communicator {
    pub fn new(origin: Origin, created: Option<Rc<Call>>) -> Self {
        Self {
            origin,
            is_ready: created.is_none(),
            created,
            history: Some(0),
            ..Self::default()
        }
    }

    /// The communicator that it was split or resized from.
    pub fn parent(&self) -> Option<Id> {
        match self.origin {
            Origin::Split { parent, .. } | Origin::Resized { parent, .. } => Some(parent),
            _ => None,
        }
    }

    pub fn launch(&mut self, mut operation: Operation, turn: u64) {
        let bytes = operation.bytes();
        let tally = self.tallies.entry(operation.kind.words).or_insert(Tally {
            smallest: bytes,
            ..Tally::default()
        });
        tally.calls += 1;
        tally.bytes = tally.bytes.saturating_add(bytes);
        (tally.smallest, tally.largest) = (tally.smallest.min(bytes), tally.largest.max(bytes));
        if operation.is_empty() {
            return;
        }
        self.spans.launch(&operation);
        if let Some(found) = &mut self.found {
            found.launch(&operation);
        }
        if operation.lane() == Lane::Collectives {
            self.history = self.history.map(|earlier| operation.history_after(earlier));
            operation.history = self.history;
        }
        (operation.number, operation.turn) = (self.count(operation.lane(), 1), turn);
        if self.window.len() == WINDOW {
            self.window.pop_front();
        }
        self.window.push_back(operation);
    }

    pub fn read(&mut self, state: CommunicatorState) {
        self.device = self.device.or(state.device.map(u64::from));
        let is_whole = self.omitted == 0 && self.window.len() < WINDOW;
        let first = || Box::new(Found::after(&self.window, is_whole));
        let found = self.found.get_or_insert_with(first);
        let earlier = found.read(state, &self.window);
        if let Some(earlier) = earlier.filter(|_| self.origin == Origin::Unknown) {
            self.count(Lane::Collectives, earlier);
            self.history = None;
            let traced = self.window.iter_mut();
            for operation in traced.filter(|it| it.lane() == Lane::Collectives) {
                operation.number = operation.number.saturating_add(earlier);
                operation.history = None;
            }
        }
    }

    /// Takes the operations that a dump has kept, which have their numbers and are in the order of their turns.
    pub fn restore(
        &mut self,
        operations: impl Iterator<Item = Operation>,
        collectives: Option<u64>,
    ) {
        self.window = operations.collect();
        let numbers = self.window.iter().map(|it| (it.lane(), it.number));
        for (lane, number) in numbers.chain(collectives.map(|count| (Lane::Collectives, count))) {
            let issued = self.issued.entry(lane).or_default();
            *issued = number.max(*issued);
        }
    }

    pub fn complete(&mut self, turn: u64, time: Time) {
        if turn > self.done {
            self.done_before = std::mem::replace(&mut self.done, turn);
            self.done_at = time;
        }
    }

    /// Takes back what seemed to complete after this turn.
    pub fn undo(&mut self, turn: u64) {
        if turn < self.done {
            (self.done, self.done_at) = (turn, Time::default());
        }
    }

    /// Counts sends or receives of which nothing else is known.
    pub fn omit(&mut self, lane: Lane, count: u64) {
        if count > 0 {
            self.found = None;
            self.count(lane, count);
            self.omitted = self.omitted.saturating_add(count);
        }
    }

    /// The same for collectives. Their digest counts if they were the first ones.
    pub fn omit_collectives(&mut self, count: u64, history: Option<u32>) {
        if count > 0 {
            self.history = history.filter(|_| self.issued(Lane::Collectives) == 0);
            self.omit(Lane::Collectives, count);
        }
    }

    fn count(&mut self, lane: Lane, more: u64) -> u64 {
        if self.issued.len() >= MAX_LANES && !self.issued.contains_key(&lane) {
            self.origin = Origin::Unknown;
            return 0;
        }
        let issued = self.issued.entry(lane).or_default();
        *issued = issued.saturating_add(more);
        *issued
    }

    pub fn issued(&self, lane: Lane) -> u64 {
        self.issued.get(&lane).copied().unwrap_or(0)
    }

    /// Those in which it has issued anything.
    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.issued.keys().copied()
    }

    pub fn in_lane(&self, lane: Lane) -> impl DoubleEndedIterator<Item = &Operation> {
        let all = self.window.iter();
        all.filter(move |operation| operation.lane() == lane)
    }

    pub fn find(&self, lane: Lane, number: u64) -> Option<&Operation> {
        self.in_lane(lane).rfind(|found| found.number == number)
    }

    /// The operations of the turns after `after`, up to `until`.
    pub fn between(
        &self,
        after: u64,
        until: u64,
    ) -> impl DoubleEndedIterator<Item = &Operation> + Clone {
        let place = |turn| self.window.partition_point(|found| found.turn <= turn);
        self.window
            .range(place(after).min(place(until))..place(until))
    }

    /// The latest turn up to `until` whose launch had returned at `time`.
    pub fn turn_at(&self, time: Time, until: u64) -> u64 {
        let mut operations = self.between(0, until);
        let latest = operations.rfind(|operation| operation.time <= time);
        latest.map_or(0, |operation| operation.turn)
    }

    /// When it was last made or given work.
    pub fn last_used(&self) -> Option<Time> {
        let created = self.created.as_ref().map(|call| call.time);
        self.window.back().map(|latest| latest.time).or(created)
    }
}
