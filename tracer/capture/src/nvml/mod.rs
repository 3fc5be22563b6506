//! `gpu` records, from NVML. Where that is absent, hangs or crashes, there is a gap instead.

mod child;
mod server;

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use child::Child;
pub use child::NAME;
use server::Answer;
pub use server::{Subject, serve};

use crate::{
    host::clock,
    threads::gap,
    trace::{Record, samples::Gpu},
};

/// In a trace. Without the persistence daemon, NVML takes seconds to start.
const DEADLINE: Duration = Duration::from_secs(10);
/// After a failure it is left alone for this long, and then for twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
/// A job is on no GPU for this many readings in a row before that is a gap.
const UNLISTED: u32 = 5;
/// A change of power state sets `hw_slowdown` for a moment, so one reading of it is not enough.
const LOOKS: usize = 3;
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// Reads GPUs again and again through one child, since NVML is slow to start.
#[derive(Default)]
pub struct Gpus {
    child: Option<Child>,
    failures: u32,
    paused_until: Option<Instant>,
    unlisted: u32,
    has_told: bool,
}

impl Gpus {
    /// For a snapshot or a check: one reading, or a few if a GPU seems to be slowed.
    pub fn read_once(subject: &Subject, deadline: Instant) -> Vec<Record> {
        let (mut gpus, mut records) = (Self::default(), Vec::new());
        for _ in 0..LOOKS {
            records.extend(gpus.read_by(subject, deadline));
            let is_slowed =
                |it: &Record| matches!(it, Record::Gpu(it) if it.slowdowns().count() > 0);
            if !records.iter().any(is_slowed) || Instant::now() + 2 * BETWEEN_LOOKS > deadline {
                break;
            }
            thread::sleep(BETWEEN_LOOKS);
        }
        records
    }

    /// For a trace: the GPUs of these processes. `communicate` says that they are sure to have one.
    pub(crate) fn read(&mut self, pids: Vec<u32>, communicate: bool) -> Vec<Record> {
        let mut records = self.read_by(&Subject::Processes(pids), Instant::now() + DEADLINE);
        let is_unlisted = communicate && self.child.is_some() && records.is_empty();
        self.unlisted = if is_unlisted {
            self.unlisted.saturating_add(1)
        } else {
            0
        };
        if self.unlisted >= UNLISTED {
            records.extend(
                self.tell(
                    "it lists no process of the job, as under MPS or in another pid namespace",
                ),
            );
        }
        records
    }

    /// The gap for a reading that is still under way as tracing ends.
    pub(crate) fn unfinished() -> Option<Record> {
        may_exist().then(|| unread("it had not answered when tracing ended"))
    }

    /// Lets go of the driver, which cannot be unloaded nor a GPU be reset while NVML is open.
    pub(crate) fn close(&mut self) {
        self.child = None;
    }

    fn read_by(&mut self, subject: &Subject, deadline: Instant) -> Vec<Record> {
        if self.paused_until > Some(Instant::now()) || (self.child.is_none() && !may_exist()) {
            return Vec::new();
        }
        let why = match self.ask(subject, deadline) {
            Ok(Answer::Read(gpus, trouble)) => {
                let time = clock::now();
                let records = gpus.into_iter().map(|it| Record::Gpu(Gpu { time, ..it }));
                return records
                    .chain(trouble.and_then(|why| self.tell(&why)))
                    .collect();
            }
            Ok(Answer::NoLibrary) => {
                has_driver().then(|| "libnvidia-ml.so.1 cannot be loaded".into())
            }
            Ok(Answer::NotStarted(why)) => has_driver().then_some(why),
            Err(why) => Some(why),
        };
        self.close();
        self.paused_until = Some(Instant::now() + FIRST_PAUSE * (1 << self.failures.min(10)));
        self.failures += 1;
        Vec::from_iter(why.and_then(|why| self.tell(&why)))
    }

    fn ask(&mut self, subject: &Subject, deadline: Instant) -> Result<Answer, String> {
        let child = self.child.take().map_or_else(Child::start, Ok);
        let child = child.map_err(|error| format!("cannot start a process: {error}"))?;
        Ok(self.child.insert(child).ask(subject, deadline)?)
    }

    /// Only the first trouble is a gap.
    fn tell(&mut self, why: &str) -> Option<Record> {
        (!std::mem::replace(&mut self.has_told, true)).then(|| unread(why))
    }
}

fn unread(why: &str) -> Record {
    let remedy = "`nvidia-smi -q -d PERFORMANCE` shows them";
    gap(
        None,
        format!("the GPUs' clocks could not be read from NVML ({why}); {remedy}"),
    )
}

/// Without NVIDIA's driver, no child is started unless the user has put the library on ibtrace's path.
fn may_exist() -> bool {
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    has_driver() || std::env::split_paths(&path).any(|it| it.join("libnvidia-ml.so.1").exists())
}

fn has_driver() -> bool {
    [
        "/proc/driver/nvidia",
        "/dev/nvidiactl",
        "/sys/module/nvidia",
    ]
    .iter()
    .any(|it| Path::new(it).exists())
}
