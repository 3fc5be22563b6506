//! JSON that cannot steer a terminal, and the records as JSON Lines.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};

use super::{Exporter, Item, Output};

/// JSON itself escapes only the controls below the space.
struct Plain;

impl Formatter for Plain {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return to.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                write!(to, "\\u{:04x}", u32::from(c))
            }
            _ => write!(to, "{c}"),
        })
    }
}

pub fn write(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(to, Plain))?)
}

pub fn write_line(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    write(to, value)?;
    to.write_all(b"\n")
}

pub struct Lines(pub Output);

impl Exporter for Lines {
    fn take(&mut self, item: &Item) -> Result<()> {
        Ok(write_line(&mut self.0, &item.record)?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.0.publish()?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.0.finish()?)
    }
}
