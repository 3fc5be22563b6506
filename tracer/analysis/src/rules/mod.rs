//! The diagnoses, a file each. A rule answers only if its evidence is there: an errno alone is never a cause.

mod access_denied;
mod bad_argument;
mod bootstrap_interface;
mod collective_mismatch;
mod communicator_order;
mod cuda_driver_mismatch;
mod ends_disagree;
mod fabric_loss;
mod fabric_manager;
mod fd_limit;
mod fork_after_register;
mod gdr_disabled;
mod gid_wrong;
mod gpu_mr_registration;
mod gpu_out_of_memory;
mod gpu_stall;
mod gpu_throttled;
mod group_never_ended;
mod imex_channel_missing;
pub(crate) mod input;
mod job_exception;
mod kernel_fault;
mod library_bug;
mod link_degraded;
mod lossy_link;
mod memlock_limit;
mod mtu_mismatch;
mod nic_pair_unreachable;
mod no_cuda_device;
mod pcie_acs_iommu;
mod peer_failed_first;
mod pkey_wrong;
mod port_down;
mod qp_attr_rejected;
mod rank_asymmetry;
mod rank_gpu_mapping;
mod rank_missing;
mod rdma_cgroup_limit;
mod rdma_device_missing;
mod rdma_permission;
mod rdma_provider_missing;
mod reach;
mod reference;
mod rendezvous_address;
mod roce_missing_grh;
mod shm_exhausted;
mod slow_rank;
mod socket_fallback;
mod stale_unique_id;
mod straggler_rank;
pub(crate) mod unexplained;
mod use_after_destroy;

use prelude::*;

pub use crate::diagnosis::{Rule, Tested};

/// Whether a job runs on with this fault, only more slowly.
pub(crate) fn only_slows(rule: &Rule) -> bool {
    [
        gdr_disabled::RULE.id,
        gpu_throttled::RULE.id,
        link_degraded::RULE.id,
        lossy_link::RULE.id,
        slow_rank::RULE.id,
        socket_fallback::RULE.id,
    ]
    .contains(&rule.id)
}

/// The faults that bring about what this rule sees, if they concern the same process.
pub(crate) fn causes_of(slowdown: &Rule) -> Vec<&'static str> {
    let pairs = [
        (&fabric_loss::RULE, &link_degraded::RULE),
        (&fabric_loss::RULE, &lossy_link::RULE),
        (&link_degraded::RULE, &lossy_link::RULE),
        (&link_degraded::RULE, &slow_rank::RULE),
        (&lossy_link::RULE, &slow_rank::RULE),
        (&gpu_throttled::RULE, &slow_rank::RULE),
    ];
    let own = pairs.iter().filter(|(_, effect)| effect.id == slowdown.id);
    own.map(|(cause, _)| cause.id).collect()
}

/// What the file of a rule needs.
mod prelude {
    pub(crate) use super::{
        Check,
        input::{
            blocker::{Blocker, Reason},
            failed_call::{FailedCall, Nccl},
            preflight::Preflight,
            rendezvous::RendezvousFailure,
        },
    };
    pub use crate::{
        diagnosis::{Blame, Diagnosis, Fix, Rule, Tested, likely_if, proven_if},
        model::process::Process,
        trace::{
            Action,
            Confidence::{Likely, Possible, Proven},
            Scope,
            environment::Launcher::{Docker, Kubernetes, Shell, Slurm, Systemd},
            log::{Collective, Layer, Message, Sign, Stage},
        },
        views::{
            CausalLevel, JobView, Missing, Site,
            log::{self as logs, JobLog, LogLine},
        },
        words::{self, bytes, counted},
    };
}

/// A test that a rule makes, by what it is given.
pub(crate) enum Check {
    Call(fn(&FailedCall) -> Option<Diagnosis>),
    Rendezvous(fn(&RendezvousFailure) -> Option<Diagnosis>),
    Job(fn(&JobView) -> Vec<Diagnosis>),
    /// Of the beginning of a chain of waits. The surest answer is taken.
    Hang(fn(&JobView, &Blocker) -> Option<Diagnosis>),
    Preflight(fn(&Preflight) -> Option<Diagnosis>),
    Log(fn(&JobLog) -> Option<Diagnosis>),
    /// What comes near to the fault, and is none.
    Notes(fn(&JobView) -> Vec<String>),
}

macro_rules! register {
    ($($rule:ident),* $(,)?) => {
        pub static ALL: &[&Rule] = &[$(&$rule::RULE),*];
        /// Those of each rule in `ALL`.
        pub(crate) static CHECKS: &[&[Check]] = &[$($rule::CHECKS),*];
    };
}

// Where several rules fit one failed call, rendezvous or trial, the one with the highest priority is
// taken. For a hang or a log the surest is, and priority only breaks a tie. From the highest:
register![
    // 1. A limit that is reached, or access that is denied, fails a call whatever its arguments.
    fd_limit,
    rdma_cgroup_limit,
    memlock_limit,
    rdma_permission,
    rdma_device_missing,
    rdma_provider_missing,
    gpu_mr_registration,
    // 2. So does a dead link. One that went down under the job says more than one that is down.
    fabric_loss,
    port_down,
    // 3. This end's own arguments: a known mistake, before any illegal value, before an address.
    roce_missing_grh,
    bad_argument,
    qp_attr_rejected,
    gid_wrong,
    // 4. The other end: that it is gone, before how the ends differ, before the path between them.
    peer_failed_first,
    job_exception,
    mtu_mismatch,
    ends_disagree,
    access_denied,
    pkey_wrong,
    nic_pair_unreachable,
    rank_asymmetry,
    // 5. Misuse of a handle or a group, which makes a sound GPU look faulty.
    use_after_destroy,
    group_never_ended,
    // 6. The GPU, in the order in which a program comes to need each thing.
    no_cuda_device,
    cuda_driver_mismatch,
    fabric_manager,
    imex_channel_missing,
    gpu_out_of_memory,
    rank_gpu_mapping,
    gpu_stall,
    kernel_fault,
    // 7. The host's bus and memory, whose faults are inferred from their effects.
    pcie_acs_iommu,
    shm_exhausted,
    fork_after_register,
    // 8. The address that the job was given, before one that a peer announced.
    rendezvous_address,
    stale_unique_id,
    bootstrap_interface,
    // 9. Hangs: ranks that disagree, before one that is late, before one that was not seen.
    collective_mismatch,
    communicator_order,
    straggler_rank,
    rank_missing,
    library_bug,
    // 10. What only slows the job, and last what fits any failure.
    link_degraded,
    gpu_throttled,
    lossy_link,
    socket_fallback,
    gdr_disabled,
    slow_rank,
    unexplained,
];

pub(crate) fn checks() -> impl Iterator<Item = &'static Check> {
    CHECKS.iter().copied().flatten()
}

pub(crate) fn notes(view: &JobView) -> Vec<String> {
    let notes = checks().flat_map(|check| match check {
        Check::Notes(check) => check(view),
        _ => Vec::new(),
    });
    notes.collect()
}

pub fn by_id(id: &str) -> Option<&'static Rule> {
    ALL.iter().copied().find(|rule| rule.id == id)
}
