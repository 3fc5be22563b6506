//! The records that an output leaves out while its spool is full, and the statement of that loss.

use std::mem;

use super::{live, spool::Room};
use crate::trace::{Gap, GapKind, Record, Time};

#[derive(Default)]
pub struct Skips {
    /// Those that have not been stated yet.
    records: u64,
    calls: u64,
    pub total: u64,
    /// The end, and the findings after it, always have room.
    is_ending: bool,
}

impl Skips {
    /// Whether `record` is to be written. If so, any earlier loss must be stated before it.
    pub fn admit(&mut self, record: &Record, room: Room) -> bool {
        self.is_ending |= matches!(record, Record::End(_));
        let is_routine = || matches!(record, Record::Call(_)) && live::is_uneventful(record);
        if room == Room::Everything || self.is_ending || (room == Room::News && !is_routine()) {
            return true;
        }
        self.records += 1;
        self.total += 1;
        if let Record::Call(call) = record {
            self.calls = self.calls.saturating_add(call.repeats.saturating_add(1));
        }
        false
    }

    /// How many records have been left out since this was last asked, if any have.
    pub fn take_count(&mut self) -> Option<u64> {
        self.calls = 0;
        Some(mem::take(&mut self.records)).filter(|count| *count > 0)
    }

    /// The same as a record.
    pub fn take_gap(&mut self, now: impl FnOnce() -> Time) -> Option<Record> {
        let (calls, records) = (self.calls, self.take_count()?);
        let detail = format!(
            "{records} records were dropped, because this output fell behind by more than --backlog"
        );
        Some(Record::Gap(Gap {
            calls: Some(calls),
            ..Gap::new(now(), GapKind::LostEvents, None, detail)
        }))
    }
}
