//! The trace of a live run. Its records are encoded here, and written behind a spool.

use std::{
    io::{self, Write},
    mem,
    path::PathBuf,
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result};

use super::{
    ring::{self, Ring},
    skips::Skips,
    spool::{Room, Spool},
};
use crate::{
    host::clock,
    outfile::{Draft, OutFile},
    trace::{
        Record,
        writer::{Writer, cannot_write, is_compressed},
    },
};

/// How long a run that cannot start waits for its unnamed file to be removed.
const CLEAN_UP: Duration = Duration::from_secs(1);

/// What the spool writes to.
pub struct Files {
    pub current: OutFile,
    /// A ring's next file, which gets the same bytes.
    pub successor: Option<Draft>,
}

impl Write for Files {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.current.write_all(bytes)?;
        if let Some(successor) = &mut self.successor {
            successor.file().write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Form {
    Whole(Writer<Vec<u8>>),
    Ring(Box<Ring>),
}

pub struct Store {
    pub path: PathBuf,
    form: Form,
    spool: Spool<Files>,
    pub skips: Skips,
}

impl Store {
    pub fn start(file: OutFile, ring: Option<u64>, backlog: usize) -> Result<Self> {
        let path = file.path.clone();
        let ring = ring.map(|size| ring::place(&file).map(|place| (place, size)));
        let ring = ring.transpose()?;
        let files = Files {
            current: file,
            successor: None,
        };
        let (spool, compressed) = (Spool::start(files, backlog)?, is_compressed(&path));
        let form = match ring {
            Some((place, size)) => {
                Form::Ring(Ring::new(spool.clone(), place, size, compressed)?.into())
            }
            None => Form::Whole(Writer::new(Vec::new(), compressed)?),
        };
        Ok(Self {
            path,
            form,
            spool,
            skips: Skips::default(),
        })
    }

    /// Gives the trace its name. The channel closes once it has it.
    pub fn publish(&self) -> mpsc::Receiver<()> {
        let (done, receiver) = mpsc::channel();
        self.spool.then(0, move |files| {
            let _done = done;
            files.current.publish()
        });
        receiver
    }

    /// Never waits. An error may be that of earlier records.
    pub fn take(&mut self, records: &[Record]) -> Result<()> {
        let room = self.spool.room();
        let mut encode = || {
            for record in records {
                if self.skips.admit(record, room) {
                    self.state_loss()?;
                    self.write(record)?;
                }
            }
            if room == Room::Everything {
                self.state_loss()?;
            }
            self.flush(false)
        };
        encode().with_context(|| cannot_write(&self.path))?;
        self.check()
    }

    fn state_loss(&mut self) -> io::Result<()> {
        (self.skips.take_gap(clock::now)).map_or(Ok(()), |gap| self.write(&gap))
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        match &mut self.form {
            Form::Whole(writer) => writer.write(record),
            Form::Ring(ring) => ring.write(record),
        }
    }

    fn flush(&mut self, is_last: bool) -> io::Result<()> {
        match &mut self.form {
            Form::Ring(ring) if is_last => ring.finish(),
            Form::Ring(ring) => ring.flush(),
            Form::Whole(writer) => {
                let bytes = if is_last {
                    writer.finish()?
                } else {
                    writer.flush()?
                };
                self.spool.push(&mem::take(bytes));
                Ok(())
            }
        }
    }

    /// Ends the trace, without waiting for it to be written.
    pub fn close(&mut self) -> Result<()> {
        let flushed = self.flush(true);
        self.spool.close();
        flushed.with_context(|| cannot_write(&self.path))
    }

    /// Whether, within `limit`, all is written or writing has failed.
    pub fn wait(&self, limit: Duration) -> bool {
        self.spool.wait(limit)
    }

    pub fn check(&self) -> Result<()> {
        self.spool.check().with_context(|| cannot_write(&self.path))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.spool.close();
        self.spool.wait(CLEAN_UP);
    }
}
