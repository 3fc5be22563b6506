//! A safe layer over as much of libibverbs as the plan needs.

mod abi;
mod device;
mod handle;
mod library;
mod memory;
mod queue;

pub(crate) use device::{Context, DeviceList, Pd, gid_entry};
pub(crate) use memory::{Mr, RemoteBuffer};
pub(crate) use queue::{Completion, Cq, Notice, Qp};
