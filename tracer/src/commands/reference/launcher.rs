//! Which rank of which job this process is, by its flags or by its launcher's variables.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, bail, ensure};

use super::Options;
use crate::commands::node_list;

pub const MAX_RANKS: u32 = 1 << 16;
/// Linux hands out ports from here on for outgoing connections.
const EPHEMERAL: u16 = 32_768;
/// Slurm numbers its batch, extern and interactive steps from here on. They start no tasks.
const SPECIAL_STEPS: u32 = 0xffff_fff0;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankPosition {
    pub rank: u32,
    pub size: u32,
    pub local_rank: u32,
}

#[derive(Debug)]
pub struct Launch {
    pub place: RankPosition,
    pub job: String,
    /// The hosts of a step of srun, and this one's place among them.
    pub nodes: Vec<String>,
    pub node: Option<usize>,
    host: String,
    port: u16,
    /// Whether some ranks are known to run on another host.
    is_spread: bool,
}

/// The names of a launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Together they tell its jobs apart.
    job: &'static [&'static str],
}

/// The innermost first: torchrun runs under mpirun, and either runs under Slurm.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    // The mpirun of MPICH and Intel MPI. Slurm may set the first two as well, but not the third.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &["SLURM_JOB_ID"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launcher {
    fn started_this(&self, variable: Variables) -> bool {
        let is_set = |name| variable(name).is_some();
        let is_task = match self.rank {
            "PMI_RANK" => is_set(self.local_rank),
            // A batch script and the shell of `srun --pty` have a rank too, and run alone.
            "SLURM_PROCID" => {
                let step = variable("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
                step.is_some_and(|step| step < SPECIAL_STEPS) && !is_set("SLURM_PTY_PORT")
            }
            _ => true,
        };
        is_task && is_set(self.rank) && is_set(self.size)
    }

    fn place(&self, variable: Variables) -> Result<RankPosition> {
        let number = |name: &str, limit: u32| {
            let text = variable(name).unwrap_or_default();
            let number = text.trim().parse().ok().filter(|number| *number < limit);
            number.with_context(|| format!("{name} is {text:?}; expected a number below {limit}, or give --ranks to run on this host alone"))
        };
        let size = number(self.size, MAX_RANKS + 1)?;
        let rank = number(self.rank, size)?;
        let local_rank = number(self.local_rank, size).unwrap_or(rank);
        Ok(RankPosition {
            rank,
            size,
            local_rank,
        })
    }
}

/// `None` if the command is to start its own ranks.
pub fn find(options: &Options, variable: Variables) -> Result<Option<Launch>> {
    let launcher = LAUNCHERS
        .iter()
        .find(|launcher| options.ranks.is_none() && launcher.started_this(variable));
    let place = match (options.rank.zip(options.ranks), launcher) {
        (Some((rank, size)), _) => {
            ensure!(
                rank < size,
                "--rank {rank} is out of range for --ranks {size}; they count from 0"
            );
            Some(RankPosition {
                rank,
                size,
                local_rank: rank,
            })
        }
        // One task has no peer, and would test nothing.
        (None, Some(launcher)) => Some(launcher.place(variable)?).filter(|place| place.size > 1),
        (None, None) => None,
    };
    let Some(place) = place else {
        ensure!(
            options.address.is_none(),
            "--address is for a rank of a larger job; add --rank and --ranks, or use a launcher and leave --ranks out"
        );
        return Ok(None);
    };
    let names = launcher.map_or(&[][..], |launcher| launcher.job);
    let job = options.job.clone().unwrap_or_else(|| {
        names
            .iter()
            .filter_map(|name| variable(name))
            .collect::<Vec<_>>()
            .join(".")
    });
    let local_size = launcher.and_then(|launcher| variable(launcher.local_size));
    let is_alone = local_size
        .as_ref()
        .is_some_and(|local| *local == place.size.to_string());
    let (host, port) = match &options.address {
        Some(address) => split(address)?,
        None => (first_host(variable, is_alone)?, None),
    };
    let port = match port {
        Some(port) => port,
        None if launcher.is_some() => launchers_port(variable, &job)?,
        None => port_of(&job),
    };
    let of_srun = |name| {
        launcher
            .filter(|it| it.rank == "SLURM_PROCID")
            .and(variable(name))
    };
    let node = of_srun("SLURM_NODEID").and_then(|node| node.parse().ok());
    let nodes = node.and(of_srun("SLURM_STEP_NODELIST"));
    Ok(Some(Launch {
        place,
        job,
        nodes: nodes
            .and_then(|list| node_list::expand(&list).ok())
            .unwrap_or_default(),
        node,
        host,
        port,
        is_spread: local_size.is_some() && !is_alone,
    }))
}

fn split(address: &str) -> Result<(String, Option<u16>)> {
    let bare = |host: &str| host.trim_matches(['[', ']']).to_owned();
    match address.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let port = port.parse().ok().filter(|port| *port > 0);
            ensure!(
                port.is_some(),
                "--address is {address:?}; expected HOST or HOST:PORT, with a port from 1 to 65535"
            );
            Ok((bare(host), port))
        }
        _ => Ok((bare(address), None)),
    }
}

/// Where rank 0 runs.
fn first_host(variable: Variables, is_alone: bool) -> Result<String> {
    if is_alone {
        return Ok("127.0.0.1".into());
    }
    if let Some(host) = variable("MASTER_ADDR") {
        return Ok(host);
    }
    // Under mpirun, the step is that of its daemons, which leaves out its own host.
    let is_mpi = variable("OMPI_COMM_WORLD_RANK")
        .or_else(|| variable("MPI_LOCALRANKID"))
        .is_some();
    let name = if is_mpi {
        "SLURM_JOB_NODELIST"
    } else {
        "SLURM_STEP_NODELIST"
    };
    if let Some(list) = variable(name) {
        return node_list::first_host(&list).with_context(|| {
            format!("{name} is {list:?}, which is not a valid host list; give --address HOST")
        });
    }
    bail!(
        "the launcher does not say where rank 0 runs; give --address HOST, with the first host of the job"
    )
}

fn launchers_port(variable: Variables, job: &str) -> Result<u16> {
    let Some(text) = variable("MASTER_PORT") else {
        return Ok(port_of(job));
    };
    let port = text.trim().parse().ok().filter(|port| *port > 0);
    let port: u16 =
        port.with_context(|| format!("MASTER_PORT is {text:?}; expected a port from 1 to 65535"))?;
    // torchrun's own store listens on that port.
    Ok(match variable("TORCHELASTIC_RUN_ID") {
        None => port,
        Some(_) if port < EPHEMERAL - 1 => port + 1,
        Some(_) => port_of(job),
    })
}

/// A port that every rank of a job works out alike, and that two jobs seldom share.
fn port_of(job: &str) -> u16 {
    let digest = job
        .bytes()
        .fold(0, |digest, byte| (digest * 131 + u32::from(byte)) % 9_973);
    29_400 - (digest % 9_401) as u16
}

impl Launch {
    pub fn resolve(&self) -> Result<SocketAddr> {
        self.resolve_host(&self.host)
    }

    /// The same port on another of the [`nodes`](Self::nodes).
    pub fn resolve_node(&self, node: usize) -> Result<SocketAddr> {
        self.resolve_host(&self.nodes[node])
    }

    fn resolve_host(&self, host: &str) -> Result<SocketAddr> {
        let advice = "give --address with an address of rank 0's host that all ranks can reach";
        let addresses = (host, self.port).to_socket_addrs();
        let addresses = addresses.with_context(|| format!("cannot resolve {host:?} ({advice})"))?;
        // Every rank must pick the same one, in whatever order its resolver gives them.
        let address = addresses.min_by_key(|address| (address.ip().is_loopback(), *address));
        let address = address.with_context(|| format!("{host:?} has no address; {advice}"))?;
        let is_meant = host == "localhost" || host.parse::<IpAddr>().is_ok();
        // At any other address, such as Debian's 127.0.1.1, rank 0 listens on every interface.
        let is_localhost = [
            IpAddr::from(Ipv4Addr::LOCALHOST),
            Ipv6Addr::LOCALHOST.into(),
        ]
        .contains(&address.ip());
        ensure!(
            is_meant || !self.is_spread || !is_localhost,
            "{host:?} is {} on this host, which no other host can reach; fix /etc/hosts, or {advice}",
            address.ip()
        );
        Ok(address)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        options: Options,
    }

    fn launch(flags: &str, variables: &str) -> Result<Option<Launch>> {
        let line =
            CommandLine::try_parse_from(["reference"].into_iter().chain(flags.split_whitespace()))?;
        find(&line.options, &|name| {
            let mut pairs = variables
                .split_whitespace()
                .filter_map(|pair| pair.split_once('='));
            pairs
                .rfind(|(key, _)| *key == name)
                .map(|(_, value)| value.into())
        })
    }

    fn summary(flags: &str, variables: &str) -> (u32, u32, u32, String, u16) {
        let Launch {
            place, host, port, ..
        } = launch(flags, variables).unwrap().unwrap();
        (place.rank, place.size, place.local_rank, host, port)
    }

    const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=77 SLURM_STEP_ID=0 \
        SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_STEP_NODELIST=gpu[04-05] SLURM_JOB_NODELIST=gpu[01-05]";

    #[test]
    fn the_innermost_launcher_decides() {
        let port = port_of("77.0");
        assert_eq!(summary("", SRUN), (9, 16, 1, "gpu04".into(), port));
        assert_eq!(
            summary("", &format!("{SRUN} PMI_RANK=9 PMI_SIZE=16")).4,
            port
        );
        assert_ne!(summary("", &format!("{SRUN} SLURM_STEP_ID=1")).4, port);
        let mpirun = format!(
            "{SRUN} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0"
        );
        assert_eq!(summary("", &mpirun), (3, 4, 0, "gpu01".into(), 29_400));
        let by_hand =
            format!("{mpirun} RANK=5 WORLD_SIZE=6 LOCAL_RANK=2 MASTER_ADDR=head MASTER_PORT=29500");
        assert_eq!(summary("", &by_hand), (5, 6, 2, "head".into(), 29_500));
        let torchrun = format!("{by_hand} TORCHELASTIC_RUN_ID=none");
        assert_eq!(summary("", &torchrun).4, 29_501);
        assert!(summary("", &format!("{torchrun} MASTER_PORT=65535")).4 < EPHEMERAL);
    }

    #[test]
    fn flags_outrank_variables() {
        let flags = "--ranks 3 --rank 2 --address";
        assert_eq!(
            summary(&format!("{flags} [::1]:7"), SRUN),
            (2, 3, 2, "::1".into(), 7)
        );
        assert_eq!(
            summary(&format!("{flags} fd00::1"), ""),
            (2, 3, 2, "fd00::1".into(), 29_400)
        );
        assert_eq!(
            summary("--address other:8", SRUN),
            (9, 16, 1, "other".into(), 8)
        );
    }

    #[test]
    fn a_process_that_runs_alone_starts_its_own_ranks() {
        assert!(launch("--ranks 2", SRUN).unwrap().is_none());
        for alone in [
            "SLURM_STEP_ID=4294967290",
            "SLURM_PTY_PORT=1",
            "RANK=0 WORLD_SIZE=1",
        ] {
            assert!(
                launch("", &format!("{SRUN} {alone}")).unwrap().is_none(),
                "{alone}"
            );
        }
        assert!(
            launch("", "SLURM_PROCID=0 SLURM_NTASKS=16")
                .unwrap()
                .is_none()
        );
    }

    #[test]
    fn a_refusal_names_what_is_wrong() {
        for (variables, word) in [
            ("RANK=2 WORLD_SIZE=2", "RANK is \"2\""),
            ("RANK=0 WORLD_SIZE=many", "WORLD_SIZE"),
            (
                "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=0",
                "MASTER_PORT",
            ),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "--address"),
            (
                &format!("{SRUN} SLURM_STEP_NODELIST=gpu["),
                "SLURM_STEP_NODELIST",
            ),
        ] {
            let error = launch("", variables).unwrap_err().to_string();
            assert!(error.contains(word), "{error}");
        }
    }
}
