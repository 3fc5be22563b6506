//! Where a rank that is at work spends its time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Time, threads::PythonFrame};

/// What the thread that runs a rank's steps did in the `duration_ns` before `time`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Profile {
    pub time: Time,
    pub pid: u32,
    pub tid: u32,
    pub duration_ns: u64,
    /// On a CPU. Null where the kernel keeps no such statistics.
    pub running_ns: Option<u64>,
    /// Ready to run, and waiting for a CPU.
    pub runnable_ns: Option<u64>,
    /// For how long its cgroup was throttled by a CPU quota, summed over the CPUs.
    pub throttled_ns: Option<u64>,
    /// How often its Python stack was read. 0 without Python, or where that cannot be read.
    pub samples: u32,
    /// The most frequent first. Rare ones are left out.
    pub stacks: Vec<SampledStack>,
}

/// What is kept of a Python stack, and how often it was seen.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct SampledStack {
    pub count: u32,
    /// The nearest frame first: that one, the nearest of PyTorch's data loader, and the nearest of
    /// the job's own code.
    pub python: Vec<PythonFrame>,
}
