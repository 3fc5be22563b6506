//! `slow-rank`: the job goes on, but the others keep waiting for one rank or host.

use super::prelude::*;
use crate::views::slow::{
    Lateness, Pattern,
    cause::{self, Activity, Cause},
};

pub static RULE: Rule = Rule {
    id: "slow-rank",
    summary: "The others keep waiting for one rank or host, and the job is slower for it.",
    evidence: "Among ranks that do the same work, it waits least for collectives, step after step. The difference is at least 5% of the time, and a second in all.",
    look_alikes: "Uneven work that moves between ranks; the stages of a pipeline; a checkpoint; a CPU that is late while its GPU still has work queued; `gpu-throttled`; `lossy-link`, which slows all ranks alike.",
    scope: Scope::Job,
    action: Action::Investigate,
    tested: Tested::StandIn,
    fixes: &[Fix::Any(
        "find what that rank does that the others do not; if the delay stays with the host when the ranks are shuffled, check that host",
    )],
};
pub static CHECKS: &[Check] = &[
    Check::Job(job),
    Check::Notes(|view| Vec::from_iter(note(view))),
];

/// A rank that waits for less of its time than this has hardly any work queued on its GPU.
const IDLE_GPU: f64 = 0.25;
/// If all wait for this share of it, the report says what could hide there.
const MOSTLY: f64 = 0.5;

/// A lag is only the part of a slow GPU's delay that follows the step's last collective. A scheduler
/// causes short ones too, so these shares of the time make one a suspect, and likely.
const LAGS: [f64; 2] = [0.03, 0.1];

fn job(view: &JobView) -> Vec<Diagnosis> {
    let all = view.late_ranks().iter();
    all.filter_map(|it| diagnosis(view, it)).collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn late_ones(view: &JobView, lateness: &Lateness) -> String {
    let late = lateness.late.iter().map(|it| view.who[it.index].clone());
    words::located(&late.collect::<Vec<_>>())
}

fn diagnosis(view: &JobView, lateness: &Lateness) -> Option<Diagnosis> {
    let (late, peer, share) = (lateness.late.first()?, &lateness.typical, lateness.share);
    let cause = cause::of(view, lateness);
    let does = |what| matches!(cause, Some(Cause::Code { activity, .. }) if activity == what);
    let is_loading = does(Activity::Loading);
    let is_exposed = match lateness.pattern {
        Pattern::Lags | Pattern::Outrun => true,
        Pattern::SendsLast => false,
        _ => {
            is_loading
                || late.exposed - peer.exposed >= share / 2.0
                || late.waiting <= IDLE_GPU.max(share / 2.0)
        }
    };
    let lost = share * late.duration().as_secs_f64();
    let is_overlapped = late.overlapped - peer.overlapped >= share / 2.0;
    let confidence = match lateness.pattern {
        Pattern::Lags if share >= LAGS[0] && lost >= 0.25 => {
            likely_if(share >= LAGS[1] && lost >= 1.0)
        }
        Pattern::SendsLast => likely_if(lateness.late.len() == 1),
        Pattern::EveryStep | Pattern::Outrun if is_exposed => {
            likely_if(!does(Activity::AwaitingInput))
        }
        Pattern::EveryStep if !is_overlapped => Possible,
        Pattern::Last => Possible,
        Pattern::Pauses | Pattern::Behind if is_loading => Likely,
        _ => return None,
    };

    let (name, other) = (view.who[late.index].short(), view.who[peer.index].short());
    let (time, are_several) = (words::seconds(late.duration()), lateness.late.len() > 1);
    let verb = match (lateness.has_ended, are_several) {
        (true, _) => "kept",
        (_, true) => "keep",
        (_, false) => "keeps",
    };
    let cost = format!(
        "{verb} the others waiting for {}{} of {}",
        match (lateness.pattern, is_exposed) {
            (Pattern::Lags, _) => "at least ",
            (_, false) => "up to ",
            _ => "",
        },
        percent(share),
        if lateness.has_ended {
            &time
        } else {
            "the time"
        }
    );
    let (own, usual) = (percent(late.waiting), percent(peer.waiting));
    let each = lost / lateness.steps.max(1.0) * 1e3;
    let measured = match lateness.pattern {
        Pattern::Last => format!(
            "over {time}, {name} was the last of its host to enqueue a collective {:.0} times, by {each:.1} ms; the ranks' waits were not all seen",
            lateness.steps,
        ),
        Pattern::SendsLast => format!(
            "over {time}, the GPU of {name} began to send its part of a collective {each:.1} ms after the others on average"
        ),
        Pattern::Lags => format!(
            "over {time}, {name} came out of its waits {each:.1} ms after the other ranks of its host, {:.0} times",
            lateness.steps,
        ),
        Pattern::Outrun | Pattern::Behind => format!(
            "over {time}, {other} had unfinished collectives for {usual} of the time, and {name} for {own}"
        ),
        _ => format!(
            "over {time}, {other} waited for {usual} of the time and {name} for {own}: {each:.1} ms less, {:.0} times",
            lateness.steps,
        ),
    };
    let mut diagnosis = RULE
        .says(confidence, format!("{} {cost}", late_ones(view, lateness)))
        .because(measured)
        .and((!is_exposed).then(|| {
            "the GPUs may have had other work meanwhile, and then the delay costs less".into()
        }))
        .seen_in(late.index)
        .level(CausalLevel::Silent);
    diagnosis.also = lateness.late[1..].iter().map(|it| it.index).collect();
    diagnosis.since = Some(late.from);

    let (process, host) = (&view.job.processes[late.index], &view.who[late.index].host);
    let pid = process.facts.pid;
    let compared = |what: &str, own, usual| {
        let (own, usual) = (percent(own), percent(usual));
        format!("{name} {what} for {own} of the time, and {other} for {usual}")
    };
    let slow_gpu = |diagnosis: Diagnosis| {
        diagnosis
            .fix("its GPU takes longer than the others: look for more work on that rank, another process on the GPU, or low clocks")
            .settle(format!("nvidia-smi -q -d PERFORMANCE,CLOCK,PIDS    # on {host}"))
    };
    Some(match cause {
        Some(Cause::Gpu(own, usual)) => slow_gpu(diagnosis).because(compared("waits for work on its own GPU", own, usual)),
        None if lateness.pattern.is_of_gpu() => slow_gpu(diagnosis),
        Some(Cause::Throttled(own, usual)) => diagnosis
            .because(compared("has its cgroup throttled", own, usual))
            .fix("its CPU is throttled by a cgroup quota: raise cpu.max, the container's --cpus or the pod's limits.cpu")
            .action(Action::Fix)
            .settle(format!("cat /proc/{pid}/cgroup    # on {host}; then see nr_throttled in that group's cpu.stat")),
        Some(Cause::Starved(own, usual)) => diagnosis
            .because(compared("is ready to run but gets no CPU", own, usual))
            .fix("it is starved of CPU: give it cores of its own, or stop what shares them")
            .settle(format!("taskset -cp {pid}; ps -eo psr,pcpu,pid,comm --sort=-pcpu | head    # on {host}")),
        Some(Cause::Code { place, activity, shares: (own, usual) }) => diagnosis
            .because(compared(&format!("was sampled in {place}"), own, usual))
            .fix(match activity {
                Activity::AwaitingInput => format!("it waits for input, in {place}: speed up what feeds it, unless the job is merely idle"),
                Activity::Loading => format!("it waits for data, in {place}: give its DataLoader more workers, or faster storage"),
                Activity::Working => format!("it spends the time in {place}: speed that up, or share it among the ranks"),
            })
            .action(if confidence == Likely { Action::Fix } else { Action::Investigate }),
        None => diagnosis
            .because("where it spends that time is not known: no line of Python, nor its GPU or its CPU, stands out so far")
            .settle(format!("sudo ibtrace snapshot --threads -p {pid}    # on {host}, a few times")),
    })
}

/// Waiting that is worth knowing of, and is no fault of one rank.
fn note(view: &JobView) -> Option<String> {
    let note = |lateness: &Lateness| {
        let (who, share) = (late_ones(view, lateness), percent(lateness.share));
        Some(match (lateness.pattern, lateness.late.len()) {
            (Pattern::Pauses, _) | (Pattern::Moving, 1) => {
                let place = match cause::of(view, lateness) {
                    Some(Cause::Code { place, .. }) => format!("; it is then in {place}"),
                    _ => String::new(),
                };
                format!(
                    "the others wait for {who} for {share} of the time, but only in some steps, as for a checkpoint or an evaluation{place}"
                )
            }
            (Pattern::Moving, _) => format!(
                "the work is uneven: for {share} of the time the ranks wait for whichever is last, and that changes"
            ),
            (Pattern::Lags, _) => format!(
                "the others of its host wait for {who} to finish each step, for {share} of the time; kernels are not timed, so its GPU may be slower than that shows"
            ),
            (Pattern::Behind, _) => format!(
                "the others have more collectives queued than {who}, which may be holding them up; the ranks seldom wait, so the cost is not known"
            ),
            _ => return None,
        })
    };
    let all = view.late_ranks().iter();
    let (named, others): (Vec<_>, Vec<_>) = all.partition(|it| diagnosis(view, it).is_some());
    (others.into_iter().find_map(note)).or_else(|| uncompared(view).filter(|_| named.is_empty()))
}

/// Waiting for a GPU and waiting for a peer look alike, unless the peer is seen to be late.
fn uncompared(view: &JobView) -> Option<String> {
    let shares = view.ranks().filter_map(|(_, process)| {
        let share = process.work.pace.share_waiting()?;
        Some((
            share,
            process
                .membership
                .map(|it| it.size)
                .or(process.world_size())?,
        ))
    });
    let (shares, sizes): (Vec<_>, Vec<_>) = shares.unzip();
    let missing = (*sizes.iter().max()? as usize).saturating_sub(view.ranks().count());
    let least = shares.into_iter().reduce(f64::min)?;
    let mut ends = view
        .ranks()
        .flat_map(|it| it.1.work.communicators.all.values());
    let unseen = match missing {
        1.. => format!("a slow rank may be among the {missing} that were not traced"),
        _ if sizes.len() < 2 || ends.any(|it| it.spans.samples.iter().any(|it| it.is_ring)) => {
            return None;
        }
        _ => "kernels are not timed, so a GPU that is slower than the others may not show".into(),
    };
    (least >= MOSTLY).then(|| {
        let share = percent(least);
        format!("the ranks wait for their GPUs or their peers for at least {share} of the time; {unseen}")
    })
}
