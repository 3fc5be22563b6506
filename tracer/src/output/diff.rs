//! Two runs side by side, for a terminal.

use std::time::Duration;

use anstyle::Style;

use super::{
    export::name_of,
    report,
    terminal::{BAD, FAINT, GOOD, PLAIN, Painter, STRONG, UNSURE, escape},
};
use crate::analysis::{
    Report, Verdict,
    diff::{Cell, Comparison, Diff, Likeness, Mark, Object, Row, SIDES, Slowdown, listed},
    words::counted,
};

/// Longer lists are cut short, unless all was asked for.
const MAX_LINES: usize = 60;
const MAX_ITEMS: usize = 12;
/// The steps that are shown before and after the first divergence.
const CONTEXT: usize = 3;
/// A longer entry pushes the rest of its own line aside.
const MAX_COLUMN: usize = 44;

/// A mark, a style, and the three columns.
type TableRow = (&'static str, Style, [String; 3]);

struct Page {
    painter: Painter,
    text: String,
    all: bool,
    sides: [&'static str; 2],
}

/// With `all`, equal objects are shown step by step and no list is cut short.
pub fn render(diff: &Diff, all: bool, painter: Painter) -> String {
    let mut page = Page::new(painter, all, SIDES);
    for (letter, side) in SIDES.iter().zip(&diff.runs) {
        let state = state(side.report);
        page.line(
            PLAIN,
            format!("{letter}  {} ({}): {state}", side.name, side.scope),
        );
    }
    page.first_divergence(diff);
    page.slowdown(diff);
    page.settings(diff);
    page.others(diff);
    page.aligned(diff);
    page.timing(diff);
    page.list("not seen", &diff.gaps);
    let style = match diff.verdict {
        Likeness::Equal => GOOD,
        Likeness::Different => BAD,
        Likeness::Inconclusive => UNSURE,
    };
    page.close(style, &name_of(diff.verdict), &diff.summary)
}

/// The end of `ibtrace compare`.
pub fn comparison(comparison: &Comparison, painter: Painter) -> String {
    let (diff, sides) = (&comparison.diff, ["reference", "job"]);
    let mut page = Page::new(painter, false, sides);
    for (name, side) in sides.iter().zip(&diff.runs) {
        if side.report.verdict != Verdict::Healthy {
            page.heading(format!("== the {name}"));
            page.text += &report::render(side.report, painter);
        }
    }
    // The two are different programs, so only a step that failed is worth setting side by side.
    if let Some((object, at)) = failed_step(diff) {
        page.heading(format!("== side by side: {}", object.kind));
        page.table(around(object, *at));
    }
    page.list("not proven", &comparison.caveats);
    page.text.push('\n');
    for (name, trial) in sides.iter().zip([&comparison.reference, &comparison.job]) {
        let style = if trial.failed { BAD } else { PLAIN };
        page.line(style, format!("{name:11}{}", trial.summary));
    }
    let style = match comparison.verdict {
        Verdict::Healthy => GOOD,
        Verdict::Diverged => BAD,
        Verdict::Inconclusive => UNSURE,
    };
    page.close(style, &name_of(comparison.verdict), &comparison.summary)
}

/// The first divergence, if it is a step that failed on one side and that the other took too.
pub fn failed_step<'a>(diff: &'a Diff) -> Option<&'a (Object, usize)> {
    diff.first.as_ref().filter(|(object, at)| {
        let cells = &object.rows[*at].cells;
        cells.iter().any(|cell| cell.failed) && cells.iter().all(|cell| cell.calls > 0)
    })
}

/// A run's own verdict, with the rule of its first finding.
pub fn state(report: &Report) -> String {
    let rule = report.findings.first().map(|it| format!(", {}", it.rule));
    format!("{}{}", name_of(report.verdict), rule.unwrap_or_default())
}

/// `x16`, where there is more than one.
pub fn times(count: u64) -> String {
    if count > 1 {
        format!("x{count}")
    } else {
        String::new()
    }
}

pub fn nanos(nanos: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(nanos))
}

pub const SLOWDOWN_TIMES: &str = "mean time for each collective, send or receive";

pub fn slowdown_rows(slowdown: &Slowdown) -> Vec<[String; 3]> {
    let row = |(name, times): (String, [Option<u64>; 2])| {
        let [a, b] = times.map(|it| it.map_or("not known".into(), nanos));
        [name, a, b]
    };
    slowdown.rows().into_iter().map(row).collect()
}

/// How often each of `objects` took the step, if that is more than once.
pub fn repeats(cell: &Cell, objects: u64) -> String {
    times(if cell.calls > objects { cell.calls } else { 0 })
}

fn step_line(object: &Object, row: &Row, is_marked: bool) -> TableRow {
    let [a, b] = [0, 1].map(|side| {
        let cell = &row.cells[side];
        let parts = [
            &cell.outcome,
            &cell.detail,
            &repeats(cell, object.counts[side]),
        ];
        let parts = parts.into_iter().filter(|part| !part.is_empty());
        parts.cloned().collect::<Vec<_>>().join("  ")
    });
    let (mark, style) = match row.mark {
        Mark::Different if is_marked => (">", BAD),
        Mark::Different => ("!", PLAIN),
        Mark::Unseen => ("?", UNSURE),
        Mark::Same => ("", PLAIN),
    };
    (mark, style, [row.step.clone(), a, b])
}

fn argument_lines(row: &Row) -> impl Iterator<Item = TableRow> {
    row.arguments.iter().map(|change| {
        let [a, b] = change.values.clone();
        ("", STRONG, [format!("  {}", change.name), a, b])
    })
}

/// The row at `at` with its arguments, among its neighbours.
fn around(object: &Object, at: usize) -> Vec<TableRow> {
    let mut lines = Vec::new();
    let near = object.rows.iter().enumerate();
    for (index, row) in near.filter(|(index, _)| index.abs_diff(at) <= CONTEXT) {
        lines.push(step_line(object, row, index == at));
        lines.extend(argument_lines(row).filter(|_| index == at));
    }
    lines
}

impl Page {
    fn new(painter: Painter, all: bool, sides: [&'static str; 2]) -> Self {
        let text = String::new();
        Self {
            painter,
            text,
            all,
            sides,
        }
    }

    fn line(&mut self, style: Style, text: String) {
        self.text += &self.painter.paint(style, text.trim_end());
        self.text.push('\n');
    }

    fn heading(&mut self, text: String) {
        self.text.push('\n');
        self.line(STRONG, text);
    }

    fn close(self, style: Style, word: &str, summary: &str) -> String {
        let [word, summary] =
            [(style, word), (PLAIN, summary)].map(|(style, text)| self.painter.paint(style, text));
        format!("{}\n{word}: {summary}\n", self.text)
    }

    /// Cuts `items` short, and gives the line that says so.
    fn limit<T>(&self, items: &mut Vec<T>, most: usize) -> Option<String> {
        let rest = items
            .len()
            .checked_sub(most + 1)
            .filter(|rest| !self.all && *rest > 0)?;
        items.truncate(most);
        Some(format!(
            "     and {} more lines, which --all shows",
            rest + 1
        ))
    }

    fn table(&mut self, mut lines: Vec<TableRow>) {
        let rest = self.limit(&mut lines, MAX_LINES);
        lines.insert(
            0,
            (
                "",
                FAINT,
                ["", self.sides[0], self.sides[1]].map(String::from),
            ),
        );
        let [first, second] = [0, 1].map(|column| {
            let widths = lines
                .iter()
                .map(|line| escape(&line.2[column]).chars().count());
            widths
                .filter(|width| *width <= MAX_COLUMN)
                .max()
                .unwrap_or(0)
        });
        for (mark, style, columns) in lines {
            let [name, a, b] = columns.each_ref().map(|text| escape(text));
            self.line(
                style,
                format!("  {mark:1}  {name:first$}    {a:second$}    {b}"),
            );
        }
        rest.into_iter().for_each(|rest| self.line(FAINT, rest));
    }

    fn list(&mut self, title: &str, items: &[String]) {
        if items.is_empty() {
            return;
        }
        let mut items: Vec<_> = items.iter().map(|item| format!("     {item}")).collect();
        let rest = self.limit(&mut items, MAX_ITEMS);
        self.heading(title.into());
        items
            .into_iter()
            .chain(rest)
            .for_each(|item| self.line(PLAIN, item));
    }

    fn first_divergence(&mut self, diff: &Diff) {
        let Some(first) = diff.first_divergence() else {
            return;
        };
        self.heading(format!("first divergence{}", first.place()));
        self.line(BAD, format!("     {}", first.sentence()));
        if let Some((object, at)) = &diff.first {
            self.text.push('\n');
            self.table(around(object, *at));
        }
        let causes = SIDES.iter().zip(&diff.runs).filter_map(|(letter, side)| {
            let it = side.report.findings.first()?;
            Some(format!(
                "{letter}: {} ({}): {}",
                it.rule, it.confidence, it.cause
            ))
        });
        self.list("cause", &causes.collect::<Vec<_>>());
    }

    fn settings(&mut self, diff: &Diff) {
        let given = diff
            .differences
            .iter()
            .filter(|it| it.kind.is_configuration());
        let lines = given.map(|it| {
            let [a, b] = it.values.clone();
            (
                "!",
                PLAIN,
                [
                    it.name.clone(),
                    a,
                    format!("{b}    ({})", listed(&it.processes)),
                ],
            )
        });
        let lines: Vec<_> = lines.collect();
        if !lines.is_empty() {
            self.heading("settings, limits, libraries and hosts".into());
            self.table(lines);
        }
    }

    fn others(&mut self, diff: &Diff) {
        let others = diff.differences.iter().skip(1).filter(|it| it.is_outcome());
        let others = others.map(|it| format!("{}{}", it.sentence(), it.place()));
        self.list("also", &others.collect::<Vec<_>>());
    }

    fn aligned(&mut self, diff: &Diff) {
        let mut sections: Vec<_> = diff
            .aligned
            .iter()
            .filter(|it| !it.objects.is_empty())
            .collect();
        let rest = self
            .limit(&mut sections, CONTEXT + 1)
            .map(|_| "     other processes differ in other ways, which --all shows");
        for section in sections {
            let mut lines = Vec::new();
            for object in &section.objects {
                let [a, b] = object.counts.map(|count| {
                    if count == 0 {
                        "none".into()
                    } else {
                        format!("x{count}")
                    }
                });
                if object.mark() == Mark::Same && !self.all {
                    let steps = counted(object.rows.len() as u64, "step");
                    lines.push(("=", FAINT, [format!("{}, {steps}", object.title()), a, b]));
                    continue;
                }
                lines.push(("", STRONG, [object.kind.into(), a, b]));
                for row in &object.rows {
                    let own = [step_line(object, row, false)]
                        .into_iter()
                        .chain(argument_lines(row));
                    lines.extend(
                        own.map(|(mark, _, [name, a, b])| {
                            (mark, PLAIN, [format!("  {name}"), a, b])
                        }),
                    );
                }
            }
            self.heading(format!("objects of {}", listed(&section.processes)));
            self.table(lines);
        }
        rest.into_iter()
            .for_each(|rest| self.line(FAINT, rest.into()));
    }

    fn slowdown(&mut self, diff: &Diff) {
        if let Some(slowdown) = &diff.slowdown {
            self.heading(slowdown.text.clone());
            self.line(FAINT, format!("     {SLOWDOWN_TIMES}"));
            let rows = slowdown_rows(slowdown).into_iter();
            self.table(rows.map(|row| ("", PLAIN, row)).collect());
        }
    }

    fn timing(&mut self, diff: &Diff) {
        let lines = diff.timing.iter().map(|timing| {
            let [a, b] = [0, 1].map(|side| {
                format!(
                    "{}  {}",
                    nanos(timing.mean_ns()[side]),
                    times(timing.calls[side])
                )
            });
            ("", PLAIN, [timing.call.clone(), a, b])
        });
        if !diff.timing.is_empty() {
            self.heading("mean time of a call (no part of the verdict)".into());
            self.table(lines.collect());
        }
    }
}
