//! Which ranks the others keep waiting for, in a job that goes on.
//!
//! Ranks that do the same work are compared by how long each waits. That needs no common clock.

pub mod arrivals;
pub mod cause;
mod lateness;
mod peers;

use std::{cmp::Reverse, collections::HashSet};

pub use lateness::{Lateness, Pattern};

use super::JobView;

/// The costliest first. A process is late in at most one.
pub fn late_ranks(view: &JobView) -> Vec<Lateness> {
    let sets = peers::comparable(view);
    let mut found = Vec::new();
    for (peers, group) in &sets {
        let by_waits = lateness::find(peers);
        if by_waits
            .as_ref()
            .is_none_or(|it| it.pattern > Pattern::EveryStep)
        {
            let habits = group.iter().flat_map(|it| arrivals::habits(view, it));
            found.extend(habits.filter_map(|it| lateness::lagging(peers, &it)));
        }
        found.extend(by_waits);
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
    all.sort_by(|a, b| b.share.total_cmp(&a.share));
    all
}
