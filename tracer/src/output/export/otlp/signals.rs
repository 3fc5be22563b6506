//! Calls as spans; findings, and the other records of trouble, as logs.

use std::fmt::Display;

use serde_json::Value;

use super::wire::{
    self, Field,
    Node::{self, Enum, Id, Message, Nanos, Repeated, Text},
};
use crate::{
    analysis::exported::bad_news,
    output::export::{Item, count, name_of, nesting::Span, only_enqueues},
    trace::{Call, Record},
};

const SPAN_KIND_INTERNAL: u8 = 1;
const STATUS_CODE_ERROR: u8 = 2;
const WARN: (u8, &str) = (13, "WARN");
const ERROR: (u8, &str) = (17, "ERROR");

#[derive(Default)]
struct Attributes(Vec<Node>);

impl Attributes {
    fn put(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.0.push(wire::pair((key.into(), value)));
        }
    }

    /// Few back ends can search nested values, so each field of a struct gets a key of its own.
    fn spread<'a>(
        &mut self,
        prefix: &str,
        members: impl Iterator<Item = (impl Display, &'a Value)>,
    ) {
        for (name, value) in members {
            let key = format!("{prefix}.{name}");
            match value {
                Value::Object(members) => self.spread(&key, members.iter()),
                Value::Array(items)
                    if !items.iter().all(Value::is_string) && !items.iter().all(Value::is_i64) =>
                {
                    self.put(&key, value.to_string());
                }
                _ => self.put(&key, value.clone()),
            }
        }
    }
}

fn ids(span: Span, numbers: [u64; 2]) -> [Field; 2] {
    [
        ("traceId", numbers[0], Id(span.trace.to_be_bytes().into())),
        ("spanId", numbers[1], Id(span.id.to_be_bytes().into())),
    ]
}

fn stack(call: &Call) -> Option<String> {
    let lines = call.stack.iter().map(|frame| {
        let function = frame.function.as_deref().unwrap_or("?");
        format!("{function} ({}+{})\n", frame.file, frame.offset)
    });
    Some(lines.collect::<String>()).filter(|text| !text.is_empty())
}

pub fn span(item: &Item) -> Option<Node> {
    let (Record::Call(call), Some(span)) = (&item.record, item.span) else {
        return None;
    };
    let failure = bad_news(call);
    let mut attributes = Attributes::default();
    attributes.put("thread.id", call.tid);
    attributes.put(
        "code.function.name",
        call.symbol.as_deref().unwrap_or(&call.name),
    );
    attributes.put("code.stacktrace", stack(call));
    attributes.put("error.type", failure.clone());
    attributes.put("ibtrace.family", name_of(call.family()));
    attributes.put("ibtrace.calls", count(call));
    attributes.put("ibtrace.ret", call.ret.clone());
    attributes.put("ibtrace.error.name", call.error_name());
    attributes.put(
        "ibtrace.error.code",
        call.error.as_ref().map(|error| error.code),
    );
    attributes.put("ibtrace.only_enqueues", only_enqueues(call).then_some(true));
    attributes.put(
        "ibtrace.unfinished",
        call.duration_ns.is_none().then_some(true),
    );
    attributes.spread("ibtrace.object", call.object.iter());
    attributes.spread("ibtrace.args", call.args.iter());

    let mut fields = Vec::from(ids(span, [1, 2]));
    fields.extend(
        span.parent
            .map(|id| ("parentSpanId", 4, Id(id.to_be_bytes().into()))),
    );
    fields.extend([
        ("name", 5, Text(call.name.clone())),
        ("kind", 6, Enum(SPAN_KIND_INTERNAL)),
        ("startTimeUnixNano", 7, Nanos(call.time.0)),
        ("endTimeUnixNano", 8, Nanos(call.end().0)),
        ("attributes", 9, Repeated(attributes.0)),
    ]);
    fields.extend(failure.map(|error| {
        let status = vec![
            ("message", 2, Text(error)),
            ("code", 3, Enum(STATUS_CODE_ERROR)),
        ];
        ("status", 15, Message(status))
    }));
    Some(Message(fields))
}

pub fn is_logged(record: &Record) -> bool {
    match record {
        Record::Finding(_) | Record::Gap(_) | Record::Stall(_) | Record::Completion(_) => true,
        Record::Connection(connection) => connection.error.is_some(),
        Record::Exit(exit) => !exit.status.is_success() && !exit.status.is_dismissal(),
        _ => false,
    }
}

pub fn log(item: &Item) -> Option<Node> {
    let (severity, body) = match &item.record {
        Record::Finding(it) => (
            ERROR,
            format!("{} ({}): {}", it.rule, it.confidence, it.cause),
        ),
        Record::Gap(it) => (WARN, format!("not seen: {}", it.detail)),
        Record::Stall(it) => {
            let seconds = it.waited_ns / 1_000_000_000;
            (
                WARN,
                format!("{} has been in flight for {seconds} s", it.call.name),
            )
        }
        Record::Completion(it) => (WARN, format!("{} on qp {}", it.status.name, it.qp_num)),
        Record::Connection(it) => (
            WARN,
            format!("connection to {}: {}", it.addr, it.error.as_ref()?.name),
        ),
        Record::Exit(it) => (WARN, format!("pid {} {}", it.pid, it.status)),
        _ => return None,
    };
    let Ok(Value::Object(mut record)) = serde_json::to_value(&item.record) else {
        return None;
    };
    let event = format!("ibtrace.{}", record.get("type")?.as_str()?);
    record.retain(|name, _| name != "time" && name != "pid");
    let mut attributes = Attributes::default();
    attributes.spread("ibtrace", record.iter());

    let mut fields = vec![
        ("timeUnixNano", 1, Nanos(item.time.0)),
        ("observedTimeUnixNano", 11, Nanos(item.time.0)),
        ("severityNumber", 2, Enum(severity.0)),
        ("severityText", 3, Text(severity.1.into())),
        ("body", 5, wire::any(body.into())),
        ("attributes", 6, Repeated(attributes.0)),
        ("eventName", 12, Text(event)),
    ];
    fields.extend(item.span.into_iter().flat_map(|span| ids(span, [9, 10])));
    Some(Message(fields))
}
