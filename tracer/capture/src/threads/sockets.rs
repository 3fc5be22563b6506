//! A process's TCP sockets, from the tables of its network namespace.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use super::gap;
use crate::{
    host::{process, tcp},
    memo::Memo,
    trace::{Record, Time, threads::Socket},
};

const MAX_ROWS: usize = 500_000;
const MAX_RECORDS: usize = 4096;

/// By namespace, and then by inode.
pub type Tables = Memo<u64, Option<Arc<HashMap<u64, Socket>>>>;

pub fn read(pid: u32, tid: u32, time: Time, tables: &Tables) -> Vec<Record> {
    let inodes: BTreeSet<u64> = process::sockets(tid).collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    let namespace = fs::metadata(format!("/proc/{tid}/ns/net")).ok();
    let Some(table) = namespace.and_then(|it| tables.get(it.ino(), || table(tid).map(Arc::new)))
    else {
        return vec![gap(
            Some(pid),
            "its TCP sockets could not be listed; `ss -tnp` shows them",
        )];
    };
    let mut own: Vec<_> = inodes.iter().filter_map(|inode| table.get(inode)).collect();
    let mut records = Vec::new();
    if own.len() > MAX_RECORDS {
        let detail = format!(
            "of its {} TCP sockets {MAX_RECORDS} are recorded, the idle ones last",
            own.len()
        );
        records.push(gap(Some(pid), detail));
        own.sort_by_key(|it| {
            it.state == "ESTABLISHED" && it.unread_bytes == 0 && it.unacknowledged_bytes == 0
        });
    }
    let record = |socket: &Socket| {
        Record::Socket(Socket {
            time,
            pid,
            ..socket.clone()
        })
    };
    records.extend(own.into_iter().take(MAX_RECORDS).map(record));
    records
}

fn table(tid: u32) -> Option<HashMap<u64, Socket>> {
    let mut table = HashMap::new();
    for name in ["tcp", "tcp6"] {
        let file = match File::open(format!("/proc/{tid}/net/{name}")) {
            // A kernel without IPv6 has no second table.
            Err(error) if name == "tcp6" && error.kind() == io::ErrorKind::NotFound => continue,
            file => file.ok()?,
        };
        for (index, line) in BufReader::new(file).lines().enumerate() {
            (index < MAX_ROWS).then_some(())?;
            table.extend(tcp::parse(&line.ok()?).map(|socket| (socket.inode, socket)));
        }
    }
    Some(table)
}
