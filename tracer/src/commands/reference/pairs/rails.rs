//! Which ports of different hosts belong together. A rail has at most one port of each host.

use std::{cmp::Reverse, collections::HashMap, hash::Hash, net::IpAddr};

use ibtrace_collective::pairs::{Medium, Port};

/// Two places in [`Layout::ports`].
pub type Pair = [usize; 2];

#[derive(Default)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<u32>,
    /// They move to [`Layout::ports`].
    pub ports: Vec<Port>,
    /// Why some or all of its ports are not known.
    pub trouble: Option<String>,
}

pub struct Placed {
    pub port: Port,
    pub host: usize,
    pub rail: usize,
    /// Whether it could as well belong to another rail.
    pub is_guess: bool,
}

pub struct Layout {
    pub hosts: Vec<Host>,
    pub ports: Vec<Placed>,
    /// The ports of each rail, by host. None is empty.
    pub rails: Vec<Vec<usize>>,
}

/// The value that occurs most often; of several, the first.
pub fn commonest<T: Hash + Eq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut counts = HashMap::new();
    for (place, value) in values.into_iter().enumerate() {
        counts.entry(value).or_insert((0, Reverse(place))).0 += 1;
    }
    let most = counts.into_iter().max_by_key(|(_, count)| *count);
    most.map(|(value, _)| value)
}

fn names(ports: &[Port]) -> Vec<(&str, u8)> {
    ports.iter().map(|it| (&it.device[..], it.number)).collect()
}

impl Layout {
    pub fn of(mut hosts: Vec<Host>) -> Self {
        let is_rdma = |port: &Port| port.medium != Medium::Tcp;
        let has_rdma = hosts.iter().flat_map(|it| &it.ports).any(is_rdma);
        for host in &mut hosts {
            host.ports.retain(|port| is_rdma(port) == has_rdma);
            let key = |it: &Port| (it.device.len(), it.device.clone(), it.number);
            host.ports.sort_by_key(key);
        }
        // The usual hosts found the rails, and the others are matched with them.
        let mut order = Vec::from_iter(0..hosts.len());
        order.sort_by_key(|&at| Reverse(hosts[at].ports.len()));
        let usual = commonest(order.iter().map(|&at| names(&hosts[at].ports)));
        order.sort_by_key(|&at| Some(names(&hosts[at].ports)) != usual);

        let (mut matcher, mut ports) = (Matcher::default(), Vec::new());
        for host in order {
            let own = std::mem::take(&mut hosts[host].ports);
            let places = matcher.place(&own);
            ports.extend(
                own.into_iter()
                    .zip(places)
                    .map(|(port, (rail, is_guess))| Placed {
                        port,
                        host,
                        rail,
                        is_guess,
                    }),
            );
        }
        ports.sort_by_key(|it| (it.host, it.rail));
        let mut rails = vec![Vec::new(); matcher.founders.len()];
        for (place, port) in ports.iter().enumerate() {
            rails[port.rail].push(place);
        }
        Self {
            hosts,
            ports,
            rails,
        }
    }

    pub fn host_of(&self, port: usize) -> &Host {
        &self.hosts[self.ports[port].host]
    }

    /// `node01 mlx5_0:1`, or for TCP `node01 eth0`.
    pub fn name(&self, port: usize) -> String {
        let (host, it) = (&self.host_of(port).name, &self.ports[port].port);
        match it.medium {
            Medium::Tcp => format!("{host} {}", it.device),
            _ => format!("{host} {}:{}", it.device, it.number),
        }
    }

    /// What a rail speaks, and the rate that most of its active ports state.
    pub fn class(&self, rail: usize) -> (Medium, f64) {
        let ports = || self.rails[rail].iter().map(|&at| &self.ports[at].port);
        let rates = ports()
            .filter(|it| it.down.is_none())
            .map(|it| it.rate.to_bits());
        let rate = commonest(rates).map_or(0.0, f64::from_bits);
        (self.ports[self.rails[rail][0]].port.medium, rate)
    }
}

/// Whether a port belongs to the rail with this number and this first port.
type Clue<'a> = &'a dyn Fn(&Port, usize, &Port) -> bool;

#[derive(Default)]
struct Matcher {
    /// The first port of each rail.
    founders: Vec<Port>,
    /// The rail of each subnet; none, if a host has several ports on it.
    subnets: HashMap<IpAddr, Option<usize>>,
}

impl Matcher {
    /// The rail of each of a host's ports, and whether that is a guess.
    fn place(&mut self, ports: &[Port]) -> Vec<(usize, bool)> {
        for (at, port) in ports.iter().enumerate() {
            if ports[..at].iter().any(|it| it.subnet == port.subnet) {
                self.subnets.extend(port.subnet.map(|it| (it, None)));
            }
        }
        let same_slot =
            |a: &Port, b: &Port| a.slot.is_some() && (&a.slot, a.number) == (&b.slot, b.number);
        // Names shift when a device is missing. Slots do not, but mean nothing in another model.
        let is_same_model = (ports.iter()).all(|a| self.founders.iter().any(|b| same_slot(a, b)));
        let subnet = |port: &Port| *self.subnets.get(&port.subnet?)?;
        let clues: [Clue; _] = [
            &|port, rail, _| subnet(port) == Some(rail),
            &|port, _, first| is_same_model && same_slot(port, first),
            &|port, _, first| (&port.device, port.number) == (&first.device, first.number),
            &|port, _, first| {
                port.rate == first.rate && port.down.is_some() == first.down.is_some()
            },
            &|_, _, _| true,
        ];
        const BY_ORDER: usize = 3;
        let mut places = vec![None; ports.len()];
        let mut is_taken = vec![false; self.founders.len()];
        let is_uneven = ports.len() != self.founders.len();
        for (strength, clue) in clues.into_iter().enumerate() {
            // With as many ports as rails, the order alone is the better guide.
            if strength == BY_ORDER && !is_uneven {
                continue;
            }
            for (port, place) in ports.iter().zip(&mut places).filter(|it| it.1.is_none()) {
                let fits = |(rail, first): &(usize, &Port)| {
                    !is_taken[*rail] && first.medium == port.medium && clue(port, *rail, first)
                };
                if let Some((rail, _)) = self.founders.iter().enumerate().find(fits) {
                    is_taken[rail] = true;
                    *place = Some((rail, strength >= BY_ORDER && is_uneven));
                }
            }
        }
        let settle = |(port, place): (&Port, Option<(usize, bool)>)| {
            let (rail, is_guess) = place.unwrap_or_else(|| {
                self.founders.push(port.clone());
                (self.founders.len() - 1, false)
            });
            if let Some(subnet) = port.subnet.filter(|_| !is_guess) {
                self.subnets.entry(subnet).or_insert(Some(rail));
            }
            (rail, is_guess)
        };
        ports.iter().zip(places).map(settle).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::simulated::port, *};

    /// A port is `DEVICE`, then perhaps `@SLOT` or `/SUBNET`. Gives the devices of each rail.
    fn rails(hosts: &[&str]) -> Vec<String> {
        let read = |word: &str| Port {
            slot: word.split_once('@').map(|it| it.1.into()),
            subnet: (word.split_once('/')).map(|it| [10, 0, it.1.parse().unwrap(), 0].into()),
            medium: if word == "eth0" {
                Medium::Tcp
            } else {
                Medium::Roce
            },
            ..port(word.split(['@', '/']).next().unwrap())
        };
        let host = |words: &&str| Host {
            ports: words.split(' ').map(read).collect(),
            ..Host::default()
        };
        let layout = Layout::of(hosts.iter().map(host).collect());
        let device = |at: &usize| {
            let it = &layout.ports[*at];
            it.port.device.clone() + if it.is_guess { "?" } else { "" }
        };
        let line = |rail: &Vec<usize>| Vec::from_iter(rail.iter().map(device)).join(" ");
        layout.rails.iter().map(line).collect()
    }

    #[test]
    fn subnets_outrank_slots_and_those_names() {
        assert_eq!(rails(&["a/1 b/2", "a/2 b/1"]), ["a b", "b a"]);
        assert_eq!(rails(&["a@1 b@3", "a@1 b@2 c@3"]), ["a a", "b", "b c"]);
        assert_eq!(rails(&["a@1 b@2", "a@2 b@7"]), ["a a", "b b"]);
    }

    #[test]
    fn a_shared_or_routed_subnet_says_nothing() {
        assert_eq!(rails(&["a/1 b/1", "b/1"]), ["a", "b b"]);
        assert_eq!(rails(&["a/1 b/2", "a/3 b/4"]), ["a a", "b b"]);
    }

    #[test]
    fn other_names_go_by_their_order() {
        assert_eq!(rails(&["m2 m10", "x y"]), ["m2 x", "m10 y"]);
        assert_eq!(
            rails(&["x", "a b", "a b c", "a b"]),
            ["x? a a a", "b b b", "c"]
        );
    }

    #[test]
    fn tcp_is_tried_only_where_no_host_has_rdma() {
        assert_eq!(rails(&["eth0", "a", "a"]), ["a a"]);
        assert_eq!(rails(&["eth0", "eth0"]), ["eth0 eth0"]);
    }
}
