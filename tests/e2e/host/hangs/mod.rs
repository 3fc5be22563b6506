//! Jobs that hang: real NCCL on the stand-in GPU.

mod live;
pub mod pytorch;
pub mod ranks;
mod snapshots;
mod traced;
mod untraced;
mod waits;

use support::Test;

pub fn tests() -> Vec<Test> {
    let traced = traced::tests().into_iter().map(|test| test.under("traced"));
    let snapshots = snapshots::tests().into_iter();
    let snapshots = snapshots.map(|test| test.under("snapshot"));
    let pytorch = pytorch::tests()
        .into_iter()
        .map(|test| test.under("pytorch"));
    let waits = waits::tests().into_iter().map(|test| test.under("waits"));
    let of_c = traced.chain(live::tests()).chain(snapshots);
    let untraced = untraced::tests().into_iter();
    let untraced = untraced.map(|test| test.under("untraced"));
    of_c.chain(pytorch).chain(untraced).chain(waits).collect()
}
