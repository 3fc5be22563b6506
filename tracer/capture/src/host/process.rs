//! Facts about a process. A process chooses its own name, paths and variables, so all are read as bytes.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use super::clock;
use crate::trace::{
    Process,
    secrets::{mask_text, variables::is_kept},
};

const MAX_COMMAND_BYTES: usize = 8192;
/// Of all kept variables together, so that no process can make its record too long to be read.
const MAX_VARIABLE_BYTES: usize = 256 << 10;
/// More than `execve` takes. With `prctl` a process can declare any of its memory to be its variables.
const MAX_ENVIRONMENT_BYTES: u64 = 8 << 20;
pub(crate) const CAP_IPC_LOCK: u32 = 14;

/// The lines of /proc/PID/status.
pub struct Status(pub(super) String);

impl Status {
    pub fn of(pid: u32) -> io::Result<Self> {
        super::read_text(format!("/proc/{pid}/status")).map(Self)
    }

    pub(crate) fn text(&self, key: &str) -> &str {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))
            .unwrap_or("")
            .trim()
    }

    pub(crate) fn numbers(&self, key: &str) -> impl Iterator<Item = u32> {
        self.text(key)
            .split_whitespace()
            .filter_map(|word| word.parse().ok())
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.numbers(key).next()
    }

    pub(crate) fn has_capability(&self, number: u32) -> Option<bool> {
        let effective = u64::from_str_radix(self.text("CapEff"), 16).ok()?;
        Some(effective >> number & 1 == 1)
    }

    /// Whether the process is only an entry that waits for its parent.
    pub fn has_exited(&self) -> bool {
        self.text("State").starts_with(['Z', 'X']) && self.number("Threads") <= Some(1)
    }
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// The ids of the process's threads, the oldest first.
pub(crate) fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// A thread through which the process's memory can be reached: the main one, unless that has
/// exited. `None` for a kernel thread, and for a process that is gone or on its way.
pub fn live_thread(pid: u32, except: Option<u32>) -> Option<u32> {
    let has_memory = |tid: &u32| {
        Some(*tid) != except
            && Status::of(*tid).is_ok_and(|status| !status.text("VmSize").is_empty())
    };
    Some(pid)
        .filter(has_memory)
        .or_else(|| threads(pid).into_iter().find(has_memory))
}

/// Every process.
pub(crate) fn all() -> Vec<u32> {
    numbered_entries("/proc")
}

/// Where the process's descriptors lead.
pub(crate) fn open_files(tid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{tid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .collect()
}

/// The inodes of the sockets among them.
pub(crate) fn sockets(tid: u32) -> impl Iterator<Item = u64> {
    open_files(tid).into_iter().filter_map(|link| {
        let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
        inode.parse().ok()
    })
}

/// Whether a new process is known not to have been on a CPU yet.
pub(crate) fn has_never_run(pid: u32) -> bool {
    // Kernels that keep no such statistics print zeros for every process, ourselves included.
    let unused = |pid: u32| {
        fs::read_to_string(format!("/proc/{pid}/schedstat")).map(|stats| stats.trim() == "0 0 0")
    };
    matches!(
        (unused(pid), unused(std::process::id())),
        (Ok(true), Ok(false))
    )
}

/// Whether it still runs the program of the process that forked it.
pub(crate) fn is_only_forked(pid: u32) -> bool {
    let flags = || {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // Its name, in parentheses, may be any bytes.
        let fields = str::from_utf8(stat.rsplit(|it| *it == b')').next()?).ok()?;
        fields.split_whitespace().nth(6)?.parse::<u64>().ok()
    };
    flags().is_some_and(|flags| flags & libc::PF_FORKNOEXEC as u64 != 0)
}

fn parent(pid: u32) -> Option<u32> {
    Status::of(pid).ok()?.number("PPid")
}

/// Every process's children, from one pass over /proc.
pub(crate) fn children() -> BTreeMap<u32, Vec<u32>> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for pid in all() {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

/// The variables that the process was started with.
pub(crate) fn environment(pid: u32) -> io::Result<Vec<(OsString, OsString)>> {
    super::read_at_most(&format!("/proc/{pid}/environ"), MAX_ENVIRONMENT_BYTES)
        .map(|bytes| variables_in(&bytes))
}

pub(super) fn variables_in(bytes: &[u8]) -> Vec<(OsString, OsString)> {
    let split = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((
            OsStr::from_bytes(name).into(),
            OsStr::from_bytes(&value[1..]).into(),
        ))
    };
    bytes.split(|byte| *byte == 0).filter_map(split).collect()
}

/// The `process` record, with whatever can still be read through the thread `tid`. It may hold
/// secrets until it has been through a [`crate::trace::secrets::Scrubber`].
pub fn describe(pid: u32, tid: u32, ancestors: Vec<u32>) -> Process {
    Process {
        time: clock::now(),
        pid,
        ppid: parent(pid).unwrap_or(0),
        ancestors,
        command: command(tid),
        env: kept_variables(environment(tid).unwrap_or_default()),
        job: None,
    }
}

/// The start of the command line.
pub fn command(tid: u32) -> Vec<String> {
    let mut line = Vec::new();
    let _ = fs::File::open(format!("/proc/{tid}/cmdline"))
        .and_then(|file| file.take(MAX_COMMAND_BYTES as u64).read_to_end(&mut line));
    words_in(&line, || {
        fs::read_link(format!("/proc/{tid}/exe")).unwrap_or_default()
    })
}

/// A process that has set its title has all its words in the first, which is then taken apart.
pub(super) fn words_in(line: &[u8], program: impl FnOnce() -> PathBuf) -> Vec<String> {
    let line = String::from_utf8_lossy(line);
    let (first, rest) = line.split_once('\0').unwrap_or((&line, ""));
    let rest = Some(rest).filter(|rest| rest.bytes().any(|byte| byte != 0));
    let is_title = first.rfind(' ').is_some_and(|space| {
        let start = first[..=space].trim_start_matches(['.', '/']);
        let is_path = rest.is_some() && first.starts_with(['.', '/']);
        !is_path && !program().to_string_lossy().contains(start)
    });
    let first = first.split(|letter| is_title && letter == ' ');
    let rest = rest.into_iter().flat_map(|it| it.split_terminator('\0'));
    let words = first.filter(|_| !line.is_empty()).chain(rest);
    words.map(String::from).collect()
}

pub(super) fn kept_variables(all: Vec<(OsString, OsString)>) -> BTreeMap<String, String> {
    let mut room = MAX_VARIABLE_BYTES;
    let keep = |(name, value): (OsString, OsString)| {
        let name = name.into_string().ok().filter(|name| is_kept(name))?;
        room = room.checked_sub(name.len() + value.len())?;
        let value = mask_text(&value.to_string_lossy()).into();
        Some((name, value))
    };
    all.into_iter().filter_map(keep).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_taken_apart_and_a_path_with_spaces_is_not() {
        for (line, words) in [
            ("", &[][..]),
            ("t\0a b\0\0", &["t", "a b", ""]),
            ("worker 1 --hf a\0\0\0", &["worker", "1", "--hf", "a"]),
            ("/my env/bin/python\0", &["/my env/bin/python"]),
            ("/my env/bin/python a\0", &["/my", "env/bin/python", "a"]),
            ("./a link\0a\0", &["./a link", "a"]),
        ] {
            let program = || "/my env/bin/python3.12".into();
            assert_eq!(words_in(line.as_bytes(), program), words);
        }
    }
}
