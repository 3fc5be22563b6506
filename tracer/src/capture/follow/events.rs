//! What the follower does about each step in the life of a process.

use std::time::Duration;

use ibtrace_ebpf::{
    event::{Head, Life, kind},
    state::Ticket,
};

use super::{Follower, Gone, MAX_ANCESTORS, contexts, member::Member};
use crate::{
    capture::{Notice, Target, kernel::Wire, surroundings::Glimpse},
    host::{clock, memory::Memory, process, view::View},
    trace::{Exit, GapKind, Process, Record, Status, Time},
};

/// Too short for a new program to load a library, call it and unload it again.
const BLINK: Duration = Duration::from_millis(10);
/// Each link that waits to be closed holds a descriptor.
const MAX_BACKLOG: usize = 16_384;
/// They fork for nearly every command, and can open sockets, but are no part of a rendezvous.
const SHELLS: [&str; 3] = ["bash", "zsh", "ksh"];

impl Follower {
    pub(super) fn handle(&mut self, event: &Life) {
        let (pid, time) = (event.head.pid, clock::at(event.head.time));
        match event.head.kind {
            kind::FORK | kind::VFORK => {
                self.forked(pid, event.value as u32, event.head.kind == kind::VFORK)
            }
            kind::EXIT => self.exited(pid, time, Status::from_wait(event.value as u32)),
            kind::PAUSE => self.paused(event.head),
            kind::URGENT => self.surveyor.reporter.tell(Notice::Urgent(time)),
            kind::HOT | kind::SPENT => {
                self.remove_probe(pid, event.value as u32, event.head.kind == kind::SPENT)
            }
            _ => {
                let known = self.members.remove(&pid);
                // An event can come after its process's exit, and no second exit would follow.
                let lives = known.is_some() || !self.is_stranger(pid);
                let mut member = known.unwrap_or_else(|| Member::new(pid, Vec::new()));
                self.changed(&mut member, event, time);
                self.members.insert(pid, member);
                self.has_had_members = true;
                if !lives {
                    self.forget(pid);
                }
            }
        }
    }

    /// A view that comes after the thread has gone on is not of that moment.
    fn paused(&mut self, head: Head) {
        let (Head { pid, tid, .. }, ticket) = (head, Wire(Ticket::of(&head)));
        let is_waiting = || self.waiting.get(&ticket, 0).is_ok();
        let view = is_waiting().then(|| View::take(pid, tid)).flatten();
        if let Some(view) = view.filter(|_| is_waiting()) {
            let time = clock::at(head.time);
            let _ = self.glimpses.try_send(Glimpse {
                pid,
                tid,
                time,
                view,
            });
        }
        let _ = self.waiting.remove(&ticket);
        self.surveyor
            .reporter
            .tell(Notice::Urgent(clock::at(head.time)));
    }

    fn changed(&mut self, member: &mut Member, event: &Life, time: Time) {
        match event.head.kind {
            kind::EXEC => {
                if event.value != 0 || member.scope.tid != member.pid() {
                    // The links were tied to a thread that the exec has ended or renamed.
                    self.drop_links(member);
                    member.scope.tid = member.pid();
                }
                let earlier = std::mem::take(&mut member.image);
                member.skips_sockets = false;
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
                let _ = self.waiting.remove(&Wire(Ticket::of(&event.head)));
            }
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
    }

    /// The old links are closed after the new ones have been made, since closing is never quick.
    fn drop_links(&mut self, member: &mut Member) {
        self.linker.closer.add(member.take_links());
        member.generation = member.generation.wrapping_add(1);
    }

    /// The child inherits its parent's breakpoints, but they report nothing until it has links.
    fn forked(&mut self, pid: u32, parent_pid: u32, borrows_memory: bool) {
        self.forget(pid);
        let parent = self.members.get(&parent_pid);
        let ancestors = [parent_pid].into_iter().chain(
            parent
                .into_iter()
                .flat_map(|parent| parent.ancestors.iter().copied()),
        );
        let mut child = Member::new(pid, ancestors.take(MAX_ANCESTORS).collect());
        let inherits = parent.is_some();
        child.image = parent
            .map(|parent| parent.image.clone())
            .unwrap_or_default();
        let program = child
            .image
            .modules()
            .next()
            .and_then(|module| module.mapping.path.rsplit('/').next());
        child.skips_sockets = program.is_some_and(|name| SHELLS.contains(&name));
        // A child of vfork may only execute a program or exit.
        child.image.placed.retain(|placed| {
            !(borrows_memory || (child.skips_sockets && placed.group.kind.sockets))
        });

        if !child.image.placed.is_empty() && self.linker.closer.backlog() > MAX_BACKLOG {
            child.image.placed.clear();
            let detail = "the job forks faster than this kernel removes probes, so the libraries that this child inherited are not traced";
            self.surveyor
                .reporter
                .gap(GapKind::ProbeRefused, Some(pid), detail);
        }

        self.gate_system_loader(&mut child);
        // A parent that is yet to be adopted has no image to hand down.
        let gated = if inherits {
            self.linker.gate_all(&mut child).map(drop)
        } else {
            self.cover(&mut child)
        };
        self.surveyor.describe(&mut child);
        let linked = gated.and_then(|()| self.linker.probe_all(&mut child));
        if !child.image.placed.is_empty() && (linked.is_err() || !process::has_never_run(pid)) {
            let detail = "it ran for a moment after its fork before it had probes; calls in that moment are unknown";
            self.surveyor
                .reporter
                .gap(GapKind::LateProbe, Some(pid), detail);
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
            self.surveyor.reporter.tell(Notice::Record(
                time,
                Box::new(Record::Exit(Exit { time, pid, status })),
            ));
        }
        self.forget(pid);
    }

    pub(super) fn forget(&mut self, pid: u32) {
        if let Some(mut member) = self.members.remove(&pid) {
            self.linker.closer.add(member.take_links());
            self.pauses.forget(pid);
        }
    }

    /// Records what may have been missed of a process that could run unchecked from `time` until now.
    fn note_race(&mut self, member: &mut Member, time: Time, outcome: Result<(), Gone>) {
        let late = member.probed_after(time);
        let detail: String = match outcome {
            Err(Gone) => "it ended before it could be probed; any calls that it made are unknown".into(),
            Ok(()) if !late.is_empty() => format!("it may have called {} before the probes were in place", late.join(" and ")),
            Ok(()) if clock::now().since(time) > BLINK => "it ran for a while before it was probed; a library that it loaded and unloaded would be missed".into(),
            Ok(()) => return,
        };
        if matches!(self.target, Some(Target::All)) && !member.is_known {
            self.unseen_bystanders += 1;
        } else if detail != member.last_race {
            self.surveyor
                .reporter
                .gap(GapKind::LateProbe, Some(member.pid()), &detail);
            member.last_race = detail;
        }
    }
}
