//! The ports and connections of the job that have lost packets, and what that has cost it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    time::Duration,
};

use ibtrace_collective::plan::Step;

use super::{
    counters::{self, Lost},
    slowdown::{self, Cost},
    uses,
};
use crate::{
    model::{process::Process, queue_pair::Address, series::Series},
    trace::{Time, environment::Counters},
    views::{JobView, pairing},
};

/// A stretch that loses less than this share is as good as clean.
const NEGLIGIBLE: f64 = 1e-4;
/// A job does not recover between losses that follow each other within this time.
const RECOVERY: Duration = Duration::from_secs(3);
/// A queue pair waits for this, times 2 to the power of its `timeout`.
const TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);

/// One end of a link.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    /// Unknown for a peer that is in no trace.
    pub host: Option<String>,
    /// Such as `mlx5_0 port 1`, or an address.
    pub name: String,
}

pub struct Loss {
    pub end: End,
    pub is_tcp: bool,
    /// The processes that use it.
    pub users: Vec<usize>,
    pub peers: BTreeSet<End>,
    /// Over the stretches in which it lost any.
    pub lost: Lost,
    pub rises: BTreeMap<&'static str, u64>,
    pub since: Time,
    pub duration: Duration,
    /// How long one time-out stalls a connection, where that is known.
    pub time_out: Option<Duration>,
    pub cost: Cost,
    /// Why the counts may be of another's traffic.
    pub doubt: Option<String>,
}

pub fn all(view: &JobView) -> Vec<Loss> {
    let is_hurt = |it: &Process| it.failed_exit().is_some() || it.standing_failures().count() > 0;
    let peers_answer =
        view.hang.overdue().next().is_none() && !view.processes().any(|(_, it)| is_hurt(it));
    let mut losses = Vec::new();
    for (source, members) in view.by_source() {
        let host = &view.job.sources[source].host;
        for (latest, series) in host.counters.values().zip(host.series.values()) {
            losses.extend(of_port(view, &members, latest, series, peers_answer));
        }
    }
    losses.extend(of_connections(view));
    losses
}

fn of_port(
    view: &JobView,
    members: &[usize],
    latest: &Counters,
    series: &Series,
    peers_answer: bool,
) -> Option<Loss> {
    latest.changes.first_key_value()?;
    let (device, port) = (latest.device.as_str(), latest.port);
    let process = |index: &usize| &view.job.processes[*index];
    let users = Vec::from_iter(
        members
            .iter()
            .copied()
            .filter(|it| uses(process(it), device, port)),
    );
    let ends = || {
        let all = pairing::ends(view.job, users.iter().copied());
        all.filter(|it| {
            it.queue_pair.device == device && it.queue_pair.port().is_none_or(|it| it == port)
        })
    };
    let exponent = |end: pairing::End| end.queue_pair.done(Step::ToRts)?.unsigned("attr.timeout");
    let exponent = ends()
        .filter_map(exponent)
        .filter(|it| (1..32).contains(it))
        .min();
    let time_out = exponent.map(|it| TIMEOUT_UNIT * (1 << it));
    let (mut loss, stretches) = measure(view, users.clone(), series, time_out, peers_answer)?;
    loss.end.name = format!("{device} port {port}");
    loss.peers = ends().filter_map(|it| peer_of(view, it)).collect();
    loss.peers.remove(&loss.end);

    let own: HashSet<_> = members.iter().map(|it| process(it).facts.pid).collect();
    let others = latest.users.iter().flatten();
    let mut others = others.filter(|user| user.pid.is_none_or(|pid| !own.contains(&pid)));
    // They are listed as a stretch ends, and may have come or gone during it.
    let other = others.find(|user| {
        let is_meanwhile =
            |(from, until): &&(Time, Time)| user.since <= *until && user.time >= *from;
        let meanwhile = stretches.iter().filter(is_meanwhile);
        let shared: Duration = meanwhile.map(|(from, until)| until.since(*from)).sum();
        shared >= loss.duration / 2
    });
    loss.doubt = match other.map(|user| user.pid) {
        Some(Some(pid)) => Some(format!(
            "pid {pid}, which was not traced with it, has connections on that port too"
        )),
        Some(None) => {
            Some("the kernel or an unknown process has connections on that port too".into())
        }
        None if latest.users.is_none() => Some("who else uses that port is not known".into()),
        None => None,
    };
    Some(loss)
}

fn peer_of(view: &JobView, end: pairing::End) -> Option<End> {
    if let Some(peer) = view.pairing.peer(end) {
        let (device, port) = (&peer.queue_pair.device, peer.queue_pair.port()?);
        return Some(End {
            host: Some(view.who[peer.index].host.clone()),
            name: format!("{device} port {port}"),
        });
    }
    let address = Address::of(end.queue_pair.done(Step::ToRtr)?)?;
    let name = match address.route {
        Some((_, gid)) => gid.to_string().trim_start_matches("::ffff:").into(),
        None => format!("LID {}", address.dlid),
    };
    Some(End { host: None, name })
}

fn of_connections(view: &JobView) -> Vec<Loss> {
    let mut losses = Vec::new();
    let mut hosts = None;
    for (index, process) in view.processes() {
        for ((local, peer), series) in &process.retransmits {
            let Some((loss, _)) = measure(view, vec![index], series, None, true) else {
                continue;
            };
            let hosts = hosts.get_or_insert_with(|| hosts_by_address(view));
            let peer = End {
                host: hosts.get(peer).copied().flatten().map(String::from),
                name: peer.to_string(),
            };
            losses.push(Loss {
                end: End {
                    name: local.to_string(),
                    ..loss.end
                },
                is_tcp: true,
                peers: [peer].into(),
                ..loss
            });
        }
    }
    losses
}

/// `None` for an address that several hosts have, as that of a container bridge is.
fn hosts_by_address<'a>(view: &JobView<'a>) -> BTreeMap<IpAddr, Option<&'a str>> {
    let mut hosts = BTreeMap::new();
    for (_, process) in view.processes() {
        let host = Some(view.job.host(process));
        for address in process.environment.addresses() {
            let known = hosts.entry(address).or_insert(host);
            known.take_if(|it| Some(*it) != host);
        }
    }
    hosts
}

/// What was lost while the users ran, and in which stretches.
fn measure(
    view: &JobView,
    users: Vec<usize>,
    series: &Series,
    time_out: Option<Duration>,
    peers_answer: bool,
) -> Option<(Loss, Vec<(Time, Time)>)> {
    let processes = || users.iter().map(|index| &view.job.processes[*index]);
    let busiest = processes().max_by_key(|it| it.work.pace.total().operations)?;
    let began = processes().map(|it| it.facts.time).min()?;
    let ended = processes()
        .map(|it| it.until().unwrap_or(Time(u64::MAX)))
        .max()?;
    let (mut total, mut rises) = (Lost::default(), BTreeMap::new());
    let mut stretches = Vec::<(Time, Time)>::new();
    for pair @ [before, after] in series.samples().array_windows() {
        let lost = Lost::between(pair, peers_answer);
        let is_meanwhile = after.time > began && before.time < ended;
        if !is_meanwhile || (lost.share() < NEGLIGIBLE && lost.time_outs == 0) {
            continue;
        }
        total = total.plus(lost);
        for (name, rise) in counters::rises(pair) {
            let sum: &mut u64 = rises.entry(name).or_default();
            *sum = sum.saturating_add(rise);
        }
        // A time-out is counted as the stall ends.
        let stall = time_out.filter(|_| lost.time_outs > 0).unwrap_or_default();
        let mut from = Time(before.time.0.saturating_sub(stall.as_nanos() as u64)).max(began);
        while let Some((earlier, _)) = stretches.pop_if(|(_, until)| from.since(*until) <= RECOVERY)
        {
            from = from.min(earlier);
        }
        stretches.push((from, after.time));
    }
    let loss = Loss {
        end: End {
            host: Some(view.job.host(busiest).into()),
            name: String::new(),
        },
        is_tcp: false,
        peers: BTreeSet::new(),
        lost: total,
        rises,
        since: stretches.first()?.0,
        duration: stretches
            .iter()
            .map(|(from, until)| until.since(*from))
            .sum(),
        time_out,
        cost: slowdown::cost(
            &busiest.work.pace.marks(),
            &stretches,
            series.samples().last()?.time,
        ),
        doubt: None,
        users,
    };
    Some((loss, stretches))
}
