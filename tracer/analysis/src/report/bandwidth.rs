//! The time and bandwidth of collectives over the network, in the terms of nccl-tests.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::views::{
    JobView,
    bandwidth::{Basis, Measured, measure},
};

/// A job whose sizes keep changing has one for each sample.
const MAX_ROWS: usize = 64;

/// The sampled collectives of one kind and size on one communicator. Times are their medians, and
/// bandwidths are in GB/s.
#[derive(Debug, Serialize)]
pub struct Bandwidth {
    /// Its name among the report's communicators, or else NCCL's hash of it.
    pub communicator: String,
    pub ranks: u32,
    pub kind: &'static str,
    /// For an all-gather or a reduce-scatter, those of all ranks together.
    #[serde(serialize_with = "super::traffic::exactly")]
    pub bytes: u64,
    pub samples: usize,
    pub basis: Basis,
    /// Unless `basis` is `transfer`, it may include waiting.
    pub span_ns: u64,
    /// These three are null unless `basis` is `transfer`.
    pub time_ns: Option<u64>,
    pub algbw: Option<f64>,
    pub busbw: Option<f64>,
    /// If `basis` is `at_most`.
    pub busbw_at_least: Option<f64>,
}

/// Those that took most of the sampled time come first.
pub fn collect(view: &JobView) -> Vec<Bandwidth> {
    let (groups, mut rows) = (&view.hang.groups, Vec::new());
    for timed in measure(view.job, view.processes().map(|it| it.0)) {
        let group = groups.find(timed.end.0, timed.end.1);
        let name = group.map_or(&timed.id, |(at, _)| &groups.get(at).name);
        let mut by_shape = BTreeMap::<_, Vec<Measured>>::new();
        for it in timed.collectives {
            by_shape.entry((it.kind, it.bytes)).or_default().push(it);
        }
        rows.extend(by_shape.into_values().map(|mut alike| {
            alike.sort_by_key(|it| it.duration);
            let median = alike[alike.len() / 2];
            let span_ns = median.duration.as_nanos() as u64;
            let rate = |bytes: f64, basis| (median.basis == basis).then(|| bytes / span_ns as f64);
            Bandwidth {
                communicator: name.clone(),
                ranks: median.ranks,
                kind: median.kind,
                bytes: median.bytes,
                samples: alike.len(),
                basis: median.basis,
                span_ns,
                time_ns: (median.basis == Basis::Transfer).then_some(span_ns),
                algbw: rate(median.bytes as f64, Basis::Transfer),
                busbw: rate(median.bus_bytes, Basis::Transfer),
                busbw_at_least: rate(median.bus_bytes, Basis::AtMost),
            }
        }));
    }
    rows.sort_by_key(|it| Reverse(it.span_ns.saturating_mul(it.samples as u64)));
    rows.truncate(MAX_ROWS);
    rows
}
