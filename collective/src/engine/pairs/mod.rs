//! What `ibtrace reference --pairs` needs of the engine: a host's ports, a trial between two of
//! them, and sockets for its own notes.

mod endpoint;
mod ports;
mod trial;

pub use endpoint::{Address, Endpoint};
pub use ports::{Port, ports};
pub use trial::{Failure, Measurement, Pace};

pub use super::bootstrap::{Channel, Listener, Medium, connect, is_localhost, listen_at};
pub use super::wait::for_input;
