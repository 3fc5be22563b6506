//! NCCL's communicators, as snapshots read them from the memory of tests/fixtures/worker.c.

mod counts;
mod proxy;
mod soak;
pub mod workers;

use support::Test;

use super::group;

pub fn tests() -> Vec<Test> {
    let groups = [
        group("counts", counts::tests()),
        group("proxy", proxy::tests()),
        group("soak", soak::tests()),
    ];
    groups.into_iter().flatten().collect()
}
