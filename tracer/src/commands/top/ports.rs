//! A port's row, from the samples of its counters.

use std::{cmp::Reverse, time::Duration};

use crate::{
    analysis::{PortSeries, Sample},
    output::top::PortRow,
    trace::Time,
};

/// Readings are at most 10 s apart, unless a driver does not answer.
const STALE: Duration = Duration::from_secs(15);

/// `read` is when the latest reading of the ports began that has ended.
pub fn row(port: &PortSeries, read: Option<Time>, now: Time, interval: Duration) -> PortRow {
    let stretch = || {
        let last = port.samples.last()?;
        let end = last.time.max(read.filter(|it| now.since(*it) < STALE)?);
        // Readings do not keep exact time.
        let is_early = |it: &&Sample| end.since(it.time) >= interval * 3 / 4;
        let first = port.samples.iter().rfind(is_early);
        let first = first.or(port.samples.first())?;
        let length = Some(end.since(first.time)).filter(|it| *it >= interval / 10)?;
        Some((first, last, length.as_secs_f64()))
    };
    let rate = |of: fn(&Sample) -> u64| {
        stretch().map(|(first, last, seconds)| of(last).saturating_sub(of(first)) as f64 / seconds)
    };
    let errors = port.samples.last().into_iter().flat_map(Sample::errors);
    let mut errors = Vec::from_iter(errors.map(|(name, count)| (name.to_owned(), count)));
    errors.sort_by_key(|(_, count)| Reverse(*count));
    PortRow {
        device: port.device.into(),
        port: port.port,
        state: port.state.map(String::from),
        rate_mbps: port.rate_mbps,
        sent_bytes_per_second: rate(|it| it.sent_bytes).filter(|_| port.counts_bytes),
        received_bytes_per_second: rate(|it| it.received_bytes).filter(|_| port.counts_bytes),
        errors_per_second: rate(|it| it.errors().map(|it| it.1).fold(0, u64::saturating_add)),
        errors,
    }
}
