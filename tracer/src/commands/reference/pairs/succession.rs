//! Who leads: rank 0, and if it is absent, dies or falls silent, the first of its deputies that lives.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use ibtrace_collective::pairs::{self, Channel};

use super::{
    Run,
    agent::{self, Agent, Ending},
    leader,
    protocol::{Former, Order},
};
use crate::{commands::exit, output::terminal::status};

pub const DEPUTIES: usize = 3;
const REDIAL: Duration = Duration::from_millis(100);

enum Candidate {
    /// The first rank of the host at this place in the launcher's list. It may be yet to listen.
    OnNode(usize),
    /// A rank that listens for as long as it lives.
    Deputy(u32, SocketAddr),
}

/// Returns the run's exit code, which is the same on every rank that lasts.
pub fn take_part(run: Run) -> Result<u8> {
    let (launch, place) = (run.launch, run.launch.place);
    let nodes = 0..launch.nodes.len().clamp(1, 1 + DEPUTIES);
    let mut candidates = VecDeque::from_iter(nodes.map(Candidate::OnNode));
    let (mut agent, mut former, mut trouble) = (Agent::new(run), Vec::new(), String::new());
    while let Some(candidate) = candidates.pop_front() {
        let (address, is_own) = match candidate {
            Candidate::OnNode(0) => (launch.resolve()?, place.rank == 0),
            Candidate::OnNode(node) => match launch.resolve_node(node) {
                Ok(address) => (address, launch.node == Some(node) && place.local_rank == 0),
                Err(_) => continue,
            },
            Candidate::Deputy(rank, address) => (address, rank == place.rank),
        };
        if is_own {
            if !trouble.is_empty() {
                status(format!(
                    "{trouble}; rank {} starts again as the leader",
                    place.rank
                ));
            }
            let listener = agent.standby.take().map_or_else(|| listen(address), Ok)?;
            drop(agent);
            return leader::lead(run, listener, address, former);
        }
        let ending = match call(address, &candidate, run.patience()) {
            Ok(channel) => agent.serve(channel, &agent::hello(run)),
            Err(_) => Ending::Orphaned("cannot be reached"),
        };
        match ending {
            Ending::Exit(code) => return Ok(code),
            Ending::Dismissed(why) => {
                trouble = format!("the leader at {address} {why}");
                break;
            }
            Ending::Orphaned(why) => trouble = format!("the leader at {address} {why}"),
        }
        match (agent.deputies.take(), candidate) {
            (Some((leader, deputies)), _) => {
                former.push(leader);
                let deputy = |(rank, address)| Candidate::Deputy(rank, address);
                candidates = deputies.into_iter().map(deputy).collect();
            }
            (None, Candidate::OnNode(0)) => former.push(Former {
                rank: 0,
                host: launch.nodes.first().cloned().unwrap_or_default(),
            }),
            (None, _) => {}
        }
    }
    status(format!("rank {} has no result: {trouble}", place.rank));
    Ok(exit::INCONCLUSIVE)
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let failure = || format!("cannot listen at {address} (give --address with another port)");
    pairs::listen_at(address).with_context(failure)
}

fn call(address: SocketAddr, whom: &Candidate, patience: Duration) -> io::Result<Channel<Order>> {
    let start = Instant::now();
    loop {
        let error = match pairs::connect(address) {
            Ok(channel) => return Ok(channel),
            Err(error) => error,
        };
        let is_gone =
            matches!(whom, Candidate::Deputy(..)) && error.kind() == ErrorKind::ConnectionRefused;
        if is_gone || start.elapsed() > patience {
            return Err(error);
        }
        thread::sleep(REDIAL);
    }
}
