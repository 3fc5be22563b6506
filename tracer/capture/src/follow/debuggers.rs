//! Leaves a process to its debugger, and takes it back afterwards.
//!
//! The two cannot share it. The kernel keeps for itself a debugger's breakpoint on a probed
//! instruction, and a return probe hides the caller from a backtrace.

use super::{Follower, member::JobMember};
use crate::{Notice, host::process::Status, trace::GapKind};

/// The thread that has attached to `pid` with ptrace.
fn debugger_of(pid: u32) -> Option<u32> {
    Status::of(pid)
        .ok()?
        .number("TracerPid")
        .filter(|tid| *tid != 0)
}

pub fn is_ptraced(pid: u32) -> bool {
    debugger_of(pid).is_some()
}

impl Follower {
    pub(super) fn debugged(&mut self, pid: u32, at_exec: bool) {
        // gdb and strace try ptrace out on copies of themselves.
        let is_trial = |it: &JobMember| !(at_exec || it.has_executed || it.image.has_libraries());
        let debugger = debugger_of(pid).and_then(|tid| Status::of(tid).ok()?.number("Tgid"));
        let is_copy = |it: &JobMember| debugger.is_none_or(|pid| it.ancestors.contains(&pid));
        if self
            .members
            .get(&pid)
            .is_some_and(|it| is_trial(it) && is_copy(it))
        {
            return;
        }
        // A probe in the debugger, or in the shell that started it, would take its breakpoints in
        // the C library too.
        let launchers = debugger
            .and_then(|pid| self.members.get(&pid))
            .map(|it| &it.ancestors);
        let is_plain = |pid: &&u32| {
            self.members
                .get(pid)
                .is_some_and(|it| !it.image.has_libraries())
        };
        let launchers: Vec<_> = launchers
            .into_iter()
            .flatten()
            .filter(is_plain)
            .copied()
            .collect();
        for party in [pid].into_iter().chain(debugger).chain(launchers) {
            self.with_member(party, |follower, member| {
                follower.leave_to_debugger(member, pid)
            });
        }
    }

    pub(super) fn leave_to_debugger(&mut self, member: &mut JobMember, debuggee: u32) {
        let pid = member.pid();
        if member.debuggee == Some(pid) {
            return;
        }
        member.debuggee = Some(debuggee);
        member.generation = member.generation.wrapping_add(1);
        self.renew_hooks(member);
        self.linker.closer.add_urgent(member.take_links());
        let reporter = &self.surveyor.reporter;
        reporter.tell(Notice::Unprobed(pid));
        if self.is_bystander(member) {
            self.unseen_bystanders += 1;
        } else if pid == debuggee || member.image.has_libraries() {
            let detail = "it is not traced while a debugger is at work, since probes would spoil breakpoints and backtraces";
            reporter.gap(GapKind::ProbeRefused, Some(pid), detail);
        }
    }

    pub(super) fn take_back_from_debugger(&mut self, member: &mut JobMember) {
        if member.debuggee.take_if(|pid| !is_ptraced(*pid)).is_some() {
            let _ = self.cover(member);
            self.catch_up(
                member,
                "it ran under a debugger; its calls in that time are unknown",
            );
        }
    }
}
