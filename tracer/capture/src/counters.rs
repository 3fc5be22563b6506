//! Follows the counters of a device, so that a rise has a time as well as a size.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    host::{
        clock, netlink,
        process::Status,
        rdma::{Sysfs, Totals},
    },
    trace::{
        Record, Time,
        environment::{Burst, Counters, PortUser},
    },
};

/// A counter that has stood still for this long begins a new burst with its next rise.
const QUIET: Duration = Duration::from_secs(60);
/// What is in the names of the counters of loss. When one rises, it matters whose traffic that was.
const LOSS: [&str; 5] = ["seq", "retr", "timeout", "drop", "discard"];
/// Of a port's users, those that were seen last are kept.
const MAX_USERS: usize = 64;

/// One counter of one port.
struct Counter {
    first: u64,
    latest: u64,
    read: Time,
    burst: Option<Burst>,
}

impl Counter {
    fn new(total: u64, read: Time) -> Self {
        Self {
            first: total,
            latest: total,
            read,
            burst: None,
        }
    }

    /// Takes a reading, and says whether it has risen.
    fn update(&mut self, total: u64, now: Time) -> bool {
        let since = std::mem::replace(&mut self.read, now);
        let before = std::mem::replace(&mut self.latest, total);
        if total <= before {
            // A counter that was reset goes on from there.
            self.first = self.first.wrapping_sub(before - total);
            return false;
        }
        let going_on = self.burst.filter(|burst| since.since(burst.until) < QUIET);
        self.burst = Some(Burst {
            since: going_on.map_or(since, |burst| burst.since),
            until: now,
            rise: going_on
                .map_or(0, |burst| burst.rise)
                .saturating_add(total - before),
        });
        true
    }

    fn change(&self) -> u64 {
        self.latest.wrapping_sub(self.first)
    }
}

/// One port since its first reading.
struct Followed {
    trouble: BTreeMap<String, Counter>,
    traffic: [Option<Counter>; 4],
    read: Time,
    condition: (Option<String>, Option<u64>),
    /// Whether the latest reading differed from the one before, or was the first.
    has_changed: bool,
    users: Option<Vec<PortUser>>,
}

impl Followed {
    fn new(totals: Totals, time: Time) -> Self {
        let follow = |(name, total)| (name, Counter::new(total, time));
        Self {
            trouble: totals.trouble.into_iter().map(follow).collect(),
            traffic: (totals.traffic).map(|total| Some(Counter::new(total?, time))),
            read: time,
            condition: (totals.state, totals.rate_mbps),
            has_changed: true,
            users: None,
        }
    }

    fn has_lost(&self, totals: &Totals) -> bool {
        self.trouble.iter().any(|(name, counter)| {
            LOSS.iter().any(|word| name.contains(word))
                && totals.trouble.get(name) > Some(&counter.latest)
        })
    }

    /// Takes a reading. With its record comes whether that is news: a change, or the end of one.
    fn update(&mut self, totals: Totals, time: Time) -> Option<(Counters, bool)> {
        // Another thread may have begun later and finished first.
        let previous = Some(self.read).filter(|read| *read <= time)?;
        let condition = (totals.state, totals.rate_mbps);
        let mut has_changed = self.condition != condition;
        (self.read, self.condition) = (time, condition);
        for (name, counter) in &mut self.trouble {
            has_changed |= (totals.trouble.get(name)).is_some_and(|it| counter.update(*it, time));
        }
        for (counter, total) in self.traffic.iter_mut().zip(totals.traffic) {
            has_changed |= (counter.as_mut().zip(total)).is_some_and(|(it, n)| it.update(n, time));
        }
        let risen = || {
            let all = self.trouble.iter();
            all.filter_map(|(name, it)| Some((name.clone(), it.change(), it.burst?)))
        };
        let moved = |at: usize| {
            totals.traffic[at]
                .and(self.traffic[at].as_ref())
                .map(Counter::change)
        };
        let record = Counters {
            time,
            previous: Some(previous),
            changes: risen().map(|(name, change, _)| (name, change)).collect(),
            bursts: risen().map(|(name, _, burst)| (name, burst)).collect(),
            sent_packets: moved(0),
            received_packets: moved(1),
            sent_bytes: moved(2),
            received_bytes: moved(3),
            state: self.condition.0.clone(),
            rate_mbps: self.condition.1,
            users: self.users.clone(),
            ..Counters::default()
        };
        let had_changed = std::mem::replace(&mut self.has_changed, has_changed);
        Some((record, has_changed || had_changed))
    }

    fn note_users(&mut self, port: u8, present: Option<&Users>, time: Time) {
        let Some(present) = present else { return };
        let users = self.users.get_or_insert_default();
        for (_, pid) in present
            .iter()
            .filter(|(on, _)| on.is_none_or(|on| on == u32::from(port)))
        {
            let known = users.extract_if(.., |user| user.pid == *pid).next();
            let since = known.map_or(time, |user| user.since);
            users.push(PortUser {
                pid: *pid,
                since,
                time,
            });
        }
        users.drain(..users.len().saturating_sub(MAX_USERS));
    }
}

/// Each port of a device with the processes that have a reliable connection on it.
type Users = BTreeSet<(Option<u32>, Option<u32>)>;

fn users(device: &str) -> Option<Users> {
    let mut all = netlink::queue_pairs_on(device).ok()?;
    all.retain(netlink::QueuePair::is_reliably_connected);
    let threads: Users = all.into_iter().map(|it| (it.port, it.owner)).collect();
    let process = |tid| Status::of(tid).ok()?.text("Tgid").parse().ok();
    Some(
        threads
            .into_iter()
            .map(|(port, tid)| (port, tid.and_then(process)))
            .collect(),
    )
}

/// A device's counters since its first use.
pub struct Baseline {
    sysfs: Arc<Sysfs>,
    time: Time,
    /// Never locked while a driver is asked, since that may hang.
    ports: Mutex<BTreeMap<u8, Followed>>,
}

impl Baseline {
    /// From the last mount that shows the device: ibtrace's own is the better one to hold for long.
    pub fn take(mounts: &[Arc<Sysfs>], device: &str) -> Option<Self> {
        mounts.iter().rev().find_map(|sysfs| {
            let (time, totals) = (clock::now(), sysfs.totals(device));
            let users = totals.first_key_value().map(|_| users(device))?;
            let follow = |(port, totals)| {
                let mut followed = Followed::new(totals, time);
                followed.note_users(port, users.as_ref(), time);
                (port, followed)
            };
            Some(Self {
                sysfs: sysfs.clone(),
                time,
                ports: Mutex::new(totals.into_iter().map(follow).collect()),
            })
        })
    }

    /// Reads them again. With each port's record comes whether it is news.
    pub fn read(&self, device: &str) -> Vec<(Counters, bool)> {
        let (time, totals) = (clock::now(), self.sysfs.totals(device));
        let has_lost = self.ports.lock().is_ok_and(|ports| {
            (totals.iter())
                .any(|(port, totals)| ports.get(port).is_some_and(|it| it.has_lost(totals)))
        });
        let users = has_lost.then(|| users(device)).flatten();
        let Ok(mut ports) = self.ports.lock() else {
            return Vec::new();
        };
        let record = |(port, totals)| {
            let followed = ports.get_mut(&port).filter(|it| !it.trouble.is_empty())?;
            followed.note_users(port, users.as_ref(), time);
            let (counters, is_news) = followed.update(totals, time)?;
            let counters = Counters {
                device: device.into(),
                port,
                since: self.time,
                ..counters
            };
            Some((counters, is_news))
        };
        totals.into_iter().filter_map(record).collect()
    }

    pub fn changes(&self, device: &str) -> impl Iterator<Item = Record> + use<> {
        self.read(device)
            .into_iter()
            .map(|(counters, _)| Record::Counters(counters))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Time {
        Time(second * 1_000_000_000)
    }

    /// The seconds of the readings with which it rose, the last burst, and the whole change.
    fn follow(readings: &[(u64, u64)]) -> (Vec<u64>, Option<Burst>, u64) {
        let mut counter = Counter::new(100, at(0));
        let news = readings
            .iter()
            .filter(|(second, total)| counter.update(*total, at(*second)));
        (
            news.map(|(second, _)| *second).collect(),
            counter.burst,
            counter.change(),
        )
    }

    fn burst(since: u64, until: u64, rise: u64) -> Option<Burst> {
        Some(Burst {
            since: at(since),
            until: at(until),
            rise,
        })
    }

    #[test]
    fn rises_are_one_burst_until_a_quiet_minute() {
        assert_eq!(follow(&[(10, 100)]), (vec![], None, 0));
        let first = [(10, 100), (20, 103), (30, 103), (40, 104), (900, 104)];
        assert_eq!(follow(&first), (vec![20, 40], burst(10, 40, 4), 4));
        let second = [&first[..], &[(910, 106)]].concat();
        assert_eq!(follow(&second), (vec![20, 40, 910], burst(900, 910, 2), 6));
    }

    #[test]
    fn a_reset_is_no_rise() {
        assert_eq!(follow(&[(10, 0), (20, 0)]), (vec![], None, 0));
        assert_eq!(
            follow(&[(10, 103), (20, 0), (30, 2)]),
            (vec![10, 30], burst(0, 30, 5), 5)
        );
    }

    #[test]
    fn a_port_is_news_at_first_while_it_moves_and_once_it_has_stopped() {
        let totals = |sent| Totals {
            traffic: [None, None, Some(sent), None],
            ..Totals::default()
        };
        let mut port = Followed::new(totals(100), at(0));
        let readings = [(1, 100), (2, 100), (4, 150), (3, 120), (5, 150), (6, 150)];
        let records = readings.map(|(second, sent)| {
            let (record, is_news) = port.update(totals(sent), at(second))?;
            is_news.then_some((record.previous?, record.sent_bytes?))
        });
        let news = |second, sent| Some((at(second), sent));
        assert_eq!(
            records,
            [news(0, 0), None, news(2, 50), None, news(4, 50), None]
        );
    }
}
