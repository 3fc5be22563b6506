//! The standard streams: colour, status lines, and keeping a target's text from steering the terminal.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anstyle::{AnsiColor, Style};

use super::spool::{Room, Spool};
use crate::outfile::{identity, write_shared};

/// Standard error, from the moment that nothing may wait for it.
static ERRORS: OnceLock<Spool<Stream>> = OnceLock::new();
/// The status lines that it has had no room for, and has not been told of.
static SKIPPED: AtomicU64 = AtomicU64::new(0);

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const UNSURE: Style = AnsiColor::Yellow.on_default();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const PLAIN: Style = Style::new();

/// Spells out control characters, and those that reverse or break a line.
pub fn escape(text: &str) -> Cow<'_, str> {
    let is_special =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_special) {
        return text.into();
    }
    text.chars()
        .map(|c| {
            if is_special(c) {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect()
}

/// All text goes through here on its way to a person.
#[derive(Clone, Copy)]
pub struct Painter {
    pub colour: bool,
}

impl Painter {
    pub fn paint(self, style: Style, text: impl Display) -> String {
        let style = if self.colour { style } else { PLAIN };
        format!("{style}{}{style:#}", escape(&text.to_string()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Error,
}

impl Stream {
    pub fn is_terminal(self) -> bool {
        match self {
            Self::Output => io::stdout().is_terminal(),
            Self::Error => io::stderr().is_terminal(),
        }
    }

    pub fn painter(self) -> Painter {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        Painter {
            colour: self.is_terminal() && !refused,
        }
    }

    /// A spool for this stream. Standard error has just one, which takes all status lines from now
    /// on. Where both streams lead to the same place they share it, which keeps their order.
    pub fn spool(self, capacity: usize) -> io::Result<Spool<Self>> {
        let [output, error] = ["/proc/self/fd/1", "/proc/self/fd/2"].map(identity);
        if self == Self::Output && (output.is_none() || output != error) {
            return Spool::start(self, capacity);
        }
        if let Some(spool) = ERRORS.get() {
            return Ok(spool.clone());
        }
        let spool = Spool::start(Self::Error, capacity)?;
        Ok(ERRORS.get_or_init(|| spool).clone())
    }
}

/// Without a buffer, and so that the job's own lines can only fall between ours.
impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Output => write_shared(io::stdout(), bytes),
            Self::Error => write_shared(io::stderr(), bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes to standard error, through its spool if it has one. If it is closed there is no one left to tell.
pub fn write_error(text: &str) {
    match ERRORS.get() {
        Some(spool) => spool.push(text.as_bytes()),
        None => drop(Stream::Error.write_all(text.as_bytes())),
    }
}

/// One line on standard error.
pub fn status(message: impl Display) {
    if ERRORS.get().is_some_and(|it| it.room() == Room::Nothing) {
        SKIPPED.fetch_add(1, Relaxed);
        return;
    }
    state_skipped();
    write_error(&format!("ibtrace: {}\n", escape(&message.to_string())));
}

fn state_skipped() {
    let count = SKIPPED.swap(0, Relaxed);
    if count > 0 {
        write_error(&format!(
            "ibtrace: skipped {count} messages here, because standard error fell behind\n"
        ));
    }
}

/// Whether standard error has taken, within `limit`, all that it was given.
pub fn wait_for_errors(limit: Duration) -> bool {
    state_skipped();
    ERRORS.get().is_none_or(|spool| spool.wait(limit))
}

/// Shows the probes' own log as status lines.
pub struct ProbeLog;

impl log::Log for ProbeLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        status(record.args());
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_targets_text_stays_text() {
        let painted = Painter { colour: true }.paint(STRONG, "a\x1b[2Jb\n\u{202e}é");
        assert_eq!(painted, "\x1b[1ma\\u{1b}[2Jb\\n\\u{202e}é\x1b[0m");
    }
}
