//! Finds the rank that is usually the last of its host to enqueue a collective. A host has one clock.

use std::collections::BTreeMap;

use crate::{
    model::operation::Lane,
    trace::Time,
    views::{
        JobView,
        hang::groups::{Group, GroupRank},
    },
};

/// A rank is named if it is last this often, in at least this many collectives, by this much.
const USUALLY: f64 = 0.75;
const MIN_COMPARED: usize = 10;
const MIN_LAG_NS: u64 = 1_000_000;
/// Delays count if they cost this many seconds, and this share of the time.
const MIN_LOST: f64 = 2.0;
const MIN_SHARE: f64 = 0.25;
/// A rank that is late for fewer than one in this many collectives may be saving checkpoints.
const OFTEN: usize = 4;

pub struct Habit {
    pub index: usize,
    pub times: usize,
    /// The latest collectives, which all ranks of the host had made.
    pub of: usize,
    /// The median time from the last but one to it, over those times.
    pub lag_ns: u64,
}

/// The last rank of a host to enqueue a collective.
struct Arrival {
    index: usize,
    time: Time,
    /// When the last but one did, unless that is the same process: one thread that drives several
    /// GPUs always calls them in turn.
    before: Option<Time>,
}

/// At most one for each host.
pub fn habits(view: &JobView, group: &Group) -> impl Iterator<Item = Habit> {
    by_host(view, group).filter_map(|it| habit(&it))
}

/// What it costs the ranks of a host to wait for the last of them, if they are in lockstep and that is much.
pub struct Delays {
    pub from: Time,
    pub to: Time,
    pub share: f64,
    /// The process that causes most of it, at many collectives; and at how many.
    pub culprit: Option<(usize, usize)>,
    /// Whether no process causes most of it.
    pub is_shared: bool,
}

pub fn delays(view: &JobView, group: &Group) -> impl Iterator<Item = Delays> {
    by_host(view, group).filter_map(|arrivals| {
        let mut lags = BTreeMap::<usize, Vec<f64>>::new();
        for [previous, last] in arrivals.array_windows() {
            // A CPU that runs ahead of its GPU waits for nobody.
            let before = last.before.filter(|it| *it > previous.time);
            let lag = before.map(|it| last.time.since(it).as_secs_f64());
            lags.entry(last.index).or_default().extend(lag);
        }
        let (from, to) = (arrivals.first()?.time, arrivals.last()?.time);
        let sum = |lags: &[f64]| lags.iter().sum::<f64>();
        let all: f64 = lags.values().map(|it| sum(it)).sum();
        let (index, own) = lags.iter().max_by(|a, b| sum(a.1).total_cmp(&sum(b.1)))?;
        let is_shared = sum(own) < USUALLY * all;
        let long = own
            .iter()
            .filter(|it| **it >= all / arrivals.len() as f64 / 2.0);
        let times = long.count();
        let is_often = times >= MIN_COMPARED && times * OFTEN >= arrivals.len();
        let share = all / to.since(from).as_secs_f64();
        let is_much = arrivals.len() >= MIN_COMPARED && all >= MIN_LOST && share >= MIN_SHARE;
        is_much.then_some(Delays {
            from,
            to,
            share: share.min(1.0),
            culprit: (!is_shared && is_often).then_some((*index, times)),
            is_shared,
        })
    })
}

/// For each host, the collectives that all its ranks have made.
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

fn habit(arrivals: &[Arrival]) -> Option<Habit> {
    let mut lags = BTreeMap::<usize, Vec<u64>>::new();
    for last in arrivals {
        let lag = last.before.map(|before| last.time.0 - before.0);
        lags.entry(last.index).or_default().extend(lag);
    }
    let (index, mut lags) = lags.into_iter().max_by_key(|(_, lags)| lags.len())?;
    lags.sort_unstable();
    let (times, of, lag_ns) = (lags.len(), arrivals.len(), *lags.get(lags.len() / 2)?);
    let is_habit = of >= MIN_COMPARED && times as f64 >= USUALLY * of as f64;
    (is_habit && lag_ns >= MIN_LAG_NS).then_some(Habit {
        index,
        times,
        of,
        lag_ns,
    })
}
