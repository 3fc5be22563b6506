//! The sockets between ranks that have met.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::listener::{Listener, is_shortage};
use super::wire::{Channel, End, Note};
use crate::Error;

pub struct PeerSockets {
    pub rank: usize,
    /// The name and the address of the interface on which this rank listens.
    pub interface: (String, IpAddr),
    pub(super) listener: Listener,
    pub(super) key: u64,
    pub(super) addresses: Vec<SocketAddr>,
    /// Sockets from peers for links that this rank has not asked for yet.
    pub(super) early: HashMap<End, Channel>,
}

impl PeerSockets {
    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// How many lower ranks listen at this rank's address.
    pub fn local_rank(&self) -> usize {
        let lower = self.addresses[..self.rank].iter();
        lower.filter(|it| it.ip() == self.interface.1).count()
    }

    /// One attempt to call the peer of `end`. Nothing, if its host did not answer.
    pub fn dial(&self, end: End) -> Result<Option<Channel>, Error> {
        let (peer, address) = (end.peer, self.addresses[end.peer]);
        let mut channel = match connect(address) {
            Ok(channel) => channel,
            Err(cause) if cause.kind() == ErrorKind::TimedOut => return Ok(None),
            Err(cause) if is_shortage(&cause) => return Err(Error::system("call a rank")(cause)),
            Err(cause) => {
                return Err(Error::Unreachable {
                    peer,
                    address,
                    cause,
                });
            }
        };
        let end = End {
            peer: self.rank,
            sends: !end.sends,
            ..end
        };
        channel.send(&Note::Dial { key: self.key, end });
        Ok(Some(channel))
    }

    /// The socket that the peer of `end` has dialled, if it has.
    pub fn answer(&mut self, end: End) -> Result<Option<Channel>, Error> {
        for (note, channel) in self.listener.greetings()? {
            if let Note::Dial { key, end } = note
                && key == self.key
                && end.peer < self.size()
            {
                self.early.entry(end).or_insert(channel);
            }
        }
        Ok(self.early.remove(&end))
    }
}

/// Gives up after a second, so that the caller can mind its timeout and an abort.
pub fn connect<N: DeserializeOwned>(address: SocketAddr) -> io::Result<Channel<N>> {
    let socket = TcpStream::connect_timeout(&address, Duration::from_secs(1))?;
    // With nobody listening on a local port, the kernel may pick that very port to call from.
    if socket.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Channel::new(socket)
}
