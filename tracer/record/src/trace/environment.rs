//! Records of a process's environment: its limits, its network and the host's hardware.
//!
//! Throughout, null means that the fact could not be read. It never means that the thing is absent.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallError, Gap, GapKind, Time};

/// What a process may use, as it sees it. A later record for the same process replaces this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Allowance {
    pub time: Time,
    pub pid: u32,
    pub uid: Option<u32>,
    /// `RLIMIT_MEMLOCK`, in bytes.
    pub memlock: Option<Limit>,
    /// `VmPin`.
    pub pinned_bytes: Option<u64>,
    pub cap_ipc_lock: Option<bool>,
    /// Whether it is in the only user namespace in which that capability counts.
    pub initial_user_namespace: Option<bool>,
    /// `RLIMIT_NOFILE`.
    pub open_files: Option<Limit>,
    pub open_descriptors: Option<u64>,
    /// What started it, and so decides its limits.
    pub launcher: Option<Launcher>,
    /// The systemd service that it runs in.
    pub service: Option<String>,
    pub cgroup: Option<String>,
    /// The limits of the rdma controller, in its cgroup and those above. Unlimited ones are left out.
    pub rdma_quotas: Option<Vec<RdmaQuota>>,
    /// Its /dev/shm.
    pub shared_memory: Option<Space>,
    /// The settings in the files that NCCL would read.
    pub nccl_conf: Option<BTreeMap<String, FileSetting>>,
    /// Each RDMA device of the host, and whether the process can get at it.
    pub rdma_access: Option<Vec<RdmaAccess>>,
    /// Whether its loader would find libibverbs.
    pub has_libibverbs: Option<bool>,
    /// Whether /dev/nvidiactl is there for it.
    pub has_gpu_nodes: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Limit {
    /// Null if unlimited.
    pub soft: Option<u64>,
    /// Null if unlimited.
    pub hard: Option<u64>,
    /// The eldest ancestor that has the same soft limit, in an unbroken line.
    pub inherited_from: Option<Ancestor>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ancestor {
    pub pid: u32,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Launcher {
    Shell,
    Systemd,
    Slurm,
    Docker,
    Kubernetes,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RdmaQuota {
    /// The folder of the cgroup that sets it.
    pub cgroup: String,
    pub device: String,
    /// `hca_handle` or `hca_object`.
    pub resource: String,
    pub max: u64,
    pub current: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Space {
    pub size_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileSetting {
    pub value: String,
    pub file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RdmaAccess {
    pub device: String,
    /// Such as `/dev/infiniband/uverbs0`.
    pub node: Option<String>,
    pub node_exists: Option<bool>,
    /// Whether the node's mode lets the process read and write it.
    pub node_permitted: Option<bool>,
    /// The provider that the device needs, such as `mlx5`.
    pub provider: Option<String>,
    /// Whether that provider's library is installed, and configured in libibverbs.d.
    pub provider_installed: Option<bool>,
    /// Whether any of its ports is active.
    pub active: Option<bool>,
}

/// The network namespace of a process. A later record for the same process replaces this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Network {
    pub time: Time,
    pub pid: u32,
    /// The namespace's inode, which tells two namespaces of one host apart.
    pub namespace: Option<u64>,
    pub interfaces: Option<Vec<Interface>>,
    pub routes: Option<Vec<Route>>,
    pub neighbours: Option<Vec<Neighbour>>,
    /// The TCP addresses that are listened on, such as `[::]:29500`.
    pub listeners: Option<Vec<String>>,
    /// Whether there were too many interfaces, addresses or neighbours to list them all.
    pub abridged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Interface {
    pub name: String,
    /// Of a virtual one: `loopback`, `bridge`, `veth`, `macvlan` and so on.
    pub kind: Option<String>,
    pub up: bool,
    pub mtu: Option<u32>,
    /// Each with its prefix length, as in `192.0.2.1/24`.
    pub addresses: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Route {
    /// With its prefix length; `0.0.0.0/0` is the default route.
    pub destination: String,
    pub gateway: Option<String>,
    pub interface: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Neighbour {
    pub address: String,
    pub interface: Option<String>,
    /// `REACHABLE`, `STALE`, `INCOMPLETE`, `FAILED` and so on.
    pub state: String,
}

/// The host's GPUs and what they depend on. A later record replaces this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Hardware {
    pub time: Time,
    /// Such as `x86_64`.
    pub architecture: String,
    pub virtual_machine: Option<bool>,
    /// NVIDIA's GPUs on the PCI bus.
    pub gpus: Option<Vec<PciDevice>>,
    /// The RDMA devices on the PCI bus.
    pub adapters: Option<Vec<PciDevice>>,
    pub gpu_driver_loaded: Option<bool>,
    /// Of the kernel module, such as `535.104.05`.
    pub gpu_driver_version: Option<String>,
    /// Whether that is the open module, the only one that can export GPU memory as a dma-buf.
    pub gpu_driver_open: Option<bool>,
    /// Whether a peer-memory client is registered, as NCCL tests it.
    pub peer_memory: Option<bool>,
    /// Whether it has NVSwitches of its own. Null where they may be another's, as in a GB200 rack.
    pub nvswitch: Option<bool>,
    pub fabric_manager_running: Option<bool>,
    /// Whether the kernel copies pinned pages on fork, which makes a fork safe after registration.
    pub copy_on_fork: Option<bool>,
    /// The latest lines of the kernel's log about GPUs, the IOMMU and lack of memory.
    pub kernel_lines: Option<Vec<KernelLine>>,
}

impl Hardware {
    pub fn is_arm(&self) -> bool {
        self.architecture == "aarch64"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PciDevice {
    /// Such as `0000:81:00.0`.
    pub address: String,
    /// Of an RDMA device: its name.
    pub name: Option<String>,
    /// The type of its IOMMU group (`DMA` and `DMA-FQ` translate, `identity` does not), or `none`.
    pub iommu: Option<String>,
    /// The bridges above it, from the root port down.
    pub bridges: Vec<Bridge>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<PciLink>,
}

/// One end of a PCIe link: what it has trained to, and what this end is capable of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PciLink {
    /// In lanes.
    pub width: u8,
    pub max_width: u8,
    /// In MT/s.
    pub speed: Option<u32>,
    pub max_speed: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Bridge {
    pub address: String,
    /// Its ACS control word; 0 if it has no such capability.
    pub acs_control: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<PciLink>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct KernelLine {
    pub time: Time,
    pub kind: KernelLineKind,
    /// The process that it names.
    pub pid: Option<u32>,
    /// Of an Xid: its number.
    pub code: Option<u32>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KernelLineKind {
    Xid,
    OutOfMemory,
    IommuFault,
    #[serde(other)]
    Other,
}

/// How a port's counters have changed while it was watched. Totals are no evidence.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Counters {
    pub time: Time,
    pub device: String,
    pub port: u8,
    /// When the first reading was taken.
    pub since: Time,
    /// By their names in sysfs. Those that did not change are left out.
    pub changes: BTreeMap<String, u64>,
    /// When each of those last rose. Without an entry, it was at any time since the first reading.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub bursts: BTreeMap<String, Burst>,
    /// The port's traffic meanwhile, of all its users; null where it has no such counter.
    pub sent_packets: Option<u64>,
    pub received_packets: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received_bytes: Option<u64>,
    /// The reading before this one. Nothing changed between the port's last record and then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Time>,
    /// `ACTIVE`, `DOWN` and so on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// In Mb/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_mbps: Option<u64>,
    /// Who had a reliable connection on the port, at the first reading or when packets had been lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<Vec<PortUser>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PortUser {
    /// Null for the kernel, and for a process that cannot be named.
    pub pid: Option<u32>,
    /// When it was first and last seen there.
    pub since: Time,
    pub time: Time,
}

/// The rises of one counter that followed one another with pauses of less than a minute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Burst {
    /// The last reading before them.
    pub since: Time,
    /// The first reading after them.
    pub until: Time,
    pub rise: u64,
}

/// What `ibtrace check` tried for itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Trial {
    pub time: Time,
    /// The port of a loopback connection; null for the start of CUDA.
    pub device: Option<String>,
    pub port: Option<u8>,
    /// The call that failed, such as `ibv_reg_mr`, `ibv_poll_cq` or `cuInit`; null if all went well.
    pub failed_call: Option<String>,
    /// Its errno, completion status or `CUresult`.
    pub error: Option<CallError>,
    /// The failure in words.
    pub message: Option<String>,
}

impl Trial {
    /// The gap that stands for it, if the engine passed over the device, as it does EFA and iWARP.
    /// ibtrace 0.1.0 stored that as a failure, so these words of the engine are part of format 1.
    pub fn as_untried(&self) -> Option<Gap> {
        const PASSED_OVER: &str = "neither InfiniBand nor RoCE";
        let (device, port) = self.device.as_ref().zip(self.port)?;
        let detail = format!(
            "a loopback connection on {device}:{port} was not tried: the device is {PASSED_OVER}; test it with libfabric's `fi_pingpong`"
        );
        self.message.as_ref()?.contains(PASSED_OVER).then(|| Gap {
            call: Some("loopback".into()),
            ..Gap::new(self.time, GapKind::Unreadable, None, detail)
        })
    }
}
