//! Two runs side by side.
//!
//! A [`Recording`] reduces records to what two healthy runs have in common: for each process, the
//! distinct lives that its objects had, and its settings. A [`Diff`] pairs those processes, objects
//! and steps. Nothing is aligned by time or by thread.

mod align;
mod blame;
mod collect;
mod gaps;
mod identity;
mod life;
mod members;
mod objects;
mod pair;
mod recording;
mod settings;
mod slowdown;
mod step;
mod summary;
#[cfg(test)]
mod tests;
mod timeline;

pub use blame::Comparison;
pub use recording::{Recording, Run};
use serde::Serialize;
pub use slowdown::Slowdown;
pub use summary::listed;
pub use timeline::Track;

use super::Report;
use crate::{speed::Speed, trace::Time};

/// What the two runs are called.
pub const SIDES: [&str; 2] = ["A", "B"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Likeness {
    Equal,
    Different,
    Inconclusive,
}

/// Throughout, an array of two holds A's and then B's.
#[derive(Serialize)]
pub struct Diff<'a> {
    pub verdict: Likeness,
    pub summary: String,
    pub runs: [Side<'a>; 2],
    /// The first divergence on top; settings, limits and libraries last.
    pub differences: Vec<Difference>,
    /// The object at which the first divergence lies, with that step's place among its rows.
    #[serde(skip)]
    pub first: Option<(Object, usize)>,
    /// What was not seen, or not compared.
    pub gaps: Vec<String>,
    pub aligned: Vec<Section>,
    /// The calls whose time differs most, other than those that only enqueue. It has no part in the verdict.
    pub timing: Vec<Timing>,
    /// Nor has this.
    pub slowdown: Option<Slowdown>,
}

impl Diff<'_> {
    /// `None` if the runs differ in nothing but their configuration.
    pub fn first_divergence(&self) -> Option<&Difference> {
        (self.differences.first()).filter(|it| !it.kind.is_configuration())
    }
}

#[derive(Serialize)]
pub struct Side<'a> {
    pub name: String,
    /// Which processes were compared, and where they ran.
    pub scope: String,
    pub report: &'a Report,
    #[serde(skip)]
    pub tracks: Vec<&'a Track>,
    #[serde(skip)]
    pub speed: &'a Speed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Result,
    Argument,
    /// A step, an object or a process that only one run has.
    Missing,
    Order,
    Count,
    Exit,
    Finding,
    Library,
    Limit,
    Setting,
    Host,
}

impl Kind {
    /// Whether it is about what a run was given, and not about what it did.
    pub fn is_configuration(self) -> bool {
        self >= Self::Library
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub kind: Kind,
    /// Such as `rank 0`, or `rank 0 / rank 8`. Empty for the run as a whole.
    pub processes: Vec<String>,
    /// Such as `queue pair`; null for a setting.
    pub object: Option<&'static str>,
    /// The step or the setting.
    pub name: String,
    pub values: [String; 2],
    pub arguments: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Change {
    pub name: String,
    pub values: [String; 2],
}

impl Change {
    fn new(name: impl Into<String>, values: [impl ToString; 2]) -> Self {
        Self {
            name: name.into(),
            values: values.map(|value| value.to_string()),
        }
    }
}

/// The pairs of processes that show the same steps.
#[derive(Debug, Serialize)]
pub struct Section {
    pub processes: Vec<String>,
    pub objects: Vec<Object>,
}

/// The objects that had one life in A, beside those that come nearest to them in B.
#[derive(Clone, Debug, Serialize)]
pub struct Object {
    pub kind: &'static str,
    pub counts: [u64; 2],
    pub rows: Vec<Row>,
}

impl Object {
    /// Its kind, with what tells it from others of that kind, as in `memory region (256 bytes)`.
    pub fn title(&self) -> String {
        let first = self.rows.first().filter(|row| row.mark == Mark::Same);
        match first.map(|row| row.cells[0].detail.as_str()) {
            Some(detail) if !detail.is_empty() && self.kind != objects::SOCKETS => {
                format!("{} ({detail})", self.kind)
            }
            _ => self.kind.into(),
        }
    }

    pub fn mark(&self) -> Mark {
        let marks = self.rows.iter().map(|row| row.mark);
        marks.max().unwrap_or(Mark::Same)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Same,
    /// The two sides are not alike, and a gap could be why.
    Unseen,
    Different,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub step: String,
    pub mark: Mark,
    pub cells: [Cell; 2],
    pub arguments: Vec<Change>,
    #[serde(skip)]
    kind: Kind,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Cell {
    /// `ok`, an error's name, `never reached`, `not seen` and so on.
    pub outcome: String,
    /// The arguments that tell the step from its like.
    pub detail: String,
    pub failed: bool,
    /// How often the step was taken, by all the objects together.
    pub calls: u64,
    #[serde(skip)]
    first: Option<Time>,
}

#[derive(Debug, Serialize)]
pub struct Timing {
    pub call: String,
    pub calls: [u64; 2],
    pub total_ns: [u64; 2],
}
