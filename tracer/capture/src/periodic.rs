//! Readings that recur through a run, as often as their cost allows.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use crate::{
    host::{clock, timeout::Pending},
    trace::{Record, Time},
};

/// A little under a second, so that no tick of one second is missed.
const SHORTEST_PAUSE: Duration = Duration::from_millis(900);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// How much a fresh reading is worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    /// The job has made no call since the last one.
    #[default]
    Idle,
    Working,
    /// A person is looking at the figures.
    Watched,
}

impl Demand {
    /// The pause after a reading that took so much CPU time: on mlx5, most counters are a firmware command.
    fn pause(self, cost: Duration) -> Duration {
        let one_part_in = match self {
            Self::Idle => 5000,
            Self::Working => 200,
            Self::Watched => 50,
        };
        (cost.saturating_mul(one_part_in)).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

/// It never waits for a reading, and while one does not end, no further one is begun.
#[derive(Default)]
pub struct Periodic {
    under_way: Option<Pending<(Vec<Record>, Duration)>>,
    began: Option<Instant>,
    /// When the latest reading began that has ended.
    pub last_read: Option<Time>,
    cost: Duration,
    least_cost: Duration,
    /// The greatest since the last reading began.
    demand: Demand,
}

impl Periodic {
    /// For a reading whose work is done in another process.
    pub fn costing(least_cost: Duration) -> Self {
        Self {
            least_cost,
            ..Self::default()
        }
    }

    /// The records of a reading that has ended. If the next is due, `prepare` gives its work.
    pub fn poll<F>(&mut self, demand: Demand, prepare: impl FnOnce() -> Option<F>) -> Vec<Record>
    where
        F: FnOnce() -> Vec<Record> + Send + 'static,
    {
        let now = Instant::now();
        self.demand = self.demand.max(demand);
        let records = self.take(now);
        let is_due = (self.began).is_none_or(|then| now - then >= self.demand.pause(self.cost));
        if let Some(read) = (is_due && self.under_way.is_none()).then(prepare).flatten() {
            (self.began, self.demand) = (Some(now), Demand::Idle);
            self.under_way = Some(Pending::start(move || (read(), thread_time())));
        }
        records
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Those of the reading that is under way and of a last one, as far as they end by the deadline.
    pub fn finish<F>(&mut self, deadline: Instant, last: Option<F>) -> Vec<Record>
    where
        F: FnOnce() -> Vec<Record> + Send + 'static,
    {
        let mut records = self.take(deadline);
        let last = last.filter(|_| self.under_way.is_none());
        records.extend(
            last.and_then(|it| Pending::start(it).by(deadline))
                .into_iter()
                .flatten(),
        );
        records
    }

    /// The records of the reading that is under way, if it ends by the deadline.
    pub fn take(&mut self, deadline: Instant) -> Vec<Record> {
        let Some((records, cost)) = self.under_way.as_ref().and_then(|it| it.by(deadline)) else {
            return Vec::new();
        };
        (self.under_way, self.cost) = (None, cost.max(self.least_cost));
        let age = self.began.map(|then| then.elapsed().as_nanos() as u64);
        self.last_read = age.map(|age| Time(clock::now().0.saturating_sub(age)));
        records
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::trace::{Gap, GapKind};

    #[test]
    fn a_costly_reading_is_rarer_the_less_it_is_needed() {
        let pauses =
            |cost| [Demand::Idle, Demand::Working, Demand::Watched].map(|it| it.pause(cost));
        assert_eq!(pauses(Duration::from_micros(50)), [SHORTEST_PAUSE; 3]);
        let costly = [LONGEST_PAUSE, Duration::from_secs(2), SHORTEST_PAUSE];
        assert_eq!(pauses(Duration::from_millis(10)), costly);
    }

    #[test]
    fn a_reading_that_hangs_holds_up_nothing_but_the_next() {
        let (release, held) = mpsc::channel::<()>();
        let mut periodic = Periodic::default();
        let read = move || {
            let _ = held.recv();
            vec![Record::Gap(Gap::new(Time(0), GapKind::Other, None, ""))]
        };
        assert!(periodic.poll(Demand::Watched, || Some(read)).is_empty());
        periodic.began = None;
        let another = || -> Option<fn() -> Vec<Record>> { panic!("one is under way") };
        assert!(periodic.poll(Demand::Watched, another).is_empty());
        drop(release);
        let deadline = Instant::now() + Duration::from_secs(60);
        assert_eq!(periodic.take(deadline).len(), 1);
    }
}
