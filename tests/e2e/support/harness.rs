//! Runs tests whose needs are met, and skips the others with the reason.
//!
//! `cargo xtask test` steers it through these variables:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `IBTRACE_BIN` | the binary under test; without it every test is skipped |
//! | `IBTRACE_LAB` | the lab's folder |
//! | `IBTRACE_PLACE` | only the tests for `host`, or for the guest kernel of this name |
//! | `IBTRACE_ONLY` | only the tests with these names, separated by tabs |
//! | `IBTRACE_FULL` | `true` adds the tests marked [`Test::only_in_full`] |
//! | `IBTRACE_RESULTS` | a folder for the file `results`, and for the files of failed tests |
//! | `IBTRACE_CLAIMS` | a folder that guests share, in which each claims the tests that it runs |

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Need, Scratch};

type Body = Box<dyn Fn(&Scratch) -> Result<()> + Send>;

const NEW_KERNEL: &str = "6.12";
const OLD_KERNEL: &str = "6.1";

/// When a test of the guest runs on the old kernel, where it is named `GROUP::6.1::NAME`.
#[derive(Clone, Copy, PartialEq)]
pub enum OldKernel {
    /// Never, since it only repeats another test.
    Never,
    /// With `--full`. This is the default.
    InFull,
    /// In every run.
    Always,
    /// In every run, and on no other kernel.
    Only,
}

/// One test. It fails by returning an error or by panicking.
pub struct Test {
    name: String,
    needs: Vec<Need>,
    only_in_full: bool,
    old_kernel: OldKernel,
    body: Body,
}

impl Test {
    /// A test that gets a folder of its own, which is kept if it fails.
    pub fn new(
        name: impl Into<String>,
        needs: &[Need],
        body: impl Fn(&Scratch) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            needs: needs.into(),
            only_in_full: false,
            old_kernel: OldKernel::InFull,
            body: Box::new(body),
        }
    }

    /// Leaves this test to `cargo xtask test --full`.
    pub fn only_in_full(mut self) -> Self {
        self.only_in_full = true;
        self
    }

    /// Has a test of the host run in the guest instead.
    pub fn in_guest(mut self) -> Self {
        self.needs.push(Need::Guest);
        self
    }

    /// Says when it runs on the old kernel.
    pub fn on_old_kernel(mut self, when: OldKernel) -> Self {
        self.old_kernel = when;
        self
    }

    /// Puts `topic::` before its name.
    pub fn under(mut self, topic: &str) -> Self {
        self.name = format!("{topic}::{}", self.name);
        self
    }

    fn is_chosen(&self, place: Option<&str>) -> bool {
        let full = env::var("IBTRACE_FULL").is_ok_and(|value| value == "true");
        let in_guest = self.needs.iter().any(|need| matches!(need, Need::Guest));
        let is_here = match (place, self.old_kernel) {
            (None, _) => true,
            (Some(place), _) if !in_guest => place == "host",
            (Some(NEW_KERNEL), when) => when != OldKernel::Only,
            (Some(OLD_KERNEL), OldKernel::InFull) => full,
            (Some(OLD_KERNEL), when) => when != OldKernel::Never,
            (Some(_), _) => false,
        };
        is_here && (full || !self.only_in_full)
    }

    fn reason_to_skip(&self) -> Option<String> {
        if env::var_os("IBTRACE_BIN").is_none() {
            return Some("needs IBTRACE_BIN, which `cargo xtask test` sets".into());
        }
        self.needs.iter().find_map(|need| need.unmet())
    }

    /// Runs it and records the result, or returns the reason for skipping it.
    fn carry_out(self) -> Result<Option<String>> {
        if let Some(reason) = self.reason_to_skip() {
            record(&self.name, &format!("skipped\t{reason}"))?;
            return Ok(Some(reason));
        }
        let result = attempt(&self.name, &self.body);
        record(&self.name, if result.is_ok() { "passed" } else { "failed" })?;
        result.map(|()| None)
    }

    fn into_trial(self) -> Trial {
        // nextest would count a test that skips itself as passed.
        let ignored = env::var_os("NEXTEST").is_some() && self.reason_to_skip().is_some();
        Trial::ignorable_test(self.name.clone(), move || {
            let skipped = self.carry_out().map_err(|error| format!("{error:#}"))?;
            Ok(skipped.map_or(Completion::Completed, Completion::ignored_with))
        })
        .with_ignored_flag(ignored)
    }
}

/// Runs groups of tests, with the command line of cargo's own harness.
pub fn run(groups: impl IntoIterator<Item = (&'static str, Vec<Test>)>) -> ExitCode {
    let place = env::var("IBTRACE_PLACE").ok();
    let mut chosen = Vec::new();
    for (group, mut tests) in groups {
        tests.retain(|test| test.is_chosen(place.as_deref()));
        let prefix = match place.as_deref() {
            Some(OLD_KERNEL) => format!("{group}::{OLD_KERNEL}"),
            _ => group.into(),
        };
        chosen.extend(tests.into_iter().map(|test| test.under(&prefix)));
    }
    if let Ok(names) = env::var("IBTRACE_ONLY") {
        chosen.retain(|test| names.split('\t').any(|name| name == test.name));
    }
    if let Some(claims) = env::var_os("IBTRACE_CLAIMS") {
        return run_unclaimed(chosen, claims.as_ref());
    }
    let trials = chosen.into_iter().map(Test::into_trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Runs, one at a time, each test that no other guest has taken.
fn run_unclaimed(tests: Vec<Test>, claims: &Path) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for test in tests {
        let (name, start) = (test.name.clone(), Instant::now());
        let result = match File::create_new(claims.join(&name)) {
            Ok(_) => test.carry_out(),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            Err(error) => Err(anyhow!("cannot claim it: {error}")),
        };
        let seconds = start.elapsed().as_secs();
        match result {
            Ok(None) => println!("test {name} ... ok, {seconds} s"),
            Ok(Some(reason)) => println!("test {name} ... ignored, {reason}"),
            Err(error) => {
                println!("test {name} ... FAILED, {seconds} s\n{error:#}");
                code = ExitCode::FAILURE;
            }
        }
    }
    code
}

fn attempt(name: &str, body: &Body) -> Result<()> {
    let scratch = Scratch::new()?;
    let result = panic::catch_unwind(AssertUnwindSafe(|| body(&scratch))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let message = message.or_else(|| panic.downcast_ref::<&str>().copied());
        Err(anyhow!("{}", message.unwrap_or("the test panicked")))
    });
    let Err(error) = result else {
        return Ok(());
    };
    fs::write(scratch.path("failure"), format!("{error:#}\n"))?;
    let kept = scratch.keep(results().map(|folder| folder.join(name.replace("::", "."))))?;
    Err(anyhow!("{error:#}\nThe test's files: {}", kept.display()))
}

fn results() -> Option<PathBuf> {
    env::var_os("IBTRACE_RESULTS").map(PathBuf::from)
}

/// Writes each result at once, so that a crash of the guest loses none.
fn record(name: &str, result: &str) -> Result<()> {
    if let Some(folder) = results() {
        let path = folder.join("results");
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(format!("{name}\t{result}\n").as_bytes())?;
    }
    Ok(())
}
