//! The TCP sockets of a network namespace.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use nix::sys::socket::SockProtocol;

use super::{netlink, read_text, view::known};
use crate::trace::{Time, threads::Socket};

/// With more, they are unknown: a part would pass for the whole.
const MAX_LISTENERS: usize = 512;
const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_BYTES: usize = 56;
const REPLY_BYTES: usize = 72;
/// The attribute that holds a `struct tcp_info`.
const INET_DIAG_INFO: u16 = 2;

/// From 1, as in `net/tcp_states.h`.
const STATES: [&str; 11] = [
    "ESTABLISHED",
    "SYN_SENT",
    "SYN_RECV",
    "FIN_WAIT1",
    "FIN_WAIT2",
    "TIME_WAIT",
    "CLOSE",
    "CLOSE_WAIT",
    "LAST_ACK",
    "LISTEN",
    "CLOSING",
];

/// The addresses that are listened on in this thread's network namespace.
pub fn listeners() -> Option<Vec<String>> {
    let mut all = from_netlink()
        .or_else(from_tables)
        .filter(|all| all.len() <= MAX_LISTENERS)?;
    all.sort();
    all.dedup();
    Some(all)
}

fn endpoint(address: &[u8], port: u16) -> Option<SocketAddr> {
    let address = (<[u8; 4]>::try_from(address).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(address).map(IpAddr::from));
    Some(SocketAddr::new(address.ok()?.to_canonical(), port))
}

/// Each socket in one state, with its two ends. The layouts are those of `linux/inet_diag.h`.
fn dump(state: u8, attributes: u8) -> io::Result<Vec<([SocketAddr; 2], Vec<u8>)>> {
    let socket = netlink::open(SockProtocol::NetlinkSockDiag)?;
    let mut all = Vec::new();
    for (family, length) in [(libc::AF_INET, 4), (libc::AF_INET6, 16)] {
        let mut request = [0; REQUEST_BYTES];
        request[..3].copy_from_slice(&[family as u8, libc::IPPROTO_TCP as u8, attributes]);
        request[4..8].copy_from_slice(&(1u32 << state).to_ne_bytes());
        for reply in netlink::dump(&socket, SOCK_DIAG_BY_FAMILY, &request)? {
            let end = |port: usize, address: usize| {
                let port = u16::from_be_bytes(*reply.get(port..)?.first_chunk()?);
                endpoint(reply.get(address..address + length)?, port)
            };
            let ends = end(4, 8).zip(end(6, 24));
            all.push((ends.ok_or(io::ErrorKind::InvalidData)?.into(), reply));
        }
    }
    Ok(all)
}

/// The quick way, which a kernel may lack.
fn from_netlink() -> Option<Vec<String>> {
    let all = dump(LISTEN, 0).ok()?.into_iter();
    Some(all.map(|([local, _], _)| local.to_string()).collect())
}

/// What one connection has sent, in segments with data.
#[derive(Debug)]
pub struct Flow {
    pub inode: u64,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub sent: u32,
    /// Without those that the peer then said it had got twice.
    pub retransmitted: u32,
    /// Whether it has timed out several times in a row.
    pub is_unanswered: bool,
}

/// The connections of this thread's network namespace.
pub fn flows() -> io::Result<Vec<Flow>> {
    let flow = |([local, peer], reply): ([SocketAddr; 2], Vec<u8>)| {
        let word =
            |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let info = netlink::find(reply.get(REPLY_BYTES..)?, INET_DIAG_INFO)?;
        // `tcpi_total_retrans`, `tcpi_data_segs_out` and `tcpi_dsack_dups`, by `linux/tcp.h`.
        let (again, sent, needless) = (word(info, 100)?, word(info, 156)?, word(info, 216)?);
        Some(Flow {
            inode: word(&reply, 68)?.into(),
            local,
            peer,
            sent,
            retransmitted: again.saturating_sub(needless),
            is_unanswered: *info.get(2)? > 1,
        })
    };
    let all = dump(ESTABLISHED, 1 << (INET_DIAG_INFO - 1))?.into_iter();
    // One that has not been accepted yet has no inode.
    Ok(all.filter_map(flow).filter(|it| it.inode != 0).collect())
}

/// How many segments have been sent again in the network namespace of a process.
pub fn retransmitted(pid: u32) -> Option<u64> {
    let table = read_text(format!("/proc/{pid}/net/snmp")).ok()?;
    let mut rows = table.lines().filter_map(|line| line.strip_prefix("Tcp:"));
    let mut columns = (rows.next()?.split_whitespace()).zip(rows.next()?.split_whitespace());
    columns
        .find(|(name, _)| *name == "RetransSegs")?
        .1
        .parse()
        .ok()
}

/// For this the kernel walks its whole table of connections, which can take tens of milliseconds.
fn from_tables() -> Option<Vec<String>> {
    let table = |name| {
        let file = File::open(format!("/proc/thread-self/net/{name}"))?;
        Ok(listeners_in(BufReader::new(file)))
    };
    // A kernel without IPv6 has no second table.
    Some([table("tcp").ok()?, known(table("tcp6"))?].concat())
}

/// The tables in /proc print an address as words in the host's byte order.
fn printed_endpoint(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..address.len()).step_by(8) {
        bytes.extend(
            u32::from_str_radix(address.get(at..at + 8)?, 16)
                .ok()?
                .to_ne_bytes(),
        );
    }
    endpoint(&bytes, u16::from_str_radix(port, 16).ok()?)
}

/// A row of /proc/net/tcp or tcp6. The record lacks its time and its process.
pub fn parse(line: &str) -> Option<Socket> {
    let columns: Vec<_> = line.split_whitespace().take(10).collect();
    let [_, local, peer, state, queues, _, retransmits, _, _, inode] = columns[..] else {
        return None;
    };
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let state = *STATES.get((hex(state)? as usize).checked_sub(1)?)?;
    // A listener's queue counts connections, and a handshake's its flag.
    let bytes = |digits| {
        hex(digits).map(|it| {
            if matches!(state, "LISTEN" | "SYN_SENT") {
                0
            } else {
                it
            }
        })
    };
    let (sent, received) = queues.split_once(':')?;
    Some(Socket {
        time: Time::default(),
        pid: 0,
        inode: inode.parse().ok()?,
        state: state.into(),
        local: printed_endpoint(local)?,
        peer: printed_endpoint(peer).filter(|peer| peer.port() != 0),
        // The peer's FIN counts as a byte.
        unread_bytes: bytes(received)?.saturating_sub((state == "CLOSE_WAIT").into()),
        unacknowledged_bytes: bytes(sent)?,
        retransmits: hex(retransmits)?,
    })
}

/// Listeners come first, so the connections, of which there may be millions, are not read.
pub(super) fn listeners_in(table: impl BufRead) -> Vec<String> {
    let listener = |line: String| {
        let socket = parse(&line).filter(|socket| socket.state == "LISTEN")?;
        Some(socket.local.to_string())
    };
    let lines = table.lines().skip(1).map_while(Result::ok);
    lines.map_while(listener).take(MAX_LISTENERS + 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listeners_are_told_from_connections() {
        let table = "sl local rem st\n0: 0100007F:733C 00000000:0000 0A 0:0 0:0 0 0 0 7\n\
            1: 00000000000000000000000001000000:0016 0:0000 0A 0:0 0:0 0 0 0 8\n\
            2: 0100007F:9000 0100007F:733C 01 0:0 0:0 0 0 0 9\n";
        assert_eq!(
            listeners_in(table.as_bytes()),
            ["127.0.0.1:29500", "[::1]:22"]
        );
    }

    #[test]
    fn a_handshake_that_gets_no_answer_is_read() {
        let row = "1: 0000000000000000FFFF0000010200C0:9000 0000000000000000FFFF0000020200C0:733C \
            02 00000001:00000000 01:000000C8 00000003 0 0 4711 2";
        let socket = parse(row).unwrap();
        assert_eq!(socket.peer, "192.0.2.2:29500".parse().ok());
        assert_eq!((socket.state.as_str(), socket.inode), ("SYN_SENT", 4711));
        assert_eq!((socket.retransmits, socket.unacknowledged_bytes), (3, 0));
        assert_eq!(parse("sl local rem st tx rx tr when retr uid"), None);
    }

    #[test]
    fn a_real_listener_is_found() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        assert!(listeners().unwrap().contains(&address));
        assert!(from_tables().unwrap().contains(&address));
    }

    #[test]
    fn a_real_connection_has_its_counts() {
        use std::{io::Write, os::fd::AsFd};
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.write_all(b"x").unwrap();
        let all = flows().unwrap();
        let ends = (stream.local_addr().unwrap(), stream.peer_addr().unwrap());
        let flow = all.iter().find(|it| (it.local, it.peer) == ends).unwrap();
        let inode = nix::sys::stat::fstat(stream.as_fd()).unwrap().st_ino;
        assert_eq!((flow.inode, flow.retransmitted), (inode, 0));
        assert!(flow.sent >= 1 && retransmitted(std::process::id()).is_some());
    }
}
