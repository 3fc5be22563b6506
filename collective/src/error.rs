use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use crate::plan::Step;

/// Why the engine stopped. The message is complete, and says what to try where that is known.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable has a value that means nothing.
    #[error("{name} is {value:?}; expected {expected}")]
    Setting {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// What it may be.
        expected: &'static str,
    },
    /// The caller asked for something impossible.
    #[error("{0}")]
    Usage(String),
    /// libibverbs is missing, or lacks a symbol.
    #[error(
        "cannot load libibverbs: {0}; install libibverbs1 and ibverbs-providers (or rdma-core)"
    )]
    Library(String),
    /// libibverbs lists no device.
    #[error(
        "no RDMA device found; check `ibv_devices`, that the driver and ibverbs-providers are \
         installed and, in a container, that /dev/infiniband is passed in"
    )]
    NoDevice,
    /// Every device was skipped, for these reasons.
    #[error("no usable RDMA port ({}); check `ibv_devinfo` and NCCL_IB_HCA", .0.join("; "))]
    NoPort(Vec<String>),
    /// The port has no GID to send from.
    #[error("{0}")]
    NoGid(String),
    /// A verb failed.
    #[error("{}", describe_failure(call, *step, *errno))]
    #[non_exhaustive]
    Verb {
        /// The verb.
        call: &'static str,
        /// The step that it belongs to.
        #[doc(hidden)]
        step: Step,
        /// Its error number.
        errno: i32,
    },
    /// The operating system refused a resource.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried.
        action: &'static str,
        /// The refusal.
        cause: io::Error,
    },
    /// No interface is running, has an address, and is admitted. These have the first two.
    #[error("no usable network interface among those that are up ({}); check NCCL_SOCKET_IFNAME", .0.join(", "))]
    NoInterface(Vec<String>),
    /// The place where the ranks meet cannot be opened or reached, or has refused this rank.
    #[error("{0}")]
    Rendezvous(String),
    /// Another thread has used the [`Abort`](crate::Abort) handle.
    #[error("the communicator was aborted")]
    Aborted,
    /// A peer did not accept a connection.
    #[error(
        "cannot reach rank {peer} at {address}: {cause}; check that it runs, NCCL_SOCKET_IFNAME, and any firewall"
    )]
    Unreachable {
        /// Its rank.
        peer: usize,
        /// Where it should listen.
        address: SocketAddr,
        /// The result of the last attempt.
        cause: io::Error,
    },
    /// A peer stayed silent.
    #[error("timed out waiting for rank {peer} after {waited:?}")]
    Timeout {
        /// Its rank.
        peer: usize,
        /// For how long.
        waited: Duration,
    },
    /// A peer failed or exited. Its own error is the cause.
    #[error("rank {peer} left the job")]
    PeerLost {
        /// Its rank.
        peer: usize,
    },
    /// A peer disagrees about the transport or a collective, or what it sent was damaged.
    #[error("rank {peer} {problem}")]
    Mismatch {
        /// Its rank.
        peer: usize,
        /// What it did.
        problem: String,
    },
    /// The device could not complete a transfer.
    #[error("a transfer with rank {peer} failed: {meaning} (completion status {status})")]
    Completion {
        /// The rank at the other end.
        peer: usize,
        /// The `enum ibv_wc_status`.
        status: u32,
        /// The same in words.
        meaning: String,
    },
}

impl Error {
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }

    pub(crate) fn garbled(peer: usize) -> Self {
        let problem = "sent corrupted data; check the network".to_owned();
        Self::Mismatch { peer, problem }
    }
}

fn describe_failure(call: &str, step: Step, errno: i32) -> String {
    let transition = step
        .transition()
        .map(|(from, to)| format!(" ({from} -> {to})"));
    let advice = match (step, errno) {
        // A limit of exactly 0 gives EPERM instead.
        (Step::CreateCq | Step::RegMr | Step::CreateQp, libc::ENOMEM | libc::EPERM) => {
            "; check the locked memory limit (`ulimit -l`)"
        }
        (Step::OpenDevice, libc::EACCES | libc::ENOENT) => "; check access to /dev/infiniband",
        (Step::ToRtr, _) => {
            "; check that both ranks' GIDs are of one family and have a route (where rails do not \
             reach each other, name one in NCCL_IB_HCA)"
        }
        _ => "",
    };
    let cause = io::Error::from_raw_os_error(errno);
    format!(
        "{call}{} failed: {cause}{advice}",
        transition.unwrap_or_default()
    )
}
