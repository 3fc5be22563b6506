//! What lies behind an `ncclComm_t`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::failure::{Failure, Result, Status, contain};
use super::{Comm, lock};
use crate::cuda::{Found, Lane};
use crate::engine::Task;
use crate::plan::Settings;
use crate::{Abort, Error, Rendezvous};

/// A handle is a number that is never used again, so a stale one cannot name another communicator.
static ALIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x1b_0000);

enum State {
    Joining,
    Ready { description: String },
    Failed(Failure),
    Finalized,
}

pub struct Communicator {
    handle: usize,
    pub settings: Settings,
    /// Why there is no GPU, if there is none.
    no_gpu: Option<String>,
    lane: Mutex<Option<Arc<Lane>>>,
    state: Mutex<State>,
    /// The rank and the size. A split learns them as it joins.
    place: Mutex<(usize, usize)>,
    /// Locked for the length of a collective, unlike the rest.
    engine: Mutex<Option<crate::Communicator>>,
    abort: Abort,
}

impl Communicator {
    /// A communicator that has a handle, and has yet to [`join`](Self::join).
    pub fn new(lane: Found<Arc<Lane>>, mut settings: Settings) -> Arc<Self> {
        settings.gpu = lane.as_ref().ok().map(|lane| lane.device());
        let new = Arc::new(Self {
            handle: NEXT_HANDLE.fetch_add(0x100, Ordering::Relaxed),
            settings,
            no_gpu: lane.as_ref().err().cloned(),
            lane: Mutex::new(lane.ok()),
            state: Mutex::new(State::Joining),
            place: Mutex::default(),
            engine: Mutex::default(),
            abort: Abort::default(),
        });
        lock(&ALIVE).insert(new.handle, new.clone());
        new
    }

    /// A new one on the same device.
    pub fn sibling(&self) -> Arc<Self> {
        let no_gpu = || self.no_gpu.clone().unwrap_or_default();
        Self::new(self.lane().ok_or_else(no_gpu), self.settings.clone())
    }

    pub fn find(comm: Comm) -> Result<Arc<Self>> {
        let found = lock(&ALIVE).get(&(comm as usize)).cloned();
        found.ok_or_else(|| unknown(comm))
    }

    /// Like [`Self::find`], and ends the handle.
    pub fn take(comm: Comm) -> Result<Arc<Self>> {
        lock(&ALIVE)
            .remove(&(comm as usize))
            .ok_or_else(|| unknown(comm))
    }

    pub fn handle(&self) -> Comm {
        self.handle as Comm
    }

    pub fn lane(&self) -> Option<Arc<Lane>> {
        lock(&self.lane).clone()
    }

    pub fn rank_and_size(&self) -> (usize, usize) {
        *lock(&self.place)
    }

    pub fn describe(&self) -> Option<String> {
        let memory = match self.lane() {
            Some(lane) => format!("buffers on GPU {}", lane.device()),
            None => format!("buffers in host memory ({})", self.no_gpu.as_ref()?),
        };
        match &*lock(&self.state) {
            State::Ready { description } => Some(format!("{description}; {memory}")),
            _ => None,
        }
    }

    /// What `ncclCommGetAsyncError` reports.
    pub fn health(&self) -> Result {
        match &*lock(&self.state) {
            State::Joining => Err(Status::IN_PROGRESS.because("")),
            State::Failed(failure) => Err(failure.clone()),
            State::Ready { .. } | State::Finalized => Ok(()),
        }
    }

    /// Fails unless it can take work.
    pub fn expect_ready(&self) -> Result {
        let refusal = match &*lock(&self.state) {
            State::Ready { .. } => return Ok(()),
            State::Failed(failure) => return Err(failure.clone()),
            State::Joining => {
                "the communicator is not ready; end the group, or poll ncclCommGetAsyncError"
            }
            State::Finalized => "the communicator has been finalized or destroyed",
        };
        Err(Status::ARGUMENT.because(refusal))
    }

    pub fn join(&self, rank: usize, size: usize, rendezvous: Rendezvous) -> Result {
        *lock(&self.place) = (rank, size);
        // Held throughout, so that an abort waits for the connections to be closed.
        let mut engine = lock(&self.engine);
        let abort = self.abort.clone();
        let joined = crate::Communicator::join_with(rank, size, rendezvous, &self.settings, abort)?;
        let mut state = lock(&self.state);
        if matches!(*state, State::Joining) {
            *state = State::Ready {
                description: joined.describe(),
            };
            *engine = Some(joined);
        }
        Ok(())
    }

    /// Runs a group on this thread. The outer error ends the communicator; the inner one does not.
    fn try_run(&self, tasks: Vec<Task>) -> Result<Result> {
        let mut engine = lock(&self.engine);
        let Some(engine) = engine.as_mut() else {
            return Ok(self.expect_ready().and(Err(unknown(self.handle()))));
        };
        match engine.run_calls(tasks) {
            Err(refusal @ Error::Usage(_)) => Ok(Err(refusal.into())),
            result => Ok(Ok(result?)),
        }
    }

    pub fn run(&self, tasks: Vec<Task>) -> Result {
        contain(|| self.try_run(tasks)).inspect_err(|failure| self.fail(failure))?
    }

    /// Keeps the first failure, and closes the connections so that the peers wait no longer.
    pub fn fail(&self, failure: &Failure) {
        let mut state = lock(&self.state);
        if !matches!(*state, State::Failed(_)) {
            *state = State::Failed(failure.clone());
        }
        drop(state);
        self.abort.abort();
        lock(&self.engine).take();
    }

    /// Waits for the enqueued work, and closes the connections.
    pub fn finalize(&self) -> Result {
        self.expect_ready()?;
        if let Some(lane) = self.lane() {
            lane.drain(self.settings.peer_timeout)?;
        }
        self.health()?;
        self.close()
    }

    /// Like [`Self::finalize`], for a communicator in any state, and frees all that it holds.
    pub fn destroy(&self) -> Result {
        let lane = lock(&self.lane).take();
        let drained = lane.map_or(Ok(()), |lane| lane.leave(self.settings.peer_timeout));
        if drained.is_err() || self.expect_ready().is_err() {
            self.abort();
        }
        drained.map_err(Failure::from).and(self.close())
    }

    pub fn abort(&self) {
        self.fail(&Status::ARGUMENT.because("the communicator has been aborted"));
        let lane = lock(&self.lane).take();
        drop(lane);
    }

    fn close(&self) -> Result {
        let Some(engine) = lock(&self.engine).take() else {
            return Ok(());
        };
        *lock(&self.state) = State::Finalized;
        Ok(engine.close()?)
    }
}

fn unknown(comm: Comm) -> Failure {
    Status::ARGUMENT.because(format!(
        "{comm:p} is not a communicator, or has been destroyed"
    ))
}
