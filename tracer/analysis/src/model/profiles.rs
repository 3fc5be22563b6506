//! The samples of where a rank spends its time, in bounded memory.

use crate::trace::{Time, profile::Profile};

const MAX_KEPT: usize = 16;
const MAX_STACKS: usize = 24;

/// In order of time. The older ones are merged, so they cover more.
#[derive(Debug, Default)]
pub struct Profiles(Vec<Profile>);

fn start(profile: &Profile) -> Time {
    Time(profile.time.0.saturating_sub(profile.duration_ns))
}

fn merge(into: &mut Profile, other: &Profile) {
    let sum = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_add(b?));
    into.time = into.time.max(other.time);
    into.duration_ns = into.duration_ns.saturating_add(other.duration_ns);
    into.running_ns = sum(into.running_ns, other.running_ns);
    into.runnable_ns = sum(into.runnable_ns, other.runnable_ns);
    into.throttled_ns = sum(into.throttled_ns, other.throttled_ns);
    into.samples = into.samples.saturating_add(other.samples);
    for stack in &other.stacks {
        match into.stacks.iter_mut().find(|it| it.python == stack.python) {
            Some(known) => known.count = known.count.saturating_add(stack.count),
            None => into.stacks.push(stack.clone()),
        }
    }
    into.stacks.sort_by_key(|it| std::cmp::Reverse(it.count));
    into.stacks.truncate(MAX_STACKS);
}

impl Profiles {
    pub fn add(&mut self, mut profile: Profile) {
        profile.stacks.truncate(MAX_STACKS);
        let now = profile.time;
        self.0.push(profile);
        if self.0.len() > MAX_KEPT {
            // The two that together cover least, for their age.
            let weight = |at: &usize| {
                let (first, second) = (&self.0[at - 1], &self.0[*at]);
                let covered = first.duration_ns as f64 + second.duration_ns as f64;
                covered / now.since(start(first)).as_nanos().max(1) as f64
            };
            let at = (1..MAX_KEPT).min_by(|a, b| weight(a).total_cmp(&weight(b)));
            let at = at.unwrap_or(1);
            let second = self.0.remove(at);
            merge(&mut self.0[at - 1], &second);
        }
    }

    pub fn latest(&self) -> Option<&Profile> {
        self.0.last()
    }

    /// Those that lie mostly between the two times, as one.
    pub fn between(&self, from: Time, to: Time) -> Option<Profile> {
        let mut within = self.0.iter().filter(|it| {
            let shared = to.min(it.time).since(from.max(start(it)));
            shared.as_nanos() * 2 >= it.duration_ns.into()
        });
        let mut all = within.next()?.clone();
        within.for_each(|it| merge(&mut all, it));
        Some(all)
    }
}
