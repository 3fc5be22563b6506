//! What each communicator carried, and which ranks keep their peers waiting.
//!
//! A call of NCCL only enqueues, so nothing here is the time that a collective took.

use std::cmp::Reverse;

use serde::Serialize;

use crate::{
    model::communicator::Communicator,
    trace::number,
    views::{
        JobView,
        hang::groups::Groups,
        slow::arrivals::{self, Habit},
    },
};

#[derive(Debug, Serialize)]
pub struct Traffic {
    /// The start of its id's digest, then `/NUMBER.COLOR` for a split and `/NUMBER-[RANKS]` for a
    /// shrink; null if its making was not seen.
    pub name: Option<String>,
    pub size: Option<u32>,
    /// The ranks of the job that were seen to use it.
    pub ranks: Vec<u32>,
    /// Those of the rank that enqueued most.
    pub operations: Vec<Operations>,
    /// How many more a ring dropped there.
    pub omitted: u64,
    pub last: Vec<Latecomer>,
}

/// The calls of one kind. A size is that of the count which the call was given.
#[derive(Debug, Serialize)]
pub struct Operations {
    pub kind: &'static str,
    pub calls: u64,
    #[serde(serialize_with = "exactly")]
    pub bytes: u64,
    #[serde(serialize_with = "exactly")]
    pub smallest: u64,
    #[serde(serialize_with = "exactly")]
    pub largest: u64,
}

/// A rank that usually enqueues after all others on its host.
#[derive(Debug, Serialize)]
pub struct Latecomer {
    pub rank: Option<u32>,
    pub pid: u32,
    pub host: String,
    pub times: usize,
    /// The latest collectives, which all ranks of the host had made.
    pub of: usize,
    /// The median time from the last but one to it, over those times.
    pub lag_ns: u64,
}

pub(super) fn exactly<S: serde::Serializer>(value: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    number(*value).serialize(serializer)
}

fn calls(end: &Communicator) -> u64 {
    let kept = end.tallies.values().map(|tally| tally.calls);
    kept.fold(end.omitted, u64::saturating_add)
}

fn traffic(end: &Communicator, ranks: impl Iterator<Item = Option<u32>>) -> Traffic {
    let operations = end.tallies.iter().map(|(kind, tally)| Operations {
        kind,
        calls: tally.calls,
        bytes: tally.bytes,
        smallest: tally.smallest,
        largest: tally.largest,
    });
    Traffic {
        name: None,
        size: None,
        ranks: ranks.flatten().collect(),
        operations: operations.collect(),
        omitted: end.omitted,
        last: Vec::new(),
    }
}

/// The communicators that carried anything: those with a latecomer, and then the busiest first.
pub fn collect(view: &JobView, groups: &Groups) -> Vec<Traffic> {
    let mut all = Vec::new();
    for (_, group) in groups.iter() {
        let ends = group.members.iter().map(|member| member.end);
        let Some(busiest) = ends.max_by_key(|end| calls(end)).filter(|it| calls(it) > 0) else {
            continue;
        };
        let ranks = group.members.iter().map(|it| view.who[it.index].rank);
        let latecomer = |it: Habit| Latecomer {
            rank: view.who[it.index].rank,
            pid: view.job.processes[it.index].facts.pid,
            host: view.who[it.index].host.clone(),
            times: it.times,
            of: it.of,
            lag_ns: it.lag_ns,
        };
        let mut last: Vec<_> = arrivals::habits(view, group).map(latecomer).collect();
        last.sort_by_key(|late| Reverse(late.lag_ns));
        all.push(Traffic {
            name: Some(group.name.clone()),
            size: group.size,
            last,
            ..traffic(busiest, ranks)
        });
    }
    for (index, process) in view.processes() {
        let ends = process.work.communicators.all.iter();
        let unmatched =
            ends.filter(|(id, end)| calls(end) > 0 && groups.find(index, **id).is_none());
        all.extend(unmatched.map(|(_, end)| traffic(end, [view.who[index].rank].into_iter())));
    }
    all.sort_by_key(|it| {
        let calls = it.operations.iter().map(|kind| kind.calls);
        (it.last.is_empty(), Reverse(calls.sum::<u64>()))
    });
    all
}
