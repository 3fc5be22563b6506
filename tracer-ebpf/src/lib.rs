//! The wire types that the probes and the tracer share.
//!
//! They are an internal interface: both sides are built from one commit, and nothing here is
//! stored in a trace.
#![no_std]
#![doc(hidden)]
#![allow(missing_docs, reason = "public only so that two crates can share it")]

pub mod abi;
pub mod event;
pub mod proxy;
pub mod spec;
pub mod state;
