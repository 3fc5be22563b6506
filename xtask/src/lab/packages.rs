//! The system packages of the lab, by what they are for.

use super::gpu;
use crate::apt::Package;
use crate::apt::Sign::{File, Program, Runs};

pub const PIP: Package = Package("python3-pip", Runs("python3", &["-m", "pip", "--version"]));

pub const TMUX: Package = Package("tmux", Program("tmux"));

/// Fetching real NCCL and running it on a verbs device.
pub const NCCL: &[Package] = &[
    Package("binutils", Program("nm")),
    Package("ibverbs-providers", File("/etc/libibverbs.d/rxe.driver")),
    PIP,
    Package(
        "python3-pip",
        Runs(gpu::PYTHON, &["-m", "pip", "--version"]),
    ),
    Package("util-linux", Program("setpriv")),
];

/// Building the C fixtures.
pub const FIXTURES: &[Package] = &[
    Package("g++", Program("c++")),
    Package("gcc", Program("cc")),
    Package("libibverbs-dev", File("/usr/include/infiniband/verbs.h")),
];

/// Programs that the tests run.
pub const TESTS: &[Package] = &[
    Package("gdb", Program("gdb")),
    Package("ibverbs-utils", Program("ibv_rc_pingpong")),
    Package("jq", Program("jq")),
    Package("openssl", Program("openssl")),
    Package("perftest", Program("ib_write_bw")),
    Package("procps", Program("pgrep")),
    Package("rdmacm-utils", Program("rping")),
    Package("runc", Program("runc")),
    Package("strace", Program("strace")),
    Package("systemd", Program("systemd-analyze")),
    Package("sudo", Program("sudo")),
    TMUX,
];

/// Programs that only the score runs.
pub const SCORE: &[Package] = &[
    Package("libfabric-bin", Program("fi_pingpong")),
    Package("ucx-utils", Program("ucx_perftest")),
];
