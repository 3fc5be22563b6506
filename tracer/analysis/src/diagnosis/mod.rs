//! What a rule gives back.

mod log;
mod rule;

pub use rule::{Fix, Rule, Tested};
use serde_json::Value;

use crate::{
    trace::{Action, Argument, Confidence, Time, Who},
    views::{CausalLevel, Site},
};

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Own,
    /// That of the process with this index.
    Peer(usize),
    /// Possibly that of a process outside the trace, or of the way to it.
    Unknown,
}

#[derive(Clone)]
pub struct Diagnosis {
    pub rule: &'static Rule,
    pub confidence: Confidence,
    pub cause: String,
    pub action: Action,
    pub arguments: Vec<Argument>,
    pub evidence: Vec<String>,
    pub table: Vec<Vec<String>>,
    /// What to do in this very case, in place of the rule's general advice.
    pub fix: Option<String>,
    pub settle: Option<String>,
    /// The index of the traced process in which it was seen. A check that is given one process need not set it.
    pub process: usize,
    pub blame: Blame,
    pub site: Option<Site>,
    /// Where the kind of failure does not tell.
    pub level: Option<CausalLevel>,
    /// Other processes whose failures it can explain.
    pub involved: Vec<usize>,
    /// Other processes that are at fault in the same way.
    pub also: Vec<usize>,
    /// Ranks that are at fault, and in no trace.
    pub absent: Vec<u32>,
    /// From when on it can have had effects, if that is before its site.
    pub since: Option<Time>,
    /// Whether it explains any failed call of those processes, whatever else that looks like.
    pub overrides: bool,
    /// The indices of the log's lines that it explains, and of those that it only quotes.
    pub lines: Vec<usize>,
    pub cited: Vec<usize>,
    /// The processes at fault, as a log names them; or the absent ranks, with their hosts.
    pub named: Vec<Who>,
    /// What to do before the rule's general advice.
    pub fix_first: Option<String>,
    /// Among look-alikes of equal confidence, the heavier comes first.
    pub weight: i8,
}

impl Rule {
    pub fn says(&'static self, confidence: Confidence, cause: impl Into<String>) -> Diagnosis {
        Diagnosis {
            rule: self,
            confidence,
            cause: cause.into(),
            action: self.action,
            arguments: Vec::new(),
            evidence: Vec::new(),
            table: Vec::new(),
            fix: None,
            settle: None,
            process: 0,
            blame: Blame::Own,
            site: None,
            level: None,
            involved: Vec::new(),
            also: Vec::new(),
            absent: Vec::new(),
            since: None,
            overrides: false,
            lines: Vec::new(),
            cited: Vec::new(),
            named: Vec::new(),
            fix_first: None,
            weight: 0,
        }
    }
}

impl Diagnosis {
    /// Adds a piece of evidence.
    pub fn because(self, line: impl Into<String>) -> Self {
        self.and([line.into()])
    }

    /// Adds whatever further evidence there is.
    pub fn and(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn argument(
        self,
        name: &str,
        reference: impl Into<Value>,
        actual: impl Into<Value>,
    ) -> Self {
        self.arguments([argument(name, reference, actual)])
    }

    pub fn arguments(mut self, wrong: impl IntoIterator<Item = Argument>) -> Self {
        self.arguments.extend(wrong);
        self
    }

    pub fn table(self, table: Vec<Vec<String>>) -> Self {
        Self { table, ..self }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    pub fn action(self, action: Action) -> Self {
        Self { action, ..self }
    }

    /// For evidence from the hardware. Equal causes with one action share a finding, so a host of
    /// which that is only possible must not have this one.
    pub fn draining(self) -> Self {
        match self.confidence {
            Confidence::Possible => self,
            _ => self.action(Action::Drain),
        }
    }

    pub fn settle(self, command: impl Into<String>) -> Self {
        Self {
            settle: Some(command.into()),
            ..self
        }
    }

    pub fn seen_in(self, process: usize) -> Self {
        Self { process, ..self }
    }

    pub fn blame(self, blame: Blame) -> Self {
        Self { blame, ..self }
    }

    pub fn at(self, site: impl Into<Option<Site>>) -> Self {
        Self {
            site: site.into(),
            ..self
        }
    }

    pub fn involving(mut self, process: usize) -> Self {
        self.involved.push(process);
        self
    }

    pub fn overriding(self) -> Self {
        Self {
            overrides: true,
            ..self
        }
    }

    /// For a fault of the hardware that these processes use, with which the job runs on. It was
    /// measured, so it comes before what is only known to slow a job.
    pub fn slowing(self, users: impl IntoIterator<Item = usize>) -> Self {
        let mut users = users.into_iter();
        Self {
            process: users.next().unwrap_or(self.process),
            also: users.collect(),
            weight: 1,
            ..self.level(CausalLevel::Silent)
        }
    }

    pub fn level(self, level: CausalLevel) -> Self {
        Self {
            level: Some(level),
            ..self
        }
    }
}

pub fn argument(name: &str, reference: impl Into<Value>, actual: impl Into<Value>) -> Argument {
    Argument {
        name: name.into(),
        reference: reference.into(),
        actual: actual.into(),
    }
}

/// `Proven` if all the evidence is there, and otherwise `Likely`.
pub fn proven_if(complete: bool) -> Confidence {
    if complete {
        Confidence::Proven
    } else {
        Confidence::Likely
    }
}

/// `Likely` if the telling fact is there, and otherwise `Possible`.
pub fn likely_if(telling: bool) -> Confidence {
    if telling {
        Confidence::Likely
    } else {
        Confidence::Possible
    }
}
