//! Lines about how long collectives took over the network.

use super::diff::nanos;
use crate::analysis::{
    Bandwidth,
    words::{bytes, counted, rate},
};

/// The first `most` rows, and a count of the rest.
pub fn lines(all: &[Bandwidth], most: usize) -> Vec<String> {
    let line = |it: &Bandwidth| {
        let (time, rate) = (nanos(it.span_ns), |giga: f64| rate(giga * 1e9));
        let figures = match (it.algbw.zip(it.busbw), it.busbw_at_least) {
            (Some((algbw, busbw)), _) => {
                format!("{time}, algbw {}, busbw {}", rate(algbw), rate(busbw))
            }
            (None, Some(busbw)) => format!(
                "at most {time}, busbw at least {}; not every rank's start was seen",
                rate(busbw)
            ),
            (None, None) => {
                format!(
                    "{time} with any wait for other ranks; bandwidth needs a trace of each, and clocks that agree"
                )
            }
        };
        format!(
            "{} of {} on communicator {} ({}, {}): {figures}",
            it.kind,
            bytes(it.bytes),
            it.communicator,
            counted(it.ranks.into(), "rank"),
            counted(it.samples as u64, "sample"),
        )
    };
    let rest = all.len().saturating_sub(most) as u64;
    let more = (rest > 0).then(|| format!("{}, which --json lists", counted(rest, "more size")));
    all.iter().take(most).map(line).chain(more).collect()
}
