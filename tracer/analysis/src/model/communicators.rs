//! Follows a process's NCCL calls into its communicators.

use std::{collections::BTreeMap, rc::Rc};

use super::{
    communicator::{Communicator, Id, Origin, Resize},
    graphs::Graphs,
    operation::{Lane, Operation},
    streams::Streams,
};
use crate::{
    catalog::meaning::{Effect, IN_PROGRESS, Object, Ranks},
    hash::HashMap,
    trace::{
        Call, Omitted, ProxySpan, Time,
        communicator::{CommunicatorState, Phase},
        pointer,
    },
};

/// Of more than this many, the oldest that were closed are forgotten first.
const MAX_COMMUNICATORS: usize = 1024;
/// A group that holds more is taken to launch them as it goes.
const MAX_HELD: usize = 1 << 16;
const MAX_GROUPS: usize = 1024;
/// Far more than NCCL has been run with.
pub const MAX_RANKS: u32 = 1 << 20;
const NO_COLOR: i64 = -1;

/// What a call that does not return is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitTarget {
    /// The other ranks of a new communicator.
    Join(Id),
    /// The other ranks' split with this number.
    Split(Id, u64),
    /// The operations of the turns after `after`, up to `until`.
    Work { of: Id, after: u64, until: u64 },
    /// The other ranks' call that finalizes or destroys it.
    Close(Id),
}

impl WaitTarget {
    pub fn communicator(self) -> Id {
        let (Self::Join(id) | Self::Split(id, _) | Self::Work { of: id, .. } | Self::Close(id)) =
            self;
        id
    }
}

/// What a thread's open group will begin when it ends.
#[derive(Debug, Default)]
struct Group {
    depth: u64,
    operations: Vec<(Id, Operation)>,
    joins: Vec<WaitTarget>,
}

#[derive(Debug, Default)]
pub struct Communicators {
    pub all: BTreeMap<Id, Communicator>,
    /// When an operation was last launched.
    pub last_launch: Option<Time>,
    by_handle: HashMap<u64, Id>,
    graphs: Graphs<(Id, Operation), ()>,
    /// By thread.
    groups: HashMap<u32, Group>,
    /// The first communicator that each thread's call in progress is making.
    making: HashMap<u32, Id>,
    next: Id,
    /// The latest turn, and the operations and bytes of all turns. The bytes may wrap around.
    pub turn: u64,
    pub operations: u64,
    pub bytes: u64,
    /// When it last launched a graph that is not known to hold operations.
    pub unknown_replay: Option<Time>,
}

fn signed(call: &Call, name: &str) -> Option<i64> {
    call.arg(name)?.as_i64()
}

impl Communicators {
    /// Takes note of a call's beginning, and says what it waits for as long as it does not return.
    pub fn enter(&mut self, call: &Rc<Call>, streams: &mut Streams) -> Vec<WaitTarget> {
        // If an earlier call's return was missed, this one's handle is not what that made.
        self.making.remove(&call.tid);
        // NCCL refuses such a call before it does anything.
        if call.error_name() == Some("ncclInvalidArgument") && call.effect() != Effect::EndsGroup {
            return Vec::new();
        }
        let mut group = self.groups.remove(&call.tid).unwrap_or_default();
        let mut targets = Vec::new();
        match call.effect() {
            Effect::StartsGroup => group.depth += 1,
            Effect::EndsGroup => group.depth = group.depth.saturating_sub(1),
            Effect::DiscardsGroup => {
                group.depth = group.depth.saturating_sub(1);
                group.operations.retain(|_| group.depth > 0);
            }
            Effect::Modifies(Object::Communicator) => targets.extend(self.close(call)),
            Effect::Destroys(Object::Communicator) => {
                // An abort does not wait for the work.
                if call.name != "ncclCommAbort" {
                    targets.extend(self.close(call));
                }
                // A later communicator, whose creation is not seen, may get the same handle.
                call.address("comm")
                    .and_then(|handle| self.by_handle.remove(&handle));
            }
            Effect::Creates(Object::Communicator) => match call.signature().and_then(|it| it.ranks)
            {
                Some(ranks @ (Ranks::Shrink | Ranks::Grow(_)))
                    if let Some(parent) = self.named_by(call) =>
                {
                    group.joins.extend(self.resize(call, parent, ranks));
                }
                Some(Ranks::ById(_) | Ranks::Local | Ranks::Grow(_)) => {
                    group
                        .joins
                        .extend(self.join(call, streams.device_of(call.tid)));
                }
                Some(Ranks::Split) => group.joins.extend(self.split(call)),
                Some(Ranks::Shrink) | None => {}
            },
            _ => {
                let operation = Operation::of(call);
                let of = operation.as_ref().and_then(|_| self.named_by(call));
                match of.zip(operation) {
                    Some((id, operation)) if self.graphs.is_capturing(operation.stream) => {
                        self.capture(id, operation)
                    }
                    launched => group.operations.extend(launched),
                }
            }
        }
        if group.depth == 0 || group.operations.len() + group.joins.len() >= MAX_HELD {
            targets.append(&mut group.joins);
            self.launch(&mut group.operations, streams, &mut targets);
        }
        if group.depth > 0 && self.groups.len() < MAX_GROUPS {
            self.groups.insert(call.tid, group);
        }
        targets
    }

    /// Takes note of how a call ended. `targets` are those that [`Self::enter`] gave for it.
    pub fn leave(&mut self, call: &Call, targets: &[WaitTarget]) {
        let outcome = call.reported_error();
        let in_progress = outcome.as_deref() == Some(IN_PROGRESS);
        let has_failed = outcome.is_some() && !in_progress;
        if let Some(first) = self.making.remove(&call.tid).filter(|_| !has_failed) {
            self.bind(first, call);
        }
        for target in targets {
            let Some(communicator) = self.all.get_mut(&target.communicator()) else {
                continue;
            };
            communicator.has_failed |= has_failed;
            communicator.is_ready |= outcome.is_none() && communicator.handle != 0;
            // A child has no handle until it is complete, so its parent is polled.
            let polled = match target {
                WaitTarget::Join(id) => communicator.parent().unwrap_or(*id),
                WaitTarget::Split(id, _) | WaitTarget::Close(id) => *id,
                WaitTarget::Work { .. } => continue,
            };
            if let Some(polled) = self.all.get_mut(&polled) {
                polled.busy_with = Some(*target).filter(|_| !has_failed);
            }
        }
        if !matches!(
            call.name.as_str(),
            "ncclCommGetAsyncError" | "ncclCommCuDevice"
        ) {
            return;
        }
        if let Some(communicator) = self.named_by(call).and_then(|id| self.all.get_mut(&id)) {
            communicator.has_failed |= has_failed;
            if outcome.is_none() && call.args.contains_key("asyncError") {
                (communicator.is_ready, communicator.busy_with) = (true, None);
            }
            communicator.device = call.unsigned("device").or(communicator.device);
        }
    }

    /// The communicator with this handle, which is taken for one made earlier if it is not known.
    pub fn with_handle(&mut self, handle: u64) -> Id {
        if let Some(id) = self.by_handle.get(&handle) {
            return *id;
        }
        let id = self.only_unnamed_child();
        let id = id.unwrap_or_else(|| self.add(Communicator::new(Origin::Unknown, None)));
        self.name(id, handle);
        id
    }

    /// A split or a resize that does not block, or that is in a group, gives the handle only after it
    /// has returned. A new handle is that one, unless it could be another's.
    fn only_unnamed_child(&mut self) -> Option<Id> {
        let is_rival =
            |it: &Communicator| (it.handle == 0 && !it.has_failed) || it.created.is_none();
        let mut rivals = self.all.iter_mut().filter(|(_, it)| is_rival(it));
        let (id, child) = rivals.next().filter(|_| rivals.next().is_none())?;
        child.parent()?;
        child.created.as_ref()?.duration_ns?;
        child.is_ready = true;
        Some(*id)
    }

    fn capture(&mut self, id: Id, operation: Operation) {
        if let Some(communicator) = self.all.get_mut(&id) {
            communicator.is_captured = true;
            communicator.unfollowed += 1;
            self.graphs.capture(operation.stream, (id, operation));
        }
    }

    /// Takes note of a call of the driver that has returned.
    pub fn follow_graphs(&mut self, call: &Call) {
        for (id, _) in self.graphs.add(call, &()).unwrap_or_default() {
            if let Some(communicator) = self.all.get_mut(&id) {
                communicator.unfollowed = communicator.unfollowed.saturating_sub(1);
            }
        }
    }

    /// Enqueues the operations of the graph that `call` launches, if it does. They share a turn.
    pub fn replay(&mut self, call: &Call, streams: &mut Streams) {
        if let Some(graph) = self.graphs.launched_by(call) {
            let replayed = |(id, it): &(Id, Operation)| (*id, it.replayed_by(call));
            let mut operations = graph.operations.iter().map(replayed).collect();
            self.launch(&mut operations, streams, &mut Vec::new());
        } else if call.name == super::graphs::LAUNCH {
            self.unknown_replay = Some(call.time);
        }
    }

    /// Counts the operations that a ring has dropped.
    pub fn omit(&mut self, omitted: &Omitted) -> Option<()> {
        let id = self.with_handle(pointer(&omitted.comm)?);
        let communicator = self.all.get_mut(&id)?;
        let sends = omitted
            .sends
            .iter()
            .map(|(peer, count)| (Lane::To(*peer), count));
        let receives = omitted
            .receives
            .iter()
            .map(|(peer, count)| (Lane::From(*peer), count));
        communicator.omit_collectives(omitted.collectives, omitted.history);
        for (lane, count) in sends.chain(receives) {
            communicator.omit(lane, *count);
        }
        communicator.is_ready = true;
        communicator.unfollowed += u64::from(omitted.captured);
        self.last_launch = self.last_launch.max(Some(omitted.time));
        Some(())
    }

    pub fn time(&mut self, span: &ProxySpan) -> Option<()> {
        let id = self.by_handle.get(&pointer(&span.comm)?)?;
        let end = self.all.get_mut(id)?;
        let is_whole = end.created.is_some() && end.omitted == 0;
        end.spans.add(span, &end.window, is_whole);
        Some(())
    }

    /// Takes note of a reading. One without a handle is of a communicator that no call names.
    pub fn read(&mut self, state: CommunicatorState) -> Option<()> {
        let handle = state.comm.as_deref().and_then(pointer).unwrap_or(0);
        let is_its = |end: &Communicator| {
            let earlier = end.found.as_ref().map(|found| &found.state);
            let known = earlier.filter(|it| it.id.is_some() && state.id.is_some());
            let is_same = known.map(|it| (&it.id, it.rank) == (&state.id, state.rank));
            is_same.unwrap_or(handle != 0)
        };
        let known = match self.by_handle.get(&handle) {
            // A reading takes its time, and meanwhile a handle can go to another communicator.
            Some(id) if !self.all.get(id).is_some_and(is_its) => return None,
            Some(id) => Some(*id),
            None if handle == 0 => {
                let mut unnamed = self.all.iter().filter(|(_, end)| end.handle == 0);
                unnamed.find(|(_, end)| is_its(end)).map(|(id, _)| *id)
            }
            None => {
                // It may be one that a traced call is still making, or has destroyed.
                let is_traced = |end: &Communicator| match end.handle {
                    0 => end.created.is_some() && !end.has_failed,
                    own => own == handle && is_its(end),
                };
                let is_ready = state.phase == Phase::Running;
                if self.all.values().any(is_traced) || (!is_ready && !self.is_only_read()) {
                    return None;
                }
                None
            }
        };
        let id = known.unwrap_or_else(|| self.add(Communicator::new(Origin::Unknown, None)));
        self.name(id, handle);
        self.all.get_mut(&id)?.read(state);
        Some(())
    }

    /// Whether no call has been seen to make a communicator or to enqueue on one.
    fn is_only_read(&self) -> bool {
        self.last_launch.is_none() && self.all.values().all(|end| end.created.is_none())
    }

    pub fn named_by(&mut self, call: &Call) -> Option<Id> {
        Some(self.with_handle(call.address("comm").filter(|handle| *handle != 0)?))
    }

    /// All that may be unfinished on a communicator.
    pub fn pending(&self, id: Id) -> Option<WaitTarget> {
        let communicator = self.all.get(&id)?;
        let (after, until) = (communicator.done, communicator.window.back()?.turn);
        (after < until).then_some(WaitTarget::Work {
            of: id,
            after,
            until,
        })
    }

    fn add(&mut self, communicator: Communicator) -> Id {
        if self.all.len() >= MAX_COMMUNICATORS {
            let is_over = |old: &Communicator| old.closed.is_some() || old.has_failed;
            let oldest = self.all.iter().find(|(_, old)| is_over(old));
            if let Some(id) = oldest.or(self.all.first_key_value()).map(|(id, _)| *id) {
                self.all.remove(&id);
                self.by_handle.retain(|_, named| *named != id);
            }
        }
        self.next += 1;
        self.all.insert(self.next, communicator);
        self.next
    }

    fn name(&mut self, id: Id, handle: u64) {
        if let Some(communicator) = self.all.get_mut(&id).filter(|_| handle != 0) {
            communicator.handle = handle;
            self.by_handle.insert(handle, id);
        }
    }

    fn bind(&mut self, first: Id, call: &Call) {
        for (id, handle) in (first..).zip(call.handles()) {
            self.name(id, pointer(handle).unwrap_or(0));
            // A `stall` record holds the call as it was before it returned.
            let made = self.all.get_mut(&id).and_then(|it| it.created.as_mut());
            if let Some(made) = made.filter(|it| it.duration_ns.is_none()) {
                *made = Rc::new(call.clone());
            }
        }
    }

    /// Adds a communicator that `call` is making.
    fn create(&mut self, call: &Rc<Call>, origin: Origin, device: Option<u64>) -> Id {
        let mut communicator = Communicator::new(origin, Some(call.clone()));
        communicator.device = device;
        let id = self.add(communicator);
        self.making.entry(call.tid).or_insert(id);
        id
    }

    fn join(&mut self, call: &Rc<Call>, device: Option<u64>) -> Vec<WaitTarget> {
        let number = |name| u32::try_from(call.unsigned(name)?).ok();
        let first = self.next + 1;
        let places: Vec<_> = match number("ndev").filter(|size| *size <= 64) {
            Some(size) => {
                let listed = |rank: u32| call.arg("devlist")?.get(rank as usize)?.as_u64();
                let place = |rank| (Origin::Local { first, rank, size }, listed(rank));
                (0..size).map(place).collect()
            }
            None => {
                let joins = call.joins().filter(|(.., size)| *size <= MAX_RANKS);
                let origin = joins.and_then(|(id, rank, size)| {
                    Some(Origin::Joined {
                        uses: self.uses_of(id?, rank),
                        id: id?.into(),
                        rank,
                        size,
                    })
                });
                vec![(origin.unwrap_or(Origin::Unknown), device)]
            }
        };
        let create = |(origin, device)| WaitTarget::Join(self.create(call, origin, device));
        places.into_iter().map(create).collect()
    }

    /// With `NCCL_COMM_ID`, every communicator of a job has the same id.
    fn uses_of(&self, wanted: &str, as_rank: u32) -> usize {
        let uses = self
            .all
            .values()
            .filter_map(|earlier| match &earlier.origin {
                Origin::Joined { id, uses, rank, .. } if id == wanted && *rank == as_rank => {
                    Some(uses + 1)
                }
                _ => None,
            });
        uses.max().unwrap_or(0)
    }

    fn split(&mut self, call: &Rc<Call>) -> Option<WaitTarget> {
        let parent = self.named_by(call)?;
        let whole = self.all.get_mut(&parent)?;
        whole.splits += 1;
        let (number, device) = (whole.splits, whole.device);
        let place = signed(call, "color").zip(signed(call, "key"));
        if let Some((color, key)) = place.filter(|(color, _)| *color != NO_COLOR) {
            let origin = Origin::Split {
                parent,
                number,
                color,
                key,
            };
            self.create(call, origin, device);
        }
        Some(WaitTarget::Split(parent, number))
    }

    fn resize(&mut self, call: &Rc<Call>, parent: Id, ranks: Ranks) -> Option<WaitTarget> {
        let rank = |value: &serde_json::Value| {
            u32::try_from(value.as_u64()?)
                .ok()
                .filter(|it| *it <= MAX_RANKS)
        };
        let (change, id) = if let Ranks::Grow(names) = ranks {
            let id = call.text(names.id).filter(|it| *it != "0x0");
            (
                Resize::Grow(rank(call.arg(names.size)?)?),
                id.map(String::from),
            )
        } else {
            let listed = call.arg("excludeRanksList")?.as_array()?;
            let mut excluded: Vec<_> = listed.iter().filter_map(rank).collect();
            // The probe copies only the start of a long list.
            call.unsigned("excludeRanksCount")
                .filter(|count| *count == excluded.len() as u64)?;
            excluded.sort_unstable();
            (Resize::Shrink(excluded), None)
        };
        let is_same = |it: &&Communicator| matches!(&it.origin, Origin::Resized { parent: of, change: by, .. } if (*of, by) == (parent, &change));
        let uses = self.all.values().filter(is_same).count();
        let origin = Origin::Resized {
            parent,
            change,
            uses,
            id,
        };
        let device = self.all.get(&parent)?.device;
        Some(WaitTarget::Join(self.create(call, origin, device)))
    }

    fn close(&mut self, call: &Rc<Call>) -> Vec<WaitTarget> {
        let Some(id) = self.named_by(call) else {
            return Vec::new();
        };
        if let Some(communicator) = self.all.get_mut(&id) {
            communicator.closed.get_or_insert(call.clone());
        }
        self.pending(id)
            .into_iter()
            .chain([WaitTarget::Close(id)])
            .collect()
    }

    fn launch(
        &mut self,
        operations: &mut Vec<(Id, Operation)>,
        streams: &mut Streams,
        targets: &mut Vec<WaitTarget>,
    ) {
        self.turn += u64::from(!operations.is_empty());
        for (id, operation) in operations.drain(..) {
            let Some(communicator) = self.all.get_mut(&id) else {
                continue;
            };
            self.last_launch = self.last_launch.max(Some(operation.time));
            (communicator.is_ready, communicator.busy_with) = (true, None);
            streams.launch(operation.stream, id, self.turn);
            self.operations += 1;
            self.bytes = self.bytes.wrapping_add(operation.bytes());
            communicator.launch(operation, self.turn);
            let target = WaitTarget::Work {
                of: id,
                after: self.turn - 1,
                until: self.turn,
            };
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
    }
}
