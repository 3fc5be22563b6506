//! Records and reports as text for people, and as exports for other systems.

mod bandwidth;
pub mod diff;
pub mod export;
mod fold;
pub mod html;
pub mod live;
mod ranks;
pub mod report;
#[cfg(test)]
mod report_tests;
pub mod ring;
pub mod rules;
pub mod skips;
pub mod spool;
pub mod steady;
pub mod store;
pub mod terminal;
mod threads;
pub mod top;
