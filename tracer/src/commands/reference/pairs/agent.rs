//! A rank's part in the trials: it does what the leader says, one order at a time.

use std::{
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use ibtrace_collective::{
    pairs::{self, Channel, Endpoint, Failure, Port},
    plan::Settings,
};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::{
    Run,
    protocol::{Former, Hello, LONGEST_NOTE, Offer, Order, Reply},
};
use crate::host;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub enum Ending {
    Exit(u8),
    Dismissed(String),
    /// What became of the leader.
    Orphaned(&'static str),
}

pub struct Agent {
    settings: Settings,
    patience: Duration,
    /// Those on which the rank was started.
    cpus: CpuSet,
    endpoint: Option<Endpoint>,
    pub standby: Option<TcpListener>,
    /// The leader and its deputies, once it has named them.
    pub deputies: Option<(Former, Vec<(u32, SocketAddr)>)>,
}

pub fn hello(run: Run) -> Reply {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    Reply::Hello(Hello {
        job: run.launch.job.clone(),
        size: run.launch.place.size,
        rank: run.launch.place.rank,
        host: host::identity().0,
        boot: boot.unwrap_or_default(),
        node: run.launch.node,
    })
}

impl Agent {
    pub fn new(run: Run) -> Self {
        Self {
            settings: run.settings.clone(),
            patience: run.patience(),
            cpus: sched_getaffinity(THIS_THREAD).unwrap_or_default(),
            endpoint: None,
            standby: None,
            deputies: None,
        }
    }

    pub fn serve(&mut self, mut leader: Channel<Order>, hello: &Reply) -> Ending {
        leader.limit = LONGEST_NOTE;
        leader.send(hello);
        let (Ok(mut own), Ok(theirs)) = (leader.socket().local_addr(), leader.socket().peer_addr())
        else {
            return Ending::Orphaned("cannot be reached");
        };
        own.set_port(0);
        let (loopback, mut heard) = (pairs::is_localhost(theirs.ip()), Instant::now());
        loop {
            let Some(order) = leader.receive() else {
                if leader.closed {
                    return Ending::Orphaned("has closed the connection");
                }
                if heard.elapsed() > self.patience {
                    leader.send(&Reply::Deserted);
                    return Ending::Orphaned("does not answer");
                }
                pairs::for_input([leader.as_fd()]);
                continue;
            };
            match order {
                Order::Beat => {}
                Order::Deputies { leader, deputies } => self.deputies = Some((leader, deputies)),
                Order::Leave(why) => return Ending::Dismissed(why),
                Order::Exit(code) => return Ending::Exit(code),
                Order::ListPorts => leader.send(&self.offers(loopback)),
                Order::StandBy => leader.send(&self.stand_by(own)),
                Order::Open { port, leads } => leader.send(&self.open(&port, leads, loopback)),
                Order::Connect(other, pace) => {
                    leader
                        .send(&self.work(|it| it.connect(&other, pace).map(|()| Reply::Connected)));
                }
                Order::Run(pace) => leader.send(&self.work(|it| it.run(pace).map(Reply::Measured))),
            }
            heard = Instant::now();
        }
    }

    fn offers(&self, loopback: bool) -> Reply {
        let offer = |port| Offer {
            is_near: near(&self.cpus, &port).is_some(),
            port,
        };
        match pairs::ports(&self.settings, loopback) {
            Ok(ports) => Reply::Ports(ports.into_iter().map(offer).collect()),
            Err(error) => Reply::Unable(error.to_string()),
        }
    }

    fn stand_by(&mut self, address: SocketAddr) -> Reply {
        let bound = TcpListener::bind(address).and_then(|it| self.standby.insert(it).local_addr());
        bound.map_or_else(|error| Reply::Unable(error.to_string()), Reply::StandingBy)
    }

    /// The last endpoint has lasted until now, since its partner may have needed it after its run.
    fn open(&mut self, port: &Port, leads: bool, loopback: bool) -> Reply {
        self.endpoint = None;
        // The buffers then lie in the memory next to the port, on every host alike.
        let _ = sched_setaffinity(THIS_THREAD, &near(&self.cpus, port).unwrap_or(self.cpus));
        match Endpoint::open(port, leads, &self.settings, loopback) {
            Ok((endpoint, address)) => {
                self.endpoint = Some(endpoint);
                Reply::Opened(address)
            }
            Err(error) => Reply::Unable(error.to_string()),
        }
    }

    fn work(&mut self, step: impl FnOnce(&mut Endpoint) -> Result<Reply, Failure>) -> Reply {
        match &mut self.endpoint {
            Some(endpoint) => step(endpoint).unwrap_or_else(Reply::Failed),
            None => Reply::Unable("no port is open".into()),
        }
    }
}

/// Those of the `allowed` CPUs that are next to a port, if any are.
fn near(allowed: &CpuSet, port: &Port) -> Option<CpuSet> {
    let mut near = CpuSet::new();
    for range in port.cpus.as_ref()?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let cpus = first.parse().ok()?..=CpuSet::count().min(last.parse().ok()?);
        for cpu in cpus.filter(|cpu| allowed.is_set(*cpu) == Ok(true)) {
            near.set(cpu).ok()?;
        }
    }
    (near != CpuSet::new()).then_some(near)
}

#[cfg(test)]
mod tests {
    use super::{super::simulated::port, *};

    #[test]
    fn a_rank_stays_within_the_cpus_that_it_was_given() {
        let set = |cpus: &[usize]| {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|cpu| set.set(*cpu).unwrap());
            set
        };
        let beside = |list: &str| {
            let cpus = Some(list.into());
            near(&set(&[1, 2, 5, 8]), &Port { cpus, ..port("a") })
        };
        assert_eq!(beside("2-4,8"), Some(set(&[2, 8])));
        assert_eq!([beside("3-4"), beside("")], [None; 2]);
    }
}
