//! What /proc says of one thread.

use std::{fs, path::Path, time::Duration};

use crate::{
    host::{cgroup::MOUNT, process::Status, read_text},
    trace::threads::ThreadState,
};

/// The unit of the times in `stat`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

pub struct TaskStat {
    pub name: String,
    pub state: ThreadState,
    pub has_ended: bool,
    pub ran: Duration,
}

/// Where a thread that is off the CPU left its own code.
#[derive(PartialEq, Eq)]
pub struct OffCpu {
    /// The number and the arguments of its system call. A page fault, for one, has none.
    pub syscall: Option<(u64, [u64; 6])>,
    pub stack_pointer: u64,
    pub instruction_pointer: u64,
}

impl Task {
    pub fn text(self, file: &str) -> Option<String> {
        read_text(format!("/proc/{}/task/{}/{file}", self.pid, self.tid)).ok()
    }

    pub fn stat(self) -> Option<TaskStat> {
        let mut stat = TaskStat::parse(&self.text("stat")?)?;
        stat.ran = self.schedule(0).map_or(stat.ran, Duration::from_nanos);
        Some(stat)
    }

    /// How often it has been given a CPU.
    pub fn context_switches(self) -> Option<u64> {
        self.schedule(2)
    }

    /// The nanoseconds for which it has run, and waited for a CPU.
    pub fn cpu_times(self) -> Option<(u64, u64)> {
        Some((self.schedule(0)?, self.schedule(1).unwrap_or(0)))
    }

    /// A kernel that keeps no such statistics prints zeros.
    fn schedule(self, column: usize) -> Option<u64> {
        let number = self
            .text("schedstat")?
            .split_whitespace()
            .nth(column)?
            .parse();
        number.ok().filter(|number| *number > 0)
    }

    /// `None` while it runs.
    pub fn off_cpu(self) -> Option<OffCpu> {
        OffCpu::parse(&self.text("syscall")?)
    }

    pub fn wchan(self) -> Option<String> {
        self.text("wchan")
            .filter(|name| !matches!(name.as_str(), "" | "0"))
    }

    /// Its id in its own pid namespace.
    pub fn inner_id(self) -> u32 {
        let status = Status::of(self.tid).ok();
        status
            .and_then(|it| it.numbers("NSpid").last())
            .unwrap_or(self.tid)
    }

    /// Whether its cgroup is frozen, which its state does not show.
    pub fn is_frozen(self) -> bool {
        let is_frozen = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let (mounts, file, mark): (&[&str], _, _) = match controllers {
                // One outside our cgroup namespace is not under the mount.
                _ if path.starts_with("..") => return None,
                "" => (&["", "unified"], "cgroup.events", "frozen 1"),
                "freezer" => (&["freezer"], "freezer.state", "FROZEN"),
                _ => return None,
            };
            let read =
                |mount| fs::read_to_string(Path::new(MOUNT).join(mount).join(path).join(file));
            Some(
                mounts
                    .iter()
                    .find_map(|mount| read(mount).ok())?
                    .contains(mark),
            )
        };
        let groups = self.text("cgroup").unwrap_or_default();
        groups.lines().any(|line| is_frozen(line) == Some(true))
    }
}

impl TaskStat {
    fn parse(stat: &str) -> Option<Self> {
        // The thread chooses its name, brackets and all.
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let columns: Vec<_> = rest.split(' ').collect();
        let ticks = |column: usize| columns.get(column)?.parse::<u64>().ok();
        let letter = *columns.first()?;
        Some(Self {
            name: name.into(),
            state: match letter {
                "R" => ThreadState::Running,
                "S" | "I" => ThreadState::Sleeping,
                "D" => ThreadState::Uninterruptible,
                "T" | "t" => ThreadState::Stopped,
                _ => ThreadState::Other,
            },
            has_ended: matches!(letter, "Z" | "X"),
            ran: TICK.mul_f64(ticks(11)?.saturating_add(ticks(12)?) as f64),
        })
    }
}

impl OffCpu {
    fn parse(line: &str) -> Option<Self> {
        let (number, rest) = line.split_once(' ')?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<u64> = rest.split_whitespace().map(hex).collect::<Option<_>>()?;
        let (arguments, [stack_pointer, instruction_pointer]) = words.split_last_chunk()?;
        Some(Self {
            syscall: number.parse().ok().zip(arguments.try_into().ok()),
            stack_pointer: *stack_pointer,
            instruction_pointer: *instruction_pointer,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_a_state() {
        let stat = TaskStat::parse("7 (a) R (b) D 1 7 7 0 -1 0 0 0 0 0 30 12 0").unwrap();
        assert_eq!(
            (stat.name.as_str(), stat.state, stat.ran.as_millis()),
            ("a) R (b", ThreadState::Uninterruptible, 420)
        );
    }

    #[test]
    fn each_form_of_the_system_call_is_read() {
        let rest = OffCpu::parse("0 0x3 0x1 0x2 0x0 0x0 0x0 0x7ff0 0x4010\n").unwrap();
        assert_eq!(rest.syscall, Some((0, [3, 1, 2, 0, 0, 0])));
        let fault = OffCpu::parse("-1 0x7ff0 0x4010\n").unwrap();
        assert_eq!((fault.syscall, fault.stack_pointer), (None, 0x7ff0));
        assert!(OffCpu::parse("running\n").is_none());
    }
}
