//! The real outcome of a TCP connect. For a non-blocking socket it comes after the call has
//! returned, in whatever context the answer arrives, and the program may never ask for it.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use ibtrace_ebpf::{
    event::{Connection, kind},
    state::shared,
};

use crate::{
    emit, life,
    maps::{self, HANDSHAKES, PROCESSES},
    task::{self, kernel, offset},
};

const TCP_SYN_SENT: u32 = 2;
const TCP_CLOSE: u32 = 7;
const AF_INET: u16 = 2;

#[raw_tracepoint(tracepoint = "inet_sock_set_state")]
pub fn on_socket_state(context: RawTracePointContext) -> u32 {
    let (socket, old, new): (u64, u32, u32) = (context.arg(0), context.arg(1), context.arg(2));
    if new == TCP_SYN_SENT {
        begin(socket);
    } else if old == TCP_SYN_SENT {
        end(socket, new != TCP_CLOSE);
    }
    0
}

/// Runs in the thread that called `connect`.
#[inline(always)]
fn begin(socket: u64) -> Option<()> {
    let head = task::head(kind::CONNECTION)?;
    // SAFETY: the field is copied at once, and any bytes are valid for it.
    if unsafe { PROCESSES.get(head.pid) }?.sockets == 0 {
        return None;
    }
    HANDSHAKES.insert(socket, head, 0).ok()
}

#[inline(always)]
fn end(socket: u64, established: bool) -> Option<()> {
    // SAFETY: the value is copied at once, and any bytes are valid for it.
    let head = *unsafe { HANDSHAKES.get(socket) }?;
    let _ = HANDSHAKES.remove(socket);
    if maps::load(shared::STOPPED) != 0 {
        return None;
    }
    let address = if kernel::<u16>(socket, offset!(sock_family))? == AF_INET {
        let [a, b, c, d] = kernel(socket, offset!(sock_ipv4))?;
        [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d]
    } else {
        kernel(socket, offset!(sock_ipv6))?
    };
    let (port, error) = (
        kernel(socket, offset!(sock_port))?,
        kernel(socket, offset!(sock_error))?,
    );
    let ended = task::now();
    if !established {
        life::urge(&head, ended);
    }
    emit::fact(&Connection {
        head,
        ended,
        address,
        port,
        established: established.into(),
        error,
    })
    .then_some(())
}
