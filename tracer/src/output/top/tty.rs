//! Takes the terminal over, and gives it back however ibtrace ends.

use std::{
    io::{self, IsTerminal, Write},
    panic,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use nix::{
    sys::termios::{
        self, _POSIX_VDISABLE, LocalFlags, SetArg, SpecialCharacterIndices as Special, Termios,
    },
    unistd::{getpgrp, tcgetpgrp},
};
use ratatui::crossterm::{
    cursor::{Hide, Show},
    queue,
    style::ResetColor,
    terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen},
};

use crate::output::terminal::Stream;

/// The settings to go back to, for as long as the keyboard is ours.
static SETTINGS: Mutex<Option<Termios>> = Mutex::new(None);
static HAS_SCREEN: AtomicBool = AtomicBool::new(false);

/// Whether a person can see a screen and press keys. In the background, the keyboard would stop ibtrace.
pub fn is_available() -> bool {
    Stream::Output.is_terminal()
        && io::stdin().is_terminal()
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
        && tcgetpgrp(io::stdin()) == Ok(getpgrp())
        && terminal::window_size().is_ok_and(|size| size.columns > 0 && size.rows > 0)
}

/// Has keys delivered at once and unseen. Unlike in raw mode, Ctrl-C stays a signal, so it also
/// works while the terminal takes no output. Ctrl-Z is turned off: a stopped tracer loses events.
pub fn take_keyboard() -> io::Result<()> {
    let original = termios::tcgetattr(io::stdin())?;
    let mut ours = original.clone();
    (ours.local_flags).remove(LocalFlags::ICANON | LocalFlags::ECHO);
    ours.control_chars[Special::VMIN as usize] = 1;
    ours.control_chars[Special::VTIME as usize] = 0;
    ours.control_chars[Special::VSUSP as usize] = _POSIX_VDISABLE;
    *SETTINGS.lock().unwrap_or_else(PoisonError::into_inner) = Some(original);
    let say_why = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        release_keyboard();
        let _ = leave_screen();
        say_why(panic);
    }));
    Ok(termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &ours)?)
}

/// It does not wait for the terminal.
pub fn release_keyboard() {
    let mut settings = SETTINGS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(original) = settings.take() {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &original);
    }
}

pub fn enter_screen() -> io::Result<()> {
    let mut codes = Vec::new();
    queue!(codes, EnterAlternateScreen, Clear(ClearType::All), Hide)?;
    HAS_SCREEN.store(true, SeqCst);
    Stream::Output.write_all(&codes)
}

/// Not after a panic on any thread.
pub fn has_screen() -> bool {
    HAS_SCREEN.load(SeqCst)
}

pub fn leave_screen() -> io::Result<()> {
    let mut codes = Vec::new();
    if HAS_SCREEN.swap(false, SeqCst) {
        queue!(codes, ResetColor, Show, LeaveAlternateScreen)?;
    }
    Stream::Output.write_all(&codes)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read, process::Command};

    use super::*;

    const IS_CHILD: &str = "IBTRACE_TEST_PANIC";

    #[test]
    fn a_panic_gives_the_terminal_back_before_it_is_reported() {
        if std::env::var_os(IS_CHILD).is_some() {
            take_keyboard().and_then(|()| enter_screen()).unwrap();
            let flags = termios::tcgetattr(io::stdin()).unwrap().local_flags;
            assert!(flags.contains(LocalFlags::ECHO), "on purpose");
        }
        let pty = nix::pty::openpty(None, None).unwrap();
        let before = termios::tcgetattr(&pty.slave).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--nocapture", "a_panic_gives_the_terminal_back"]);
        child.envs([(IS_CHILD, "1"), ("RUST_BACKTRACE", "0")]);
        let status = child.stdin(end()).stdout(end()).stderr(end()).status();
        assert!(!status.unwrap().success());
        assert_eq!(termios::tcgetattr(&pty.slave).unwrap(), before);

        let (mut master, mut shown) = (File::from(pty.master), String::new());
        while !shown.contains("on purpose") {
            let mut bytes = [0; 4096];
            let count = master.read(&mut bytes).unwrap();
            shown += &String::from_utf8_lossy(&bytes[..count]);
        }
        let order = ["\x1b[?1049h", "\x1b[?25h\x1b[?1049l", "on purpose"].map(|it| shown.find(it));
        assert!(order[0].is_some() && order.is_sorted(), "{shown:?}");
    }
}
