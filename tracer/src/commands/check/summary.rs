//! What `check` looked at, in a few lines.

use std::collections::BTreeSet;

use crate::{
    analysis::words::{bytes, counted},
    trace::{
        Family, Record,
        environment::{Allowance, Hardware, Trial},
    },
};

const MAX_NAMED_PORTS: usize = 16;

pub fn lines(records: &[Record]) -> Vec<String> {
    let (mut limits, mut gpus, mut rdma) = (Vec::new(), Vec::new(), Vec::new());
    let (mut has_libcuda, mut ports, mut active, mut working) = (false, 0, 0, Vec::new());
    let (mut has_devices, mut clocked) = (None, BTreeSet::new());
    for record in records {
        match record {
            Record::Allowance(allowance) => {
                limits = of_allowance(allowance);
                has_devices = (allowance.rdma_access.as_ref()).map(|all| !all.is_empty());
            }
            Record::Hardware(hardware) => gpus.splice(..0, of_hardware(hardware)).for_each(drop),
            Record::Library(library) => {
                let version = library
                    .version
                    .as_deref()
                    .unwrap_or("of an unknown version");
                if library.family == Family::Cuda {
                    has_libcuda = true;
                    gpus.push(format!("libcuda {version}"));
                } else {
                    rdma.push(format!("libibverbs {version}"));
                }
            }
            Record::Gpu(gpu) => clocked.extend(gpu.clock_reasons.as_ref().map(|_| gpu.index)),
            Record::Port(port) => {
                ports += 1;
                active += u64::from(port.state.as_deref() == Some("ACTIVE"));
            }
            Record::Trial(Trial {
                failed_call: None,
                device,
                port,
                ..
            }) => match device.as_ref().zip(*port) {
                Some((device, port)) => working.push(format!("{device}:{port}")),
                None => gpus.push("CUDA starts".into()),
            },
            _ => {}
        }
    }
    if !clocked.is_empty() {
        gpus.push(format!(
            "the clocks of {}",
            counted(clocked.len() as u64, "GPU")
        ));
    }
    if !has_libcuda {
        gpus.push("no libcuda loaded".into());
    }
    if ports > 0 {
        rdma.push(format!("{active} of {} active", counted(ports, "port")));
    } else if has_devices == Some(false) {
        rdma.push("no device".into());
    }
    match working.len() {
        0 => {}
        1..=MAX_NAMED_PORTS => rdma.push(format!(
            "a loopback connection works on {}",
            working.join(" and ")
        )),
        many => rdma.push(format!("a loopback connection works on {many} ports")),
    }
    [("limits", limits), ("GPUs", gpus), ("RDMA", rdma)]
        .into_iter()
        .filter(|(_, found)| !found.is_empty())
        .map(|(topic, found)| format!("checked {topic}: {}", found.join(", ")))
        .collect()
}

fn of_allowance(it: &Allowance) -> Vec<String> {
    let or_unlimited = |amount: Option<String>| amount.unwrap_or_else(|| "unlimited".into());
    let is_exempt = it.cap_ipc_lock == Some(true) && it.initial_user_namespace == Some(true);
    let memlock = (it.memlock.as_ref()).map(|limit| limit.soft.filter(|_| !is_exempt).map(bytes));
    let files = (it.open_files.as_ref()).map(|limit| limit.soft.map(|count| count.to_string()));
    let settings = it
        .nccl_conf
        .as_ref()
        .filter(|settings| !settings.is_empty());
    [
        memlock.map(|size| format!("locked memory {}", or_unlimited(size))),
        files.map(|count| format!("open files {}", or_unlimited(count))),
        (it.shared_memory).map(|space| format!("{} free in /dev/shm", bytes(space.free_bytes))),
        settings.map(|all| format!("{} from nccl.conf", counted(all.len() as u64, "setting"))),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn of_hardware(it: &Hardware) -> Vec<String> {
    [
        (it.gpus.as_ref()).map(|gpus| format!("{} on the PCI bus", gpus.len())),
        (it.gpu_driver_version.as_ref()).map(|version| format!("kernel driver {version}")),
        (it.peer_memory == Some(true)).then(|| "peer memory".into()),
        (it.fabric_manager_running == Some(true)).then(|| "the fabric manager runs".into()),
    ]
    .into_iter()
    .flatten()
    .collect()
}
