//! The reference collective engine of ibtrace.
//!
//! A [`Communicator`] is one rank of a job. The ranks find each other at a [`Rendezvous`], and run
//! [`Operation`]s over verbs or TCP, as their [`Settings`] say. The crate's shared library offers
//! the same through NCCL's C API.
//!
//! What this documentation shows is meant to stay. The hidden items serve the tracer, and may
//! change in any release.
//!
//! ```no_run
//! use ibtrace_collective::{
//!     Buffers, Communicator, DataType, Operation, Reduction, Rendezvous, Settings,
//! };
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let rendezvous = Rendezvous::at("127.0.0.1:29500".parse()?, "my job");
//! let mut communicator = Communicator::join(1, 2, rendezvous, &Settings::from_env()?)?;
//! let mut gradients = 1.0_f32.to_ne_bytes().repeat(1000);
//! communicator.run(&mut [Operation::AllReduce {
//!     buffers: Buffers::InPlace(&mut gradients),
//!     data_type: DataType::F32,
//!     reduction: Reduction::Sum,
//! }])?;
//! communicator.close()?;
//! # Ok(())
//! # }
//! ```

#![cfg_attr(
    not(feature = "engine"),
    allow(dead_code, unused_imports, reason = "only the engine reads settings")
)]

#[cfg(feature = "engine")]
mod cuda;
#[cfg(feature = "engine")]
mod engine;
mod error;
#[cfg(feature = "engine")]
mod ibv;
#[doc(hidden)]
pub mod legal;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod loader;
#[cfg(feature = "engine")]
#[doc(hidden)]
pub mod nccl;
#[cfg(feature = "engine")]
mod operation;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod verbs;

#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub use engine::fuzz;
#[cfg(feature = "engine")]
pub use engine::{Abort, Communicator, Rendezvous};
#[cfg(feature = "engine")]
#[doc(hidden)]
pub use engine::{loopback, pairs};
pub use error::Error;
#[cfg(feature = "engine")]
pub use operation::{Buffers, DataType, Operation, Reduction};
#[doc(inline)]
pub use plan::{Settings, Transport};
