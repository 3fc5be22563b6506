//! Tests in the lab's guest: a real verbs stack, driven by real NCCL and by stock programs.

mod cancellation;
mod causes;
mod counts;
mod data_path;
mod deploy;
mod diagnoses;
mod engine;
mod export;
mod following;
mod gpu;
mod hangs;
mod healthy_nccl;
mod late_attach;
mod links;
mod namespaces;
mod nccl_api;
mod old_kernel;
mod preemption;
mod preflight;
mod programs;
mod providers;
mod ring;
mod run;
mod runs;
mod snapshot;
mod sudo;
mod top;
mod tracer;
mod verbs_results;
mod whole_host;

use support::{Need, Test};

const GUEST: Need = Need::Guest;
/// The program that every case of tests/lab/case runs.
const RING: Need = Need::Lab("bin/nccl-ring");
/// The version that runs where a test names none.
const NCCL: Need = Need::Nccl("2.20.5");
const FAULTS: Need = Need::Lab("bin/faults");

/// The long tests come first, so that guests which share the work end together.
pub fn tests() -> Vec<Test> {
    let groups = [
        verbs_results::tests(),
        old_kernel::tests(),
        gpu::tests(),
        following::tests(),
        healthy_nccl::tests(),
        late_attach::tests(),
        links::tests(),
        namespaces::tests(),
        diagnoses::tests(),
        preemption::tests(),
        programs::tests(),
        data_path::tests(),
        sudo::tests(),
        whole_host::tests(),
        top::tests(),
        cancellation::tests(),
        providers::tests(),
        engine::tests(),
        nccl_api::tests(),
        runs::tests(),
        causes::tests(),
        preflight::tests(),
        snapshot::tests(),
        hangs::tests(),
        export::tests(),
        deploy::tests(),
    ];
    groups.into_iter().flatten().collect()
}
