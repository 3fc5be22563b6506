//! What each communicator carried, and which ranks keep their peers waiting.
//!
//! A call of NCCL only enqueues, so nothing here is the time that a collective took.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    model::{communicator::Communicator, operation::Lane},
    trace::{Time, number},
    views::{
        JobView,
        hang::groups::{Group, GroupRank, Groups},
    },
};

/// A rank is named if it is last this often, in at least this many collectives, by this much.
const USUALLY: f64 = 0.75;
const MIN_COMPARED: usize = 10;
const MIN_LAG_NS: u64 = 1_000_000;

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

fn exactly<S: serde::Serializer>(value: &u64, serializer: S) -> Result<S::Ok, S::Error> {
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
        let mut last: Vec<_> = by_host(view, group)
            .filter_map(|it| latecomer(view, &it))
            .collect();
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

/// The last rank of a host to enqueue a collective.
struct Arrival {
    index: usize,
    time: Time,
    /// When the last but one did, unless that is the same process: one thread that drives several
    /// GPUs always calls them in turn.
    before: Option<Time>,
}

/// For each host, whose times come from one clock, the collectives that all its ranks have made.
fn by_host(view: &JobView, group: &Group) -> impl Iterator<Item = Vec<Arrival>> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for member in group.members.iter().filter(|member| member.is_counted) {
        let host = &view.who[member.index].host;
        hosts.entry(host).or_default().push(member);
    }
    let shared = hosts.into_values().filter(|members| members.len() > 1);
    shared.map(|members| arrivals(&members))
}

fn arrivals(members: &[&GroupRank]) -> Vec<Arrival> {
    let mut by_number = BTreeMap::<u64, Vec<(Time, usize)>>::new();
    for member in members {
        for operation in member.end.in_lane(Lane::Collectives) {
            let arrived = by_number.entry(operation.number).or_default();
            arrived.push((operation.time, member.index));
        }
    }
    let whole = by_number
        .into_values()
        .filter(|it| it.len() == members.len());
    let last = |mut arrived: Vec<(Time, usize)>| {
        arrived.sort_unstable();
        let [(before, other), (time, index)] = *arrived.last_chunk()?;
        let before = (index != other).then_some(before);
        Some(Arrival {
            index,
            time,
            before,
        })
    };
    whole.filter_map(last).collect()
}

fn latecomer(view: &JobView, arrivals: &[Arrival]) -> Option<Latecomer> {
    let mut lags = BTreeMap::<usize, Vec<u64>>::new();
    for last in arrivals {
        let lag = last.before.map(|before| last.time.0 - before.0);
        lags.entry(last.index).or_default().extend(lag);
    }
    let (index, mut lags) = lags.into_iter().max_by_key(|(_, lags)| lags.len())?;
    lags.sort_unstable();
    let (times, of, lag_ns) = (lags.len(), arrivals.len(), *lags.get(lags.len() / 2)?);
    let is_habit = of >= MIN_COMPARED && times as f64 >= USUALLY * of as f64;
    (is_habit && lag_ns >= MIN_LAG_NS).then(|| Latecomer {
        rank: view.who[index].rank,
        pid: view.job.processes[index].facts.pid,
        host: view.who[index].host.clone(),
        times,
        of,
        lag_ns,
    })
}
