//! Host facts, and the preflight.

mod causes;
pub mod check;
mod facts;
pub mod hardware;

use anyhow::{Context, Result};
use serde_json::Value;
use support::{Report, Test, Trace};

use super::group;

pub fn tests() -> Vec<Test> {
    let groups = [
        group("facts", facts::tests()),
        group("check", check::tests()),
        group("hardware", hardware::tests()),
        group("causes", causes::tests()),
    ];
    groups.into_iter().flatten().collect()
}

/// The last record of this type ahead of the first call that failed with `error`.
pub fn before_failure<'a>(trace: &'a Trace, kind: &str, error: &str) -> Result<&'a Value> {
    let failed = |record: &Value| record["type"] == "call" && record["error"]["name"] == error;
    let at = trace.records.iter().position(failed);
    let earlier = &trace.records[..at.with_context(|| format!("no call failed with {error}"))?];
    let found = earlier.iter().rfind(|record| record["type"] == kind);
    found.with_context(|| format!("no {kind} record precedes the {error}"))
}

pub fn first<'a>(trace: &'a Trace, kind: &'a str) -> Result<&'a Value> {
    (trace.of_type(kind).next()).with_context(|| format!("there is no {kind} record"))
}

/// The first finding, which must be of this rule.
pub fn cause<'a>(report: &'a Report, rule: &str) -> Result<&'a Value> {
    let first = (report.findings().first()).filter(|finding| finding["rule"] == rule);
    first.with_context(|| format!("the first finding is not {rule}:\n{}", report.text))
}

pub use check::Checked;
