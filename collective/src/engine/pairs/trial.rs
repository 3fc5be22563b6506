//! A trial over a connection. Each end in turn sends, while the other answers: round trips for the
//! latency, bursts for the bandwidth, and one more burst of which every byte is checked.
//!
//! The timed bursts are neither filled nor read, since one core cannot do that at a link's rate.

use std::fs;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::engine::path::{Path, Payload, Progress, Sink};
use crate::plan::{SLOT_BYTES, SLOTS};

/// The fewest round trips, as many as a slow link gets more time for, and the most.
const ROUND_TRIPS: [usize; 3] = [4, 32, 1000];
/// Bursts grow from this size until they take long enough, so a trial takes as long at any rate.
const FIRST_BURST: u64 = 16 << 10;
const MOST_GROWTH: f64 = 16.0;
/// The best long burst counts, once the second best is within this factor of it, or there are so many.
const AGREEMENT: f64 = 1.1;
const MOST_BURSTS: usize = 5;
const MOST_CHECKED: u64 = 64 << 20;
/// Each checked message starts at another of so many places in the pattern.
const SHIFTS: usize = 4093;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (mut bytes, mut state) = (Vec::new(), 0x9e37_79b9_7f4a_7c15_u64);
    while bytes.len() < SLOT_BYTES + SHIFTS {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes
});

/// The times of a trial.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace {
    /// How long a timed burst should take.
    pub burst: Duration,
    /// When to give up.
    pub limit: Duration,
}

/// What one end has found.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// Of what it sent, in GB/s.
    pub bandwidth: f64,
    /// Half of the shortest round trip, in microseconds.
    pub latency: f64,
    /// The rate of its best burst over that of its worst.
    pub spread: f64,
    /// The share of its bursts' time for which this end waited for a CPU, or of the other's if more.
    pub starved: f64,
}

/// Why a trial has no result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Failure {
    /// Other bytes arrived than were sent.
    WrongData,
    /// The device or the kernel gave up, in these words.
    Dead(String),
    /// Nothing failed at this end, and the time ran out.
    TimedOut,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Mismatch { .. } => Self::WrongData,
            Error::Completion { meaning, .. } => Self::Dead(meaning),
            Error::Verb { call, errno, .. } => Self::Dead(format!(
                "{call} failed: {}",
                std::io::Error::from_raw_os_error(errno)
            )),
            other => Self::Dead(other.to_string()),
        }
    }
}

impl Pace {
    pub(super) fn check(self, start: Instant) -> Result<(), Failure> {
        match start.elapsed() < self.limit {
            true => Ok(()),
            false => Err(Failure::TimedOut),
        }
    }
}

/// A path to the other end, and one from it.
pub trait Duplex {
    const MESSAGE_BYTES: usize;

    fn way(&mut self, sends: bool) -> &mut dyn Path;

    /// Waits a little for that way to move.
    fn pause(&mut self, sends: bool, waited: Duration) -> Result<(), Error>;
}

pub fn run(duplex: &mut impl Duplex, leads: bool, pace: Pace) -> Result<Measurement, Failure> {
    LazyLock::force(&PATTERN);
    duplex.way(false).expect(usize::MAX / 2)?;
    for slot in 0..SLOTS {
        duplex.way(true).slot(slot)?;
    }
    let mut trial = Trial {
        duplex,
        pace,
        start: Instant::now(),
    };
    let (own, starved) = match leads {
        true => (trial.measure()?, trial.answer()?),
        false => {
            let starved = trial.answer()?;
            (trial.measure()?, starved)
        }
    };
    let starved = own.starved.max(starved);
    Ok(Measurement { starved, ..own })
}

/// A burst is announced by its length, or a round trip by 0, and either is answered with the same.
/// This bit says that the burst is checked, and is the last.
const CHECKED: u64 = 1 << 63;

struct Trial<'a, D> {
    duplex: &'a mut D,
    pace: Pace,
    start: Instant,
}

impl<D: Duplex> Trial<'_, D> {
    fn measure(&mut self) -> Result<Measurement, Failure> {
        let (start, mut shortest) = (Instant::now(), Duration::MAX);
        let [fewest, enough, most] = ROUND_TRIPS;
        for trip in 0..most {
            let time = self
                .pace
                .burst
                .mul_f32(if trip < enough { 2.0 } else { 0.5 });
            if trip >= fewest && start.elapsed() > time {
                break;
            }
            shortest = shortest.min(self.burst(0)?);
        }
        let (clock, mut bytes, mut rates) = (CpuWait::start(), FIRST_BURST, Vec::<f64>::new());
        loop {
            // The answer's way back is no part of the transfer, but is never most of it.
            let whole = self.burst(bytes)?;
            let took = whole.saturating_sub(shortest).max(whole / 2);
            if took >= self.pace.burst / 2 {
                rates.push(bytes as f64 / took.as_nanos() as f64);
            }
            rates.sort_by(|a, b| b.total_cmp(a));
            let agree = matches!(rates[..], [best, second, ..] if best <= second * AGREEMENT);
            if agree || rates.len() == MOST_BURSTS {
                break;
            }
            let growth = self.pace.burst.div_duration_f64(took);
            bytes = (bytes as f64 * growth.clamp(1.0, MOST_GROWTH)) as u64;
        }
        let starved = clock.share();
        self.burst(bytes.min(MOST_CHECKED) | CHECKED)?;
        Ok(Measurement {
            bandwidth: rates[0],
            spread: rates[0] / rates[rates.len() - 1],
            latency: shortest.as_secs_f64() * 1e6 / 2.0,
            starved,
        })
    }

    /// Returns how long it took until the answer came.
    fn burst(&mut self, order: u64) -> Result<Duration, Failure> {
        let start = Instant::now();
        self.send_word(order)?;
        for expected in messages::<D>(order) {
            self.repeat(true, |path| {
                path.send(match order & CHECKED {
                    0 => Payload::Slot(expected.len()),
                    _ => Payload::Bytes(expected),
                })
            })?;
        }
        match self.receive_word()? == order {
            true => Ok(start.elapsed()),
            false => Err(Failure::WrongData),
        }
    }

    /// Serves the other end's turn, and returns how starved this end was in its bursts.
    fn answer(&mut self) -> Result<f64, Failure> {
        let mut clock = None;
        loop {
            let (order, mut is_right) = (self.receive_word()?, true);
            if order != 0 {
                clock.get_or_insert_with(CpuWait::start);
            }
            for expected in messages::<D>(order) {
                let mut check =
                    |found: &[u8]| is_right &= order & CHECKED == 0 || found == expected;
                self.repeat(false, |path| {
                    path.receive(Sink::With(expected.len(), &mut check))
                })?;
            }
            // Any other answer spares the sender a time-out.
            self.send_word(if is_right { order } else { !order })?;
            if !is_right {
                return Err(Failure::WrongData);
            }
            if order & CHECKED != 0 {
                return Ok(clock.map_or(0.0, CpuWait::share));
            }
        }
    }

    fn send_word(&mut self, word: u64) -> Result<(), Failure> {
        let bytes = [word, !word].map(u64::to_le_bytes);
        self.repeat(true, |path| path.send(Payload::Bytes(bytes.as_flattened())))
    }

    fn receive_word(&mut self) -> Result<u64, Failure> {
        let mut bytes = [[0; 8]; 2];
        self.repeat(false, |path| {
            path.receive(Sink::Into(bytes.as_flattened_mut()))
        })?;
        let [word, inverse] = bytes.map(u64::from_le_bytes);
        (word == !inverse).then_some(word).ok_or(Failure::WrongData)
    }

    fn repeat(
        &mut self,
        sends: bool,
        mut attempt: impl FnMut(&mut dyn Path) -> Result<Progress, Error>,
    ) -> Result<(), Failure> {
        let mut since = Instant::now();
        loop {
            self.pace.check(self.start)?;
            match attempt(self.duplex.way(sends))? {
                Progress::Done => return Ok(()),
                Progress::Partial => since = Instant::now(),
                Progress::Blocked => self.duplex.pause(sends, since.elapsed())?,
                Progress::Broken => return Err(Failure::Dead("the connection broke".into())),
            }
        }
    }
}

/// The messages of a burst, as they are if it is checked.
fn messages<D: Duplex>(order: u64) -> impl Iterator<Item = &'static [u8]> {
    let bytes = (order & !CHECKED) as usize;
    let starts = (0..bytes).step_by(D::MESSAGE_BYTES).enumerate();
    starts.map(move |(n, start)| &PATTERN[n % SHIFTS..][..D::MESSAGE_BYTES.min(bytes - start)])
}

/// The time for which this thread is ready to run, and does not.
struct CpuWait(Instant, Duration);

impl CpuWait {
    fn start() -> Self {
        let text = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
        let nanoseconds = text.split(' ').nth(1).and_then(|it| it.parse().ok());
        Self(
            Instant::now(),
            Duration::from_nanos(nanoseconds.unwrap_or(0)),
        )
    }

    fn share(self) -> f64 {
        let now = Self::start();
        let share = now
            .1
            .saturating_sub(self.1)
            .div_duration_f64(now.0 - self.0);
        share.min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use super::*;

    /// A connection that gives each message to `spoil` on its way out.
    struct Pipe(Sender<Vec<u8>>, Receiver<Vec<u8>>, fn(&mut Vec<u8>));

    impl Path for Pipe {
        fn slot(&mut self, _: usize) -> Result<Option<&mut [u8]>, Error> {
            Ok(None)
        }

        fn send(&mut self, payload: Payload<'_>) -> Result<Progress, Error> {
            let mut message = match payload {
                Payload::Bytes(bytes) => bytes.to_vec(),
                Payload::Slot(length) => vec![0; length],
            };
            self.2(&mut message);
            Ok(self
                .0
                .send(message)
                .map_or(Progress::Broken, |()| Progress::Done))
        }

        fn flush(&mut self) -> Result<Progress, Error> {
            Ok(Progress::Done)
        }

        fn expect(&mut self, _: usize) -> Result<(), Error> {
            Ok(())
        }

        fn receive(&mut self, sink: Sink<'_>) -> Result<Progress, Error> {
            match (self.1.recv(), sink) {
                (Ok(message), Sink::Into(place)) => place.copy_from_slice(&message),
                (Ok(message), Sink::With(_, consume)) => consume(&message),
                (Err(_), _) => return Ok(Progress::Broken),
            }
            Ok(Progress::Done)
        }
    }

    impl Duplex for Pipe {
        const MESSAGE_BYTES: usize = 4096;

        fn way(&mut self, _: bool) -> &mut dyn Path {
            self
        }

        fn pause(&mut self, _: bool, _: Duration) -> Result<(), Error> {
            Ok(())
        }
    }

    fn trial(spoil: fn(&mut Vec<u8>)) -> [Result<Measurement, Failure>; 2] {
        let (there, back) = (channel(), channel());
        let (burst, limit) = (Duration::from_millis(2), Duration::from_secs(100));
        let pace = Pace { burst, limit };
        let other = std::thread::spawn(move || run(&mut Pipe(back.0, there.1, spoil), false, pace));
        let own = run(&mut Pipe(there.0, back.1, |_| {}), true, pace);
        [own, other.join().unwrap()]
    }

    #[test]
    fn each_end_measures_its_own_direction() {
        // 4096 bytes a millisecond are 0.004 GB/s.
        let [_, slowed] =
            trial(|_| std::thread::sleep(Duration::from_millis(1))).map(Result::unwrap);
        assert!(
            slowed.bandwidth > 0.0 && slowed.bandwidth < 0.009,
            "{slowed:?}"
        );
        assert!(slowed.latency >= 500.0, "{slowed:?}");
    }

    #[test]
    fn one_wrong_bit_fails_both_ends() {
        let results = trial(|message| message.get_mut(4000).into_iter().for_each(|it| *it ^= 4));
        assert_eq!(results, [Err(Failure::WrongData), Err(Failure::WrongData)]);
    }
}
