//! The ring's retention buffers: stored records, and the containers that evict them.

use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
};

use crate::trace::{Record, writer::write_line};

/// A record as it was written.
pub struct StoredRecord {
    /// Its number in the trace.
    pub place: u64,
    /// How many calls it stands for.
    pub calls: u64,
    pub text: Box<[u8]>,
}

/// A line stays for as long as anything holds it.
pub type Kept = Rc<StoredRecord>;

impl StoredRecord {
    /// A record of the ring's own, which stands where the dropped one at `place` stood.
    pub fn made(place: u64, record: &Record) -> Kept {
        let mut text = Vec::new();
        let _ = write_line(&mut text, record);
        Rc::new(Self {
            place,
            calls: 0,
            text: text.into(),
        })
    }
}

/// The first and the latest line of each kind.
#[derive(Default)]
pub struct Slots(HashMap<String, [Kept; 2]>);

impl Slots {
    const MAX: usize = 512;

    pub fn put(&mut self, kind: String, line: &Kept) {
        if self.0.len() >= Self::MAX && !self.0.contains_key(&kind) {
            self.halve();
        }
        self.0
            .entry(kind)
            .or_insert_with(|| [line.clone(), line.clone()])[1] = line.clone();
    }

    /// For a kind of which only the latest counts.
    pub fn replace(&mut self, kind: String, line: &Kept) {
        self.0.remove(&kind);
        self.put(kind, line);
    }

    pub fn remove(&mut self, is_over: impl Fn(&str) -> bool) {
        self.0.retain(|kind, _| !is_over(kind));
    }

    pub fn lines(&self) -> impl Iterator<Item = &Kept> {
        self.0.values().flatten()
    }

    pub fn latest(&self, start: &str) -> impl Iterator<Item = &Kept> {
        let wanted = self
            .0
            .iter()
            .filter(move |(kind, _)| kind.starts_with(start));
        wanted.map(|(_, [_, latest])| latest)
    }

    pub fn halve(&mut self) -> bool {
        drop_older_half(&mut self.0, |[_, latest]| Some(latest.place))
    }
}

/// The latest readings of each port, connection or GPU, from which its recent rates follow.
#[derive(Default)]
pub struct Readings(HashMap<String, VecDeque<Kept>>);

impl Readings {
    const EACH: usize = 32;

    pub fn add(&mut self, subject: String, line: &Kept) {
        if self.0.len() >= Slots::MAX && !self.0.contains_key(&subject) {
            self.halve();
        }
        let lines = self.0.entry(subject).or_default();
        lines.push_back(line.clone());
        lines.drain(..lines.len().saturating_sub(Self::EACH));
    }

    pub fn lines(&self) -> impl Iterator<Item = &Kept> {
        self.0.values().flatten()
    }

    /// Drops the older half of each subject's readings, down to the few that a finding needs.
    pub fn thin(&mut self) -> bool {
        let long = self.0.values_mut().filter(|lines| lines.len() > 4);
        long.map(|lines| lines.drain(..lines.len() / 2).count())
            .sum::<usize>()
            > 0
    }

    pub fn halve(&mut self) -> bool {
        drop_older_half(&mut self.0, |lines| Some(lines.back()?.place))
    }
}

/// Drops the older half of the entries that have an age, and says whether there were any.
pub fn drop_older_half<K, V>(map: &mut HashMap<K, V>, place: impl Fn(&V) -> Option<u64>) -> bool {
    let mut places: Vec<_> = map.values().filter_map(&place).collect();
    let Some(last) = places.len().checked_sub(1) else {
        return false;
    };
    let middle = *places.select_nth_unstable(last / 2).1;
    map.retain(|_, value| place(value).is_none_or(|place| place > middle));
    true
}
