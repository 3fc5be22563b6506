//! The result and the error of a traced call are those that the program itself saw.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use support::{Scratch, Test, lab};

use super::run::{Run, is_verb, text};
use super::{FAULTS, GUEST};

/// What each case of faults.c prints untraced.
const UNTRACED: &str = include_str!("../../lab/faults.expected");

/// One run of ibtrace serves for several cases. Classic links make a run of all too slow.
const PARTS: usize = 3;

/// verbs.h turns the first of each into the second: where the flags are not constant, and where
/// no extension is asked for.
const REROUTED: [(&str, &str); 2] = [
    ("ibv_reg_mr", "ibv_reg_mr_iova2"),
    ("ibv_create_qp_ex", "ibv_create_qp"),
];

/// A line such as `ibv_destroy_cq(a.cq) = 16, errno=EBUSY`.
#[derive(Debug, PartialEq)]
struct Printed<'a> {
    name: &'a str,
    outcome: Outcome<'a>,
}

/// The conventions of libibverbs. errno is stale in all but two of them.
#[derive(Debug, PartialEq)]
enum Outcome<'a> {
    Pointer,
    Null { errno: &'a str },
    Zero,
    MinusOne { errno: &'a str },
    ErrorCode(i64),
}

pub fn tests() -> Vec<Test> {
    let test = |part| {
        let name = format!("verbs_results::part_{}", part + 1);
        Test::new(name, &[GUEST, FAULTS], move |scratch| cases(scratch, part))
    };
    (0..PARTS).map(test).collect()
}

fn cases(scratch: &Scratch, part: usize) -> Result<()> {
    let mut untraced = by_case(UNTRACED);
    untraced.retain(|_, lines| !lines.is_empty());
    ensure!(untraced.len() == 41, "{} cases", untraced.len());
    let untraced: BTreeMap<_, _> = untraced.into_iter().skip(part).step_by(PARTS).collect();

    let script = r###"set -e; for case; do echo "## $case"; "$0" "$case"; done"###;
    let mut job = Command::new("bash");
    job.args(["-c", script]).arg(lab("bin/faults"));
    let run = Run::job_with(scratch, &["--full-command-line"], job.args(untraced.keys()))?;
    ensure!(run.live.status.success(), "{}", run.live);

    let printed = by_case(&run.live.stdout);
    let mut problems = Vec::new();
    for (case, expected) in &untraced {
        let lines = printed.get(case).map_or(&[][..], Vec::as_slice);
        if lines != expected {
            problems.push(format!("{case}: traced, it printed {lines:?}"));
        }
        let mut calls = run.trace.calls_by(|command| {
            matches!(command, [program, own] if program.ends_with("/faults") && own == case)
        });
        calls.retain(|call| is_verb(call));
        let extended = calls
            .iter()
            .filter(|call| call["name"] == "ibv_create_qp_ex");
        if extended.count() != usize::from(*case == "inline_wrappers") {
            problems.push(format!("{case}: a wrong number of ibv_create_qp_ex"));
        }
        problems.extend(compare(lines, calls).err().map(|e| format!("{case}: {e}")));
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// A case prints its last calls of each name. The earlier ones are its set-up, and succeed.
fn compare(lines: &[Printed], mut calls: Vec<&Value>) -> Result<()> {
    for line in lines.iter().rev() {
        let is_it = |call: &&Value| {
            let name = text(&call["name"]);
            name == line.name || REROUTED.contains(&(line.name, name))
        };
        let index = calls.iter().rposition(is_it);
        let call = calls.remove(index.with_context(|| format!("{line:?} was not traced"))?);
        ensure!(line.outcome.fits(call), "{line:?} was traced as {call}");
    }
    for call in calls {
        ensure!(call["error"].is_null(), "the set-up has no failure: {call}");
    }
    Ok(())
}

impl Outcome<'_> {
    fn fits(&self, call: &Value) -> bool {
        let (ret, error) = (&call["ret"], &call["error"]);
        match *self {
            Self::Pointer => {
                let is_pointer = ret.as_str().is_some_and(|text| text.starts_with("0x"));
                is_pointer && ret != "0x0" && error.is_null()
            }
            Self::Null { errno } => ret == "0x0" && error["name"] == errno,
            Self::Zero => ret == 0 && error.is_null(),
            Self::MinusOne { errno } => ret == -1 && error["name"] == errno,
            Self::ErrorCode(code) => ret == code && error["code"] == code,
        }
    }
}

/// The lines for control-path calls, under the `## CASE` that heads them.
fn by_case(output: &str) -> BTreeMap<&str, Vec<Printed<'_>>> {
    let sections = output.split("## ").map(str::lines);
    sections
        .filter_map(|mut lines| Some((lines.next()?, lines.filter_map(parse).collect())))
        .collect()
}

fn parse(line: &str) -> Option<Printed<'_>> {
    let (name, _) = line.split_once('(')?;
    if !name.starts_with("ibv_") {
        return None;
    }
    let (ret, rest) = line.rsplit_once(") = ")?.1.split_once(", errno=")?;
    let errno = rest.split(',').next()?;
    let outcome = match ret {
        "ok" => Outcome::Pointer,
        "NULL" => Outcome::Null { errno },
        "0" => Outcome::Zero,
        "-1" => Outcome::MinusOne { errno },
        code => Outcome::ErrorCode(code.parse().ok()?),
    };
    Some(Printed { name, outcome })
}
