//! Which ranks the others keep waiting for, in a job that goes on.
//!
//! Ranks that do the same work are compared by how long each waits. That needs no common clock.

pub mod cause;
mod lateness;
mod peers;

use std::collections::HashSet;

pub use lateness::{Lateness, Pattern};

use super::JobView;

/// The costliest first. A process is late in at most one.
pub fn late_ranks(view: &JobView) -> Vec<Lateness> {
    let sets = peers::comparable(view);
    let mut all: Vec<_> = sets.iter().flat_map(|it| lateness::find(it)).collect();
    all.sort_by(|a, b| {
        let key = |it: &Lateness| (it.pattern, std::cmp::Reverse(it.compared));
        key(a).cmp(&key(b)).then(b.share.total_cmp(&a.share))
    });
    let mut named = HashSet::new();
    all.retain_mut(|it| {
        it.late.retain(|rank| named.insert(rank.index));
        !it.late.is_empty()
    });
    all.sort_by(|a, b| b.share.total_cmp(&a.share));
    all
}
