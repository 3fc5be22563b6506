//! The periodic readings of the job's connections and GPUs.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{
    READ_TIMEOUT,
    connections::{Connections, Members},
    nvml::Gpus,
    periodic::{Demand, Periodic},
    trace::Record,
};

/// What a reading of eight GPUs is taken to cost, in the child and in the driver.
const NVML_COST: Duration = Duration::from_millis(10);
const LAST_WAIT: Duration = Duration::from_millis(500);

/// Each reader is locked by the one thread that has a reading under way.
pub struct Samples {
    connections: (Periodic, Arc<Mutex<Connections>>),
    is_losing: bool,
    gpus: (Periodic, Arc<Mutex<Gpus>>),
}

impl Samples {
    pub fn new() -> Self {
        Self {
            connections: Default::default(),
            is_losing: false,
            gpus: (Periodic::costing(NVML_COST), Arc::default()),
        }
    }

    pub fn connections(
        &mut self,
        demand: Demand,
        members: impl FnOnce() -> Members,
    ) -> Vec<Record> {
        let (periodic, reader) = &mut self.connections;
        // The last of a connection's counts go when it closes, so one that loses is followed closely.
        let demand = if std::mem::take(&mut self.is_losing) {
            Demand::Watched
        } else {
            demand
        };
        let records = periodic.poll(demand, || {
            Some(reading(
                reader,
                Some(members()).filter(|all| !all.is_empty())?,
            ))
        });
        self.is_losing = !records.is_empty();
        records
    }

    /// The connections of a job that goes on, as tracing ends.
    pub fn last_connections(&mut self, members: Members) -> Vec<Record> {
        let (periodic, reader) = &mut self.connections;
        let read = (!members.is_empty()).then(|| reading(reader, members));
        periodic.finish(Instant::now() + READ_TIMEOUT, read)
    }

    /// The reading of the GPUs that is under way as tracing ends, or its gap.
    pub fn last_gpus(&mut self) -> Vec<Record> {
        let periodic = &mut self.gpus.0;
        let mut records = periodic.take(Instant::now() + LAST_WAIT);
        records.extend(periodic.is_under_way().then(Gpus::unfinished).flatten());
        records
    }

    /// `users` are the processes that have called CUDA or NCCL, and whether any of them communicates.
    pub fn gpus(
        &mut self,
        demand: Demand,
        users: impl FnOnce() -> (Vec<u32>, bool),
    ) -> Vec<Record> {
        let (periodic, reader) = &mut self.gpus;
        periodic.poll(demand, || {
            let ((pids, communicate), reader) = (users(), reader.clone());
            if pids.is_empty() {
                reader.lock().ok()?.close();
                return None;
            }
            Some(move || {
                let records = reader.lock().map(|mut it| it.read(pids, communicate));
                records.unwrap_or_default()
            })
        })
    }
}

fn reading(
    reader: &Arc<Mutex<Connections>>,
    members: Members,
) -> impl FnOnce() -> Vec<Record> + use<> {
    let reader = reader.clone();
    move || {
        let records = reader.lock().map(|mut it| it.read(&members));
        records.unwrap_or_default()
    }
}
