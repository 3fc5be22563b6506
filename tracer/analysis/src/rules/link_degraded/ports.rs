//! A port that flaps, or that is slower than its like.

use super::{InUse, RULE, Shortfall};
use crate::{
    model::device::Port,
    rules::prelude::*,
    trace::{Mode, Time},
};

pub fn shortfalls(host: &InUse) -> Vec<Shortfall> {
    let judge = |(&(device, number), (port, users)): (&(&str, u8), &(&Port, Vec<usize>))| {
        let it = Used {
            host,
            device,
            number,
            port,
            users,
        };
        it.flaps().or_else(|| it.is_slow())
    };
    host.ports.iter().filter_map(judge).collect()
}

struct Used<'a> {
    host: &'a InUse<'a>,
    device: &'a str,
    number: u8,
    port: &'a Port,
    users: &'a [usize],
}

fn gigabits(rate_mbps: u64) -> String {
    format!("{} Gb/s", rate_mbps as f64 / 1000.0)
}

impl Used<'_> {
    fn name(&self) -> String {
        format!("{} port {}", self.device, self.number)
    }

    fn key(&self) -> (String, u8) {
        (self.device.into(), self.number)
    }

    fn fault(&self, diagnosis: Diagnosis) -> Option<Shortfall> {
        let diagnosis = diagnosis.draining();
        Some(Shortfall::Fault(diagnosis.into(), self.users.into()))
    }

    fn flaps(&self) -> Option<Shortfall> {
        let users = || {
            self.users
                .iter()
                .map(|it| &self.host.view.job.processes[*it])
        };
        let began = users().map(|it| it.facts.time).min()?;
        let ended = users()
            .map(|it| it.until().unwrap_or(Time(u64::MAX)))
            .max()?;
        // These watch for a moment only, which a single fall would hardly hit.
        let is_brief = matches!(self.host.source.header.mode, Mode::Check | Mode::Snapshot);
        let samples = self.host.source.host.series.get(&self.key())?.samples();
        let meanwhile = (samples.array_windows())
            .filter(|[a, b]| is_brief || (b.time > began && a.time < ended));
        let falls = meanwhile.map(|[a, b]| {
            b.count("link_downed")
                .saturating_sub(a.count("link_downed"))
        });
        let falls = falls.fold(0, u64::saturating_add);
        let watched = words::seconds(samples.last()?.time.since(samples.first()?.time));
        match falls {
            0 => None,
            1 if !is_brief => None,
            _ => self.fault(
                RULE.says(Likely, format!("{} flaps", self.name()))
                    .because(format!("link_downed rose by {falls} in {watched}"))
                    .settle("sudo dmesg -T | grep -iE 'link (up|down)'"),
            ),
        }
    }

    fn is_slow(&self) -> Option<Shortfall> {
        let first = self.port.rate_mbps()?;
        let latest = self.host.source.host.counters.get(&self.key());
        let latest = latest.filter(|it| it.state.as_deref() == Some("ACTIVE"));
        let rate = latest.and_then(|it| it.rate_mbps).unwrap_or(first);
        let runs = format!("{} runs at {}", self.name(), gigabits(rate));
        let slow = |is_sure, usual: u64, evidence: String| {
            let cause = format!("{runs} instead of {}", gigabits(usual));
            let settle = "grep . /sys/class/infiniband/*/ports/*/rate";
            self.fault(
                RULE.says(likely_if(is_sure), cause)
                    .because(evidence)
                    .settle(settle),
            )
        };
        if rate < first {
            return slow(true, first, "its rate has fallen during the run".into());
        }
        let others = (self.host.view.census()).port(self.device, self.number, self.port);
        if others.are_mostly_better() {
            let of = counted(others.all as u64, "other host");
            return slow(
                true,
                others.best,
                format!("that port is faster on {} of {of}", others.better),
            );
        }
        let is_sibling = |it: &&Port| {
            !std::ptr::eq(*it, self.port)
                && (it.model(), it.link_layer()) == (self.port.model(), self.port.link_layer())
        };
        let siblings = self
            .host
            .ports
            .values()
            .map(|(port, _)| *port)
            .filter(is_sibling);
        let rates = Vec::from_iter(siblings.filter_map(Port::rate_mbps));
        let best = rates.iter().copied().max().filter(|best| *best > rate)?;
        let faster = rates.iter().filter(|it| **it > rate).count();
        let evidence = format!(
            "of the host's {} other ports of that kind, {faster} are faster",
            rates.len()
        );
        match (others.all, faster) {
            (0, 2..) if faster == rates.len() => slow(true, best, evidence),
            // A host's storage often has slower ports, which the job need not use.
            (0, _) if !self.host.is_check && self.port.model().is_some() => {
                slow(false, best, evidence)
            }
            _ => Some(Shortfall::ByDesign(format!(
                "{runs}, and other ports of that kind at {}",
                gigabits(best)
            ))),
        }
    }
}
