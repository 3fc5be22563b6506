//! Makes the links that a process's image calls for.

use std::fs::File;

use ibtrace_ebpf::{spec::CONTEXT_GATE, state::shared};

use super::{
    Gone,
    closer::Closer,
    files::Scanned,
    member::{Linked, Member, Placed},
    reporter::Reporter,
};
use crate::{
    capture::kernel::{
        BREAKPOINT, Shared,
        prober::{Prober, Program, Scope},
        sys::{Fires, Sites},
        trials,
    },
    host::{clock, memory::Memory, process::Status},
    trace::GapKind,
};

pub struct Linker {
    pub prober: Prober,
    pub shared: Shared,
    pub closer: Closer,
    reporter: Reporter,
    /// Whether return probes are safe under seccomp, once that has been tested.
    safe_under_seccomp: Option<bool>,
}

impl Linker {
    pub fn new(prober: Prober, shared: Shared, reporter: Reporter) -> Self {
        Self {
            prober,
            shared,
            closer: Closer::default(),
            reporter,
            safe_under_seccomp: None,
        }
    }

    pub fn costs(&mut self) -> Option<trials::Costs> {
        let mut links = Vec::new();
        let cost = trials::costs(&mut self.prober, &mut links);
        self.closer.add(links);
        cost
    }

    /// Gates each of the process's loaders and its libibverbs. Returns whether a loader's is new.
    pub fn gate_all(&mut self, member: &mut Member) -> Result<bool, Gone> {
        let mut new = false;
        for module in member.image.modules().cloned().collect::<Vec<_>>() {
            new |= self.gate_loader(member, &module.file, &module.handle, &module.mapping.path)?;
            let key = (module.file.id, true);
            if let Some(offset) = module
                .file
                .contents
                .context_maker
                .filter(|_| !member.gates.contains_key(&key))
            {
                let sites = if self.may_use_return_probes(member.scope) {
                    Sites::single(offset, CONTEXT_GATE)
                } else {
                    let detail = "return probes are unsafe under its seccomp filter, so calls through a verbs context's pointers are not traced";
                    self.reporter
                        .gap(GapKind::Bypassed, Some(member.pid()), detail);
                    Sites::default()
                };
                member.gates.insert(
                    key,
                    self.gate(
                        member.scope,
                        &module.handle,
                        &module.mapping.path,
                        &sites,
                        Fires::OnReturn,
                    )?,
                );
            }
        }
        Ok(new)
    }

    /// Gates `file` if it is a loader, which the process need not have mapped yet.
    pub fn gate_loader(
        &mut self,
        member: &mut Member,
        file: &Scanned,
        handle: &File,
        path: &str,
    ) -> Result<bool, Gone> {
        let key = (file.id, false);
        let Some(hook) = file
            .contents
            .hook
            .filter(|_| !member.gates.contains_key(&key))
        else {
            return Ok(false);
        };
        member.gates.insert(
            key,
            self.gate(
                member.scope,
                handle,
                path,
                &Sites::single(hook.offset, hook.to_state),
                Fires::AtSite,
            )?,
        );
        Ok(true)
    }

    fn gate(
        &mut self,
        scope: Scope,
        file: &File,
        path: &str,
        sites: &Sites,
        fires: Fires,
    ) -> Result<Linked, Gone> {
        // A thread of another process that waits at this gate would block us while it waits for us.
        self.at_risk(self.prober.handlers_block_links, |linker| {
            linker.link(scope, Program::Gate, file, path, &[(sites, fires)])
        })
    }

    /// Does `work`. If `risky`, it can be blocked by a thread that waits at a gate, and such threads
    /// are told to give up soon.
    fn at_risk<T>(&mut self, risky: bool, work: impl FnOnce(&mut Self) -> T) -> T {
        if !risky {
            return work(self);
        }
        self.shared.set(shared::IDLE_SINCE, clock::monotonic());
        let outcome = work(self);
        self.shared.set(shared::IDLE_SINCE, 0);
        outcome
    }

    /// Closes links on this thread. A kernel that runs probes without a lock makes that wait for
    /// every thread that is at a gate.
    pub fn close_here(&mut self, close: impl FnOnce(&mut Closer)) {
        self.at_risk(!self.prober.handlers_block_links, |linker| {
            close(&mut linker.closer)
        });
    }

    /// Links each group that the process needs and lacks.
    pub fn probe_all(&mut self, member: &mut Member) -> Result<(), Gone> {
        let is_due = |placed: &&Placed| {
            let id = placed.group.id;
            !member.probes.contains_key(&id)
                && !member.shed.contains(&id)
                && !member.image.spent.contains(&id)
        };
        let mut due: Vec<Placed> = member.image.placed.iter().filter(is_due).cloned().collect();
        if due.is_empty() {
            return Ok(());
        }
        due.sort_by_key(|placed| placed.group.kind);
        let return_probes = self.may_use_return_probes(member.scope);
        for placed in due {
            let layout = placed.group.layout(return_probes, member.generation);
            let parts = [
                (&layout.returning, Fires::OnReturn),
                (&layout.plain, Fires::AtSite),
            ];
            let linked = self.link(
                member.scope,
                Program::Call,
                &placed.module.handle,
                &placed.module.mapping.path,
                &parts,
            )?;
            if !linked.links.is_empty() && placed.group.kind.alone.is_none() {
                self.check_took(member.scope, &placed);
            }
            member.probes.insert(placed.group.id, linked);
        }
        Ok(())
    }

    /// Makes all of `parts` or none; a refusal becomes a gap.
    fn link(
        &mut self,
        scope: Scope,
        program: Program,
        file: &File,
        path: &str,
        parts: &[(&Sites, Fires)],
    ) -> Result<Linked, Gone> {
        let mut links = Vec::new();
        if let Err(error) = parts.iter().try_for_each(|(sites, fires)| {
            self.prober
                .link(program, file, sites, *fires, scope, &mut links)
        }) {
            self.closer.add(links.drain(..));
            if error.raw_os_error() == Some(libc::ESRCH) {
                return Err(Gone);
            }
            self.reporter.gap(
                GapKind::ProbeRefused,
                Some(scope.pid),
                format!("the kernel refused to probe {path}: {error}"),
            );
        }
        Ok(Linked {
            links,
            since: clock::now(),
        })
    }

    /// A link is to a file's present inode. If overlayfs copied the file up after it was mapped, that
    /// is another one, and the link succeeds and never fires.
    fn check_took(&self, scope: Scope, placed: &Placed) {
        let mapping = &placed.module.mapping;
        let first = placed
            .group
            .functions
            .first()
            .map(|function| mapping.file_start().wrapping_add(function.site_offset()));
        let found = first
            .filter(|address| mapping.range.contains(address))
            .and_then(|address| Memory::of(scope.tid)?.bytes(address));
        // The process may have moved on to another program, or unloaded the library, in the meantime.
        if found.is_some_and(|found| found != BREAKPOINT) && mapping.handle(scope.tid).exists() {
            let detail = format!(
                "the probes on {} did not take: the file changed on its overlay file system after it was loaded",
                mapping.path
            );
            self.reporter
                .gap(GapKind::ProbeRefused, Some(scope.pid), detail);
        }
    }

    fn may_use_return_probes(&mut self, scope: Scope) -> bool {
        if Status::of(scope.tid).map_or(true, |status| status.number("Seccomp").unwrap_or(0) == 0) {
            return true;
        }
        *self.safe_under_seccomp.get_or_insert_with(|| {
            let mut links = Vec::new();
            let safe = trials::survives_seccomp(&mut self.prober, &mut links);
            self.closer.add(links);
            safe
        })
    }
}
