//! What NVML's readings say of one GPU of a process.

use std::collections::BTreeSet;

use crate::trace::{
    Time,
    samples::{ClockReason, Gpu},
};

/// A GPU that runs kernels for less of the time than this is not what the job waits for.
const BUSY_PERCENT: u32 = 20;
/// A hot GPU gives up a step or two of its clock, which costs less than jobs differ by anyway.
const SLOWED_BELOW: f64 = 0.9;

/// How many readings showed something: in all, and of the latest 16.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub of: u64,
    pub count: u64,
    latest: u16,
}

impl Tally {
    fn add(&mut self, is_so: bool) {
        self.of += 1;
        self.count += u64::from(is_so);
        self.latest = self.latest << 1 | u16::from(is_so);
    }

    /// Whether at least half did, of all or of the latest.
    pub fn is_usual(&self) -> bool {
        self.count >= 2 && (2 * self.count >= self.of || self.latest.count_ones() >= u16::BITS / 2)
    }
}

#[derive(Debug, Default)]
pub struct Clocks {
    pub latest: Gpu,
    /// Of the readings at which it was busy: those with a low clock for heat or for the power supply,
    /// and those at its power limit.
    pub slowed: Tally,
    pub capped: Tally,
    /// Of all readings: those at which the hardware itself had cut the clock.
    pub braked: Tally,
    pub reasons: BTreeSet<ClockReason>,
    /// The time of the first reading that counts against it, and the one with the lowest clock.
    pub worst: Option<(Time, Gpu)>,
}

impl Clocks {
    pub fn add(&mut self, gpu: Gpu) {
        let has = |reason| gpu.clock_reasons.iter().flatten().any(|it| *it == reason);
        let is_busy = !has(ClockReason::GpuIdle)
            && (gpu.utilization_percent).is_none_or(|it| it >= BUSY_PERCENT);
        let is_low = (gpu.clock_mhz.zip(gpu.max_clock_mhz))
            .is_none_or(|(clock, most)| f64::from(clock) < SLOWED_BELOW * f64::from(most));
        let is_slowed = is_busy && is_low && gpu.slowdowns().count() > 0;
        let is_braked = gpu
            .slowdowns()
            .any(|it| it != ClockReason::SwThermalSlowdown);
        self.braked.add(is_braked);
        if is_busy {
            self.slowed.add(is_slowed);
            self.capped.add(has(ClockReason::SwPowerCap));
        }
        if is_slowed || (is_braked && self.slowed.count == 0) {
            self.reasons.extend(gpu.slowdowns());
            // An idle GPU's clock is low anyway, so the first busy reading takes its place.
            let known = self
                .worst
                .take()
                .filter(|_| !is_slowed || self.slowed.count > 1);
            let (since, worst) = known.unwrap_or((gpu.time, gpu.clone()));
            self.worst = Some((
                since,
                std::cmp::min_by_key(worst, gpu.clone(), |it| it.clock_mhz),
            ));
        }
        self.latest = gpu;
    }
}
