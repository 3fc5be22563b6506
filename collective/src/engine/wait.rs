//! Waits that end.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

use crate::Error;

/// The longest sleep, and so the longest that an abort goes unnoticed.
const TICK_MS: u8 = 20;

/// Lets any thread end a communicator's wait, and all its later calls, with [`Error::Aborted`].
#[derive(Debug, Clone, Default)]
pub struct Abort(Arc<AtomicBool>);

impl Abort {
    /// Returns at once; the wait ends soon after.
    pub fn abort(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self.0.load(Ordering::Relaxed) {
            true => Err(Error::Aborted),
            false => Ok(()),
        }
    }
}

/// Sleeps until one of the sockets is ready, or for a tick.
pub fn for_sockets<'a>(sockets: impl IntoIterator<Item = (BorrowedFd<'a>, PollFlags)>) {
    let entries = sockets
        .into_iter()
        .map(|(fd, flags)| PollFd::new(fd, flags));
    // Whatever the outcome, the caller looks again.
    let _ = poll(&mut entries.collect::<Vec<_>>(), TICK_MS);
}

/// Like [`for_sockets`], for input. Says which have some.
pub fn for_input<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>) -> Vec<bool> {
    let entry = |fd| PollFd::new(fd, PollFlags::POLLIN);
    let mut entries: Vec<_> = sockets.into_iter().map(entry).collect();
    let _ = poll(&mut entries, TICK_MS);
    entries.iter().map(|it| it.any() != Some(false)).collect()
}

/// Gives up the CPU, in a wait for something that wakes nobody.
pub fn pause(waited: Duration) {
    if waited < Duration::from_millis(1) {
        std::thread::yield_now();
    } else {
        // In proportion, so that a short wait stays short and a long one costs nothing.
        std::thread::sleep((waited / 16).min(Duration::from_millis(TICK_MS.into())));
    }
}
