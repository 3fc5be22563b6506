//! What a rank's pace says of some stretches of its time.

use std::time::Duration;

use crate::{
    model::pace::{Mark, value_at},
    trace::Time,
};

/// The rest of the run is a measure only if it has this many operations, and lasts this long.
const FEWEST_OPERATIONS: f64 = 10.0;
const SHORTEST: Duration = Duration::from_secs(2);
/// For this long after the last sample, the loss may have gone on unseen.
const UNSAMPLED_NS: u64 = 10_000_000_000;
/// Less than this is within what a job varies by.
const NOTABLE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cost {
    /// The job runs no collective that was seen.
    Unknown,
    /// It enqueued nothing then, hardly waited, or was no slower than at other times.
    None,
    /// It has no other time to compare with. This is the share for which it waited, if that shows.
    Throughout(Option<f64>),
    /// The share of that time which it lost, and its operations a second then and otherwise.
    Measured(f64, [f64; 2]),
}

/// Seconds, operations, and seconds of waiting.
fn totals(marks: &[Mark], from: Time, until: Time) -> [f64; 3] {
    let rise = |of: fn(&Mark) -> f64| value_at(marks, until, of) - value_at(marks, from, of);
    let blocked = rise(|it| it.waiting.as_secs_f64());
    [
        until.since(from).as_secs_f64(),
        rise(|it| it.operations as f64),
        blocked.max(rise(|it| it.queued_ns as f64 / 1e9)),
    ]
}

/// `stretches` are in order and do not overlap. They end by `sampled`, the time of the last sample.
pub fn cost(marks: &[Mark], stretches: &[(Time, Time)], sampled: Time) -> Cost {
    // NCCL connects its ranks in the first collective.
    let marks = &marks[marks.partition_point(|it| it.operations == 0)..];
    let [first, .., last] = marks else {
        return Cost::Unknown;
    };
    let between = |&(from, until): &(Time, Time)| {
        let [from, until] = [from, until].map(|it| it.min(last.time).max(first.time));
        totals(marks, from, until)
    };
    let within = stretches.iter().map(between);
    let [time, operations, waiting] = within.fold([0.0; 3], |sum, it| {
        std::array::from_fn(|at| sum[at] + it[at])
    });
    let unsampled = between(&(sampled, Time(sampled.0.saturating_add(UNSAMPLED_NS))));
    let all = totals(marks, first.time, last.time);
    let whole: [f64; 3] = std::array::from_fn(|at| all[at] - unsampled[at]);
    let (other_time, other_operations) = (whole[0] - time, whole[1] - operations);
    if time <= 0.0 || (operations < 1.0 && waiting < NOTABLE * time) {
        return Cost::None;
    }
    if other_operations < FEWEST_OPERATIONS || other_time < SHORTEST.as_secs_f64() {
        return match (whole[2] > 0.0).then(|| (waiting / time).min(1.0)) {
            Some(share) if share < NOTABLE => Cost::None,
            share => Cost::Throughout(share),
        };
    }
    let rates = [operations / time, other_operations / other_time];
    // Waits tell more than rates, which also change with what the job computes.
    let lost = match whole[2] > 0.0 {
        true => (waiting - operations * (whole[2] - waiting).max(0.0) / other_operations) / time,
        false => 1.0 - rates[0] / rates[1],
    };
    match lost >= NOTABLE {
        true => Cost::Measured(lost.min(1.0), rates),
        false => Cost::None,
    }
}
