//! Blocks and JSON objects, and what is refused.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use support::{Need, Scratch, Test, ibtrace, source, wait_until};

use crate::host::{
    PROBES,
    hangs::{pytorch::RELEASES, ranks},
    job::{self, STANDIN, caller, shell},
};

pub fn tests() -> Vec<Test> {
    let pytorch = [Need::Root, Need::Lab("gpu"), Need::Lab(RELEASES[0])];
    vec![
        Test::new("pytorch_runs_slows_and_hangs", &pytorch, pytorch_job),
        Test::new("blocks", PROBES, blocks),
        Test::new("a_reader_that_leaves", PROBES, reader_leaves),
        Test::new("bad_options", &[], bad_options),
    ]
}

/// Waits until the latest object of `ibtrace top --json`, run as `top`, meets a test.
pub fn wait_for_board(scratch: &Scratch, test: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut board = Value::Null;
    let waited = wait_until("the interval that is expected", || {
        let all = fs::read_to_string(scratch.path("top.stdout"))?;
        let latest = all.split_inclusive('\n').rfind(|it| it.ends_with('\n'));
        board = serde_json::from_str(latest.unwrap_or("null"))?;
        Ok(test(&board))
    });
    waited.with_context(|| format!("the latest was {board:#}"))?;
    Ok(board)
}

fn column(board: &Value, name: &str) -> Value {
    let ranks = board["ranks"].as_array().into_iter().flatten();
    ranks.map(|rank| rank[name].clone()).collect()
}

fn pytorch_job(scratch: &Scratch) -> Result<()> {
    let mut command =
        shell(r#"for rank in 0 1; do RANK=$rank "$0" python3 "$1" "$PWD/store" 20 & done; wait"#);
    command.args(["lab/gpu/with-gpus", "fixtures/steady_rank.py"].map(source));
    command.envs([
        ("WORLD_SIZE", "2"),
        ("TORCH", "2.8.0"),
        ("NCCL_IB_DISABLE", "1"),
    ]);
    let job = job::start(scratch, "job", command.envs(ranks::LISTED))?;
    let options = ["top", "--json", "--stall=3s", "-p", &job.pid().to_string()];
    let mut top = scratch.spawn("top", ibtrace().args(options))?;
    let is = |board: &Value, status: &str, states: [&str; 2]| {
        board["jobs"][0]["status"] == status && column(board, "state") == json!(states)
    };
    let number = |board: &Value, rank: usize, name: &str| board["ranks"][rank][name].as_f64();
    let is_at = |board: &Value, function: &str| {
        let place = board["ranks"][1]["where"].as_str();
        place.is_some_and(|it| it.starts_with(&format!("{function} (steady_rank.py:")))
    };

    let board = wait_for_board(scratch, |it| is(it, "healthy", ["running"; 2]))?;
    assert_eq!(column(&board, "rank"), json!([0, 1]));
    // A step sleeps for 20 ms.
    let rate = number(&board, 0, "collectives_per_second");
    ensure!(
        rate.is_some_and(|it| (0.0..=52.0).contains(&it)),
        "{board:#}"
    );

    fs::write(scratch.path("slow.1"), "")?;
    wait_for_board(scratch, |it| {
        let [own, other] = [1, 0].map(|rank| number(it, rank, "waiting"));
        is(it, "slow", ["running", "slow"])
            && is_at(it, "decode_images")
            && own.is_some()
            && own < other
    })?;

    fs::write(scratch.path("stuck.1"), "")?;
    let board = wait_for_board(scratch, |it| is(it, "hung", ["waiting", "stuck"]))?;
    assert_eq!(column(&board, "collectives_per_second"), json!([0.0, 0.0]));
    ensure!(
        number(&board, 0, "waiting") > Some(0.99) && is_at(&board, "read_shard"),
        "{board:#}"
    );
    assert_eq!(number(&board, 1, "waiting"), Some(0.0));

    top.signal(libc::SIGINT)?;
    let run = top.wait()?.expect_code(1)?;
    let last = wait_for_board(scratch, |it| it["jobs"][0]["is_final"] == true)?;
    assert_eq!(last["jobs"][0]["findings"][0]["rule"], "straggler-rank");
    ensure!(run.stderr.contains("HUNG  rank 1 "), "{run}");
    Ok(())
}

fn blocks(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let mut job = caller(&[
        STANDIN,
        "wait",
        "cuInit",
        "wait",
        "ibv_alloc_pd 12",
        "abort",
    ]);
    let mut job = job::start(scratch, "job", job.env("RANK", "5"))?;
    let pid = job.pid().to_string();
    let mut top = scratch.spawn("top", ibtrace().args(["top", "-i", "100ms", "-p", &pid]))?;
    top.wait_for_output(" 0 ranks\n")?;
    job.send("\n")?;
    top.wait_for_output(&format!(
        "    5  {pid}  unknown        ?      ?  take, asleep in read\n\n"
    ))?;
    job.wait()?;
    let run = top.wait()?.expect_code(1)?;
    let last = ["COLL/S", "\nFAILED  rank 5 ", "\ndiverged: "].map(|it| run.stdout.rfind(it));
    ensure!(last[0].is_some() && last.is_sorted(), "{run}");
    ensure!(
        !run.stdout.contains('\x1b') && run.stderr.is_empty(),
        "{run}"
    );
    Ok(())
}

fn reader_leaves(scratch: &Scratch) -> Result<()> {
    job::build(scratch)?;
    let job = job::start(scratch, "job", &mut caller(&[STANDIN, "wait"]))?;
    let script = format!(
        r#""$IBTRACE" top -i 100ms --json -p {} | head -n 1"#,
        job.pid()
    );
    let run = scratch.run("top", &mut shell(&script))?.expect_code(0)?;
    wait_for_board(scratch, |it| it["interval_ns"].is_u64())?;
    ensure!(!run.stderr.contains("ibtrace: "), "{run}");
    Ok(())
}

fn bad_options(scratch: &Scratch) -> Result<()> {
    for (options, advice) in [
        (&[][..], "--pid"),
        (&["-p", "2147483647"], "no such process"),
        (&["-p", "2147483647", "--interval", "0"], "from 100ms to 1h"),
        (
            &["-p", "2147483647", "--sort", "size"],
            "rank, state, collectives",
        ),
    ] {
        let run = scratch.run("top", ibtrace().arg("top").args(options))?;
        let run = run.expect_code(2)?;
        ensure!(
            run.stderr.contains(advice) && run.stdout.is_empty(),
            "{run}"
        );
    }
    Ok(())
}
