//! The CPU time of `ibtrace top`, with its screen on a terminal, while eight ranks of PyTorch train.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

use super::Options;
use super::attach::prepare;
use super::pytorch::{self, RANKS};
use super::spread::Spread;
use crate::apt;
use crate::command::{Run, Running};
use crate::lab::{gpu, packages};

const TARGET_PERCENT: f64 = 2.0;
/// The time in which a step loads its batch. With none, the ranks go as fast as the machine lets them.
const PAUSES_MS: [u32; 3] = [100, 15, 0];
/// For the attach, and the first readings of the communicators and of Python.
const WARM_UP: Duration = Duration::from_secs(8);
const RUN: Duration = Duration::from_secs(4);

pub fn run(options: &Options) -> Result<()> {
    apt::install(&[&[packages::TMUX]])?;
    gpu::provide()?;
    gpu::provide_pytorch(gpu::PYTORCH)?;
    let Some((ibtrace, lab)) = prepare("top", options)? else {
        return Ok(());
    };
    println!(
        "{} runs of {RUN:?} on {RANKS} ranks of PyTorch on NCCL; the target is under {TARGET_PERCENT}% of a core",
        options.runs
    );
    for pause in PAUSES_MS {
        let scratch = tempfile::tempdir()?;
        let ranks = pytorch::start("steady_rank.py", pause, scratch.path(), &lab)?;
        let (rates, shares) = measure(&ibtrace, &ranks, scratch.path(), options.runs)?;
        println!(
            "with {pause} ms for a batch: {:.0} collectives a second and rank, {:.2}% of a core",
            Spread::of(rates),
            Spread::of(shares)
        );
    }
    Ok(())
}

/// For each run, the ranks' mean rate as the screen had it, and the percentage of a core.
fn measure(
    ibtrace: &Path,
    ranks: &[Running],
    scratch: &Path,
    runs: u16,
) -> Result<(Vec<f64>, Vec<f64>)> {
    let (socket, pids) = (
        scratch.join("socket"),
        ranks.iter().map(|it| it.0.id()).join(","),
    );
    // The server ends with its only window, and that with the ranks.
    let format = "#{pane_pid}";
    let started = cmd!("tmux -f /dev/null -S {socket} new-session -d -x 80 -y 24 -P -F {format} {ibtrace} top --pid {pids}").read()?;
    let clock = clock_getcpuclockid(Pid::from_raw(started.trim().parse()?))?;
    let now = || Ok::<_, nix::Error>((Duration::from(ClockId::now(clock)?), Instant::now()));
    thread::sleep(WARM_UP);
    let once = |_| {
        let (cpu, time) = now().context("top has ended")?;
        thread::sleep(RUN);
        let share = (now()?.0 - cpu).div_duration_f64(time.elapsed());
        let screen = cmd!("tmux -S {socket} capture-pane -p").read()?;
        let rows = screen.lines().skip_while(|row| !row.contains("COLL/S"));
        let rate = |row: &str| row.get(1..)?.split_whitespace().nth(3)?.parse::<f64>().ok();
        let rates = Vec::from_iter(rows.filter_map(rate).filter(|rate| *rate > 0.0));
        ensure!(
            rates.len() == RANKS && !screen.contains("not seen"),
            "the run does not count, as top did not see every rank at work:\n{screen}"
        );
        Ok((rates.iter().sum::<f64>() / RANKS as f64, share * 100.0))
    };
    let measured = (0..runs).map(once).collect();
    cmd!("tmux -S {socket} kill-server").run()?;
    measured
}
