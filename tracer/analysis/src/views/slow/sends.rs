//! Finds the rank whose GPU comes last to the collectives that cross the network. In a ring each GPU
//! begins by sending its own data, so the last to do so has the shortest time from then to the end.

use std::collections::BTreeMap;

use super::lateness::{Lateness, MIN_LOST, Pattern, Stretch, middle};
use crate::{model::operation::Lane, views::hang::groups::Group};

/// A rank is late for a collective if it is in it for under half as long as is usual, and this many seconds less.
const MIN_EXCESS: f64 = 0.001;
/// It must be so in this share of at least so many samples, at the cost of this share of the time.
const USUALLY: f64 = 0.75;
const MIN_SAMPLES: usize = 12;
const MIN_SHARE: f64 = 0.1;
/// These end on no rank before all have begun.
const KINDS: [&str; 3] = ["all-reduce", "all-gather", "reduce-scatter"];

pub fn find(group: &Group) -> Option<Lateness> {
    let mut by_operation = BTreeMap::<_, Vec<_>>::new();
    for (place, member) in group.members.iter().enumerate() {
        let samples = member.end.spans.samples.iter();
        for sample in samples.filter(|it| it.is_ring && KINDS.contains(&it.kind)) {
            let span = sample
                .first_sent
                .map(|it| sample.end.since(it).as_secs_f64());
            let all = by_operation.entry(sample.operation).or_default();
            all.extend(span.map(|span| (place, span)));
        }
    }
    // For each member: in how many it was compared, in how many it was late, and by how much in all.
    let mut tallies = BTreeMap::<usize, (usize, usize, f64)>::new();
    for all in by_operation.values().filter(|it| it.len() > 1) {
        let usual = middle(&Vec::from_iter(all.iter().map(|it| it.1))).1;
        for (place, own) in all {
            let tally = tallies.entry(*place).or_default();
            tally.0 += 1;
            tally.1 += usize::from(*own < usual / 2.0 && usual - own >= MIN_EXCESS);
            tally.2 += usual - own;
        }
    }
    let (late, others): (Vec<_>, Vec<_>) =
        (tallies.into_iter()).partition(|(_, (of, times, _))| {
            *of >= MIN_SAMPLES && *times as f64 >= USUALLY * *of as f64
        });
    let (place, (of, _, excess)) = *late.iter().max_by(|a, b| a.1.2.total_cmp(&b.1.2))?;
    let stretch = |place: usize| {
        let member = &group.members[place];
        let mut collectives = member.end.in_lane(Lane::Collectives);
        Some(Stretch {
            index: member.index,
            from: collectives.next()?.time,
            to: member.process.work.pace.total().time,
            launches: collectives.count() as f64,
            ..Stretch::default()
        })
    };
    let first = stretch(place)?;
    let lost = excess / of as f64 * first.launches;
    let share = (lost / first.duration().as_secs_f64()).min(1.0);
    let rest = late.iter().filter(|it| it.0 != place);
    (lost >= MIN_LOST && share >= MIN_SHARE).then_some(Lateness {
        pattern: Pattern::SendsLast,
        steps: first.launches,
        late: [first]
            .into_iter()
            .chain(rest.filter_map(|it| stretch(it.0)))
            .collect(),
        typical: stretch(others.first()?.0)?,
        compared: late.len() + others.len(),
        share,
        has_ended: false,
    })
}
