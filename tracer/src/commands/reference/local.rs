//! The ranks of a run on one host: this command again, once for each.
//!
//! Rank 0 makes the job's id and writes it to its standard input, which is a socket. The others
//! read it from theirs.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use ibtrace_collective::nccl::UniqueId;
use nix::sys::{
    prctl,
    signal::Signal,
    wait::{Id, WaitPidFlag, waitid},
};

use super::{exit, rank};
use crate::{output::terminal::status, trace::Status};

const MAX_RANKS: u32 = 256;
/// How long the other ranks get to report their own errors, once one has failed.
const GRACE: Duration = Duration::from_secs(5);

pub fn run(size: u32, first_port: bool) -> Result<u8> {
    ensure!(
        size <= MAX_RANKS,
        "--ranks {size} is more than the {MAX_RANKS} that one host may run; use a launcher, or --rank"
    );
    let mut ranks = Ranks(Vec::new());
    let mut id = [0; 128];
    // If there is no id, rank 0 has ended and has said why.
    if ranks
        .start(0, size, first_port)?
        .read_exact(&mut id)
        .is_ok()
    {
        for rank in 1..size {
            // Likewise for a rank that does not take it.
            let _ = ranks.start(rank, size, first_port)?.write_all(&id);
        }
    }
    let code = ranks.wait()?;
    if code == exit::FINDING {
        status("the reference run failed; to see the step, run it again after `sudo ibtrace --`");
    }
    Ok(code)
}

/// The job's id, for a rank that [`run`] started.
pub fn id_for(rank: u32) -> Result<UniqueId> {
    let mut parent = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut id = UniqueId([0; 128]);
    if rank == 0 {
        id = rank::unique_id()?;
        parent.write_all(&id.0)
    } else {
        parent.read_exact(&mut id.0)
    }
    .context("cannot send the job's id to the other ranks")?;
    Ok(id)
}

/// The ranks that are still running. None outlives the command.
struct Ranks(Vec<(u32, Child)>);

impl Ranks {
    fn start(&mut self, rank: u32, size: u32, first_port: bool) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("reference")
            .arg(format!("--as-rank={rank}"))
            .args(std::env::args_os().skip(2))
            .envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .env("WORLD_SIZE", size.to_string())
            .envs(first_port.then_some(("IBTRACE_FIRST_PORT", "1")))
            // It would name the first host of another job.
            .env_remove("NCCL_COMM_ID")
            .stdin(OwnedFd::from(theirs));
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let child = command.spawn();
        self.0.push((
            rank,
            child.with_context(|| format!("cannot start rank {rank}"))?,
        ));
        Ok(ours)
    }

    /// The exit code of the run.
    fn wait(&mut self) -> io::Result<u8> {
        let (mut code, mut failed_at) = (exit::DONE, None::<Instant>);
        while !self.0.is_empty() && failed_at.is_none_or(|time| time.elapsed() < GRACE) {
            match failed_at {
                None => drop(waitid(
                    Id::All,
                    WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT,
                )?),
                Some(_) => std::thread::sleep(GRACE / 100),
            }
            self.0.retain_mut(|(rank, child)| {
                let Ok(Some(ended)) = child.try_wait() else {
                    return true;
                };
                if ended.signal().is_some() {
                    status(format!(
                        "rank {rank} {}",
                        Status::from_wait(ended.into_raw() as u32)
                    ));
                }
                if !ended.success() {
                    let is_unusable = ended.code() == Some(exit::UNUSABLE.into());
                    code = code.max(if is_unusable {
                        exit::UNUSABLE
                    } else {
                        exit::FINDING
                    });
                    failed_at.get_or_insert_with(Instant::now);
                }
                false
            });
        }
        Ok(code)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
