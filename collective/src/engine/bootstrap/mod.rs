//! How the ranks find each other, over TCP.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod interface;
mod listener;
mod peer_sockets;
mod root_server;
mod wire;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

pub use listener::Listener;
use nix::poll::PollFlags;
pub use peer_sockets::{PeerSockets, connect};
use root_server::RootServer;
use wire::MARK;
pub use wire::{Channel, End, Fault, Lane, Medium, Note, is_transient, plain};

use super::wait::{self, Abort};
use crate::Error;
use crate::plan::Settings;

/// The room in a note for one address.
const ADDRESS_BYTES: usize = 64;

/// Where the ranks of one job meet, once, and the token by which they are known there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rendezvous {
    address: SocketAddr,
    token: u64,
    /// If not, it is served already.
    served_by_rank_0: bool,
}

impl Rendezvous {
    /// A new one with a random token, on the interface that the settings choose.
    ///
    /// A thread of this process, which need not be a rank, serves it until the ranks have met.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::private(interface::listen(settings, false)?.1)
    }

    /// Like [`open`](Self::open), on the caller's listener and with the token of [`at`](Self::at).
    pub fn on(listener: TcpListener, job: &str) -> Result<Self, Error> {
        Self::serve(listener, token_of(job))
    }

    /// One at which rank 0 will listen when it joins. The others try until it does.
    ///
    /// `job` is any text that all ranks know, and that tells them from another job's.
    pub fn at(address: SocketAddr, job: &str) -> Self {
        Self {
            address,
            token: token_of(job),
            served_by_rank_0: true,
        }
    }

    pub(super) fn private(listener: TcpListener) -> Result<Self, Error> {
        Self::serve(listener, random()?)
    }

    fn serve(listener: TcpListener, token: u64) -> Result<Self, Error> {
        let address = listener
            .local_addr()
            .map_err(Error::system("listen for the ranks"))?;
        RootServer::start(listener, token, None, Abort::default())?;
        Ok(Self {
            address,
            token,
            served_by_rank_0: false,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The form in which it travels to the other ranks, as long as an `ncclUniqueId`.
    pub fn to_bytes(&self) -> [u8; 128] {
        let (served, address) = ([self.served_by_rank_0.into()], self.address.to_string());
        let fields: [&[u8]; _] = [
            &MARK,
            &self.token.to_be_bytes(),
            &served,
            address.as_bytes(),
        ];
        let used = fields.concat();
        std::array::from_fn(|index| used.get(index).copied().unwrap_or(0))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self, Error> {
        let read = || {
            let (token, rest) = bytes.strip_prefix(&MARK)?.split_first_chunk()?;
            let address = str::from_utf8(&rest[1..]).ok()?.trim_end_matches('\0');
            Some(Self {
                address: address.parse().ok()?,
                token: u64::from_be_bytes(*token),
                served_by_rank_0: rest[0] != 0,
            })
        };
        read().ok_or_else(|| {
            Error::Usage("the unique id is not this engine's; pass on all 128 bytes".to_owned())
        })
    }

    /// Returns when all ranks have come.
    pub(super) fn meet(
        self,
        rank: usize,
        size: usize,
        settings: &Settings,
        abort: &Abort,
    ) -> Result<PeerSockets, Error> {
        if rank >= size {
            return Err(Error::Usage(format!(
                "there is no rank {rank} in a job of {size}"
            )));
        }
        let (name, listener) = interface::listen(settings, is_localhost(self.address.ip()))?;
        let failure = Error::system("listen for the other ranks");
        let address = listener.local_addr().map_err(&failure)?;
        let listener = Listener::new(listener).map_err(failure)?;

        let stop = Abort::default();
        let root_server = (rank == 0 && self.served_by_rank_0)
            .then(|| RootServer::start(self.bind()?, self.token, Some(size), stop.clone()))
            .transpose()?;
        let table = self
            .call(settings.peer_timeout, abort)
            .and_then(|mut channel| {
                let token = self.token;
                channel.limit = channel
                    .limit
                    .saturating_add(size.saturating_mul(ADDRESS_BYTES));
                channel.send(&Note::Register {
                    token,
                    rank,
                    size,
                    address,
                });
                self.await_table(&mut channel, size, settings.peer_timeout, abort)
                    .inspect_err(|error| channel.send(&Note::Blame(Fault::of(error, rank, rank))))
            });
        if let Some(root_server) = root_server {
            if table.is_err() {
                stop.abort();
            }
            // The others must have the table, or the reason, before this process may exit.
            let _ = root_server.join();
        }
        let (key, addresses) = table?;
        let interface = (name, address.ip());
        Ok(PeerSockets {
            rank,
            interface,
            listener,
            key,
            addresses,
            early: HashMap::new(),
        })
    }

    fn bind(&self) -> Result<TcpListener, Error> {
        listen_at(self.address)
            .map_err(|cause| self.failure(&format!("cannot be opened: {cause}; try another port")))
    }

    fn call(&self, timeout: Duration, abort: &Abort) -> Result<Channel, Error> {
        let start = Instant::now();
        loop {
            abort.check()?;
            let (address, cause) = match connect(self.address) {
                Ok(channel) => return Ok(channel),
                Err(cause) => (self.address, cause),
            };
            let late = start.elapsed() >= timeout;
            if self.served_by_rank_0 && late {
                return Err(Error::Unreachable {
                    peer: 0,
                    address,
                    cause,
                });
            }
            if !self.served_by_rank_0 && (late || cause.kind() == ErrorKind::ConnectionRefused) {
                return Err(self.failure(&format!(
                    "cannot be reached: {cause}; check that its creator still runs, that it was \
                     not used before, and NCCL_SOCKET_IFNAME"
                )));
            }
            wait::for_sockets([]);
        }
    }

    fn await_table(
        &self,
        channel: &mut Channel,
        size: usize,
        timeout: Duration,
        abort: &Abort,
    ) -> Result<(u64, Vec<SocketAddr>), Error> {
        let (start, mut missing) = (Instant::now(), None);
        let stranger = || self.failure("does not speak this engine's protocol; check the address");
        while start.elapsed() < timeout {
            abort.check()?;
            match channel.receive() {
                Some(Note::Table { key, addresses }) if addresses.len() == size => {
                    return Ok((key, addresses));
                }
                Some(Note::Missing(rank)) => missing = Some(rank),
                Some(Note::Blame(fault)) => return Err(fault.into()),
                Some(Note::Refused(why)) => {
                    return Err(self.failure(&format!("refused this rank: {}", plain(&why))));
                }
                Some(_) => return Err(stranger()),
                None if !channel.closed => {
                    wait::for_sockets([(channel.as_fd(), PollFlags::POLLIN)])
                }
                None if channel.garbled => return Err(stranger()),
                None if self.served_by_rank_0 && missing.is_some() => {
                    return Err(Error::PeerLost { peer: 0 });
                }
                None => {
                    return Err(self.failure(
                        "closed the connection; check the address, and that its creator still runs",
                    ));
                }
            }
        }
        Err(match missing {
            Some(peer) => Error::Timeout {
                peer,
                waited: timeout,
            },
            None => self.failure(&format!(
                "did not answer within {timeout:?}; check the address"
            )),
        })
    }

    fn failure(&self, what: &str) -> Error {
        Error::Rendezvous(format!("the rendezvous at {} {what}", self.address))
    }
}

/// Other loopback addresses are what a host's own name may resolve to, there alone.
pub fn is_localhost(ip: IpAddr) -> bool {
    ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

/// Listens on all interfaces, since other hosts may know this one by another address.
pub fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let ip = match address.ip() {
        ip if is_localhost(ip) => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    TcpListener::bind((ip, address.port()))
}

/// FNV-1a, which is the same in every build.
fn token_of(job: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    job.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}

pub fn random() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .map_err(Error::system("read /dev/urandom"))?;
    Ok(u64::from_ne_bytes(bytes))
}
