//! The rows of ranks and of ports as aligned text, and their order.

use std::cmp::Ordering;

use anstyle::Style;
use clap::ValueEnum;

use super::{Line, PortRow, RankRow, State};
use crate::output::{
    export::name_of,
    terminal::{BAD, FAINT, PLAIN, UNSURE, escape},
};

pub const UNKNOWN: &str = "?";
/// The name of a pod would take half of a narrow screen.
const JOB_WIDTH: usize = 16;

/// What the ranks are sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Column {
    Rank,
    State,
    Collectives,
    Waiting,
    Where,
}

#[derive(Clone, Copy)]
pub struct Order {
    pub by: Column,
    pub is_reversed: bool,
}

impl Order {
    /// Each column starts with the end at which the rank to blame is: the worst state, the least waiting.
    pub fn by(by: Column) -> Self {
        let is_reversed = false;
        Self { by, is_reversed }
    }

    /// What is unknown comes last either way.
    pub fn sorted(self, ranks: &[RankRow]) -> Vec<&RankRow> {
        fn compare<T: PartialOrd>(a: Option<T>, b: Option<T>, is_reversed: bool) -> Ordering {
            match (&a, &b) {
                (Some(_), Some(_)) if is_reversed => b.partial_cmp(&a),
                (Some(_), Some(_)) => a.partial_cmp(&b),
                _ => a.is_none().partial_cmp(&b.is_none()),
            }
            .unwrap_or(Ordering::Equal)
        }
        fn name(it: &RankRow) -> impl Ord {
            (&it.job, it.rank.is_none(), it.rank, it.pid)
        }
        let (mut sorted, back) = (Vec::from_iter(ranks), self.is_reversed);
        sorted.sort_by(|a, b| {
            let rates = [a, b].map(|it| it.collectives_per_second);
            let order = match self.by {
                Column::Rank => compare(Some(name(a)), Some(name(b)), back),
                Column::State => compare(Some(a.state), Some(b.state), back),
                Column::Collectives => compare(rates[0], rates[1], back),
                Column::Waiting => compare(a.waiting, b.waiting, back),
                Column::Where => compare(a.place.as_ref(), b.place.as_ref(), back),
            };
            order.then_with(|| name(a).cmp(&name(b)))
        });
        sorted
    }
}

pub struct Table {
    pub heading: String,
    pub rows: Vec<Line>,
}

/// A heading, and the least width of a column of numbers, so that it does not jump. Text has none.
type Heading = (String, Option<usize>);

impl Table {
    fn new(headings: Vec<Heading>, rows: Vec<(Style, Vec<String>)>) -> Self {
        let width = |at: usize| {
            let cells = rows
                .iter()
                .map(|(_, cells)| escape(&cells[at]).chars().count());
            let (heading, least) = &headings[at];
            cells.fold(heading.len().max(least.unwrap_or(0)), usize::max)
        };
        let widths = Vec::from_iter((0..headings.len()).map(width));
        let line = |cells: &[String]| {
            let cells = cells
                .iter()
                .map(|it| escape(it))
                .zip(&widths)
                .zip(&headings);
            let cells = cells.map(|((cell, width), (_, least))| match least {
                Some(_) => format!("{cell:>width$}"),
                None if *width > usize::from(u8::MAX) => cell.into(),
                None => format!("{cell:width$}"),
            });
            Vec::from_iter(cells).join("  ").trim_end().to_owned()
        };
        Self {
            heading: line(&Vec::from_iter(headings.iter().map(|it| it.0.clone()))),
            rows: Vec::from_iter(rows.iter().map(|(style, cells)| (*style, line(cells)))),
        }
    }

    /// The heading marks the `order`, if one is given.
    pub fn of_ranks(ranks: &[&RankRow], order: Option<Order>) -> Self {
        let heading = |name: &str, column, least| {
            let mark = match order.filter(|it| it.by == column) {
                Some(order) if order.is_reversed => "v",
                Some(_) => "^",
                None => "",
            };
            (format!("{name}{mark}"), least)
        };
        let headings = [
            ("JOB".into(), None),
            heading("RANK", Column::Rank, Some(5)),
            ("PID".into(), Some(0)),
            (
                format!("{:7}", heading("STATE", Column::State, None).0),
                None,
            ),
            heading("COLL/S", Column::Collectives, Some(7)),
            heading("WAIT", Column::Waiting, Some(5)),
            heading("WHERE", Column::Where, None),
        ];
        let first = usize::from(ranks.iter().all(|it| it.job.is_none()));
        let row = |it: &&RankRow| {
            let job = it.job.as_deref().unwrap_or_default();
            let cells = [
                order.map_or(job.into(), |_| clipped(job, JOB_WIDTH)),
                known(it.rank, |rank| rank.to_string()),
                it.pid.to_string(),
                name_of(it.state),
                known(it.collectives_per_second, per_second),
                known(it.waiting, percent),
                known(it.place.as_ref(), String::clone),
            ];
            (it.state.style(), cells[first..].to_vec())
        };
        Self::new(headings[first..].to_vec(), ranks.iter().map(row).collect())
    }

    pub fn of_ports(ports: &[&PortRow]) -> Self {
        let headings = [
            ("PORT", None),
            ("STATE", None),
            ("LINK Gb/s", Some(0)),
            ("TX Gb/s", Some(0)),
            ("RX Gb/s", Some(0)),
            ("ERR/S", Some(0)),
            ("ERRORS", None),
        ];
        let row = |it: &&PortRow| {
            let gigabits = |bytes: f64| {
                let gigabits = bytes * 8.0 / 1e9;
                match gigabits {
                    0.0 => "0".into(),
                    ..0.001 => "<0.001".into(),
                    ..1.0 => format!("{gigabits:.3}"),
                    _ => format!("{gigabits:.1}"),
                }
            };
            let errors = it
                .errors
                .iter()
                .map(|(name, count)| format!("{count} {name}"));
            let errors = Some(Vec::from_iter(errors).join(", ")).filter(|it| !it.is_empty());
            let cells = vec![
                format!("{}:{}", it.device, it.port),
                known(it.state.as_ref(), |state| state.to_lowercase()),
                known(it.rate_mbps, |rate| (rate as f64 / 1e3).to_string()),
                known(it.sent_bytes_per_second, gigabits),
                known(it.received_bytes_per_second, gigabits),
                known(it.errors_per_second, per_second),
                errors.unwrap_or_else(|| known(it.errors_per_second, |_| "none".into())),
            ];
            ([BAD, UNSURE, PLAIN][it.soundness()], cells)
        };
        let headings = headings.map(|(name, least)| (name.into(), least));
        Self::new(headings.into(), ports.iter().map(row).collect())
    }
}

impl State {
    pub(super) fn style(self) -> Style {
        match self {
            Self::Failed | Self::Stuck | Self::Slow => BAD,
            Self::Suspect | Self::Stopped | Self::Quiet => UNSURE,
            Self::Waiting | Self::Running | Self::Unknown => PLAIN,
            Self::Exited => FAINT,
        }
    }
}

impl PortRow {
    /// 0 if it is down or has errors now, 1 if it has had some, and otherwise 2.
    pub(super) fn soundness(&self) -> usize {
        let is_down = self.state.as_ref().is_some_and(|it| it != "ACTIVE");
        match is_down || self.errors_per_second > Some(0.0) {
            true => 0,
            false => 1 + usize::from(self.errors.is_empty()),
        }
    }
}

pub fn known<T>(value: Option<T>, text: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| UNKNOWN.into(), text)
}

pub fn per_second(rate: f64) -> String {
    format!("{rate:.*}", usize::from(rate < 1000.0))
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// At most `width` characters, with dots where some are left out.
pub fn clipped(text: &str, width: usize) -> String {
    match text.chars().nth(width) {
        None => text.into(),
        Some(_) => {
            let kept = text.chars().take(width.saturating_sub(3));
            kept.chain("...".chars()).take(width).collect()
        }
    }
}
