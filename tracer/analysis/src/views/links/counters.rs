//! What the counters of each driver say of packets that were lost between two samples.

use crate::model::series::{RETRANSMITTED, Sample};

/// The peer has missed a packet of this port's, and said so: on mlx5, Soft-RoCE and Broadcom.
const REFUSED: [&str; 4] = [
    "packet_seq_err",
    "implied_nak_seq_err",
    "rcvd_seq_err",
    "seq_err_naks_rcvd",
];
/// This port has missed one of the peer's.
const MISSED: [&str; 3] = [
    "out_of_sequence",
    "out_of_seq_request",
    "res_oos_drop_count",
];
/// No answer came in time.
const TIMED_OUT: [&str; 2] = ["local_ack_timeout_err", "to_retransmits"];
/// Soft-RoCE counts every retry here, whether after a time-out or a refusal.
const RETRIED: &str = "completer_retry_err";
/// A packet came damaged over this port's own cable.
const DAMAGED: [&str; 2] = ["port_rcv_errors", "rx_icrc_encapsulated"];
/// The peer had no receive posted. What was sent behind that request is then out of sequence too.
const PEER_NOT_READY: [&str; 3] = ["rnr_nak_retry_err", "rcvd_rnr_err", "rnr_naks_rcvd"];
const NOT_READY: [&str; 2] = ["out_of_buffer", "send_rnr_err"];

/// In packets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lost {
    /// Of those sent, the time-outs among them.
    pub outgoing: u64,
    pub time_outs: u64,
    /// Of those received, the damaged ones among them.
    pub incoming: u64,
    pub damaged: u64,
    pub sent: u64,
    pub received: u64,
}

fn rise(pair: &[Sample; 2], name: &str) -> u64 {
    pair[1].count(name).saturating_sub(pair[0].count(name))
}

impl Lost {
    /// A peer that has stopped causes time-outs too, so they count only if `peers_answer`.
    pub fn between(pair: &[Sample; 2], peers_answer: bool) -> Self {
        let sum = |names: &[&str]| {
            names
                .iter()
                .map(|it| rise(pair, it))
                .fold(0, u64::saturating_add)
        };
        let (refused, waits) = (sum(&REFUSED), sum(&PEER_NOT_READY));
        let retried = rise(pair, RETRIED).saturating_sub(refused.saturating_add(waits));
        let time_outs = sum(&TIMED_OUT).max(retried) * u64::from(peers_answer);
        let missed = sum(&MISSED) * u64::from(sum(&NOT_READY) == 0);
        let [before, after] = pair;
        Self {
            outgoing: (refused.saturating_sub(waits).saturating_add(time_outs))
                .saturating_add(rise(pair, RETRANSMITTED)),
            time_outs,
            incoming: missed.max(sum(&DAMAGED)),
            damaged: sum(&DAMAGED),
            sent: after.sent_packets.saturating_sub(before.sent_packets),
            received: after
                .received_packets
                .saturating_sub(before.received_packets),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            outgoing: self.outgoing.saturating_add(other.outgoing),
            time_outs: self.time_outs.saturating_add(other.time_outs),
            incoming: self.incoming.saturating_add(other.incoming),
            damaged: self.damaged.saturating_add(other.damaged),
            sent: self.sent.saturating_add(other.sent),
            received: self.received.saturating_add(other.received),
        }
    }

    /// The direction that has lost more: how many, of how many, and whether that is the outgoing one.
    pub fn worse(&self) -> (u64, u64, bool) {
        (self.outgoing, self.sent, true).max((self.incoming, self.received, false))
    }

    /// That as a share. It is 0 where the traffic is not counted.
    pub fn share(&self) -> f64 {
        match self.worse() {
            (_, 0, _) => 0.0,
            (lost, all, _) => (lost as f64 / all as f64).min(1.0),
        }
    }
}

/// The counters that stand for a loss, and have risen between the two.
pub fn rises(pair: &[Sample; 2]) -> impl Iterator<Item = (&'static str, u64)> {
    let names = [&DAMAGED[..], &REFUSED, &MISSED, &TIMED_OUT, &[RETRIED]].concat();
    let all = names.into_iter().map(|name| (name, rise(pair, name)));
    all.filter(|(_, rise)| *rise > 0)
}
