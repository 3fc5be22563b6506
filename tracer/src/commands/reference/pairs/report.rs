//! The result, in words and figures. Its JSON is documented in docs/reference-engine.md.

use std::collections::{BTreeMap, BTreeSet};

use ibtrace_collective::pairs::{Failure, Measurement, Medium};
use serde::Serialize;

use super::{
    evidence::{self, Evidence, Fault, Outcome, Purpose, Standard},
    findings::{Findings, Outlier, Scope},
    rails::{Layout, commonest},
};
use crate::{
    analysis::{
        Verdict,
        words::{self, counted},
    },
    trace::{Action, Effect},
};

const NOTABLE_NOISE: f64 = 1.15;

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub summary: String,
    pub action: Option<Action>,
    pub drain: BTreeSet<String>,
    pub findings: Vec<Finding>,
    pub not_tested: Vec<Untested>,
    pub notes: Vec<String>,
    pub hosts: usize,
    pub rounds: usize,
    pub rails: Vec<Rail>,
    ports: Vec<Port>,
    trials: Vec<Trial>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Figures {
    /// In GB/s.
    pub bandwidth: Option<f64>,
    pub latency_us: Option<f64>,
}

#[derive(Serialize)]
pub struct PortName {
    pub host: String,
    pub device: String,
    port: u8,
}

#[derive(Serialize)]
pub struct Finding {
    pub scope: Scope,
    pub fault: Fault,
    pub effect: Effect,
    action: Action,
    pub cause: String,
    pub advice: String,
    pub rail: usize,
    /// The ports, in a few words.
    #[serde(skip)]
    pub place: String,
    pub ports: Vec<PortName>,
    pub partners: Vec<PortName>,
    pub bad_trials: usize,
    #[serde(flatten)]
    pub best: Figures,
    pub expected: Figures,
    detail: Option<String>,
}

#[derive(Serialize)]
pub struct Untested {
    pub what: String,
    pub why: String,
    pub hosts: Vec<String>,
    ranks: Vec<u32>,
}

#[derive(Serialize)]
pub struct Rail {
    pub rail: usize,
    /// The commonest name of its devices.
    pub device: String,
    pub transport: &'static str,
    /// In Gb/s, as most of its ports state it.
    pub rate: Option<f64>,
    pub ports: usize,
    pub tested: usize,
    /// Of its ports, each at its best.
    #[serde(flatten)]
    pub median: Figures,
    pub least_bandwidth: Option<f64>,
    pub most_bandwidth: Option<f64>,
}

#[derive(Serialize)]
struct Port {
    #[serde(flatten)]
    name: PortName,
    rail: usize,
    state: String,
    #[serde(flatten)]
    best: Figures,
}

#[derive(Serialize)]
struct Trial {
    round: usize,
    /// Places in `ports`.
    ports: [usize; 2],
    purpose: Purpose,
    fault: Option<Fault>,
    /// From the first port, and from the second.
    bandwidth: Option<[f64; 2]>,
    latency_us: Option<f64>,
    error: Option<String>,
}

impl From<Option<Measurement>> for Figures {
    fn from(found: Option<Measurement>) -> Self {
        Self {
            bandwidth: found.map(|it| it.bandwidth),
            latency_us: found.map(|it| it.latency),
        }
    }
}

impl Untested {
    pub fn of(what: impl Into<String>, why: &str) -> Self {
        Self {
            what: what.into(),
            why: why.into(),
            hosts: Vec::new(),
            ranks: Vec::new(),
        }
    }

    pub fn of_ranks(ranks: Vec<u32>, hosts: Vec<String>, why: &str) -> Self {
        let on = (!hosts.is_empty()).then(|| format!(" on {}", words::hosts(&hosts)));
        let what = words::ranks(ranks.iter().copied()) + &on.unwrap_or_default();
        Self {
            hosts,
            ranks,
            ..Self::of(what, why)
        }
    }
}

/// With three digits, or more before the point.
pub fn figure(value: Option<f64>) -> String {
    let digits = |it: f64| (2.0 - it.log10().floor()).clamp(0.0, 6.0) as usize;
    value.map_or("-".into(), |it| format!("{it:.*}", digits(it)))
}

impl Report {
    /// `not_tested` has what only the leader knows.
    pub fn of(evidence: &Evidence, mut not_tested: Vec<Untested>) -> Self {
        let (layout, found) = (evidence.layout, Findings::of(evidence));
        not_tested.extend(untested(evidence, &found));
        let findings = Vec::from_iter(found.outliers.iter().map(|it| finding(evidence, it)));
        let drained = findings.iter().filter(|it| it.action == Action::Drain);
        let at_best = |port| evidence::best(evidence.of_port(port).filter_map(|it| it.measured()));
        let bests = Vec::from_iter((0..layout.ports.len()).map(at_best));
        let rails = Vec::from_iter((0..layout.rails.len()).map(|it| rail(evidence, it, &bests)));
        let tested = counted(rails.iter().map(|it| it.tested as u64).sum(), "port");
        let (verdict, summary) = match (findings.first(), not_tested.first()) {
            (Some(first), _) => (Verdict::Diverged, first.cause.clone()),
            (None, Some(first)) if evidence.trials.is_empty() => (
                Verdict::Inconclusive,
                format!("nothing was tested; {}: {}", first.what, first.why),
            ),
            (None, Some(first)) => (
                Verdict::Inconclusive,
                format!(
                    "no fault found in {tested}, but for {}: {}",
                    first.what, first.why
                ),
            ),
            (None, None) => {
                let hosts = counted(layout.hosts.len() as u64, "host");
                (
                    Verdict::Healthy,
                    format!("no outlier among {tested} of {hosts}"),
                )
            }
        };
        let port = |(at, best): (usize, &Option<Measurement>)| Port {
            name: port_name(layout, at),
            rail: layout.ports[at].rail,
            state: (layout.ports[at].port.down.clone()).unwrap_or("ACTIVE".into()),
            best: (*best).into(),
        };
        Self {
            verdict,
            summary,
            action: findings.first().map(|it| it.action),
            drain: drained.map(|it| it.ports[0].host.clone()).collect(),
            notes: notes(evidence, &found, &rails),
            findings,
            not_tested,
            hosts: layout.hosts.len(),
            rounds: evidence.rounds,
            rails,
            ports: bests.iter().enumerate().map(port).collect(),
            trials: evidence
                .trials
                .iter()
                .map(|it| trial(evidence, it))
                .collect(),
        }
    }
}

fn port_name(layout: &Layout, port: usize) -> PortName {
    PortName {
        host: layout.host_of(port).name.clone(),
        device: layout.ports[port].port.device.clone(),
        port: layout.ports[port].port.number,
    }
}

/// `node1 mlx5_0:1 and node2 mlx5_0:1`, or the first of many.
fn listed(layout: &Layout, ports: &[usize]) -> String {
    match ports {
        [first, _, _, ..] => format!("{} and {} more ports", layout.name(*first), ports.len() - 1),
        _ => Vec::from_iter(ports.iter().map(|it| layout.name(*it))).join(" and "),
    }
}

fn finding(evidence: &Evidence, outlier: &Outlier) -> Finding {
    let Outlier {
        scope,
        fault,
        ref ports,
        ..
    } = *outlier;
    let (layout, best) = (evidence.layout, Figures::from(outlier.best));
    let (rail, host) = (layout.ports[ports[0]].rail, &layout.host_of(ports[0]).name);
    let expected = Figures::from(outlier.expected);
    let place = match scope {
        Scope::Rail => format!("{} ports of rail {rail}", ports.len()),
        _ => listed(layout, ports),
    };
    let detail = outlier.detail.as_deref().unwrap_or_default();
    let [bandwidth, wanted] = [best, expected].map(|it| figure(it.bandwidth));
    let [latency, usual] = [best, expected].map(|it| figure(it.latency_us));
    let symptom = match fault {
        Fault::WrongData => "corrupted data".into(),
        Fault::Dead => format!("no data passes ({detail})"),
        Fault::Down => format!("{detail}, while rail {rail} is up on most other hosts"),
        Fault::Unusable => detail.into(),
        Fault::Slow => format!("{bandwidth} GB/s instead of {wanted}"),
        Fault::Latency => format!("a latency of {latency} us instead of {usual}"),
    };
    let partners = outlier.partners.len();
    let cause = match scope {
        Scope::Port if partners == 0 => format!("{place}: {symptom}"),
        Scope::Port => format!("{place}, with each of {partners} partners: {symptom}"),
        Scope::EitherEnd => format!("between {place}: {symptom}; two hosts cannot tell which end"),
        Scope::Pair => format!("between {place}: {symptom}"),
        Scope::Rail => format!("among {place}: {symptom}"),
    };
    let (action, advice) = match scope {
        _ if fault == Fault::Unusable => (
            Action::Fix,
            format!("fix {host}, where `ibtrace check` says more, or leave the port out with NCCL_IB_HCA"),
        ),
        Scope::Port if fault == Fault::Dead && layout.ports[ports[0]].is_guess => (
            Action::Investigate,
            "investigate: the port may be on another rail, since its host has other ports than \
             the rest; name the same rails on all hosts in NCCL_IB_HCA"
                .into(),
        ),
        Scope::Port => (
            Action::Drain,
            format!("drain {host}: check the adapter, its cable and its port on the switch"),
        ),
        Scope::EitherEnd => (
            Action::Investigate,
            "investigate: run it again with a third host, which tells the ends apart".into(),
        ),
        Scope::Pair => (
            Action::Investigate,
            "investigate the switches and routes between them: each has worked with other hosts".into(),
        ),
        Scope::Rail => (
            Action::Investigate,
            "investigate the rail's switches and settings, or leave it out with NCCL_IB_HCA if no job uses it"
                .into(),
        ),
    };
    Finding {
        scope,
        fault,
        effect: if fault < Fault::Slow {
            Effect::Failure
        } else {
            Effect::Slowdown
        },
        action,
        cause,
        advice,
        rail,
        place,
        ports: ports.iter().map(|it| port_name(layout, *it)).collect(),
        partners: outlier
            .partners
            .iter()
            .map(|it| port_name(layout, *it))
            .collect(),
        bad_trials: outlier.trials,
        best,
        expected,
        detail: outlier.detail.clone(),
    }
}

fn untested(evidence: &Evidence, found: &Findings) -> Vec<Untested> {
    let layout = evidence.layout;
    let active = layout.ports.iter().filter(|it| it.port.down.is_none());
    let active = BTreeSet::from_iter(active.map(|it| it.host));
    let mut all = Vec::new();
    for (number, host) in layout.hosts.iter().enumerate() {
        let why = match (&host.trouble, &evidence.losses[number]) {
            (Some(why), _) | (_, Some(why)) => why,
            _ if layout.hosts.len() == 1 => "it is the only host, and pairs take two",
            _ if !active.contains(&number) => "it has no active RDMA port that NCCL_IB_HCA admits",
            _ => continue,
        };
        all.push(Untested {
            hosts: vec![host.name.clone()],
            ranks: host.ranks.clone(),
            ..Untested::of(&host.name, why)
        });
    }
    let open = found.open.iter().filter(|_| layout.hosts.len() > 1);
    all.extend(open.map(|(ports, why)| {
        Untested {
            hosts: ports
                .iter()
                .map(|it| layout.host_of(*it).name.clone())
                .collect(),
            ..Untested::of(listed(layout, ports), why)
        }
    }));
    all
}

fn notes(evidence: &Evidence, found: &Findings, rails: &[Rail]) -> Vec<String> {
    let (layout, mut notes) = (evidence.layout, Vec::new());
    let tested = || rails.iter().filter(|it| it.tested > 0);
    if tested().any(|it| layout.class(it.rail).0 == Medium::Tcp) {
        notes.push("no host offered an RDMA port, so only TCP was tested".into());
    }
    for Rail {
        rail,
        device,
        tested,
        ..
    } in tested()
    {
        let having =
            BTreeSet::from_iter(layout.rails[*rail].iter().map(|it| layout.ports[*it].host));
        let hosts = layout.hosts.iter().enumerate();
        let lacking = hosts.filter(|(at, host)| !having.contains(at) && host.trouble.is_none());
        let lacking = words::hosts(lacking.map(|(_, host)| &host.name));
        if !lacking.is_empty() {
            notes.push(format!("rail {rail} ({device}) has no port on {lacking}"));
        }
        let fallen = |it: &Standard| evidence.shortfall(it.expected, it.screened).is_some();
        if let Some(it) = evidence.standards[*rail].filter(fallen) {
            let [before, after] = [it.screened, it.expected].map(|it| {
                format!(
                    "{} GB/s and {} us",
                    figure(Some(it.bandwidth)),
                    figure(Some(it.latency))
                )
            });
            notes.push(format!(
                "good pairs fell from {before} to {after} during the run, and rail {rail} was held to that"
            ));
        }
        let is_sibling = |it: &&Rail| {
            it.median.bandwidth.is_some() && layout.class(it.rail) == layout.class(*rail)
        };
        let is_single = *tested == 2 && rails.iter().filter(is_sibling).count() == 1;
        if is_single && evidence.options.min_bandwidth.is_none() {
            notes.push(format!(
                "rail {rail} has one pair and none to compare its speed with; give --min-bandwidth"
            ));
        }
    }
    if evidence.noise > NOTABLE_NOISE {
        let (noise, bar) = (evidence.noise, evidence.slow_below());
        notes.push(format!(
            "the bursts of a trial varied {noise:.1}-fold, so a pair was slow only below {bar:.0}% \
             of the typical; use idle hosts, or a longer --burst"
        ));
    }
    if !found.spare.is_empty() {
        notes.push(format!(
            "down, and taken to be spare: {}",
            listed(layout, &found.spare)
        ));
    }
    let mut unrepeated = BTreeMap::<_, Vec<_>>::new();
    for trial in found.unrepeated.iter().map(|at| &evidence.trials[*at]) {
        let word = if trial.measured().is_some() {
            "slow"
        } else {
            "failed"
        };
        unrepeated.entry(word).or_default().push(trial.ends);
    }
    notes.extend(unrepeated.into_iter().map(|(word, pairs)| {
        let count = counted(pairs.len() as u64, &format!("{word} trial"));
        let first = listed(layout, &pairs[0]);
        format!("{count} did not repeat in a retest, the first between {first}")
    }));
    notes
}

fn rail(evidence: &Evidence, rail: usize, bests: &[Option<Measurement>]) -> Rail {
    let (layout, ports) = (evidence.layout, &evidence.layout.rails[rail]);
    let measured = Vec::from_iter(ports.iter().filter_map(|port| bests[*port]));
    let bandwidths = || measured.iter().map(|it| it.bandwidth);
    let has_result =
        |it: &evidence::Trial| matches!(it.outcome, Outcome::Measured(_) | Outcome::Failed(_));
    let (medium, rate) = layout.class(rail);
    let device = commonest(ports.iter().map(|it| &layout.ports[*it].port.device));
    Rail {
        rail,
        device: device.cloned().unwrap_or_default(),
        transport: match medium {
            Medium::Tcp => "TCP",
            Medium::InfiniBand => "InfiniBand",
            Medium::Roce => "RoCE",
        },
        rate: (rate > 0.0).then_some(rate),
        ports: ports.len(),
        tested: (ports
            .iter()
            .filter(|port| evidence.of_port(**port).any(has_result)))
        .count(),
        median: evidence::typical(&measured).into(),
        least_bandwidth: bandwidths().reduce(f64::min),
        most_bandwidth: bandwidths().reduce(f64::max),
    }
}

fn trial(evidence: &Evidence, trial: &evidence::Trial) -> Trial {
    let (bandwidth, error) = match &trial.outcome {
        Outcome::Measured(ends) => (Some(ends.map(|it| it.bandwidth)), None),
        Outcome::Failed(Failure::Dead(words)) => (None, Some(words.clone())),
        Outcome::Failed(Failure::TimedOut) => (None, Some("timed out".into())),
        Outcome::Failed(Failure::WrongData) => (None, Some("corrupted data".into())),
        Outcome::Unopened([one, other]) => (None, one.clone().or(other.clone())),
        Outcome::Void => (None, Some("a rank was lost, or the run stopped".into())),
    };
    Trial {
        round: trial.round,
        ports: trial.ends,
        purpose: trial.purpose,
        fault: evidence.fault(trial),
        bandwidth,
        latency_us: trial.measured().map(|it| it.latency),
        error,
    }
}
