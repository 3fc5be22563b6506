//! A listening port. Anyone may connect to it, so no caller is waited for.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::wire::{Channel, Note};
use crate::Error;

/// How many callers that have not yet spoken are kept. Further ones wait in the kernel's queue.
const MAX_CALLERS: usize = 128;
/// How long such a caller keeps its place when there is no room.
const GREETING_TIMEOUT: Duration = Duration::from_secs(1);

/// It hands out the callers that begin with a note of type `N`.
pub struct Listener<N = Note> {
    listener: TcpListener,
    callers: VecDeque<(Channel<N>, Instant)>,
}

impl<N: DeserializeOwned> Listener<N> {
    /// Makes the socket non-blocking.
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            callers: VecDeque::new(),
        })
    }

    /// The callers whose first note has come. Those that send anything else are dropped.
    pub fn greetings(&mut self) -> Result<Vec<(N, Channel<N>)>, Error> {
        let mut greeted = Vec::new();
        for (mut caller, since) in std::mem::take(&mut self.callers) {
            match caller.receive() {
                Some(note) => greeted.push((note, caller)),
                None if caller.closed => {}
                None => self.callers.push_back((caller, since)),
            }
        }
        if self.callers.len() >= MAX_CALLERS {
            self.callers
                .retain(|(_, since)| since.elapsed() < GREETING_TIMEOUT);
        }
        for _ in self.callers.len()..MAX_CALLERS {
            match self
                .listener
                .accept()
                .and_then(|(socket, _)| Channel::new(socket))
            {
                Ok(caller) => self.callers.push_back((caller, Instant::now())),
                Err(error) if is_shortage(&error) => {
                    return Err(Error::system("accept a rank")(error));
                }
                // Nobody is there, or a caller has already gone.
                Err(_) => break,
            }
        }
        Ok(greeted)
    }

    /// The sockets that become readable when there is more to do.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listener = (self.callers.len() < MAX_CALLERS).then(|| self.listener.as_fd());
        self.callers
            .iter()
            .map(|(caller, _)| caller.as_fd())
            .chain(listener)
    }
}

/// Whether this process lacks descriptors or memory, whatever the other end does.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
    )
}
