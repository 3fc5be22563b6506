//! From one line to its record.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::from_slice;

use super::{
    Error,
    limits::{Limit, MAX_CALL},
};
use crate::trace::{FORMAT, Record};

#[expect(clippy::large_enum_variant, reason = "nearly every line is a record")]
pub enum Line {
    Known(Record),
    /// A stored finding, or a record of a later version.
    Ignored,
    Damaged,
}

fn of_type<'de, D: Deserializer<'de>>(kind: &str, fields: D) -> Result<Line, D::Error> {
    macro_rules! each {
        ($($name:literal => $variant:ident,)*) => {
            match kind {
                $($name => Line::Known(Record::$variant(Deserialize::deserialize(fields)?)),)*
                _ => IgnoredAny::deserialize(fields).map(|_| Line::Ignored)?,
            }
        };
    }
    Ok(each! {
        "call" => Call,
        "header" => Header,
        "process" => Process,
        "library" => Library,
        "port" => Port,
        "memory" => Memory,
        "allowance" => Allowance,
        "network" => Network,
        "hardware" => Hardware,
        "counters" => Counters,
        "retransmits" => Retransmits,
        "gpu" => Gpu,
        "trial" => Trial,
        "log" => Log,
        "queue_pair" => QueuePair,
        "completion" => Completion,
        "connection" => Connection,
        "stall" => Stall,
        "thread" => Thread,
        "socket" => Socket,
        "communicator" => Communicator,
        "profile" => Profile,
        "proxy_span" => ProxySpan,
        "omitted" => Omitted,
        "exit" => Exit,
        "gap" => Gap,
        "end" => End,
    })
}

/// Reads a line in one pass if it begins with its `type`, as ibtrace writes it. serde's own tagged
/// enums would first copy all the fields.
struct TypeFirst;

impl<'de> Visitor<'de> for TypeFirst {
    type Value = Line;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a record")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Line, A::Error> {
        match fields.next_key()? {
            Some("type") => of_type(fields.next_value()?, MapAccessDeserializer::new(fields)),
            _ => Err(de::Error::missing_field("type")),
        }
    }
}

/// The fields that say how to read the rest of a line.
#[derive(Deserialize)]
struct Tag {
    r#type: String,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

pub fn parse(line: &[u8]) -> Result<Line, Error> {
    // Checking the encoding once is cheaper than for each string.
    let Some(text) = str::from_utf8(line)
        .ok()
        .filter(|text| text.starts_with('{'))
    else {
        return Ok(Line::Damaged);
    };
    if line.len() <= MAX_CALL {
        let mut json = serde_json::Deserializer::from_str(text);
        match json.deserialize_map(TypeFirst) {
            Ok(Line::Known(Record::Header(header))) if header.format > FORMAT => {}
            Ok(parsed) if json.end().is_ok() => return Ok(parsed),
            _ => {}
        }
    }
    let Ok(Tag { r#type: kind }) = from_slice(line) else {
        return Ok(Line::Damaged);
    };
    match kind.as_str() {
        "header" => match from_slice(line) {
            Ok(Version { format }) if format > FORMAT.into() => return Err(Error::Newer(format)),
            _ => {}
        },
        // These hold values of any shape, which take many times their length in memory.
        "call" | "stall" | "queue_pair" if line.len() > MAX_CALL => return Err(Limit::Call.into()),
        _ => {}
    }
    match of_type(&kind, &mut serde_json::Deserializer::from_str(text)) {
        Err(error) if error.to_string().starts_with("recursion limit") => {
            Err(Limit::Nesting.into())
        }
        Err(error) if kind == "header" => Err(Error::Header(error)),
        parsed => Ok(parsed.unwrap_or(Line::Damaged)),
    }
}
