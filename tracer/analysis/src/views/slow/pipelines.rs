//! Finds the processes that are stages of one pipeline, whose work differs by design.

use std::collections::{HashMap, HashSet};

use super::peers::MIN_OPERATIONS;
use crate::{
    model::operation::Lane,
    views::hang::groups::{Group, GroupRank},
};

/// The ranks of a ring send and receive equally often, within this share.
const EQUAL: f64 = 0.05;

/// A forest, with a tree for each pipeline.
#[derive(Default)]
pub struct Pipelines(HashMap<usize, usize>);

/// The lanes in which it sends or receives again and again, each with the peer and how often.
fn lanes<'a>(member: &'a GroupRank) -> impl Iterator<Item = (Lane, u32, u64)> + 'a {
    let steps = member.process.work.pace.total().steps;
    let all = member.end.lanes().filter_map(|lane| {
        let (peer, _) = lane.counterpart(member.rank)?;
        Some((lane, peer, member.end.issued(lane)))
    });
    all.filter(move |(.., count)| *count >= MIN_OPERATIONS.max(steps / 16))
}

/// NCCL makes an all-to-all, a gather and a scatter of sends and receives too.
fn is_collective(group: &Group) -> bool {
    group.members.iter().any(|member| {
        let (sends, receives): (Vec<_>, Vec<_>) =
            lanes(member).partition(|it| matches!(it.0, Lane::To(_)));
        let (sends, receives) = (sends.len(), receives.len());
        let is_root = sends.min(receives) == 0 && sends.max(receives) > 1;
        is_root || member.end.issued(Lane::To(member.rank)) > 0
    })
}

/// Some frameworks hand over from stage to stage by broadcasts, in communicators of two.
fn only_broadcasts(group: &Group) -> bool {
    let is_so = |member: &GroupRank| {
        let tallies = member.end.tallies.iter();
        let often = tallies.filter(|(_, tally)| tally.calls >= MIN_OPERATIONS);
        often.map(|(kind, _)| *kind).eq(["broadcast"])
    };
    group.size == Some(2) && group.members.iter().all(is_so)
}

/// Whether it sends and receives in one group. A stage sends what it has made of what it received.
fn exchanges(member: &GroupRank) -> bool {
    let window = &member.end.window;
    let mut pairs = window.iter().zip(window.iter().skip(1));
    pairs.any(|(one, next)| {
        let lanes = (one.lane(), next.lane());
        one.turn == next.turn
            && matches!(
                lanes,
                (Lane::To(_), Lane::From(_)) | (Lane::From(_), Lane::To(_))
            )
    })
}

impl Pipelines {
    pub fn of<'a>(groups: impl Iterator<Item = &'a Group<'a>>) -> Self {
        let mut all = Self::default();
        // For each process its sends and its receives; and those that are in no ring for sure.
        let (mut counts, mut ends) = (HashMap::<usize, [f64; 2]>::new(), Vec::new());
        for group in groups.filter(|it| !is_collective(it)) {
            if let ([one, other], true) = (&group.members[..], only_broadcasts(group)) {
                all.join(one.index, other.index);
                ends.push(one.index);
            }
            for member in &group.members {
                ends.extend(
                    lanes(member)
                        .next()
                        .filter(|_| !exchanges(member))
                        .map(|_| member.index),
                );
                for (lane, peer, count) in lanes(member) {
                    let side = usize::from(matches!(lane, Lane::From(_)));
                    counts.entry(member.index).or_default()[side] += count as f64;
                    match group.member(peer) {
                        Some(peer) => all.join(member.index, peer.index),
                        None => ends.push(member.index),
                    }
                }
            }
        }
        // In a ring, as of attention over a long context, all do the same. Two stages look so too.
        let mut by_tree = HashMap::<_, Vec<f64>>::new();
        for (index, own) in counts {
            by_tree
                .entry(all.of_process(index))
                .or_default()
                .extend(own);
        }
        let ends: HashSet<_> = ends.iter().map(|index| all.of_process(*index)).collect();
        let is_ring = |tree: &usize| {
            let counts = by_tree
                .get(tree)
                .filter(|it| it.len() > 4 && !ends.contains(tree));
            counts.is_some_and(|all| all.iter().all(|it| (it - all[0]).abs() <= EQUAL * all[0]))
        };
        let rings: HashSet<_> = by_tree.keys().copied().filter(is_ring).collect();
        let trees = all.0.keys().map(|index| (*index, all.of_process(*index)));
        Self(trees.filter(|(_, tree)| !rings.contains(tree)).collect())
    }

    fn join(&mut self, one: usize, other: usize) {
        let (one, other) = (self.of_process(one), self.of_process(other));
        if one != other {
            self.0.insert(one.max(other), one.min(other));
        }
    }

    /// The first process of its pipeline, or else itself.
    pub fn of_process(&self, index: usize) -> usize {
        let path = std::iter::successors(Some(index), |at| self.0.get(at).copied());
        path.last().unwrap_or(index)
    }
}
