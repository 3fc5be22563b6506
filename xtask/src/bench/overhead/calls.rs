//! The CPU time that tracing adds to one call, beside empty probes and bpftrace.

use std::path::{Path, PathBuf};
use std::slice;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::bpftrace::{self, Probe};
use super::floor::{self, Sites};
use super::job::{self, Job, Nccl};
use super::tracer::Tracer;
use crate::bench::Options;
use crate::bench::attach::{LIBRARIES, prepare};
use crate::bench::spread::Spread;

/// Either tracer's buffer holds so many calls, so that none is lost however slowly it reads.
const BURST: u64 = 15_000;
const BURSTS: u64 = 3;
/// These use up the stacks and pauses that a thread's first failures get.
const WARM_UP: u64 = 100;
const CALLS: u64 = WARM_UP + BURST * BURSTS;

const CUDA: &str = LIBRARIES[0];
const NCCL: &str = LIBRARIES[1];
const VERBS: &str = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1";

struct Case {
    function: &'static str,
    library: &'static str,
    kind: &'static str,
    /// Whether a return probe would harm it, so that ibtrace probes its `ret` instructions.
    may_unwind: bool,
    /// For bpftrace.
    fields: &'static [&'static str],
    output: Option<&'static str>,
}

const fn case(
    function: &'static str,
    library: &'static str,
    kind: &'static str,
    fields: &'static [&'static str],
) -> Case {
    Case {
        function,
        library,
        kind,
        may_unwind: false,
        fields,
        output: None,
    }
}

#[rustfmt::skip]
const CASES: [Case; 9] = [
    case("cuEventQuery", CUDA, "registers, folded", &["arg0"]),
    case("cuEventRecord", CUDA, "registers", &["arg0", "arg1"]),
    Case { output: Some("arg0"), ..case("cuMemGetAllocationGranularity", CUDA, "struct", &["*(uint64 *)arg1", "*(uint64 *)(arg1 + 8)", "arg2"]) },
    Case { output: Some("arg0"), ..case("ncclGetVersion", NCCL, "output", &[]) },
    Case { may_unwind: true, ..case("ncclAllReduce", NCCL, "registers, fails", &["arg0", "arg1", "arg2", "arg3", "arg4", "arg5", "*(uint64 *)(reg(\"sp\") + 8)"]) },
    Case { may_unwind: true, ..case("ncclGroupStart", NCCL, "registers", &[]) },
    case("ibv_fork_init", VERBS, "registers", &[]),
    case("ibv_create_srq", VERBS, "struct", &["arg0", "*(uint64 *)arg1", "*(uint64 *)(arg1 + 8)", "*(uint32 *)(arg1 + 16)"]),
    case("ibv_modify_qp", VERBS, "struct", &["arg0", "arg2", "*(uint32 *)arg1", "*(uint32 *)(arg1 + 24)", "*(uint64 *)(arg1 + 126)", "*(uint64 *)(arg0 + 52)"]),
];

/// Microseconds for each call: of the job, and of the tracer.
#[derive(Clone, Copy, Default)]
struct Cost {
    job: f64,
    tracer: f64,
}

/// One of each of `CASES`, from one run.
struct Costs {
    bare: Cost,
    floor: Cost,
    /// At the sites that are safe: the symbol if the best one lies behind a load that can fault, and the `ret`s.
    safe_floor: Cost,
    ibtrace: Cost,
    /// It goes by name even if given an address, and so misses a verb whose old version comes first.
    bpftrace: Option<Cost>,
}

struct Bench<'a> {
    job: Job,
    ibtrace: &'a Path,
    scratch: &'a Path,
    places: Vec<(PathBuf, Sites)>,
}

pub fn run(options: &Options) -> Result<()> {
    let Some((ibtrace, lab)) = prepare("calls", options)? else {
        return Ok(());
    };
    let scratch = tempfile::tempdir()?;
    let place = |case: &Case| {
        let library = lab.join(case.library).canonicalize()?;
        Sites::of(&library, case.function).map(|sites| (library, sites))
    };
    let mut bench = Bench {
        job: Job::start(&job::build(Nccl::Real, &lab, scratch.path())?)?,
        ibtrace: &ibtrace,
        scratch: scratch.path(),
        places: CASES.iter().map(place).collect::<Result<_>>()?,
    };
    println!(
        "{} runs of {} calls, beside {}; microseconds added to each",
        options.runs,
        BURST * BURSTS,
        bpftrace::version()?
    );
    let runs: Vec<_> = (0..options.runs)
        .map(|_| bench.once())
        .collect::<Result<_>>()?;
    for (at, case) in CASES.iter().enumerate() {
        let of =
            |figure: &dyn Fn(&Costs) -> f64| Spread::of(runs.iter().map(|run| figure(&run[at])));
        let added = |cost: fn(&Costs) -> Cost| of(&|run| cost(run).job - run.bare.job);
        let ratio = |cost: fn(&Costs) -> Cost| {
            of(&|run| (run.ibtrace.job - run.bare.job) / (cost(run).job - run.bare.job))
        };
        let beside = |name: &str, cost| {
            println!(
                "  {name:<11} {}; ibtrace / that: {}",
                added(cost),
                ratio(cost)
            )
        };

        println!("{} ({})", case.function, case.kind);
        println!("  ibtrace     {}", added(|run| run.ibtrace));
        println!("  in itself   {}", of(&|run| run.ibtrace.tracer));
        beside("floor", |run| run.floor);
        beside("safe floor", |run| run.safe_floor);
        if runs.iter().all(|run| run[at].bpftrace.is_some()) {
            beside("bpftrace", |run| run.bpftrace.unwrap_or_default());
            println!(
                "  in itself   {}",
                of(&|run| run.bpftrace.unwrap_or_default().tracer)
            );
        } else {
            println!("  bpftrace's probe never fired");
        }
    }
    println!(
        "the targets are 1.3 x the floor with registers, 1.5 x with structs, and 0.33 x bpftrace on libcuda"
    );
    Ok(())
}

impl Bench<'_> {
    fn once(&mut self) -> Result<Vec<Costs>> {
        let peer = self.under_bpftrace()?;
        let beside = |(at, bpftrace)| self.under_ibtrace(at, bpftrace);
        peer.into_iter().enumerate().map(beside).collect()
    }

    fn under_bpftrace(&mut self) -> Result<Vec<Option<Cost>>> {
        let probes = CASES
            .iter()
            .zip(&self.places)
            .map(|(case, (library, sites))| Probe {
                library,
                address: sites.symbol,
                fields: case.fields,
                output: case.output,
            });
        let tracer = bpftrace::start(self.job.pid(), &Vec::from_iter(probes), self.scratch)?;
        let costs = CASES
            .iter()
            .map(|case| measure(&mut self.job, case, Some(&tracer)));
        let costs: Vec<_> = costs.collect::<Result<_>>()?;
        let printed = tracer.stop()?;
        let checked = |(at, cost)| {
            let (start, case): (_, &Case) = (format!("{at}:"), &CASES[at]);
            let lines = printed
                .lines()
                .filter(|line| line.starts_with(&start))
                .count() as u64;
            ensure!(
                lines == CALLS || (lines == 0 && case.library == VERBS),
                "the run does not count, as bpftrace printed {lines} of {CALLS} calls of {}",
                case.function
            );
            Ok((lines > 0).then_some(cost))
        };
        costs.into_iter().enumerate().map(checked).collect()
    }

    /// The floor is taken just before and just after, so that a drift in the machine's speed cancels.
    fn under_ibtrace(&mut self, at: usize, bpftrace: Option<Cost>) -> Result<Costs> {
        let (case, (library, sites), job) = (&CASES[at], &self.places[at], &mut self.job);
        let under = |job: &mut Job, probes: &[(&[u64], bool)]| {
            let link = |(offsets, on_return): &(&[u64], bool)| {
                floor::probe(job.pid(), library, offsets, *on_return)
            };
            let _links: Vec<_> = probes.iter().map(link).collect::<Result<_>>()?;
            measure(job, case, None)
        };
        let bare = under(job, &[])?;
        let before = under(job, &[(&[sites.best], true)])?;
        let tracer = Tracer::ibtrace(
            self.ibtrace,
            slice::from_ref(job),
            &["--budget=off"],
            self.scratch,
        )?;
        let ibtrace = measure(job, case, Some(&tracer))?;
        tracer.stop_having_seen(CALLS)?;
        let after = under(job, &[(&[sites.best], true)])?;
        let floor = Cost {
            job: before.job.midpoint(after.job),
            ..after
        };
        let safe_floor = match (case.may_unwind, sites.is_best_behind_load) {
            (true, _) => under(job, &[(&[sites.best], false), (&sites.returns, false)])?,
            (false, true) => under(job, &[(&[sites.symbol], true)])?,
            (false, false) => floor,
        };
        Ok(Costs {
            bare,
            floor,
            safe_floor,
            ibtrace,
            bpftrace,
        })
    }
}

fn measure(job: &mut Job, case: &Case, tracer: Option<&Tracer>) -> Result<Cost> {
    let settled = || tracer.map(Tracer::settled_cpu).unwrap_or_default();
    job.run(case.function, WARM_UP)?;
    let before = settled();
    let (mut spent, mut after) = (Duration::ZERO, before);
    for _ in 0..BURSTS {
        spent += job.run(case.function, BURST)?;
        after = settled();
    }
    let each = |time: Duration| time.as_secs_f64() * 1e6 / (BURST * BURSTS) as f64;
    Ok(Cost {
        job: each(spent),
        tracer: each(after - before),
    })
}
