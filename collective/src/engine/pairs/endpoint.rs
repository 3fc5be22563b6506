//! One end of a trial: opened, connected and run, each when the other end has come as far.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use serde::{Deserialize, Serialize};

use super::Port;
use super::trial::{self, Duplex, Failure, Measurement, Pace};
use crate::Error;
use crate::engine::bootstrap::{self, End, Lane, Listener, Medium, Note, interface};
use crate::engine::path::Path;
use crate::engine::rdma::{Card, Connection, Device};
use crate::engine::tcp::{self, Stream};
use crate::engine::wait;
use crate::plan::{SLOT_BYTES, Settings};

/// The device then gives up on a dead link after 4 s, where NCCL's default takes 34.
const LONGEST_ACK_TIMEOUT: u8 = 17;

/// What one end must know of the other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Address {
    /// The queue pair that sends, and the one that receives.
    Verbs([Card; 2]),
    /// A listener, and the key to give there.
    Tcp(SocketAddr, u64),
}

/// Dropping it closes its connections.
pub struct Endpoint {
    kind: Kind,
    leads: bool,
}

enum Kind {
    Verbs(Box<QueuePairs>),
    Listening(Listener, u64),
    Connected(Box<[Stream; 2]>),
}

struct QueuePairs {
    ways: [Connection; 2],
    device: Device,
}

impl Endpoint {
    /// An error is this end's own. Of two ends, just one `leads`.
    pub fn open(
        port: &Port,
        leads: bool,
        settings: &Settings,
        loopback: bool,
    ) -> Result<(Self, Address), Error> {
        if port.medium == Medium::Tcp {
            let (listener, key) = (
                interface::listen(settings, loopback)?.1,
                bootstrap::random()?,
            );
            let failure = Error::system("listen for the partner");
            let address = listener.local_addr().map_err(&failure)?;
            let kind = Kind::Listening(Listener::new(listener).map_err(failure)?, key);
            return Ok((Self { kind, leads }, Address::Tcp(address, key)));
        }
        let mut settings = settings.only_port(&port.device, port.number);
        settings.timeout = match settings.timeout {
            // That is for ever.
            0 => LONGEST_ACK_TIMEOUT,
            timeout => timeout.min(LONGEST_ACK_TIMEOUT),
        };
        let device = Device::open(&settings)?;
        let mut ways = [true, false].map(|sends| {
            Connection::new(End {
                peer: 0,
                lane: Lane::Direct,
                sends,
            })
        });
        let cards = [ways[0].create(&device)?, ways[1].create(&device)?];
        let kind = Kind::Verbs(Box::new(QueuePairs { ways, device }));
        Ok((Self { kind, leads }, Address::Verbs(cards)))
    }

    /// Connects to the other end, which is open.
    pub fn connect(&mut self, other: &Address, pace: Pace) -> Result<(), Failure> {
        let start = Instant::now();
        let channel = match (&mut self.kind, other) {
            (Kind::Verbs(pairs), &Address::Verbs([sending, receiving])) => {
                pairs.ways[0].connect(&pairs.device, receiving)?;
                return Ok(pairs.ways[1].connect(&pairs.device, sending)?);
            }
            (Kind::Listening(..), &Address::Tcp(address, key)) if self.leads => loop {
                match bootstrap::connect::<Note>(address) {
                    Ok(mut channel) => {
                        let end = End::default();
                        channel.send(&Note::Dial { key, end });
                        break channel;
                    }
                    Err(it) if it.kind() == ErrorKind::TimedOut && start.elapsed() < pace.limit => {
                    }
                    Err(it) => return Err(Failure::Dead(format!("cannot connect: {it}"))),
                }
            },
            (Kind::Listening(listener, own), Address::Tcp(..)) => loop {
                let is_partner = |it: &Note| matches!(it, Note::Dial { key, .. } if key == own);
                let mut callers = listener.greetings()?.into_iter();
                if let Some((_, channel)) = callers.find(|(note, _)| is_partner(note)) {
                    break channel;
                }
                pace.check(start)?;
                wait::for_input(listener.sockets());
            },
            _ => return Err(Failure::Dead("the ends differ in their transport".into())),
        };
        let socket = channel.into_socket();
        let twin = socket.try_clone().map_err(Error::system("copy a socket"))?;
        self.kind = Kind::Connected(Box::new([socket, twin].map(Stream::new)));
        Ok(())
    }

    /// Measures what this end sends, and checks what it receives. The other end is connected.
    pub fn run(&mut self, pace: Pace) -> Result<Measurement, Failure> {
        match &mut self.kind {
            Kind::Verbs(pairs) => trial::run(&mut pairs.ways, self.leads, pace),
            Kind::Connected(streams) => trial::run(&mut **streams, self.leads, pace),
            Kind::Listening(..) => Err(Failure::Dead("it was never connected".into())),
        }
    }
}

impl Duplex for [Connection; 2] {
    const MESSAGE_BYTES: usize = SLOT_BYTES;

    fn way(&mut self, sends: bool) -> &mut dyn Path {
        &mut self[usize::from(!sends)]
    }

    fn pause(&mut self, _: bool, waited: Duration) -> Result<(), Error> {
        // A request that has failed shows only on its own queue.
        self.iter_mut().try_for_each(|way| way.flush().map(drop))?;
        wait::pause(waited);
        Ok(())
    }
}

impl Duplex for [Stream; 2] {
    const MESSAGE_BYTES: usize = tcp::MESSAGE_BYTES;

    fn way(&mut self, sends: bool) -> &mut dyn Path {
        &mut self[usize::from(!sends)]
    }

    fn pause(&mut self, sends: bool, _: Duration) -> Result<(), Error> {
        let event = match sends {
            true => PollFlags::POLLOUT,
            false => PollFlags::POLLIN,
        };
        wait::for_sockets([(self[0].socket.as_fd(), event)]);
        Ok(())
    }
}
