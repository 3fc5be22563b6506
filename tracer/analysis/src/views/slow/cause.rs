//! Where a late rank spends the time that its peers do not.

use std::collections::BTreeMap;

use super::lateness::{Lateness, Stretch};
use crate::{
    model::profiles::Profiles,
    trace::{
        Time,
        profile::{Profile, SampledStack},
        python,
    },
    views::{JobView, hang::frames},
};

/// Shares of fewer samples are chance.
const MIN_SAMPLES: u32 = 10;
const INPUT: [&str; 5] = [
    "/threading.py",
    "/queue.py",
    "/selectors.py",
    "/socket.py",
    "/connection.py",
];

/// Each with the share of the time that it takes on the late rank, and on a typical peer.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Gpu(f64, f64),
    Throttled(f64, f64),
    Starved(f64, f64),
    Code {
        place: String,
        activity: Activity,
        shares: (f64, f64),
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Working,
    /// In PyTorch's DataLoader.
    Loading,
    /// For a queue, a socket or another thread, as a server does that has no requests.
    AwaitingInput,
}

fn activity(stack: &SampledStack) -> Activity {
    let nearest = stack.python.first().map_or("", |it| &it.file);
    let is_for_input = |name: &&str| nearest.ends_with(name) && python::is_standard(nearest);
    match () {
        _ if python::data_loader_frame(&stack.python).is_some() => Activity::Loading,
        _ if INPUT.iter().any(is_for_input) || nearest.contains("/zmq/") => Activity::AwaitingInput,
        _ => Activity::Working,
    }
}

fn place(stack: &SampledStack) -> Option<String> {
    let own = python::own_frame(&stack.python).unwrap_or(0);
    Some(frames::function(stack.python.get(own)?))
}

/// The share of the samples at each place, with what it did there.
fn places(profile: &Profile) -> BTreeMap<(String, Activity), f64> {
    let mut all = BTreeMap::new();
    for stack in &profile.stacks {
        let share = f64::from(stack.count) / f64::from(profile.samples.max(stack.count).max(1));
        if let Some(place) = place(stack) {
            *all.entry((place, activity(stack))).or_default() += share;
        }
    }
    all
}

/// Of a whole run, if it has samples enough.
pub fn shares(profiles: &Profiles) -> BTreeMap<String, f64> {
    let whole = profiles.between(Time(0), Time(u64::MAX));
    let mut all = BTreeMap::new();
    for ((place, _), share) in whole
        .iter()
        .filter(|it| it.samples >= MIN_SAMPLES)
        .flat_map(places)
    {
        *all.entry(place).or_default() += share;
    }
    all
}

pub fn commonest(profile: &Profile) -> Option<String> {
    let all = places(profile).into_iter();
    Some(all.max_by(|a, b| a.1.total_cmp(&b.1))?.0.0)
}

fn profile(view: &JobView, stretch: &Stretch) -> Option<Profile> {
    (view.job.processes[stretch.index].profiles).between(stretch.from, stretch.to)
}

/// Whether a rank that seems late may itself be waiting for others, in a call that is not traced:
/// a copy to the host, Gloo or the store.
pub fn may_be_waiting(view: &JobView, late: &Stretch, peer: &Stretch, share: f64) -> bool {
    let in_distributed = |stretch| {
        let profile = profile(view, stretch).filter(|it| it.samples >= MIN_SAMPLES)?;
        let is_inside = |it: &&SampledStack| {
            (it.python.first()).is_some_and(|it| it.file.ends_with("/distributed_c10d.py"))
        };
        let inside = profile.stacks.iter().filter(is_inside);
        Some(inside.map(|it| f64::from(it.count)).sum::<f64>() / f64::from(profile.samples))
    };
    let explains = |own: f64, usual: f64| own - usual >= share / 2.0;
    let pace = &view.job.processes[late.index].work.pace;
    pace.may_block_in_copies() && explains(late.overlapped, peer.overlapped)
        || (in_distributed(late).zip(in_distributed(peer)))
            .is_some_and(|(own, usual)| own >= 0.2 && explains(own, usual))
}

/// What accounts for at least half of the lateness.
pub fn of(view: &JobView, lateness: &Lateness) -> Option<Cause> {
    let (late, peer) = (lateness.late.first()?, &lateness.typical);
    let explains = |(own, usual): &(f64, f64)| own - usual >= lateness.share / 2.0;
    if explains(&(late.on_gpu, peer.on_gpu)) {
        return Some(Cause::Gpu(late.on_gpu, peer.on_gpu));
    }
    let (own, usual) = (profile(view, late)?, profile(view, peer)?);
    let shares = |of: fn(&Profile) -> Option<u64>| {
        let share = |it: &Profile| Some((of(it)? as f64 / it.duration_ns.max(1) as f64).min(1.0));
        share(&own).zip(share(&usual))
    };
    if let Some((own, usual)) = shares(|it| it.throttled_ns).filter(explains) {
        return Some(Cause::Throttled(own, usual));
    }
    // On a busy host, more work brings more waiting for a CPU with it.
    let has_no_more_work = |running: (f64, f64)| !explains(&running);
    if let Some((own, usual)) = shares(|it| it.runnable_ns).filter(explains)
        && shares(|it| it.running_ns).is_some_and(has_no_more_work)
    {
        return Some(Cause::Starved(own, usual));
    }
    if lateness.pattern.is_of_gpu() || own.samples.min(usual.samples) < MIN_SAMPLES {
        return None;
    }
    let of_peer = places(&usual);
    let both = places(&own).into_iter().map(|(place, share)| {
        let shares = (share, of_peer.get(&place).copied().unwrap_or(0.0));
        (place, shares)
    });
    let more = |(own, usual): (f64, f64)| own - usual;
    let ((place, activity), shares) = both.max_by(|a, b| more(a.1).total_cmp(&more(b.1)))?;
    // Twice the standard error of the difference between the two shares.
    let variance = |share: f64, of: &Profile| share * (1.0 - share) / f64::from(of.samples);
    let noise = 2.0 * (variance(shares.0, &own) + variance(shares.1, &usual)).sqrt();
    (more(shares) >= noise.max(lateness.share / 3.0)).then_some(Cause::Code {
        place,
        activity,
        shares,
    })
}
