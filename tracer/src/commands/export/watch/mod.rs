//! Findings for collectors while the job still runs, and their resolutions.
//!
//! A report is derived only after something bad has been recorded, or while ranks work or a finding is open. A healthy
//! job fails at things too and then does without them, so a finding must stand for a while before it is sent.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    mem,
    time::{Duration, Instant},
};

use crate::{
    analysis::Report,
    host::clock,
    trace::{Confidence, Effect, Finding, Record, Resolution, Resolved, Status, Who},
};

/// The least time between two reports, and the most of the tracer's time that they may take.
const INTERVAL: Duration = Duration::from_secs(2);
const ONE_PART_IN: u32 = 50;
/// How long a finding must stand if it is proven or its processes have failed, and otherwise.
const SURE: Duration = Duration::from_secs(4);
const UNSURE: Duration = Duration::from_secs(60);

pub struct News {
    /// A finding or a resolution.
    pub record: Record,
    /// The first process at fault of which it has not been told before.
    pub about: Option<Who>,
}

/// That of one job.
#[derive(Default)]
pub struct Watch {
    /// Whether a report might differ from the last, or a finding waits to be sent.
    is_due: bool,
    not_before: Option<Instant>,
    known: Vec<Known>,
}

/// A finding, from one report to the next.
struct Known {
    /// As the latest report that had it put it, under the id that it first had.
    latest: Finding,
    sent: Option<Finding>,
    /// Since when it has had something to tell.
    untold_since: Option<Instant>,
    /// Whether it has been resolved, although the report keeps it.
    has_ended: bool,
}

/// A process, whose rank may yet become known; or else a rank that is in no trace.
type Key<'a> = (&'a str, Option<u32>, Option<u32>);
/// How each process of a report has ended, if it has.
type Exits<'a> = HashMap<Key<'a>, Option<Status>>;

fn key(who: &Who) -> Key<'_> {
    (&who.host, who.pid, who.rank.filter(|_| who.pid.is_none()))
}

fn at_fault(finding: &Finding) -> HashSet<Key<'_>> {
    finding.processes.iter().map(key).collect()
}

/// Those at fault, and their victims.
fn involved(finding: &Finding) -> HashSet<Key<'_>> {
    let victims = finding.consequences.iter().map(|it| &it.who);
    finding.processes.iter().chain(victims).map(key).collect()
}

impl Known {
    fn is(&self, finding: &Finding) -> bool {
        let known = &self.latest;
        (known.rule, &known.expected.step) == (finding.rule, &finding.expected.step)
            && (known.processes == finding.processes
                || !at_fault(known).is_disjoint(&at_fault(finding)))
    }

    /// Whether it has not been sent, or differs in what a reader acts on.
    fn has_news(&self) -> bool {
        let gist = |it: &Finding| (it.confidence, it.effect, it.provisional, it.action, it.root);
        self.sent.as_ref().is_none_or(|sent| {
            gist(sent) != gist(&self.latest)
                || sent.drain != self.latest.drain
                || at_fault(sent) != at_fault(&self.latest)
        })
    }

    fn send(&mut self) -> News {
        let all = &self.latest.processes;
        let told = self.sent.as_ref().map(at_fault).unwrap_or_default();
        let about = all.iter().find(|who| !told.contains(&key(who)));
        let about = about.or(all.first()).cloned();
        (self.sent, self.untold_since) = (Some(self.latest.clone()), None);
        self.has_ended = false;
        News {
            record: Record::Finding(Box::new(self.latest.clone())),
            about,
        }
    }

    fn is_open(&self) -> bool {
        self.sent.is_some() && !self.has_ended
    }

    fn resolve(&self, reason: Resolution, by: Option<&Known>) -> News {
        News {
            record: Record::Resolved(Resolved {
                time: clock::now(),
                id: self.latest.id.clone(),
                rule: self.latest.rule,
                reason,
                by: by.map(|it| it.latest.id.clone()),
            }),
            about: self.latest.processes.first().cloned(),
        }
    }
}

impl Watch {
    pub fn note(&mut self, record: &Record) {
        self.is_due = self.is_due
            || match record {
                // Any call may be the job going on.
                Record::Call(call) => {
                    call.failure().is_some() || self.known.iter().any(Known::is_open)
                }
                Record::Connection(connection) => connection.error.is_some(),
                // Even a good end can show a fault, as when the data went over TCP.
                Record::Exit(_) => true,
                Record::Completion(_) | Record::Stall(_) | Record::Thread(_) => true,
                // A job that is at work may be slow.
                Record::Profile(_) | Record::Retransmits(_) => true,
                Record::Counters(counters) => {
                    counters.bursts.values().any(|it| it.until == counters.time)
                }
                Record::Gpu(gpu) => gpu.slowdowns().count() > 0,
                _ => false,
            };
    }

    /// The findings that have stood long enough, and the resolutions of those that no longer stand.
    /// `derive` is called only when a report is due.
    pub fn look(&mut self, now: Instant, derive: impl FnOnce() -> Report) -> Vec<News> {
        if !self.is_due || self.not_before.is_some_and(|time| now < time) {
            return Vec::new();
        }
        let started = Instant::now();
        let news = self.compare(&derive(), Some(now));
        self.not_before = Some(now + INTERVAL.max(ONE_PART_IN * started.elapsed()));
        news
    }

    /// Takes over the findings of a job that has turned out to be part of this one.
    pub fn absorb(&mut self, part: Self) {
        self.known.extend(part.known);
        self.is_due = true;
    }

    /// All in which the job's final report differs from what has been sent.
    pub fn finish(&mut self, report: &Report) -> Vec<News> {
        self.compare(report, None)
    }

    /// Without `now`, nothing has to stand for a while.
    fn compare(&mut self, report: &Report, now: Option<Instant>) -> Vec<News> {
        let processes = report.processes.iter();
        let exits: Exits = processes.map(|it| (key(&it.who), it.exit)).collect();
        let gone = self.follow(&report.findings);
        let mut news = Vec::new();
        for known in &mut self.known {
            if !known.has_news() {
                known.untold_since = None;
            } else if now.is_none_or(|now| {
                now - *known.untold_since.get_or_insert(now) >= patience(known, &exits)
            }) {
                news.push(known.send());
            }
            let has_exited = |key| exits.get(&key).is_some_and(Option::is_some);
            if known.is_open()
                && known.sent.as_ref().is_some_and(|it| it.provisional)
                && known.latest.provisional
                && involved(&known.latest).into_iter().any(has_exited)
            {
                known.has_ended = true;
                news.push(known.resolve(Resolution::Ended, None));
            }
        }
        let mut held = Vec::new();
        for old in gone.into_iter().filter(Known::is_open) {
            let its = involved(&old.latest);
            // A job that is merely slow has gone on.
            let is_slow = |it: &Known| it.latest.effect == Effect::Slowdown;
            let is_heir = |new: &&Known| {
                (its.is_empty() || !involved(&new.latest).is_disjoint(&its))
                    && (is_slow(&old) || !is_slow(new))
            };
            let heirs = || self.known.iter().filter(is_heir);
            let is_forgotten = !its.is_empty() && !its.iter().any(|key| exits.contains_key(key));
            match heirs().find(|new| new.sent.is_some()) {
                Some(new) => news.push(old.resolve(Resolution::Superseded, Some(new))),
                // Its alert must not clear before that of the better cause has begun.
                None if heirs().next().is_some() => held.push(old),
                None if is_forgotten => news.push(old.resolve(Resolution::Ended, None)),
                None => news.push(old.resolve(Resolution::Continued, None)),
            }
        }
        self.is_due = self.known.iter().any(|it| it.untold_since.is_some());
        self.known.extend(held);
        news
    }

    /// Makes these the known findings, and gives the earlier ones that are not among them.
    fn follow(&mut self, findings: &[Finding]) -> Vec<Known> {
        let mut earlier = mem::take(&mut self.known);
        let mut ids: HashSet<_> = earlier.iter().map(|it| it.latest.id.clone()).collect();
        for finding in findings {
            let mut latest = finding.clone();
            let alike = || (earlier.iter().enumerate()).filter(|(_, it)| it.is(finding));
            let same = alike().min_by_key(|(_, it)| it.latest.cause != finding.cause);
            self.known.push(match same.map(|(at, _)| at) {
                Some(at) => {
                    let known = earlier.remove(at);
                    latest.id.clone_from(&known.latest.id);
                    Known { latest, ..known }
                }
                None => {
                    while !ids.insert(latest.id.clone()) {
                        latest.id.push('+');
                    }
                    Known {
                        latest,
                        sent: None,
                        untold_since: None,
                        has_ended: false,
                    }
                }
            });
        }
        earlier
    }
}

/// How long its news must stand.
fn patience(known: &Known, exits: &Exits) -> Duration {
    let has_failed = |key| matches!(exits.get(&key), Some(Some(status)) if !status.is_success());
    let is_sure = known.sent.is_some()
        || known.latest.confidence == Confidence::Proven
        || at_fault(&known.latest).into_iter().any(has_failed);
    if is_sure { SURE } else { UNSURE }
}
