//! What `ibtrace top` shows for one interval: on a screen, as a block of text, or as a JSON object.

mod keys;
mod pages;
pub mod screen;
mod table;
#[cfg(test)]
mod tests;
mod tty;
mod viewer;

use std::sync::Arc;

use anstyle::Style;
use serde::Serialize;
pub use table::Column;
use table::{Order, Table};

use super::{
    fold, live, report,
    terminal::{BAD, FAINT, GOOD, PLAIN, Painter, STRONG, UNSURE},
};
use crate::{
    analysis::{Report, words},
    trace::{Confidence, Effect, GapKind, Time},
};

/// Text in one style. It is escaped on its way to the terminal.
type Line = (Style, String);

/// A figure that is not known is `None`.
#[derive(Debug, Default, Serialize)]
pub struct Board {
    pub time: Time,
    pub host: String,
    /// The time that the rates are of.
    pub interval_ns: u64,
    /// The worst first.
    pub jobs: Vec<JobRow>,
    pub ranks: Vec<RankRow>,
    pub ports: Vec<PortRow>,
}

#[derive(Clone, Debug, Serialize)]
pub struct JobRow {
    /// Only `--all` names its jobs.
    pub job: Option<String>,
    /// The first word of the diagnosis, in lower case.
    pub status: String,
    pub headline: String,
    /// Whether this is the last that is said of it.
    pub is_final: bool,
    #[serde(flatten, serialize_with = "gist")]
    pub report: Arc<Report>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Failed,
    Stuck,
    Slow,
    Suspect,
    Stopped,
    Quiet,
    Waiting,
    Running,
    Unknown,
    Exited,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankRow {
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub pid: u32,
    pub state: State,
    pub collectives_per_second: Option<f64>,
    /// From 0 to 1.
    pub waiting: Option<f64>,
    #[serde(rename = "where")]
    pub place: Option<String>,
    /// The nearest frames of its main thread, if that was read where it is now.
    pub stack: Option<String>,
    /// Why a figure is not known.
    pub unknown: Option<&'static str>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PortRow {
    pub device: String,
    pub port: u8,
    pub state: Option<String>,
    pub rate_mbps: Option<u64>,
    pub sent_bytes_per_second: Option<f64>,
    pub received_bytes_per_second: Option<f64>,
    pub errors_per_second: Option<f64>,
    /// The counters of errors that have risen since tracing began, the highest first.
    #[serde(serialize_with = "as_object")]
    pub errors: Vec<(String, u64)>,
}

fn as_object<S: serde::Serializer>(pairs: &[(String, u64)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(name, count)| (name, count)))
}

/// The part of a report that is worth repeating each second.
fn gist<S: serde::Serializer>(report: &Arc<Report>, to: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Finding<'a> {
        rule: &'a str,
        confidence: Confidence,
        effect: Effect,
        ranks: &'a [u32],
        headline: &'a str,
        advice: &'a str,
    }
    #[derive(Serialize)]
    struct Gist<'a> {
        findings: Vec<Finding<'a>>,
        not_seen: Vec<String>,
    }
    let findings = report.findings.iter().map(|it| Finding {
        rule: it.rule,
        confidence: it.confidence,
        effect: it.effect,
        ranks: &it.ranks,
        headline: &it.headline,
        advice: &it.advice,
    });
    let (findings, not_seen) = (findings.collect(), not_seen(report));
    Gist { findings, not_seen }.serialize(to)
}

/// The gaps that bear on the verdict or on a figure.
fn not_seen(report: &Report) -> Vec<String> {
    let gaps = report.gaps.iter().filter(|it| {
        let is_paused = it.gap.kind == GapKind::Shed && it.gap.pid.is_some();
        it.decisive || is_paused
    });
    fold::gap_lines(report, &Vec::from_iter(gaps))
}

impl JobRow {
    /// Its paragraphs, each with the label that it hangs under.
    fn diagnosis(&self) -> Vec<(Line, Line)> {
        let (report, word) = (&self.report, self.status.to_uppercase());
        let style = match word.as_str() {
            "HEALTHY" => GOOD,
            "FAILED" | "HUNG" | "SLOW" => BAD,
            _ => UNSURE,
        };
        let below = |style, text| ((PLAIN, " ".repeat(word.len())), (style, text));
        let job = self.job.as_ref().map(|name| format!("{name}: "));
        let headline = job.unwrap_or_default() + &self.headline;
        let mut rest = Vec::new();
        let mut others = report.findings.iter().peekable();
        if others
            .next_if(|root| root.headline == self.headline)
            .is_some()
        {
            rest.extend(
                report::advice(report)
                    .into_iter()
                    .map(|it| below(PLAIN, it)),
            );
        }
        rest.extend(others.map(|it| below(PLAIN, format!("also: {}", it.headline))));
        let gaps = not_seen(report).into_iter();
        rest.extend(gaps.map(|it| below(UNSURE, format!("not seen: {it}"))));
        [vec![((style, word), (STRONG, headline))], rest].concat()
    }
}

impl Board {
    fn title(&self) -> String {
        let named = self.jobs.iter().filter(|it| it.job.is_some()).count() as u64;
        let jobs = (named > 0).then(|| format!(" of {}", words::counted(named, "job")));
        let time = live::clock_time(self.time);
        format!(
            "{} UTC  {}  {}{}",
            time.split('.').next().unwrap_or_default(),
            self.host,
            words::counted(self.ranks.len() as u64, "rank"),
            jobs.unwrap_or_default()
        )
    }

    fn diagnosis(&self) -> Vec<(Line, Line)> {
        match self.jobs.is_empty() {
            true => vec![((UNSURE, "IDLE".into()), (PLAIN, "no job is running".into()))],
            false => self.jobs.iter().flat_map(JobRow::diagnosis).collect(),
        }
    }

    pub fn sort(&mut self, by: Column) {
        self.ranks = Vec::from_iter(Order::by(by).sorted(&self.ranks).into_iter().cloned());
    }

    /// For output that is no terminal. No line is cut or wrapped.
    pub fn block(&self, painter: Painter) -> String {
        let paint = |(style, text): Line| painter.paint(style, text);
        let mut lines = vec![paint((FAINT, self.title()))];
        let diagnosis = self.diagnosis().into_iter();
        lines.extend(diagnosis.map(|(label, text)| format!("{}  {}", paint(label), paint(text))));
        for table in [
            Table::of_ranks(&Vec::from_iter(&self.ranks), None),
            Table::of_ports(&Vec::from_iter(&self.ports)),
        ] {
            if !table.rows.is_empty() {
                lines.push(paint((STRONG, table.heading)));
                lines.extend(table.rows.into_iter().map(paint));
            }
        }
        lines.join("\n") + "\n\n"
    }
}
