//! The totals of a score, and the bars that they must meet.

use std::fmt;

use self::Bar::{AtLeastPercent, Never};
use self::Kind::{Fault, FaultyJob, HealthyJob, NoFault, Spoiled, StuckJob};
use super::judge::Mark;
use super::labels::Label;

pub struct Totals {
    cases: Vec<(Kind, Mark)>,
    /// Whether every real job was scored. The baselines say nothing about a part of them.
    has_baselines: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NoFault,
    Fault,
    Spoiled,
    HealthyJob,
    FaultyJob,
    /// A faulty job whose label has a place in its Python code.
    StuckJob,
}

#[derive(Clone, Copy)]
enum Bar {
    AtLeastPercent(usize),
    Never,
}

/// Its title, the cases that it is about, those that it counts, its bar, and its baseline: how many
/// are known to be wrong. More than that is a regression. Lower it when ibtrace has improved.
type Measure = (&'static str, &'static [Kind], fn(Mark) -> bool, Bar, usize);

const ALWAYS: Bar = AtLeastPercent(100);
const FAULTY_JOBS: &[Kind] = &[FaultyJob, StuckJob];
const JOBS: &[Kind] = &[FaultyJob, StuckJob, HealthyJob];

#[rustfmt::skip]
const TABLES: [(&str, &[Measure]); 2] = [
    ("Our own cases", &[
        ("right step", &[Fault], |m| m.right_step, ALWAYS, 0),
        ("right cause", &[Fault], |m| m.right_cause, AtLeastPercent(95), 0),
        ("wrong `proven`", &[Fault, NoFault], |m| m.wrong_proven, Never, 0),
        ("false alarms", &[NoFault], |m| m.false_alarm, Never, 0),
        ("spoiled, and named", &[Spoiled], |m| m.right_step, ALWAYS, 0),
        ("no report", &[Fault, NoFault, Spoiled], |m| !m.has_report, Never, 0),
    ]),
    ("Real jobs", &[
        ("right cause", FAULTY_JOBS, |m| m.right_cause, ALWAYS, 9),
        ("right rank", FAULTY_JOBS, |m| m.right_rank, ALWAYS, 16),
        ("right Python line", &[StuckJob], |m| m.right_line, ALWAYS, 10),
        ("false `healthy`", FAULTY_JOBS, |m| m.says_healthy, Never, 0),
        ("wrong `proven`", JOBS, |m| m.wrong_proven, Never, 0),
        ("right `healthy`", &[HealthyJob], |m| m.says_healthy, ALWAYS, 2),
        ("false alarms", &[HealthyJob], |m| m.false_alarm, Never, 0),
        ("no report", JOBS, |m| !m.has_report, Never, 0),
    ]),
];

struct Row {
    title: &'static str,
    count: usize,
    of: usize,
    bar: Bar,
    baseline: usize,
}

impl Totals {
    pub fn new(has_baselines: bool) -> Self {
        Self {
            cases: Vec::new(),
            has_baselines,
        }
    }

    pub fn add(&mut self, label: &Label, mark: Mark) {
        let kind = match label {
            Label::NoFault => NoFault,
            Label::Fault { .. } => Fault,
            Label::Spoiled { .. } => Spoiled,
            Label::HealthyJob => HealthyJob,
            Label::FaultyJob { function: None, .. } => FaultyJob,
            Label::FaultyJob { .. } => StuckJob,
        };
        self.cases.push((kind, mark));
    }

    pub fn pass(&self) -> bool {
        let lines = TABLES.iter().flat_map(|table| table.1);
        lines.map(|line| self.row(line)).all(|row| row.passes())
    }

    fn row(&self, &(title, kinds, counts, bar, baseline): &Measure) -> Row {
        let cases = self.cases.iter().filter(|case| kinds.contains(&case.0));
        Row {
            title,
            count: cases.clone().filter(|case| counts(case.1)).count(),
            of: cases.count(),
            bar,
            baseline: if self.has_baselines { baseline } else { 0 },
        }
    }
}

impl Row {
    fn meets_the_bar(&self) -> bool {
        match self.bar {
            AtLeastPercent(percent) => self.count * 100 >= self.of * percent,
            Never => self.count == 0,
        }
    }

    fn wrong(&self) -> usize {
        match self.bar {
            AtLeastPercent(_) => self.of - self.count,
            Never => self.count,
        }
    }

    fn passes(&self) -> bool {
        self.meets_the_bar() || self.wrong() <= self.baseline
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "  {:20}{:3} of {:3}", self.title, self.count, self.of)?;
        let outcome = if self.passes() { "MISSED" } else { "FAILED" };
        match self.bar {
            _ if self.meets_the_bar() => {}
            AtLeastPercent(percent) => write!(out, "  {outcome}: the bar is {percent}%")?,
            Never => write!(out, "  {outcome}: the bar is 0")?,
        }
        if self.baseline > 0 {
            write!(
                out,
                "  ({} wrong; the baseline is {})",
                self.wrong(),
                self.baseline
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, lines) in TABLES {
            let rows = lines.iter().map(|line| self.row(line));
            let rows: Vec<_> = rows.filter(|row| row.of > 0).collect();
            if !rows.is_empty() {
                writeln!(out, "{heading}")?;
            }
            rows.iter().try_for_each(|row| writeln!(out, "{row}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RIGHT: Mark = Mark {
        has_report: true,
        right_step: true,
        right_cause: true,
        right_rank: true,
        right_line: false,
        wrong_proven: false,
        false_alarm: false,
        says_healthy: false,
    };

    /// Whether the bars are met with `right` faults that are right, and one more case.
    fn passes(right: usize, kind: Kind, flaw: fn(&mut Mark)) -> bool {
        let mut cases = vec![(Fault, RIGHT); right];
        let mut mark = RIGHT;
        flaw(&mut mark);
        cases.push((kind, mark));
        Totals {
            cases,
            has_baselines: true,
        }
        .pass()
    }

    #[test]
    fn one_cause_in_twenty_may_be_wrong_and_nothing_else() {
        assert!(passes(19, Fault, |m| m.right_cause = false));
        assert!(!passes(18, Fault, |m| m.right_cause = false));
        assert!(!passes(999, Fault, |m| m.right_step = false));
        assert!(!passes(999, Fault, |m| m.wrong_proven = true));
        assert!(!passes(999, NoFault, |m| m.false_alarm = true));
        assert!(!passes(999, NoFault, |m| *m = Mark::default()));
        assert!(!passes(999, Spoiled, |m| m.right_step = false));
    }

    #[test]
    fn a_baseline_holds_for_all_real_jobs_together_and_hides_nothing() {
        let baseline = TABLES[1].1[0].4;
        let wrong = Mark {
            right_cause: false,
            ..RIGHT
        };
        let totals = |count, has_baselines| Totals {
            cases: vec![(FaultyJob, wrong); count],
            has_baselines,
        };
        assert!(totals(baseline, true).pass());
        assert!(
            totals(baseline, true)
                .to_string()
                .contains("MISSED: the bar is 100%")
        );
        assert!(!totals(baseline + 1, true).pass());
        assert!(!totals(1, false).pass());
        assert!(!passes(999, FaultyJob, |m| *m = Mark::default()));
    }
}
