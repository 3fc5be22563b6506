//! Which trials are made: a screening of every rail, and then retests of whatever looked bad.

use std::collections::BTreeSet;

use super::{
    Options,
    evidence::{Evidence, Outcome, Purpose},
    rails::{Layout, Pair},
    schedule,
};
use crate::analysis::words::counted;

/// What is in doubt after so many passes is reported as that.
const MAX_PASSES: usize = 10;
/// The rounds of retests that a rail gets in one pass, besides its control.
const ROUNDS_A_PASS: usize = 4;
/// A suspect's next partner is the best of so many.
const CANDIDATES: usize = 8;

pub trait Cluster {
    /// Tries pairs that share no host, all at once.
    fn try_pairs(&mut self, pairs: &[Pair]) -> Vec<Outcome>;

    /// How a host was lost, if it was.
    fn loss(&self, host: usize) -> Option<String>;

    fn is_stopped(&self) -> bool {
        false
    }

    /// Tells the user how the run goes.
    fn announce(&self, _news: &str) {}
}

type Planned = (Pair, Purpose);

pub fn run<'a>(
    layout: &'a Layout,
    cluster: &mut impl Cluster,
    options: &'a Options,
) -> Evidence<'a> {
    let mut evidence = Evidence::new(layout, options);
    note_losses(&mut evidence, cluster);
    let rails = Vec::from_iter((0..layout.rails.len()).map(|rail| usable(&evidence, rail)));
    let rounds = || (rails.iter()).map(|it| schedule::rounds_for_all(it.len()).min(options.rounds));
    if let total @ 1.. = rounds().sum::<usize>() as u64 {
        let hosts = counted(layout.hosts.len() as u64, "host");
        let rails = counted(rounds().filter(|it| *it > 0).count() as u64, "rail");
        cluster.announce(&format!(
            "testing {rails} among {hosts}, in {}",
            counted(total, "round")
        ));
    }
    for index in 0..rounds().max().unwrap_or(0) {
        for (rail, ports) in rails.iter().enumerate() {
            let pairs = schedule::screening(ports, rail, index, options.rounds);
            let round = pairs.into_iter().map(|pair| (pair, Purpose::Screening));
            play(&mut evidence, cluster, round.collect());
        }
    }
    evidence.set_standards();
    for pass in 0..MAX_PASSES {
        let suspects = evidence.suspects();
        let pairs = evidence.bad_pairs(&suspects);
        let plan = |rail| retests(&evidence, &suspects, &pairs, rail, pass);
        let plans = Vec::from_iter((0..rails.len()).map(plan));
        let mut wants_control = Vec::from_iter(plans.iter().map(|plan| !plan.is_empty()));
        for rail in 0..rails.len() {
            if let Some(lag) = evidence.lag(rail).filter(|it| !it.is_confirmed) {
                wants_control[rail] = true;
                wants_control[lag.sibling.unwrap_or(rail)] = true;
            }
        }
        let control =
            |rail: usize| wants_control[rail].then(|| control(&evidence, &suspects, rail))?;
        let controls = Vec::from_iter((0..rails.len()).map(control));
        let count = plans
            .iter()
            .flatten()
            .chain(controls.iter().flatten())
            .count() as u64;
        if count == 0 || cluster.is_stopped() {
            break;
        }
        cluster.announce(&format!("retesting {}", counted(count, "pair")));
        for (rail, (plan, control)) in plans.into_iter().zip(controls).enumerate() {
            for round in schedule::deal(plan, ROUNDS_A_PASS) {
                play(&mut evidence, cluster, round);
            }
            play(&mut evidence, cluster, Vec::from_iter(control));
            evidence.heed_controls(rail);
        }
    }
    evidence
}

fn usable(evidence: &Evidence, rail: usize) -> Vec<usize> {
    let ports = evidence.layout.rails[rail].iter().copied();
    ports.filter(|port| evidence.can_try(*port)).collect()
}

fn play(evidence: &mut Evidence, cluster: &mut impl Cluster, mut round: Vec<Planned>) {
    round.retain(|(pair, _)| pair.iter().all(|port| evidence.can_try(*port)));
    if round.is_empty() || cluster.is_stopped() {
        return;
    }
    evidence.rounds += 1;
    let outcomes = cluster.try_pairs(&Vec::from_iter(round.iter().map(|(pair, _)| *pair)));
    for ((pair, purpose), outcome) in round.into_iter().zip(outcomes) {
        evidence.add(pair, purpose, outcome);
    }
    note_losses(evidence, cluster);
}

fn note_losses(evidence: &mut Evidence, cluster: &impl Cluster) {
    for (host, loss) in evidence
        .losses
        .iter_mut()
        .enumerate()
        .filter(|it| it.1.is_none())
    {
        *loss = cluster.loss(host).inspect(|how| {
            let name = &evidence.layout.hosts[host].name;
            cluster.announce(&format!("going on without {name}: {how}"));
        });
    }
}

/// The trials that would settle what is in doubt on a rail.
fn retests(
    evidence: &Evidence,
    suspects: &[bool],
    bad_pairs: &BTreeSet<Pair>,
    rail: usize,
    pass: usize,
) -> Vec<Planned> {
    let ports = usable(evidence, rail);
    let (doubted, witnesses): (Vec<usize>, Vec<_>) = ports.iter().partition(|it| suspects[**it]);
    // A single witness has nobody with whom to show that it still works.
    if witnesses.len() < 2 {
        let is_open = |port: &usize| suspects[*port] && !evidence.fails_among_suspects(*port);
        let rounds = (0..CANDIDATES).map(|number| schedule::round(&ports, pass + number));
        let meetings =
            |round: &Vec<Pair>| round.iter().flat_map(|it| evidence.of_pair(*it)).count();
        let newest = rounds.min_by_key(meetings).unwrap_or_default().into_iter();
        let open = newest.filter(|pair| pair.iter().any(is_open));
        return open.map(|pair| (pair, Purpose::Suspects)).collect();
    }
    let open = doubted
        .into_iter()
        .filter(|port| !evidence.convicts(*port, suspects));
    let witnessed = open.enumerate().filter_map(|(number, port)| {
        // Far from the last pass's, and one that the suspect has not met for the longest.
        let start = number + pass * (witnesses.len() / 3 + 1);
        let candidates = (start..start + CANDIDATES).map(|at| witnesses[at % witnesses.len()]);
        let last_met = |other: &usize| evidence.of_pair([port, *other]).last().map(|it| it.round);
        Some(([port, candidates.min_by_key(last_met)?], Purpose::Witness))
    });
    let again = bad_pairs.iter().filter(|pair| {
        evidence.layout.ports[pair[0]].rail == rail
            && pair.iter().all(|port| evidence.can_try(*port))
            && !evidence.confirms(evidence.of_pair(**pair), Purpose::Retest)
    });
    witnessed
        .chain(again.map(|pair| (*pair, Purpose::Retest)))
        .collect()
}

/// A pair that has met its rail's standard, from the most typical on. One that is under suspicion by
/// now is the last resort.
fn control(evidence: &Evidence, suspects: &[bool], rail: usize) -> Option<Planned> {
    let typical = evidence.standards[rail]?.screened.bandwidth;
    let is_fit =
        |port: &usize| evidence.layout.ports[*port].rail == rail && evidence.can_try(*port);
    let fit = (evidence.trials.iter()).filter(|it| it.ends.iter().all(is_fit));
    let measured = fit.filter_map(|it| Some((it.measured()?.bandwidth, it)));
    let mut good =
        Vec::from_iter(measured.filter(|(it, trial)| *it >= typical || evidence.is_good(trial)));
    good.sort_by_key(|(bandwidth, _)| (bandwidth / typical).ln().abs().to_bits());
    let (mut clear, doubted): (Vec<_>, Vec<_>) = (good.iter().map(|it| it.1.ends))
        .partition(|pair| pair.iter().all(|port| !suspects[*port]));
    if clear.is_empty() {
        let witnesses = usable(evidence, rail)
            .into_iter()
            .filter(|it| !suspects[*it]);
        clear = schedule::round(&Vec::from_iter(witnesses), 0);
    }
    let pairs = if clear.is_empty() { doubted } else { clear };
    let next = evidence.controls(rail).count().checked_rem(pairs.len())?;
    Some((pairs[next], Purpose::Control))
}
