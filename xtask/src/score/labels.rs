//! The cases, and what is expected of each, from the tables in tests/lab.

use anyhow::{Context, Result, ensure};

use crate::paths;

const TABLES: [&str; 3] = [
    "tests/lab/score.expected",
    "tests/lab/spoil.expected",
    "tests/lab/real.expected",
];

pub struct Case {
    pub name: String,
    pub label: Label,
    /// Its row of the table, after the name.
    pub text: String,
}

#[derive(Debug, PartialEq)]
pub enum Label {
    NoFault,
    Fault {
        /// Any of these is right.
        steps: Vec<String>,
        rule: String,
        /// What the cause must contain, where one rule has several.
        words: Option<String>,
    },
    /// The engine, with one step or argument of rank 1 spoiled.
    Spoiled {
        steps: Vec<String>,
        argument: Option<String>,
    },
    /// Real PyTorch on real NCCL, doing nothing wrong.
    HealthyJob,
    /// The same with a fault.
    FaultyJob {
        /// For each of its faults, the rules of which any is right.
        faults: Vec<Vec<String>>,
        /// Those that made the first fault.
        ranks: Vec<u64>,
        /// Where in the job's Python code they are stuck.
        function: Option<String>,
    },
}

impl Label {
    pub fn is_of_real_job(&self) -> bool {
        matches!(self, Self::HealthyJob | Self::FaultyJob { .. })
    }
}

/// The cases whose name contains one of `filters`, or all if there is none.
pub fn chosen(filters: &[String]) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for table in TABLES {
        let text = fs_err::read_to_string(paths::root().join(table))?;
        for (number, line) in (1..).zip(text.lines()) {
            if !line.trim().is_empty() && !line.starts_with('#') {
                let case = parse(line);
                cases.push(case.with_context(|| format!("{table}:{number} is malformed"))?);
            }
        }
    }
    for filter in filters {
        ensure!(
            cases.iter().any(|case| case.name.contains(filter)),
            "no case's name contains '{filter}'; {} list them",
            TABLES.join(", ")
        );
    }
    cases.retain(|case| filters.is_empty() || filters.iter().any(|f| case.name.contains(f)));
    Ok(cases)
}

fn parse(line: &str) -> Option<Case> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let (name, fields) = fields.split_first()?;
    let either = |steps: &str| steps.split(" or ").map(String::from).collect();
    let label = match (name.split_once('.')?.0, fields) {
        ("real", []) => Label::HealthyJob,
        ("real", [rules, ranks, function @ ..]) if function.len() < 2 => Label::FaultyJob {
            faults: rules.split(" and ").map(either).collect(),
            ranks: (ranks.split(' ').map(|rank| rank.parse().ok())).collect::<Option<_>>()?,
            function: function.first().map(|name| name.to_string()),
        },
        ("spoil", [steps, argument @ ..]) if argument.len() < 2 => Label::Spoiled {
            steps: either(steps),
            argument: argument.first().map(|name| name.to_string()),
        },
        ("real" | "spoil", _) => return None,
        (_, []) => Label::NoFault,
        (_, [steps, rule, words @ ..]) if words.len() < 2 => Label::Fault {
            steps: either(steps),
            rule: rule.to_string(),
            words: words.first().map(|words| words.to_string()),
        },
        _ => return None,
    };
    let (name, text) = (name.to_string(), fields.join(" | "));
    Some(Case { name, label, text })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The names in a file of tests/lab, each between `before` and `after`.
    fn names(file: &str, before: &str, after: char, prefix: &str) -> BTreeSet<String> {
        let text = fs_err::read_to_string(paths::root().join("tests/lab").join(file)).unwrap();
        let name = |rest: &str| format!("{prefix}{}", rest.split(after).next().unwrap());
        text.split(before).skip(1).map(name).collect()
    }

    #[test]
    fn every_fault_and_every_change_has_one_label() {
        let cases = chosen(&[]).unwrap();
        let labelled: BTreeSet<_> = cases.iter().map(|case| case.name.clone()).collect();
        assert_eq!(labelled.len(), cases.len());
        for (file, before, after, prefix) in [
            ("faults.c", "\nCASE(", ')', "faults."),
            ("spoil.c", "SPOIL(\"", '"', "spoil."),
            ("spoil.c", "LEGAL(\"", '"', "legal."),
        ] {
            let mut labelled = labelled.clone();
            labelled.retain(|name| name.starts_with(prefix));
            assert_eq!(labelled, names(file, before, after, prefix));
        }
    }

    /// A job lists its cases in its usage, each at the start of an indented line.
    #[test]
    fn every_case_of_a_real_job_has_a_label() {
        let cases = chosen(&["real.".into()]).unwrap();
        let plain = |case: &Case| case.name.split('+').next().unwrap().to_owned();
        let mut listed = BTreeSet::new();
        for file in paths::files_under(&paths::root().join("tests/lab/gpu")).unwrap() {
            let text = fs_err::read_to_string(&file).unwrap_or_default();
            if text.contains("join(__doc__)") {
                let job = file.file_stem().unwrap().display();
                let lines = text.split("\"\"\"").nth(1).unwrap().split("\n  ").skip(1);
                let name = |line: &str| format!("real.{job}.{}", line.split(' ').next().unwrap());
                listed.extend(lines.map(name));
            }
        }
        // These have end-to-end tests of their own, and the last never ends.
        let unscored = ["real.dumps.", "real.pace.", "real.waits.slow-loader"];
        listed.retain(|it| !unscored.iter().any(|start| it.starts_with(start)));
        assert_eq!(cases.iter().map(plain).collect::<BTreeSet<_>>(), listed);
    }

    #[test]
    fn a_line_with_too_few_or_too_many_fields_is_refused() {
        for line in [
            "a.b | step",
            "a.b | 1 | 2 | 3 | 4",
            "spoil.a",
            "spoil.a | 1 | 2 | 3",
            "real.a.b | rule",
            "real.a.b | rule | last",
            "real.a.b | rule | 2 | 3 | 4",
        ] {
            assert!(parse(line).is_none(), "{line}");
        }
    }
}
