//! The file of an export, whose compression ends with a write that can fail like any other.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use flate2::{Compression, write::GzEncoder};

pub struct Output(BufWriter<Box<dyn Encoder>>);

trait Encoder: Write + Send {
    fn end(&mut self) -> io::Result<()>;
}

impl Encoder for File {
    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Encoder for zstd::Encoder<'static, File> {
    fn end(&mut self) -> io::Result<()> {
        self.do_finish()
    }
}

impl Encoder for GzEncoder<File> {
    fn end(&mut self) -> io::Result<()> {
        self.try_finish()
    }
}

impl Output {
    /// Compresses if `name` ends in `.zst` or `.gz`.
    pub fn new(file: File, name: Option<&Path>) -> io::Result<Self> {
        let encoder: Box<dyn Encoder> = match name.and_then(|name| name.extension()?.to_str()) {
            Some("zst") => Box::new(zstd::Encoder::new(file, 1)?),
            Some("gz") => Box::new(GzEncoder::new(file, Compression::fast())),
            _ => Box::new(file),
        };
        Ok(Self(BufWriter::with_capacity(1 << 16, encoder)))
    }

    /// Nothing may be written after this.
    pub fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.0.get_mut().end()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
