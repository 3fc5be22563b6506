//! Probes the hooks of NCCL's proxy threads, and pauses them when they exceed the budget.
//!
//! They only sample, and no diagnosis needs them. So neither a pause nor a refusal is a gap.

use std::time::Duration;

use super::{Follower, member::JobMember, patches::Code};
use crate::{
    Notice,
    host::clock,
    kernel::{prober::Program, sys::Fires},
    trace::Time,
};

/// A pause ends at a multiple of this by the time of day, so that all hosts sample the same
/// collectives. Classic links are slow to close.
const PERIOD: Duration = Duration::from_secs(10);
const CLASSIC_PERIOD: Duration = Duration::from_secs(60);
/// The old links must be gone by then.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

impl Follower {
    /// Hooks the processes that the reader has asked for, and those whose pause is over.
    pub(super) fn hook_proxies(&mut self) {
        let (mut pid, now) = ([0; 4], clock::now());
        while self.wants_hooks.recv(&mut pid).is_ok() {
            self.hooks_due.entry(u32::from_ne_bytes(pid)).or_insert(now);
        }
        let due = self.hooks_due.extract_if(|_, time| *time <= now);
        for (pid, _) in due.collect::<Vec<_>>() {
            self.with_member(pid, Self::hook);
            // Those who wait at a gate go first.
            self.serve();
        }
    }

    fn hook(&mut self, member: &mut JobMember) {
        if member.debuggee.is_some() {
            return self.pause_hooks(member);
        }
        // After an exec, they may be those of the program before.
        self.unhook(member);
        let found =
            (member.image.modules()).find_map(|it| Some((it.clone(), it.file.hooks(&it.handle)?)));
        let Some((module, hooks)) = found else {
            return;
        };
        let code = Code::of(member);
        if (hooks.sites.iter()).any(|(at, _)| code.differs(&module, *at, *at)) {
            return;
        }
        let linked = self.linker.prober.link(
            Program::Proxy,
            &module.handle,
            &hooks.sites,
            Fires::AtSite,
            member.scope,
            &mut member.hooks,
        );
        match linked {
            Ok(()) => (self.surveyor.reporter).tell(Notice::Hooks(member.pid(), Some(hooks))),
            Err(_) => self.unhook(member),
        }
    }

    fn unhook(&mut self, member: &mut JobMember) {
        if !member.hooks.is_empty() {
            let pid = member.pid();
            self.surveyor.reporter.tell(Notice::Hooks(pid, None));
            (self.linker.closer).add_urgent(std::mem::take(&mut member.hooks));
        }
    }

    pub(super) fn pause_hooks(&mut self, member: &mut JobMember) {
        self.unhook(member);
        let period = match self.linker.prober.has_multi_links() {
            true => PERIOD,
            false => CLASSIC_PERIOD,
        };
        let earliest = clock::now().0 + SHORTEST_PAUSE.as_nanos() as u64;
        let end = Time(earliest.next_multiple_of(period.as_nanos() as u64));
        self.hooks_due.entry(member.pid()).or_insert(end);
    }

    /// For a process that is about to lose all its links.
    pub(super) fn renew_hooks(&mut self, member: &mut JobMember) {
        if !member.hooks.is_empty() {
            self.pause_hooks(member);
        }
    }
}
