//! Loads the uprobe programs and makes their links, in the best way that the kernel has.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, bail};
use aya::{Ebpf, maps::Map};
use aya_obj::{Object, generated::bpf_insn};
use ibtrace_ebpf::state::{SCHEDULE_TASK_WORK, shared};

use super::{
    OBJECT, Shared,
    offsets::Layouts,
    refused,
    sys::{self, Attach, Fires, Site},
};
use crate::host::clock;

/// Names features to do without, so that tests can take the paths of older kernels.
const WITHOUT: &str = "IBTRACE_WITHOUT";
pub const CLASSIC_SOURCE: &str = "/sys/bus/event_source/devices/uprobe/type";

const CALL_HELPER: u8 = 0x85;
/// As the source of a call: it is of a function of the kernel, by its id.
const KERNEL_FUNCTION: u8 = 2;
/// The two helpers take the same arguments.
const COPY_FROM_USER: i32 = 148;
const PROBE_READ_USER: i32 = 112;

#[derive(Clone, Copy)]
pub enum Program {
    Call = 0,
    Gate = 1,
    Proxy = 2,
}

/// Closing it removes its probes, which takes a grace period of the kernel.
pub struct Link {
    pub descriptor: OwnedFd,
    pub attach: Attach,
}

/// The process that a link is for, and the thread of it that the link is tied to.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    pub pid: u32,
    pub tid: u32,
}

pub struct Prober {
    object: Object,
    btf: OwnedFd,
    /// The descriptors that the object's instructions name.
    _maps: Vec<OwnedFd>,
    multi: Option<[OwnedFd; 3]>,
    /// Each is loaded at its first use.
    classic: [Option<OwnedFd>; 3],
    /// Only a program that may sleep can read a page that is not in memory, or wait at a gate.
    pub sleepable: bool,
    pub handlers_block_links: bool,
    task_work: Option<u32>,
    shared: Shared,
}

/// All that it takes to make classic links to one program.
pub struct Classic {
    program: OwnedFd,
    /// The number of perf's uprobe source.
    source: u32,
}

impl Classic {
    pub fn link(&self, file: &File, site: Site, fires: Fires, tid: u32) -> io::Result<Link> {
        let program = self.program.as_fd();
        Ok(Link {
            descriptor: sys::link_classic(program, file.as_fd(), site, fires, tid, self.source)?,
            attach: Attach::Classic,
        })
    }
}

impl Prober {
    /// aya has made the maps. The programs are relocated against them a second time, and loaded by hand.
    pub fn new(ebpf: &Ebpf, layouts: &Layouts) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let features = aya::features()
            .btf()
            .context("this kernel lacks BTF support for programs (CONFIG_DEBUG_INFO_BTF)")?;
        let btf = object
            .fixup_and_sanitize_btf(features)?
            .context("the embedded probes lack BTF")?
            .to_bytes();
        let btf = sys::load_btf(&btf)
            .map_err(|error| refused("BTF support for programs", error.into()))?;

        let definitions = std::mem::take(&mut object.maps);
        let mut maps = Vec::new();
        for name in definitions.keys() {
            let Some(
                Map::Array(map)
                | Map::PerCpuArray(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::RingBuf(map),
            ) = ebpf.map(name)
            else {
                bail!("the embedded probes have a map of an unexpected kind: {name}");
            };
            maps.push(map.fd().as_fd().try_clone_to_owned()?);
        }
        let sections = object
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        let named = definitions
            .iter()
            .zip(&maps)
            .map(|((name, definition), map)| (name.as_str(), map.as_raw_fd(), definition));
        object.relocate_maps(named, &sections)?;
        object.relocate_calls(&sections)?;

        let without = std::env::var(WITHOUT).unwrap_or_default();
        let may_use = |feature| !without.split(',').any(|named| named == feature);
        let Some(Map::Array(shared)) = ebpf.map("SHARED") else {
            bail!("the embedded probes are damaged: SHARED is no array");
        };
        let mut prober = Self {
            object,
            btf,
            _maps: maps,
            multi: None,
            classic: [None, None, None],
            sleepable: may_use("sleepable"),
            handlers_block_links: layouts.handlers_block_links,
            task_work: layouts.task_work.filter(|_| may_use("task-work")),
            shared: Shared::new(shared)?,
        };
        // The smallest program tells what the kernel has, so that the largest is verified only once.
        let smallest = prober
            .load_one("open_gate", Attach::Multi, false)
            .map_err(|error| {
                refused(
                    "uprobe programs with attach cookies (Linux 5.15 added them)",
                    error,
                )
            })?;
        prober.sleepable &= prober.load_one("open_gate", Attach::Multi, true).is_ok();
        let unverified = |error| refused("a verifier that accepts the probes", error);
        let load_all = |attach| {
            let programs = [Program::Call, Program::Gate, Program::Proxy];
            let [call, gate, proxy] = programs.map(|it| prober.load(it, attach));
            (call.and_then(|call| Ok([call, gate?, proxy?]))).map_err(unverified)
        };
        if may_use("multi") && has_multi_links(smallest.as_fd()) {
            prober.multi = Some(load_all(Attach::Multi)?);
        } else {
            prober.classic = load_all(Attach::Classic)?.map(Some);
            prober
                .classic(Program::Gate)
                .map_err(|error| refused("uprobes (CONFIG_UPROBE_EVENTS)", error.into()))?;
        }
        Ok(prober)
    }

    /// Tells the threads that wait at a gate that it is worth waiting on.
    pub fn show_progress(&mut self) {
        self.shared.set(shared::ALIVE_AT, clock::monotonic());
    }

    pub fn has_multi_links(&self) -> bool {
        self.multi.is_some()
    }

    fn load(&self, program: Program, attach: Attach) -> Result<OwnedFd> {
        let name = match (program, self.sleepable) {
            (Program::Call, true) => "call",
            (Program::Call, false) => "quick_call",
            (Program::Gate, true) => match self
                .task_work
                .map(|_| self.load_one("task_work_gate", attach, true))
            {
                Some(Ok(gate)) => return Ok(gate),
                _ => "gate",
            },
            (Program::Gate, false) => "open_gate",
            (Program::Proxy, _) => "proxy",
        };
        self.load_one(name, attach, self.sleepable)
    }

    fn load_one(&self, name: &str, attach: Attach, sleepable: bool) -> Result<OwnedFd> {
        let program = self
            .object
            .programs
            .get(name)
            .with_context(|| format!("the embedded probes lack the program {name}"))?;
        let mut function = self
            .object
            .functions
            .get(&program.function_key())
            .context("the embedded probes are damaged")?
            .clone();
        let is_helper = |it: &&mut bpf_insn| it.code == CALL_HELPER && it.src_reg() == 0;
        for call in function.instructions.iter_mut().filter(is_helper) {
            match (call.imm, self.task_work) {
                (COPY_FROM_USER, _) if !sleepable => call.imm = PROBE_READ_USER,
                (SCHEDULE_TASK_WORK, Some(id)) => {
                    call.set_src_reg(KERNEL_FUNCTION);
                    call.imm = id.cast_signed();
                }
                _ => {}
            }
        }
        Ok(sys::load_program(
            &function,
            &program.license,
            self.btf.as_fd(),
            attach,
            sleepable,
        )?)
    }

    pub fn classic(&mut self, program: Program) -> io::Result<Classic> {
        let source = fs::read_to_string(CLASSIC_SOURCE)?
            .trim()
            .parse()
            .map_err(io::Error::other)?;
        let loaded = match self.classic[program as usize].take() {
            Some(loaded) => loaded,
            None => (self.load(program, Attach::Classic)).map_err(io::Error::other)?,
        };
        let program = self.classic[program as usize].insert(loaded).try_clone()?;
        Ok(Classic { program, source })
    }

    /// Adds to `links` those for `sites`. After an error it holds the ones that were made.
    pub fn link(
        &mut self,
        program: Program,
        file: &File,
        sites: &[Site],
        fires: Fires,
        scope: Scope,
        links: &mut Vec<Link>,
    ) -> io::Result<()> {
        // A multi link can be tied only to the main thread.
        if let Some(programs) = self
            .multi
            .as_ref()
            .filter(|_| scope.tid == scope.pid && !sites.is_empty())
        {
            let program = programs[program as usize].as_fd();
            let descriptor = sys::link_multi(program, file.as_fd(), sites, fires, scope.pid)?;
            links.push(Link {
                descriptor,
                attach: Attach::Multi,
            });
            return Ok(());
        }
        if !sites.is_empty() {
            let classic = self.classic(program)?;
            for &site in sites {
                links.push(classic.link(file, site, fires, scope.tid)?);
                self.show_progress();
            }
        }
        Ok(())
    }
}

/// Tries links that cannot succeed, and tells from the errors what the kernel has.
fn has_multi_links(program: BorrowedFd) -> bool {
    let errno = |pid| {
        let folder = File::open("/").ok()?;
        let link = sys::link_multi(program, folder.as_fd(), &[(0, 0)], Fires::AtSite, pid);
        link.err()?.raw_os_error()
    };
    // Only a kernel that knows the link gets as far as finding that the file is a directory. At
    // first a link saw only one thread of its process; the commit that fixed that also began to
    // refuse negative pids.
    errno(std::process::id()) == Some(libc::EBADF) && errno(u32::MAX) == Some(libc::EINVAL)
}
