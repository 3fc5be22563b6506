//! What a rule is given by `ibtrace check`, which has facts and trials to go on, and no calls.

use crate::{
    model::{Source, device::Port, process::Process},
    trace::environment::{Allowance, Trial},
    views::JobView,
};

/// What a rule is given. It is asked once for each trial that failed, and then once with none.
pub struct Preflight<'a> {
    /// With the other hosts' checks, where several are explained together.
    pub view: &'a JobView<'a>,
    pub index: usize,
    pub process: &'a Process,
    pub source: &'a Source,
    pub trial: Option<&'a Trial>,
}

impl<'a> Preflight<'a> {
    /// Whether a trial failed in a call that begins with one of `calls`, with one of `errors`.
    /// `None` if another failure is at hand, about which the rule has nothing to say.
    pub fn after(&self, calls: &[&str], errors: &[&str]) -> Option<bool> {
        let Some(trial) = self.trial else {
            return Some(false);
        };
        let (call, error) = (trial.failed_call.as_ref()?, trial.error.as_ref()?);
        (calls.iter().any(|start| call.starts_with(start)) && errors.contains(&error.name.as_str()))
            .then_some(true)
    }

    /// For a rule that explains any failed loopback connection, and needs none.
    pub fn of_rdma(&self) -> Option<()> {
        self.trial
            .is_none_or(|trial| trial.device.is_some())
            .then_some(())
    }

    /// For a rule that explains no trial.
    pub fn without_trial(&self) -> Option<()> {
        self.trial.is_none().then_some(())
    }

    pub fn allowance(&self) -> Option<&'a Allowance> {
        self.process.environment.allowance.as_deref()
    }

    /// The active ports that a job would use, each with its name.
    pub fn usable_ports(&self) -> impl Iterator<Item = (String, &'a Port)> {
        let process = self.process;
        process
            .verbs
            .ports()
            .filter(move |(device, number, port)| {
                port.state() == Some("ACTIVE") && process.admits(device, *number)
            })
            .map(|(device, number, port)| (format!("{device} port {number}"), port))
    }
}

pub fn has_failed(trial: &Trial) -> bool {
    trial.failed_call.is_some() || trial.error.is_some() || trial.message.is_some()
}

/// Such as `the loopback connection on mlx5_0 port 1`.
pub fn subject(trial: &Trial) -> String {
    match (&trial.device, trial.port) {
        (Some(device), Some(port)) => format!("the loopback connection on {device} port {port}"),
        _ => "starting CUDA".into(),
    }
}
