//! The report, for a terminal.

use anstyle::Style;

use super::{
    bandwidth,
    export::name_of,
    fold,
    live::{fields, value},
    ranks,
    terminal::{BAD, FAINT, GOOD, PLAIN, Painter, STRONG, UNSURE},
};
use crate::{
    analysis::{Report, Verdict, words},
    trace::{Effect, Expected, Finding},
};

/// Longer lists are cut short; the JSON report has them whole.
const MAX_ITEMS: usize = 8;
const LABEL_WIDTH: usize = 10;
/// A reference value longer than this gets a line of its own.
const MAX_COLUMN: usize = 44;

struct Page {
    painter: Painter,
    text: String,
}

pub fn render(report: &Report, painter: Painter) -> String {
    let mut page = Page {
        painter,
        text: String::new(),
    };
    page.headline(report);
    if let Some(job) = &report.job {
        page.labelled("job", [job.clone()]);
        page.text.push('\n');
    }
    for finding in report.findings.iter().take(MAX_ITEMS) {
        page.finding(finding);
    }
    if let Some(rest) = report.findings.len().checked_sub(MAX_ITEMS + 1) {
        page.text += &format!(
            "{} more findings are in the report of `ibtrace explain --json`\n\n",
            rest + 1
        );
    }
    let (major, minor) = fold::gaps(report);
    page.labelled("not seen", fold::gap_lines(report, &major));
    page.labelled("ranks", ranks::rank_status(&report.rank_status));
    page.labelled("enqueued", ranks::traffic(&report.communicators));
    page.labelled("network", bandwidth::lines(&report.bandwidth, 3));
    page.labelled("last", ranks::latecomers(&report.communicators));
    page.labelled("note", report.notes.iter().cloned());
    let minor = fold::minor_gaps(&minor);
    page.labelled("minor", minor.map(|it| it + "; see --json or --html"));
    page.text
        + &format!(
            "{}: {}\n",
            painter.paint(style(report), name_of(report.verdict)),
            painter.paint(PLAIN, &report.summary)
        )
}

fn style(report: &Report) -> Style {
    match report.verdict {
        Verdict::Healthy => GOOD,
        Verdict::Diverged => BAD,
        Verdict::Inconclusive => UNSURE,
    }
}

/// The word with which a report begins.
pub fn outcome(report: &Report) -> &'static str {
    match (report.findings.first().map(|it| it.effect), report.verdict) {
        (Some(Effect::Failure), _) => "FAILED",
        (Some(Effect::Hang), _) if report.findings[0].may_be_a_step => "WAITING",
        (Some(Effect::Hang), _) => "HUNG",
        (Some(Effect::Slowdown), _) => "SLOW",
        (None, Verdict::Healthy) => "HEALTHY",
        (None, _) => "INCONCLUSIVE",
    }
}

/// What to do, and which hosts to drain if that does not name them all.
pub fn advice(report: &Report) -> Vec<String> {
    let (advice, drain) = (&report.headline.advice, &report.headline.drain);
    let named = report.findings.first().map_or(0, |root| root.drain.len());
    let more = (drain.len() > named).then(|| format!("drain {}", words::hosts(drain)));
    [advice.clone()].into_iter().chain(more).collect()
}

impl Page {
    fn headline(&mut self, report: &Report) {
        let (word, painter) = (outcome(report), self.painter);
        let text = painter.paint(STRONG, &report.headline.text);
        self.text += &format!("{}  {text}\n", painter.paint(style(report), word));
        for line in advice(report) {
            let indent = " ".repeat(word.len());
            self.text += &format!("{indent}  {}\n", painter.paint(PLAIN, line));
        }
        self.text.push('\n');
    }

    fn finding(&mut self, finding: &Finding) {
        // What comes from a log or a preflight has no steps to lay beside the reference.
        let (shown, others) = finding.processes.split_at(
            finding
                .processes
                .len()
                .min(usize::from(!finding.steps.is_empty())),
        );
        if let [first] = shown {
            let heading = format!("{first} {}", what_happened(finding));
            self.text += &format!("{}\n\n", self.painter.paint(STRONG, heading));
            self.table(finding);
            self.text.push('\n');
        }

        self.labelled(
            "cause",
            [format!(
                "{} ({}): {}",
                finding.rule, finding.confidence, finding.cause
            )],
        );
        match (shown, others) {
            (_, []) => {}
            ([], [only]) => self.labelled("where", [only.to_string()]),
            ([], _) => self.labelled("where", [words::processes(others)]),
            _ => self.labelled(
                "also",
                [format!("the same in {}", words::processes(others))],
            ),
        }
        self.labelled("evidence", finding.evidence.iter().cloned());
        self.labelled("", columns(&finding.table));
        self.labelled("caller", finding.caller.clone());
        // With no argument singled out, any of them may be the clue.
        let call = finding
            .call
            .as_ref()
            .filter(|_| finding.expected.arguments.is_empty());
        self.labelled(
            "call",
            call.map(|call| format!("{}({})", call.name, fields(call.args.iter()))),
        );
        self.labelled("fix", finding.fix.lines().map(String::from));
        self.labelled("verify", finding.settle.clone());
        let effects = fold::consequences(finding).into_iter();
        self.labelled("then", effects.map(|it| it + " (a consequence)"));
        self.text.push('\n');
    }

    fn table(&mut self, finding: &Finding) {
        let call_width = finding
            .steps
            .iter()
            .map(|row| row.call.len())
            .max()
            .unwrap_or(0)
            .min(MAX_COLUMN);
        let mut rows = vec![("", FAINT, "reference".to_owned(), "this process".to_owned())];
        for step in &finding.steps {
            let (mark, style) = if step.diverged {
                (">", BAD)
            } else {
                ("", PLAIN)
            };
            rows.push((
                mark,
                style,
                format!("{:call_width$}  {}", step.call, step.variant)
                    .trim_end()
                    .into(),
                step.outcome.clone(),
            ));
            for argument in finding.expected.arguments.iter().filter(|_| step.diverged) {
                let relation = if argument
                    .reference
                    .as_str()
                    .is_some_and(|words| words.contains(' '))
                {
                    "   "
                } else {
                    " ="
                };
                rows.push((
                    "",
                    STRONG,
                    format!(
                        "  {}{relation} {}",
                        argument.name,
                        value(&argument.reference)
                    ),
                    value(&argument.actual),
                ));
            }
        }
        let width = rows
            .iter()
            .map(|(_, _, left, _)| left.len())
            .filter(|width| *width <= MAX_COLUMN)
            .max()
            .unwrap_or(0);
        for (mark, style, left, right) in rows {
            let lines = if left.len() > width {
                vec![(left, String::new()), (String::new(), right)]
            } else {
                vec![(left, right)]
            };
            for (left, right) in lines {
                self.text += &format!(
                    "{}\n",
                    self.painter.paint(
                        style,
                        format!("  {mark:1}  {left:width$}    {right}").trim_end()
                    )
                );
            }
        }
    }

    fn labelled(&mut self, label: &str, lines: impl IntoIterator<Item = String>) {
        let mut lines: Vec<_> = lines.into_iter().collect();
        if lines.len() > MAX_ITEMS + 1 {
            let rest = lines.split_off(MAX_ITEMS).len();
            lines.push(format!(
                "and {rest} more, which `ibtrace explain --json` lists"
            ));
        }
        for (index, line) in lines.into_iter().enumerate() {
            let label = if index == 0 { label } else { "" };
            self.text += &format!(
                "{}{}\n",
                self.painter.paint(STRONG, format!("{label:LABEL_WIDTH$}")),
                self.painter.paint(PLAIN, line)
            );
        }
    }
}

/// What the process at fault did, from the step that diverged and what came of it.
fn what_happened(finding: &Finding) -> String {
    let Expected {
        step,
        stage,
        arguments,
    } = &finding.expected;
    let diverged = finding.steps.iter().find(|row| row.diverged);
    let result = diverged.map_or("", |row| row.outcome.as_str());
    // The call's subject, or a remark, follows two spaces.
    let outcome = result.split("  ").next().unwrap_or_default();
    let event = match (finding.rule, outcome) {
        ("collective-mismatch" | "communicator-order" | "rank-asymmetry", _) => {
            "differs from other ranks"
        }
        ("socket-fallback", _) => return "is using TCP instead of RDMA".into(),
        ("gdr-disabled", _) => return "is not using GPUDirect RDMA".into(),
        _ if step == "exit" => {
            let ending = ["the process ", "the child "]
                .iter()
                .find_map(|it| outcome.strip_prefix(it));
            return ending.unwrap_or(outcome).into();
        }
        _ if stage.contains(" outside NCCL") => return format!("is {stage}"),
        (_, "still waiting") => return format!("is {stage}"),
        (_, "never reached" | "not reached") => return format!("did not reach {step}"),
        (_, "left out") => return format!("skipped {step}"),
        (_, "too late" | "not in time") => return format!("did not call {step} in time"),
        (
            _,
            "did not return" | "never returned" | "never ready" | "enqueued, and never completed",
        ) => "is stuck",
        _ if outcome.contains("was killed") => "was killed",
        _ if result.ends_with("no device to use") => return "found no usable RDMA device".into(),
        (_, "ok") if !arguments.is_empty() => "passed a bad argument",
        // Of the remaining outcomes, only the names of errors have capitals.
        _ if outcome == "no answer" || outcome.contains(char::is_uppercase) => "failed",
        _ => "had a problem",
    };
    format!("{event} while {stage}")
}

/// The rows of a table, with each column as wide as its widest cell.
fn columns(table: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| {
        table
            .iter()
            .filter_map(|row| Some(row.get(column)?.chars().count()))
            .max()
            .unwrap_or(0)
    };
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column).min(2 * MAX_COLUMN)))
            .collect();
        cells.join("  ").trim_end().into()
    };
    table.iter().map(line).collect()
}
