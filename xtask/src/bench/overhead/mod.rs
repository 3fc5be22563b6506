//! What tracing costs the job, and the tracer. `job.c` is the job.

mod bpftrace;
pub mod calls;
mod cases;
mod floor;
mod job;
pub mod soak;
mod tracer;
pub mod trainer;

pub use job::check_source;
