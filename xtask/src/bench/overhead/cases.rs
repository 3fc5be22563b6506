//! The calls whose cost is measured. `job.c` has an order for each.

use crate::bench::attach::LIBRARIES;

pub const CUDA: &str = LIBRARIES[0];
pub const NCCL: &str = LIBRARIES[1];
pub const VERBS: &str = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1";

pub struct Case {
    pub function: &'static str,
    pub library: &'static str,
    pub kind: &'static str,
    /// Whether a return probe would harm it, so that ibtrace probes its `ret` instructions.
    pub may_unwind: bool,
    /// For bpftrace.
    pub fields: &'static [&'static str],
    pub output: Option<&'static str>,
}

const fn case(
    function: &'static str,
    library: &'static str,
    kind: &'static str,
    fields: &'static [&'static str],
) -> Case {
    Case {
        function,
        library,
        kind,
        may_unwind: false,
        fields,
        output: None,
    }
}

#[rustfmt::skip]
pub const CASES: [Case; 9] = [
    case("cuEventQuery", CUDA, "registers, folded", &["arg0"]),
    case("cuEventRecord", CUDA, "registers", &["arg0", "arg1"]),
    Case { output: Some("arg0"), ..case("cuMemGetAllocationGranularity", CUDA, "struct", &["*(uint64 *)arg1", "*(uint64 *)(arg1 + 8)", "arg2"]) },
    Case { output: Some("arg0"), ..case("ncclGetVersion", NCCL, "output", &[]) },
    Case { may_unwind: true, ..case("ncclGroupStart", NCCL, "registers", &[]) },
    case("ibv_fork_init", VERBS, "registers", &[]),
    case("ibv_create_srq", VERBS, "struct", &["arg0", "*(uint64 *)arg1", "*(uint64 *)(arg1 + 8)", "*(uint32 *)(arg1 + 16)"]),
    case("ibv_modify_qp", VERBS, "struct", &["arg0", "arg2", "*(uint32 *)arg1", "*(uint32 *)(arg1 + 24)", "*(uint64 *)(arg1 + 126)", "*(uint64 *)(arg0 + 52)"]),
    // Last, since ibtrace holds each later call against the failures that it has seen.
    Case { may_unwind: true, ..case("ncclAllReduce", NCCL, "registers, fails", &["arg0", "arg1", "arg2", "arg3", "arg4", "arg5", "*(uint64 *)(reg(\"sp\") + 8)"]) },
];
