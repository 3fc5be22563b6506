//! A process's environment as it sees it.
//!
//! A [`View`] is taken at once, from the kernel alone, and stays good after the process has gone.
//! What lies in files is read through it afterwards, on threads that may be left behind.

mod access;
pub(crate) mod groups;
pub(super) mod identity;

pub(super) mod nccl_conf;
mod root;
mod variables;

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use groups::Groups;
use identity::Identity;
use libc::{RLIMIT_MEMLOCK, RLIMIT_NOFILE};

pub(crate) use root::{Root, known, names_in, path_of};
pub(crate) use variables::Variables;

use super::{
    clock,
    limits::{self, Limits},
    process::{self, CAP_IPC_LOCK, Status},
    rdma::Sysfs,
    read_text,
    timeout::TimeoutBackoff,
};
use crate::trace::environment::{Allowance, Launcher};

/// The kernel gives its first namespaces fixed inodes.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
const FIRST_CGROUP_NAMESPACE: u64 = 0xefff_fffb;
const MAX_COUNTED_DESCRIPTORS: usize = 70_000;

pub struct View {
    /// What can change from one moment to the next.
    moment: Allowance,
    parent: u32,
    identity: Identity,
    /// Its user, as its own /etc/passwd numbers it.
    inner_uid: Option<u32>,
    groups: Groups,
    pub variables: Variables,
    folder: PathBuf,
    root: Root,
    /// Without this, the mounts below its root would go when it does.
    _mounts: File,
    pub network: Arc<File>,
}

fn namespace(process: &str, kind: &str) -> Option<u64> {
    Some(
        fs::metadata(format!("/proc/{process}/ns/{kind}"))
            .ok()?
            .ino(),
    )
}

fn count_descriptors(tid: u32) -> Option<u64> {
    let folder = format!("/proc/{tid}/fd");
    // Newer kernels give the count as the folder's size.
    let size = fs::metadata(&folder).ok()?.len();
    if size > 0 {
        return Some(size);
    }
    let count = (fs::read_dir(folder).ok()?.take(MAX_COUNTED_DESCRIPTORS)).count();
    (count < MAX_COUNTED_DESCRIPTORS).then_some(count as u64)
}

impl View {
    /// Through the thread `tid`. `None` if that is gone, or goes meanwhile.
    pub fn take(pid: u32, tid: u32) -> Option<Self> {
        Self::take_with(pid, tid, Variables::of(tid))
    }

    /// Likewise, but it waits for no lock that the process holds.
    pub(crate) fn take_with(pid: u32, tid: u32, variables: Variables) -> Option<Self> {
        let at = |name: &str| PathBuf::from(format!("/proc/{tid}/{name}"));
        let text = |name| read_text(at(name)).unwrap_or_default();
        let time = clock::now();
        let (mounts, network) = (File::open(at("ns/mnt")), File::open(at("ns/net")));
        let root = Root::at(&at("root")).ok()?;
        let status = (Status::of(tid).ok()).filter(|status| status.number("Tgid") == Some(pid))?;
        let (limits, groups) = (Limits::of(tid), Groups(text("cgroup")));
        let (uid, users) = (status.number("Uid"), namespace(&tid.to_string(), "user"));
        let sees_all = namespace("self", "cgroup").is_none_or(|own| own == FIRST_CGROUP_NAMESPACE);
        let moment = Allowance {
            time,
            pid,
            uid,
            memlock: limits.get(RLIMIT_MEMLOCK),
            pinned_bytes: (status.text("VmPin").strip_suffix(" kB"))
                .and_then(|size| size.parse::<u64>().ok()?.checked_mul(1024)),
            cap_ipc_lock: status.has_capability(CAP_IPC_LOCK),
            initial_user_namespace: users.map(|users| users == FIRST_USER_NAMESPACE),
            open_files: limits.get(RLIMIT_NOFILE),
            open_descriptors: count_descriptors(tid),
            service: groups.service().map(String::from),
            cgroup: groups.main().map(String::from),
            rdma_quotas: groups.rdma_quotas(Path::new(super::cgroup::MOUNT), sees_all),
            shared_memory: root.shared_memory_now(tid),
            ..Allowance::default()
        };
        let view = Self {
            moment,
            parent: status.number("PPid")?,
            identity: Identity::of(&status)?,
            inner_uid: if users == namespace("self", "user") {
                uid
            } else {
                identity::inner_uid(&text("uid_map"), uid?)
            },
            groups,
            variables,
            folder: fs::read_link(at("cwd")).unwrap_or_default(),
            root,
            _mounts: mounts.ok()?,
            network: Arc::new(network.ok()?),
        };
        // A process gives up its memory before its descriptors and devices.
        let still_whole = !Status::of(tid).ok()?.text("VmSize").is_empty();
        still_whole.then_some(view)
    }

    /// Its mount of sysfs. This may block.
    fn sysfs(&self) -> Option<Sysfs> {
        Sysfs::at(&path_of(&self.root.0).join("sys"))
    }

    /// Adds what its root file system says. `loaded` is the libibverbs that it has mapped.
    fn with_files(&self, mut allowance: Allowance, loaded: Option<PathBuf>) -> Option<Allowance> {
        let mounts = [self.sysfs(), Sysfs::of(std::process::id())];
        let mounts: Vec<_> = mounts.into_iter().flatten().collect();
        self.identity.assume()?;
        let root = &self.root;
        let marked = ["/.dockerenv", "/run/.containerenv"].map(|mark| root.has(mark));
        allowance.launcher = self.launcher(marked.contains(&Some(true)));
        allowance.has_gpu_nodes = root.has("/dev/nvidiactl");
        // A later reading would pass for one of the moment.
        if allowance.shared_memory.is_none() && process::live_thread(allowance.pid, None).is_some()
        {
            allowance.shared_memory = root.shared_memory();
        }
        let folder = match loaded {
            Some(library) => Some(library.parent().map(PathBuf::from)),
            None => access::verbs_folder(root, self.variables.get("LD_LIBRARY_PATH").unwrap_or("")),
        };
        allowance.has_libibverbs = folder.as_ref().map(Option::is_some);
        let (folder, named) = (folder.flatten(), self.variables.get("RDMAV_DRIVERS"));
        allowance.rdma_access = access::devices(root, &mounts, |provider| {
            access::has_provider(root, folder.as_ref()?, provider, named.unwrap_or(""))
        });
        for device in allowance.rdma_access.iter_mut().flatten() {
            (device.node_permitted)
                .take_if(|permitted| !*permitted && self.identity.overrides_modes);
        }
        Some(allowance)
    }

    fn launcher(&self, marked: bool) -> Option<Launcher> {
        (self.groups).launcher(|name| self.variables.get(name).is_some(), marked)
    }

    fn nccl_user_file(&self) -> Option<String> {
        match self.variables.get("NCCL_CONF_FILE") {
            Some(file) => Some(self.folder.join(file).to_string_lossy().into_owned()),
            None => nccl_conf::user_file(&self.root, self.inner_uid, self.variables.get("HOME")),
        }
    }
}

/// Completes views into records. A home is often on another server than the root, so each has its own wait.
pub struct Reader {
    root: TimeoutBackoff,
    home: TimeoutBackoff,
}

impl Reader {
    pub fn new(limit: Duration) -> Self {
        Self {
            root: TimeoutBackoff::new(limit),
            home: TimeoutBackoff::new(limit),
        }
    }

    /// `libibverbs` is the one that the process has mapped.
    pub fn allowance(&mut self, view: &Arc<View>, libibverbs: Option<PathBuf>) -> Allowance {
        let mut allowance = view.moment.clone();
        allowance.launcher = view.launcher(false);
        let lineage = limits::lineage(view.parent);
        for (limit, resource) in [
            (&mut allowance.memlock, RLIMIT_MEMLOCK),
            (&mut allowance.open_files, RLIMIT_NOFILE),
        ] {
            if let Some(limit) = limit {
                limit.inherited_from = limits::source(limit, resource, &lineage);
            }
        }
        let (seen, so_far) = (view.clone(), allowance.clone());
        let complete = (self.root).wait_for(move || seen.with_files(so_far, libibverbs));
        let Some(mut allowance) = complete.flatten() else {
            return allowance;
        };
        let seen = view.clone();
        let settings = self.home.wait_for(move || {
            seen.identity.assume()?;
            nccl_conf::read(&seen.root, seen.nccl_user_file().as_deref())
        });
        allowance.nccl_conf = settings.flatten();
        allowance
    }

    pub(crate) fn sysfs(&mut self, view: &Arc<View>) -> Option<Sysfs> {
        let view = view.clone();
        self.root.wait_for(move || view.sysfs())?
    }
}
