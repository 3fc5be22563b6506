//! The leader's connections to the ranks. No wait for them is endless.

use std::{
    collections::BTreeMap,
    net::TcpListener,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use ibtrace_collective::pairs::{self, Channel, Listener};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};

use super::{
    Run,
    protocol::{Hello, LONGEST_NOTE, Order, Reply},
};
use crate::analysis::words;

const LONGEST_BETWEEN_BEATS: Duration = Duration::from_secs(5);

pub struct Member {
    pub hello: Hello,
    /// How it was lost, in words.
    pub lost: Option<String>,
    channel: Channel<Reply>,
    has_deserted: bool,
}

pub struct Roster<'a> {
    run: Run<'a>,
    pub members: BTreeMap<u32, Member>,
    listener: Listener<Reply>,
    is_open: bool,
    signals: SignalFd,
    /// Whether a signal has asked for the report now.
    pub is_stopped: bool,
    last_beat: Instant,
}

impl<'a> Roster<'a> {
    /// It must be made before any thread, which would take its signals.
    pub fn new(run: Run<'a>, listener: TcpListener) -> Result<Self> {
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }
        let stopping = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        stopping.thread_block()?;
        Ok(Self {
            run,
            members: BTreeMap::new(),
            listener: Listener::new(listener)?,
            is_open: true,
            signals: SignalFd::with_flags(&stopping, SfdFlags::SFD_NONBLOCK)?,
            is_stopped: false,
            last_beat: Instant::now(),
        })
    }

    /// Admits ranks until there are so many, or none has come within the timeout.
    pub fn gather(&mut self, expected: usize) -> Result<()> {
        let (mut since, mut count) = (Instant::now(), 0);
        while self.members.len() < expected && !self.is_stopped {
            if self.members.len() > count {
                (since, count) = (Instant::now(), self.members.len());
            }
            pairs::for_input(self.listener.sockets());
            self.attend()?;
            if self.members.len() == count && since.elapsed() > self.run.settings.peer_timeout {
                break;
            }
        }
        self.is_open = false;
        Ok(())
    }

    /// What must be done during any wait.
    fn attend(&mut self) -> Result<()> {
        self.is_stopped |= self.signals.read_signal()?.is_some();
        if self.last_beat.elapsed() > LONGEST_BETWEEN_BEATS.min(self.run.settings.peer_timeout / 4)
        {
            self.tell_all(&Order::Beat);
            self.last_beat = Instant::now();
        }
        for (note, channel) in self.listener.greetings()? {
            if let Reply::Hello(hello) = note {
                self.admit(hello, channel);
            }
        }
        Ok(())
    }

    fn admit(&mut self, hello: Hello, mut channel: Channel<Reply>) {
        let (rank, size) = (hello.rank, self.run.launch.place.size);
        let refusal = if hello.job != self.run.launch.job {
            "belongs to another job; check the address and the port".into()
        } else if hello.size != size || rank >= size {
            format!("has a job of {size} ranks; check that the sizes agree")
        } else if self.members.contains_key(&rank) {
            format!("already has a rank {rank}; check that no rank is given twice")
        } else if !self.is_open {
            "has begun without this rank; raise IBTRACE_TIMEOUT".into()
        } else {
            channel.limit = LONGEST_NOTE;
            let member = Member {
                hello,
                lost: None,
                channel,
                has_deserted: false,
            };
            self.members.insert(rank, member);
            return;
        };
        channel.send(&Order::Leave(refusal));
    }

    pub fn tell_all(&mut self, order: &Order) {
        let living = self.members.values_mut().filter(|it| it.lost.is_none());
        living.for_each(|member| member.channel.send(order));
    }

    /// Gives each rank its order, and returns the replies. A rank that gives none is lost.
    pub fn ask(&mut self, orders: impl IntoIterator<Item = (u32, Order)>) -> BTreeMap<u32, Reply> {
        let (mut awaited, mut replies) = (Vec::new(), BTreeMap::new());
        for (rank, order) in orders {
            if let Some(member) = self.members.get_mut(&rank).filter(|it| it.lost.is_none()) {
                member.channel.send(&order);
                awaited.push(rank);
            }
        }
        let (start, patience) = (Instant::now(), self.run.patience());
        while !awaited.is_empty() && !self.is_stopped {
            // Read first: if this rank was the one that stood still, the replies are there.
            let is_late = start.elapsed() > patience;
            let sockets = awaited
                .iter()
                .map(|rank| self.members[rank].channel.as_fd());
            let mut ready = pairs::for_input(sockets).into_iter();
            awaited.retain(|rank| {
                let has_input = ready.next() == Some(true);
                let Some(member) = self.members.get_mut(rank) else {
                    return false;
                };
                if let Some(reply) = has_input.then(|| member.receive()).flatten() {
                    replies.insert(*rank, reply);
                    return false;
                }
                if member.channel.closed || member.has_deserted {
                    member.lose("left the run".into());
                } else if is_late {
                    member.lose(format!("did not answer for {}", words::seconds(patience)));
                }
                member.lost.is_none()
            });
            // Whoever cannot be admitted now is too late anyway.
            let _ = self.attend();
        }
        replies
    }

    /// Whether at least half of the other ranks have taken this one for dead.
    pub fn is_deposed(&mut self) -> bool {
        let own = self.run.launch.place.rank;
        let (mut others, mut gone) = (0, 0);
        for (_, member) in self.members.iter_mut().filter(|(rank, _)| **rank != own) {
            member.receive();
            member.receive();
            (others, gone) = (others + 1, gone + usize::from(member.has_deserted));
        }
        gone > 0 && 2 * gone >= others
    }
}

impl Member {
    fn receive(&mut self) -> Option<Reply> {
        let reply = self.channel.receive()?;
        self.has_deserted |= matches!(reply, Reply::Deserted);
        (!self.has_deserted).then_some(reply)
    }

    fn lose(&mut self, how: String) {
        let why = format!("has gone on without this rank, which {how}");
        self.channel.send(&Order::Leave(why));
        self.lost = Some(how);
    }
}
