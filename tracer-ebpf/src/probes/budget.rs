//! Keeps account of the time that probes take from each thread, and asks for probes to be removed.

use ibtrace_ebpf::{
    event::{Call, Head, kind},
    spec::Spec,
    state::{BUDGET_WINDOW_NS, shared},
};

use crate::{
    life,
    maps::{self, SPENT, ThreadState},
};

pub const MILLION: u64 = 1_000_000;
/// How many sheddable calls beyond the budget it takes to shed a probe. A prime, so that a loop of
/// a few calls does not always end on the same one.
const SAMPLE: u32 = 61;
/// Shedding a probe frees one part in so many of the allowance.
const RELIEF: u64 = 16;
/// The tracer needs a moment to remove a probe; it is not told again meanwhile.
pub const REMIND_NS: u64 = 1_000_000_000;

/// Charges the thread for a call. Over the budget, it names a function to shed.
#[inline(never)]
pub fn charge(spec: &Spec, event: &Call, thread: &mut ThreadState) -> bool {
    let (budget, now, function) = (
        maps::load(shared::BUDGET),
        event.head.time,
        event.cookie.function(),
    );
    if budget == 0 {
        return false;
    }
    let allowance = BUDGET_WINDOW_NS / MILLION * budget;
    let earned = now.wrapping_sub(thread.charged_at).min(BUDGET_WINDOW_NS) * budget / MILLION;
    let cost = maps::load(shared::CALL_COST) + event.cookie.steps() * maps::load(shared::STEP_COST);
    let debt = thread.debt.saturating_sub(earned) + cost;
    let known = thread.reported == function && now.wrapping_sub(thread.reported_at) < REMIND_NS;
    // This probe is on its way out. Its last calls must not leave the next, blameless one over the budget.
    let debt = if known {
        debt.min(allowance - allowance / RELIEF)
    } else {
        debt
    };
    (thread.debt, thread.charged_at) = (debt.min(allowance), now);
    if debt <= allowance / 2 {
        thread.excess = 0;
    }
    if spec.sheddable == 0 || debt <= allowance {
        return false;
    }

    // Of the calls beyond the budget one is picked, so a function's chance goes by its share of them.
    thread.excess += 1;
    if thread.excess < SAMPLE {
        return false;
    }
    thread.excess = 0;
    thread.debt = allowance - allowance / RELIEF;
    (thread.reported, thread.reported_at) = (function, now);
    life::announce(
        Head {
            kind: kind::HOT,
            ..event.head
        },
        function.into(),
    )
}

/// Says that the function's probe has done its work in this process.
#[inline(never)]
pub fn retire(event: &Call) -> bool {
    let key = u64::from(event.head.pid) << 32 | u64::from(event.cookie.function());
    // SAFETY: the value is copied at once, and any bytes are valid for it.
    let said =
        unsafe { SPENT.get(key) }.is_some_and(|at| event.head.time.wrapping_sub(*at) < REMIND_NS);
    !said
        && SPENT.insert(key, event.head.time, 0).is_ok()
        && life::announce(
            Head {
                kind: kind::SPENT,
                ..event.head
            },
            event.cookie.function().into(),
        )
}
