//! What the follower does about each step in the life of a process.

use ibtrace_ebpf::{
    event::{Life, kind},
    state::Ticket,
};

use super::{
    Follower, MAX_ANCESTORS, contexts,
    debuggers::is_ptraced,
    group::Group,
    member::{Image, JobMember},
    races::{self, Race},
};
use crate::{
    Notice,
    elf::Gate,
    host::{clock, memory::Memory, process},
    kernel::Wire,
    trace::{Exit, GapKind, Process, Record, Status, Time},
};

/// They fork for nearly every command, and can open sockets, but are no part of a rendezvous.
const SHELLS: [&str; 3] = ["bash", "zsh", "ksh"];

impl Follower {
    pub(super) fn handle(&mut self, event: &Life) {
        let (pid, time) = (event.head.pid, clock::at(event.head.time));
        self.with_member(pid, |follower, member| match event.head.kind {
            kind::START_GATE => member.doubt = None,
            kind::EXEC_GATE if member.borrows_memory => member.doubt = None,
            // This says nothing about whether it has waited.
            kind::DEBUGGED => {}
            _ => follower.settle_doubt(member, true),
        });
        match event.head.kind {
            kind::FORK | kind::VFORK => self.forked(
                pid,
                event.value as u32,
                event.head.kind == kind::VFORK,
                time,
            ),
            kind::EXIT => self.exited(pid, time, Status::from_wait(event.value as u32)),
            kind::DEBUGGED => self.debugged(pid, event.value != 0),
            kind::URGENT => self.surveyor.reporter.tell_at(time, Notice::Urgent),
            kind::HOT_PROXY => self.with_member(pid, Self::pause_hooks),
            kind::HOT | kind::SPENT => {
                self.remove_probe(pid, event.value as u32, event.head.kind == kind::SPENT)
            }
            _ => {
                let known = self.members.remove(&pid);
                // An event can come after its process's exit, and no second exit would follow.
                let lives = known.is_some() || !self.is_stranger(pid);
                let mut member = known.unwrap_or_else(|| JobMember::new(pid, Vec::new()));
                self.changed(&mut member, event, time);
                self.members.insert(pid, member);
                self.has_had_members = true;
                if !lives {
                    self.forget(pid);
                }
            }
        }
    }

    fn changed(&mut self, member: &mut JobMember, event: &Life, time: Time) {
        match event.head.kind {
            kind::EXEC => {
                // The links were tied to a thread that the exec has ended or renamed.
                let is_untied = event.value != 0 || member.scope.tid != member.pid();
                if is_untied || self.linker.has_unsafe_gates(member) {
                    self.drop_links(member);
                    member.scope.tid = member.pid();
                }
                let earlier = std::mem::take(&mut member.image);
                (member.skips_sockets, member.borrows_memory) = (false, false);
                // The look that an earlier exec called for may have come after this one too.
                let shows_this = |seen: &Process| {
                    let now = || process::describe(seen.pid, member.scope.tid, Vec::new());
                    member.has_executed && seen.time > time && now().command == seen.command
                };
                if earlier.description.as_ref().is_some_and(shows_this) {
                    member.image.description = earlier.description;
                    member.image.recorded = earlier.recorded;
                }
                member.has_executed = true;
                // For a newcomer every microsecond counts, and the guess is nearly always right.
                if member.gates.is_empty() {
                    self.gate_system_loader(member);
                }
                let outcome = self.cover(member);
                if outcome.is_err() || !member.was_gated_at(time) {
                    self.note_race(member, time, outcome);
                }
            }
            kind::GATE => {
                if event.value == 0 {
                    let _ = self.cover(member);
                } else if Memory::of(member.scope.tid).is_some_and(|memory| {
                    contexts::place(&mut self.surveyor, member, &memory, event.value)
                }) {
                    self.surveyor.describe(member);
                    let _ = self.linker.probe_all(member);
                }
            }
            kind::FIRST_CALL_GATE => {
                let opens_sockets = |group: &Group| group.kind.sockets;
                let Image {
                    placed, inherited, ..
                } = &mut member.image;
                let groups = || placed.iter().map(|placed| &placed.group);
                // A child that only looks up a name may still never call the other libraries.
                let only_sockets =
                    groups().any(|it| it.holds(event.value as u32) && opens_sockets(it));
                for group in groups().filter(|it| !only_sockets || opens_sockets(it)) {
                    inherited.remove(&group.id);
                }
                let _ = self.probe(member);
            }
            kind::EXEC_GATE => drop(self.gate_loader_in_root(member)),
            kind::PARENT_GATE => self.hold_parent(member, event),
            kind::GATE_EXPIRED => {
                let outcome = self.cover(member);
                self.note_race(member, time, outcome);
            }
            kind::ANCHOR_EXIT => {
                // The kernel keeps probes in a process only for as long as that thread lives.
                let Some(tid) = process::live_thread(member.pid(), Some(event.head.tid)) else {
                    return;
                };
                self.drop_links(member);
                member.scope.tid = tid;
                let outcome = self.cover(member);
                self.note_race(member, time, outcome);
            }
            _ => {}
        }
        if matches!(
            event.head.kind,
            kind::GATE | kind::START_GATE | kind::EXEC_GATE | kind::FIRST_CALL_GATE
        ) {
            self.release(Ticket::of(&event.head));
        }
    }

    /// Lets a thread that waits go on.
    pub(super) fn release(&mut self, ticket: Ticket) {
        let _ = self.waiting.remove(&Wire(ticket));
    }

    /// The old links are closed after the new ones have been made, since closing is never quick.
    fn drop_links(&mut self, member: &mut JobMember) {
        self.renew_hooks(member);
        self.linker.closer.add(member.take_links());
        member.generation = member.generation.wrapping_add(1);
    }

    /// The child inherits its parent's breakpoints, but they report nothing until it has links.
    fn forked(&mut self, pid: u32, parent_pid: u32, borrows_memory: bool, time: Time) {
        self.forget(pid);
        let parent = self.members.get(&parent_pid);
        let ancestors = [parent_pid].into_iter().chain(
            parent
                .into_iter()
                .flat_map(|parent| parent.ancestors.iter().copied()),
        );
        let mut child = JobMember::new(pid, ancestors.take(MAX_ANCESTORS).collect());
        let inherits = parent.is_some();
        let is_debugged = parent.is_some_and(|parent| parent.debuggee == Some(parent_pid));
        child.image = parent
            .map(|parent| parent.image.clone())
            .unwrap_or_default();
        let program = child
            .image
            .modules()
            .next()
            .and_then(|module| module.mapping.path.rsplit('/').next());
        child.skips_sockets = program.is_some_and(|name| SHELLS.contains(&name));
        // A child of vfork may only execute a program or exit. One of `clone` may do anything.
        child.borrows_memory = borrows_memory;
        if borrows_memory && child.image.has_libraries() {
            child.doubt = Some(Race::new(time, races::IN_BORROWED_MEMORY));
        }
        child.image.placed.retain(|placed| {
            !(borrows_memory || (child.skips_sockets && placed.group.kind.sockets))
        });

        child.image.inherited = child.image.placed.iter().map(|it| it.group.id).collect();
        if is_debugged && is_ptraced(pid) {
            self.leave_to_debugger(&mut child, pid);
        }

        self.gate_system_loader(&mut child);
        // A parent that is yet to be adopted has no image to hand down.
        let gated = match (inherits, borrows_memory) {
            (false, _) => self.cover(&mut child),
            (true, false) => self.linker.gate_all(&mut child).map(drop),
            (true, true) => self.linker.gate_each(&mut child, Gate::Loader).map(drop),
        };
        self.surveyor.describe(&mut child);
        let linked = gated.and_then(|()| self.probe(&mut child));
        if !child.image.placed.is_empty() && (linked.is_err() || !process::has_never_run(pid)) {
            child.doubt = Some(Race::new(time, races::AFTER_FORK));
        }
        if child.image.has_libraries() && !self.linker.prober.has_multi_links() {
            let detail = "it is a forked child, which on this kernel is traced only from the call with which it starts to use a library, such as cuInit";
            self.surveyor
                .reporter
                .gap(GapKind::Bypassed, Some(pid), detail);
        }
        self.members.insert(pid, child);
    }

    fn exited(&mut self, pid: u32, time: Time, status: Status) {
        // Pipelines end in SIGPIPE all the time.
        let killed = status
            .signal
            .is_some_and(|signal| i32::from(signal) != libc::SIGPIPE)
            && self.surveyor.sockets_anywhere;
        if killed || self.members.get(&pid).is_some_and(|member| member.is_known) {
            let exit = Box::new(Record::Exit(Exit { time, pid, status }));
            self.surveyor.reporter.tell_at(time, Notice::Record(exit));
        }
        self.forget(pid);
    }

    pub(super) fn forget(&mut self, pid: u32) {
        if let Some(mut member) = self.members.remove(&pid) {
            self.linker.closer.add(member.take_links());
            self.pauses.forget(pid);
            self.hooks_due.remove(&pid);
        }
    }
}
