//! The notes that ranks pass over TCP. Each is a mark, a length, and that much JSON.

use std::io::{self, ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::engine::rdma::Card;

/// Its last byte is the version of the protocol.
pub const MARK: [u8; 4] = *b"ibt2";
const HEADER: usize = MARK.len() + size_of::<u32>();
/// The longest note, other than the table of addresses.
pub(super) const LONGEST: usize = 16 << 10;

/// Collectives and sends have links of their own, so that neither waits behind the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Default)]
pub enum Lane {
    #[default]
    Ring,
    Direct,
}

/// Names a link among those of one rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Default)]
pub struct End {
    pub peer: usize,
    pub lane: Lane,
    pub sends: bool,
}

/// What a port speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    /// Sockets.
    Tcp,
    /// Verbs on InfiniBand.
    InfiniBand,
    /// Verbs on Ethernet.
    Roce,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// To the rendezvous: a rank has come, and listens at `address`.
    Register {
        token: u64,
        rank: usize,
        size: usize,
        address: SocketAddr,
    },
    /// From it: why not.
    Refused(String),
    /// From it: the first rank that has not come.
    Missing(usize),
    /// From it: where all listen, and the key by which they know each other.
    Table {
        key: u64,
        addresses: Vec<SocketAddr>,
    },
    /// To a rank's listener: this socket is for that link of yours.
    Dial {
        key: u64,
        end: End,
    },
    /// The sender's transport.
    Hello {
        medium: Medium,
        choice: String,
    },
    Card(Card),
    Ready,
    /// The sender is alive, and waits for some rank.
    Waiting,
    /// The sender leaves the job.
    Blame(Fault),
}

/// Why a job ends. It is passed on, so that every rank names the same one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Fault {
    Lost(usize),
    Silent(usize, Duration),
    Mismatch(usize, String),
}

impl Fault {
    /// What `rank` tells `listener` about its `error`.
    pub fn of(error: &Error, rank: usize, listener: usize) -> Self {
        match *error {
            Error::Mismatch { peer, ref problem } => Self::Mismatch(peer, problem.clone()),
            Error::PeerLost { peer } if peer != listener => Self::Lost(peer),
            Error::Timeout { peer, waited } if peer != listener => Self::Silent(peer, waited),
            _ => Self::Lost(rank),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Lost(peer) => Self::PeerLost { peer },
            Fault::Silent(peer, waited) => Self::Timeout { peer, waited },
            Fault::Mismatch(peer, problem) => Self::Mismatch {
                peer,
                problem: plain(&problem),
            },
        }
    }
}

/// A peer's words, made fit for one line of a message.
pub fn plain(text: &str) -> String {
    let reorders = |it| matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|it: char| it.is_control() || reorders(it), " ")
}

/// A socket that carries notes, and brings those of type `N`. No method waits.
pub struct Channel<N = Note> {
    socket: TcpStream,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// The longest note that it takes.
    pub limit: usize,
    /// No more notes will come: the other end has hung up, or has `garbled` one.
    pub closed: bool,
    /// What came was no note.
    pub garbled: bool,
    brings: PhantomData<N>,
}

impl<N: DeserializeOwned> Channel<N> {
    /// Makes the socket non-blocking.
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Self::over(socket)
    }

    /// On a socket of any family.
    pub(super) fn over(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            inbox: Vec::new(),
            outbox: Vec::new(),
            limit: LONGEST,
            closed: false,
            garbled: false,
            brings: PhantomData,
        })
    }

    /// A failure to send shows in [`Self::receive`], after whatever the other end said last.
    pub fn send(&mut self, note: &impl Serialize) {
        let body = serde_json::to_vec(note).unwrap_or_default();
        self.outbox.extend(MARK);
        self.outbox.extend((body.len() as u32).to_be_bytes());
        self.outbox.extend(body);
        self.flush();
    }

    /// Returns whether nothing is left to send.
    pub fn flush(&mut self) -> bool {
        while !self.outbox.is_empty() {
            match self.socket.write(&self.outbox) {
                Ok(bytes @ 1..) => drop(self.outbox.drain(..bytes)),
                Err(error) if is_transient(&error) => return false,
                Ok(0) | Err(_) => self.outbox.clear(),
            }
        }
        true
    }

    /// The next note, if all of it is here. It reads no further, since data may follow.
    pub fn receive(&mut self) -> Option<N> {
        self.flush();
        let [mark @ .., a, b, c, d] = *self.fill(HEADER)?.first_chunk::<HEADER>()?;
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let mut note = None;
        if mark == MARK && length <= self.limit {
            note = serde_json::from_slice(&self.fill(HEADER + length)?[HEADER..]).ok();
        }
        self.inbox.clear();
        (self.closed, self.garbled) = (note.is_none(), note.is_none());
        note
    }

    fn fill(&mut self, length: usize) -> Option<&[u8]> {
        let lacking = length.saturating_sub(self.inbox.len());
        if !self.closed && lacking > 0 {
            let read = (&self.socket)
                .take(lacking as u64)
                .read_to_end(&mut self.inbox);
            self.closed = read.map_or_else(|e| !is_transient(&e), |bytes| bytes < lacking);
        }
        self.inbox.get(..length)
    }

    /// Whether the other end has hung up and left nothing to read.
    pub fn has_ended(&self) -> bool {
        let peeked = self.socket.peek(&mut [0]);
        peeked.map_or_else(|error| !is_transient(&error), |bytes| bytes == 0)
    }

    /// The socket, to ask for its addresses.
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// The socket, for the data that follows the notes.
    pub fn into_socket(self) -> TcpStream {
        self.socket
    }
}

impl<N> AsFd for Channel<N> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
