//! Gathers the differences of all pairs of processes, and puts the one that explains the others first.

use std::collections::{BTreeSet, HashMap};

use super::{
    Change, Diff, Difference, Kind, Section,
    gaps::Gaps,
    members::{self, Pair},
    recording::Run,
    slowdown,
    step::hash,
    summary,
};
use crate::{Verdict, words::counted};

/// How well a difference explains the others, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// It is where the finding of this number lies.
    Cause(usize),
    Failure,
    /// A process crashed, or was killed outright.
    Death,
    Step,
    Exit,
    Aftermath,
    Configuration(Kind),
}

pub struct Found {
    pub difference: Difference,
    /// With the time at which it came.
    pub rank: (Weight, u64),
    /// Its section, object and row.
    pub place: Option<[usize; 3]>,
}

pub struct Collector<'a> {
    pub runs: [&'a Run; 2],
    found: Vec<Found>,
    /// Where each difference and each section already is, by its hash.
    pub known: HashMap<u64, usize>,
    pub sections: Vec<Section>,
    gaps: Gaps,
    /// The names of the settings that a mask kept from being compared.
    pub masked: BTreeSet<String>,
    /// Whether something was not seen that keeps the runs from being called equal.
    pub is_open: bool,
}

impl<'a> Diff<'a> {
    /// Compares two runs as a whole.
    pub fn of_runs(names: [String; 2], runs: [&'a Run; 2]) -> Self {
        Self::of_programs(names, runs).with_speed(runs, &members::all(runs))
    }

    /// The same for different programs, whose speeds say nothing of each other.
    pub(super) fn of_programs(names: [String; 2], runs: [&'a Run; 2]) -> Self {
        let (mut collector, pairs) = (Collector::new(runs), members::all(runs));
        pairs.iter().for_each(|pair| collector.add_pair(pair));
        collector.add_outcomes();
        collector.finish(names, &pairs)
    }

    /// Compares one rank of each. The error is the index of a run that lacks its rank.
    pub fn of_ranks(
        names: [String; 2],
        runs: [&'a Run; 2],
        ranks: [u32; 2],
    ) -> Result<Self, usize> {
        let (mut collector, pair) = (Collector::new(runs), members::chosen(runs, ranks)?);
        collector.add_pair(&pair);
        let pairs = [pair];
        Ok(collector.finish(names, &pairs).with_speed(runs, &pairs))
    }

    fn with_speed(mut self, runs: [&Run; 2], pairs: &[Pair]) -> Self {
        self.slowdown = slowdown::find(runs, pairs);
        if let Some(it) = &self.slowdown {
            self.summary += &format!("; {} is {:.1} times slower", it.slower, it.factor);
        }
        self
    }
}

impl<'a> Collector<'a> {
    fn new(runs: [&'a Run; 2]) -> Self {
        Self {
            runs,
            found: Vec::new(),
            known: HashMap::new(),
            sections: Vec::new(),
            gaps: Gaps::default(),
            masked: BTreeSet::new(),
            is_open: false,
        }
    }

    pub fn add_gap(&mut self, side: usize, who: Option<String>, text: &str, decisive: bool) {
        self.gaps.add(side, who, text, decisive);
        self.is_open |= decisive;
    }

    pub fn add(&mut self, found: Found) {
        let it = &found.difference;
        let key = hash((it.kind, it.object, &it.name, &it.values, &it.arguments));
        let Some(known) = self.known.get(&key).map(|at| &mut self.found[*at]) else {
            self.known.insert(key, self.found.len());
            return self.found.push(found);
        };
        let names = &mut known.difference.processes;
        let is_new = names.last() != it.processes.last();
        names.extend(it.processes.iter().filter(|_| is_new).cloned());
        if found.rank < known.rank {
            (known.rank, known.place) = (found.rank, found.place);
        }
    }

    /// Adds a difference that is no step.
    pub fn add_plain(&mut self, kind: Kind, weight: Weight, who: Option<&str>, change: Change) {
        let difference = Difference {
            kind,
            processes: who.map(String::from).into_iter().collect(),
            object: None,
            name: change.name,
            values: change.values,
            arguments: Vec::new(),
        };
        self.add(Found {
            difference,
            rank: (weight, 0),
            place: None,
        });
    }

    /// Adds how the two runs ended, and what was found in just one of them.
    fn add_outcomes(&mut self) {
        if let [Some(a), Some(b)] = self.runs.map(|run| run.command)
            && a != b
        {
            let change = Change::new("the command", [a, b]);
            self.add_plain(Kind::Exit, Weight::Aftermath, None, change);
        }
        let values = self.runs.map(|run| match run.report.findings.first() {
            Some(finding) => Some(finding.rule),
            None => (run.report.verdict == Verdict::Healthy).then_some("none"),
        });
        if let [Some(a), Some(b)] = values
            && a != b
        {
            let change = Change::new("finding", [a, b]);
            self.add_plain(Kind::Finding, Weight::Aftermath, None, change);
        }
        if self.runs[0].data_path != self.runs[1].data_path {
            let text = "it was traced without --data-path, so posts are not compared";
            self.add_gap(usize::from(self.runs[0].data_path), None, text, false);
        }
    }

    fn finish(mut self, names: [String; 2], pairs: &[Pair<'a>]) -> Diff<'a> {
        self.found.sort_by_key(|found| found.rank);
        let place = self.found.first().and_then(|found| found.place);
        let first = place
            .map(|[section, object, row]| (self.sections[section].objects[object].clone(), row));
        let differences: Vec<_> = self.found.into_iter().map(|it| it.difference).collect();
        let (verdict, mut summary) = summary::verdict(&differences, &self.sections, self.is_open);
        if !self.masked.is_empty() {
            let masked = counted(self.masked.len() as u64, "masked setting");
            summary += &format!("; {masked} could not be compared");
        }
        Diff {
            slowdown: None,
            verdict,
            summary,
            runs: [0, 1].map(|side| summary::side(&names[side], self.runs[side], pairs, side)),
            differences,
            first,
            gaps: self.gaps.lines(),
            aligned: self.sections,
            timing: summary::timing(pairs),
        }
    }
}
