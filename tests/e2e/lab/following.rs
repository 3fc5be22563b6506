//! The host's tests of following a job, on kernels that hold and link its processes in other ways.

use support::{OldKernel, Test};

use crate::host::{debuggers, first_call, forks, hooks};

pub fn tests() -> Vec<Test> {
    let [attach, launch] = hooks::with_ucx().map(|test| test.under("hooks"));
    let in_turn = first_call::each_way_in_turn().under("first_call");
    let at_once = first_call::all_ways_at_once().under("first_call");
    let tests = [
        attach.on_old_kernel(OldKernel::Always),
        in_turn.on_old_kernel(OldKernel::Always),
        launch.only_in_full(),
        debuggers::backtrace().under("debuggers").only_in_full(),
        forks::take_few_links().under("forks").only_in_full(),
        // On the old kernel a thread that waits at a gate blocks the links of its siblings.
        at_once.on_old_kernel(OldKernel::Never).only_in_full(),
    ];
    tests.map(Test::in_guest).into()
}
