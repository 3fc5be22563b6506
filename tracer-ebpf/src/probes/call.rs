//! The one probe behind every traced call. Its cookie selects a spec, which says what to copy.

use aya_ebpf::{
    EbpfContext, helpers::generated::bpf_get_attach_cookie, macros::uprobe, programs::ProbeContext,
};
use ibtrace_ebpf::{
    abi::{AARCH64, PUSHED_BYTES, REGISTER_SLOTS},
    event::{Call, kind},
    spec::{ARG_SLOTS, Cookie, FAMILIES, RUNTIME_ERRORS, Spec, extra, fold as mode, role},
    state::shared,
};

use crate::{
    budget, emit, evidence, fold, frames, gate, life,
    maps::{self, CATALOG, Outer, THREADS, Thread, ThreadState},
    registers::Registers,
    task,
};

/// In the `read` bits of a stored entry event: it has not been sent, since the call may fold.
const WITHHELD: u32 = 1 << 28;
/// There too: it could not be sent.
const LOST: u32 = 1 << 27;

#[uprobe(sleepable)]
pub fn call(context: ProbeContext) -> u32 {
    capture::<true>(&context);
    0
}

/// For a kernel whose programs cannot sleep, and so cannot pause a thread.
#[uprobe]
pub fn quick_call(context: ProbeContext) -> u32 {
    capture::<false>(&context);
    0
}

#[inline(always)]
fn capture<const PAUSES: bool>(context: &ProbeContext) -> Option<()> {
    let registers = Registers::of(context);
    // SAFETY: the helper takes the program's own context.
    let cookie = Cookie(unsafe { bpf_get_attach_cookie(context.as_ptr()) });
    let spec = CATALOG
        .get(cookie.spec().into())
        .filter(|_| maps::load(shared::STOPPED) == 0)?;
    let popped = if cookie.role() == role::RETURN {
        PUSHED_BYTES
    } else {
        cookie.pushed().wrapping_neg()
    };
    let mut event = Call {
        head: task::head(kind::CALL)?,
        cookie,
        frame: registers.stack_pointer().wrapping_sub(popped),
        read: 0,
        errno: 0,
        result: registers.result(),
        args: registers.arguments(),
    };
    let known = thread(event.head.tid);
    if cookie.is_entry() {
        let thread = known.or_else(|| add_thread(&event))?;
        enter(spec, &mut event, thread, registers);
        if cookie.has_gate() {
            gate::first_call::<PAUSES>(&event);
        }
        None
    } else {
        let thread = known?;
        leave::<PAUSES>(spec, &mut event, thread, registers)
    }
}

#[inline(always)]
fn thread(tid: u32) -> Option<&'static mut Thread> {
    // SAFETY: only the thread itself uses its entry.
    THREADS.get_ptr_mut(tid).map(|at| unsafe { &mut *at })
}

#[inline(always)]
fn add_thread(entry: &Call) -> Option<&'static mut Thread> {
    // SAFETY: `Thread` is plain integers.
    static FRESH: Thread = unsafe { core::mem::zeroed() };
    if THREADS.insert(entry.head.tid, &FRESH, 0).is_err() {
        maps::store(shared::CROWDED, 1);
        emit::lose(entry);
    }
    thread(entry.head.tid)
}

#[inline(always)]
fn enter(
    spec: &Spec,
    event: &mut Call,
    Thread {
        frames,
        state: thread,
    }: &mut Thread,
    registers: Registers,
) -> Option<()> {
    if let Some(entered) = frames.entry_of(event) {
        // While a process's links are being replaced, the old and the new one both fire.
        if entered.cookie.0 != event.cookie.0 {
            return None;
        }
        // The same call was made here before, and left unseen.
        frames.end(event);
    }
    budget::charge(spec, event, thread);
    let outer = &mut thread.outer[usize::from(spec.family) % FAMILIES];
    let followed = event.cookie.role() == role::ENTRY;
    let inside = is_inside(outer, event, registers);
    if inside && spec.fold != mode::NONE {
        // A library's polls of itself are no calls of the job's, and must not be counted as such.
        return None;
    }
    if spec.extra == extra::SHARED_FILE {
        evidence::shared_file(event)?;
    }
    if inside {
        event.read |= Call::NESTED;
    } else if followed {
        // A probe that is shed misses its last exit. So such a call can hold only a call of the
        // same name, which is how an interposing library passes it on.
        let only = if spec.sheddable == 0 {
            0
        } else {
            u32::from(event.cookie.spec()) + 1
        };
        *outer = Outer {
            frame: event.frame,
            // A return probe is about to replace it, so it is not worth a read.
            return_address: if event.cookie.has_return_probe() && !AARCH64 {
                u64::MAX
            } else {
                registers.return_address(event.frame).unwrap_or(0)
            },
            function: event.cookie.function(),
            only,
        };
    }

    read_stack_arguments(spec, event);
    if spec.fold == mode::UNTIL_SUCCESS || (followed && fold::may_fold(spec, event)) {
        event.read |= WITHHELD;
    } else if !emit::call(event, &spec.entry) {
        event.read |= LOST;
    }
    if followed {
        frames.begin(event);
    }
    Some(())
}

/// Whether the call is made from within `outer`. An exception or a `longjmp` leaves a call with no
/// exit, and then the word in which it kept its return address is soon used for something else.
#[inline(always)]
fn is_inside(outer: &Outer, event: &Call, registers: Registers) -> bool {
    // A tail call reuses the frame; but so does the same call, made again after it was left.
    if outer.frame < event.frame
        || (outer.frame == event.frame && outer.function == event.cookie.function())
    {
        return false;
    }
    // A return probe puts its trampoline there, which is the start of a page.
    let is_intact =
        |word: u64| word == outer.return_address || (word != 0 && word.is_multiple_of(4096));
    (outer.only == 0 || outer.only == u32::from(event.cookie.spec()) + 1)
        && registers
            .outer_return_address(event.frame, outer.frame)
            .is_some_and(is_intact)
}

#[inline(always)]
fn read_stack_arguments(spec: &Spec, event: &mut Call) {
    let slots = usize::from(spec.stack_slots).min(ARG_SLOTS - REGISTER_SLOTS);
    let to = event.args[REGISTER_SLOTS..].as_mut_ptr().cast();
    let from = event.frame.wrapping_add(PUSHED_BYTES);
    // SAFETY: `slots` is at most the number of words that follow the registers.
    if slots > 0 && unsafe { task::copy_from_user(to, slots as u32 * 8, from) } {
        event.read |= Call::STACK_READ;
    }
}

#[inline(always)]
fn leave<const PAUSES: bool>(
    spec: &Spec,
    event: &mut Call,
    Thread {
        frames,
        state: thread,
    }: &mut Thread,
    registers: Registers,
) -> Option<()> {
    // Without an entry, the call began before its probes did, or the instruction was reached by
    // another call or as a jump within this one.
    let entered = frames.entry_of(event)?;
    frames::copy::<ARG_SLOTS, _>(&mut event.args, &entered.args);
    let outer = &mut thread.outer[usize::from(spec.family) % FAMILIES];
    if outer.frame <= event.frame {
        outer.frame = 0;
    }
    report::<PAUSES>(spec, entered, event, thread, registers);
    frames.end(event);
    Some(())
}

#[inline(always)]
fn report<const PAUSES: bool>(
    spec: &Spec,
    entered: &Call,
    event: &mut Call,
    thread: &mut ThreadState,
    registers: Registers,
) {
    let returned = event.cookie.role() != role::TAIL_SITE;
    let (failed, code) = if returned {
        evidence::failure(spec, event)
    } else {
        (false, 0)
    };
    let failure = failed.then_some(code);
    if spec.fold == mode::UNTIL_SUCCESS
        && !failure.is_some_and(|code| RUNTIME_ERRORS.contains(&code))
    {
        if failure.is_none() {
            budget::retire(event);
        }
        return;
    }
    let completed_well = spec.extra != extra::COMPLETIONS
        || !returned
        || evidence::send_failed_completions(event) == 0;
    let outcome = fold::outcome(spec, event, failure).filter(|_| returned && completed_well);
    if entered.read & WITHHELD != 0
        && outcome.is_some_and(|outcome| fold::absorb(spec, entered, event, outcome))
    {
        return;
    }

    let may_begin_run = outcome.is_some() && fold::flush(spec, event);
    let entry_sent = match entered.read & (WITHHELD | LOST) {
        WITHHELD => emit::call(entered, &spec.entry),
        flags => flags == 0,
    };
    if !entry_sent {
        return;
    }
    if failed {
        let caller = evidence::Caller::at_exit(event, registers);
        evidence::explain(spec, event, code, thread, &caller);
    }
    if (failed && !spec.is_benign(code)) || !completed_well || spec.extra == extra::NEWS {
        life::urge(&event.head, event.head.time);
    }
    if PAUSES && returned {
        crate::pause::if_due(spec, event, failed, code, thread);
    }
    if may_begin_run {
        event.read |= Call::FOLDS;
    }
    // Calls may be folded only into one that the tracer has.
    if let (true, true, Some(outcome)) = (emit::call(event, &spec.exit), may_begin_run, outcome) {
        fold::begin(spec, event, outcome);
    }
}
