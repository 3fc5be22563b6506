//! Follows a thread that waits for another thread or process of its own rank.

use std::collections::BTreeSet;

use super::frames;
use crate::{
    model::reading::Reading,
    trace::threads::{PythonFrame, Thread, ThreadState},
};

const MAX_HOPS: usize = 4;
/// Parts of the names of the files through which Python's threads and processes wait for one another.
const PLUMBING: [&str; 5] = [
    "/threading.py",
    "/queue.py",
    "/selectors.py",
    "/multiprocessing/",
    "/concurrent/futures/",
];
/// The file in which a thread waits for a result, the file and function under which a helper works
/// on that, and what the helper is called.
#[rustfmt::skip]
const HANDOFFS: [(&str, &str, &str, &str); 5] = [
    ("dataloader.py", "/worker.py", "_worker_loop", "a DataLoader worker"),
    ("dataloader.py", "/pin_memory.py", "do_one_step", "the DataLoader's thread that pins memory"),
    ("/futures/_base.py", "/futures/thread.py", "run", "a thread of a pool"),
    ("/futures/_base.py", "/futures/process.py", "_process_worker", "a process of a pool"),
    ("/multiprocessing/pool.py", "/multiprocessing/pool.py", "worker", "a process of a pool"),
];

#[derive(Clone, Copy)]
pub struct Helper<'a> {
    pub thread: &'a Thread,
    /// Such as `a DataLoader worker`.
    pub role: &'static str,
}

/// Where the wait of a rank's main thread leads.
pub struct Trail<'a> {
    pub main: &'a Thread,
    /// Each is what the one before it waits for.
    pub followed: Vec<Helper<'a>>,
    /// The last may wait for any of these, or for none.
    pub candidates: Vec<Helper<'a>>,
}

impl<'a> Trail<'a> {
    pub fn of(reading: &'a Reading) -> Option<Self> {
        let mut trail = Self {
            main: reading.main_thread()?,
            followed: Vec::new(),
            candidates: Vec::new(),
        };
        while trail.followed.len() < MAX_HOPS && trail.last().state == ThreadState::Sleeping {
            let (waiter, near) = (trail.last(), trail.near(reading));
            let known = near.iter().filter_map(|it| known_helper(waiter, it));
            let known: Vec<_> = known.collect();
            let places: BTreeSet<_> = (known.iter())
                .map(|it| frames::own_function(it.thread))
                .collect();
            if places.len() != 1 {
                let possible = near.iter().filter_map(|it| possible_helper(waiter, it));
                trail.candidates = if known.is_empty() {
                    possible.collect()
                } else {
                    known
                };
                break;
            }
            trail.followed.push(known[0]);
        }
        Some(trail)
    }

    pub fn last(&self) -> &'a Thread {
        self.followed.last().map_or(self.main, |it| it.thread)
    }

    /// The thread of the rank's own process that acts for it: the last that was followed, or the only
    /// one that this can be waiting for.
    pub fn acting(&self) -> &'a Thread {
        let only = (self.candidates.first()).filter(|_| self.candidates.len() == 1);
        let all = self.followed.iter().chain(only).map(|it| it.thread);
        (all.take_while(|it| it.pid == self.main.pid).last()).unwrap_or(self.main)
    }

    /// The threads of the last one's process and of its descendants, but for those on the trail.
    fn near(&self, reading: &'a Reading) -> Vec<&'a Thread> {
        let pid = self.last().pid;
        let is_rank = pid == self.main.pid;
        let own = reading.threads.iter().filter(|_| is_rank);
        let below = (reading.descendants.iter())
            .filter(|it| is_rank || it.parent == pid || it.thread.pid == pid);
        let is_new = |thread: &&Thread| {
            let mut seen = self.followed.iter().map(|it| it.thread.tid);
            thread.tid != self.main.tid && !seen.any(|tid| tid == thread.tid)
        };
        (own.chain(below.map(|it| &it.thread)).filter(is_new)).collect()
    }
}

fn is_plumbing(frame: &PythonFrame) -> bool {
    crate::trace::python::is_standard(&frame.file)
        && PLUMBING.iter().any(|it| frame.file.contains(it))
}

/// The frames by which a thread waits for another, and the one that called them.
fn wait_of(thread: &Thread) -> &[PythonFrame] {
    let all = frames::python(thread);
    match all.iter().take_while(|it| is_plumbing(it)).count() {
        0 => &[],
        count => &all[..all.len().min(count + 1)],
    }
}

/// `other`, if it is at work on the kind of thing that `waiter` waits for.
fn known_helper<'a>(waiter: &Thread, other: &'a Thread) -> Option<Helper<'a>> {
    // Each GPU's part of a backward pass has a thread. One without work waits at its queue.
    let is_at_queue = |thread| frames::is_in(thread, "torch::autograd::ReadyQueue::pop");
    let is_engine = other.pid == waiter.pid && other.name.starts_with("pt_autograd");
    if is_engine && !other.stack.is_empty() && is_at_queue(waiter) && !is_at_queue(other) {
        let role = "a thread of its backward pass";
        return Some(Helper {
            thread: other,
            role,
        });
    }
    let (wait, stack) = (wait_of(waiter), frames::python(other));
    HANDOFFS
        .iter()
        .find_map(|(waits_in, file, function, role)| {
            wait.iter().find(|it| it.file.ends_with(waits_in))?;
            let is_loop = |it: &PythonFrame| it.function == *function && it.file.ends_with(file);
            let task = &stack[..stack.iter().position(is_loop)?];
            let is_idle = !task.is_empty() && task.iter().all(is_plumbing);
            let is_halted = matches!(
                other.state,
                ThreadState::Stopped | ThreadState::Uninterruptible
            );
            (!is_idle || is_halted).then_some(Helper {
                thread: other,
                role,
            })
        })
}

/// `other`, if `waiter` waits for something of its own making, which `other` could supply.
fn possible_helper<'a>(waiter: &Thread, other: &'a Thread) -> Option<Helper<'a>> {
    let (wait, is_apart) = (wait_of(waiter), other.pid != waiter.pid);
    let caller = wait.last().or(waiter.python.first())?;
    let is_possible = match caller.file.ends_with("/subprocess.py") {
        true => is_apart && other.tid == other.pid && !other.python.iter().any(is_plumbing),
        false => {
            !wait.is_empty() && !other.python.is_empty() && frames::own_function(other).is_some()
        }
    };
    let role = if is_apart {
        "a process of its own"
    } else {
        "a thread of its own"
    };
    is_possible.then_some(Helper {
        thread: other,
        role,
    })
}
