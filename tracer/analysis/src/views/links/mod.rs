//! The links under a job: which of them it uses, what they lose, and how other hosts have theirs.

pub mod census;
mod counters;
pub mod loss;
mod slowdown;

pub use slowdown::Cost;

use crate::model::process::Process;

/// Whether the process has had a connection on a port.
pub fn uses(process: &Process, device: &str, port: u8) -> bool {
    let mut all = process.verbs.queue_pairs.iter();
    all.any(|it| it.device == device && it.is_connected() && it.port().is_none_or(|it| it == port))
}
