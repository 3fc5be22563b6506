//! Requests over netlink, and the answers of its RDMA family (`rdma/rdma_netlink.h`).
//!
//! That gives the true states of queue pairs. The copy in a process's memory does not follow a move to the error
//! state that the device made.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
};

use netlink_packet_core::{NLA_HEADER_SIZE, NetlinkBuffer, NlasIterator};
use nix::{
    sched::{CloneFlags, setns},
    sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket},
};

use crate::catalog::decode::c_string;

const NLDEV: u16 = 5 << 10;
const GET_DEVICES: u16 = 1;
const GET_SYSTEM: u16 = 6;
const GET_QUEUE_PAIRS: u16 = 10;

const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const PORT: u16 = 3;
const QUEUE_PAIRS: u16 = 19;
const NUMBER: u16 = 21;
const PEER_NUMBER: u16 = 22;
const TYPE: u16 = 26;
const STATE: u16 = 27;
const OWNER: u16 = 28;
const COPY_ON_FORK: u16 = 93;

const HEADER_BYTES: usize = 16;
/// A longer dump, such as that of a router's tables, is given up.
const MAX_DUMP_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct QueuePair {
    pub device: String,
    pub port: Option<u32>,
    pub number: u32,
    pub peer_number: Option<u32>,
    pub kind: u8,
    pub state: u8,
    /// The thread that made it, unless that has exited or was the kernel's.
    pub owner: Option<u32>,
}

impl QueuePair {
    /// Whether it is in RTR or RTS, and of a type that sends again what is lost: not SMI, GSI, UC, UD or raw.
    pub fn is_reliably_connected(&self) -> bool {
        matches!(self.state, 2 | 3) && matches!(self.kind, 2 | 9 | 10 | 0xff)
    }
}

/// The queue pairs of every device that the thread `tid` can see.
pub fn queue_pairs(tid: u32) -> io::Result<Vec<QueuePair>> {
    list_queue_pairs(&open_beside(tid)?, |_| true)
}

/// Those of one device, as ibtrace sees it.
pub fn queue_pairs_on(device: &str) -> io::Result<Vec<QueuePair>> {
    let (socket, mut is_seen) = (open(SockProtocol::NetlinkRDMA)?, false);
    let all = list_queue_pairs(&socket, |name| {
        is_seen |= name == device;
        name == device
    })?;
    is_seen.then_some(all).ok_or(io::ErrorKind::NotFound.into())
}

fn list_queue_pairs(
    socket: &OwnedFd,
    mut is_wanted: impl FnMut(&str) -> bool,
) -> io::Result<Vec<QueuePair>> {
    let mut all = Vec::new();
    for device in dump(socket, NLDEV | GET_DEVICES, &[])? {
        let name = text(&device, DEVICE_NAME).filter(|name| is_wanted(name));
        let Some((index, name)) = word(&device, DEVICE_INDEX).zip(name) else {
            continue;
        };
        let selector = [
            &8u16.to_ne_bytes()[..],
            &DEVICE_INDEX.to_ne_bytes(),
            &index.to_ne_bytes(),
        ]
        .concat();
        for reply in dump(socket, NLDEV | GET_QUEUE_PAIRS, &selector)? {
            let entries = attributes(find(&reply, QUEUE_PAIRS).unwrap_or_default());
            all.extend(entries.filter_map(|(_, entry)| queue_pair(&name, entry)));
        }
    }
    Ok(all)
}

fn queue_pair(device: &str, entry: &[u8]) -> Option<QueuePair> {
    Some(QueuePair {
        device: device.into(),
        port: word(entry, PORT),
        number: word(entry, NUMBER)?,
        peer_number: word(entry, PEER_NUMBER),
        kind: *find(entry, TYPE)?.first()?,
        state: *find(entry, STATE)?.first()?,
        owner: word(entry, OWNER),
    })
}

/// A socket stays in the network namespace that it was made in, so a thread goes there to make it.
fn open_beside(tid: u32) -> io::Result<OwnedFd> {
    let namespace = File::open(format!("/proc/{tid}/ns/net"))?;
    std::thread::Builder::new()
        .spawn(move || enter(&namespace).and_then(|()| open(SockProtocol::NetlinkRDMA)))?
        .join()
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

/// Moves this thread to a network namespace, which takes no privilege if it is there already.
pub fn enter(namespace: &File) -> io::Result<()> {
    if namespace.metadata()?.ino() != std::fs::metadata("/proc/thread-self/ns/net")?.ino() {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
    }
    Ok(())
}

pub fn open(family: SockProtocol) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC;
    Ok(socket(
        AddressFamily::Netlink,
        SockType::Raw,
        flags,
        family,
    )?)
}

/// Whether the kernel copies pinned pages on fork. One that does not know the question does not.
pub fn copy_on_fork() -> Option<bool> {
    let socket = open(SockProtocol::NetlinkRDMA).ok()?;
    let replies = ask(&socket, NLDEV | GET_SYSTEM, libc::NLM_F_ACK, &[]).ok()?;
    Some(find(replies.first()?, COPY_ON_FORK) == Some(&[1]))
}

pub fn dump(socket: &OwnedFd, kind: u16, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    ask(socket, kind, libc::NLM_F_DUMP, request)
}

/// The body of each reply to one request.
fn ask(socket: &OwnedFd, kind: u16, flags: i32, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let mut message = [&[0; HEADER_BYTES], request].concat();
    let mut header = NetlinkBuffer::new(&mut message);
    header.set_length((HEADER_BYTES + request.len()) as u32);
    header.set_message_type(kind);
    header.set_flags((libc::NLM_F_REQUEST | flags) as u16);
    send(socket.as_raw_fd(), &message, MsgFlags::empty())?;

    let (mut replies, mut total) = (Vec::new(), 0);
    let mut buffer = vec![0; 1 << 16];
    loop {
        // The kernel makes each part of a dump as the one before is taken, so there is never a wait.
        let received = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT)?;
        total += received;
        if total > MAX_DUMP_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut rest = &buffer[..received];
        while !rest.is_empty() {
            let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            let body = reply.payload();
            let code = body.first_chunk().copied().map_or(0, i32::from_ne_bytes);
            match reply.message_type().into() {
                libc::NLMSG_DONE | libc::NLMSG_ERROR if code == 0 => return Ok(replies),
                libc::NLMSG_DONE | libc::NLMSG_ERROR => {
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
                _ => replies.push(body.into()),
            }
            let length = (reply.length() as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
        }
    }
}

fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let attributes = NlasIterator::new(bytes).map_while(Result::ok);
    attributes.filter_map(|it| {
        let (kind, end) = (it.kind(), it.length().into());
        Some((kind, it.into_inner().get(NLA_HEADER_SIZE..end)?))
    })
}

pub fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, value)| value)
}

pub fn text(bytes: &[u8], wanted: u16) -> Option<String> {
    find(bytes, wanted).map(c_string)
}

pub fn word(bytes: &[u8], wanted: u16) -> Option<u32> {
    find(bytes, wanted)?
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}
