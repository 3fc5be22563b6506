//! Turns the options into what to trace, and refuses those that name nothing.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::options::{Library, Trace};
use crate::{
    capture::{Options, Target},
    catalog::Selection,
    host::{cgroup::Cgroup, clock, process},
    trace::{Family, Gap, GapKind, Record},
};

/// `None` for a command that is yet to be started.
pub fn target(options: &Trace) -> Result<Option<Target>> {
    Ok(match &options.cgroup {
        Some(path) => Some(Target::Cgroup(Cgroup::find(path)?)),
        None if options.all => Some(Target::All),
        None if options.pids.is_empty() => None,
        None => Some(Target::Processes(
            options
                .pids
                .iter()
                .map(|id| find_process(*id))
                .collect::<Result<_>>()?,
        )),
    })
}

/// The process that `id` names; a thread stands for its process.
pub fn find_process(id: u32) -> Result<u32> {
    let status = process::Status::of(id)
        .ok()
        .filter(|status| !status.has_exited());
    let status = status.with_context(|| {
        format!(
            "no such process: {id}; find the trainer's pid with `pgrep -af python` or `nvidia-smi`"
        )
    })?;
    let pid = status.number("Tgid").unwrap_or(id);
    ensure!(
        pid != std::process::id(),
        "process {id} is ibtrace itself; give the trainer's pid"
    );
    ensure!(
        process::live_thread(pid, None).is_some(),
        "process {id} is a kernel thread, or is exiting; give the trainer's pid"
    );
    Ok(pid)
}

pub fn probing(options: &Trace) -> Result<Options> {
    let families = options.library.iter().flat_map(|library| match library {
        Library::Verbs => &[Family::Verbs][..],
        Library::Cuda => &[Family::Cuda, Family::CudaRuntime],
        Library::Nccl => &[Family::Nccl],
        Library::Sockets => &[Family::Sockets],
    });
    let selection = Selection {
        data_path: options.data_path,
        launches: options.launches,
        lean: options.top.is_some(),
        families: families.copied().collect(),
        names: options.calls.clone(),
    };
    if let Some(name) = selection.idle_name() {
        bail!(
            "--calls {name} names no traced call; check its spelling and --library, leave out any _v2 or _ptsz, or add --data-path or --launches"
        );
    }
    Ok(Options {
        selection,
        budget: options.budget.0,
    })
}

/// The record that tells a later reader what was left out.
pub fn filter_gap(options: &Trace, probing: &Options) -> Option<Record> {
    if probing.selection.lean {
        let detail = "to stay cheap, top leaves out the calls that set a thread's context, ask about a stream's capture, read an event's time, or order NCCL's own streams";
        let gap = Gap::new(clock::now(), GapKind::Shed, None, detail);
        return Some(Record::Gap(gap));
    }
    let libraries = options
        .library
        .iter()
        .filter_map(|library| Some(library.to_possible_value()?.get_name().to_owned()));
    let chosen: Vec<String> = libraries.chain(options.calls.iter().cloned()).collect();
    let detail = format!("only some calls were asked for ({})", chosen.join(", "));
    probing
        .selection
        .is_filtered()
        .then(|| Record::Gap(Gap::new(clock::now(), GapKind::Filtered, None, detail)))
}
