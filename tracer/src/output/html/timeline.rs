//! A track for each process, with a lane for each library.

use super::markup::Markup;
use crate::{
    analysis::{Report, diff::Track, words::counted},
    output::diff::nanos,
    trace::{Family, Time},
};

const MAX_TRACKS: usize = 128;
const TICKS: u64 = 4;
const LANES: [(Family, &str, &str); 4] = [
    (Family::Nccl, "nccl", "NCCL"),
    (Family::Cuda, "cuda", "CUDA"),
    (Family::Verbs, "verbs", "verbs"),
    (Family::Sockets, "sockets", "sockets"),
];

/// Where a run begins, and how many nanoseconds the page's width stands for.
#[derive(Clone, Copy)]
struct Scale(Time, u64);

impl Scale {
    fn offset(self, time: Time) -> u64 {
        time.0.saturating_sub(self.0.0).min(self.1)
    }

    /// A box from `start` to `end`, with a tip.
    fn mark(self, html: &mut Markup, class: &'static str, [start, end]: [Time; 2], tip: &str) {
        let [left, right] =
            [start, end].map(|time| self.offset(time) as f64 * 100.0 / self.1 as f64);
        html.literal("<i class=\"")
            .literal(class)
            .literal("\" style=\"")
            .text(format!(
                "left:{left:.2}%;width:{:.2}%",
                (right - left).max(0.0)
            ))
            .literal("\" title=\"")
            .text(format!("+{}: {tip}", nanos(self.offset(start))))
            .literal("\"></i>");
    }
}

/// The runs, each with its name, share one scale. Each begins with its own first process.
pub fn all(html: &mut Markup, runs: &[(&str, &[&Track], &Report)]) {
    let start = |tracks: &[&Track]| tracks.iter().map(|track| track.start).min();
    let length = |tracks: &[&Track]| {
        let end = tracks.iter().map(|track| track.end).max()?;
        Some(end.0.saturating_sub(start(tracks)?.0).max(1))
    };
    let Some(length) = runs
        .iter()
        .filter_map(|(_, tracks, _)| length(tracks))
        .max()
    else {
        return;
    };
    html.element("h2", "Timeline")
        .within("section.card", |html| {
            html.within("p.legend", |html| {
                let others = [("failure", "failure"), ("unfinished", "did not return")];
                for (class, name) in LANES.map(|lane| (lane.1, lane.2)).into_iter().chain(others) {
                    html.literal("<span><i class=\"")
                        .literal(class)
                        .literal("\"></i>");
                    html.text(name).literal("</span>");
                }
            });
            for (name, tracks, report) in runs {
                let scale = Scale(start(tracks).unwrap_or_default(), length);
                // Those at fault, and those that failed, are not the ones to leave out.
                let mut shown: Vec<_> = tracks.iter().enumerate().collect();
                let at_fault = report.findings.first().map_or(&[][..], |it| &it.processes);
                shown.sort_by_cached_key(|(_, track)| {
                    (
                        !at_fault.contains(&track.who),
                        track.activity.failures.is_empty(),
                    )
                });
                shown.truncate(MAX_TRACKS);
                shown.sort_by_key(|(at, _)| *at);
                for (_, it) in shown {
                    html.within("div.track", |html| track(html, name, it, scale));
                }
                if let Some(rest) = tracks.len().checked_sub(MAX_TRACKS + 1) {
                    html.element(
                        "p.faint",
                        format!("{} more processes are not drawn.", rest + 1),
                    );
                }
            }
            html.within("div.track.axis", |html| {
                html.literal("<div></div>").within("div", |html| {
                    for tick in 0..=TICKS {
                        html.element(
                            "span",
                            if tick == 0 {
                                "0".into()
                            } else {
                                nanos(length / TICKS * tick)
                            },
                        );
                    }
                });
            });
            let on_several =
                |tracks: &[&Track]| tracks.iter().any(|it| it.who.host != tracks[0].who.host);
            if runs.iter().any(|(_, tracks, _)| on_several(tracks)) {
                html.element("p.faint", "Each host has its own clock.");
            }
        });
}

fn track(html: &mut Markup, run: &str, track: &Track, scale: Scale) {
    let command = track.command.join(" ");
    html.literal("<div class=\"who\" title=\"")
        .text(format!("{}: {command}", track.who))
        .literal("\">");
    let path = track.command.first().map_or("", String::as_str);
    let program = path.rsplit('/').next().unwrap_or_default();
    html.element("b", format!("{run} {}", track.who.short()).trim_start())
        .element("span.faint", format!("{program} on {}", track.who.host))
        .literal("</div>");
    html.within("div.lanes", |html| {
        let ending = track
            .exit
            .map_or("still running".into(), |status| status.to_string());
        let life = format!("the process; in the end {ending}");
        scale.mark(html, "life", [track.start, track.end], &life);
        for (family, class, _) in LANES {
            let Some(lane) = track.activity.lanes.get(&family) else {
                continue;
            };
            html.within("div.lane", |html| {
                for span in &lane.spans {
                    let (name, time) = (&span.longest.0, nanos(span.longest.1));
                    let longest = match span.only_enqueues {
                        true => format!("{name} ({time} to enqueue)"),
                        false => format!("{name} ({time})"),
                    };
                    let tip = match span.calls {
                        1 => longest,
                        calls => format!("{}, the longest {longest}", counted(calls, "call")),
                    };
                    scale.mark(html, class, [span.start, span.end], &tip);
                }
            });
        }
        for (time, name) in &track.activity.unfinished {
            scale.mark(
                html,
                "unfinished",
                [*time, track.end],
                &format!("{name} did not return"),
            );
        }
        for (time, text) in &track.activity.failures {
            scale.mark(html, "failure", [*time; 2], text);
        }
        if track.exit.is_some_and(|status| !status.is_success()) {
            scale.mark(html, "failure exit", [track.end; 2], &ending);
        }
    });
}
