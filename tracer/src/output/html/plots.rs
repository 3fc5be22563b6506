//! The speed of a run over time: its ranks, its collectives and its ports.

use std::{collections::BTreeMap, time::Duration};

use super::{
    chart::{self, Axes, Line},
    markup::Markup,
};
use crate::{
    analysis::{
        paces::Mark,
        speed::{Basis, PortTotals, Speed},
        words::{rate, seconds},
    },
    trace::Time,
};

const MAX_SLICES: u32 = 80;
/// A run of fewer than `MIN_SLICES` of these has no plots.
const SHORTEST_SLICE: Duration = Duration::from_millis(250);
const MIN_SLICES: u32 = 4;
/// A port that has traffic is read more often than this.
const PORT_SILENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
struct Slices {
    start: Time,
    each: Duration,
    count: u32,
}

impl Slices {
    fn edge(self, at: u32) -> Time {
        Time((self.start.0).saturating_add((self.each * at).as_nanos() as u64))
    }

    /// The growth of a total for each second, in the slices that its points cover at least half of.
    fn rates(self, points: &[(Time, f64)]) -> Vec<Option<f64>> {
        let at = |time: Time| {
            let after = points.partition_point(|it| it.0 < time);
            let (to, from) = (points.get(after)?, points.get(after.saturating_sub(1))?);
            let part = time.since(from.0).div_duration_f64(to.0.since(from.0));
            Some(
                from.1
                    + if after > 0 {
                        part * (to.1 - from.1)
                    } else {
                        0.0
                    },
            )
        };
        let rate = |slice| {
            let from = self.edge(slice).max(points.first()?.0);
            let to = self.edge(slice + 1).min(points.last()?.0);
            let length = Some(to.since(from)).filter(|it| *it >= self.each / 2)?;
            Some((at(to)? - at(from)?).max(0.0) / length.as_secs_f64())
        };
        (0..self.count).map(rate).collect()
    }
}

struct Plot {
    title: &'static str,
    noun: &'static str,
    label: fn(f64) -> String,
    lines: fn(&Speed, Slices) -> Vec<Line>,
}

const PLOTS: [Plot; 6] = [
    Plot {
        title: "Share of time spent waiting for collectives (a slow rank waits least)",
        noun: "ranks",
        label: |share| format!("{:.0}%", share * 100.0),
        lines: |speed, slices| {
            let mut lines = of_ranks(speed, slices, |it| it.waiting.as_secs_f64());
            let shares = lines.iter_mut().flat_map(|it| &mut it.values).flatten();
            shares.for_each(|share| *share = share.min(1.0));
            lines
        },
    },
    Plot {
        title: "Collectives, sends and receives",
        noun: "ranks",
        label: each_second,
        lines: |speed, slices| of_ranks(speed, slices, |it| it.operations as f64),
    },
    Plot {
        title: "Bus bandwidth of sampled collectives over the network",
        noun: "kinds",
        label: rate,
        lines: bandwidth,
    },
    Plot {
        title: "Sent through each port",
        noun: "ports",
        label: rate,
        lines: |speed, slices| of_ports(speed, slices, Some(true), |it| it.sent_bytes as f64),
    },
    Plot {
        title: "Packets sent through each port that counts no bytes",
        noun: "ports",
        label: each_second,
        lines: |speed, slices| of_ports(speed, slices, Some(false), |it| it.sent_packets as f64),
    },
    Plot {
        title: "Errors of each port",
        noun: "ports",
        label: each_second,
        lines: |speed, slices| of_ports(speed, slices, None, |it| it.errors as f64),
    },
];

fn each_second(count: f64) -> String {
    format!("{}/s", count as f32)
}

fn of_ranks(speed: &Speed, slices: Slices, total: fn(&Mark) -> f64) -> Vec<Line> {
    let mut ranks = Vec::from_iter(&speed.ranks);
    ranks.sort_by_key(|it| it.rank);
    let lines = ranks.into_iter().map(|pace| {
        let points = Vec::from_iter(pace.marks.iter().map(|it| (it.time, total(it))));
        Line {
            name: match pace.rank {
                Some(rank) => format!("rank {rank} on {}", pace.host),
                None => format!("pid {} on {}", pace.pid, pace.host),
            },
            values: slices.rates(&points),
        }
    });
    lines.collect()
}

fn of_ports(
    speed: &Speed,
    slices: Slices,
    counts_bytes: Option<bool>,
    total: fn(&PortTotals) -> f64,
) -> Vec<Line> {
    let end = extent(speed).map(|it| it.1);
    let ports = speed.ports.iter();
    let ports = ports.filter(|it| counts_bytes.is_none_or(|wanted| wanted == it.counts_bytes));
    let lines = ports.map(|port| {
        let mut points = Vec::from_iter(port.totals.iter().map(|it| (it.time, total(it))));
        // Nothing has been counted since the last.
        let still = points
            .last()
            .zip(end)
            .filter(|(last, end)| end.since(last.0) > PORT_SILENCE);
        points.extend(still.map(|(last, end)| (end, last.1)));
        Line {
            name: port.name.clone(),
            values: slices.rates(&points),
        }
    });
    lines.collect()
}

fn bandwidth(speed: &Speed, slices: Slices) -> Vec<Line> {
    let mut sums = BTreeMap::new();
    for it in speed
        .collectives
        .iter()
        .filter(|it| it.basis != Basis::Span)
    {
        let empty = || vec![(0.0, 0.0); slices.count as usize];
        let all = sums
            .entry((it.kind, it.ranks, it.basis))
            .or_insert_with(empty);
        let at = it.time.since(slices.start).div_duration_f64(slices.each);
        if let Some((bytes, time)) = all.get_mut(at as usize) {
            (*bytes, *time) = (*bytes + it.bus_bytes, *time + it.duration.as_secs_f64());
        }
    }
    let lines = sums.into_iter().map(|((kind, ranks, basis), all)| {
        let bound = if basis == Basis::AtMost {
            ", at least"
        } else {
            ""
        };
        let values = all.iter().map(|it| (it.1 > 0.0).then(|| it.0 / it.1));
        Line {
            name: format!("{kind} of {ranks} ranks{bound}"),
            values: values.collect(),
        }
    });
    lines.collect()
}

/// From the first collective to the last; without any, the readings of the ports.
fn extent(speed: &Speed) -> Option<(Time, Time)> {
    let marks = speed
        .ranks
        .iter()
        .flat_map(|it| &it.marks)
        .map(|it| it.time);
    let samples = speed.ports.iter().flat_map(|it| &it.totals);
    let samples = samples.map(|it| it.time);
    let start = marks.clone().min().or(samples.clone().min())?;
    Some((start, marks.chain(samples).max()?))
}

/// The runs, each with its name, share the scale of each plot's values.
pub fn all(html: &mut Markup, runs: &[(&str, &Speed)]) {
    let sliced = runs.iter().filter_map(|(name, speed)| {
        let (start, end) = extent(speed)?;
        let count = end.since(start).div_duration_f64(SHORTEST_SLICE) as u32;
        let count = Some(count.min(MAX_SLICES)).filter(|it| *it >= MIN_SLICES)?;
        let each = end.since(start) / count;
        Some((*name, *speed, Slices { start, each, count }))
    });
    let runs = Vec::from_iter(sliced);
    let drawn = PLOTS.iter().filter_map(|plot| {
        let lines = runs.iter().map(|it| (plot.lines)(it.1, it.2));
        let lines = Vec::from_iter(lines);
        let mut values = lines.iter().flatten().flat_map(|it| &it.values).flatten();
        values.any(|it| *it > 0.0).then_some((plot, lines))
    });
    let drawn = Vec::from_iter(drawn);
    if drawn.is_empty() {
        return;
    }
    html.element("h2", "Speed over time");
    for (plot, lines) in drawn {
        let top = chart::top_of(lines.iter().flatten());
        html.within("section.card.plots", |html| {
            html.element("h3", plot.title);
            for ((name, _, slices), lines) in runs.iter().zip(&lines) {
                let length = slices.each * slices.count;
                let axes = Axes {
                    top,
                    label: plot.label,
                    ticks: ["0".into(), seconds(length / 2), seconds(length)],
                };
                html.within("div", |html| {
                    if !name.is_empty() {
                        html.element("b", name);
                    }
                    match lines.is_empty() {
                        true => drop(html.element("p.faint", "Not measured.")),
                        false => chart::draw(html, lines, plot.noun, &axes),
                    }
                });
            }
        });
    }
}
