//! What is worth keeping of a trace so far: enough that what follows is judged as in the whole trace.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    rc::Rc,
};

use super::{
    jobs::Turnover,
    kept::{Kept, Readings, Slots, StoredRecord, drop_older_half},
    objects::{Gathering, Worth},
    process::Process,
};
use crate::trace::{Gap, GapKind, Record, Time};

/// How many ended processes are kept that used no traced library.
const MAX_BYSTANDERS: usize = 64;
/// How many bytes are added between two checks of the room.
const CHECK_EVERY: usize = 8 << 20;

/// One way to make room, which says whether it made any.
type EvictionStep = fn(&mut Past) -> bool;

/// These are tried first, in order, and cannot change a verdict.
const SAFE_EVICTIONS: [EvictionStep; 7] = [
    |past| past.in_each(|it| it.objects.halve(Worth::Little)) | past.halve_bystanders(),
    Past::drop_ended_jobs,
    Past::drop_earlier_jobs,
    |past| past.in_each(|it| it.samples.thin()) | past.ports.thin(),
    |past| past.in_each(|it| it.operations.halve(false) | it.sockets.halve()),
    |past| past.in_each(|it| it.objects.halve(Worth::Cuda)),
    |past| past.in_each(|it| it.operations.halve(true)),
];

/// These can change a verdict.
const LOSSY_EVICTIONS: [EvictionStep; 6] = [
    |past| past.in_each(|it| it.objects.halve(Worth::ClosedCommunicator)),
    |past| {
        past.in_each(|it| {
            it.objects.halve(Worth::Verbs)
                | it.others.halve()
                | it.communicators.halve()
                | it.samples.halve()
        })
    },
    |past| past.in_each(Process::halve_failures),
    |past| {
        drop_older_half(&mut past.gaps, |(place, _)| Some(*place))
            | past.host.halve()
            | past.ports.halve()
    },
    |past| past.ended.drain(..past.ended.len().div_ceil(2)).count() > 0,
    |past| drop_older_half(&mut past.running, |it| Some(it.began)),
];

/// Gaps that are alike become one: of the same process and kind, and about the same call or thing.
type Likeness = (Option<u64>, GapKind, String);

#[derive(Default)]
pub struct Past {
    room: usize,
    unchecked: usize,
    records: u64,
    calls: u64,
    times: Option<(Time, Time)>,
    /// The header, and the end.
    frame: Vec<Kept>,
    host: Slots,
    ports: Readings,
    gaps: HashMap<Likeness, (u64, Gap)>,
    running: HashMap<u32, Process>,
    ended: VecDeque<Process>,
    bystanders: VecDeque<Process>,
    jobs: Turnover,
    /// When something was last given up that can change a verdict.
    loss: Option<Time>,
}

impl Past {
    /// It will take up to `room` bytes.
    pub fn new(room: usize) -> Self {
        Self {
            room,
            ..Self::default()
        }
    }

    /// The time of the latest call.
    pub fn latest(&self) -> Time {
        self.times.unwrap_or_default().1
    }

    /// Takes a record, and the line that it was written as.
    pub fn add(&mut self, record: &Record, text: Vec<u8>) {
        self.records += 1;
        self.unchecked += text.len();
        let mut line = StoredRecord {
            place: self.records,
            calls: 0,
            text: text.into(),
        };
        if let Record::Call(call) = record {
            line.calls = call.repeats.saturating_add(1);
            self.calls = self.calls.saturating_add(line.calls);
            self.times = self.times.map(|(first, last)| (first, last.max(call.time)));
        }
        self.file(record, Rc::new(line));
        if self.unchecked > CHECK_EVERY {
            self.fit();
        }
    }

    fn file(&mut self, record: &Record, line: Kept) {
        match (record, record.pid()) {
            (Record::Header(header), _) => {
                self.times = Some((header.time, header.time));
                self.jobs.note(record, false);
                self.frame.push(line);
            }
            (Record::End(_), _) => self.frame.push(line),
            (Record::Gap(gap), _) => self.add_gap(gap, line.place),
            (Record::Hardware(_), _) => self.host.replace("hardware".into(), &line),
            (Record::Counters(it), _) => {
                self.ports.add(format!("{} {}", it.device, it.port), &line)
            }
            (_, None) => self.host.put(line.place.to_string(), &line),
            (_, Some(pid)) => {
                if matches!(record, Record::Process(_)) {
                    self.end(pid);
                }
                for (place, ids) in (self.records..).zip(self.jobs.ended_before(record)) {
                    let is_own = |it: &&mut Process| it.job.is_some_and(|id| ids.contains(&id));
                    (self.ended.iter_mut().filter(is_own))
                        .for_each(|it| it.job_ended = Some(place));
                }
                let process = self.running.entry(pid).or_default();
                if process.began == 0 {
                    process.began = line.place;
                }
                let mattered = process.matters;
                process.add(record, &line);
                let job = self.jobs.note(record, process.matters != mattered);
                process.job = job.or(process.job);
                if matches!(record, Record::Exit(_)) {
                    self.end(pid);
                }
            }
        }
    }

    fn add_gap(&mut self, gap: &Gap, place: u64) {
        let process = gap
            .pid
            .and_then(|pid| self.running.get(&pid))
            .map(|it| it.began);
        let is_recurring = matches!(gap.kind, GapKind::LostEvents | GapKind::Shed)
            || (gap.kind == GapKind::LateProbe && process.is_none());
        let subject = gap
            .call
            .as_ref()
            .or(Some(&gap.detail).filter(|_| !is_recurring));
        let likeness = (process, gap.kind, subject.cloned().unwrap_or_default());
        let add = |(_, first): &mut (u64, Gap)| first.absorb(gap);
        self.gaps
            .entry(likeness)
            .and_modify(add)
            .or_insert((place, gap.clone()));
    }

    fn end(&mut self, pid: u32) {
        let Some(mut process) = self.running.remove(&pid) else {
            return;
        };
        process.ended = Some(self.records);
        if process.matters {
            return self.ended.push_back(process);
        }
        self.bystanders.push_back(process);
        if self.bystanders.len() >= 2 * MAX_BYSTANDERS {
            self.halve_bystanders();
        }
    }

    fn halve_bystanders(&mut self) -> bool {
        self.bystanders
            .drain(..self.bystanders.len().div_ceil(2))
            .count()
            > 0
    }

    /// Drops the older half of the jobs of `--all` that are over, whatever still runs beside them.
    fn drop_ended_jobs(&mut self) -> bool {
        let ends = BTreeSet::from_iter(self.ended.iter().filter_map(|it| it.job_ended));
        let last = ends.iter().nth(ends.len().saturating_sub(1) / 2);
        (self.ended).retain(|it| it.job_ended.is_none_or(|end| Some(&end) > last));
        last.is_some()
    }

    /// Drops the processes that ended before any later rank began, the earliest job first.
    fn drop_earlier_jobs(&mut self) -> bool {
        let ranks = self.running.values().filter(|it| it.matters);
        // Where none runs, the latest job is the one to keep.
        let mut earliest = ranks.map(|it| it.began).min();
        let mut cuts = Vec::new();
        for (at, process) in self.ended.iter().enumerate().rev() {
            if earliest.is_some() && process.ended <= earliest {
                cuts.push(at);
            }
            earliest = Some(earliest.unwrap_or(u64::MAX).min(process.began));
        }
        cuts.get(cuts.len() / 2)
            .map(|last| self.ended.drain(..=last))
            .is_some()
    }

    fn in_each(&mut self, mut evict: impl FnMut(&mut Process) -> bool) -> bool {
        let all = self
            .running
            .values_mut()
            .chain(&mut self.ended)
            .chain(&mut self.bystanders);
        all.fold(false, |any, process| evict(process) | any)
    }

    fn lines(&mut self) -> Vec<Kept> {
        let (mut all, mut kept) = (Gathering::default(), HashSet::new());
        self.in_each(|process| {
            process.objects.sweep();
            process.gather(&mut all);
            kept.insert(process.began)
        });
        self.gaps.retain(|(process, kind, _), _| {
            let hides_calls = matches!(kind, GapKind::LostEvents | GapKind::ProbeRefused);
            hides_calls || process.is_none_or(|began| kept.contains(&began))
        });
        all.add(
            self.frame
                .iter()
                .chain(self.host.lines())
                .chain(self.ports.lines()),
        );
        let mut lines = all.lines;
        lines.extend(
            self.gaps
                .values()
                .map(|(place, gap)| StoredRecord::made(*place, &Record::Gap(gap.clone()))),
        );
        lines.sort_unstable_by_key(|line| line.place);
        lines.dedup_by_key(|line| line.place);

        let (first, last) = self.times.unwrap_or_default();
        if (lines.len() as u64) < self.records {
            let kept = lines
                .iter()
                .fold(0, |sum: u64, line| sum.saturating_add(line.calls));
            let detail = format!(
                "--ring has dropped the records up to {last}, apart from set-up, failures and the latest operations"
            );
            let calls = Some(self.calls.saturating_sub(kept));
            let gap = Gap {
                calls,
                ..Gap::new(first, GapKind::Overwritten, None, detail)
            };
            lines.insert(1.min(lines.len()), StoredRecord::made(1, &Record::Gap(gap)));
        }
        if let Some(time) = self.loss {
            let detail = "--ring is too small for this job's set-up, and has dropped some of it";
            let gap = Gap::new(time, GapKind::LostEvents, None, detail);
            lines.insert(1.min(lines.len()), StoredRecord::made(1, &Record::Gap(gap)));
        }
        lines
    }

    /// Gives up what it must to fit its room, and says whether it does.
    fn fit(&mut self) -> bool {
        self.unchecked = 0;
        let bytes = |lines: Vec<Kept>| lines.iter().map(|line| line.text.len()).sum::<usize>();
        while bytes(self.lines()) > self.room {
            if SAFE_EVICTIONS.iter().any(|evict| evict(self)) {
                continue;
            }
            if !LOSSY_EVICTIONS.iter().any(|evict| evict(self)) {
                return false;
            }
            self.loss = Some(self.latest());
        }
        true
    }

    /// Makes its room smaller for good. False if that is too small even for a header.
    pub fn shrink_to(&mut self, room: usize) -> bool {
        self.room = room;
        self.fit()
    }

    /// The start of a trace that goes on with the next record.
    pub fn text(&mut self) -> Vec<u8> {
        self.fit();
        self.lines()
            .iter()
            .flat_map(|line| &line.text)
            .copied()
            .collect()
    }
}
