//! What the evidence proves, and what it leaves open.

use std::collections::BTreeSet;

use ibtrace_collective::pairs::{Failure, Measurement};

use super::{
    evidence::{Evidence, Fault, Outcome, Purpose, Trial, best, sorted},
    rails::commonest,
};

/// Where a fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Port,
    /// In one of two ports or between them, for want of other partners.
    EitherEnd,
    /// Between two ports that work with others.
    Pair,
    Rail,
}

pub struct Outlier {
    pub scope: Scope,
    pub fault: Fault,
    pub ports: Vec<usize>,
    /// The other ends of the bad trials.
    pub partners: BTreeSet<usize>,
    pub trials: usize,
    pub best: Option<Measurement>,
    pub expected: Option<Measurement>,
    /// The words of the device or the kernel, or a port's state.
    pub detail: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    pub outliers: Vec<Outlier>,
    /// Ports and pairs that are neither cleared nor blamed, and why.
    pub open: Vec<(Vec<usize>, String)>,
    /// Ports that are down, like most of their rail.
    pub spare: Vec<usize>,
    /// Bad trials that a retest has contradicted.
    pub unrepeated: Vec<usize>,
}

const UNSETTLED: &str = "had bad trials, and the retests did not settle it";

impl Findings {
    pub fn of(evidence: &Evidence) -> Self {
        let (mut this, suspects) = (Self::default(), evidence.suspects());
        for ports in &evidence.layout.rails {
            this.down_ports(evidence, ports);
            this.suspects(evidence, ports, &suspects);
        }
        let mut pairs = evidence.bad_pairs(&suspects);
        for pair in &pairs {
            let trials = Vec::from_iter(evidence.of_pair(*pair));
            let is_wrong = |it: &&Trial| evidence.fault(it) == Some(Fault::WrongData);
            let is_confirmed = evidence.confirms(trials.iter().copied(), Purpose::Retest);
            match is_confirmed || trials.iter().any(is_wrong) {
                true => this.blame(evidence, Scope::Pair, pair.into(), &trials),
                false => this.open.push((pair.into(), UNSETTLED.into())),
            }
        }
        let blamed = this.outliers.iter().filter(|it| it.scope != Scope::Pair);
        let blamed = BTreeSet::from_iter(blamed.flat_map(|it| it.ports.clone()));
        for (place, trial) in evidence.trials.iter().enumerate() {
            let (pair, is_in) = (sorted(trial.ends), |end: &usize| blamed.contains(end));
            match evidence.fault(trial) {
                _ if pair.iter().any(is_in) || pairs.contains(&pair) => {}
                // No retest undoes this: noise corrupts no data.
                Some(Fault::WrongData) => {
                    pairs.insert(pair);
                    this.blame(
                        evidence,
                        Scope::Pair,
                        pair.into(),
                        &Vec::from_iter(evidence.of_pair(pair)),
                    );
                }
                Some(_) if pair.iter().all(|end| !suspects[*end]) => this.unrepeated.push(place),
                _ => {}
            }
        }
        for rail in 0..evidence.layout.rails.len() {
            this.whole_rail(evidence, rail, &suspects);
        }
        this.outliers
            .sort_by_key(|it| (it.fault, it.scope, it.ports[0]));
        this
    }

    /// A port is meant to be up if more than half of the others on its rail are.
    fn down_ports(&mut self, evidence: &Evidence, ports: &[usize]) {
        let all = &evidence.layout.ports;
        let down = Vec::from_iter(ports.iter().filter(|port| all[**port].port.down.is_some()));
        for &&port in &down {
            match 2 * down.len() <= ports.len() && !all[port].is_guess {
                true => self.blame_alone(Fault::Down, port, all[port].port.down.clone()),
                false => self.spare.push(port),
            }
        }
    }

    fn suspects(&mut self, evidence: &Evidence, ports: &[usize], suspects: &[bool]) {
        let is_up = |port: &usize| evidence.layout.ports[*port].port.down.is_none();
        let (mut together, mut their_trials) = (BTreeSet::new(), Vec::new());
        for port in ports.iter().copied().filter(is_up) {
            let streak = Vec::from_iter(evidence.streak(port));
            if let Some(why) = evidence.refusal(port) {
                self.blame_alone(Fault::Unusable, port, Some(why.into()));
            } else if !suspects[port] {
            } else if evidence.convicts(port, suspects) {
                self.blame(evidence, Scope::Port, vec![port], &streak);
            } else if !evidence.can_try(port) {
                // Its host is reported as lost.
            } else if evidence.fails_among_suspects(port) {
                let retests = streak.iter().filter(|it| it.purpose == Purpose::Suspects);
                together.extend(retests.flat_map(|it| it.ends));
                their_trials.extend(streak);
            } else {
                let why = match streak.is_empty() {
                    true => "had no working partner on its rail",
                    false => UNSETTLED,
                };
                self.open.push((vec![port], why.into()));
            }
        }
        their_trials.sort_by_key(|it| (it.round, it.ends));
        their_trials.dedup_by_key(|it| (it.round, it.ends));
        let together = Vec::from_iter(together);
        match together.len() {
            0 => {}
            2 => self.blame(evidence, Scope::EitherEnd, together, &their_trials),
            _ => self.blame(evidence, Scope::Rail, together, &their_trials),
        }
    }

    fn whole_rail(&mut self, evidence: &Evidence, rail: usize, suspects: &[bool]) {
        let ports = evidence.layout.rails[rail].iter().copied();
        let ports = Vec::from_iter(ports.filter(|port| !suspects[*port]));
        let Some(lag) = evidence.lag(rail).filter(|_| ports.len() >= 2) else {
            return;
        };
        let unstarved = unstarved(lag.found, lag.expected);
        if !lag.is_confirmed {
            self.open.push((ports, UNSETTLED.into()));
        } else if lag.sibling.is_some() && evidence.shortfall(unstarved, lag.expected).is_none() {
            self.open.push((ports, starvation(lag.found.starved)));
        } else {
            self.outliers.push(Outlier {
                scope: if ports.len() == 2 {
                    Scope::EitherEnd
                } else {
                    Scope::Rail
                },
                fault: lag.fault,
                ports,
                partners: BTreeSet::new(),
                trials: evidence.controls(rail).count(),
                best: Some(lag.found),
                expected: Some(lag.expected),
                detail: None,
            });
        }
    }

    fn blame_alone(&mut self, fault: Fault, port: usize, detail: Option<String>) {
        self.outliers.push(Outlier {
            scope: Scope::Port,
            fault,
            ports: vec![port],
            partners: BTreeSet::new(),
            trials: 0,
            best: None,
            expected: None,
            detail,
        });
    }

    fn blame(&mut self, evidence: &Evidence, scope: Scope, ports: Vec<usize>, trials: &[&Trial]) {
        let bad = Vec::from_iter(trials.iter().filter(|it| evidence.fault(it).is_some()));
        let faults = || bad.iter().filter_map(|it| evidence.fault(it));
        let wrong = faults().find(|it| *it == Fault::WrongData);
        let Some(fault) = wrong.or_else(|| commonest(faults())) else {
            return;
        };
        let measured = || bad.iter().filter_map(|it| it.measured());
        let rail = evidence.layout.ports[ports[0]].rail;
        let is_starved = |found| {
            let standard = evidence.standards[rail].map_or(found, |it| it.expected);
            evidence.fault_of(rail, unstarved(found, standard)) != Some(Fault::Slow)
        };
        if fault == Fault::Slow && measured().all(is_starved) {
            let least = measured().map(|it| it.starved).fold(1.0, f64::min);
            return self.open.push((ports, starvation(least)));
        }
        let words = bad.iter().filter_map(|it| match &it.outcome {
            Outcome::Failed(Failure::Dead(words)) => Some(&words[..]),
            Outcome::Failed(Failure::TimedOut) => Some("timed out"),
            _ => None,
        });
        let ends = bad.iter().flat_map(|it| it.ends);
        self.outliers.push(Outlier {
            scope,
            fault,
            partners: ends
                .filter(|end| ports.binary_search(end).is_err())
                .collect(),
            ports,
            trials: bad.len(),
            best: best(measured()),
            expected: evidence.standards[rail].map(|it| Measurement {
                bandwidth: it
                    .expected
                    .bandwidth
                    .max(evidence.floor(rail).unwrap_or(0.0)),
                ..it.expected
            }),
            detail: commonest(words).map(String::from),
        });
    }
}

/// What a pair might have reached with as much of a CPU as the others had.
fn unstarved(found: Measurement, expected: Measurement) -> Measurement {
    let bandwidth = found.bandwidth * (1.0 - expected.starved) / (1.0 - found.starved);
    Measurement { bandwidth, ..found }
}

fn starvation(share: f64) -> String {
    format!(
        "was slow, but a rank waited for a CPU {:.0}% of the time",
        share * 100.0
    )
}
