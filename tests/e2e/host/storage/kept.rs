//! Real traces of format 1, which every later version must open whole. They are never recorded
//! again, and an expectation changes only as a correction.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Report, Scratch, Test, Trace, source};

use super::{ZSTD, unpack};

/// The rule and the ranks of a first finding.
type First = (&'static str, &'static [u32]);

pub const TRACES: &[(&str, Option<First>)] = &[
    ("engine.healthy", None),
    ("faults.dev_denied", Some(("rdma-permission", &[]))),
    ("nccl.e810", Some(("roce-missing-grh", &[0, 1]))),
    ("nccl.memlock-cq", Some(("memlock-limit", &[0]))),
    ("nccl.merged-nics", Some(("rank-asymmetry", &[0]))),
    ("torchrun.dropped", Some(("rendezvous-address", &[]))),
    ("torchrun.name-loopback", Some(("rendezvous-address", &[]))),
];

pub fn tests() -> Vec<Test> {
    let each = TRACES.iter().map(|(name, first)| {
        Test::new(*name, &[], move |scratch| {
            let report = Report::of(scratch, &path(name))?;
            report.expect_verdict(if first.is_some() {
                "diverged"
            } else {
                "healthy"
            })?;
            let found = report
                .findings()
                .first()
                .map(|it| json!([it["rule"], it["ranks"]]));
            assert_eq!(json!(found), json!(first), "{}", report.text);
            Ok(())
        })
    });
    each.chain([Test::new("saved_again", &[ZSTD], saved_again)])
        .collect()
}

pub fn path(name: &str) -> std::path::PathBuf {
    source(&format!("fixtures/format-1/{name}.jsonl.zst"))
}

fn saved_again(scratch: &Scratch) -> Result<()> {
    let [first, second] =
        ["nccl.e810", "torchrun.dropped"].map(|name| unpack(scratch, &path(name)));
    let (first, second) = (first?, second?);
    let report = |text: &[u8]| {
        fs::write(scratch.path("saved"), text)?;
        Report::of(scratch, &scratch.path("saved")).map(|report| report.json)
    };
    let both = format!("{first}{second}");
    let expected = report(both.as_bytes())?;
    let sorted = Trace::parse(&both)?.records.into_iter().map(|mut record| {
        record.sort_all_objects();
        format!("{record}\n")
    });
    let utf16 = format!("\u{feff}{both}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    fs::write(scratch.path("packed"), &both)?;
    (scratch.run("gzip", Command::new("gzip").arg("packed"))?).expect_code(0)?;
    let forms: [(_, Vec<u8>); 9] = [
        ("gzip", fs::read(scratch.path("packed.gz"))?),
        ("CR", both.replace('\n', "\r").into()),
        ("marks", format!("\u{feff}{first}\u{feff}{second}").into()),
        ("CRLF", both.replace('\n', "\r\n").into()),
        (
            "blank lines",
            format!("\n\n{}", both.replace('\n', "\n \n")).into(),
        ),
        ("sorted keys", sorted.collect::<String>().into()),
        (
            "no last line end",
            format!("{}{}", first.trim_end(), second.trim_end()).into(),
        ),
        ("UTF-16", utf16),
        (
            "joined while compressed",
            [
                fs::read(path("nccl.e810"))?,
                fs::read(path("torchrun.dropped"))?,
            ]
            .concat(),
        ),
    ];
    for (form, text) in forms {
        ensure!(
            report(&text)? == expected,
            "the report differs with: {form}"
        );
    }
    Ok(())
}
