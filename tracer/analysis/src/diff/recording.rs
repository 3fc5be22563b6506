//! Takes the records of one run, and keeps what a diff needs of them.

use std::collections::BTreeMap;

use super::{
    life::{Life, Steps},
    objects::{Census, Objects, QUEUE_PAIR},
    settings::Settings,
    step::Outcome,
    timeline::{Activity, Track},
};
use crate::{
    Analysis, Report,
    model::{
        Job, benign,
        process::{Involvement, Process, SIZES},
    },
    speed::Speed,
    trace::{GapKind, Record, Status, Who},
    views::ranks,
};

#[derive(Default)]
pub struct Recording {
    analysis: Analysis,
    steps: Steps,
    /// By the analysis's numbers for its processes, and for its traces.
    processes: BTreeMap<usize, Notes>,
    hosts: BTreeMap<usize, Settings>,
}

#[derive(Default)]
struct Notes {
    objects: Objects,
    settings: Settings,
    activity: Activity,
}

/// A run that has been read to its end.
pub struct Run {
    pub report: Report,
    pub speed: Speed,
    /// How the command ended, where ibtrace started it.
    pub command: Option<Status>,
    pub(super) data_path: bool,
    pub(super) profiles: Vec<Profile>,
}

/// How much of a process's work the trace may lack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    #[default]
    Nothing,
    /// What it did after some point.
    End,
    /// Anything.
    Parts,
}

pub(super) struct Profile {
    pub track: Track,
    pub involvement: Involvement,
    /// The size of the job that it says it is part of.
    pub world: Option<u32>,
    /// Its exit, if it has ended: `None` inside for one that is no failure.
    pub failed_exit: Option<Option<Status>>,
    pub lives: Vec<Life>,
    pub census: BTreeMap<&'static str, Census>,
    pub settings: Settings,
    pub lack: Lack,
    /// Each thing that was not seen, and whether two runs cannot be called equal with it.
    pub gaps: Vec<(String, bool)>,
    /// The calls whose probes were removed for a while.
    pub shed: Vec<String>,
}

impl Recording {
    pub fn feed(&mut self, record: Record) {
        if let Record::Hardware(hardware) = &record {
            let source = self.analysis.job.sources.len().saturating_sub(1);
            self.hosts.entry(source).or_default().add_hardware(hardware);
        }
        let Some(pid) = record.pid() else {
            return self.analysis.feed_without_eviction(record);
        };
        if self.analysis.job.running(pid).is_some() {
            self.note(pid, &record);
            self.analysis.feed_without_eviction(record);
        } else {
            // The analysis makes a place for a process whose own record is missing.
            self.analysis.feed_without_eviction(record.clone());
            self.note(pid, &record);
        }
    }

    fn note(&mut self, pid: u32, record: &Record) {
        let job = &self.analysis.job;
        let Some(index) = job.running(pid) else {
            return;
        };
        let (notes, steps) = (self.processes.entry(index).or_default(), &mut self.steps);
        match record {
            Record::Call(call) => {
                let header = &job.sources[job.processes[index].source].header;
                let failure = benign::failure(call, !header.rdma_devices.is_empty());
                notes.activity.add(call, failure.as_deref());
                notes.objects.add_call(call, failure, steps);
            }
            Record::Completion(it) => {
                notes.activity.add_failure(it.time, &it.status.name);
                notes.objects.add_completion(it, steps);
            }
            Record::Connection(it) if it.established => {
                notes.objects.add_connection(Some(&it.addr), it.time, steps);
            }
            Record::Port(port) => {
                notes.objects.gids.add(port);
                notes.settings.add_port(port);
            }
            Record::Memory(memory) => notes.settings.add_memory(memory),
            Record::Allowance(allowance) => notes.settings.add_allowance(allowance),
            Record::Network(network) => notes.settings.add_network(network),
            _ => {}
        }
    }

    pub fn report(&self) -> Report {
        self.analysis.report()
    }

    pub fn finish(mut self) -> Run {
        let (job, report) = (&self.analysis.job, self.analysis.report());
        let mut profiles = Vec::new();
        for (index, (process, rank)) in job.processes.iter().zip(ranks::assign(job)).enumerate() {
            if process.involvement == Involvement::None {
                continue;
            }
            let mut notes = self.processes.remove(&index).unwrap_or_default();
            if let Some(host) = self.hosts.get(&process.source) {
                notes.settings.extend(host);
            }
            let who = Who {
                rank: rank.map(|rank| rank.rank),
                pid: Some(process.facts.pid),
                host: job.host(process).into(),
            };
            profiles.push(profile(job, index, who, notes));
        }
        // Launchers and helpers use sockets for ends of their own, such as telemetry.
        let has_ranks = profiles.iter().any(|it| it.track.who.rank.is_some());
        let has_calls = profiles
            .iter()
            .any(|it| it.involvement > Involvement::Sockets);
        profiles.retain(|it| {
            it.involvement > Involvement::Sockets
                || it.track.who.rank.is_some()
                || it.lives.iter().any(Life::failed)
                || !(has_ranks || has_calls || it.lives.is_empty())
        });
        profiles.sort_by_key(|it| (it.track.who.rank.unwrap_or(u32::MAX), it.track.start));
        let commands = job.sources.iter().filter_map(|it| it.end.as_ref()?.command);
        Run {
            report,
            speed: self.analysis.speed(),
            command: commands.min_by_key(|status| status.is_success()),
            data_path: job.sources.iter().all(|source| source.header.data_path),
            profiles,
        }
    }
}

impl Run {
    pub fn tracks(&self) -> Vec<&Track> {
        self.profiles.iter().map(|it| &it.track).collect()
    }

    pub(super) fn made_queue_pairs(&self) -> bool {
        let mut profiles = self.profiles.iter();
        profiles.any(|it| it.census.get(QUEUE_PAIR).is_some_and(|it| it.made > 0))
    }
}

fn profile(job: &Job, index: usize, who: Who, notes: Notes) -> Profile {
    let process = &job.processes[index];
    let source = &job.sources[process.source];
    let (mut objects, mut settings) = (notes.objects, notes.settings);
    let exit = process.exit.as_ref().map(|exit| exit.status);
    // A process that runs on may yet get through, and one that succeeded did not need to.
    let gave_up = exit.is_some_and(|status| !status.is_success());
    if let Some(attempt) = process
        .rendezvous
        .failed_attempt
        .as_ref()
        .filter(|_| gave_up)
    {
        objects.add_last_attempt(&attempt.call, Outcome::Failed(attempt.outcome.clone()));
    }
    objects.finish();

    let mut gaps = gaps_of(job, index);
    if objects.overflowed {
        let text = "it took more distinct steps than a diff keeps";
        gaps.push((text.into(), Lack::Parts, true));
    }
    let lack = gaps.iter().map(|gap| gap.1).max().unwrap_or_default();
    settings.add_header(&source.header);
    settings.add_variables(&process.facts, &source.header.host);
    settings.add_libraries(&process.libraries, lack == Lack::Nothing);

    let spans = notes.activity.lanes.values().flat_map(|lane| &lane.spans);
    let first_call = spans.map(|span| span.start).min();
    let start = Some(process.facts.time).filter(|time| time.0 != 0);
    let end = process.until().or(source.end.as_ref().map(|end| end.time));
    let shed = source
        .gaps
        .iter()
        .filter(|(gap, _)| gap.kind == GapKind::Shed);
    Profile {
        track: Track {
            who,
            command: process.facts.command.clone(),
            start: start.or(first_call).unwrap_or(source.header.time),
            end: end.unwrap_or(source.latest),
            exit,
            activity: notes.activity,
        },
        involvement: process.involvement,
        world: world(process),
        failed_exit: exit.map(|_| process.failed_exit().map(|exit| exit.status)),
        lives: objects.ended.lives,
        census: objects.census,
        settings,
        lack,
        gaps: gaps.into_iter().map(|gap| (gap.0, gap.2)).collect(),
        shed: shed.filter_map(|(gap, _)| gap.call.clone()).collect(),
    }
}

fn world(process: &Process) -> Option<u32> {
    let size = |name| process.facts.env.get(name)?.trim().parse().ok();
    let joined = process.membership.map(|membership| membership.size);
    SIZES.into_iter().find_map(size).max(joined)
}

/// What was not seen of a process, what may be missing for it, and whether that rules out equality.
fn gaps_of(job: &Job, index: usize) -> Vec<(String, Lack, bool)> {
    let process = &job.processes[index];
    let source = &job.sources[process.source];
    let mut gaps = Vec::new();
    for (gap, concerned) in &source.gaps {
        let is_its = gap.pid.is_none_or(|pid| pid == process.facts.pid);
        if !is_its || concerned.is_some_and(|other| other != index) {
            continue;
        }
        let (lack, decisive) = match gap.kind {
            GapKind::LateAttach
            | GapKind::ProbeRefused
            | GapKind::LostEvents
            | GapKind::Filtered
            | GapKind::CutOff
            | GapKind::Overwritten
            | GapKind::Other => (Lack::Parts, true),
            // A moment's gap matters only if something turns out to be missing.
            GapKind::LateProbe | GapKind::ReturnNotSeen => (Lack::Parts, false),
            _ => (Lack::Nothing, false),
        };
        gaps.push((gap.detail.clone(), lack, decisive));
    }
    if source.end.is_none() {
        gaps.push(("the trace has no end".into(), Lack::End, true));
    } else if process.until().is_none() {
        gaps.push(("tracing stopped while it ran".into(), Lack::End, true));
    }
    gaps
}
