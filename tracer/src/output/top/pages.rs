//! The parts and the pages of the screen, as rows of a given width.

use std::collections::VecDeque;

use super::{
    Board, Line,
    table::{Table, UNKNOWN, known, per_second, percent},
};
use crate::output::{
    export::name_of,
    report,
    terminal::{FAINT, PLAIN, Painter, STRONG, UNSURE, escape},
};

/// One row of the screen.
pub type Row = Vec<Line>;
/// A rank's collectives a second, and its share of waiting, in one interval.
pub type Figures = [Option<f64>; 2];

const LABEL_WIDTH: usize = 9;
const NO_PORTS: &str = "the job has opened no RDMA port";
const HELP: [(&str, &str); 20] = [
    (
        "up down",
        "select a rank, or scroll; also j, k, PgUp, PgDn, Home and End",
    ),
    ("enter", "open the selected rank; Esc goes back"),
    (
        "s S r",
        "sort by the next or the previous column; reverse the order",
    ),
    (
        "d p",
        "the whole report so far; all ports, with their counters",
    ),
    ("q", "stop tracing, and print the report; the job runs on"),
    ("", ""),
    (
        "COLL/S",
        "collectives, sends and receives that the rank enqueued, a second",
    ),
    (
        "WAIT",
        "the share of its time in which it was blocked for them",
    ),
    (
        "WHERE",
        "the call or line at which it stands, or else where it was most often",
    ),
    (UNKNOWN, "not known; the rank's own page says why"),
    ("", ""),
    ("running", "it enqueued or completed work in this interval"),
    ("waiting", "it waited for other ranks or its GPU throughout"),
    (
        "quiet",
        "it made no traced call: it computes, loads data or sleeps",
    ),
    (
        "unknown",
        "its work is not traced, as with Gloo or plain verbs",
    ),
    ("slow", "the others keep waiting for it"),
    ("stuck", "a hang begins with it"),
    ("suspect", "a finding names it, but it may yet go on"),
    ("stopped", "a signal or a debugger has stopped it"),
    ("failed", "it has ended badly; exited: it has ended well"),
];

/// Breaks `text` between words, into rows that hang under `label`.
fn hanging(label: Line, (style, text): Line, width: usize) -> Vec<Row> {
    let indent = label.1.chars().count();
    let room = width.saturating_sub(indent).max(1);
    let text = Vec::from_iter(escape(&text).chars());
    let (mut rest, mut label, mut rows) = (&text[..], label, Vec::new());
    loop {
        let space = rest
            .get(..=room)
            .and_then(|it| it.iter().rposition(|it| *it == ' '));
        let (row, next) = match space {
            Some(at) if at > 0 => (&rest[..at], &rest[at + 1..]),
            _ => rest.split_at(room.min(rest.len())),
        };
        rows.push(vec![label, (style, String::from_iter(row))]);
        (rest, label) = (next, (PLAIN, " ".repeat(indent)));
        if rest.is_empty() {
            return rows;
        }
    }
}

fn labelled(label: &str, text: Line, width: usize) -> Vec<Row> {
    hanging((STRONG, format!("{label:LABEL_WIDTH$} ")), text, width)
}

/// In at most `height` rows, and at least one.
pub fn diagnosis(board: &Board, width: usize, height: usize) -> Vec<Row> {
    let wrap = |((style, label), text): (Line, Line)| hanging((style, label + "  "), text, width);
    let mut rows = Vec::from_iter(board.diagnosis().into_iter().flat_map(wrap));
    if rows.len() > height && height > 1 {
        let rest = rows.split_off(height - 1).len();
        rows.push(vec![(
            UNSURE,
            format!("... {rest} more lines; d shows the report"),
        )]);
    }
    rows.truncate(height);
    rows
}

/// In at most `height` rows. If the ports do not all fit, those with trouble come first.
pub fn port_summary(board: &Board, height: usize) -> Vec<Line> {
    let mut ports = Vec::from_iter(&board.ports);
    let mut rest = None;
    if ports.len() >= height {
        ports.sort_by_key(|it| it.soundness());
        let hidden = ports.split_off(height.saturating_sub(2));
        let troubled = hidden.iter().filter(|it| it.soundness() < 2).count();
        let text = format!(
            "{} of {} ports not shown, {troubled} of them down or with errors; p shows all",
            hidden.len(),
            board.ports.len()
        );
        rest = Some((if troubled > 0 { UNSURE } else { FAINT }, text));
    }
    let table = Table::of_ports(&ports);
    let mut lines = match (board.ports.is_empty(), ports.is_empty()) {
        (true, _) => vec![(FAINT, NO_PORTS.into())],
        (_, true) => Vec::from_iter(rest),
        _ => [
            vec![(STRONG, table.heading)],
            table.rows,
            Vec::from_iter(rest),
        ]
        .concat(),
    };
    lines.truncate(height);
    lines
}

pub fn ports(board: &Board, width: usize) -> Vec<Row> {
    let lines = port_summary(board, usize::MAX).into_iter();
    let mut rows = Vec::from_iter(lines.map(|line| vec![line]));
    for port in board.ports.iter().filter(|it| !it.errors.is_empty()) {
        let name = format!("{}:{}, since tracing began", port.device, port.port);
        rows.extend([Row::new(), vec![(STRONG, name)]]);
        for (counter, count) in &port.errors {
            let count = (PLAIN, format!("{count:>LABEL_WIDTH$} "));
            rows.extend(hanging(count, (PLAIN, counter.clone()), width));
        }
    }
    rows
}

pub fn reports(board: &Board, width: usize) -> Vec<Row> {
    let plain = Painter { colour: false };
    let texts = board
        .jobs
        .iter()
        .map(|it| report::render(&it.report, plain));
    let text = Vec::from_iter(texts).join("\n");
    let rows = text.lines().flat_map(|line| {
        // A report's lines begin with a label and two spaces, or with an indent.
        let gap = line.find("  ").filter(|at| *at <= "INCONCLUSIVE".len());
        let body = gap.map_or(line, |at| line[at..].trim_start());
        let label = &line[..line.len() - body.len()];
        hanging((STRONG, label.into()), (PLAIN, body.into()), width)
    });
    rows.collect()
}

pub fn help(width: usize) -> Vec<Row> {
    let rows = HELP.map(|(label, text)| labelled(label, (PLAIN, text.into()), width));
    rows.concat()
}

pub fn rank(
    board: &Board,
    pid: u32,
    history: Option<&VecDeque<Figures>>,
    width: usize,
) -> Vec<Row> {
    let Some((rank, history)) = board.ranks.iter().find(|it| it.pid == pid).zip(history) else {
        return vec![vec![(PLAIN, format!("pid {pid} has ended"))]];
    };
    let number = known(rank.rank, |it| it.to_string());
    let job = rank.job.as_ref().map(|name| format!(" of {name}"));
    let name = format!("rank {number}{}, pid {pid}", job.unwrap_or_default());
    let mut rows = vec![vec![(STRONG, name)], Row::new()];
    let mut add = |label: &str, style, text: String| {
        rows.extend(labelled(label, (style, text), width));
    };
    add("state", rank.state.style(), name_of(rank.state));
    add("where", PLAIN, known(rank.place.clone(), |it| it));
    if let Some(stack) = &rank.stack {
        add("stack", PLAIN, stack.clone());
    }
    let room = width.saturating_sub(LABEL_WIDTH + 1);
    let figures = [
        ("coll/s", per_second as fn(f64) -> String, 0.0),
        ("waiting", percent, 1.0),
    ];
    for (at, (label, text, scale)) in figures.into_iter().enumerate() {
        let values = Vec::from_iter(history.iter().map(|figures| figures[at]));
        let seen = Vec::from_iter(values.iter().flatten().copied());
        let mean = (!seen.is_empty()).then(|| seen.iter().sum::<f64>() / seen.len() as f64);
        let (now, mean) = (
            known(values.last().copied().flatten(), text),
            known(mean, text),
        );
        let intervals = values.len();
        add(
            label,
            PLAIN,
            format!("{now} now, {mean} over the last {intervals} intervals"),
        );
        let top = seen.into_iter().fold(scale, f64::max);
        add(
            "",
            PLAIN,
            sparkline(&values[intervals.saturating_sub(room)..], top),
        );
    }
    rank.unknown
        .iter()
        .for_each(|it| add("unknown", UNSURE, (*it).into()));

    let report = board.jobs.iter().find(|it| it.job == rank.job);
    let Some(report) = report.map(|it| &it.report) else {
        return rows;
    };
    for finding in &report.findings {
        if finding.processes.iter().any(|who| who.pid == Some(pid)) {
            let cause = format!(
                "{} ({}): {}",
                finding.rule, finding.confidence, finding.cause
            );
            add("cause", PLAIN, cause);
            finding
                .evidence
                .iter()
                .for_each(|it| add("", PLAIN, it.clone()));
        }
        let own = finding
            .consequences
            .iter()
            .filter(|it| it.who.pid == Some(pid));
        own.for_each(|it| add("then", PLAIN, format!("it {}", it.text)));
    }
    let process = report.processes.iter().find(|it| it.who.pid == Some(pid));
    process
        .iter()
        .for_each(|it| add("command", PLAIN, it.command.join(" ")));
    let gaps = report
        .gaps
        .iter()
        .filter(|it| it.gap.pid.is_none_or(|own| own == pid));
    let gaps = crate::analysis::words::fold(gaps.map(|it| (it.gap.detail.as_str(), ())));
    gaps.into_iter()
        .for_each(|(detail, _)| add("not seen", FAINT, detail));
    rows
}

fn sparkline(values: &[Option<f64>], top: f64) -> String {
    const BARS: [&str; 9] = ["_", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
    let bar = |value: f64| BARS[((value / top * 8.0).ceil() as usize).min(8)];
    values.iter().map(|it| it.map_or(UNKNOWN, bar)).collect()
}
