//! What a process's control groups say: who started it, and how much of an RDMA device it may use.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::trace::environment::{Launcher, RdmaQuota};

const MAX_QUOTAS: usize = 256;
/// Services whose children are people's sessions, with limits that are not the service's.
const LOGINS: [&str; 4] = ["ssh", "getty", "user@", "cron"];

/// The text of /proc/PID/cgroup.
#[derive(Default)]
pub struct Groups(pub String);

impl Groups {
    /// The path in the hierarchy that has `controller`; that of version 2 has an empty name.
    fn path(&self, controller: &str) -> Option<&str> {
        self.0.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (controllers.split(',').any(|name| name == controller)).then_some(path)
        })
    }

    pub fn main(&self) -> Option<&str> {
        self.path("name=systemd").or_else(|| self.path(""))
    }

    pub fn service(&self) -> Option<&str> {
        let is_unit = |part: &&str| part.ends_with(".service") || part.ends_with(".scope");
        (self.main()?.rsplit('/').find(is_unit)).filter(|unit| {
            unit.ends_with(".service") && !LOGINS.iter().any(|login| unit.starts_with(login))
        })
    }

    /// `is_set` tells of its variables. A container with a cgroup namespace shows only by `marked`.
    pub fn launcher(&self, is_set: impl Fn(&str) -> bool, marked: bool) -> Option<Launcher> {
        let has = |marks: &[&str]| marks.iter().any(|mark| self.0.contains(mark));
        Some(
            if is_set("SLURM_JOB_ID") || has(&["slurmstepd", "/slurm/"]) {
                Launcher::Slurm
            } else if is_set("KUBERNETES_SERVICE_HOST") || has(&["kubepods"]) {
                Launcher::Kubernetes
            } else if marked || has(&["/docker/", "/docker-", "/libpod-"]) {
                Launcher::Docker
            } else if self.service().is_some() {
                Launcher::Systemd
            } else {
                self.main().map(|_| Launcher::Shell)?
            },
        )
    }

    /// The top of the hierarchy under `mount` that has `controller`, and its own group there.
    fn folders(&self, mount: &Path, controller: &str) -> Option<(PathBuf, PathBuf)> {
        let (top, path) = match self.path(controller) {
            Some(path) => (mount.join(controller), path),
            None if mount.join("unified").is_dir() => (mount.join("unified"), self.path("")?),
            None => (mount.into(), self.path("")?),
        };
        if path.split('/').any(|part| part == "..") {
            return None;
        }
        let own = top.join(path.trim_start_matches('/'));
        Some((top, own))
    }

    /// For how long CPU quotas have throttled its group and those above it.
    pub fn throttled_ns(&self, mount: &Path) -> Option<u64> {
        let (top, own) = self.folders(mount, "cpu")?;
        let folders = own.ancestors().take_while(|up| up.starts_with(&top));
        let times = folders.filter_map(|folder| {
            let stat = fs::read_to_string(folder.join("cpu.stat")).ok()?;
            stat.lines().find_map(|line| match line.split_once(' ')? {
                ("throttled_usec", micros) => micros.parse::<u64>().ok()?.checked_mul(1000),
                ("throttled_time", nanos) => nanos.parse().ok(),
                _ => None,
            })
        });
        times.reduce(u64::saturating_add)
    }

    /// From the hierarchies under `mount`. With `sees_all` false, there are groups above its top.
    pub fn rdma_quotas(&self, mount: &Path, sees_all: bool) -> Option<Vec<RdmaQuota>> {
        let (top, own) = self.folders(mount, "rdma")?;
        let mut quotas = Vec::new();
        for folder in own.ancestors().take_while(|up| up.starts_with(&top)) {
            let limits = super::known(fs::read_to_string(folder.join("rdma.max")))?;
            if amounts(&limits).next().is_none() {
                continue;
            }
            let used = fs::read_to_string(folder.join("rdma.current")).unwrap_or_default();
            quotas.extend(
                amounts(&limits).map(|(key @ (device, resource), max)| RdmaQuota {
                    cgroup: folder.to_string_lossy().trim_end_matches('/').into(),
                    device: device.into(),
                    resource: resource.into(),
                    max,
                    current: amounts(&used).find_map(|(of, amount)| (of == key).then_some(amount)),
                }),
            );
        }
        quotas.truncate(MAX_QUOTAS);
        (!quotas.is_empty() || (sees_all && own.join("cgroup.procs").exists())).then_some(quotas)
    }
}

/// The numbers in lines such as `mlx5_0 hca_handle=2 hca_object=max`.
fn amounts(text: &str) -> impl Iterator<Item = ((&str, &str), u64)> {
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    lines.flat_map(|(device, pairs)| {
        pairs.split_whitespace().filter_map(move |pair| {
            let (resource, amount) = pair.split_once('=')?;
            Some(((device, resource), amount.parse().ok()?))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::Tree;

    fn at(path: &str) -> Groups {
        Groups(format!("0::{path}\n"))
    }

    #[test]
    fn launchers() {
        use Launcher::{Docker, Kubernetes, Shell, Slurm, Systemd};
        for (path, expected) in [
            ("/user.slice/user-7.slice/session-2.scope", Shell),
            ("/user.slice/user@7.service/app.slice/tmux.scope", Shell),
            ("/system.slice/sshd.service", Shell),
            ("/system.slice/train.service/workers", Systemd),
            ("/system.slice/slurmstepd.scope/job_4/step_0", Slurm),
            ("/system.slice/docker-0a1b.scope", Docker),
            ("/kubepods.slice/docker-0a1b.scope", Kubernetes),
        ] {
            assert_eq!(
                at(path).launcher(|_| false, false),
                Some(expected),
                "{path}"
            );
        }
        assert_eq!(at("/").launcher(|_| false, true), Some(Docker));
        assert_eq!(Groups::default().launcher(|_| false, false), None);
    }

    #[test]
    fn quotas_are_found_above_and_are_unknown_out_of_sight() {
        let tree = Tree::with(&[
            ("job/rdma.max", "mlx5_0 hca_handle=max hca_object=8 \n"),
            ("job/rdma.current", "mlx5_0 hca_handle=1 hca_object=7 \n"),
            ("job/step/cgroup.procs", ""),
            ("free/cgroup.procs", ""),
            ("rdma/old/rdma.max", "mlx5_1 hca_handle=2 hca_object=max\n"),
        ]);
        let quotas = |groups: Groups, sees_all| groups.rdma_quotas(tree.path(), sees_all);
        let [quota] = &quotas(at("/job/step"), true).unwrap()[..] else {
            panic!()
        };
        assert!(quota.cgroup.ends_with("/job") && quota.resource == "hca_object");
        assert_eq!((quota.max, quota.current), (8, Some(7)));
        let old = quotas(Groups("4:rdma:/old\n0::/free\n".into()), true).unwrap();
        assert_eq!((old[0].max, old[0].current), (2, None));
        assert_eq!(quotas(at("/free"), true), Some(Vec::new()));
        assert_eq!(quotas(at("/free"), false), None);
        assert_eq!(quotas(at("/gone"), true), None);
        assert_eq!(quotas(at("/../free"), true), None);
    }
}
