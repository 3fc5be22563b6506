//! One self-contained page, for a report, a diff or a comparison. It has no script, and loads nothing.

mod chart;
mod columns;
mod findings;
mod markup;
mod plots;
mod timeline;

use markup::Markup;

use super::{
    bandwidth,
    diff::{SLOWDOWN_TIMES, failed_step, slowdown_rows, state},
    export::name_of,
    fold, ranks,
    report::{advice, outcome},
};
use crate::analysis::{
    Report, Verdict,
    diff::{Comparison, Diff, Likeness, Run, SIDES},
};

const HEAD: &str = concat!(
    "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">",
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"><style>\n",
    include_str!("page.css"),
    "</style>",
);

/// The page is named after `lead`, if it has one, and otherwise after its verdict.
fn page(
    command: &str,
    (word, summary): (&str, &str),
    lead: Option<(&str, &Report)>,
    body: impl FnOnce(&mut Markup),
) -> String {
    let (title, headline) = match lead {
        Some((run, it)) => {
            let rule = it.findings.first().map(|root| format!(" [{}]", root.rule));
            let headline = format!("{run}{}: {}", outcome(it), it.headline.text);
            (format!("{headline}{}", rule.unwrap_or_default()), headline)
        }
        None => (format!("{word}: {summary}"), format!("{word}: {summary}")),
    };
    let banner = match word {
        "healthy" | "equal" => "header.good",
        "inconclusive" => "header.unsure",
        _ => "header.bad",
    };
    let mut html = Markup::default();
    html.literal(HEAD)
        .element("title", format!("{title} - ibtrace {command}"))
        .literal("</head><body>");
    html.within("main", |html| {
        html.within(banner, |html| {
            html.element("p.command", format!("ibtrace {command}"))
                .element("h1", headline);
            if let Some((_, report)) = lead {
                for line in advice(report) {
                    html.element("p.fix", line);
                }
                html.element("p.faint", format!("{word}: {summary}"));
            }
        });
        body(html);
        html.element("footer", concat!("ibtrace ", env!("CARGO_PKG_VERSION")));
    });
    html.literal("</body></html>\n");
    html.finish()
}

/// The page of `ibtrace explain`.
pub fn report(run: &Run) -> String {
    let report = &run.report;
    page(
        "explain",
        (&name_of(report.verdict), &report.summary),
        Some(("", report)),
        |html| {
            findings::all(html, "", report);
            let (major, minor) = fold::gaps(report);
            html.list("Not seen", &fold::gap_lines(report, &major));
            html.list("Ranks", &ranks::rank_status(&report.rank_status));
            plots::all(html, &[("", &run.speed)]);
            timeline::all(html, &[("", &run.tracks(), report)]);
            html.list("Enqueued", &ranks::traffic(&report.communicators));
            html.list(
                "Over the network",
                &bandwidth::lines(&report.bandwidth, usize::MAX),
            );
            html.list("Last to enqueue", &ranks::latecomers(&report.communicators));
            html.list("Notes", &report.notes);
            if let Some(title) = fold::minor_gaps(&minor) {
                html.list(&title, &fold::gap_lines(report, &minor));
            }
        },
    )
}

/// The first run that has a finding, of two that are called `names`.
fn faulty<'a>(diff: &Diff<'a>, names: [&'a str; 2]) -> Option<(&'a str, &'a Report)> {
    let mut runs = names.into_iter().zip(diff.runs.iter().map(|it| it.report));
    runs.find(|(_, report)| !report.findings.is_empty())
}

pub fn diff(diff: &Diff) -> String {
    // What both runs met is not what tells them apart.
    let [a, b] = [0, 1].map(|at| diff.runs[at].report.findings.first().map(|it| it.rule));
    let lead = faulty(diff, ["A ", "B "]).filter(|_| a != b);
    let verdict = name_of(diff.verdict);
    page("diff", (&verdict, &diff.summary), lead, |html| {
        let sides = [0, 1].map(|at| {
            let side = &diff.runs[at];
            [
                format!("{}: {}", SIDES[at], side.name),
                side.scope.clone(),
                state(side.report),
            ]
        });
        cards(html, &sides);
        columns::first_divergence(html, diff, SIDES);
        if let Some(slowdown) = &diff.slowdown {
            html.element("h2", &slowdown.text);
            html.within("section.card", |html| {
                html.table(&[SLOWDOWN_TIMES, SIDES[0], SIDES[1]], |html| {
                    for row in slowdown_rows(slowdown) {
                        html.row("tr", "td", &row);
                    }
                });
            });
        }
        plots::all(html, &[0, 1].map(|at| (SIDES[at], diff.runs[at].speed)));
        rest(html, diff, SIDES, diff.verdict != Likeness::Equal);
    })
}

pub fn comparison(comparison: &Comparison) -> String {
    let (diff, names) = (&comparison.diff, ["reference", "job"]);
    page(
        "compare",
        (&name_of(comparison.verdict), &comparison.summary),
        faulty(diff, ["The reference ", "The job "]),
        |html| {
            let trials = [&comparison.reference, &comparison.job];
            let sides = [0, 1].map(|at| {
                [
                    names[at].into(),
                    diff.runs[at].scope.clone(),
                    trials[at].summary.clone(),
                ]
            });
            cards(html, &sides);
            html.list("What the reference does not prove", &comparison.caveats);
            if failed_step(diff).is_some() {
                columns::first_divergence(html, diff, names);
            }
            rest(html, diff, names, comparison.verdict != Verdict::Healthy);
        },
    )
}

fn cards(html: &mut Markup, sides: &[[String; 3]; 2]) {
    html.within("div.sides", |html| {
        for [title, scope, state] in sides {
            html.within("div.card", |html| {
                html.element("h3", title)
                    .element("p.faint", scope)
                    .element("p", state);
            });
        }
    });
}

/// With `unfolded`, the objects that differ are shown open.
fn rest(html: &mut Markup, diff: &Diff, names: [&str; 2], unfolded: bool) {
    columns::settings(html, diff, names);
    for (name, side) in names.iter().zip(&diff.runs) {
        // Two ranks of one run share its report.
        if *name == names[0] || !std::ptr::eq(side.report, diff.runs[0].report) {
            findings::all(html, name, side.report);
        }
    }
    timeline::all(
        html,
        &[0, 1].map(|at| (names[at], &diff.runs[at].tracks[..], diff.runs[at].report)),
    );
    columns::aligned(html, diff, names, unfolded);
    columns::timing(html, diff, names);
    html.list("Not seen", &diff.gaps);
    let notes = names.iter().zip(&diff.runs).flat_map(|(name, side)| {
        side.report
            .notes
            .iter()
            .map(move |note| format!("{name}: {note}"))
    });
    html.list("Notes", &notes.collect::<Vec<_>>());
}
