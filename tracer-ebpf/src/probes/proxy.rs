//! The probe on the hooks of NCCL's proxy thread. Their cost has an account of its own, so that they
//! never cause a traced call to be shed.

use aya_ebpf::{
    EbpfContext, helpers::generated::bpf_get_attach_cookie, macros::uprobe, programs::ProbeContext,
};
use ibtrace_ebpf::{
    event::{Head, kind},
    proxy::{Cookie, Event, SEND_WAIT, hook},
    state::{BUDGET_WINDOW_NS, shared},
};

use crate::{
    budget::{MILLION, REMIND_NS},
    emit, life,
    maps::{self, PROXIES, ProxyAccount},
    registers::Registers,
    task,
};

#[uprobe(sleepable)]
pub fn proxy(context: ProbeContext) -> u32 {
    report(&context);
    0
}

#[inline(always)]
fn report(context: &ProbeContext) -> Option<()> {
    // SAFETY: the helper takes the program's own context.
    let cookie: Cookie = bytemuck::cast(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    let head = task::head(kind::PROXY).filter(|_| maps::load(shared::STOPPED) == 0)?;
    charge(&head, cookie.steps.into());
    let [sub, args, step, state, ..] = Registers::of(context).arguments();
    if cookie.hook == hook::SENT && (step as u32 != 0 || state as u32 != SEND_WAIT) {
        return None;
    }
    // An odd count is that of `ncclSend` or `ncclRecv`.
    let count: u64 = task::user(args.wrapping_add(cookie.number.into()))?;
    if !count.is_multiple_of(2) {
        return None;
    }
    let [pattern, function] = task::user(args.wrapping_add(cookie.pattern.into()))?;
    let rank =
        u64::from(sub as u8) * u64::from(cookie.sub_words) * 8 + u64::from(cookie.rank_ints) * 4;
    emit::fact(&Event {
        head,
        args,
        number: count / 2,
        rank: task::user(args.wrapping_add(rank))?,
        pattern,
        function,
        hook: cookie.hook.into(),
    });
    Some(())
}

/// Over the budget, it asks for the process's hooks to be paused.
#[inline(always)]
fn charge(head: &Head, steps: u64) -> Option<()> {
    static FRESH: ProxyAccount = ProxyAccount {
        debt: 0,
        charged_at: 0,
        reported_at: 0,
    };
    let budget = maps::load(shared::BUDGET);
    if budget == 0 {
        return None;
    }
    let account = PROXIES.get_ptr_mut(head.tid).or_else(|| {
        PROXIES.insert(head.tid, &FRESH, 0).ok()?;
        PROXIES.get_ptr_mut(head.tid)
    })?;
    // SAFETY: only the thread itself uses its entry.
    let account = unsafe { &mut *account };
    let allowance = BUDGET_WINDOW_NS / MILLION * budget;
    let idle = head.time.wrapping_sub(account.charged_at);
    let earned = idle.min(2 * BUDGET_WINDOW_NS) * budget / MILLION;
    let cost = maps::load(shared::CALL_COST) + steps * maps::load(shared::STEP_COST);
    // What the hooks cost until they are gone shortens their next turn.
    let debt = (account.debt.saturating_sub(earned) + cost).min(2 * allowance);
    (account.debt, account.charged_at) = (debt, head.time);
    if debt > allowance && head.time.wrapping_sub(account.reported_at) > REMIND_NS {
        account.reported_at = head.time;
        let kind = kind::HOT_PROXY;
        life::announce(Head { kind, ..*head }, 0);
    }
    Some(())
}
