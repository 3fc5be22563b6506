//! Compares what PyTorch's watchdog says on each rank.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::LogLine;
use crate::trace::log::{Message, Sign};

/// A log can name any rank, so absent ones are looked for only in a job of a credible size.
const MAX_WORLD: u32 = 1 << 20;

/// The first collective that a rank gave up on.
pub struct Wait {
    /// The index of its line.
    pub line: usize,
    pub rank: Option<u32>,
    pub group: Option<String>,
    pub sequence: Option<u64>,
    pub operation: String,
    pub elements: Option<u64>,
    /// Whether the watchdog of another group wrote in between, so that `group` may be that one's.
    is_mixed_up: bool,
}

impl Wait {
    /// Sends and receives differ between ranks by design, and are counted apart.
    pub fn is_collective(&self) -> bool {
        !matches!(self.operation.as_str(), "" | "SEND" | "RECV" | "COALESCED")
    }

    /// What must be equal on all ranks. The input of an all-to-all, a gather or a scatter need not be.
    pub fn signature(&self) -> (&str, Option<u64>) {
        let is_uneven = ["ALLTOALL", "GATHER", "SCATTER"]
            .iter()
            .any(|name| self.operation.starts_with(name));
        (&self.operation, self.elements.filter(|_| !is_uneven))
    }
}

#[derive(Default)]
pub struct Timeouts {
    pub waits: Vec<Wait>,
    /// The lines of ranks that had nothing under way while others waited for them.
    pub idle: Vec<usize>,
    /// The ranks of the job that logged no timeout.
    pub silent: Vec<u32>,
    /// Whether the waits are in more than one process group.
    pub several_groups: bool,
}

impl Timeouts {
    pub(super) fn new(lines: &[LogLine], world: Option<u32>) -> Self {
        let mut hang = Self::default();
        let (mut places, mut members) = (HashMap::new(), HashMap::new());
        let mut renumbered = false;
        for line in lines {
            match line.message {
                Message::Timeout {
                    group_rank,
                    sequence,
                    operation,
                    elements,
                } if !places.contains_key(&line.process) => {
                    places.insert(line.process, hang.waits.len());
                    renumbered |= group_rank.is_some() && *group_rank != line.who.rank;
                    // Two ranks with one number are in two groups.
                    hang.several_groups |=
                        group_rank.is_some_and(|rank| members.insert(rank, line.process).is_some());
                    hang.waits.push(Wait {
                        line: line.index,
                        rank: line.who.rank,
                        group: None,
                        sequence: *sequence,
                        operation: operation.clone().unwrap_or_default(),
                        elements: *elements,
                        is_mixed_up: false,
                    });
                }
                // Each group has a watchdog of its own, and they time out together.
                Message::Timeout {
                    sequence: sequence @ Some(_),
                    operation: Some(operation),
                    elements: elements @ Some(_),
                    ..
                } => {
                    let wait = &mut hang.waits[places[&line.process]];
                    let is_other = wait.sequence == *sequence
                        && wait.is_collective()
                        && (&wait.operation, wait.elements) != (operation, *elements);
                    wait.is_mixed_up |= is_other && wait.group.is_none();
                    hang.several_groups |= is_other;
                }
                Message::Progress {
                    group,
                    enqueued,
                    completed,
                } if enqueued > completed => {
                    if let Some(place) = places.get(&line.process) {
                        let wait = &mut hang.waits[*place];
                        wait.group = wait.group.take().or(group.clone());
                    }
                }
                _ => {}
            }
        }
        let groups: BTreeSet<_> = hang
            .waits
            .iter()
            .filter_map(|wait| wait.group.as_deref())
            .collect();
        hang.several_groups |= groups.len() > 1;

        let waited_for = hang.waits.iter().filter_map(|wait| wait.sequence).min();
        // Whichever group waits, the dump signal is answered with the counts of the default group.
        let in_default = !renumbered && groups.iter().all(|group| *group == "0");
        for line in lines
            .iter()
            .filter(|line| !places.contains_key(&line.process))
        {
            if let Message::Progress {
                group,
                enqueued,
                completed,
            } = line.message
            {
                let is_same = group.as_deref().map_or(in_default, |group| {
                    groups.contains(group) || groups.is_empty() && in_default
                });
                let is_behind =
                    waited_for.is_some_and(|sequence| i128::from(*enqueued) < sequence.into());
                if enqueued == completed && is_behind && is_same && !hang.several_groups {
                    hang.idle.push(line.index);
                }
            }
        }

        let timed_out: BTreeSet<_> = hang.waits.iter().filter_map(|wait| wait.rank).collect();
        let is_whole = !lines
            .iter()
            .any(|line| line.is(Sign::Folded) || line.is(Sign::CutOff));
        if !timed_out.is_empty() && is_whole && in_default && !hang.several_groups {
            let highest = lines
                .iter()
                .filter_map(|line| line.who.rank)
                .max()
                .unwrap_or(0);
            let size = world.unwrap_or(highest.saturating_add(1));
            // Where more are silent than not, the log is more likely an excerpt.
            if size <= MAX_WORLD && timed_out.len() * 2 >= size as usize {
                hang.silent = (0..size).filter(|rank| !timed_out.contains(rank)).collect();
            }
        }
        hang
    }

    /// The waits at the lowest sequence number at which ranks of one group differ.
    pub fn disagreement(&self) -> Option<Vec<&Wait>> {
        let mut by_place = BTreeMap::<_, Vec<_>>::new();
        for wait in self
            .waits
            .iter()
            .filter(|wait| wait.is_collective() && wait.sequence.is_some() && !wait.is_mixed_up)
        {
            let group = wait.group.as_deref().filter(|_| self.several_groups);
            by_place
                .entry((wait.sequence, group))
                .or_default()
                .push(wait);
        }
        by_place.into_values().find(|waits| {
            waits
                .iter()
                .any(|wait| wait.signature() != waits[0].signature())
        })
    }

    /// Whether every rank that is heard of waits in the same collective.
    pub fn is_unanimous(&self) -> bool {
        let same = |pair: &[Wait]| {
            (pair[0].sequence, pair[0].signature()) == (pair[1].sequence, pair[1].signature())
        };
        !self.waits.is_empty()
            && self.idle.is_empty()
            && self.silent.is_empty()
            && self.waits.windows(2).all(same)
    }

    /// Whether the job hung before it had done any real work.
    pub fn is_at_start(&self) -> bool {
        !self.waits.is_empty()
            && self
                .waits
                .iter()
                .all(|wait| wait.sequence.is_none_or(|sequence| sequence <= 6))
    }
}

/// The items whose key is not the commonest. Where no key is, that is all of them.
pub fn odd_ones<T, K: Ord>(items: &[T], key: impl Fn(&T) -> K) -> Vec<&T> {
    let mut counts = BTreeMap::<K, usize>::new();
    for item in items {
        *counts.entry(key(item)).or_default() += 1;
    }
    let most = counts.values().copied().max().unwrap_or(0);
    let is_tied = counts.values().filter(|count| **count == most).count() > 1;
    items
        .iter()
        .filter(|item| is_tied || counts[&key(item)] < most)
        .collect()
}
