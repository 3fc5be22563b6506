//! OTLP/HTTP, against a collector on loopback that is busy, silent or away.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use support::{Finished, Need, Process, Scratch, Test, Trace, ibtrace, wait_until};

use super::otlp::Heard;
use super::{PYTHON, export, prometheus, python, recorded, release, text};
use crate::host::job::{self, STANDIN, caller};

const LIVE: &[Need] = &[Need::Root, Need::Program("cc"), PYTHON];

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(
            "both_encodings_say_what_the_file_says",
            &[PYTHON],
            encodings,
        ),
        Test::new(
            "partial_success_and_refusal_are_not_retried",
            &[PYTHON],
            not_retried,
        ),
        Test::new("tls", &[PYTHON, Need::Program("openssl")], tls),
        Test::new("live_run_retries_until_all_has_arrived", LIVE, retries),
        Test::new("silent_one_holds_up_nothing", LIVE, silent),
        Test::new("stored_trace_is_written_meanwhile", &[PYTHON], meanwhile),
        Test::new("absent_one_is_not_waited_for", LIVE, absent),
    ]
}

struct Collector {
    _process: Process,
    port: String,
}

impl Collector {
    fn start(scratch: &Scratch, answers: &[&str]) -> Result<Self> {
        let port = scratch.path("port");
        let _ = fs::remove_file(&port);
        let mut process = scratch.spawn(
            "collector",
            python("collector.py").args(["serve", "."]).args(answers),
        )?;
        process.wait_until_it_makes(&port)?;
        Ok(Self {
            _process: process,
            port: fs::read_to_string(port)?,
        })
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

fn heard(scratch: &Scratch) -> Result<Heard> {
    let lines = fs::read_to_string(scratch.path("collector.stdout"))?;
    let whole = lines.rsplit_once('\n').map_or("", |(whole, _)| whole);
    Ok(Heard(Trace::parse(whole)?.records))
}

/// Sends `a.jsonl`, with these `OTEL_EXPORTER_OTLP_*` variables.
fn send(scratch: &Scratch, variables: &[(&str, &str)]) -> Result<Finished> {
    let mut command = ibtrace();
    command.envs(
        variables
            .iter()
            .map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)),
    );
    scratch.run("send", command.args(["export", "a.jsonl", "--otlp"]))
}

fn encodings(scratch: &Scratch) -> Result<()> {
    recorded(scratch, "gid-empty", "a", "7")?;
    export(scratch, "otlp", &["a.jsonl"])?;
    let file = Heard::of_file(scratch, "otlp.stdout")?;
    for (protocol, compression, kind) in [("", "gzip", "x-protobuf"), ("http/json", "none", "json")]
    {
        let collector = Collector::start(scratch, &["200"])?;
        let (base, logs) = (collector.url() + "/base/", collector.url() + "/own/logs");
        let variables = [
            ("ENDPOINT", &*base),
            ("LOGS_ENDPOINT", &logs),
            ("PROTOCOL", protocol),
            ("COMPRESSION", compression),
            ("HEADERS", "authorization=Bearer%20x"),
        ];
        assert_eq!(send(scratch, &variables)?.expect_code(0)?.stderr, "");
        let heard = heard(scratch)?;
        assert!(heard.spans() == file.spans() && heard.findings() == file.findings());
        let paths: Vec<_> = heard
            .0
            .iter()
            .map(|request| text(&request["path"]))
            .collect();
        assert_eq!(paths, ["/base/v1/traces", "/own/logs"]);
        let headers = &heard.0[1]["headers"];
        assert_eq!(headers["authorization"], "Bearer x");
        assert_eq!(headers["content-type"], format!("application/{kind}"));
        assert_eq!(headers["content-encoding"] == "gzip", compression == "gzip");
    }
    Ok(())
}

fn not_retried(scratch: &Scratch) -> Result<()> {
    recorded(scratch, "memlock", "a", "7")?;
    for (answer, protocol, requests, words) in [
        (
            "partial",
            "http/protobuf",
            2,
            "rejected 1 of 53: too old\\u{1b}[2J",
        ),
        (
            "partial",
            "http/json",
            2,
            "rejected 1 of 53: too old\\u{1b}[2J",
        ),
        ("400", "", 1, "400 Bad Request"),
        ("500", "", 1, "500 Internal Server Error"),
        // Longer than ibtrace would keep trying.
        ("429:3600", "", 1, "429 Too Many Requests"),
    ] {
        let collector = Collector::start(scratch, &[answer])?;
        let run = send(
            scratch,
            &[("ENDPOINT", &collector.url()), ("PROTOCOL", protocol)],
        )?
        .expect_code(2)?;
        ensure!(run.stderr.contains(words), "{run}");
        assert_eq!(heard(scratch)?.0.len(), requests, "{answer}");
    }
    Ok(())
}

fn tls(scratch: &Scratch) -> Result<()> {
    let trace = recorded(scratch, "memlock", "a", "7")?;
    for name in ["server", "client"] {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        );
        scratch
            .run("openssl", Command::new("openssl").args(words.split(' ')))?
            .expect_code(0)?;
    }
    let collector = Collector::start(scratch, &["200"])?;
    let url = collector.url().replace("http", "https");
    let send = |trusted, key| {
        let identity = [("CLIENT_CERTIFICATE", "client.pem"), ("CLIENT_KEY", key)];
        send(
            scratch,
            &[[("ENDPOINT", &*url), ("CERTIFICATE", trusted)], identity].concat(),
        )
    };
    for (trusted, key, words) in [
        ("", "client.key", "OTEL_EXPORTER_OTLP_CERTIFICATE"),
        ("client.pem", "client.key", "TLS failed"),
        ("server.key", "client.key", "holds no certificate"),
        (
            "server.pem",
            "server.key",
            "not the client certificate's key",
        ),
    ] {
        job::expect_message(&send(trusted, key)?.expect_code(2)?, &[words])?;
    }
    assert!(heard(scratch)?.0.is_empty());
    send("server.pem", "client.key")?.expect_code(0)?;
    assert_eq!(heard(scratch)?.calls(), trace.calls().count());
    Ok(())
}

fn retries(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let answers = ["429:2", "503", "close", "silence", "200"];
    let collector = Collector::start(scratch, &answers)?;
    let mut job = caller(&[
        STANDIN,
        "cuInit 0",
        "ibv_alloc_pd 5",
        "wait",
        "cuDeviceGetCount []",
    ]);
    job.env("OTEL_EXPORTER_OTLP_TIMEOUT", "5000");
    let options = ["-q", "--otlp", &collector.url(), "--otlp-wait", "150s"];
    let mut tracer = job::start(scratch, "live", &mut job::traced(&options, &job))?;
    wait_until("the first spans", || Ok(heard(scratch)?.calls() >= 2))?;
    let live = tracer.wait()?.expect_code(0)?;
    ensure!(!live.stderr.contains("dropped"), "{live}");

    let heard = heard(scratch)?;
    assert_eq!(heard.findings().len(), 1);
    let names: Vec<_> = heard
        .spans()
        .iter()
        .map(|(_, span)| text(&span["name"]))
        .collect();
    assert!(
        names.ends_with(&["cuInit", "ibv_alloc_pd", "cuDeviceGetCount"]),
        "{names:?}"
    );
    for path in ["/v1/traces", "/v1/logs"] {
        let tries: Vec<&Value> = heard.0.iter().filter(|it| it["path"] == path).collect();
        assert!(
            tries[..answers.len()]
                .iter()
                .all(|it| it["request"] == tries[0]["request"])
        );
        // Load can only make the pause longer.
        let pause = tries[1]["time"].as_f64().zip(tries[0]["time"].as_f64());
        assert!(
            pause.is_some_and(|(second, first)| second - first >= 2.0),
            "Retry-After: {pause:?}"
        );
    }
    Ok(())
}

/// The collector never answers and ibtrace would wait for ever, yet the job and its trace are whole.
fn silent(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    job::link(scratch, "storm.c", "storm", &["-DPERIOD=2"])?;
    let collector = Collector::start(scratch, &["silence"])?;
    let mut job = job::shell("./storm 1 4000; echo done; read -r line; exit 7");
    job.env("OTEL_EXPORTER_OTLP_TIMEOUT", "0")
        .env("OTEL_BSP_MAX_QUEUE_SIZE", "1000");
    let options = [
        "-q",
        "--budget=off",
        "--otlp-wait=0",
        "--metrics-file=metrics",
        "--otlp",
        &collector.url(),
    ];
    let mut tracer = job::start(scratch, "live", &mut job::traced(&options, &job))?;
    release(scratch, &mut tracer, 1)?;
    tracer.wait_for_output("done")?;
    wait_until("drops to be counted", || {
        let page = fs::read_to_string(scratch.path("metrics")).unwrap_or_default();
        let dropped = prometheus::sum(
            &page,
            "ibtrace_export_dropped_records_total{export=\"otlp\"}",
        );
        Ok(dropped > 0.0 && !heard(scratch)?.0.is_empty())
    })?;
    let live = tracer.wait()?.expect_code(7)?;
    let trace = job::trace(scratch)?;
    assert_eq!(
        trace
            .calls()
            .filter(|call| text(&call["name"]).starts_with("cu"))
            .count(),
        4000
    );
    let records = trace.of_type("call").count();
    ensure!(
        live.stderr
            .contains(&format!("{records} of {records} spans did not reach")),
        "{live}"
    );
    Ok(())
}

/// `export` would wait for ever for this collector, yet its file is whole.
fn meanwhile(scratch: &Scratch) -> Result<()> {
    recorded(scratch, "memlock", "a", "7")?;
    let expected = export(scratch, "jsonl", &["a.jsonl"])?;
    let collector = Collector::start(scratch, &["silence"])?;
    let mut command = ibtrace();
    command.args([
        "export",
        "a.jsonl",
        "-o",
        "copy",
        "--otlp",
        &collector.url(),
    ]);
    command.envs([
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1"),
    ]);
    let _waiting = scratch.spawn("send", &mut command)?;
    wait_until("the file, and a request", || {
        let copy = fs::read_to_string(scratch.path("copy")).unwrap_or_default();
        Ok(copy == expected && !heard(scratch)?.0.is_empty())
    })
}

fn absent(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let url = Collector::start(scratch, &["200"])?.url();
    let options = ["-q", "--otlp-wait=1h", "--otlp", &url];
    let live = scratch
        .run(
            "live",
            &mut job::traced(&options, &caller(&[STANDIN, "cuInit 0"])),
        )?
        .expect_code(0)?;
    ensure!(
        live.stderr.contains("1 of 1 spans did not reach") && live.stderr.contains("refused"),
        "{live}"
    );
    Ok(())
}
