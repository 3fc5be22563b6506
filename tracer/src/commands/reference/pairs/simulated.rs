//! A made-up cluster, for the benchmark and the unit tests. All but its trials is the real code.

use std::collections::HashSet;

use ibtrace_collective::pairs::{Failure, Measurement, Medium, Port};

use super::{
    Options,
    evidence::Outcome,
    rails::{Host, Layout, Pair},
    report::Report,
    survey::{self, Cluster},
};

/// A trial that is to be made.
pub struct Attempt {
    pub hosts: [usize; 2],
    pub rail: usize,
    /// From 0.
    #[cfg_attr(
        not(test),
        expect(dead_code, reason = "only tests have faults that come and go")
    )]
    pub round: usize,
    /// Evenly spread from 0 to 1.
    pub chance: f64,
}

pub struct Simulated {
    pub hosts: Vec<Host>,
    pub network: Box<dyn Fn(&Attempt) -> Outcome>,
    /// A host that is lost from this round on.
    pub doomed: Option<(usize, usize)>,
}

pub fn port(device: &str) -> Port {
    Port {
        device: device.into(),
        number: 1,
        medium: Medium::InfiniBand,
        down: None,
        rate: 400.0,
        subnet: None,
        slot: None,
        cpus: None,
    }
}

pub fn at_rate(bandwidth: f64) -> Outcome {
    let measurement = Measurement {
        bandwidth,
        latency: 2.0,
        spread: 1.0,
        starved: 0.0,
    };
    Outcome::Measured([measurement; 2])
}

pub fn dead() -> Outcome {
    Outcome::Failed(Failure::Dead("transport retry counter exceeded".into()))
}

impl Simulated {
    pub fn new(
        hosts: usize,
        rails: usize,
        network: impl Fn(&Attempt) -> Outcome + 'static,
    ) -> Self {
        let host = |number| Host {
            name: format!("sim{number}"),
            ports: Vec::from_iter((0..rails).map(|rail| port(&format!("mlx5_{rail}")))),
            ..Host::default()
        };
        Self {
            hosts: (0..hosts).map(host).collect(),
            network: Box::new(network),
            doomed: None,
        }
    }

    /// Eight rails. Of each hundred hosts, the fourth has a slow port and the eighth a dead one.
    /// One trial in fifty is slow by chance, and the second host dies.
    pub fn faulty(hosts: usize) -> Self {
        let network = |it: &Attempt| {
            let has = |nth| (it.hosts.iter()).any(|host| host % 100 == nth && host % 8 == it.rail);
            match it.chance {
                _ if has(7) => dead(),
                _ if has(3) => at_rate(24.0),
                ..0.02 => at_rate(20.0),
                chance => at_rate(46.0 + 2.0 * chance),
            }
        };
        Self {
            doomed: Some((1, 5)),
            ..Self::new(hosts, 8, network)
        }
    }

    pub fn report(mut self, options: &Options) -> Report {
        let layout = Layout::of(std::mem::take(&mut self.hosts));
        let mut running = Running {
            cluster: self,
            layout: &layout,
            round: 0,
            random: 0x2545_f491_4f6c_dd1d,
        };
        Report::of(&survey::run(&layout, &mut running, options), Vec::new())
    }
}

struct Running<'a> {
    cluster: Simulated,
    layout: &'a Layout,
    round: usize,
    random: u64,
}

impl Cluster for Running<'_> {
    fn try_pairs(&mut self, pairs: &[Pair]) -> Vec<Outcome> {
        let mut busy = HashSet::new();
        self.round += 1;
        let outcome = |pair: &Pair| {
            let hosts = pair.map(|port| self.layout.ports[port].host);
            assert!(
                hosts.iter().all(|host| busy.insert(*host)),
                "pairs are disjoint"
            );
            if hosts.iter().any(|host| self.loss(*host).is_some()) {
                return Outcome::Void;
            }
            self.random = self
                .random
                .wrapping_mul(0x5851_f42d_4c95_7f2d)
                .wrapping_add(1);
            (self.cluster.network)(&Attempt {
                hosts,
                rail: self.layout.ports[pair[0]].rail,
                round: self.round - 1,
                chance: (self.random >> 11) as f64 / (1_u64 << 53) as f64,
            })
        };
        pairs.iter().map(outcome).collect()
    }

    fn loss(&self, host: usize) -> Option<String> {
        let is_lost = |(doomed, round)| doomed == host && self.round > round;
        self.cluster
            .doomed
            .is_some_and(is_lost)
            .then(|| "its rank left the run".into())
    }
}
