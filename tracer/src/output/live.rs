//! One line for each record, in the manner of strace.

use std::{fmt::Display, time::Duration};

use anstyle::Style;
use serde_json::Value;

use super::{
    terminal::{BAD, FAINT, PLAIN, Painter, STRONG, UNSURE},
    threads,
};
use crate::{
    analysis::{transition, words},
    trace::{Call, Family, Record, Time},
};

/// A decoded value as C would spell it: `{a=1, b=X|Y}`.
pub fn value(value: &Value) -> String {
    match value {
        Value::Null => "?".into(),
        Value::String(text) if text == "0x0" => "NULL".into(),
        Value::String(text) => text.clone(),
        Value::Object(members) => format!("{{{}}}", fields(members.iter())),
        Value::Array(items) if items.is_empty() => "0".into(),
        Value::Array(items) => {
            let is_flags = items[0]
                .as_str()
                .is_some_and(|first| first.starts_with(|c: char| c.is_ascii_uppercase()));
            let items: Vec<_> = items.iter().map(self::value).collect();
            if is_flags {
                items.join("|")
            } else {
                format!("[{}]", items.join(", "))
            }
        }
        other => other.to_string(),
    }
}

pub fn fields<'a>(members: impl Iterator<Item = (impl Display, &'a Value)>) -> String {
    members
        .map(|(name, member)| format!("{name}={}", value(member)))
        .collect::<Vec<_>>()
        .join(", ")
}

/// Whether a record is of something that went as it should.
pub fn is_uneventful(record: &Record) -> bool {
    match record {
        Record::Call(call) => call.duration_ns.is_some() && call.failure().is_none(),
        Record::Connection(connection) => connection.established,
        Record::Exit(exit) => exit.status.is_success(),
        Record::ProxySpan(_) => true,
        _ => false,
    }
}

/// The line for `record`, if it is one that a person watching wants. `rank` is that of its process.
pub fn line(record: &Record, rank: Option<u32>, painter: Painter) -> Option<String> {
    let body = match record {
        Record::Call(call) => call_text(call, painter),
        Record::Thread(thread) => threads::thread(thread, painter),
        Record::Socket(socket) => threads::socket(socket, painter),
        Record::Communicator(state) => threads::communicator(state, painter),
        _ => notice(record).map(|(style, text)| painter.paint(style, text))?,
    };
    let thread = match record {
        Record::Thread(thread) if thread.tid != thread.pid => format!("/{}", thread.tid),
        Record::Call(call) if call.tid != call.pid => format!("/{}", call.tid),
        _ => String::new(),
    };
    let who = match (record.pid(), rank) {
        (Some(pid), Some(rank)) => format!(" [rank {rank} pid {pid}{thread}]"),
        (Some(pid), None) => format!(" [pid {pid}{thread}]"),
        (None, _) => String::new(),
    };
    let start = format!("{}{who}", clock_time(record.time()?));
    Some(format!("{} {body}\n", painter.paint(FAINT, start)))
}

/// The text of a record that is shown in one style.
fn notice(record: &Record) -> Option<(Style, String)> {
    Some(match record {
        Record::Process(process) => {
            let command = shortened(&process.command.join(" "));
            (FAINT, format!("+++ {command} +++"))
        }
        Record::Library(library) if library.family != Family::CudaRuntime => {
            let (what, path) = (introduction(library.family), &library.path);
            match &library.version {
                Some(version) => (FAINT, format!("--- {what} {path} ({version}) ---")),
                None => (FAINT, format!("--- {what} {path} ---")),
            }
        }
        Record::Exit(exit) => {
            let style = if exit.status.is_success() { FAINT } else { BAD };
            (style, format!("+++ {} +++", exit.status))
        }
        Record::Gap(gap) => (UNSURE, format!("--- not seen: {} ---", gap.detail)),
        Record::Stall(stall) => {
            let state = match stall.call.duration_ns {
                Some(_) => "not been ready for",
                None => "not returned after",
            };
            let waited = words::seconds(Duration::from_nanos(stall.waited_ns));
            let (name, args) = (&stall.call.name, fields(stall.call.args.iter()));
            let text = format!("--- stall: {name}({args}) has {state} {waited} ---");
            (UNSURE, text)
        }
        Record::QueuePair(found) => {
            let peer = found.dest_qp_num.map(|qp| format!(", towards qp {qp}"));
            let state = value(&found.state) + &peer.unwrap_or_default();
            let (qp, device) = (found.qp_num, &found.device);
            (FAINT, format!("--- has qp {qp} on {device} in {state} ---"))
        }
        Record::Completion(failed) => {
            let text = format!(
                "completion {} (status {}, vendor error {}) on qp {}",
                failed.status.name, failed.status.code, failed.vendor_err, failed.qp_num
            );
            (BAD, text)
        }
        Record::Connection(connection) => {
            let outcome = match &connection.error {
                Some(error) => &error.name,
                None if connection.established => "established",
                None => "given up",
            };
            let time = Duration::from_nanos(connection.duration_ns);
            let text = format!("connection to {}: {outcome} <{time:.1?}>", connection.addr);
            (if connection.established { PLAIN } else { BAD }, text)
        }
        _ => return None,
    })
}

fn introduction(family: Family) -> &'static str {
    match family {
        Family::Verbs => "tracing verbs in",
        Family::Cuda => "tracing CUDA in",
        Family::Nccl => "tracing NCCL in",
        Family::Provider => "the provider is",
        _ => "tracing",
    }
}

fn shortened(text: &str) -> String {
    const MAX_CHARACTERS: usize = 200;
    text.char_indices()
        .nth(MAX_CHARACTERS)
        .map_or_else(|| text.into(), |(cut, _)| format!("{}...", &text[..cut]))
}

/// The time of day in UTC, to the microsecond.
pub fn clock_time(time: Time) -> String {
    let (seconds, micros) = (time.0 / 1_000_000_000, time.0 / 1000 % 1_000_000);
    format!(
        "{:02}:{:02}:{:02}.{micros:06}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    )
}

fn call_text(call: &Call, painter: Painter) -> String {
    let mut text = painter.paint(STRONG, &call.name);
    if let Some((from, to)) = transition(call) {
        text += &painter.paint(STRONG, format!(" {from} -> {to} "));
    }
    text += &painter.paint(PLAIN, format!("({})", fields(call.args.iter())));
    if !call.ret.is_null() {
        text += &painter.paint(PLAIN, format!(" = {}", value(&call.ret)));
    }
    if let Some(error) = &call.error {
        text += &painter.paint(BAD, format!(" {}", error.name));
    }
    if call.repeats > 0 {
        text += &painter.paint(STRONG, format!(" x{}", call.repeats.saturating_add(1)));
    }
    let object = fields(
        call.object
            .iter()
            .filter(|(name, _)| !["state", "qp_type"].contains(name)),
    );
    if !object.is_empty() {
        text += &painter.paint(FAINT, format!(" [{object}]"));
    }
    text + &match call.duration_ns {
        Some(nanos) => painter.paint(FAINT, format!(" <{:.1?}>", Duration::from_nanos(nanos))),
        None => painter.paint(UNSURE, " <unfinished>"),
    }
}
