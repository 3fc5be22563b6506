//! What a diff says of the two runs as a whole.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Difference, Likeness, SIDES, Section, Side, Timing,
    members::{Pair, Participant},
    recording::Run,
};
use crate::words::counted;

const MAX_TIMINGS: usize = 6;
const MAX_NAMES: usize = 4;

/// `a, b, c, d and 3 more`.
pub fn listed(names: &[String]) -> String {
    let rank = |name: &String| name.strip_prefix("rank ")?.parse().ok();
    if let Some(ranks @ [_, _, ..]) = names
        .iter()
        .map(rank)
        .collect::<Option<Vec<_>>>()
        .as_deref()
    {
        return crate::words::ranks(ranks.iter().copied());
    }
    let shown = names[..names.len().min(MAX_NAMES)].join(", ");
    match names.len().saturating_sub(MAX_NAMES) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

impl Difference {
    /// Whether it is about what a run did, and has no row among the aligned steps.
    pub fn is_outcome(&self) -> bool {
        self.object.is_none() && !self.kind.is_configuration()
    }

    /// Such as ` (ranks 0-1: queue pair)`; empty for the run as a whole.
    pub fn place(&self) -> String {
        match (listed(&self.processes), self.object) {
            (who, _) if who.is_empty() => who,
            (who, Some(object)) => format!(" ({who}: {object})"),
            (who, None) => format!(" ({who})"),
        }
    }

    /// The difference in a line.
    pub fn sentence(&self) -> String {
        let both = |[a, b]: &[String; 2]| format!("{a} in {}, {b} in {}", SIDES[0], SIDES[1]);
        let result = (self.values[0] != self.values[1]).then(|| both(&self.values));
        let argument = self.arguments.first();
        let argument =
            argument.map(|change| format!("{} is {}", change.name, both(&change.values)));
        let parts: Vec<_> = argument.into_iter().chain(result).collect();
        format!("{}: {}", self.name, parts.join("; "))
    }
}

pub fn verdict(
    differences: &[Difference],
    sections: &[Section],
    is_open: bool,
) -> (Likeness, String) {
    let (mut steps, mut pairs) = (0, 0);
    for section in sections {
        let rows: usize = section.objects.iter().map(|object| object.rows.len()).sum();
        steps += (rows * section.processes.len()) as u64;
        pairs += section.processes.len() as u64;
    }
    let compared = format!(
        "{} of {}",
        counted(steps, "distinct step"),
        counted(pairs, "process")
    );
    let given = differences.iter().filter(|it| it.kind.is_configuration());
    let given = given.count() as u64;
    let done = differences.len() as u64 - given;
    let in_steps = format!("{} in what the runs did", counted(done, "difference"));
    let in_settings = "in their settings, limits, libraries and hosts";
    match (done, given) {
        (0, 0) if steps == 0 => {
            let text = "the runs have no traced step that could be compared";
            (Likeness::Inconclusive, text.into())
        }
        (0, 0) if is_open => {
            let text = format!("no difference in {compared}, but some calls were missed");
            (Likeness::Inconclusive, text)
        }
        (0, 0) => (Likeness::Equal, format!("no difference in {compared}")),
        (0, _) => {
            let text = format!(
                "{} {in_settings}, and none in {compared}",
                counted(given, "difference")
            );
            (Likeness::Different, text)
        }
        (_, 0) => (Likeness::Different, in_steps),
        _ => (
            Likeness::Different,
            format!("{in_steps}, and {given} {in_settings}"),
        ),
    }
}

pub fn side<'a>(name: &str, run: &'a Run, pairs: &[Pair<'a>], side: usize) -> Side<'a> {
    let members: Vec<_> = pairs
        .iter()
        .filter_map(|pair| pair[side].as_ref())
        .collect();
    let profiles = members.iter().flat_map(|member| &member.profiles);
    let tracks: Vec<_> = profiles.map(|profile| &profile.track).collect();
    let hosts: BTreeSet<_> = tracks.iter().map(|track| track.who.host.clone()).collect();
    let names: Vec<_> = members.into_iter().map(Participant::name).collect();
    Side {
        name: name.into(),
        scope: match names.is_empty() {
            true => "no traced process".into(),
            false => format!("{} on {}", listed(&names), listed(&Vec::from_iter(hosts))),
        },
        report: &run.report,
        tracks,
        speed: &run.speed,
    }
}

/// The calls that both runs made and whose mean time differs most, by what that adds up to.
pub fn timing(pairs: &[Pair]) -> Vec<Timing> {
    let mut totals = BTreeMap::<&String, [(u64, u64); 2]>::new();
    for (side, member) in pairs.iter().flat_map(|pair| pair.iter().enumerate()) {
        let profiles = member.iter().flat_map(|member| &member.profiles);
        for (name, (calls, nanos)) in profiles.flat_map(|it| &it.track.activity.totals) {
            let total = &mut totals.entry(name).or_default()[side];
            *total = (
                total.0.saturating_add(*calls),
                total.1.saturating_add(*nanos),
            );
        }
    }
    let mut timings: Vec<_> = (totals.into_iter())
        .filter(|(_, [a, b])| a.0 > 0 && b.0 > 0)
        .map(|(name, [a, b])| Timing {
            call: name.clone(),
            calls: [a.0, b.0],
            total_ns: [a.1, b.1],
        })
        .collect();
    timings.sort_by_key(|timing| {
        let [a, b] = timing.mean_ns();
        let calls = timing.calls[0].min(timing.calls[1]);
        std::cmp::Reverse(a.abs_diff(b).saturating_mul(calls))
    });
    timings.truncate(MAX_TIMINGS);
    timings
}

impl Timing {
    pub fn mean_ns(&self) -> [u64; 2] {
        [0, 1].map(|side| self.total_ns[side] / self.calls[side].max(1))
    }
}
