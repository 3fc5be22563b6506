//! Where the ranks of a job that does not move are, with equal ranks folded.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    rules::input::blocker::{Blockers, Reason, subject},
    trace::Mode,
    views::{
        JobView,
        hang::{
            activity::{self, ThreadActivity},
            frames,
        },
    },
    words,
};

/// Ranks that are doing the same.
#[derive(Debug, Serialize)]
pub struct RankStatus {
    /// Such as `ranks 0-316, 318-511 on 64 hosts wait in all-reduce 8812`.
    pub text: String,
    pub ranks: Vec<u32>,
    /// The nearest frames of their main threads, if those were read.
    pub stack: Option<String>,
    #[serde(skip)]
    pub pids: Vec<u32>,
    /// Such as `all-reduce 8812`, if they wait.
    #[serde(skip)]
    pub waits_in: Option<String>,
}

/// The most ranks first. It is empty unless a rank has waited too long, or a snapshot was taken.
pub fn fold(view: &JobView, blockers: &Blockers) -> Vec<RankStatus> {
    let hang = &view.hang;
    let mut sources = view.job.sources.iter();
    let has_snapshot = sources.any(|source| source.header.mode == Mode::Snapshot);
    let is_held_up = blockers.all.iter().any(|it| it.reason != Reason::Gone);
    if !has_snapshot && !is_held_up && hang.overdue().next().is_none() {
        return Vec::new();
    }
    let mut processes = view.participants();
    if processes.is_empty() {
        let is_known = |index| {
            let process = &view.job.processes[index];
            hang.is_overdue(index) || !process.reading.threads.is_empty()
        };
        processes.extend(view.processes().filter(|(index, _)| is_known(*index)));
    }
    let mut folded = BTreeMap::<_, Vec<usize>>::new();
    for (index, process) in processes {
        let waits = |what: &str| (format!("waits in {what}"), format!("wait in {what}"));
        let is = |what: &str| (format!("is {what}"), format!("are {what}"));
        let waiting_in = blockers.waiting_in.get(&index);
        let activity = activity::of(process);
        let main = activity::main_thread(process);
        let doing = match (waiting_in, activity, &process.exit) {
            (Some(what), ..) if blockers.held.contains(&index) => waits(what),
            (_, Some(ThreadActivity::Waiting(_, call)), _) => waits(&call),
            (_, Some(ThreadActivity::Elsewhere(place)), _) => is(&place.words),
            (.., Some(exit)) => words::ended(exit.status),
            (Some(what), ..) => is(&format!("briefly in {what}")),
            _ if process.dumped.is_some() => (
                "has nothing unfinished".into(),
                "have nothing unfinished".into(),
            ),
            _ if process.calls == 0 => is("in an unknown state"),
            _ => is("in no traced call"),
        };
        let mut sockets = process.reading.sockets.iter();
        let unanswered =
            sockets.find_map(|socket| socket.peer.filter(|_| socket.state == "SYN_SENT"));
        let doing = match unanswered {
            Some(peer) => [doing.0, doing.1]
                .map(|it| format!("{it}, with no answer from {peer}"))
                .into(),
            None => doing,
        };
        let key = (doing, main.and_then(frames::stack));
        folded.entry(key).or_default().push(index);
    }
    let mut folded: Vec<_> = folded.into_iter().collect();
    folded.sort_by_key(|(_, processes)| (Reverse(processes.len()), processes[0]));
    let rank_status = folded.into_iter().map(|(((one, many), stack), all)| {
        let mut ranks: Vec<_> = all.iter().filter_map(|it| view.who[*it].rank).collect();
        ranks.sort_unstable();
        RankStatus {
            text: subject(view, &all, &one, &many),
            ranks,
            stack,
            pids: all.iter().filter_map(|it| view.who[*it].pid).collect(),
            waits_in: one.strip_prefix("waits in ").map(String::from),
        }
    });
    rank_status.collect()
}
