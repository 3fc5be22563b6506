//! Samples the Python stacks and the CPU time of ranks that are at work, without stopping them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    mem,
    path::Path,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};

use super::task::Task;
use crate::{
    host::{cgroup::MOUNT, clock, view::groups::Groups},
    stack::{AddressSpace, python::Follower},
    trace::{
        Record,
        profile::{Profile, SampledStack},
        python,
        threads::PythonFrame,
    },
};

/// The time that one record covers.
const PERIOD: Duration = Duration::from_secs(2);
/// The mean time between two samples of a thread, unless they would take more than a part in
/// `ONE_PART_IN` of a core.
const INTERVAL: Duration = Duration::from_millis(100);
const ONE_PART_IN: u32 = 400;
/// A rank that is new is sampled this many times as often for a while, so that a short trace has enough.
const AT_FIRST: u32 = 4;
const FIRST: Duration = Duration::from_secs(6);
const MAX_STACKS: usize = 8;

/// Its thread may hang in a read, which then costs only the samples.
#[derive(Default)]
pub struct Profiler {
    latest: Vec<(u32, u32)>,
    /// From when a rank is first at work.
    channels: Option<Channels>,
}

struct Channels {
    wanted: Sender<Vec<(u32, u32)>>,
    profiles: Receiver<Profile>,
}

struct Sampled {
    task: Task,
    python: Option<Follower>,
    began: Instant,
    since: (Instant, Usage),
    stacks: HashMap<Vec<PythonFrame>, u32>,
}

/// Running, runnable and throttled, in nanoseconds.
type Usage = [Option<u64>; 3];

fn start() -> Channels {
    let ((wanted, wishes), (sender, profiles)) = (mpsc::channel(), mpsc::channel());
    // Without the thread there are no samples, and a finding says so.
    let _ = (thread::Builder::new().name("profiler".into())).spawn(move || run(&wishes, &sender));
    Channels { wanted, profiles }
}

impl Profiler {
    /// From now on samples these threads, each with its process. Gives the records that are ready.
    pub fn sample(&mut self, threads: Vec<(u32, u32)>) -> Vec<Record> {
        if threads != self.latest {
            self.latest.clone_from(&threads);
            let _ = self.channels.get_or_insert_with(start).wanted.send(threads);
        }
        // A record after a process's exit would be taken for that of another.
        let is_wanted = |it: &Profile| self.latest.iter().any(|(pid, _)| *pid == it.pid);
        let ready = self.channels.iter().flat_map(|it| it.profiles.try_iter());
        ready.filter(is_wanted).map(Record::Profile).collect()
    }
}

fn run(wishes: &Receiver<Vec<(u32, u32)>>, profiles: &Sender<Profile>) {
    let mut all = BTreeMap::<(u32, u32), Sampled>::new();
    let (random, mut pause) = (RandomState::new(), Duration::MAX);
    for round in 0u64.. {
        match wishes.recv_timeout(pause) {
            Ok(wanted) => {
                all.retain(|thread, _| wanted.contains(thread));
                for (pid, tid) in wanted {
                    (all.entry((pid, tid))).or_insert_with(|| Sampled::new(Task { pid, tid }));
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let before = cpu_time();
        all.values_mut().for_each(Sampled::sample);
        for profile in all.values_mut().filter_map(Sampled::finish_period) {
            let _ = profiles.send(profile);
        }
        let mean = (cpu_time().saturating_sub(before) * ONE_PART_IN).clamp(INTERVAL, PERIOD);
        let is_early = all.values().any(|it| it.began.elapsed() < FIRST);
        let mean = mean / if is_early { AT_FIRST } else { 1 };
        // At fixed intervals the samples could keep step with the job, and always meet the same line.
        let jitter = (random.hash_one(round) % 1000) as f64 / 1000.0;
        pause = match all.is_empty() {
            true => Duration::MAX,
            false => mean.mul_f64(0.5 + jitter),
        };
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

fn usage(task: Task) -> Usage {
    let groups = task.text("cgroup").map(Groups);
    let throttled = groups.and_then(|it| it.throttled_ns(Path::new(MOUNT)));
    let (running, runnable) = task.cpu_times().unzip();
    [running, runnable, throttled]
}

impl Sampled {
    fn new(task: Task) -> Self {
        let space = AddressSpace::of(task.tid, Default::default()).ok();
        Self {
            task,
            python: space.and_then(|space| Follower::of(&space, task.inner_id())),
            began: Instant::now(),
            since: (Instant::now(), usage(task)),
            stacks: HashMap::new(),
        }
    }

    fn sample(&mut self) {
        let Some(stack) = self.python.as_mut().and_then(Follower::stack) else {
            return;
        };
        let kept = [
            Some(0),
            python::data_loader_frame(&stack),
            python::own_frame(&stack),
        ];
        let frames = (stack.into_iter().enumerate()).filter(|(at, _)| kept.contains(&Some(*at)));
        let frames = frames.map(|(_, frame)| frame).collect();
        *self.stacks.entry(frames).or_default() += 1;
    }

    fn finish_period(&mut self) -> Option<Profile> {
        let period = PERIOD / if self.began.elapsed() < FIRST { 2 } else { 1 };
        let duration = Some(self.since.0.elapsed()).filter(|it| *it >= period)?;
        let now = usage(self.task);
        let (_, before) = mem::replace(&mut self.since, (Instant::now(), now));
        let [running_ns, runnable_ns, throttled_ns] =
            [0, 1, 2].map(|at| now[at]?.checked_sub(before[at]?));
        let stacks = self.stacks.drain();
        let mut stacks: Vec<_> =
            (stacks.map(|(python, count)| SampledStack { count, python })).collect();
        let samples = stacks.iter().map(|it| it.count).sum();
        stacks.sort_by_key(|it| Reverse(it.count));
        stacks.truncate(MAX_STACKS);
        Some(Profile {
            time: clock::now(),
            pid: self.task.pid,
            tid: self.task.tid,
            duration_ns: duration.as_nanos().try_into().ok()?,
            running_ns,
            runnable_ns,
            throttled_ns,
            samples,
            stacks,
        })
    }
}
