//! The host's tests of following a job, on kernels that hold and link its processes in other ways.

use support::{OldKernel, Test};

use crate::host::{debuggers, first_call, forks, hooks};

pub fn tests() -> Vec<Test> {
    let topics = [
        ("hooks", hooks::with_ucx()),
        ("debuggers", vec![debuggers::backtrace()]),
        ("first_call", vec![first_call::every_way_to_spawn()]),
        ("forks", vec![forks::take_few_links()]),
    ];
    let in_both_guests = |test: Test| test.in_guest().on_old_kernel(OldKernel::Always);
    let under =
        |(topic, tests): (&'static str, Vec<Test>)| tests.into_iter().map(|it| it.under(topic));
    topics
        .into_iter()
        .flat_map(under)
        .map(in_both_guests)
        .collect()
}
