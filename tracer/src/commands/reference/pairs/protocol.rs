//! What the leader and the agents say to each other.

use std::net::SocketAddr;

use ibtrace_collective::pairs::{Address, Failure, Measurement, Pace, Port};
use serde::{Deserialize, Serialize};

/// Room for the ports of a host with hundreds of virtual functions.
pub const LONGEST_NOTE: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// The leader is alive. Neither this nor the next three have a reply.
    Beat,
    /// Where to meet if it dies: at the first of these ranks that lives.
    Deputies {
        leader: Former,
        deputies: Vec<(u32, SocketAddr)>,
    },
    /// The rank is not wanted, for this reason.
    Leave(String),
    Exit(u8),
    ListPorts,
    /// Listen, as a deputy.
    StandBy,
    Open {
        port: Port,
        leads: bool,
    },
    Connect(Address, Pace),
    Run(Pace),
}

/// A leader, as its successor knows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Former {
    pub rank: u32,
    pub host: String,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// An agent's first note.
    Hello(Hello),
    Ports(Vec<Offer>),
    StandingBy(SocketAddr),
    Opened(Address),
    Connected,
    Measured(Measurement),
    /// The order could not be carried out on this host, whatever the partner does.
    Unable(String),
    Failed(Failure),
    /// The leader has been silent for too long, and the agent goes to a deputy.
    Deserted,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub job: String,
    pub size: u32,
    pub rank: u32,
    pub host: String,
    /// It tells apart hosts that have one name.
    pub boot: String,
    /// Its host's place in Slurm's list.
    pub node: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub port: Port,
    /// Whether the rank may run on a CPU next to the port.
    pub is_near: bool,
}
