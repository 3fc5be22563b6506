//! What is known of one process of the job, and the links that it has.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use ibtrace_ebpf::state::{ErrnoPlace, Followed};

use super::{files::FileId, group::Group, races::Race};
use crate::{
    Module,
    elf::Gate,
    host::{clock, memory::Mapping},
    kernel::prober::{Link, Scope},
    trace::{Process, Time},
};

/// The links of one gate or group in one process. They outlive an exec by its main thread.
pub struct Linked {
    pub links: Vec<Link>,
    /// When all of them were in place.
    pub since: Time,
    pub extent: Extent,
}

impl Linked {
    pub fn none() -> Self {
        Self {
            links: Vec::new(),
            since: clock::now(),
            extent: Extent::Whole,
        }
    }
}

/// What a group's links cover. A link is slow to make and to close, and most children that inherit
/// a library never call it, so they start with few.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// All of it, but through multi links that it shares with the other groups of its file.
    Bundled,
    /// Only the calls with which a process starts to use its library.
    FirstCalls,
}

/// A group that a process needs, and the mapping that holds it.
#[derive(Clone)]
pub struct Placed {
    pub module: Arc<Module>,
    pub group: Arc<Group>,
}

/// Where a mapping starts, and its device and inode.
type MappingKey = (u64, (String, u64));

/// The program that a process is running; an exec starts a new one.
#[derive(Clone, Default)]
pub struct Image {
    /// The mappings that have been looked at; `None` for one that is of no use.
    pub examined: BTreeMap<MappingKey, Option<Arc<Module>>>,
    pub placed: Vec<Placed>,
    /// The groups that have nothing more to tell, or have made way for hooks.
    pub spent: HashSet<u32>,
    /// The groups that came with a fork, and have not needed whole links of their own yet.
    pub inherited: HashSet<u32>,
    /// The functions, by number, that another party has rewritten.
    pub patched: HashSet<u32>,
    /// The files that have a `library` record, and the providers among them.
    pub recorded: HashSet<FileId>,
    pub providers: Vec<Arc<Module>>,
    pub errno: ErrnoPlace,
    /// Its `process` record, once it has a library that makes one worth writing.
    pub description: Option<Process>,
}

impl Image {
    pub fn key(mapping: &Mapping) -> MappingKey {
        (mapping.range.start, mapping.file.clone())
    }

    pub fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.examined.values().flatten()
    }

    /// A static program holds the C library, and just the parts of it that it uses.
    pub fn is_static(&self) -> bool {
        self.modules().count() == 1
    }

    pub fn group_of(&self, function: u32) -> Option<Arc<Group>> {
        let mut groups = self.placed.iter().map(|placed| &placed.group);
        groups.find(|group| group.holds(function)).cloned()
    }

    /// Whether it has probes on anything but the C library.
    pub fn has_libraries(&self) -> bool {
        self.placed.iter().any(|placed| !placed.group.kind.sockets)
    }

    pub fn place(&mut self, module: &Arc<Module>, group: &Arc<Group>) {
        if self.placed.iter().all(|placed| placed.group.id != group.id) {
            self.placed.push(Placed {
                module: module.clone(),
                group: group.clone(),
            });
        }
    }
}

#[derive(Default)]
pub struct JobMember {
    /// Its pid, and the thread that its links are tied to and that /proc is read through.
    pub scope: Scope,
    /// Within the job, the nearest first.
    pub ancestors: Vec<u32>,
    pub image: Image,
    pub gates: HashMap<(FileId, Gate), Linked>,
    /// By group. One that the kernel refused has no links.
    pub probes: HashMap<u32, Linked>,
    /// Those on the hooks of NCCL's proxy threads.
    pub hooks: Vec<Link>,
    /// Counts the times that all its links have been replaced.
    pub generation: u8,
    /// The groups that are off for the sake of the budget.
    pub shed: HashSet<u32>,
    /// The last gap about a race that it lost, which is not worth repeating.
    pub last_race: String,
    /// A race that it has lost, unless it turns out to have waited at its start.
    pub doubt: Option<Race>,
    /// While it takes part in a debugging session: the process that is being debugged.
    pub debuggee: Option<u32>,
    /// When its probes are next checked for patches, and the interval before that.
    pub next_check: Option<(Instant, Duration)>,
    /// Set for a copy of a shell, whose sockets are not worth the links.
    pub skips_sockets: bool,
    /// Set for a child that has yet to leave its parent's memory by an exec.
    pub borrows_memory: bool,
    /// Whether its image is from an exec, and so not inherited.
    pub has_executed: bool,
    /// Whether the user named it, or any of its programs has had a `process` record.
    pub is_known: bool,
}

impl JobMember {
    pub fn new(pid: u32, ancestors: Vec<u32>) -> Self {
        Self {
            scope: Scope { pid, tid: pid },
            ancestors,
            ..Self::default()
        }
    }

    pub fn pid(&self) -> u32 {
        self.scope.pid
    }

    /// What the probes must know of it.
    pub fn followed(&self) -> Followed {
        let sockets = self
            .image
            .placed
            .iter()
            .any(|placed| placed.group.kind.sockets);
        let holds = |gate| {
            let mut files = self.image.modules().map(|module| &module.file);
            files.all(|it| !it.contents.has(gate) || self.gates.contains_key(&(it.id, gate)))
        };
        Followed {
            holds_forks: holds(Gate::Fork).into(),
            holds_spawns: holds(Gate::Exec).into(),
            errno: self.image.errno,
            anchor: self.scope.tid,
            sockets: sockets.into(),
            lacks_probes: (!self.image.inherited.is_empty()).into(),
        }
    }

    /// Whether every library that the program loads after `time` must wait at a gate.
    pub fn was_gated_at(&self, time: Time) -> bool {
        let mut loaders = self
            .image
            .modules()
            .filter(|module| module.file.contents.has(Gate::Loader))
            .peekable();
        loaders.peek().is_some()
            && loaders.all(|loader| {
                self.gates
                    .get(&(loader.file.id, Gate::Loader))
                    .is_some_and(|gate| gate.since < time)
            })
    }

    /// The files whose probes came after `time`.
    pub fn probed_after(&self, time: Time) -> Vec<&str> {
        let late = |placed: &&Placed| {
            self.probes
                .get(&placed.group.id)
                .is_some_and(|linked| linked.since > time)
        };
        let paths: BTreeSet<_> = self
            .image
            .placed
            .iter()
            .filter(late)
            .map(|placed| placed.module.mapping.path.as_str())
            .collect();
        paths.into_iter().collect()
    }

    pub fn take_links(&mut self) -> Vec<Link> {
        let gates = self.gates.drain().map(|(_, linked)| linked);
        gates
            .chain(self.probes.drain().map(|(_, linked)| linked))
            .flat_map(|linked| linked.links)
            .chain(self.hooks.drain(..))
            .collect()
    }
}
