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

pub struct Habit {
    pub index: usize,
    pub times: usize,
    /// The latest collectives, which all ranks of the host had made.
    pub of: usize,
    /// The median time from the last but one to it, over those times.
    pub lag_ns: u64,
    /// When it first and last did so.
    pub from: Time,
    pub to: Time,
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
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for member in group.members.iter().filter(|member| member.is_counted) {
        let host = &view.who[member.index].host;
        hosts.entry(host).or_default().push(member);
    }
    let shared = hosts.into_values().filter(|members| members.len() > 1);
    shared.filter_map(|members| habit(&arrivals(&members)))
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
    let mut lags = BTreeMap::<usize, Vec<(u64, Time)>>::new();
    for last in arrivals {
        let lag = last
            .before
            .map(|before| (last.time.0 - before.0, last.time));
        lags.entry(last.index).or_default().extend(lag);
    }
    let (index, mut lags) = lags.into_iter().max_by_key(|(_, lags)| lags.len())?;
    let (from, to) = (lags.first()?.1, lags.last()?.1);
    lags.sort_unstable();
    let (times, of, lag_ns) = (lags.len(), arrivals.len(), lags[lags.len() / 2].0);
    let is_habit = of >= MIN_COMPARED && times as f64 >= USUALLY * of as f64;
    (is_habit && lag_ns >= MIN_LAG_NS).then_some(Habit {
        index,
        times,
        of,
        lag_ns,
        from,
        to,
    })
}
