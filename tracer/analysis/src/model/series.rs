//! The counts of a port or of a connection over time, in bounded memory.

use std::rc::Rc;

use crate::trace::{Time, environment::Counters, samples::Retransmits};

const MAX_SAMPLES: usize = 160;
/// So many of the latest are never merged.
const RECENT: usize = 32;
/// More than any driver has counters of trouble.
const MAX_NAMES: usize = 128;
/// What is in the names of the counters of congestion, and of waits for a receiver that is not ready.
const NO_ERRORS: [&str; 5] = ["wait", "cnp", "ecn", "rnr", "out_of_buffer"];
/// The one error that a connection has.
pub const RETRANSMITTED: &str = "retransmitted";

/// The totals from the start of its series until `time`. A count is 0 where there is no such counter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    pub time: Time,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub received_packets: u64,
    /// The counters of trouble that have risen, by their names in sysfs.
    pub counters: Vec<(Rc<str>, u64)>,
}

impl Sample {
    pub fn count(&self, name: &str) -> u64 {
        let found = self.counters.iter().find(|(known, _)| **known == *name);
        found.map_or(0, |(_, count)| *count)
    }

    /// Its counters, without those that rise on a sound link: marks of congestion, and RNR waits.
    pub fn errors(&self) -> impl Iterator<Item = (&str, u64)> {
        let all = self.counters.iter().map(|(name, count)| (&**name, *count));
        all.filter(|(name, _)| is_port_error(name))
    }
}

pub fn is_port_error(counter: &str) -> bool {
    let name = counter.to_ascii_lowercase();
    !NO_ERRORS.iter().any(|word| name.contains(word))
}

/// Cumulative samples in the order of time, the first of them all zeros. Nothing has been counted
/// since the last. The latest are as they were read, and older ones lie further apart.
#[derive(Clone, Debug, Default)]
pub struct Series(Vec<Sample>);

impl Series {
    pub fn samples(&self) -> &[Sample] {
        &self.0
    }

    pub fn add_counters(&mut self, it: &Counters) {
        let changes = it.changes.iter().take(MAX_NAMES);
        let sample = Sample {
            time: it.time,
            sent_bytes: it.sent_bytes.unwrap_or(0),
            received_bytes: it.received_bytes.unwrap_or(0),
            sent_packets: it.sent_packets.unwrap_or(0),
            received_packets: it.received_packets.unwrap_or(0),
            counters: changes.map(|(name, n)| (self.name(name), *n)).collect(),
        };
        self.add(it.since, it.previous, sample);
    }

    pub fn add_retransmits(&mut self, it: &Retransmits) {
        let sample = Sample {
            time: it.time,
            sent_packets: it.sent_segments,
            counters: vec![(self.name(RETRANSMITTED), it.retransmitted)],
            ..Sample::default()
        };
        self.add(it.since, Some(it.previous), sample);
    }

    fn name(&self, name: &str) -> Rc<str> {
        let mut known = self.0.last().into_iter().flat_map(|it| &it.counters);
        (known.find(|(known, _)| **known == *name)).map_or_else(|| name.into(), |it| it.0.clone())
    }

    /// Nothing was counted between the last sample and `previous`, unless a ring has dropped records.
    fn add(&mut self, since: Time, previous: Option<Time>, sample: Sample) {
        match self.0.last() {
            None => self.0.push(Sample {
                time: since.min(sample.time),
                ..Sample::default()
            }),
            Some(last) if sample.time <= last.time => return,
            Some(last) => {
                let pause = previous.filter(|time| last.time < *time && *time < sample.time);
                let still = pause.map(|time| Sample {
                    time,
                    ..last.clone()
                });
                self.0.extend(still);
            }
        }
        self.0.push(sample);
        while self.0.len() > MAX_SAMPLES {
            let merged = |at: &usize| self.0[at + 1].time.since(self.0[at - 1].time);
            let least = (1..self.0.len() - RECENT).min_by_key(merged);
            self.0.remove(least.unwrap_or(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(second: u64, previous: u64) -> Counters {
        Counters {
            time: Time(second * 1_000_000_000),
            previous: Some(Time(previous * 1_000_000_000)),
            sent_bytes: Some(second),
            changes: [("port_xmit_wait".into(), 9), ("symbol_error".into(), 2)].into(),
            ..Counters::default()
        }
    }

    fn seconds(series: &Series) -> Vec<(u64, u64)> {
        let all = series.samples().iter();
        all.map(|it| (it.time.0 / 1_000_000_000, it.sent_bytes))
            .collect()
    }

    #[test]
    fn a_pause_is_flat_and_a_late_reading_is_dropped() {
        let mut series = Series::default();
        for (second, previous) in [(1, 0), (2, 1), (60, 59), (30, 29)] {
            series.add_counters(&reading(second, previous));
        }
        assert_eq!(
            seconds(&series),
            [(0, 0), (1, 1), (2, 2), (59, 2), (60, 60)]
        );
        assert!(series.samples()[1].errors().eq([("symbol_error", 2)]));
    }

    #[test]
    fn a_long_run_keeps_its_latest_seconds_and_an_even_past() {
        let mut series = Series::default();
        (1..=10_000).for_each(|second| series.add_counters(&reading(second, second - 1)));
        let all = seconds(&series);
        let steps = Vec::from_iter(all.windows(2).map(|pair| pair[1].0 - pair[0].0));
        assert_eq!((all.len(), all[0]), (MAX_SAMPLES, (0, 0)));
        assert!(steps.iter().rev().take(RECENT - 1).all(|step| *step == 1));
        assert!(steps.iter().all(|step| *step < 250), "{steps:?}");
    }
}
