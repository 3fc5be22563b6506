//! The formats, and opening a file in one of them.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    commands::CANNOT_PRINT,
    outfile::Access,
    output::export::{
        Exporter, Output,
        chrome::Chrome,
        json,
        metrics::{self, Metrics},
        otlp::{self, Given},
        parquet::Parquet,
    },
    trace::Time,
};

/// The node exporter, which reads a metrics file, runs as another user.
const METRICS_MODE: u32 = 0o644;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A trace again, for Vector, Fluent Bit, Loki and jq
    #[value(alias = "json")]
    Jsonl,
    /// A timeline, for Perfetto
    #[value(alias = "perfetto")]
    Chrome,
    /// OpenTelemetry's spans and logs as JSON, one request a line
    Otlp,
    /// Metrics, as the node exporter's textfile collector reads them
    Prometheus,
    /// A table, for ClickHouse and DuckDB
    Parquet,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Jsonl => "jsonl",
            Self::Chrome => "chrome",
            Self::Otlp => "otlp-file",
            Self::Prometheus => "metrics-file",
            Self::Parquet => "parquet",
        }
    }
}

#[derive(Clone)]
pub struct Target {
    pub format: Format,
    /// `None` for standard output.
    pub path: Option<PathBuf>,
}

impl Target {
    /// `FORMAT=FILE`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let parts = text.split_once('=').filter(|(_, path)| !path.is_empty());
        let target = parts.and_then(|(format, path)| {
            Some(Self {
                format: Format::from_str(format, false).ok()?,
                path: Some(path.into()),
            })
        });
        target.ok_or_else(|| {
            "give jsonl, chrome, otlp, prometheus or parquet, and a file, as in chrome=run.json"
                .into()
        })
    }

    pub fn advice(&self) -> String {
        match &self.path {
            Some(path) => format!(
                "cannot write {} (give a writable place that has room)",
                path.display()
            ),
            None => CANNOT_PRINT.into(),
        }
    }

    /// `origin` is where a timeline begins.
    pub fn open(&self, access: Access, origin: Time, is_live: bool) -> Result<Box<dyn Exporter>> {
        ensure!(
            self.format != Format::Parquet || self.path.is_some() || !io::stdout().is_terminal(),
            "Parquet is not text; give -o FILE, or redirect standard output"
        );
        self.start(access, origin, is_live)
            .with_context(|| self.advice())
    }

    fn start(&self, access: Access, origin: Time, is_live: bool) -> Result<Box<dyn Exporter>> {
        let out = || self.create(access);
        Ok(match (self.format, &self.path) {
            (Format::Jsonl, _) => Box::new(json::Lines(out()?)),
            (Format::Chrome, _) => Box::new(Chrome::new(out()?, origin)?),
            (Format::Otlp, _) => {
                Box::new(otlp::Lines::new(out()?, &Given::read(&otlp::environment)))
            }
            (Format::Parquet, _) => Box::new(Parquet::new(out()?)?),
            (Format::Prometheus, Some(path)) => {
                // `--mode` of a live run is meant for its trace.
                let mode = access.mode.filter(|_| !is_live).or(Some(METRICS_MODE));
                let place = Access { mode }.place(path)?;
                let write = move |text: &str| {
                    place
                        .replace(|file| file.write_all(text.as_bytes()))
                        .map(drop)
                };
                Box::new(metrics::Text::new(Metrics::new(is_live), write)?)
            }
            (Format::Prometheus, None) => {
                let mut out = out()?;
                let write =
                    move |text: &str| out.write_all(text.as_bytes()).and_then(|()| out.flush());
                Box::new(metrics::Text::new(Metrics::new(is_live), write)?)
            }
        })
    }

    fn create(&self, access: Access) -> io::Result<Output> {
        let file = match &self.path {
            Some(path) => access.create(path)?,
            None => File::from(io::stdout().as_fd().try_clone_to_owned()?),
        };
        Output::new(file, self.path.as_deref())
    }
}
