//! What the model and the logs show of the job as a whole. A view names no rule.

pub mod align;
pub mod attempts;
pub mod bandwidth;
mod ending;
pub mod hang;
mod job;
mod level;
pub mod links;
pub mod log;
pub mod pairing;
pub mod ranks;
pub mod site;
pub mod slow;
pub mod unread_hosts;

pub use job::JobView;
pub use level::CausalLevel;
pub use site::{Missing, Site};
