//! The part that one rank's proxy thread had in a collective.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Time;

/// One rank's sends and receives over the network for one collective, on all channels. Only a sample
/// of the collectives has these. The span includes waiting for the GPU and for other ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ProxySpan {
    /// When the first was queued, which can be long before the GPU comes to the collective.
    pub time: Time,
    /// The process of the proxy thread. With PXN, that may be another rank's.
    pub pid: u32,
    /// The `ncclComm_t` in that process.
    pub comm: String,
    /// NCCL's `commHash`, which is the same on all its ranks.
    pub id: String,
    pub rank: u32,
    pub size: u32,
    /// How many collectives the communicator had before this one.
    pub operation: u64,
    /// Such as `ncclAllReduce`.
    pub call: String,
    /// Whether NCCL chose the algorithm Ring.
    pub is_ring: bool,
    /// From `time` until the first data from the GPU was handed to the network. Null for a rank that
    /// only receives.
    pub first_sent_ns: Option<u64>,
    /// From `time` until the last was done.
    pub duration_ns: u64,
}

impl ProxySpan {
    /// Whoever thins out spans keeps those of the highest priority, so that all ranks keep the same
    /// collectives. Each level has half of the one below, in no rhythm that a job's steps could share.
    pub fn priority(operation: u64) -> u32 {
        let mixed = operation
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)).leading_zeros()
    }
}
