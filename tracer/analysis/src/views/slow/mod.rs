//! Which ranks the others keep waiting for, in a job that goes on.
//!
//! Ranks that do the same work are compared by how long each waits. That needs no common clock.

pub mod arrivals;
pub mod cause;
mod lag;
mod lateness;
mod peers;
mod pipelines;
mod sends;

use std::{cmp::Reverse, collections::HashSet};

use lateness::Stretch;
pub use lateness::{Lateness, Pattern};

use super::{JobView, hang::groups::Group};

/// The costliest first. A process is late in at most one.
pub fn late_ranks(view: &JobView) -> Vec<Lateness> {
    let groups = peers::of_equals(view);
    let mut found = Vec::new();
    for peers in &peers::comparable(view, &groups) {
        found.extend(lateness::find(peers));
        found.extend(lag::find(view, peers));
    }
    // A send also waits for its receiver's CPU, so it tells of the GPU only where no CPU is late.
    if found
        .iter()
        .all(|it| !matches!(it.pattern, Pattern::EveryStep | Pattern::Outrun))
    {
        found.extend(groups.iter().filter_map(|it| sends::find(it)));
    }
    found.sort_by_key(|it| (it.pattern, Reverse(it.compared)));
    let (mut all, mut named) = (Vec::<Lateness>::new(), HashSet::new());
    for mut new in found {
        new.late.retain(|rank| {
            !cause::may_be_waiting(view, rank, &new.typical, new.share) && named.insert(rank.index)
        });
        let host = |it: &Lateness| Some(&view.who[it.late.first()?.index].host);
        // Each rank of a slow host may be in a communicator of its own.
        let is_alike = |it: &&mut Lateness| {
            (it.pattern, it.has_ended, host(it)) == (new.pattern, new.has_ended, host(&new))
                && (0.5..2.0).contains(&(it.share / new.share))
        };
        match all.iter_mut().find(is_alike) {
            Some(known) => known.late.append(&mut new.late),
            None => all.extend((!new.late.is_empty()).then_some(new)),
        }
    }
    if all.is_empty() {
        all.extend(by_arrivals(view, &groups));
    }
    all.sort_by(|a, b| b.share.total_cmp(&a.share));
    all
}

/// What the order of enqueues shows where waits do not: uneven work that evens out within a slice,
/// and a late rank in a job whose waits were not seen.
fn by_arrivals(view: &JobView, groups: &[&Group]) -> Option<Lateness> {
    let all = groups
        .iter()
        .flat_map(|group| arrivals::delays(view, group).map(move |it| (it, group)));
    let found = all.filter_map(|(delays, group)| {
        let is_seen = |index: &usize| {
            let process = &view.job.processes[*index];
            let pace = &process.work.pace;
            peers::is_measured(view, process)
                && pace.total().steps > 0
                && !pace.may_block_in_copies()
        };
        let mut members = group.members.iter().map(|it| it.index);
        let (pattern, (index, times)) = match delays.culprit {
            Some(culprit) if !members.clone().all(|it| is_seen(&it)) => (Pattern::Last, culprit),
            None if delays.is_shared => (Pattern::Moving, (members.clone().next()?, 0)),
            _ => return None,
        };
        let stretch = |index| Stretch {
            index,
            from: delays.from,
            to: delays.to,
            ..Stretch::default()
        };
        let is_neighbour = |it: &usize| *it != index && view.who[*it].host == view.who[index].host;
        let typical = stretch(members.find(is_neighbour)?);
        let late = [stretch(index)].into_iter();
        Some(Lateness {
            pattern,
            late: late
                .chain(delays.is_shared.then(|| typical.clone()))
                .collect(),
            typical,
            compared: group.members.len(),
            share: delays.share,
            steps: times as f64,
            has_ended: false,
        })
    });
    // A rank that waits for the late one in one communicator comes late to the next, but by less.
    found.min_by(|a, b| a.pattern.cmp(&b.pattern).then(b.share.total_cmp(&a.share)))
}
