//! The screen, in tmux at 80 columns.

use std::fs;

use anyhow::{Result, ensure};
use support::{Need, Process, Scratch, Test, wait_until};

use super::tmux::Window;
use crate::host::{
    PROBES,
    code::patched_files,
    hangs::ranks,
    job::{self, STANDIN, TRACE, caller, shell},
    steps::state,
};

const TMUX: Need = Need::Program("tmux");
/// Often enough for a test not to wait.
const BRISK: &str = "--interval 100ms";

type Ending = fn(&Window, &mut Process) -> Result<()>;

pub fn tests() -> Vec<Test> {
    let needs = [PROBES, &[TMUX]].concat();
    let endings: [(_, Ending); 4] = [
        ("q", |window, _| window.press("q")),
        ("ctrl_c", |window, _| window.press("C-z C-c")),
        ("sigterm", |window, _| terminate(window.pid()?)),
        ("the_end_of_the_job", |_, job| job.wait().map(drop)),
    ];
    let endings = endings.map(|(name, end)| {
        Test::new(name, &needs, move |scratch| restored(scratch, end)).under("restored_after")
    });
    let others = [
        Test::new(
            "a_hang_with_more_ranks_than_rows",
            &[ranks::NEEDS, &[TMUX]].concat(),
            hang,
        ),
        Test::new("forty_ranks_without_colour", &needs, forty_ranks),
        Test::new("a_frozen_terminal", &needs, frozen),
        Test::new("a_hang_up", &needs, |scratch| hang_up(scratch, "")),
        Test::new("a_hang_up_under_nohup", &needs, |scratch| {
            hang_up(scratch, "trap '' HUP")
        }),
    ];
    others.into_iter().chain(endings).collect()
}

fn terminate(pid: u32) -> Result<()> {
    ensure!(shell(&format!("kill -TERM {pid}")).status()?.success());
    Ok(())
}

/// A job that has made a call under `top`, and will take these steps after one more line of input.
fn watched<'a>(scratch: &'a Scratch, setup: &str, steps: &[&str]) -> Result<(Process, Window<'a>)> {
    job::build(scratch)?;
    let mut job = caller(&[STANDIN, "wait", "cuInit", "wait"]);
    let mut job = job::start(scratch, "job", job.args(steps).env("RANK", "0"))?;
    let options = format!("{BRISK} -o {TRACE} -p {}", job.pid());
    let window = Window::open(scratch, 24, setup, &options)?;
    window.wait_for(&["q quit"])?;
    job.send("\n")?;
    window.wait_for(&[&format!(">    0  {}", job.pid())])?;
    Ok((job, window))
}

fn restored(scratch: &Scratch, end: Ending) -> Result<()> {
    let (mut job, window) = watched(scratch, "", &[])?;
    assert_eq!(window.tmux("display -p #{alternate_on}")?, "1\n");
    end(&window, &mut job)?;
    // A rank that runs on has not been seen to complete any work.
    let has_ended = state(job.pid()).is_err();
    window.expect_restored(if has_ended { 0 } else { 3 })?;
    ensure!(has_ended || patched_files(job.pid())?.is_empty());
    Ok(())
}

/// The ranks' numbers, from the top.
fn rows(screen: &str) -> Vec<u32> {
    let below = screen.lines().skip_while(|row| !row.contains("COLL/S"));
    let numbers = below.filter_map(|row| row.get(1..6)?.trim().parse().ok());
    numbers.collect()
}

/// Eight ranks of real NCCL, of which rank 2 never comes.
fn hang(scratch: &Scratch) -> Result<()> {
    let job = ranks::hang(scratch, &mut ranks::job("straggler", 0..8, 8), 8)?;
    let window = Window::open(scratch, 12, "", &format!("--stall 1s -p {}", job.pid()))?;
    let screen = window.wait_for(&["HUNG  rank 2 ", "all-reduce 6", " of 8\n"])?;
    let shown = rows(&screen);
    ensure!(shown.len() < 8 && shown.starts_with(&[0, 1, 2]), "{screen}");
    ensure!(
        window.tmux("capture-pane -p -e")?.contains("\x1b[38;5;1m"),
        "nothing is red"
    );

    window.press("End")?;
    window.wait_for(&[">    7 ", "-8 of 8\n"])?;
    window.press("s")?;
    let screen = window.wait_for(&["STATE^", ">    2 ", "?  load_batch", "rows 1-"])?;
    let stuck = screen
        .lines()
        .find(|row| row.starts_with('>'))
        .unwrap_or_default();
    // It has enqueued nothing under `top`, so how long it waits for that is not known.
    let cells = Vec::from_iter(stuck.split_whitespace().skip(3).take(4));
    assert_eq!(cells, ["stuck", "0.0", "?", "load_batch,"], "{screen}");
    window.press("Enter")?;
    window.wait_for(&["rank 2, pid ", "stack ", "load_batch", "esc back"])?;
    window.press("d")?;
    window.wait_for(&["HUNG", "lines 1-"])?;

    window.press("Escape")?;
    window.tmux("resize-window -x 12 -y 1")?;
    window.wait_for(&["HUNG  rank"])?;
    window.tmux("resize-window -x 80 -y 24")?;
    let screen = window.wait_for(&["ibtrace top", "\n     7 ", "? help\n"])?;
    assert_eq!(rows(&screen), [2, 0, 1, 3, 4, 5, 6, 7], "{screen}");
    assert_eq!(screen.matches("waiting  ").count(), 7, "{screen}");
    ensure!(!screen.contains("so far"), "{screen}");

    window.press("q")?;
    let shown = window.expect_restored(1)?;
    // The status line has waited for the screen to be closed.
    let order = ["ibtrace: ", "so far, straggler-rank", "\nHUNG  rank 2 "].map(|it| shown.find(it));
    ensure!(order[0].is_some() && order.is_sorted(), "{shown}");
    Ok(())
}

fn forty_ranks(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let script = format!(
        "echo waiting; read -r line; exec 3<&0
        for rank in $(seq 0 39); do RANK=$rank ./caller '{STANDIN}' cuInit wait <&3 & done; wait"
    );
    let mut job = job::start(scratch, "job", &mut shell(&script))?;
    let options = format!("{BRISK} -p {}", job.pid());
    let window = Window::open(scratch, 24, "export NO_COLOR=1", &options)?;
    window.wait_for(&["0 ranks", "no process is a rank"])?;
    job.send("\n")?;
    let first = rows(&window.wait_for(&["40 ranks", "rows 1-", " of 40\n"])?);
    assert_eq!(first, Vec::from_iter(0..first.len() as u32));
    window.press("r PageDown")?;
    let last = 39 - first.len();
    let screen = window.wait_for(&["RANKv", &format!(">{last:5} "), "rows 2-"])?;
    assert_eq!(rows(&screen)[0], 38, "{screen}");
    let coloured = window.tmux("capture-pane -p -e")?;
    ensure!(!coloured.contains("38;5;"), "{coloured:?}");
    Ok(())
}

/// After Ctrl-S the job forks and loads a library, for each of which it waits for ibtrace.
fn frozen(scratch: &Scratch) -> Result<()> {
    let steps = ["exec", STANDIN, "fork", "ibv_alloc_pd 12"];
    let (mut job, window) = watched(scratch, "", &steps)?;
    window.press("C-s ?")?;
    job.wait()?.expect_code(0)?;
    wait_until("the end of the trace", || {
        Ok(fs::read_to_string(scratch.path(TRACE))?.contains(r#""type":"end""#))
    })?;
    job::only(&job::trace(scratch)?, "ibv_alloc_pd")?;
    assert_eq!(window.tmux("display -p #{alternate_on}")?, "1\n");
    window.press("C-q")?;
    ensure!(window.expect_restored(1)?.contains("ENOMEM"));
    Ok(())
}

fn hang_up(scratch: &Scratch, setup: &str) -> Result<()> {
    let (mut job, mut window) = watched(scratch, setup, &["cuInit"])?;
    let top = window.pid()?;
    window.server.signal(libc::SIGKILL)?;
    window.server.wait()?;
    wait_until("top to end", || Ok(state(top).map_or(true, |it| it == 'Z')))?;
    ensure!(patched_files(job.pid())?.is_empty());
    assert_eq!(job::trace(scratch)?.of_type("end").count(), 1);
    job.wait()?.expect_code(0).map(drop)
}
