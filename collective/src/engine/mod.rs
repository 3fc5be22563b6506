//! The engine. From the top: a `group` of `call`s becomes `flow`s, which follow the `ring`'s
//! schedule over the `network`'s `link`s, each with a `path` by `tcp` or `rdma`.

mod arithmetic;
mod bootstrap;
mod call;
mod fabric;
mod flow;
mod group;
mod link;
mod network;
pub mod pairs;
mod path;
mod rdma;
mod ring;
mod tcp;
mod wait;

use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

pub use bootstrap::Rendezvous;
#[cfg(any(test, feature = "fuzz"))]
pub use bootstrap::fuzz;
pub(crate) use call::{Call, Kind, Task};
use group::Group;
use network::Network;
pub use wait::Abort;

use crate::plan::Settings;
use crate::{Buffers, DataType, Error, Operation};

/// One rank's place in a job.
///
/// Dropping it is like [`close`](Self::close), without the result.
pub struct Communicator {
    rank: usize,
    size: usize,
    choice: String,
    check_collectives: bool,
    abort: Abort,
    /// Gone after a failure, which leaves the ranks out of step.
    network: Option<Network>,
}

impl Communicator {
    /// Meets the other ranks, chooses a transport, and connects to both neighbours in the ring.
    pub fn join(
        rank: usize,
        size: usize,
        rendezvous: Rendezvous,
        settings: &Settings,
    ) -> Result<Self, Error> {
        Self::join_with(rank, size, rendezvous, settings, Abort::default())
    }

    /// Like [`join`](Self::join), with an abort handle that can end the joining too.
    pub(crate) fn join_with(
        rank: usize,
        size: usize,
        rendezvous: Rendezvous,
        settings: &Settings,
        abort: Abort,
    ) -> Result<Self, Error> {
        let peer_sockets = rendezvous.meet(rank, size, settings, &abort)?;
        let mut network = Network::new(peer_sockets, settings.peer_timeout, abort.clone());
        network
            .connect_ring(settings)
            .inspect_err(|error| network.blame(error))?;
        let fabric = made(&network.fabric);
        Ok(Self {
            rank,
            size,
            choice: fabric.choice.clone(),
            check_collectives: settings.check_collectives,
            abort,
            network: Some(network),
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The transport with its port or interface, and why it was chosen, on one line.
    pub fn describe(&self) -> String {
        self.choice.clone()
    }

    /// A handle with which another thread can end this communicator's waits.
    pub fn abort_handle(&self) -> Abort {
        self.abort.clone()
    }

    /// Runs a group of operations, and returns when this rank's part of all is done.
    ///
    /// Collectives run in order, and so do the sends to one peer and the receives from one. All
    /// else progresses together.
    ///
    /// [`Error::Usage`] means that nothing was started. After any other error the outputs hold no
    /// result, and this rank has left the job.
    pub fn run(&mut self, operations: &mut [Operation<'_>]) -> Result<(), Error> {
        let (rank, size) = (self.rank, self.size);
        let tasks = operations.iter_mut().map(|it| Call::of(it, rank, size));
        self.run_calls(tasks.collect::<Result<_, _>>()?)
    }

    /// The same for calls whose buffers are known to fit them.
    pub(crate) fn run_calls(&mut self, tasks: Vec<Task>) -> Result<(), Error> {
        let failed = || Error::Usage("the communicator has already failed".to_owned());
        let network = self.network.as_mut().ok_or_else(failed)?;
        let group = Group::check(tasks, self.rank)?;
        let result = group.run(network, self.check_collectives);
        if let Err(error) = &result {
            network.blame(error);
            self.network = None;
        }
        result
    }

    /// Destroys everything. It waits for nobody: ranks that still need this one get an error.
    pub fn close(self) -> Result<(), Error> {
        self.network.map_or(Ok(()), |mut network| network.release())
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}: {}", self.rank, self.size, self.choice)
    }
}

/// Connects a port to itself by the plan, with NCCL's registrations, and checks a small transfer.
///
/// It ignores the settings' choice of transport and devices, and waits 2 seconds at most.
pub fn loopback(device: &str, port: u8, settings: &Settings) -> Result<(), Error> {
    let mut settings = settings.only_port(device, port);
    settings.peer_timeout = settings.peer_timeout.min(Duration::from_secs(2));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .map_err(Error::system("listen on the loopback interface"))?;
    let mut communicator = Communicator::join(0, 1, Rendezvous::private(listener)?, &settings)?;
    // Several packets at any MTU.
    let input: Vec<u8> = (0..16 << 10).map(|n| (n % 251) as u8 + 1).collect();
    let mut output = vec![0; input.len()];
    communicator.run(&mut [Operation::AllGather {
        buffers: Buffers::Apart {
            input: &input,
            output: &mut output,
        },
        data_type: DataType::U8,
    }])?;
    if output != input {
        return Err(Error::garbled(0));
    }
    communicator.close()
}

/// What an earlier step has made. Only a plan that is out of order could find it missing.
#[track_caller]
fn made<T>(slot: impl IntoIterator<Item = T>) -> T {
    let made = slot.into_iter().next();
    made.expect("the plan makes each object before the step that uses it")
}
