//! The leader's run: it gathers the ranks, has them make the survey's trials, and prints the report.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{SocketAddr, TcpListener},
    thread,
};

use anyhow::{Context, Result};
use ibtrace_collective::{
    pairs::{self, Failure},
    plan::Settings,
};

use super::{
    Options, Run,
    agent::{self, Agent},
    evidence::{Evidence, Outcome},
    protocol::{Former, Offer, Order, Reply},
    rails::{Host, Layout, Pair},
    report::{Report, Untested},
    roster::Roster,
    succession::DEPUTIES,
    survey::{self, Cluster},
};
use crate::{analysis::words, commands::exit, host, output::terminal::status};

/// The report of a host that has no other to pair with.
pub fn alone(options: &Options, settings: &Settings) -> Result<Report> {
    let layout = Layout::of(vec![Host {
        name: host::identity().0,
        ports: pairs::ports(settings, true)?,
        ..Host::default()
    }]);
    let evidence = Evidence::new(&layout, options);
    Ok(Report::of(&evidence, Vec::new()))
}

/// `former` has the leaders that were given up before this one.
pub fn lead(
    run: Run,
    listener: TcpListener,
    address: SocketAddr,
    former: Vec<Former>,
) -> Result<u8> {
    let place = run.launch.place;
    let mut roster = Roster::new(run, listener)?;
    let failure =
        || format!("cannot reach this rank at {address} (give --address with one of its host's)");
    let channel = pairs::connect(address).with_context(failure)?;
    let (mut agent, hello) = (Agent::new(run), agent::hello(run));
    // It is never joined, since a driver may hold it for ever.
    thread::Builder::new().spawn(move || agent.serve(channel, &hello))?;

    roster.gather((place.size as usize).saturating_sub(former.len()))?;
    if !former.is_empty() && 2 * roster.members.len() < place.size as usize - former.len() {
        return give_up(
            &mut roster,
            "has too few of the ranks, and may be the one cut off",
        );
    }
    let mut untested = absent(run, &roster, &former);
    let (hosts, owners) = list_ports(&mut roster);
    name_deputies(&mut roster, &hosts, place.rank);
    let layout = Layout::of(hosts);
    let mut ranks = Ranks {
        run,
        roster,
        layout: &layout,
        owners,
    };
    let evidence = survey::run(&layout, &mut ranks, run.options);
    let mut roster = ranks.roster;
    if roster.is_deposed() {
        return give_up(
            &mut roster,
            "stood still for too long, and a deputy has taken over",
        );
    }
    if roster.is_stopped {
        untested.push(Untested::of("the rest", "a signal stopped the run"));
    }
    // A reader that pauses must not start the run again.
    name_deputies(&mut roster, &[], place.rank);
    // First, since a launcher may kill all ranks once one has failed.
    let shown = super::show(&Report::of(&evidence, untested), run.json);
    roster.tell_all(&Order::Exit(*shown.as_ref().unwrap_or(&exit::UNUSABLE)));
    shown
}

fn give_up(roster: &mut Roster, why: &str) -> Result<u8> {
    roster.tell_all(&Order::Leave(why.into()));
    status(format!("no result here: this rank led the run, but {why}"));
    Ok(exit::INCONCLUSIVE)
}

/// The ranks that are not there, with their hosts where those are known.
fn absent(run: Run, roster: &Roster, former: &[Former]) -> Vec<Untested> {
    let mut ranks = BTreeSet::from_iter(0..run.launch.place.size);
    let mut nodes = BTreeMap::from_iter(run.launch.nodes.iter().enumerate());
    for (rank, member) in &roster.members {
        ranks.remove(rank);
        member.hello.node.and_then(|node| nodes.remove(&node));
    }
    let mut all = Vec::new();
    for leader in former.iter().filter(|it| ranks.remove(&it.rank)) {
        nodes.retain(|_, name| **name != leader.host);
        let hosts = Vec::from_iter((!leader.host.is_empty()).then(|| leader.host.clone()));
        let why = "it was to lead the run, and was lost";
        all.push(Untested::of_ranks(vec![leader.rank], hosts, why));
    }
    if !ranks.is_empty() {
        let why = format!(
            "did not come within {}",
            words::seconds(run.settings.peer_timeout)
        );
        let hosts = nodes.into_values().cloned().collect();
        all.push(Untested::of_ranks(ranks.into_iter().collect(), hosts, &why));
    }
    all
}

/// The rank that tries each port, by its host's number, its device and its own number.
type Owners = HashMap<(usize, String, u8), u32>;

/// A host has the ports of all its ranks. Each goes to the first that may run next to it, or else to the first.
fn list_ports(roster: &mut Roster) -> (Vec<Host>, Owners) {
    let everyone = Vec::from_iter(roster.members.keys().map(|rank| (*rank, Order::ListPorts)));
    let mut replies = roster.ask(everyone);
    let (mut hosts, mut numbers, mut offers) = (Vec::new(), HashMap::new(), Vec::new());
    for (&rank, member) in &roster.members {
        let key = (&member.hello.host, &member.hello.boot);
        let number = *numbers.entry(key).or_insert_with(|| {
            hosts.push(Host {
                name: member.hello.host.clone(),
                ..Host::default()
            });
            hosts.len() - 1
        });
        hosts[number].ranks.push(rank);
        match replies.remove(&rank) {
            Some(Reply::Ports(all)) => offers.extend(all.into_iter().map(|it| (number, rank, it))),
            Some(Reply::Unable(why)) => hosts[number].trouble = Some(why),
            _ => {
                hosts[number].trouble = member.lost.as_ref().map(|how| format!("rank {rank} {how}"))
            }
        }
    }
    offers.sort_by_key(|(_, _, offer)| !offer.is_near);
    let mut owners = Owners::new();
    for (host, rank, Offer { port, .. }) in offers {
        let key = (host, port.device.clone(), port.number);
        owners.entry(key).or_insert_with(|| {
            hosts[host].ports.push(port);
            rank
        });
    }
    (hosts, owners)
}

/// They are on other hosts than this rank, which may die with its host.
fn name_deputies(roster: &mut Roster, hosts: &[Host], own: u32) {
    let others = hosts
        .iter()
        .filter(|it| !it.ranks.contains(&own) && it.trouble.is_none());
    let replies = roster.ask(
        others
            .take(DEPUTIES)
            .map(|it| (it.ranks[0], Order::StandBy)),
    );
    let deputies = replies.into_iter().filter_map(|(rank, reply)| match reply {
        Reply::StandingBy(address) => Some((rank, address)),
        _ => None,
    });
    roster.tell_all(&Order::Deputies {
        leader: Former {
            rank: own,
            host: host::identity().0,
        },
        deputies: deputies.collect(),
    });
}

struct Ranks<'a> {
    run: Run<'a>,
    roster: Roster<'a>,
    layout: &'a Layout,
    owners: Owners,
}

impl Ranks<'_> {
    fn owner(&self, port: usize) -> u32 {
        let it = &self.layout.ports[port];
        self.owners[&(it.host, it.port.device.clone(), it.port.number)]
    }
}

impl Cluster for Ranks<'_> {
    /// All pairs take each step together. One that has its outcome takes no further step.
    fn try_pairs(&mut self, pairs: &[Pair]) -> Vec<Outcome> {
        let pace = self.run.pace();
        let ranks = Vec::from_iter(pairs.iter().map(|pair| pair.map(|port| self.owner(port))));
        let open = |port: usize, leads| Order::Open {
            port: self.layout.ports[port].port.clone(),
            leads,
        };
        let first = pairs.iter().map(|&[a, b]| [open(a, true), open(b, false)]);
        let mut orders = Vec::from_iter(first.enumerate());
        let mut outcomes = vec![Outcome::Void; pairs.len()];
        for _step in ["open", "connect", "run"] {
            let asked = Vec::from_iter(orders.iter().map(|(at, _)| *at));
            let each = orders
                .drain(..)
                .flat_map(|(at, two)| ranks[at].into_iter().zip(two));
            let mut replies = self.roster.ask(each);
            for at in asked {
                let [Some(one), Some(other)] = ranks[at].map(|rank| replies.remove(&rank)) else {
                    continue;
                };
                match [one, other] {
                    [Reply::Opened(a), Reply::Opened(b)] => {
                        orders.push((at, [b, a].map(|other| Order::Connect(other, pace))));
                    }
                    [Reply::Connected, Reply::Connected] => {
                        orders.push((at, [pace; 2].map(Order::Run)));
                    }
                    last => outcomes[at] = outcome(last),
                }
            }
        }
        outcomes
    }

    fn loss(&self, host: usize) -> Option<String> {
        let ranks = self.layout.hosts[host].ranks.iter();
        let mut losses =
            ranks.filter_map(|rank| Some((rank, self.roster.members[rank].lost.as_ref()?)));
        losses
            .next()
            .map(|(rank, how)| format!("rank {rank} {how}"))
    }

    fn is_stopped(&self) -> bool {
        self.roster.is_stopped
    }

    fn announce(&self, news: &str) {
        status(news);
    }
}

fn outcome(replies: [Reply; 2]) -> Outcome {
    if let [Reply::Measured(one), Reply::Measured(other)] = replies {
        return Outcome::Measured([one, other]);
    }
    let refusals = replies.each_ref().map(|reply| match reply {
        Reply::Unable(why) => Some(why.clone()),
        _ => None,
    });
    let failures = replies.into_iter().filter_map(|reply| match reply {
        Reply::Failed(failure) => Some(failure),
        _ => None,
    });
    // An end that only waited knows the least.
    let telling = failures.min_by_key(|it| (*it != Failure::WrongData, *it == Failure::TimedOut));
    telling.map_or(Outcome::Unopened(refusals), Outcome::Failed)
}
