//! The file of an export, whose compression ends with a write that can fail like any other.

use std::io::{self, BufWriter, Write};

use flate2::{Compression, write::GzEncoder};

use crate::outfile::OutFile;

pub struct Output(BufWriter<Box<dyn Encoder>>);

trait Encoder: Write + Send {
    fn file(&mut self) -> &mut OutFile;
    fn end(&mut self) -> io::Result<()>;
}

impl Encoder for OutFile {
    fn file(&mut self) -> &mut OutFile {
        self
    }

    fn end(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Encoder for zstd::Encoder<'static, OutFile> {
    fn file(&mut self) -> &mut OutFile {
        self.get_mut()
    }

    fn end(&mut self) -> io::Result<()> {
        self.do_finish()
    }
}

impl Encoder for GzEncoder<OutFile> {
    fn file(&mut self) -> &mut OutFile {
        self.get_mut()
    }

    fn end(&mut self) -> io::Result<()> {
        self.try_finish()
    }
}

impl Output {
    /// Compresses if the name ends in `.zst` or `.gz`.
    pub fn new(file: OutFile) -> io::Result<Self> {
        let encoder: Box<dyn Encoder> = match file.path.extension().and_then(|it| it.to_str()) {
            Some("zst") => Box::new(zstd::Encoder::new(file, 1)?),
            Some("gz") => Box::new(GzEncoder::new(file, Compression::fast())),
            _ => Box::new(file),
        };
        Ok(Self(BufWriter::with_capacity(1 << 16, encoder)))
    }

    /// Flushes, and gives the file its name before it is finished: for a format that is read as it grows.
    pub fn publish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.0.get_mut().file().publish()
    }

    /// Gives the file its name, if it lacks it. Nothing may be written after this.
    pub fn finish(&mut self) -> io::Result<()> {
        self.flush()?;
        self.0.get_mut().end()?;
        self.0.get_mut().file().publish()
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
