//! Finds the rank that comes out of its waits later than the others of its host. A collective ends on
//! all ranks at once, so that rank's GPU had more left to do.

use std::collections::BTreeMap;

use super::{
    lateness::{Lateness, Pattern, Stretch, WAITING, middle},
    peers::Peer,
};
use crate::{model::pace::Pace, views::JobView};

/// A lag counts if it is this many seconds and this share of a step, in this share of the steps.
const MIN_LAG: f64 = 0.001;
const MIN_SHARE: f64 = 0.01;
const ALWAYS: f64 = 0.9;
const MIN_STEPS: usize = 12;

/// At most one for each host.
pub fn find(view: &JobView, peers: &[Peer]) -> Vec<Lateness> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for peer in peers {
        hosts
            .entry(&view.who[peer.index].host)
            .or_default()
            .push(peer);
    }
    let of_host = |local: Vec<&Peer>| {
        let mut found = local.iter().filter_map(|own| lagging(view, own, &local));
        // Of two ranks that are half a step apart, either could be the late one.
        found.next().filter(|_| found.next().is_none())
    };
    let all = hosts.into_values().filter_map(of_host);
    let compared = peers.len();
    all.map(|it| Lateness { compared, ..it }).collect()
}

fn lagging(view: &JobView, own: &Peer, local: &[&Peer]) -> Option<Lateness> {
    let pace = |peer: &Peer| -> &Pace { &view.job.processes[peer.index].work.pace };
    let others = || local.iter().filter(|it| it.index != own.index);
    let steps = &pace(own).step_ends;
    let lags = steps.iter().filter_map(|(enqueued, end)| {
        // Each of the others came out of its wait while this one was in its own.
        let mut lags = others().map(|other| {
            let theirs = &pace(other).step_ends;
            let before = theirs.partition_point(|it| it.1 <= *end).checked_sub(1)?;
            (theirs[before].1 > *enqueued).then(|| end.since(theirs[before].1).as_secs_f64())
        });
        let first = lags.next()??;
        lags.try_fold(first, |least, lag| Some(least.min(lag?)))
    });
    let lags: Vec<_> = lags.collect();
    if lags.len() < MIN_STEPS || (lags.len() as f64) < ALWAYS * steps.len() as f64 {
        return None;
    }
    let (from, to) = (steps.front()?.0, steps.back()?.1);
    let lag = middle(&lags).1;
    let share = lag * steps.len() as f64 / to.since(from).as_secs_f64();
    let stretch = |it: &Peer| Stretch::of(it, own.common_time(from), own.common_time(to), WAITING);
    let (late, others) = (stretch(own), Vec::from_iter(others().map(|it| stretch(it))));
    let waits: Vec<_> = others.iter().map(|it| it.waiting).collect();
    let typical = others[middle(&waits).0].clone();
    // A rank that waits less than the others is found by that.
    let is_enough = lag >= MIN_LAG
        && (MIN_SHARE..1.0).contains(&share)
        && late.waiting >= share
        && others
            .iter()
            .all(|it| (0.9..1.1).contains(&(it.launches / late.launches)))
        && typical.waiting - late.waiting < (share / 2.0).max(MIN_SHARE);
    is_enough.then(|| Lateness {
        pattern: Pattern::Lags,
        late: vec![late],
        typical,
        compared: local.len(),
        share,
        steps: steps.len() as f64,
        has_ended: false,
    })
}
