//! Records about the trace, the host and its processes. Each carries the time at which it was true.

use std::{collections::BTreeMap, fmt};

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGINT, SIGPIPE, SIGSEGV, SIGTERM};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use serde_json::Value;

use super::{CallError, Family, Time};

/// The first record of a trace.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Header {
    pub format: u32,
    pub time: Time,
    /// The version that wrote the trace.
    pub ibtrace: String,
    pub host: String,
    pub kernel: String,
    pub mode: Mode,
    /// The host's RDMA devices, as ibtrace sees them.
    #[serde(default)]
    pub rdma_devices: Vec<String>,
    /// Whether posts and polls were asked for.
    #[serde(default)]
    pub data_path: bool,
    /// What `--stall` gave; 10 s if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall_ns: Option<u64>,
    /// Whether it is of `--all`, so that its processes may be of many jobs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole_host: bool,
    /// The mark by which a later run with `--keep` knows that it may remove this file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<String>,
}

impl Header {
    /// For the records of a file that is no trace.
    pub(super) fn read_from(mode: Mode) -> Self {
        Self {
            format: super::FORMAT,
            time: Time::default(),
            ibtrace: env!("CARGO_PKG_VERSION").into(),
            host: String::new(),
            kernel: String::new(),
            mode,
            rdma_devices: Vec::new(),
            data_path: false,
            stall_ns: None,
            whole_host: false,
            keep: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Launch,
    Attach,
    /// The preflight of `ibtrace check`.
    Check,
    /// One reading of running processes, by `ibtrace snapshot`.
    Snapshot,
    /// Read from a job's log.
    Log,
    /// One rank, as read from a dump of PyTorch's Flight Recorder or from saved output of NCCL's RAS.
    /// An empty `host` and a `pid` of 0 are unknown.
    Dump,
    #[serde(other)]
    Other,
}

/// A process that holds a traced library. A second record for one pid starts a new program.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Process {
    pub time: Time,
    pub pid: u32,
    pub ppid: u32,
    /// Its ancestors within the job, the nearest first.
    pub ancestors: Vec<u32>,
    /// Unless `--full-command-line` was given, `***` stands for all that is not known to be harmless.
    pub command: Vec<String>,
    /// The variables that name its rank or steer its libraries, as they were at exec.
    pub env: BTreeMap<String, String>,
    /// Under `--all`: its Slurm job or its pod, as `slurm-ID` or `pod-UID`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
}

/// A mapped file that defines traced functions.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Library {
    pub time: Time,
    pub pid: u32,
    /// As the process sees it.
    pub path: String,
    pub family: Family,
    pub version: Option<String>,
    /// How many of its exported functions are probed.
    pub functions: usize,
}

/// A port of an RDMA device, as one process sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Port {
    pub time: Time,
    pub pid: u32,
    pub device: String,
    pub port: u8,
    /// The kernel driver of the underlying device, such as `mlx5_core`.
    pub driver: Option<String>,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Option<String>,
    /// `ACTIVE`, `DOWN` and so on.
    pub state: Option<String>,
    pub lid: Option<u16>,
    /// How many slots of the GID table were read, from index 0. Those not in `gids` are empty.
    pub gid_slots: u16,
    pub gids: Vec<GidSlot>,
    /// `LinkUp`, `Polling`, `Disabled` and so on.
    pub physical_state: Option<String>,
    /// The partition table, up to its last filled slot.
    pub pkeys: Option<Vec<u16>>,
    /// In Mb/s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_mbps: Option<u64>,
    /// The adapter's `board_id`, or else its `hca_type`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Its network interface, which it keeps while it is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub netdev: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GidSlot {
    pub index: u8,
    pub gid: String,
    /// `IB/RoCE v1` or `RoCE v2`.
    pub gid_type: Option<String>,
    pub netdev: Option<String>,
}

/// A queue pair that existed when tracing began, in the state that the kernel gave for it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExistingQueuePair {
    pub time: Time,
    pub pid: u32,
    pub device: String,
    pub port: Option<u32>,
    pub qp_num: u32,
    /// C names, such as `IBV_QPT_RC` and `IBV_QPS_RTS`; a number where there is none.
    pub qp_type: Value,
    pub state: Value,
    pub dest_qp_num: Option<u32>,
}

/// A work request that failed. It precedes the record of the poll that returned it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Completion {
    pub time: Time,
    pub pid: u32,
    pub tid: u32,
    pub device: Option<String>,
    pub qp_num: u64,
    /// Its code and C name, such as 12 and `IBV_WC_RETRY_EXC_ERR`.
    pub status: CallError,
    pub vendor_err: u64,
    pub wr_id: String,
}

/// How a TCP connect ended, which for a non-blocking socket is after the call.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Connection {
    /// When the handshake began.
    pub time: Time,
    pub pid: u32,
    pub tid: u32,
    /// The peer, as in the `connect` call.
    pub addr: String,
    pub established: bool,
    /// Null if it was established, or if the process closed the socket before an answer came.
    pub error: Option<CallError>,
    pub duration_ns: u64,
}

/// What limits pinned memory, read in the kernel as a verb failed. It precedes that call's record.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub time: Time,
    pub pid: u32,
    pub tid: u32,
    /// `VmPin`, which does not include a refused request.
    pub pinned_bytes: u64,
    /// The soft `RLIMIT_MEMLOCK`; null if unlimited.
    pub memlock_bytes: Option<u64>,
    pub memlock_hard_bytes: Option<u64>,
    pub cap_ipc_lock: bool,
    /// 0 for the initial user namespace, the only one in which the capability counts.
    pub user_namespace_level: u32,
    /// The size of the host's pages; 4 KiB if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub page_bytes: Option<u64>,
}

/// How a process ended: with an exit code, or by a signal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub code: Option<u8>,
    pub signal: Option<u8>,
}

impl Status {
    /// From a status in the form that `wait` returns.
    pub fn from_wait(status: u32) -> Self {
        match (status & 0x7f) as u8 {
            0 => Self {
                code: Some((status >> 8) as u8),
                signal: None,
            },
            signal => Self {
                code: None,
                signal: Some(signal),
            },
        }
    }

    pub fn is_success(self) -> bool {
        self.code == Some(0)
    }

    /// Whether the process brought a fatal signal on itself.
    pub fn is_crash(self) -> bool {
        matches!(
            self.signal.map(i32::from),
            Some(SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGABRT)
        )
    }

    /// Whether it crashed on an instruction. An abort is often a watchdog's answer to another's fault.
    pub fn is_fault(self) -> bool {
        self.is_crash() && self.signal.map(i32::from) != Some(SIGABRT)
    }

    /// Whether it was asked to stop, by a launcher or by a user. A handler that then exits gives
    /// 128 and the signal's number, as a shell would.
    pub fn is_dismissal(self) -> bool {
        let signal = self.signal.or_else(|| self.code?.checked_sub(128));
        matches!(signal.map(i32::from), Some(SIGTERM | SIGINT | SIGPIPE))
    }

    /// What a shell would put in `$?`.
    pub fn shell_code(self) -> u8 {
        self.signal
            .map_or(self.code.unwrap_or(0), |signal| signal.saturating_add(128))
    }

    /// By Linux's numbers, which are the same on x86-64 and aarch64.
    fn signal_name(self) -> Option<&'static str> {
        const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
            STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
        NAMES
            .split(' ')
            .nth(usize::from(self.signal?).checked_sub(1)?)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.signal_name(), self.signal) {
            (Some(name), _) => write!(f, "was killed by SIG{name}"),
            (None, Some(number)) => write!(f, "was killed by signal {number}"),
            (None, None) => write!(f, "exited with {}", self.shell_code()),
        }
    }
}

/// The end of a process that has a `process` record, that was named as a target, or that a signal killed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    pub time: Time,
    pub pid: u32,
    #[serde(flatten)]
    pub status: Status,
}

/// The end of tracing. A trace without one was cut off.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct End {
    pub time: Time,
    pub reason: Ending,
    /// How the command ended, where ibtrace started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Status>,
    /// When a signal to ibtrace, such as SIGTERM, first asked that command to stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_requested: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    JobExited,
    Duration,
    Signal,
    OutputFailed,
    #[serde(other)]
    Other,
}
