//! Traces and logs, from their bytes to the report.

use ibtrace_fuzzkit::{Form, Harness, expect_inert, files};
use serde_json::Value;

use crate::{
    analysis::{Analysis, Report, Verdict},
    commands::top::{Meter, Moment},
    output::{live, report, steady::Steady, terminal::Painter},
    trace::{GapKind, Record, reader, writer::write_line},
};

/// The reader, the analysis and the text of records and reports.
pub const TRACE: Harness = Harness {
    name: "trace",
    seeds: || {
        let logs = logs().into_iter().step_by(4);
        let stored = logs.filter_map(|log| Some(text_of(&read(&log)?)));
        traces().into_iter().chain(stored).collect()
    },
    form: Form::Json,
    check: |input| read(input).is_some_and(|records| check_records(&records).is_some()),
    // A zstd window is not counted, as its C code allocates that itself.
    mebibytes: 32,
};

/// The same for the logs of jobs.
pub const LOG: Harness = Harness {
    name: "log",
    seeds: logs,
    form: Form::Text,
    check: check_log,
    mebibytes: 64,
};

pub const PLAIN: Painter = Painter { colour: false };

/// Real traces, and written-out ones of what needs other hardware, which have a blank line between them.
pub fn traces() -> Vec<Vec<u8>> {
    let folders = ["tests/fixtures/format-1", "tests/fuzz/seeds"];
    let packed = folders.map(|folder| files(folder, ".jsonl.zst")).concat();
    let unpack = |packed: &Vec<u8>| zstd::decode_all(&packed[..]).expect("a seed is whole");
    let text: Vec<_> = packed.iter().map(unpack).collect();
    let text = String::from_utf8_lossy(&text.join(&b'\n')).into_owned();
    text.split("\n\n")
        .map(|it| format!("{it}\n").into())
        .collect()
}

pub fn logs() -> Vec<Vec<u8>> {
    let cases = files("tracer/analysis/src/log_tests", ".cases").concat();
    let cases = String::from_utf8_lossy(&cases);
    let cases = cases
        .split("=== ")
        .filter_map(|it| it.splitn(3, '\n').nth(2));
    let mut logs = files("tests/fixtures/logs", ".log");
    logs.extend(cases.map(Vec::from));
    logs
}

pub fn read(input: &[u8]) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    reader::read_any("job.log", input, |record| records.push(record)).ok()?;
    let is_headed = matches!(records.first(), Some(Record::Header(_)));
    assert!(is_headed, "what is read begins with a header");
    Some(records)
}

pub fn text_of(records: &[Record]) -> Vec<u8> {
    let mut text = Vec::new();
    for record in records {
        write_line(&mut text, record).expect("a record can be written");
    }
    text
}

pub fn report_on(records: &[Record]) -> Report {
    let mut analysis = Analysis::default();
    records.iter().for_each(|it| analysis.feed(it.clone()));
    analysis.report()
}

/// Equal, but for the order of keys and the last digit of a fraction.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            let is_in_b = |(key, a)| b.get::<String>(key).is_some_and(|b| is_same(a, b));
            a.len() == b.len() && a.iter().all(is_in_b)
        }
        _ => {
            a == b
                || a.as_f64().zip(b.as_f64()).is_some_and(|(x, y)| {
                    (a.is_f64() || b.is_f64())
                        && (x - y).abs() <= x.abs() / 1e14 + f64::MIN_POSITIVE
                })
        }
    }
}

pub fn json(value: &impl serde::Serialize) -> Value {
    serde_json::to_value(value).expect("it has a form in JSON")
}

/// As another tool might save it, chosen by its length.
fn saved_again(text: Vec<u8>) -> Vec<u8> {
    let text = String::from_utf8(text).expect("a trace is UTF-8");
    match text.len() % 8 {
        0 => format!("\u{feff}{text}").replace('\n', "\r\n \r\n").into(),
        1 => zstd::encode_all(text.as_bytes(), 1).expect("memory takes it"),
        2 => text.trim_end().into(),
        _ => text.into(),
    }
}

/// What must hold of any records, however they were made.
pub fn check_records(records: &[Record]) -> Option<Report> {
    let written = text_of(records);
    let again = read(&saved_again(written.clone())).expect("what was written can be read");
    if written != text_of(&again) {
        let is_kept = is_same(&json(&records), &json(&again));
        assert!(is_kept, "records change when they are stored");
    }
    for line in records.iter().filter_map(|it| live::line(it, None, PLAIN)) {
        expect_inert(&line);
    }

    if written.len() % 4 == 1 {
        check_live_views(records);
    }

    let report = report_on(records);
    let text = report::render(&report, PLAIN);
    expect_inert(&text);
    let is_diverged = report.verdict == Verdict::Diverged;
    assert!(
        is_diverged != report.findings.is_empty(),
        "a verdict without its findings"
    );
    let is_cut = |it: &Record| matches!(it, Record::Gap(gap) if gap.kind == GapKind::CutOff && gap.pid.is_none());
    if records.iter().any(is_cut) {
        let is_told = report.gaps.iter().any(|it| it.gap.kind == GapKind::CutOff);
        assert!(is_told, "damage is hidden\n{text}");
    }
    let is_blind = report.gaps.iter().any(|gap| gap.decisive);
    assert!(
        !(is_blind && report.verdict == Verdict::Healthy),
        "healthy, though a gap is decisive"
    );
    if written.len() % 4 == 3 {
        let is_steady = is_same(&json(&report), &json(&report_on(records)));
        assert!(is_steady, "the same records give two reports\n{text}");
    }
    (records.len() > 1).then_some(report)
}

/// The summaries of the live view, and what `top` shows halfway and at the end.
fn check_live_views(records: &[Record]) {
    let (mut steady, mut meter, mut analysis) =
        (Steady::default(), Meter::default(), Analysis::default());
    for part in records.chunks(records.len().div_ceil(2).max(1)) {
        let mut moment = Moment::default();
        for record in part {
            steady.fold(record, None, None);
            analysis.feed(record.clone());
            moment.now = record.time().unwrap_or(moment.now);
        }
        moment.ports_read = Some(moment.now);
        meter.add(None, &mut analysis, &moment);
        expect_inert(&meter.take_board(moment.now).block(PLAIN));
        expect_inert(&steady.take_lines(moment.now, PLAIN));
    }
}

fn check_log(input: &[u8]) -> bool {
    let Some(records) = read(input) else {
        return false;
    };
    let is_log = |it: &Record| matches!(it, Record::Log(log) if log.file == "job.log");
    let is_only_log = records[1..].iter().all(is_log);
    if is_only_log && input.is_ascii() && !input.contains(&b'{') {
        let ends = input.iter().filter(|it| b"\r\n".contains(it)).count() as u64;
        let numbers = records.iter().filter_map(|record| match record {
            Record::Log(log) => Some(log.line),
            _ => None,
        });
        let is_cited = [1].into_iter().chain(numbers).chain([ends + 1]).is_sorted();
        assert!(is_cited, "a record cites a line that it cannot be from");
    }
    check_records(&records).is_some_and(|report| {
        assert!(
            !(is_only_log && report.verdict == Verdict::Healthy),
            "a log passes for healthy"
        );
        true
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_to_a_stored_log_is_told_and_not_laid_on_the_trace_before_it() {
        let log = text_of(&read(&logs()[0]).unwrap());
        let cut = &log[..log.len() - 9];
        for text in [cut, &[&traces()[0], cut].concat()] {
            let report = report_on(&read(text).unwrap());
            let cuts = report
                .gaps
                .iter()
                .filter(|it| it.gap.kind == GapKind::CutOff);
            let [cut] = cuts.collect::<Vec<_>>()[..] else {
                panic!("{report:#?}")
            };
            assert!(
                cut.gap.detail.starts_with("in an exported log, line "),
                "{cut:?}"
            );
        }
    }

    #[test]
    fn a_stored_log_has_the_same_causes_at_any_line_number() {
        for mut records in logs().iter().filter_map(|log| read(log)) {
            let causes = |records: &[Record]| {
                let findings = report_on(records).findings.into_iter();
                findings.map(|it| it.rule).collect::<Vec<_>>()
            };
            let before = causes(&records);
            let mut lines: Vec<_> = (records.iter_mut())
                .filter_map(|record| match record {
                    Record::Log(log) => Some(&mut log.line),
                    _ => None,
                })
                .collect();
            let shift = u64::MAX - lines.last().map_or(0, |last| **last);
            lines.iter_mut().for_each(|line| **line += shift);
            assert_eq!(causes(&records), before);
        }
    }
}
