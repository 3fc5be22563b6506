//! Files beyond the stated limits, and very many files.

use std::fs;

use anyhow::Result;
use support::{Need, Scratch, Test};

use super::{HEADER, ZSTD};
use crate::host::job::{expect_message, on_terminal, shell};

const CALL: &str = r#"{"type":"call","time":"2026-01-01T00:00:01Z","pid":7,"tid":7,"name":"cuInit","error":null,"duration_ns":5,"args":{"a":"#;

pub fn tests() -> Vec<Test> {
    vec![
        refused(
            "endless_line",
            r#"echo "$HEADER"; yes | tr -d '\n'"#,
            "a line of over 16 MiB",
            256,
        ),
        refused(
            "long_call",
            r#"echo "$HEADER"; printf '%s[' "$CALL"; yes 0, | head -n 4000000 | tr -d '\n'; echo '0]}}'"#,
            "over 1 MiB",
            256,
        ),
        refused(
            "nesting",
            r#"echo "$HEADER"; printf %s "$CALL"; for b in [ ]; do yes $b | head -n 200000 | tr -d '\n'; done; echo '}}'"#,
            "levels deep",
            256,
        ),
        refused(
            "endless_trace_packed",
            r#"(echo "$HEADER"; tr '\0' '\n' </dev/zero) | zstd -1"#,
            "500 times its size",
            256,
        ),
        refused(
            "endless_trace_gzipped",
            r#"(echo "$HEADER"; tr '\0' '\n' </dev/zero) | gzip"#,
            "500 times its size",
            256,
        ),
        refused(
            "endless_log_packed",
            r#"tr '\0' x </dev/zero | zstd -1"#,
            "500 times its size",
            256,
        ),
        refused(
            "endless_traces",
            r#"yes "$HEADER""#,
            "262144 ranks or traces",
            1024,
        ),
        refused(
            "endless_ranks",
            r#"echo "$HEADER"; seq inf | sed 's/.*/{"type":"process","pid":&}/'"#,
            "262144 ranks or traces",
            1024,
        ),
        refused(
            "indented",
            r#"echo "$HEADER" | sed 's/[{,]/&\n/g'"#,
            "jq -c",
            256,
        ),
        Test::new(
            "progress_on_a_terminal_only",
            &[Need::Program("script")],
            progress,
        ),
    ]
}

/// What `producer` writes is refused, with no more than so many MiB of memory to be had.
fn refused(name: &str, producer: &'static str, cause: &'static str, mebibytes: u32) -> Test {
    Test::new(name, &[ZSTD], move |scratch| {
        let limit = mebibytes << 10;
        let mut script = shell(&format!(
            r#"({producer}) 2>/dev/null | (ulimit -d {limit}; exec "$IBTRACE" explain -)"#
        ));
        let run = scratch.run("explain", script.env("HEADER", HEADER).env("CALL", CALL))?;
        expect_message(&run.expect_code(2)?, &[cause])
    })
}

fn progress(scratch: &Scratch) -> Result<()> {
    fs::create_dir(scratch.path("many"))?;
    for rank in 0..300 {
        fs::write(
            scratch.path(&format!("many/{rank}")),
            format!("{HEADER}\n{CALL}0}}}}\n"),
        )?;
    }
    let script = r#""$IBTRACE" explain --json many >report"#;
    let shown = scratch
        .run("terminal", &mut on_terminal(script))?
        .expect_code(3)?;
    assert!(
        shown.stdout.contains("reading ") && shown.stdout.contains(" left"),
        "{shown}"
    );
    assert_eq!(
        scratch
            .run("plain", &mut shell(script))?
            .expect_code(3)?
            .stderr,
        ""
    );
    assert!(fs::read_to_string(scratch.path("report"))?.contains("300 calls in 300 processes"));
    Ok(())
}
