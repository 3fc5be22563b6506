//! The schedule, the retests and the table of `ibtrace reference --pairs`, for simulated hosts.

use std::collections::BTreeSet;
use std::fs::{self, File};

use anyhow::{Result, ensure};

use super::{Options, explain::measure, spread::Spread};
use crate::tracer;

const HOSTS: usize = 4096;

pub fn run(options: &Options) -> Result<()> {
    let (ibtrace, output) = (tracer::binary()?, tempfile::NamedTempFile::new()?);
    for hosts in [HOSTS / 8, HOSTS] {
        // Those that the simulation gives a slow or a dead port.
        let faulty = (0..hosts).filter(|host| [3, 7].contains(&(host % 100)));
        let faulty = BTreeSet::from_iter(faulty.map(|host| format!("sim{host}")));
        let drain = format!(" {}\n", Vec::from_iter(faulty).join(","));
        let (count, mut runs, mut last) = (hosts.to_string(), Vec::new(), String::new());
        for _ in 0..options.runs {
            let mut command = cmd!("{ibtrace} reference --pairs --simulate {count}");
            command.stdout(File::create(&output)?);
            runs.push(measure(command, 1)?);
            let table = fs::read_to_string(&output)?;
            ensure!(
                table.contains(&drain),
                "the run does not count, as it drains other hosts than the faulty ones:\n{table}"
            );
            last = table.lines().last().unwrap_or_default().into();
        }
        let [seconds, cpu, memory] = [0, 1, 2].map(|at| Spread::of(runs.iter().map(|it| it[at])));
        println!(
            "{hosts} hosts of 8 rails, one core: {seconds} s, {cpu} s of CPU, at most {:.0} MiB; {last}",
            memory.most
        );
    }
    println!("the target for {HOSTS} is under 5 s");
    Ok(())
}
