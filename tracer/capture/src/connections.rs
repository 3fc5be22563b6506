//! Follows what the job's own TCP connections send again.
//!
//! To list connections, the kernel walks its whole table. So that is done only when the namespace's
//! count of retransmissions has risen, and a clean network costs one small file a reading.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use crate::{
    host::{
        clock, netlink, process, read_text,
        tcp::{self, Flow},
    },
    threads::gap,
    trace::{Record, Time, samples::Retransmits},
};

/// More than a host's ranks have peers.
const MAX_PAIRS: usize = 8192;

/// Processes with their network namespaces. A socket that several hold is the first one's.
pub type Members = Vec<(u32, Arc<File>)>;

#[derive(Default)]
pub struct Connections(HashMap<u64, Namespace>);

#[derive(Default)]
struct Namespace {
    /// Its count of retransmissions, and when that was read.
    total: Option<(u64, Time)>,
    /// When the connections were last listed, and each one's counts then, by its inode.
    listed: Time,
    counts: HashMap<u64, (u32, u32)>,
    /// `None` for a socket of no member.
    owners: HashMap<u64, Option<u32>>,
    pairs: HashMap<(u32, IpAddr, IpAddr), Retransmits>,
    has_failed: bool,
}

impl Connections {
    /// This moves its thread into other namespaces for good.
    pub fn read(&mut self, members: &Members) -> Vec<Record> {
        let mut groups = BTreeMap::<u64, (&File, Vec<u32>)>::new();
        for (pid, file) in members {
            if let Ok(facts) = file.metadata() {
                let group = groups.entry(facts.ino()).or_insert((file, Vec::new()));
                group.1.push(*pid);
            }
        }
        self.0.retain(|inode, _| groups.contains_key(inode));
        let read = |(inode, (file, pids)): (u64, (&File, Vec<u32>))| {
            self.0.entry(inode).or_default().read(file, &pids)
        };
        groups.into_iter().flat_map(read).collect()
    }
}

impl Namespace {
    fn read(&mut self, file: &File, pids: &[u32]) -> Vec<Record> {
        let time = clock::now();
        let Some(total) = pids.iter().find_map(|pid| tcp::retransmitted(*pid)) else {
            return Vec::new();
        };
        let before = self.total.replace((total, time));
        if before.is_some_and(|(known, _)| known == total) {
            return Vec::new();
        }
        let previous = before.map(|(_, time)| time);
        match flows(file) {
            Ok(flows) => self.update(&flows, pids, previous, time, sockets_of),
            Err(error) if previous.is_some() && !std::mem::replace(&mut self.has_failed, true) => {
                let detail = format!(
                    "TCP segments were sent again in its network namespace, but its connections cannot be listed: {error}; `ss -tin` shows them"
                );
                vec![gap(pids.first().copied(), detail)]
            }
            Err(_) => Vec::new(),
        }
    }

    /// The first list only says where each connection stands.
    fn update(
        &mut self,
        flows: &[Flow],
        pids: &[u32],
        previous: Option<Time>,
        time: Time,
        sockets_of: impl Fn(u32) -> Vec<u64>,
    ) -> Vec<Record> {
        let (earlier, since) = (std::mem::take(&mut self.counts), self.listed);
        let mut changes = Vec::new();
        for flow in flows {
            let (sent, again) = earlier.get(&flow.inode).copied().unwrap_or_default();
            // One whose peer is silent sends the same again and again. That counts once it answers.
            if flow.is_unanswered && previous.is_some() {
                self.counts.insert(flow.inode, (sent, again));
                continue;
            }
            // The peer's word that a repeat was needless comes later, and takes it back.
            let lost = flow.retransmitted.saturating_sub(again);
            self.counts.insert(flow.inode, (flow.sent, again + lost));
            changes.push((flow, flow.sent.wrapping_sub(sent), lost));
        }
        self.listed = time;
        let Some(previous) = previous.filter(|_| since != Time::default()) else {
            return Vec::new();
        };
        self.owners
            .retain(|inode, _| self.counts.contains_key(inode));
        self.pairs.retain(|(pid, ..), _| pids.contains(pid));
        let is_unknown = |flow: &Flow| !self.owners.contains_key(&flow.inode);
        if changes
            .iter()
            .any(|(flow, _, lost)| *lost > 0 && is_unknown(flow))
        {
            self.owners = flows.iter().map(|flow| (flow.inode, None)).collect();
            for pid in pids.iter().rev() {
                for inode in sockets_of(*pid) {
                    self.owners.entry(inode).and_modify(|it| *it = Some(*pid));
                }
            }
        }
        let mut risen = Vec::new();
        for (flow, sent, lost) in changes {
            let owner = self.owners.get(&flow.inode).copied().flatten();
            let Some(pid) = owner.filter(|pid| pids.contains(pid)) else {
                continue;
            };
            let (local, peer) = (flow.local.ip(), flow.peer.ip());
            if self.pairs.len() >= MAX_PAIRS && !self.pairs.contains_key(&(pid, local, peer)) {
                continue;
            }
            let pair = self.pairs.entry((pid, local, peer)).or_insert(Retransmits {
                time,
                pid,
                local,
                peer,
                since,
                previous,
                sent_segments: 0,
                retransmitted: 0,
            });
            (pair.time, pair.previous) = (time, previous);
            pair.sent_segments += u64::from(sent);
            pair.retransmitted += u64::from(lost);
            risen.extend((lost > 0).then_some((pid, local, peer)));
        }
        risen.sort_unstable();
        risen.dedup();
        let record = |key| Some(Record::Retransmits(self.pairs.get(key)?.clone()));
        risen.iter().filter_map(record).collect()
    }
}

/// The connections between ranks on different hosts. NCCL and Gloo let the kernel choose the ports of
/// both ends, and what a data loader loses on its way to a service is no matter of the job's links.
fn flows(namespace: &File) -> io::Result<Vec<Flow>> {
    netlink::enter(namespace)?;
    let range = read_text("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let lowest = range
        .split_whitespace()
        .next()
        .and_then(|it| it.parse().ok());
    let mut all = tcp::flows()?;
    all.retain(|it| {
        it.local.ip() != it.peer.ip()
            && !it.peer.ip().is_loopback()
            && it.local.port().min(it.peer.port()) >= lowest.unwrap_or(32768)
    });
    Ok(all)
}

fn sockets_of(pid: u32) -> Vec<u64> {
    process::live_thread(pid, None).map_or_else(Vec::new, |tid| process::sockets(tid).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(inode: u64, sent: u32, retransmitted: u32) -> Flow {
        Flow {
            inode,
            local: ([192, 0, 2, 1], 40000).into(),
            peer: ([192, 0, 2, 2], 40001).into(),
            sent,
            retransmitted,
            is_unanswered: false,
        }
    }

    /// The counts that each list gives, of process 7. It and its child 8 hold sockets 1 and 2.
    fn follow(lists: &[&[Flow]]) -> Vec<Vec<(u64, u64)>> {
        let mut namespace = Namespace::default();
        let counts = |record| match record {
            Record::Retransmits(it) if it.pid == 7 => (it.sent_segments, it.retransmitted),
            other => panic!("{other:?}"),
        };
        let read = |(flows, at): (&&[Flow], u64)| {
            let previous = (at > 1).then(|| Time(at - 1));
            let records = namespace.update(flows, &[7, 8], previous, Time(at), |_| vec![1, 2]);
            records.into_iter().map(counts).collect()
        };
        lists.iter().zip(1..).map(read).collect()
    }

    #[test]
    fn only_what_the_job_has_lost_since_the_first_reading_counts() {
        let found = follow(&[
            &[flow(1, 1000, 50), flow(3, 0, 0)],
            &[flow(1, 1000, 50), flow(3, 900, 90)],
            &[flow(1, 1100, 52), flow(2, 200, 1), flow(3, 2000, 99)],
            &[flow(2, 300, 2)],
        ]);
        assert_eq!(found, [vec![], vec![], vec![(300, 3)], vec![(400, 4)]]);
    }

    #[test]
    fn a_silent_peer_and_a_needless_repeat_are_no_loss() {
        let silent = Flow {
            is_unanswered: true,
            ..flow(1, 20, 9)
        };
        assert_eq!(follow(&[&[], &[silent]]), [[], []]);
        let found = follow(&[&[], &[flow(1, 10, 2)], &[flow(1, 20, 0)], &[flow(1, 30, 2)]]);
        assert_eq!(found, [vec![], vec![(10, 2)], vec![], vec![]]);
    }
}
