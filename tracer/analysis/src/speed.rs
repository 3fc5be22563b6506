//! How fast a job ran over time: what its metrics, its plots and a diff of its speed are made of.

pub use crate::views::bandwidth::{Basis, Measured};
use crate::{Analysis, Sample, paces::RankPace, trace::Time, views::bandwidth};

#[derive(Debug, Default)]
pub struct Speed {
    pub ranks: Vec<RankPace>,
    pub ports: Vec<Port>,
    /// The sampled collectives over the network, of all communicators.
    pub collectives: Vec<Measured>,
}

#[derive(Debug)]
pub struct Port {
    /// Such as `node4 mlx5_0:1`.
    pub name: String,
    pub counts_bytes: bool,
    pub totals: Vec<PortTotals>,
}

#[derive(Debug)]
pub struct PortTotals {
    pub time: Time,
    pub sent_bytes: u64,
    pub sent_packets: u64,
    pub errors: u64,
}

impl PortTotals {
    fn of(sample: &Sample) -> Self {
        Self {
            time: sample.time,
            sent_bytes: sample.sent_bytes,
            sent_packets: sample.sent_packets,
            errors: (sample.errors().map(|it| it.1)).fold(0, u64::saturating_add),
        }
    }
}

impl Analysis {
    pub fn speed(&self) -> Speed {
        let timed = bandwidth::measure(&self.job, 0..self.job.processes.len());
        let ports = self.ports().into_iter().map(|it| Port {
            name: format!("{} {}:{}", it.host, it.device, it.port),
            counts_bytes: it.counts_bytes,
            totals: it.samples.iter().map(PortTotals::of).collect(),
        });
        Speed {
            ranks: self.paces(),
            ports: ports.collect(),
            collectives: timed.into_iter().flat_map(|it| it.collectives).collect(),
        }
    }
}
