//! The trace: its records, and reading and writing them as JSON Lines.

mod call;
pub mod communicator;
pub mod dump;
pub mod environment;
mod facts;
mod finding;
mod gap;
pub mod log;
mod named;
mod omitted;
pub mod profile;
mod proxy_span;
pub mod python;
pub mod reader;
pub mod redact;
pub mod samples;
pub mod secrets;
pub mod threads;
mod time;
pub mod writer;

pub use call::{Call, CallError, Family, Frame, number, pointer};
pub use facts::{
    Completion, Connection, End, Ending, ExistingQueuePair, Exit, GidSlot, Header, Library, Memory,
    Mode, Port, Process, Status,
};
pub use finding::{
    Action, Argument, Confidence, Consequence, Effect, Expected, Finding, Resolution, Resolved,
    Scope, StepRow, Who,
};
pub use gap::{Gap, GapKind};
pub use named::Named;
pub use omitted::Omitted;
pub use proxy_span::ProxySpan;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::Serialize;
pub use time::Time;

/// The format that this version writes, and the newest that it reads.
pub const FORMAT: u32 = 1;

/// One line of an ibtrace trace. A reader skips record types and fields that it does not know.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(title = "ibtrace trace record, format 1")]
pub enum Record {
    Header(Header),
    Process(Process),
    Library(Library),
    Port(Port),
    Memory(Memory),
    QueuePair(ExistingQueuePair),
    Allowance(Box<environment::Allowance>),
    Network(environment::Network),
    Hardware(environment::Hardware),
    Counters(environment::Counters),
    Retransmits(samples::Retransmits),
    Gpu(samples::Gpu),
    Trial(environment::Trial),
    Log(log::Log),
    Call(Call),
    Completion(Completion),
    Connection(Connection),
    Stall(Box<threads::Stall>),
    Thread(threads::Thread),
    Socket(threads::Socket),
    Communicator(Box<communicator::CommunicatorState>),
    Profile(profile::Profile),
    ProxySpan(ProxySpan),
    Omitted(Omitted),
    Exit(Exit),
    Gap(Gap),
    End(End),
    Finding(Box<Finding>),
    Resolved(Resolved),
}

impl Record {
    /// Whether the analysis made it, so that a reader derives it anew.
    pub fn is_derived(&self) -> bool {
        matches!(self, Self::Finding(_) | Self::Resolved(_))
    }

    /// Only a line of a log has none.
    pub fn time(&self) -> Option<Time> {
        Some(match self {
            Self::Header(it) => it.time,
            Self::Process(it) => it.time,
            Self::Library(it) => it.time,
            Self::Port(it) => it.time,
            Self::Memory(it) => it.time,
            Self::QueuePair(it) => it.time,
            Self::Allowance(it) => it.time,
            Self::Network(it) => it.time,
            Self::Hardware(it) => it.time,
            Self::Counters(it) => it.time,
            Self::Retransmits(it) => it.time,
            Self::Gpu(it) => it.time,
            Self::Trial(it) => it.time,
            Self::Call(it) => it.time,
            Self::Completion(it) => it.time,
            Self::Connection(it) => it.time,
            Self::Stall(it) => it.time,
            Self::Thread(it) => it.time,
            Self::Socket(it) => it.time,
            Self::Communicator(it) => it.time,
            Self::Profile(it) => it.time,
            Self::ProxySpan(it) => it.time,
            Self::Omitted(it) => it.time,
            Self::Exit(it) => it.time,
            Self::Gap(it) => it.time,
            Self::End(it) => it.time,
            Self::Finding(it) => it.time,
            Self::Resolved(it) => it.time,
            Self::Log(_) => return None,
        })
    }

    /// The process that it is about, if it is about one.
    pub fn pid(&self) -> Option<u32> {
        Some(match self {
            Self::Process(it) => it.pid,
            Self::Library(it) => it.pid,
            Self::Port(it) => it.pid,
            Self::Memory(it) => it.pid,
            Self::QueuePair(it) => it.pid,
            Self::Allowance(it) => it.pid,
            Self::Network(it) => it.pid,
            Self::Retransmits(it) => it.pid,
            Self::Gpu(it) => it.pid,
            Self::Call(it) => it.pid,
            Self::Completion(it) => it.pid,
            Self::Connection(it) => it.pid,
            Self::Stall(it) => it.pid,
            Self::Thread(it) => it.pid,
            Self::Socket(it) => it.pid,
            Self::Communicator(it) => it.pid,
            Self::Profile(it) => it.pid,
            Self::ProxySpan(it) => it.pid,
            Self::Omitted(it) => it.pid,
            Self::Exit(it) => it.pid,
            Self::Gap(it) => it.pid?,
            _ => return None,
        })
    }
}

/// A string that is read without a copy where it can be.
#[derive(serde::Deserialize)]
#[serde(transparent)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub std::borrow::Cow<'a, str>);

/// Compiles a pattern that is written in this program.
fn pattern(source: &str) -> regex::Regex {
    regex::Regex::new(source).expect("the tests compile every pattern")
}

/// The JSON Schema of a record, as it is published.
pub fn schema() -> String {
    let schema = SchemaSettings::draft2020_12()
        .for_serialize()
        .into_generator()
        .into_root_schema_for::<Record>();
    format!("{:#}\n", schema.as_value())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_schema_is_current() {
        let published = std::fs::read_to_string(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../docs/trace.schema.json"
        ))
        .unwrap();
        assert!(
            published == super::schema(),
            "run: cargo run -- schema > docs/trace.schema.json"
        );
    }
}
