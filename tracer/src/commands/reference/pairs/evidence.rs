//! The trials so far, the standard that they are held to, and whom they leave under suspicion.

use std::collections::BTreeSet;

use ibtrace_collective::pairs::{Failure, Measurement};
use serde::Serialize;

use super::{
    Options,
    rails::{Layout, Pair},
};

/// Latency is high above this multiple of the typical, and this many microseconds more than it.
/// Less than that is a longer way through the switches.
const HIGH_LATENCY: (f64, f64) = (3.0, 10.0);

/// Noise lowers the bar by at most this factor.
const MOST_NOISE: f64 = 4.0;
/// So many controls confirm that a whole rail is slow.
const CONTROLS: usize = 3;

#[derive(Clone)]
pub enum Outcome {
    /// By each end.
    Measured([Measurement; 2]),
    Failed(Failure),
    /// Why each end could not open its port, if it could not.
    Unopened([Option<String>; 2]),
    /// A rank was lost in it, so it says nothing about the ports.
    Void,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Screening,
    /// The first end is a suspect, and the second has worked with others.
    Witness,
    /// Both ends have worked with others, and not together.
    Retest,
    /// On a rail that has no two witnesses.
    Suspects,
    /// A typical pair, beside the retests. It shows what to expect of its rail by now.
    Control,
}

/// From the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    WrongData,
    Dead,
    Down,
    Unusable,
    Slow,
    Latency,
}

pub struct Trial {
    pub round: usize,
    pub ends: Pair,
    pub purpose: Purpose,
    pub outcome: Outcome,
}

impl Trial {
    /// The worse of its two directions.
    pub fn measured(&self) -> Option<Measurement> {
        let Outcome::Measured([one, other]) = self.outcome else {
            return None;
        };
        Some(Measurement {
            bandwidth: one.bandwidth.min(other.bandwidth),
            latency: one.latency.min(other.latency),
            spread: one.spread.max(other.spread),
            starved: one.starved.max(other.starved),
        })
    }

    pub fn partner_of(&self, port: usize) -> usize {
        self.ends[usize::from(self.ends[0] == port)]
    }
}

/// The middle one, and of two the greater. There must be one.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The best of each measure.
pub fn best(all: impl IntoIterator<Item = Measurement>) -> Option<Measurement> {
    all.into_iter().reduce(|a, b| Measurement {
        bandwidth: a.bandwidth.max(b.bandwidth),
        latency: a.latency.min(b.latency),
        spread: a.spread.min(b.spread),
        starved: a.starved.min(b.starved),
    })
}

/// The median of each measure, and of two the better.
pub fn typical(all: &[Measurement]) -> Option<Measurement> {
    (!all.is_empty()).then(|| Measurement {
        bandwidth: median(all.iter().map(|it| it.bandwidth)),
        latency: -median(all.iter().map(|it| -it.latency)),
        spread: median(all.iter().map(|it| it.spread)),
        starved: median(all.iter().map(|it| it.starved)),
    })
}

/// What a rail's pairs should reach.
#[derive(Clone, Copy)]
pub struct Standard {
    pub screened: Measurement,
    /// The same, or what the controls have reached if that is worse.
    pub expected: Measurement,
}

/// How a whole rail falls short.
pub struct Lag {
    pub fault: Fault,
    pub found: Measurement,
    pub expected: Measurement,
    /// The rail that does better; none, if it is below `--min-bandwidth`.
    pub sibling: Option<usize>,
    pub is_confirmed: bool,
}

pub struct Evidence<'a> {
    pub layout: &'a Layout,
    pub options: &'a Options,
    pub trials: Vec<Trial>,
    pub rounds: usize,
    /// How each host was lost, if it was.
    pub losses: Vec<Option<String>>,
    pub standards: Vec<Option<Standard>>,
    /// By what factor the bursts of one trial usually differ. The bar is as much lower.
    pub noise: f64,
    /// The places of each port's trials.
    by_port: Vec<Vec<usize>>,
}

impl<'a> Evidence<'a> {
    pub fn new(layout: &'a Layout, options: &'a Options) -> Self {
        Self {
            layout,
            options,
            trials: Vec::new(),
            rounds: 0,
            losses: vec![None; layout.hosts.len()],
            standards: vec![None; layout.rails.len()],
            noise: 1.0,
            by_port: vec![Vec::new(); layout.ports.len()],
        }
    }

    pub fn add(&mut self, ends: Pair, purpose: Purpose, outcome: Outcome) {
        for port in ends {
            self.by_port[port].push(self.trials.len());
        }
        self.trials.push(Trial {
            round: self.rounds,
            ends,
            purpose,
            outcome,
        });
    }

    pub fn of_port(&self, port: usize) -> impl DoubleEndedIterator<Item = &Trial> {
        self.by_port[port].iter().map(|at| &self.trials[*at])
    }

    pub fn of_pair(&self, [one, other]: Pair) -> impl Iterator<Item = &Trial> {
        self.of_port(one).filter(move |it| it.ends.contains(&other))
    }

    /// Why a port cannot be opened, once that has happened twice in a row.
    pub fn refusal(&self, port: usize) -> Option<&str> {
        let mut last = self.of_port(port).rev().map(|trial| match &trial.outcome {
            Outcome::Unopened(whys) => whys[usize::from(trial.ends[1] == port)].as_deref(),
            _ => None,
        });
        last.next()?.and(last.next()?)
    }

    pub fn can_try(&self, port: usize) -> bool {
        let it = &self.layout.ports[port];
        it.port.down.is_none() && self.losses[it.host].is_none() && self.refusal(port).is_none()
    }

    /// Takes each rail's standard from its ports, each at its best, so that bad partners lower nothing.
    pub fn set_standards(&mut self) {
        let at_best = |port: &usize| best(self.of_port(*port).filter_map(Trial::measured));
        let of_rail = |ports: &Vec<usize>| {
            let screened = typical(&Vec::from_iter(ports.iter().filter_map(at_best)))?;
            let expected = screened;
            Some(Standard { screened, expected })
        };
        self.standards = self.layout.rails.iter().map(of_rail).collect();
        let all = typical(&Vec::from_iter(
            self.trials.iter().filter_map(Trial::measured),
        ));
        self.noise = all.map_or(1.0, |it| it.spread.clamp(1.0, MOST_NOISE));
    }

    pub fn controls(&self, rail: usize) -> impl Iterator<Item = &Trial> {
        let all = self
            .trials
            .iter()
            .filter(|it| it.purpose == Purpose::Control);
        all.filter(move |it| self.layout.ports[it.ends[0]].rail == rail)
    }

    /// What a rail's controls have reached.
    fn now(&self, rail: usize) -> Option<Measurement> {
        typical(&Vec::from_iter(
            self.controls(rail).filter_map(Trial::measured),
        ))
    }

    /// Lowers a rail's standard to what good pairs reach now, on machines that have become busy.
    pub fn heed_controls(&mut self, rail: usize) {
        if let (Some(now), Some(standard)) = (self.now(rail), &mut self.standards[rail]) {
            standard.expected = Measurement {
                bandwidth: standard.screened.bandwidth.min(now.bandwidth),
                latency: standard.screened.latency.max(now.latency),
                ..standard.screened
            };
        }
    }

    /// Whether a rail at its best is below the floor, or short of another of its kind at its worst.
    pub fn lag(&self, rail: usize) -> Option<Lag> {
        let found = best(
            self.now(rail)
                .into_iter()
                .chain([self.standards[rail]?.screened]),
        )?;
        let has_controls =
            |rail| self.controls(rail).filter_map(Trial::measured).count() >= CONTROLS;
        let lag = |fault, expected, sibling: Option<usize>| Lag {
            fault,
            found,
            expected,
            sibling,
            is_confirmed: has_controls(rail) && sibling.is_none_or(has_controls),
        };
        if let Some(bandwidth) = self
            .options
            .min_bandwidth
            .filter(|it| found.bandwidth < *it)
        {
            return Some(lag(Fault::Slow, Measurement { bandwidth, ..found }, None));
        }
        (0..self.standards.len()).find_map(|other| {
            let expected = self.standards[other]?.expected;
            let fault = self.shortfall(found, expected)?;
            let is_sibling = self.layout.class(other) == self.layout.class(rail);
            is_sibling.then(|| lag(fault, expected, Some(other)))
        })
    }

    pub fn shortfall(&self, found: Measurement, expected: Measurement) -> Option<Fault> {
        if found.bandwidth < expected.bandwidth * self.slow_below() / 100.0 {
            return Some(Fault::Slow);
        }
        let (factor, margin) = HIGH_LATENCY;
        let most = (factor * expected.latency).max(expected.latency + margin);
        (found.latency > most * self.noise).then_some(Fault::Latency)
    }

    /// In percent.
    pub fn slow_below(&self) -> f64 {
        f64::from(self.options.slow_below) / self.noise
    }

    /// A floor that the whole rail misses singles out no port.
    pub fn floor(&self, rail: usize) -> Option<f64> {
        let typical = self.standards[rail]?.screened.bandwidth;
        self.options.min_bandwidth.filter(|floor| *floor <= typical)
    }

    pub fn fault_of(&self, rail: usize, found: Measurement) -> Option<Fault> {
        let is_below_floor = self.floor(rail).is_some_and(|it| found.bandwidth < it);
        let by_standard = || self.shortfall(found, self.standards[rail]?.expected);
        is_below_floor.then_some(Fault::Slow).or_else(by_standard)
    }

    pub fn fault(&self, trial: &Trial) -> Option<Fault> {
        match trial.outcome {
            Outcome::Failed(Failure::WrongData) => Some(Fault::WrongData),
            Outcome::Failed(_) => Some(Fault::Dead),
            _ if trial.purpose == Purpose::Control => None,
            _ => self.fault_of(self.layout.ports[trial.ends[0]].rail, trial.measured()?),
        }
    }

    pub fn is_good(&self, trial: &Trial) -> bool {
        let rail = self.layout.ports[trial.ends[0]].rail;
        (trial.measured()).is_some_and(|it| self.fault_of(rail, it).is_none())
    }

    /// A port's bad trials since its last good one, from the latest, but for those that it witnessed.
    pub fn streak(&self, port: usize) -> impl Iterator<Item = &Trial> {
        let recent = self.of_port(port).rev().take_while(|it| !self.is_good(it));
        let bad = recent.filter(|it| self.fault(it).is_some());
        bad.filter(move |it| it.purpose != Purpose::Witness || it.ends[0] == port)
    }

    /// Whether enough of these trials are bad and were made to confirm it. A measure takes one more
    /// than a failure, since noise can spoil it.
    pub fn confirms<'t>(&self, trials: impl Iterator<Item = &'t Trial>, purpose: Purpose) -> bool {
        let faults = trials
            .filter(|it| it.purpose == purpose)
            .filter_map(|it| self.fault(it));
        let weights = faults.map(|fault| if fault < Fault::Slow { 3 } else { 2 });
        weights.sum::<usize>() >= 6
    }

    /// Whether a port is confirmed to fail outright with other suspects, and to do nothing else.
    pub fn fails_among_suspects(&self, port: usize) -> bool {
        self.streak(port).all(|it| it.measured().is_none())
            && self.confirms(self.streak(port), Purpose::Suspects)
    }

    /// For each port, whether it has never had a good trial, or has stopped having them.
    pub fn suspects(&self) -> Vec<bool> {
        let ports = || 0..self.by_port.len();
        let has_worked =
            Vec::from_iter(ports().map(|it| self.of_port(it).any(|it| self.is_good(it))));
        let has_stopped = |port| {
            let mut own = self
                .streak(port)
                .filter(|it| has_worked[it.partner_of(port)]);
            own.nth(1).is_some()
        };
        ports()
            .map(|port| !has_worked[port] || has_stopped(port))
            .collect()
    }

    /// Whether a port is confirmed to be bad, with at least two partners that are not.
    pub fn convicts(&self, port: usize, suspects: &[bool]) -> bool {
        let telling = || {
            self.streak(port)
                .filter(|it| !suspects[it.partner_of(port)])
        };
        let partners = BTreeSet::from_iter(telling().map(|it| it.partner_of(port)));
        partners.len() >= 2 && self.confirms(telling(), Purpose::Witness)
    }

    /// The pairs that have had a bad trial and no good one, although neither end is a suspect.
    pub fn bad_pairs(&self, suspects: &[bool]) -> BTreeSet<Pair> {
        let cleared = self
            .trials
            .iter()
            .filter(|it| it.ends.iter().all(|end| !suspects[*end]));
        let bad = cleared.filter(|it| self.fault(it).is_some());
        let mut pairs = BTreeSet::from_iter(bad.map(|it| sorted(it.ends)));
        pairs.retain(|pair| !self.of_pair(*pair).any(|it| self.is_good(it)));
        pairs
    }
}

pub fn sorted([one, other]: Pair) -> Pair {
    [one.min(other), one.max(other)]
}
