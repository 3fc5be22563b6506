//! `lossy-link`: a port or a connection of the job loses packets, and the job is slower for it.

use std::{collections::BTreeSet, time::Duration};

use super::prelude::*;
use crate::{
    trace::Confidence,
    views::links::{
        Cost,
        loss::{End, Loss},
    },
};

pub static RULE: Rule = Rule {
    id: "lossy-link",
    summary: "A port or a connection of the job loses packets, and the job is slower for it.",
    evidence: "A port on which it has connections loses 0.1% of its packets, or spends a quarter of the time in time-outs; or its TCP connections to another host send 0.5% of their segments again. Meanwhile it waits longer for each collective than at other times; or, if the loss never stops, for a tenth of its time. It is only `possible` if others use the port too. A host is drained only for packets that its own cable has damaged.",
    look_alikes: "`fabric-loss`, where the job fails or hangs; another job's losses on the same port; waits for a receiver that is not ready (RNR); marks of congestion; a stray retransmission.",
    scope: Scope::Host,
    action: Action::Investigate,
    tested: Tested::RealStack,
    fixes: &[Fix::Any(
        "check the cables, the switch ports and flow control on that path (`mlxlink -d DEVICE -c`, `ethtool -S DEV`, `ibqueryerrors`)",
    )],
};
pub static CHECKS: &[Check] = &[Check::Job(job), Check::Notes(notes)];

/// RDMA sends again all that followed a lost packet, so it bears less loss than TCP, which also
/// loses some as it seeks its rate.
const RDMA_SHARE: f64 = 1e-3;
const TCP_SHARE: f64 = 5e-3;
/// Fewer lost packets are strays.
const FEWEST: u64 = 8;
/// Time-outs count by themselves if they take this share of the time, and this long in all.
const FEWEST_TIME_OUTS: u64 = 3;
const STALLED: f64 = 0.25;
const SHORTEST_STALL: Duration = Duration::from_secs(3);
/// A shorter time-out also passes when an answer is merely late.
const PATIENT: Duration = Duration::from_secs(1);
/// So many ends are described.
const MAX_SHOWN: usize = 6;

/// Whether it loses too large a share, and gaps in the sequence bear out its time-outs.
fn loses_many(loss: &Loss) -> bool {
    let (lost, _, is_outgoing) = loss.lost.worse();
    let gaps = lost.saturating_sub(loss.lost.time_outs * u64::from(is_outgoing));
    let least = if loss.is_tcp { TCP_SHARE } else { RDMA_SHARE };
    lost >= FEWEST && gaps >= lost / 4 && loss.lost.share() >= least
}

fn stalls(loss: &Loss) -> bool {
    let stalled = loss.time_out.unwrap_or_default().as_secs_f64() * loss.lost.time_outs as f64;
    loss.lost.time_outs >= FEWEST_TIME_OUTS
        && stalled >= (STALLED * loss.duration.as_secs_f64()).max(SHORTEST_STALL.as_secs_f64())
}

fn is_heavy(loss: &Loss) -> bool {
    loses_many(loss) || stalls(loss)
}

/// A damaged packet is this cable's fault, whoever it was for.
fn is_own_cable(loss: &Loss) -> bool {
    loss.lost.damaged >= FEWEST && loss.lost.damaged >= loss.lost.worse().0 / 10
}

fn confidence(loss: &Loss) -> Option<Confidence> {
    let is_sure = match loss.cost {
        _ if !is_heavy(loss) => return None,
        Cost::None => return None,
        _ if !loses_many(loss) => loss.time_out >= Some(PATIENT),
        Cost::Measured(..) => true,
        Cost::Unknown | Cost::Throughout(_) => !loss.is_tcp || loss.lost.share() >= 2.0 * TCP_SHARE,
    };
    Some(likely_if(
        is_sure && (loss.doubt.is_none() || is_own_cable(loss)),
    ))
}

fn name(end: &End) -> String {
    match &end.host {
        Some(host) => format!("{} on {host}", end.name),
        None => end.name.clone(),
    }
}

/// `2.1%`, `0.04%`.
fn percent(share: f64) -> String {
    let digits = usize::from(share < 0.1) + usize::from(share < 0.001);
    format!("{:.digits$}%", share * 100.0)
}

fn counts(loss: &Loss) -> String {
    let (lost, all, is_outgoing) = loss.lost.worse();
    let (end, time) = (name(&loss.end), words::seconds(loss.duration));
    if loss.is_tcp {
        let peer = loss.peers.first().map(name).unwrap_or_default();
        return format!("in {time}, TCP from {end} to {peer} sent {lost} of {all} segments again");
    }
    let verb = if is_outgoing { "sent" } else { "received" };
    let rises = Vec::from_iter(
        loss.rises
            .iter()
            .map(|(name, rise)| format!("{name} +{rise}")),
    );
    let of_all = (all > 0).then(|| format!(" for {all} that it {verb}"));
    format!(
        "in {time}, {end} lost {}{}: {}",
        counted(lost, "packet"),
        of_all.unwrap_or_default(),
        rises.join(", ")
    )
}

fn cost(loss: &Loss) -> Vec<String> {
    let pace = match loss.cost {
        Cost::Measured(share, [then, otherwise]) => format!(
            "that cost the job {:.0}% of this time: it ran {then:.1} collectives a second, and otherwise {otherwise:.1}",
            share * 100.0
        ),
        Cost::Throughout(Some(share)) => format!(
            "the job waited for collectives for {:.0}% of this time, and has no time without loss to compare with",
            share * 100.0
        ),
        _ => "what that costs the job was not measured, since no wait for a collective was seen"
            .into(),
    };
    let stalled = loss
        .time_out
        .filter(|_| loss.lost.time_outs > 0)
        .map(|each| {
            let losses = counted(loss.lost.time_outs, "loss");
            format!("{losses} ended in a time-out, which stalls a connection for up to {each:.1?}")
        });
    [pace].into_iter().chain(stalled).collect()
}

/// What is at fault, in words, with the losses of its ends. The worst comes first in `all`.
fn place<'a>(all: &[&'a Loss]) -> (String, Vec<&'a Loss>) {
    let own = Vec::from_iter(all.iter().copied().filter(|it| is_own_cable(it)));
    match &own[..] {
        [] => {}
        [only] => return (format!("the cable of {} damages", name(&only.end)), own),
        _ => return (format!("the cables of {} ports damage", own.len()), own),
    }
    // An end lies on a link if it is one of the two, and has the other among its peers.
    let worst = all[0];
    let lies_on = |loss: &Loss, peer: &End| {
        (loss.end == worst.end && loss.peers.contains(peer))
            || (loss.end == *peer && loss.peers.contains(&worst.end))
    };
    let has_both_ends = all.iter().any(|it| it.end != worst.end);
    let only_peer = (worst
        .peers
        .iter()
        .filter(|_| has_both_ends || worst.peers.len() == 1))
    .find(|peer| all.iter().all(|it| lies_on(it, peer)));
    if let Some(peer) = only_peer {
        let [a, b] = [(&worst.end).min(peer), (&worst.end).max(peer)];
        let [a, b] = if a.host.is_some() { [a, b] } else { [b, a] };
        return (
            format!("the link between {} and {} loses", name(a), name(b)),
            all.to_vec(),
        );
    }
    // One bad link makes all its peers lose packets too.
    let ends = BTreeSet::from_iter(all.iter().map(|it| &it.end));
    let is_hub = |end: &&&End| {
        all.iter()
            .all(|it| it.end == ***end || it.peers.contains(end))
    };
    let mut hubs = ends.iter().filter(is_hub);
    match (hubs.next(), hubs.next()) {
        (Some(hub), None) => {
            let own = all.iter().copied().filter(|it| it.end == **hub);
            (format!("the link of {} loses", name(hub)), own.collect())
        }
        _ => {
            let hosts = words::hosts(ends.iter().filter_map(|it| it.host.as_ref()));
            (format!("the links of {hosts} lose"), all.to_vec())
        }
    }
}

/// Both ends of a link count its losses, so all that is lost makes one finding.
fn job(view: &JobView) -> Vec<Diagnosis> {
    let Some(surest) = view.losses().iter().filter_map(confidence).min() else {
        return Vec::new();
    };
    let mut all = Vec::from_iter(
        view.losses()
            .iter()
            .filter(|it| confidence(it) == Some(surest)),
    );
    all.sort_by(|a, b| b.lost.share().total_cmp(&a.lost.share()));
    let (subject, at_fault) = place(&all);
    let worst = at_fault[0];
    let amount = match worst.lost.share() {
        share if share >= 1e-4 => format!("at least {} of the packets", percent(share)),
        _ => "packets".into(),
    };
    let unlisted = all.len().saturating_sub(MAX_SHOWN) as u64;
    let peers = Vec::from_iter(worst.peers.iter().take(MAX_SHOWN).map(name));
    let mut diagnosis = RULE
        .says(surest, format!("{subject} {amount}"))
        .and(all.iter().take(MAX_SHOWN).map(|it| counts(it)))
        .and((unlisted > 0).then(|| format!("and {unlisted} more like this")))
        .and(cost(worst))
        .and((peers.len() > 1).then(|| {
            let count = counted(worst.peers.len() as u64, "peer");
            format!("{} has {count}, such as {}", name(&worst.end), peers.join(", "))
        }))
        .and(worst.doubt.iter().map(|why| format!("these may be another's losses: {why}")))
        .settle(match worst.is_tcp {
            true => "ss -tin    # on both hosts; compare retrans with data_segs_out",
            false => "srun ibtrace reference --pairs    # or under mpirun or torchrun, on the job's hosts",
        })
        .blame(Blame::Unknown)
        .slowing(at_fault.iter().flat_map(|it| it.users.iter().copied()));
    diagnosis.involved = all.iter().flat_map(|it| it.users.clone()).collect();
    diagnosis.since = Some(worst.since);
    if is_own_cable(worst) {
        let fix = "reseat or replace that cable and its transceivers; `mlxlink -d DEVICE -c` shows their errors";
        diagnosis = diagnosis.draining().fix(fix);
    }
    vec![diagnosis]
}

/// The worst loss that is no finding.
fn notes(view: &JobView) -> Vec<String> {
    if view.losses().iter().any(|it| confidence(it).is_some()) {
        return Vec::new();
    }
    let is_notable = |it: &&Loss| it.lost.worse().0 >= FEWEST || it.lost.time_outs > 0;
    let worst = view
        .losses()
        .iter()
        .filter(is_notable)
        .max_by_key(|it| it.lost.worse());
    let note = |loss: &Loss| match is_heavy(loss) {
        true => format!("{}; the job was no slower for it", counts(loss)),
        false => format!(
            "{}; that is too little to call the link lossy",
            counts(loss)
        ),
    };
    Vec::from_iter(worst.map(note))
}
