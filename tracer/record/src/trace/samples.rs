//! Records that are sampled through a run: of a process's TCP connections, and of its GPUs.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Time;

/// The segments that a process has sent again to one other host. Connections to a service's port,
/// below the ephemeral range, are left out. A later record for the same ends replaces this one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Retransmits {
    pub time: Time,
    pub pid: u32,
    pub local: IpAddr,
    pub peer: IpAddr,
    /// From when on the counts are.
    pub since: Time,
    /// The reading before this one. Nothing was sent again between the last record and then.
    pub previous: Time,
    /// Those with data, the repeated ones among them.
    pub sent_segments: u64,
    /// Without those that the peer then said it had got twice.
    pub retransmitted: u64,
}

/// One reading, through NVML, of a GPU on which the process has a context. `check` reads every GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gpu {
    pub time: Time,
    pub pid: u32,
    /// As nvidia-smi numbers it.
    pub index: u32,
    /// Its PCI address, such as `0000:81:00.0`.
    pub bus: String,
    /// The share of the last moment in which a kernel ran.
    pub utilization_percent: Option<u32>,
    /// Of its multiprocessors.
    pub clock_mhz: Option<u32>,
    pub max_clock_mhz: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub power_limit_watts: Option<u32>,
    pub default_power_limit_watts: Option<u32>,
    /// What holds its clock down.
    pub clock_reasons: Option<Vec<ClockReason>>,
}

impl Gpu {
    /// Those of its reasons that come of heat, or of a power supply's alarm.
    pub fn slowdowns(&self) -> impl Iterator<Item = ClockReason> {
        use ClockReason::{HwPowerBrakeSlowdown, HwSlowdown, HwThermalSlowdown, SwThermalSlowdown};
        let all = self.clock_reasons.iter().flatten().copied();
        all.filter(|it| {
            matches!(
                it,
                SwThermalSlowdown | HwSlowdown | HwThermalSlowdown | HwPowerBrakeSlowdown
            )
        })
    }
}

/// NVML's clock event reasons, by the names that nvidia-smi has for them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum ClockReason {
    GpuIdle,
    ApplicationsClocksSetting,
    SwPowerCap,
    SwThermalSlowdown,
    HwSlowdown,
    HwThermalSlowdown,
    HwPowerBrakeSlowdown,
    #[serde(other)]
    Other,
}
