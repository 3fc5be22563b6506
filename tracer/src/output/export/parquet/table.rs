//! Writes rows of optional values as a Parquet file, a row group at a time.

use std::sync::Arc;

use anyhow::{Context, Result};
use parquet::{
    basic::Compression,
    data_type::{BoolType, ByteArray, ByteArrayType, Int64Type},
    file::{properties::WriterProperties, writer::SerializedFileWriter},
    schema::parser::parse_message_type,
};

use crate::output::export::Output;

/// What a row group may hold in memory.
const MAX_ROWS: usize = 1 << 15;
const MAX_TEXT_BYTES: usize = 32 << 20;

/// The value of a column, which also says its type.
pub enum Cell {
    Text(Option<String>),
    Number(Option<i64>),
    /// Microseconds since the epoch.
    Time(Option<i64>),
    Flag(Option<bool>),
    Texts(Vec<String>),
    Numbers(Vec<i64>),
}

impl Cell {
    fn declaration(&self, name: &str) -> String {
        let list = |element| {
            format!(
                "required group {name} (LIST) {{ repeated group list {{ required {element}; }} }}"
            )
        };
        match self {
            Self::Text(_) => format!("optional binary {name} (STRING);"),
            Self::Number(_) => format!("optional int64 {name};"),
            Self::Time(_) => format!("optional int64 {name} (TIMESTAMP(MICROS,true));"),
            Self::Flag(_) => format!("optional boolean {name};"),
            Self::Texts(_) => list("binary element (STRING)"),
            Self::Numbers(_) => list("int64 element"),
        }
    }
}

#[derive(Default)]
struct Column {
    texts: Vec<ByteArray>,
    numbers: Vec<i64>,
    flags: Vec<bool>,
    /// Parquet's levels: 1 where there is a value, and 1 where it goes on with a row's list.
    defined: Vec<i16>,
    repeated: Vec<i16>,
}

impl Column {
    /// Returns how many bytes of text it took.
    fn push(&mut self, cell: Cell) -> usize {
        let mut bytes = 0;
        let text = |text: String| {
            bytes += text.len();
            ByteArray::from(text.into_bytes())
        };
        let held = |it: &Self| it.texts.len() + it.numbers.len() + it.flags.len();
        let before = held(self);
        match cell {
            Cell::Text(value) => self.texts.extend(value.map(text)),
            Cell::Texts(values) => self.texts.extend(values.into_iter().map(text)),
            Cell::Number(value) | Cell::Time(value) => self.numbers.extend(value),
            Cell::Numbers(values) => self.numbers.extend(values),
            Cell::Flag(value) => self.flags.extend(value),
        }
        let added = held(self) - before;
        for at in 0..added.max(1) {
            self.defined.push((added > 0).into());
            self.repeated.push((at > 0).into());
        }
        bytes
    }
}

pub struct Table {
    file: SerializedFileWriter<Output>,
    /// A row, for the types of its cells.
    kinds: Vec<Cell>,
    columns: Vec<Column>,
    rows: usize,
    text_bytes: usize,
}

impl Table {
    /// Every row has the names and types of `sample`.
    pub fn new(out: Output, sample: Vec<(&str, Cell)>) -> Result<Self> {
        let fields = sample.iter().map(|(name, cell)| cell.declaration(name));
        let schema = format!("message record {{ {} }}", String::from_iter(fields));
        let properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(Default::default()))
            .build();
        let schema = Arc::new(parse_message_type(&schema)?);
        Ok(Self {
            file: SerializedFileWriter::new(out, schema, Arc::new(properties))?,
            columns: sample.iter().map(|_| Column::default()).collect(),
            kinds: sample.into_iter().map(|(_, cell)| cell).collect(),
            rows: 0,
            text_bytes: 0,
        })
    }

    pub fn push(&mut self, row: Vec<(&str, Cell)>) -> Result<()> {
        for (column, (_, cell)) in self.columns.iter_mut().zip(row) {
            self.text_bytes += column.push(cell);
        }
        self.rows += 1;
        if self.rows >= MAX_ROWS || self.text_bytes >= MAX_TEXT_BYTES {
            self.write_group()?;
        }
        Ok(())
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (column, kind) in self.columns.iter_mut().zip(&self.kinds) {
            let held = std::mem::take(column);
            let is_list = matches!(kind, Cell::Texts(_) | Cell::Numbers(_));
            let (defined, repeated) = (Some(&*held.defined), is_list.then_some(&*held.repeated));
            let mut out = group.next_column()?.context("a column is undeclared")?;
            match kind {
                Cell::Text(_) | Cell::Texts(_) => {
                    (out.typed::<ByteArrayType>()).write_batch(&held.texts, defined, repeated)
                }
                Cell::Flag(_) => {
                    (out.typed::<BoolType>()).write_batch(&held.flags, defined, repeated)
                }
                _ => (out.typed::<Int64Type>()).write_batch(&held.numbers, defined, repeated),
            }?;
            out.close()?;
        }
        group.close()?;
        (self.rows, self.text_bytes) = (0, 0);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        if self.rows > 0 {
            self.write_group()?;
        }
        self.file.finish()?;
        self.file.flush()?;
        Ok(self.file.inner_mut().finish()?)
    }
}
