//! The full-screen display. It runs as one step of standard output's spool, so the tracer never waits for
//! the terminal, and status lines and reports that are meant for the same terminal wait until it is closed.

use std::{
    io::{self, BufWriter, Read, Write},
    mem::ManuallyDrop,
    os::{fd::AsFd, unix::net::UnixStream},
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, PoisonError},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::signal::{Signal, kill},
    unistd::{self, Pid},
};
use ratatui::{Terminal, backend::CrosstermBackend};

pub use super::tty::is_available;
use super::{
    Board, Column,
    keys::{self, Key},
    tty,
    viewer::Viewer,
};
use crate::output::{spool::Spool, terminal::Stream};

/// How often the window's size is looked at, in milliseconds. Its signal goes to another thread.
const RESIZE_CHECK: u16 = 250;

type Latest = Arc<Mutex<Option<Board>>>;

/// Dropping it closes the screen.
pub struct Screen {
    /// The board that is yet to be drawn. A terminal that is behind skips those before it.
    latest: Latest,
    doorbell: UnixStream,
}

impl Screen {
    pub fn open(spool: &Spool<Stream>, by: Column) -> io::Result<Self> {
        let (doorbell, bell) = UnixStream::pair()?;
        doorbell.set_nonblocking(true)?;
        let latest = Latest::default();
        let screen = Self {
            latest: latest.clone(),
            doorbell,
        };
        tty::take_keyboard()?;
        spool.then(0, move |_| {
            let shown = panic::catch_unwind(AssertUnwindSafe(|| show(&latest, &bell, by)));
            let shown = shown.unwrap_or_else(|_| Err(io::Error::other("the screen has failed")));
            if !matches!(shown, Ok(Closer::Tracer)) {
                // Tracing ends as it does on Ctrl-C.
                let _ = kill(Pid::this(), Signal::SIGINT);
            }
            match tty::leave_screen().and(shown) {
                // A terminal that has hung up is a reader that has gone.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                    Err(io::ErrorKind::BrokenPipe.into())
                }
                outcome => outcome.map(drop),
            }
        });
        Ok(screen)
    }

    pub fn show(&self, board: Board) {
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(board);
        // If it is full, it has been rung.
        let _ = (&self.doorbell).write(&[0]);
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        tty::release_keyboard();
    }
}

enum Closer {
    Tracer,
    User,
}

fn show(latest: &Latest, mut bell: &UnixStream, by: Column) -> io::Result<Closer> {
    tty::enter_screen()?;
    let backend = CrosstermBackend::new(BufWriter::new(Stream::Output));
    // Its `drop` would panic on a terminal that has hung up.
    let mut terminal = ManuallyDrop::new(Terminal::new(backend)?);
    let mut viewer = Viewer::new(by, Stream::Output.painter().colour);
    let (keyboard, mut drawn_at, mut bytes) = (io::stdin(), None, [0; 256]);
    while tty::has_screen() {
        let size = terminal.size()?;
        if drawn_at.replace(size) != Some(size) {
            terminal.draw(|frame| viewer.draw(frame))?;
        }
        let mut sources =
            [bell.as_fd(), keyboard.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        match poll(&mut sources, RESIZE_CHECK) {
            Ok(0) | Err(Errno::EINTR) => continue,
            ready => ready?,
        };
        let [has_rung, has_keys] = sources.map(|it| it.any().unwrap_or(true));
        drawn_at = None;
        if has_rung {
            if bell.read(&mut bytes)? == 0 {
                return Ok(Closer::Tracer);
            }
            let board = latest.lock().unwrap_or_else(PoisonError::into_inner).take();
            board.into_iter().for_each(|board| viewer.update(board));
        } else if has_keys {
            let count = match unistd::read(&keyboard, &mut bytes) {
                Err(Errno::EAGAIN | Errno::EINTR) => continue,
                Ok(0) => break,
                read => read?,
            };
            for key in keys::parse(&bytes[..count]) {
                match key {
                    Key::Quit => return Ok(Closer::User),
                    Key::Redraw => terminal.resize(size.into())?,
                    key => viewer.press(key),
                }
            }
        }
    }
    Ok(Closer::User)
}
