//! `gpu-throttled`: heat or power holds the clock of a GPU down.

use super::prelude::*;
use crate::{
    model::clocks::Clocks,
    trace::samples::{ClockReason, Gpu},
};

pub static RULE: Rule = Rule {
    id: "gpu-throttled",
    summary: "A GPU of the job is slowed by heat or power.",
    evidence: "NVML shows a busy GPU below 90% of its top clock, for heat or for the power supply's alarm: `likely` in half of the readings, and `possible` in a tenth. Or it is held at a power limit that is set a tenth below both its default and that of another GPU of the job. `check` also counts an idle GPU whose clock the hardware has cut.",
    look_alikes: "An idle GPU, whose clock is low anyway; a busy one at its ordinary power limit; a limit or a clock that is set alike on all GPUs; `slow-rank`, of which this is one cause.",
    scope: Scope::Host,
    action: Action::Investigate,
    tested: Tested::StandIn,
    fixes: &[Fix::Any(
        "have its fans, its heat sink and the air or water that cools it checked",
    )],
};
pub static CHECKS: &[Check] = &[Check::Job(job), Check::Preflight(preflight)];

/// A limit counts as lower than another below this share of it.
const LOWER: f64 = 0.9;
const SETTLE: &str = "nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER";

fn name(gpu: &Gpu) -> String {
    format!("GPU {} ({})", gpu.index, gpu.bus)
}

fn clock(gpu: &Gpu) -> Option<String> {
    let heat = gpu.temperature_celsius.map(|it| format!(", at {it} °C"));
    let (clock, most) = gpu.clock_mhz.zip(gpu.max_clock_mhz)?;
    Some(format!(
        "its clock was {clock} of {most} MHz{}",
        heat.unwrap_or_default()
    ))
}

/// For heat, or for the power supply. `when` says in how many readings.
fn slowed(clocks: &Clocks, is_sure: bool, when: String) -> Option<Diagnosis> {
    use ClockReason::{HwPowerBrakeSlowdown, HwThermalSlowdown, SwThermalSlowdown};
    let (since, worst) = clocks.worst.as_ref()?;
    let has = |reason| clocks.reasons.contains(&reason);
    let (why, fix) = match () {
        _ if has(HwPowerBrakeSlowdown) => (
            "its power supply's alarm",
            Some("have the host's power supplies and that GPU's power cables checked"),
        ),
        _ if has(HwThermalSlowdown) || has(SwThermalSlowdown) => ("heat", None),
        _ => (
            "its hardware",
            Some("have that GPU's cooling and power checked"),
        ),
    };
    let reasons = clocks
        .reasons
        .iter()
        .filter_map(|it| serde_json::to_value(it).ok());
    let reasons = Vec::from_iter(reasons.filter_map(|it| it.as_str().map(String::from)));
    let mut diagnosis = RULE
        .says(
            likely_if(is_sure),
            format!("{} is slowed by {why}", name(worst)),
        )
        .because(format!("NVML gave {} in {when}", reasons.join(" and ")))
        .and(clock(worst))
        .draining()
        .settle(format!("{SETTLE} -i {}", worst.index));
    (diagnosis.fix, diagnosis.since) = (fix.map(String::from), Some(*since));
    Some(diagnosis)
}

fn while_busy(clocks: &Clocks) -> Option<Diagnosis> {
    let tally = clocks.slowed;
    let when = format!(
        "{} of the {} readings at which it was busy",
        tally.count, tally.of
    );
    let is_frequent = tally.count >= 3 && 10 * tally.count >= tally.of;
    slowed(clocks, tally.is_usual(), when).filter(|_| tally.is_usual() || is_frequent)
}

/// `others` are the latest readings of all the job's GPUs.
fn capped<'a>(clocks: &Clocks, others: impl Iterator<Item = &'a Gpu>) -> Option<Diagnosis> {
    let gpu = &clocks.latest;
    let (limit, default) = gpu.power_limit_watts.zip(gpu.default_power_limit_watts)?;
    let is_above = |other: &u32| f64::from(limit) < LOWER * f64::from(*other);
    (clocks.capped.is_usual() && is_above(&default)).then_some(())?;
    let alike = others.filter(|it| it.default_power_limit_watts == Some(default));
    let other = alike.filter_map(|it| it.power_limit_watts).find(is_above)?;
    let cause = format!(
        "{} is held to {limit} W, where other GPUs of the job may draw {other} W",
        name(gpu)
    );
    let (count, of) = (clocks.capped.count, clocks.capped.of);
    Some(
        RULE.says(Likely, cause)
            .because(format!(
                "NVML gave sw_power_cap in {count} of the {of} readings at which it was busy"
            ))
            .because(format!("its default limit is {default} W"))
            .and(clock(gpu))
            .action(Action::Fix)
            .fix(format!(
                "on that host, `sudo nvidia-smi -i {} --power-limit={other}`",
                gpu.index
            ))
            .settle(format!("{SETTLE} -i {}", gpu.index)),
    )
}

fn job(view: &JobView) -> Vec<Diagnosis> {
    let processes = || view.processes().filter(|(_, it)| !view.is_check(it));
    let mut limits =
        Vec::from_iter(processes().flat_map(|(_, it)| it.gpus.values().map(|it| &it.latest)));
    let limit = |it: &Gpu| {
        (
            it.default_power_limit_watts,
            std::cmp::Reverse(it.power_limit_watts),
        )
    };
    limits.sort_by_key(|it| limit(it));
    limits.dedup_by_key(|it| limit(it));
    let mut found = Vec::new();
    for (index, process) in processes() {
        // Ranks often have an idle context on the host's first GPU, beside their own.
        let own = process.own_gpus();
        let all = process
            .gpus
            .iter()
            .filter(|(bus, _)| own.contains(bus.as_str()));
        let diagnoses =
            all.filter_map(|(_, it)| while_busy(it).or_else(|| capped(it, limits.iter().copied())));
        found.extend(diagnoses.map(|it| it.slowing([index])));
    }
    found
}

fn preflight(preflight: &Preflight) -> Option<Diagnosis> {
    preflight.without_trial()?;
    let idle = |clocks: &Clocks| {
        let tally = clocks.braked;
        let when = format!("all {} readings", tally.of);
        slowed(clocks, true, when).filter(|_| tally.is_usual() && tally.count == tally.of)
    };
    let all = preflight.process.gpus.values();
    let mut all = all.filter_map(|it| while_busy(it).or_else(|| idle(it)));
    Some(all.next()?.and(all.map(|it| format!("{} too", it.cause))))
}
