//! The GPU's side of a collective, through the CUDA driver.

mod context;
mod driver;
mod gpu;
mod lane;

pub(crate) use context::{Found, pci_address};
pub use driver::CudaError;
pub use gpu::Gpu;
pub(crate) use lane::{Batch, Lane, Transfer};
