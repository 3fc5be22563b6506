//! The parts of the page that have a column for each run.

use super::markup::Markup;
use crate::{
    analysis::{
        diff::{Diff, Mark, Object, listed},
        words::counted,
    },
    output::diff::{nanos, repeats, times},
};

/// A browser is slow with many more.
const MAX_SECTIONS: usize = 64;
const MAX_ROWS: usize = 200;

pub fn first_divergence(html: &mut Markup, diff: &Diff, names: [&str; 2]) {
    let Some(first) = diff.first_divergence() else {
        return;
    };
    html.element("h2", "First divergence");
    html.within("section.card.first", |html| {
        html.within("h3", |html| {
            html.text(&first.name).element("span.faint", first.place());
        });
        match &diff.first {
            Some((object, at)) => steps(html, object, names, Some(*at)),
            None => html.table(&["", names[0], names[1]], |html| {
                html.row(
                    "tr.cause",
                    "td",
                    &[&first.name, &first.values[0], &first.values[1]],
                );
            }),
        }
    });
}

/// With `cause`, only that row has its arguments.
fn steps(html: &mut Markup, object: &Object, names: [&str; 2], cause: Option<usize>) {
    let skipped = cause.unwrap_or(0).saturating_sub(MAX_ROWS / 2);
    html.table(&["step", names[0], names[1]], |html| {
        for (at, row) in object.rows.iter().enumerate().skip(skipped).take(MAX_ROWS) {
            let tag = match row.mark {
                _ if cause == Some(at) => "tr.cause",
                Mark::Different => "tr.different",
                Mark::Unseen => "tr.unseen",
                Mark::Same => "tr",
            };
            html.within(tag, |html| {
                html.element("td", &row.step);
                for (cell, objects) in row.cells.iter().zip(object.counts) {
                    html.within("td", |html| {
                        let tag = if cell.failed { "b.failed" } else { "span" };
                        let detail = format!(" {} {}", cell.detail, repeats(cell, objects));
                        html.element(tag, &cell.outcome)
                            .element("span.faint", detail);
                    });
                }
            });
            for change in row
                .arguments
                .iter()
                .filter(|_| cause.is_none_or(|it| it == at))
            {
                let [a, b] = &change.values;
                html.row("tr.argument", "td", &[&change.name, a, b]);
            }
        }
    });
    if let Some(rest) = object.rows.len().checked_sub(MAX_ROWS + 1) {
        html.element("p.faint", format!("{} more steps are in --json", rest + 1));
    }
}

pub fn settings(html: &mut Markup, diff: &Diff, names: [&str; 2]) {
    let others = diff.differences.iter().filter(|it| it.object.is_none());
    let (given, outcomes): (Vec<_>, Vec<_>) = others.partition(|it| it.kind.is_configuration());
    for (title, differences) in [
        ("Settings, limits, libraries and hosts", given),
        ("Outcomes", outcomes),
    ] {
        if differences.is_empty() {
            continue;
        }
        html.element("h2", title).within("section.card", |html| {
            html.table(&["", names[0], names[1]], |html| {
                for it in differences.iter().take(MAX_ROWS) {
                    html.within("tr.different", |html| {
                        html.within("td", |html| {
                            html.text(&it.name).element("span.faint", it.place());
                        });
                        html.element("td", &it.values[0])
                            .element("td", &it.values[1]);
                    });
                }
            });
            if differences.len() > MAX_ROWS {
                html.element("p.faint", "The rest are in --json.");
            }
        });
    }
}

pub fn aligned(html: &mut Markup, diff: &Diff, names: [&str; 2], unfolded: bool) {
    for section in diff
        .aligned
        .iter()
        .take(MAX_SECTIONS)
        .filter(|it| !it.objects.is_empty())
    {
        html.element("h2", format!("Objects of {}", listed(&section.processes)));
        html.within("section.card", |html| {
            for object in &section.objects {
                let (badge, word) = match object.mark() {
                    Mark::Same => ("span.badge.good", "same"),
                    Mark::Unseen => ("span.badge.unsure", "not seen"),
                    Mark::Different => ("span.badge.bad", "differs"),
                };
                let is_open = unfolded && object.mark() != Mark::Same;
                html.literal(if is_open {
                    "<details open>"
                } else {
                    "<details>"
                });
                html.within("summary", |html| {
                    let ([a, b], steps) =
                        (object.counts, counted(object.rows.len() as u64, "step"));
                    let counts = format!(" {a} in {}, {b} in {}; {steps}", names[0], names[1]);
                    html.element(badge, word)
                        .text(object.title())
                        .element("span.faint", counts);
                });
                steps(html, object, names, None);
                html.literal("</details>");
            }
        });
    }
    if diff.aligned.len() > MAX_SECTIONS {
        html.element(
            "p.faint",
            "The objects of the other processes are in --json.",
        );
    }
}

pub fn timing(html: &mut Markup, diff: &Diff, names: [&str; 2]) {
    if diff.timing.is_empty() {
        return;
    }
    html.element("h2", "Mean time of a call (no part of the verdict)");
    html.within("section.card", |html| {
        html.table(&["call", names[0], names[1]], |html| {
            for timing in &diff.timing {
                html.within("tr", |html| {
                    html.element("td", &timing.call);
                    for (mean, calls) in timing.mean_ns().into_iter().zip(timing.calls) {
                        html.within("td", |html| {
                            html.text(nanos(mean))
                                .element("span.faint", format!(" {}", times(calls)));
                        });
                    }
                });
            }
        });
    });
}
