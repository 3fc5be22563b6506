//! The child's side: the only code that calls NVML. A new reading is a field of `Gpu`, filled in by `read`.

use std::{
    io::{self, Write},
    sync::mpsc,
    thread,
};

use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{Clock, TemperatureSensor},
    error::NvmlError,
};
use serde::{Deserialize, Serialize};

use crate::trace::samples::{ClockReason, Gpu};

const MAX_GPUS: u32 = 64;
const REASONS: [(ThrottleReasons, ClockReason); 7] = [
    (ThrottleReasons::GPU_IDLE, ClockReason::GpuIdle),
    (
        ThrottleReasons::APPLICATIONS_CLOCKS_SETTING,
        ClockReason::ApplicationsClocksSetting,
    ),
    (ThrottleReasons::SW_POWER_CAP, ClockReason::SwPowerCap),
    (
        ThrottleReasons::SW_THERMAL_SLOWDOWN,
        ClockReason::SwThermalSlowdown,
    ),
    (ThrottleReasons::HW_SLOWDOWN, ClockReason::HwSlowdown),
    (
        ThrottleReasons::HW_THERMAL_SLOWDOWN,
        ClockReason::HwThermalSlowdown,
    ),
    (
        ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
        ClockReason::HwPowerBrakeSlowdown,
    ),
];

/// A line to the child: whose GPUs it is to read.
#[derive(Serialize, Deserialize)]
pub enum Subject {
    /// Those on which each of these has a context.
    Processes(Vec<u32>),
    /// All, in the name of this process.
    Host(u32),
}

/// The line that answers it.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With what kept any GPU from being read.
    Read(Vec<Gpu>, Option<String>),
    NoLibrary,
    NotStarted(String),
}

/// Answers each line of its input, and ends with that, even while NVML hangs.
pub fn serve() {
    // SAFETY: nothing here owns such a descriptor. Whoever waits for the end of a pipe that ibtrace
    // inherited must not wait for a child that is stuck in the driver.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let (sender, requests) = mpsc::channel();
    let listen = move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = serde_json::from_str(&line).map(|subject: Subject| sender.send(subject));
        }
        // SAFETY: it only ends the process. `exit` would run the library's handlers, which may hang.
        unsafe { libc::_exit(0) }
    };
    if thread::Builder::new().spawn(listen).is_err() {
        return;
    }
    let nvml = Nvml::init();
    for subject in requests {
        let answer = match &nvml {
            Ok(nvml) => answer(nvml, &subject),
            Err(NvmlError::LibloadingError(_)) => Answer::NoLibrary,
            Err(error) => Answer::NotStarted(error.to_string()),
        };
        // The library may have left a line of its own unfinished.
        let _ = serde_json::to_string(&answer).map(|line| writeln!(io::stdout(), "\n{line}"));
    }
}

fn answer(nvml: &Nvml, subject: &Subject) -> Answer {
    let count = match nvml.device_count() {
        Ok(count) => count.min(MAX_GPUS),
        Err(error) => return Answer::NotStarted(error.to_string()),
    };
    let (mut gpus, mut trouble) = (Vec::new(), None);
    for index in 0..count {
        match records(nvml, index, subject) {
            Ok(found) => gpus.extend(found),
            Err(error) => trouble = Some(format!("GPU {index}: {error}")),
        }
    }
    Answer::Read(gpus, trouble)
}

fn records(nvml: &Nvml, index: u32, subject: &Subject) -> Result<Vec<Gpu>, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let users = match subject {
        Subject::Host(pid) => vec![*pid],
        Subject::Processes(pids) => {
            let running = device.running_compute_processes()?;
            let is_running = |pid: &u32| running.iter().any(|it| it.pid == *pid);
            pids.iter().copied().filter(is_running).collect()
        }
    };
    if users.is_empty() {
        return Ok(Vec::new());
    }
    let gpu = read(&device)?;
    Ok(Vec::from_iter(users.into_iter().map(|pid| Gpu {
        pid,
        index,
        ..gpu.clone()
    })))
}

/// What a GPU does not support stays unknown.
fn read(device: &Device) -> Result<Gpu, NvmlError> {
    let pci = device.pci_info()?;
    let reasons = |set: ThrottleReasons| {
        let found = REASONS.iter().filter(|(bit, _)| set.contains(*bit));
        found.map(|(_, reason)| *reason).collect()
    };
    let watts = |milliwatts: u32| milliwatts / 1000;
    Ok(Gpu {
        bus: format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device),
        utilization_percent: device.utilization_rates().ok().map(|it| it.gpu),
        clock_mhz: device.clock_info(Clock::SM).ok(),
        max_clock_mhz: device.max_clock_info(Clock::SM).ok(),
        temperature_celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        power_limit_watts: device.enforced_power_limit().ok().map(watts),
        default_power_limit_watts: device.power_management_limit_default().ok().map(watts),
        clock_reasons: device.current_throttle_reasons().ok().map(reasons),
        ..Gpu::default()
    })
}
