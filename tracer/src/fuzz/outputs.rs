//! All else that is made of records: comparisons, pages, exports, redaction and the ring.

use std::io::{Read, Seek};

use anyhow::Result;
use ibtrace_fuzzkit::{Form, Harness, expect_inert};
use serde_json::Value;

use super::records::{PLAIN, json, logs, read, report_on, text_of, traces};
use crate::{
    analysis::{
        Analysis,
        diff::{Comparison, Diff, Likeness, Recording, Run},
    },
    host::fuzz::file_of,
    output::{
        diff,
        export::{
            Exporter, Output, Roster,
            chrome::Chrome,
            json::Lines,
            metrics::{self, Metrics},
            otlp::{self, Given},
            parquet::Parquet,
        },
        html,
        ring::past::Past,
    },
    trace::{Record, Time, redact::Redactor},
};

/// Each output must be whole and well-formed, and keep text as text.
pub const OUTPUTS: Harness = Harness {
    name: "outputs",
    seeds: || {
        traces()
            .into_iter()
            .chain(logs().into_iter().step_by(8))
            .collect()
    },
    form: Form::Json,
    check: |input| {
        // One at a time, as together they are too slow to get far.
        let check = [compare, compare, export, redact, ring][input.len() % 5];
        read(input).is_some_and(|records| {
            check(&records);
            records.len() > 1
        })
    },
    mebibytes: 64,
};

pub fn run(records: &[Record]) -> Run {
    let mut recording = Recording::default();
    records.iter().for_each(|it| recording.feed(it.clone()));
    recording.finish()
}

fn expect_inert_page(page: &str) {
    expect_inert(page);
    assert!(!page.contains("<forged"), "text becomes markup");
}

fn compare(records: &[Record]) {
    let names = || ["a", "b"].map(String::from);
    // The same run, less one record or its second half.
    let mut fewer = records.to_vec();
    match records.len() {
        count if count % 2 == 0 => fewer.truncate(count / 2),
        count => drop(fewer.remove(count * 2 / 3)),
    }
    let (whole, part) = (run(records), run(&fewer));
    let own = Diff::of_runs(names(), [&whole, &whole]);
    assert!(
        own.verdict != Likeness::Different,
        "a run differs from itself\n{}",
        own.summary
    );
    let ranks = Diff::of_ranks(names(), [&whole, &whole], [0, 1]);
    for found in ranks
        .into_iter()
        .chain([Diff::of_runs(names(), [&part, &whole])])
    {
        expect_inert(&diff::render(&found, true, PLAIN));
        expect_inert_page(&html::diff(&found));
        json(&found);
    }
    expect_inert(&diff::comparison(&Comparison::of([&part, &whole]), PLAIN));
    expect_inert_page(&html::report(&whole));
}

/// JSON Lines, a timeline, OTLP and metrics, and Parquet if it is asked for.
pub fn exports(records: &[Record], with_table: bool) -> ([String; 4], Option<Vec<u8>>) {
    let mut analysis = Analysis::default();
    records.iter().for_each(|it| analysis.feed(it.clone()));
    let speeds = [analysis.speed()];
    let findings = analysis.report().findings.into_iter();
    let findings = findings.map(|finding| Record::Finding(Box::new(finding)));
    let mut roster = Roster::knowing(analysis.final_ranks());
    let items = records.iter().cloned().chain(findings);
    let items: Vec<_> = items.map(|it| roster.item(it, |_| None)).collect();
    let fill = |mut exporter: Box<dyn Exporter + '_>| {
        let wants = exporter.wants();
        exporter.take_speeds(&speeds);
        let mut wanted = items.iter().filter(|item| wants(&item.record));
        wanted.try_for_each(|item| exporter.take(item))?;
        exporter.finish()
    };
    let written = |open: fn(Output) -> Result<Box<dyn Exporter>>| {
        let (mut file, mut bytes) = (file_of(b""), Vec::new());
        let mut write = || -> Result<usize> {
            fill(open(Output::new(file.try_clone()?.into())?)?)?;
            file.rewind()?;
            Ok(file.read_to_end(&mut bytes)?)
        };
        write().expect("whatever was read can be exported");
        bytes
    };
    let lines = written(|out| Ok(Box::new(Lines(out))));
    let timeline = written(|out| Ok(Box::new(Chrome::new(out, Time::default())?)));
    let spans = written(|out| Ok(Box::new(otlp::Lines::new(out, &Given::read(&|_| None)))));
    let mut series = String::new();
    let keep = |text: &str| {
        series = text.into();
        Ok(())
    };
    let metrics = metrics::Text::new(Metrics::new(false), keep);
    fill(Box::new(metrics)).expect("whatever was read can be counted");
    let table = with_table.then(|| written(|out| Ok(Box::new(Parquet::new(out)?))));
    let text = |bytes| String::from_utf8(bytes).expect("an export is UTF-8");
    ([text(lines), text(timeline), text(spans), series], table)
}

fn export(records: &[Record]) {
    let ([lines, timeline, spans, series], table) =
        exports(records, records.len().is_multiple_of(4));
    if let Some(table) = table {
        assert!(
            table.starts_with(b"PAR1") && table.ends_with(b"PAR1"),
            "a table is cut short"
        );
    }
    let count = read(lines.as_bytes()).map(|again| again.len());
    assert!(
        count == Some(records.len()),
        "an exported trace loses records"
    );
    serde_json::from_str::<Value>(&timeline).expect("a timeline is JSON");
    for request in spans.lines() {
        serde_json::from_str::<Value>(request).expect("a request is JSON");
    }
    for text in [&lines, &timeline, &spans] {
        expect_inert(text);
    }
    let is_series = |line: &str| {
        let value = line.rsplit(' ').next().map(str::parse::<f64>);
        line.starts_with("# ") || line.starts_with("ibtrace_") && matches!(value, Some(Ok(_)))
    };
    assert!(
        series.lines().all(is_series),
        "a line is no series\n{series}"
    );
}

fn redact(records: &[Record]) {
    let mut redactor = Redactor::default();
    records.iter().for_each(|record| redactor.learn(record));
    let mut filter = redactor.into_filter();
    let redacted: Vec<_> = records.iter().filter_map(|it| filter.apply(it)).collect();
    assert!(redacted.len() == records.len(), "redaction loses a record");
    let again = read(&text_of(&redacted)).expect("a redacted trace can be read");
    report_on(&again);
}

fn ring(records: &[Record]) {
    const ROOM: usize = 16 << 10;
    // A ring is of one live trace.
    let mut traces = records.chunk_by(|_, next| !matches!(next, Record::Header(_)));
    let mut past = Past::new(ROOM);
    for record in traces.next().unwrap_or_default() {
        past.add(record, text_of(std::slice::from_ref(record)));
    }
    let kept = read(&past.text()).expect("the past is a trace");
    report_on(&kept);
    // Giving up more and more comes to an end.
    let mut length = past.text().len();
    while past.shrink_to(length * 3 / 4) {
        let shorter = past.text().len();
        assert!(shorter < length, "the past does not shrink");
        length = shorter;
    }
}
