//! Writes an output on a thread of its own, so that a reader or a disk that is slow holds up nothing else.
//!
//! What has not been written waits in memory. It is compressed once the writer has fallen behind.

use std::{
    collections::VecDeque,
    io::{self, Write},
    mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use crate::trace::writer::LEVEL;

/// Enough to compress well.
const CHUNK: usize = 64 << 10;
/// Beyond the capacity, there is this much and an eighth more for each further kind of [`Room`].
const RESERVE: usize = 256 << 10;

/// What a spool can still take. It refuses nothing itself: its user leaves out what has no room, and says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    Nothing,
    StatusLines,
    /// All but the calls that went well.
    News,
    Everything,
}

type Step<W> = Box<dyn FnOnce(&mut W) -> io::Result<()> + Send>;

struct Queue<W> {
    /// Each with the bytes that it holds.
    steps: VecDeque<(Step<W>, usize)>,
    held: usize,
    /// What comes after the steps.
    tail: Vec<u8>,
    is_writing: bool,
    is_closed: bool,
    has_ended: bool,
    failure: Option<io::Error>,
}

pub struct Spool<W> {
    shared: Arc<(Mutex<Queue<W>>, Condvar)>,
    capacity: usize,
}

impl<W> Clone for Spool<W> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            capacity: self.capacity,
        }
    }
}

impl<W: Write> Queue<W> {
    fn add(&mut self, size: usize, step: Step<W>) {
        if !self.has_ended {
            self.held += size;
            self.steps.push_back((step, size));
        }
    }

    fn end_tail(&mut self) {
        let bytes = mem::take(&mut self.tail);
        if !bytes.is_empty() {
            self.add(bytes.len(), Box::new(move |to| to.write_all(&bytes)));
        }
    }

    /// For a tail that the writer has had its chance to take.
    fn compress_tail(&mut self) {
        let length = self.tail.len();
        if length >= CHUNK
            && let Ok(mut packed) = zstd::bulk::compress(&self.tail, LEVEL)
        {
            packed.shrink_to_fit();
            self.tail = Vec::new();
            self.add(
                packed.len(),
                Box::new(move |to| to.write_all(&zstd::bulk::decompress(&packed, length)?)),
            );
        }
    }
}

impl<W: Write + Send + 'static> Spool<W> {
    /// `capacity` is in bytes of memory.
    pub fn start(to: W, capacity: usize) -> io::Result<Self> {
        let queue = Queue {
            steps: VecDeque::new(),
            held: 0,
            tail: Vec::new(),
            is_writing: false,
            is_closed: false,
            has_ended: false,
            failure: None,
        };
        let spool = Self {
            shared: Arc::new((Mutex::new(queue), Condvar::new())),
            capacity,
        };
        let writer = spool.clone();
        thread::Builder::new().name("spool".into()).spawn(move || {
            let failure = writer.serve(to).err();
            writer.change(|queue| {
                (queue.steps, queue.held, queue.tail) = Default::default();
                (queue.has_ended, queue.failure) = (true, failure);
            });
        })?;
        Ok(spool)
    }

    fn serve(&self, mut to: W) -> io::Result<()> {
        loop {
            let mut queue = self.queue();
            while queue.steps.is_empty() && queue.tail.is_empty() && !queue.is_closed {
                queue.is_writing = false;
                self.shared.1.notify_all();
                queue = (self.shared.1.wait(queue)).unwrap_or_else(PoisonError::into_inner);
            }
            if queue.steps.is_empty() {
                queue.end_tail();
            }
            let Some((step, size)) = queue.steps.pop_front() else {
                return Ok(());
            };
            queue.held -= size;
            queue.is_writing = true;
            drop(queue);
            step(&mut to)?;
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue<W>> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Queue<W>)) {
        change(&mut self.queue());
        self.shared.1.notify_all();
    }

    pub fn room(&self) -> Room {
        let mut queue = self.queue();
        queue.compress_tail();
        let excess = (queue.held + queue.tail.len()).checked_sub(self.capacity);
        match excess.map(|excess| excess / (RESERVE + self.capacity / 8)) {
            None => Room::Everything,
            Some(0) => Room::News,
            Some(1) => Room::StatusLines,
            Some(_) => Room::Nothing,
        }
    }

    pub fn push(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.change(|queue| {
                if !queue.has_ended {
                    queue.tail.extend_from_slice(bytes);
                }
            });
        }
    }

    /// Has `step`, which holds `size` bytes, taken after what has been pushed.
    pub fn then(&self, size: usize, step: impl FnOnce(&mut W) -> io::Result<()> + Send + 'static) {
        self.change(|queue| {
            queue.end_tail();
            queue.add(size, Box::new(step));
        });
    }

    /// Has the output dropped once all is written.
    pub fn close(&self) {
        self.change(|queue| queue.is_closed = true);
    }

    /// Waits until all is written or writing has failed, and says whether that came within `limit`.
    pub fn wait(&self, limit: Duration) -> bool {
        let has_work = |queue: &mut Queue<W>| {
            let is_empty = queue.steps.is_empty() && queue.tail.is_empty();
            !queue.has_ended && (queue.is_writing || queue.is_closed || !is_empty)
        };
        let waited = (self.shared.1).wait_timeout_while(self.queue(), limit, has_work);
        waited.is_ok_and(|(_, outcome)| !outcome.timed_out())
    }

    /// The error after which nothing more was written.
    pub fn check(&self) -> io::Result<()> {
        match &self.queue().failure {
            Some(error) => Err(io::Error::new(error.kind(), error.to_string())),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_reader_that_pauses_costs_bounded_memory_and_then_gets_all_in_order() {
        let (mut reader, writer) = io::pipe().unwrap();
        let spool = Spool::start(writer, CHUNK).unwrap();
        let (mut sent, mut rooms) = (Vec::new(), Vec::new());
        for number in 0_u64.. {
            let room = spool.room();
            if !rooms.contains(&room) {
                rooms.push(room);
            }
            if room == Room::Nothing {
                break;
            }
            let line = format!("one line of many, and the number of this one is {number}\n");
            spool.push(line.as_bytes());
            sent.extend(line.bytes());
        }
        assert_eq!(rooms.len(), 4);
        let held = spool.queue().held;
        assert!(held < 3 * RESERVE && sent.len() > 10 * held, "{held}");
        spool.then(0, |to| to.write_all(b"end"));
        spool.close();
        assert!(!spool.wait(Duration::ZERO));
        let mut got = Vec::new();
        reader.read_to_end(&mut got).unwrap();
        assert!(got == [&sent[..], b"end"].concat());
        assert!(spool.wait(Duration::MAX) && spool.check().is_ok());
    }

    #[test]
    fn after_a_failure_nothing_is_held() {
        let spool = Spool::start(io::Cursor::new([0; 1]), CHUNK).unwrap();
        spool.push(b"ab");
        assert!(spool.wait(Duration::MAX));
        assert_eq!(spool.check().unwrap_err().kind(), io::ErrorKind::WriteZero);
        spool.push(b"c");
        assert!(spool.queue().tail.is_empty());
    }
}
