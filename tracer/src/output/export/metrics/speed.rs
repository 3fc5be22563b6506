//! How long ranks wait, and the bandwidth of their collectives.

use std::{collections::BTreeMap, time::Duration};

use super::series::{Page, Series};
use crate::{analysis::speed::Speed, output::export::name_of, trace::Time};

/// A live run's bandwidth is that of this long, which outlasts the longest pause of the hooks.
const RECENT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Default)]
struct Totals {
    seconds: f64,
    waiting: f64,
    operations: f64,
}

#[derive(Default)]
struct Transfers {
    count: f64,
    seconds: f64,
    bytes: f64,
    bus_bytes: f64,
}

#[derive(Default)]
pub struct Speeds {
    /// What has been counted of each process, by its host, its pid and its first operation.
    counted: BTreeMap<(String, u32, Time), Totals>,
    ranks: Series<1, Totals>,
    transfers: Series<3, Transfers>,
}

impl Speeds {
    /// `jobs` are all that there are, as of `now` in a live run.
    pub fn update(&mut self, jobs: &[Speed], now: Option<Time>) {
        let earlier = std::mem::take(&mut self.counted);
        for pace in jobs.iter().flat_map(|it| &it.ranks) {
            let Some((first, last)) = pace.marks.first().zip(pace.marks.last()) else {
                continue;
            };
            let key = (pace.host.clone(), pace.pid, first.time);
            let before = earlier.get(&key).copied().unwrap_or_default();
            let totals = Totals {
                seconds: last.time.since(first.time).as_secs_f64(),
                waiting: last.waiting.as_secs_f64(),
                operations: last.operations as f64,
            };
            let rank = pace.rank.map_or("none".into(), |rank| rank.to_string());
            let sum = self.ranks.at([&rank]);
            sum.seconds += (totals.seconds - before.seconds).max(0.0);
            sum.waiting += (totals.waiting - before.waiting).max(0.0);
            sum.operations += (totals.operations - before.operations).max(0.0);
            self.counted.insert(key, totals);
        }
        self.transfers = Series::default();
        let collectives = jobs.iter().flat_map(|it| &it.collectives);
        for it in collectives.filter(|it| now.is_none_or(|now| now.since(it.time) <= RECENT)) {
            let labels = [it.kind, &it.ranks.to_string(), &name_of(it.basis)];
            let sum = self.transfers.at(labels);
            sum.count += 1.0;
            sum.seconds += it.duration.as_secs_f64();
            sum.bytes += it.bytes as f64;
            sum.bus_bytes += it.bus_bytes;
        }
    }

    #[rustfmt::skip]
    pub fn write(&self, page: &mut Page) {
        let (ranks, transfers) = (&self.ranks, &self.transfers);
        page.many("rank_seconds_total", ["rank"], "The time from a rank's first collective to its latest collective or wait.", &ranks.map(|it| it.seconds));
        page.many("rank_waiting_seconds_total", ["rank"], "The part of that time in which it waited for collectives. A slow rank waits least.", &ranks.map(|it| it.waiting));
        page.many("rank_operations_total", ["rank"], "The collectives, sends and receives that it has enqueued.", &ranks.map(|it| it.operations));
        let labels = ["collective", "ranks", "basis"];
        page.many("collective_seconds", labels, "The mean time of sampled collectives over the network. Unless basis is transfer, it includes waiting for other ranks.", &transfers.map(|it| it.seconds / it.count));
        page.many("collective_algbw_bytes_per_second", labels, "Their size over that time, as nccl-tests give it.", &transfers.map(|it| it.bytes / it.seconds));
        page.many("collective_busbw_bytes_per_second", labels, "What each rank's link carried over that time, as nccl-tests give it.", &transfers.map(|it| it.bus_bytes / it.seconds));
    }
}
