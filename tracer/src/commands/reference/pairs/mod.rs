//! `ibtrace reference --pairs`: trials between pairs of hosts, on every rail.
//!
//! One rank is the `leader`, and gives orders to the `agent` of every rank over the `protocol`. It
//! sorts the ports into `rails`, and has the `survey` follow the `schedule` and retest whatever the
//! `evidence` leaves in doubt. The `findings` go into the `report`, and that into `text` or JSON.

mod agent;
mod evidence;
mod findings;
mod leader;
mod protocol;
mod rails;
mod report;
mod roster;
mod schedule;
mod simulated;
mod succession;
mod survey;
#[cfg(test)]
mod tests;
mod text;

use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use ibtrace_collective::{pairs::Pace, plan::Settings};

use self::report::Report;
use super::launcher::Launch;
use crate::{
    commands::{args, exit, print},
    output::terminal::Stream,
};

const PAIRS: &str = "Every rail between hosts";
/// A trial that stands still for about this long has failed, unless `IBTRACE_TIMEOUT` is shorter.
const STALL: Duration = Duration::from_secs(10);
/// More bursts than a trial has.
const BURSTS_A_TRIAL: u32 = 24;

#[derive(clap::Args)]
#[group(id = "rails", requires = "pairs", conflicts_with_all = ["sweep", "print_plan", "gpu"])]
pub struct Options {
    /// Test every rail between hosts, in rounds of disjoint pairs, and name the bad ports
    #[arg(long, help_heading = PAIRS)]
    pub pairs: bool,
    /// How many partners each port gets, or `all` for every pair of hosts
    #[arg(long, value_name = "N", default_value = "3", value_parser = rounds, help_heading = PAIRS)]
    rounds: usize,
    /// A pair is slow below this share of the typical bandwidth
    #[arg(long, value_name = "PERCENT", default_value_t = 70, value_parser = value_parser!(u8).range(1..100), help_heading = PAIRS)]
    slow_below: u8,
    /// A pair is also slow below this many GB/s, whatever the others reach
    #[arg(long, value_name = "GB/S", value_parser = bandwidth, help_heading = PAIRS)]
    min_bandwidth: Option<f64>,
    /// How long each timed burst lasts; a round takes about six
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = burst, help_heading = PAIRS)]
    burst: Duration,
    /// For the benchmark: judge so many made-up hosts, and send nothing
    #[arg(long, hide = true, value_parser = value_parser!(u16).range(8..))]
    simulate: Option<u16>,
}

fn rounds(text: &str) -> Result<usize, &'static str> {
    let number = text.parse().ok().filter(|number| *number > 0);
    (number.or((text == "all").then_some(usize::MAX))).ok_or("give a number from 1, or all")
}

fn bandwidth(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|it: &f64| it.is_finite() && *it > 0.0);
    number.ok_or("give a number of GB/s above 0, such as 45 for a link of 400 Gb/s")
}

fn burst(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(60);
    let time = Some(args::duration(text)?).filter(|it| allowed.contains(it));
    time.ok_or_else(|| "give a time from 1ms to 60s".into())
}

/// What every part of a rank's run is told.
#[derive(Clone, Copy)]
struct Run<'a> {
    options: &'a Options,
    json: bool,
    settings: &'a Settings,
    launch: &'a Launch,
}

impl Run<'_> {
    fn pace(&self) -> Pace {
        let burst = self.options.burst;
        let limit = self.settings.peer_timeout.min(STALL) + BURSTS_A_TRIAL * burst;
        Pace { burst, limit }
    }

    /// How long another rank may be silent, if it may be in a trial.
    fn patience(&self) -> Duration {
        self.settings.peer_timeout.saturating_add(self.pace().limit)
    }
}

/// Without a `launch`, this host is alone.
pub fn run(
    options: &Options,
    json: bool,
    settings: &Settings,
    launch: Option<Launch>,
) -> Result<u8> {
    if let Some(hosts) = options.simulate {
        return show(
            &simulated::Simulated::faulty(hosts.into()).report(options),
            json,
        );
    }
    let Some(launch) = &launch else {
        return show(&leader::alone(options, settings)?, json);
    };
    succession::take_part(Run {
        options,
        json,
        settings,
        launch,
    })
}

fn show(report: &Report, json: bool) -> Result<u8> {
    print(&match json {
        true => serde_json::to_string_pretty(report)? + "\n",
        false => text::render(report, Stream::Output.painter()),
    })?;
    Ok(exit::of(report.verdict))
}
