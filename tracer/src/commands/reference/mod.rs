//! `ibtrace reference`: runs the bundled engine through NCCL's API, one process for each rank, over
//! a sweep of sizes, and checks every result. With `--pairs` it tests the rails between hosts instead.

mod cases;
mod data;
mod launcher;
mod local;
mod pairs;
mod plan;
mod rank;
mod sweep;
mod table;

use anyhow::Result;
use clap::value_parser;
use ibtrace_collective::{Rendezvous, nccl::UniqueId, plan::Settings};

use self::launcher::RankPosition;
use super::exit;

const PLACE: &str = "Across hosts (srun, mpirun and torchrun need none of these)";
const DEFAULT_RANKS: u32 = 2;
const EXAMPLES: &str = "\
Examples:
  ibtrace reference --ranks 4
  srun -N 2 --ntasks-per-node 8 ibtrace reference -b 1M -e 1G -f 2
  srun -N 64 --kill-on-bad-exit=0 ibtrace reference --pairs
  torchrun --nnodes 2 ... --no-python ibtrace reference
  ibtrace reference --ranks 2 --rank 1 --address node01:29400

Exit codes: 0 every result is right, 1 the run failed or data was wrong, 2 a usage error or a bad setting.
With --pairs: 0 no outlier, 1 an outlier, 3 none but something was not tested.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Start this many ranks on this host, even under a launcher; with --rank, the size of the job [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(launcher::MAX_RANKS)))]
    ranks: Option<u32>,
    /// Print the results as one object
    #[arg(long)]
    json: bool,
    /// Print the calls that a rank makes, in order, and run nothing
    #[arg(long)]
    print_plan: bool,
    #[command(flatten)]
    cases: cases::Options,
    #[command(flatten)]
    pairs: pairs::Options,
    /// Run only this rank of a job
    #[arg(long, value_name = "R", requires_all = ["ranks", "address"], help_heading = PLACE)]
    rank: Option<u32>,
    /// Where rank 0 listens
    #[arg(long, value_name = "HOST[:PORT]", help_heading = PLACE)]
    address: Option<String>,
    /// A name that only this job's ranks share; ranks of other jobs are rejected
    #[arg(long, value_name = "NAME", help_heading = PLACE)]
    job: Option<String>,
    /// The GPU to use, modulo their number [default: the rank on this host]
    #[arg(long, value_name = "INDEX", help_heading = PLACE)]
    gpu: Option<u32>,
    /// How the command starts its own ranks
    #[arg(long, hide = true)]
    as_rank: Option<u32>,
    /// Keep its own ranks on one port, for `compare`
    #[arg(long, hide = true)]
    first_port: bool,
}

pub fn run(options: &Options) -> Result<u8> {
    let settings = Settings::from_env()?;
    if options.print_plan {
        super::print(&plan::render(options.json))?;
        return Ok(exit::DONE);
    }
    let local_ranks = options.ranks.unwrap_or(DEFAULT_RANKS);
    if let Some(rank) = options.as_rank {
        let place = RankPosition {
            rank,
            size: local_ranks,
            local_rank: rank,
        };
        return sweep::run(options, &settings, place, || local::id_for(rank));
    }
    let launch = launcher::find(options, &|name| std::env::var(name).ok())?;
    if options.pairs.pairs {
        return pairs::run(&options.pairs, options.json, &settings, launch);
    }
    let Some(launch) = launch else {
        options.cases.check(local_ranks, local_ranks)?;
        return local::run(local_ranks, options.first_port);
    };
    options.cases.check(launch.place.size, 1)?;
    let id = UniqueId(Rendezvous::at(launch.resolve()?, &launch.job).to_bytes());
    sweep::run(options, &settings, launch.place, || Ok(id))
}
