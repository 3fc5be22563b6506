//! One attempt of the job, as a rule sees it that needs no failed call or that compares processes.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    rc::Rc,
};

use super::{
    ending::Roster,
    hang::Hang,
    links::{
        census::Census,
        loss::{self, Loss},
    },
    pairing::{self, End, Pairing},
    slow::{self, Lateness},
};
use crate::{
    model::{
        Job, Source,
        process::{Involvement, Process},
    },
    trace::{Family, GapKind, Mode, Time, Who},
};

pub struct JobView<'a> {
    pub job: &'a Job,
    pub who: &'a [Who],
    /// The indices of the attempt's processes. No other is seen through this view.
    members: Rc<[usize]>,
    /// The ids of its communicators that an earlier attempt used too, each with that one's number.
    pub reused_ids: HashMap<&'a str, usize>,
    pub(super) roster: Roster<'a>,
    pub pairing: Pairing<'a>,
    pub hang: Hang<'a>,
    /// The process that held each rank last.
    holders: BTreeMap<u32, usize>,
    /// The traces of ranks come from more than one host.
    pub several_hosts: bool,
    drivers: OnceCell<BTreeMap<[String; 3], Vec<usize>>>,
    late_ranks: OnceCell<Vec<Lateness>>,
    losses: OnceCell<Vec<Loss>>,
    census: OnceCell<Census>,
    listeners: OnceCell<BTreeMap<u16, (usize, SocketAddr)>>,
}

impl<'a> JobView<'a> {
    pub fn new(
        job: &'a Job,
        who: &'a [Who],
        members: Vec<usize>,
        reused_ids: HashMap<&'a str, usize>,
    ) -> Self {
        let mut hosts = (members.iter().map(|index| &who[*index]))
            .filter(|who| who.rank.is_some())
            .map(|who| &who.host);
        let first = hosts.next();
        let mut holders = BTreeMap::new();
        for (index, rank) in members.iter().filter_map(|at| Some((*at, who[*at].rank?))) {
            let seen = |index: &usize| job.processes[*index].facts.time;
            let holder = holders.entry(rank).or_insert(index);
            *holder = std::cmp::max_by_key(*holder, index, seen);
        }
        let mut view = Self {
            job,
            who,
            hang: Hang::default(),
            holders,
            drivers: OnceCell::new(),
            late_ranks: OnceCell::new(),
            listeners: OnceCell::new(),
            losses: OnceCell::new(),
            census: OnceCell::new(),
            pairing: Pairing::new(job, &members),
            several_hosts: hosts.any(|host| Some(host) != first),
            members: members.into(),
            reused_ids,
            roster: Roster::default(),
        };
        view.roster = Roster::of(&view);
        view.hang = Hang::of(&view);
        view
    }

    pub fn process_of(&self, rank: u32) -> Option<usize> {
        self.holders.get(&rank).copied()
    }

    /// One process for each rank. Where no rank is known, those that have NCCL, without their children.
    pub fn participants(&self) -> Vec<(usize, &'a Process)> {
        if !self.holders.is_empty() {
            let holders = self.holders.values();
            return holders
                .map(|index| (*index, &self.job.processes[*index]))
                .collect();
        }
        let has_nccl = |(_, process): &(usize, &Process)| {
            process.library(Family::Nccl).is_some() && process.replaced.is_none()
        };
        let mut found: Vec<_> = self.processes().filter(has_nccl).collect();
        let pids: HashSet<_> = found
            .iter()
            .map(|(_, it)| (it.source, it.facts.pid))
            .collect();
        found.retain(|(_, it)| {
            !it.facts
                .ancestors
                .iter()
                .any(|pid| pids.contains(&(it.source, *pid)))
        });
        found
    }

    pub fn processes(&self) -> impl Iterator<Item = (usize, &'a Process)> + use<'a> {
        let (job, members) = (self.job, self.members.clone());
        (0..members.len()).map(move |at| (members[at], &job.processes[members[at]]))
    }

    /// The processes that are ranks and take part in communication.
    pub fn ranks(&self) -> impl Iterator<Item = (usize, &'a Process)> + use<'a> {
        let who = self.who;
        self.processes().filter(move |(index, process)| {
            who[*index].rank.is_some() && process.involvement == Involvement::Communicates
        })
    }

    /// Each queue pair with the one that it was connected to.
    pub fn connections(&self) -> impl Iterator<Item = (End<'a>, End<'a>)> {
        pairing::ends(self.job, self.members.iter().copied())
            .filter_map(|end| Some((end, self.pairing.peer(end)?)))
    }

    pub fn source(&self, process: &Process) -> &'a Source {
        &self.job.sources[process.source]
    }

    /// When the process ended, or else its trace did.
    pub fn last_seen(&self, process: &Process) -> Time {
        process
            .until()
            .unwrap_or_else(|| self.source(process).until())
    }

    /// Whether calls of the process may be missing from its trace for one of these reasons.
    pub fn has_gap(&self, process: &Process, kinds: &[GapKind]) -> bool {
        self.source(process).gaps.iter().any(|(gap, _)| {
            kinds.contains(&gap.kind) && gap.pid.is_none_or(|pid| pid == process.facts.pid)
        })
    }

    /// Whether nothing but a dump or saved output of RAS tells of the process.
    pub fn is_only_dumped(&self, process: &Process) -> bool {
        self.source(process).header.mode == Mode::Dump
    }

    /// Whether the process ran before its trace began, or was only read.
    pub fn began_unseen(&self, process: &Process) -> bool {
        !matches!(
            self.source(process).header.mode,
            Mode::Launch | Mode::Attach
        ) || self.has_gap(process, &[GapKind::LateAttach])
    }

    /// Whether it is `ibtrace check` itself, and no process of a job.
    pub fn is_check(&self, process: &Process) -> bool {
        self.source(process).header.mode == Mode::Check
    }

    /// The processes of each trace.
    pub fn by_source(&self) -> BTreeMap<usize, Vec<usize>> {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (index, process) in self.processes() {
            members.entry(process.source).or_default().push(index);
        }
        members
    }

    pub fn losses(&self) -> &[Loss] {
        self.losses.get_or_init(|| loss::all(self))
    }

    pub fn census(&self) -> &Census {
        self.census.get_or_init(|| Census::of(self))
    }

    pub fn is_snapshot(&self, process: &Process) -> bool {
        self.source(process).header.mode == Mode::Snapshot
    }

    /// Whether the absence of a call that is never shed proves that it was not made.
    pub fn saw_all_of(&self, process: &Process) -> bool {
        use GapKind::{CutOff, Filtered, LateAttach, LostEvents, Other, ProbeRefused};
        !self.has_gap(
            process,
            &[
                LateAttach,
                LostEvents,
                Filtered,
                ProbeRefused,
                CutOff,
                Other,
            ],
        )
    }

    /// The same for posts and polls, whose probes can be shed or bypassed.
    pub fn saw_all_posts_of(&self, process: &Process) -> bool {
        self.saw_all_of(process)
            && !self.has_gap(process, &[GapKind::Shed])
            && process.verbs.bypasses.is_empty()
    }

    /// Whether `peer` had been destroyed, or its process had ended, when `victim` failed at `time`.
    /// Two hosts have two clocks, so there it must be that the peer met no error itself.
    pub fn was_gone(&self, peer: End, victim: &Process, time: Time) -> bool {
        let end = peer
            .queue_pair
            .destroyed
            .as_ref()
            .map(|call| call.end())
            .or(peer.process.until());
        if self.job.same_host(peer.process, victim) {
            return end.is_some_and(|end| end < time);
        }
        let was_stopped = peer
            .process
            .exit
            .as_ref()
            .is_some_and(|exit| exit.status.is_dismissal());
        end.is_some() && !was_stopped && peer.process.standing_failures().next().is_none()
    }

    pub fn late_ranks(&self) -> &[Lateness] {
        self.late_ranks.get_or_init(|| slow::late_ranks(self))
    }

    /// The first process that listens on a port, and the address that it is bound to.
    pub fn listener(&self, port: u16) -> Option<(usize, SocketAddr)> {
        let listeners = self.listeners.get_or_init(|| {
            let mut by_port = BTreeMap::new();
            for (index, process) in self.processes() {
                let own = process.rendezvous.listening.iter().copied();
                for bound in own.chain(process.environment.listeners()) {
                    by_port.entry(bound.port()).or_insert((index, bound));
                }
            }
            by_port
        });
        listeners.get(&port).copied()
    }

    /// The ranks that have a libcuda, by its path and version and the kernel driver's.
    pub fn drivers(&self) -> &BTreeMap<[String; 3], Vec<usize>> {
        self.drivers.get_or_init(|| {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for (index, process) in self
                .processes()
                .filter(|(index, _)| self.who[*index].rank.is_some())
            {
                let Some(library) = process.library(Family::Cuda) else {
                    continue;
                };
                let known =
                    |version: &Option<String>| version.clone().unwrap_or_else(|| "unknown".into());
                let module = &self.source(process).host.hardware.gpu_driver_version;
                groups
                    .entry([library.path.clone(), known(&library.version), known(module)])
                    .or_default()
                    .push(index);
            }
            groups
        })
    }
}
