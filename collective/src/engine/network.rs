//! All the links of one rank, and the one loop in which it waits for them.

use std::time::{Duration, Instant};

use super::bootstrap::{End, Fault, Lane, Note, PeerSockets};
use super::fabric::Fabric;
use super::link::Link;
use super::wait::{self, Abort};
use super::{made, rdma};
use crate::Error;
use crate::plan::Settings;

/// The places of the ring's two links.
pub const NEXT: usize = 0;
pub const PREVIOUS: usize = 1;

/// How long a wait polls before it sleeps. Waking costs more than most messages take.
const SPIN: Duration = Duration::from_micros(200);

pub struct Network {
    pub rank: usize,
    pub size: usize,
    pub links: Vec<Link>,
    peer_sockets: PeerSockets,
    /// Chosen once the ring's sockets are there, so that the other ranks hear of a failure.
    pub fabric: Option<Fabric>,
    timeout: Duration,
    abort: Abort,
}

impl Network {
    pub fn new(peer_sockets: PeerSockets, timeout: Duration, abort: Abort) -> Self {
        let (rank, size) = (peer_sockets.rank, peer_sockets.size());
        let ring = [((rank + 1) % size, true), ((rank + size - 1) % size, false)];
        let link = |(peer, sends)| {
            Link::new(End {
                peer,
                lane: Lane::Ring,
                sends,
            })
        };
        Self {
            rank,
            size,
            links: ring.map(link).into(),
            peer_sockets,
            fabric: None,
            timeout,
            abort,
        }
    }

    /// Returns when every rank has connected to both its neighbours.
    pub fn connect_ring(&mut self, settings: &Settings) -> Result<(), Error> {
        self.drive(|network| {
            let Self {
                links,
                peer_sockets,
                ..
            } = network;
            Ok(links[NEXT].attach(peer_sockets)? & links[PREVIOUS].attach(peer_sockets)?)
        })?;
        let mut settings = settings.clone();
        (settings.local_rank).get_or_insert(self.peer_sockets.local_rank());
        self.fabric = Some(Fabric::choose(&settings, &self.peer_sockets.interface)?);
        self.drive(|network| Ok(network.is_up(NEXT)? & network.is_up(PREVIOUS)?))?;
        // One lap shows rank 0 that all are ready, and another tells them.
        for _ in 0..2 {
            if self.rank == 0 {
                self.links[NEXT].tell(&Note::Ready);
            }
            self.drive(|network| Ok(network.links[PREVIOUS].note()?.is_some()))?;
            if self.rank != 0 {
                self.links[NEXT].tell(&Note::Ready);
            }
        }
        Ok(())
    }

    /// The place of the link for sends to `peer`, or receives from it. It is made on first use.
    pub fn direct(&mut self, peer: usize, sends: bool) -> usize {
        let end = End {
            peer,
            lane: Lane::Direct,
            sends,
        };
        let known = self.links.iter().position(|link| link.end == end);
        known.unwrap_or_else(|| {
            self.links.push(Link::new(end));
            self.links.len() - 1
        })
    }

    /// Brings a link as far up as it comes without waiting.
    pub fn is_up(&mut self, place: usize) -> Result<bool, Error> {
        let link = &mut self.links[place];
        Ok(
            link.attach(&mut self.peer_sockets)?
                && link.establish(made(&self.fabric), self.rank)?,
        )
    }

    /// Repeats `round` until it returns true. The timeout counts from when anything last moved.
    pub fn drive(
        &mut self,
        mut round: impl FnMut(&mut Self) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let (mut since, mut announced) = (Instant::now(), false);
        loop {
            self.abort.check()?;
            self.links.iter_mut().for_each(Link::begin_round);
            if round(self)? {
                return Ok(());
            }
            if self.links.iter().any(|link| link.moved) {
                (since, announced) = (Instant::now(), false);
                continue;
            }
            let waited = since.elapsed();
            if waited < SPIN {
                std::thread::yield_now();
                continue;
            }
            if !announced && waited >= self.timeout / 2 {
                self.links
                    .iter_mut()
                    .for_each(|link| link.tell(&Note::Waiting));
                announced = true;
            }
            self.watch(since, waited)?;
            let awaited = self.links.iter().filter(|link| link.is_awaited());
            match awaited.map(Link::alarm).collect::<Option<Vec<_>>>() {
                Some(sockets) => wait::for_sockets(sockets),
                None => wait::pause(waited),
            }
        }
    }

    /// Fails if an awaited peer has gone, or the time is up.
    ///
    /// A peer that says it is waiting too gets longer: its own timeout will name the right rank.
    fn watch(&mut self, since: Instant, waited: Duration) -> Result<(), Error> {
        let longer = self
            .timeout
            .saturating_add(self.timeout.clamp(SPIN, Duration::from_secs(15)));
        for link in self.links.iter_mut().filter(|link| link.is_awaited()) {
            link.watch(waited)?;
            let excused = link.peer_waited.is_some_and(|time| time >= since);
            let waited_for = if excused { longer } else { self.timeout };
            if waited >= waited_for {
                return Err(Error::Timeout {
                    peer: link.end.peer,
                    waited: waited_for,
                });
            }
        }
        Ok(())
    }

    /// Tells the peers whose fault it is that this rank leaves.
    pub fn blame(&mut self, error: &Error) {
        for link in &mut self.links {
            link.tell(&Note::Blame(Fault::of(error, self.rank, link.end.peer)));
        }
    }

    /// Performs the plan's closing steps.
    pub fn release(&mut self) -> Result<(), Error> {
        let device = self.fabric.as_mut().and_then(|fabric| fabric.device.take());
        let connections = self.links.iter_mut().filter_map(|link| link.verbs.take());
        device.map_or(Ok(()), |device| {
            rdma::release(device, connections.collect())
        })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // Either `close` has reported on this already, or an earlier error is on its way out.
        let _ = self.release();
    }
}
