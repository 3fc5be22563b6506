//! Hands each board to the screen, or to standard output.

use std::{io, mem, time::Duration};

use super::{Form, Meter};
use crate::{
    analysis::words::counted,
    host::clock,
    output::{
        spool::{Room, Spool},
        terminal::{Stream, status},
        top::{
            Board,
            screen::{self, Screen},
        },
    },
    trace::Time,
};

/// For so long, a job that has ended with a finding stays on the screen.
const LINGER: Duration = Duration::from_secs(60);

pub struct Display {
    pub meter: Meter,
    /// Whether further intervals are shown.
    pub is_live: bool,
    form: Form,
    spool: Spool<Stream>,
    screen: Option<Screen>,
    /// The intervals that were left out, because the reader was behind.
    skipped: u64,
}

impl Display {
    pub fn new(form: Form, spool: Spool<Stream>) -> Self {
        Self {
            meter: Meter::default(),
            is_live: true,
            form,
            spool,
            screen: None,
            skipped: 0,
        }
    }

    /// The probes are live.
    pub fn begin(&mut self) -> io::Result<()> {
        let mut linger = Duration::ZERO;
        if !self.form.batch && !self.form.json && screen::is_available() {
            (self.screen, linger) = (Some(Screen::open(&self.spool, self.form.sort)?), LINGER);
        }
        self.meter = Meter::new(clock::now(), linger);
        Ok(())
    }

    /// Shows the jobs that the meter has been given.
    pub fn refresh(&mut self, now: Time) {
        let board = self.meter.take_board(now);
        match &self.screen {
            Some(screen) => screen.show(board),
            None if self.spool.room() == Room::Everything => self.print(board),
            None => self.skipped += 1,
        }
    }

    /// Gives the terminal back.
    pub fn stop(&mut self) {
        (self.screen, self.is_live) = (None, false);
    }

    /// Every job has had its last report. People get that, and a script one more object.
    pub fn finish(&mut self) {
        self.state_loss();
        if self.form.json {
            let board = self.meter.take_board(clock::now());
            self.print(board);
        }
    }

    fn state_loss(&mut self) {
        if self.skipped > 0 {
            let count = counted(mem::take(&mut self.skipped), "interval");
            status(format!("skipped {count}, because the output fell behind"));
        }
    }

    fn print(&mut self, mut board: Board) {
        self.state_loss();
        board.sort(self.form.sort);
        let text = match self.form.json {
            true => serde_json::to_string(&board).unwrap_or_default() + "\n",
            false => board.block(Stream::Output.painter()),
        };
        self.spool.push(text.as_bytes());
    }
}
