//! The report, for a terminal.

use super::report::{Report, figure};
use crate::{
    analysis::{Verdict, words::counted},
    output::{
        export::name_of,
        terminal::{BAD, GOOD, PLAIN, Painter, STRONG, UNSURE, escape},
    },
    trace::Effect,
};

/// Longer lists are cut short; the JSON has them whole.
const MAX_LINES: usize = 20;

pub fn render(report: &Report, painter: Painter) -> String {
    let first = report.findings.first();
    let (word, style) = match (first.map(|it| it.effect), report.verdict) {
        (Some(Effect::Slowdown), _) => ("SLOW", BAD),
        (Some(_), _) => ("FAILED", BAD),
        (None, Verdict::Healthy) => ("HEALTHY", GOOD),
        (None, _) => ("INCONCLUSIVE", UNSURE),
    };
    let mut text = format!(
        "{}  {}\n",
        painter.paint(style, word),
        painter.paint(STRONG, &report.summary)
    );
    let advice = match (first, report.verdict) {
        (Some(first), _) => Some(&first.advice[..]),
        (None, Verdict::Healthy) => None,
        (None, _) if report.hosts == 1 => Some(
            "run it on two hosts or more, as with `srun -N 2`; if you did, check --address and the firewall. `ibtrace check` tests one host alone",
        ),
        (None, _) => Some("investigate what was not tested, and run it again"),
    };
    if let Some(advice) = advice {
        text += &format!("{}  {}\n", " ".repeat(word.len()), escape(advice));
    }

    let heading = [
        "outlier",
        "fault",
        "rail",
        "bad trials",
        "GB/s",
        "expected",
        "us",
        "expected",
    ];
    let outliers = report.findings.iter().map(|it| {
        [
            it.place.clone(),
            name_of(it.fault),
            it.rail.to_string(),
            it.bad_trials.to_string(),
            figure(it.best.bandwidth),
            figure(it.expected.bandwidth),
            figure(it.best.latency_us),
            figure(it.expected.latency_us),
        ]
    });
    text += &table(painter, heading, outliers.collect());
    let heading = [
        "rail",
        "link",
        "tested",
        "least GB/s",
        "median",
        "most",
        "median us",
    ];
    let rails = report.rails.iter().map(|it| {
        let rate = it.rate.map(|rate| format!(" {rate} Gb/s"));
        [
            format!("{} {}", it.rail, it.device),
            format!("{}{}", it.transport, rate.unwrap_or_default()),
            format!("{} of {}", it.tested, it.ports),
            figure(it.least_bandwidth),
            figure(it.median.bandwidth),
            figure(it.most_bandwidth),
            figure(it.median.latency_us),
        ]
    });
    text += &table(painter, heading, rails.collect());

    text.push('\n');
    let others = report.findings.iter().skip(1);
    let gaps = report.not_tested.iter();
    let drain = Vec::from_iter(report.drain.iter().cloned()).join(",");
    for (label, lines) in [
        ("also", others.map(|it| it.cause.clone()).collect()),
        (
            "not tested",
            gaps.map(|it| format!("{}: {}", it.what, it.why)).collect(),
        ),
        ("note", report.notes.clone()),
        (
            "drain",
            Vec::from_iter((!drain.is_empty()).then_some(drain)),
        ),
    ] {
        for (number, line) in shortened(lines).iter().enumerate() {
            let label = format!("{:12}", if number == 0 { label } else { "" });
            text += &format!("{}{}\n", painter.paint(STRONG, label), escape(line));
        }
    }
    let outliers = counted(report.findings.len() as u64, "outlier");
    let (hosts, rounds) = (
        counted(report.hosts as u64, "host"),
        counted(report.rounds as u64, "round"),
    );
    let verdict = painter.paint(style, name_of(report.verdict));
    text + &format!("{verdict}: {outliers} among {hosts}, after {rounds}\n")
}

fn shortened(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > MAX_LINES + 1 {
        let rest = lines.split_off(MAX_LINES).len();
        lines.push(format!("and {rest} more, which --json lists"));
    }
    lines
}

/// The first two columns hold words, and the rest numbers.
fn table<const N: usize>(painter: Painter, heading: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let width = |at: usize| {
        let cells = rows.iter().map(|row| escape(&row[at]).chars().count());
        cells.fold(heading[at].len(), usize::max)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: [&str; N]| {
        let cell = |at: usize| match (escape(row[at]), widths[at]) {
            (text, width) if at < 2 => format!("{text:width$}"),
            (text, width) => format!("{text:>width$}"),
        };
        Vec::from_iter((0..N).map(cell)).join("  ")
    };
    let lines = shortened(
        rows.iter()
            .map(|row| line(row.each_ref().map(String::as_str)))
            .collect(),
    );
    let body = lines.iter().map(|line| painter.paint(PLAIN, line) + "\n");
    format!(
        "\n{}\n{}",
        painter.paint(STRONG, line(heading)),
        String::from_iter(body)
    )
}
