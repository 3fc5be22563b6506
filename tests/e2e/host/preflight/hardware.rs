//! `check` on a PCI tree that stands in for a host with two GPUs.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Result, ensure};
use serde_json::json;
use support::{Scratch, Test};

use super::{
    Checked, cause,
    check::{DRIVER, driver},
    first,
};

const VERSION: &str = "550.54.15";
/// What the kernel sets for an IOMMU, and source validation alone.
const REDIRECTING: u16 = 0x1d;
const VALIDATING: u16 = 0x01;

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("acs_redirects", DRIVER, |scratch| {
            let checked = two_gpus(scratch, REDIRECTING, 4096, "DMA-FQ")?;
            let bridges = json!([{"address": "0000:00:01.0", "acs_control": REDIRECTING}]);
            assert_eq!(
                first(&checked.trace, "hardware")?["gpus"][0]["bridges"],
                bridges
            );
            let finding = cause(&checked.report, "pcie-acs-iommu")?;
            assert_ne!(finding["confidence"], "proven");
            ensure!(
                checked.report.text.contains("0000:00:02.0"),
                "{}",
                checked.report.text
            );
            Ok(())
        }),
        Test::new("source_validation_alone", DRIVER, |scratch| {
            let checked = two_gpus(scratch, VALIDATING, 4096, "identity")?;
            assert!(checked.has_note("2 on the PCI bus") && !checked.has_gap("ACS"));
            checked.report.expect_verdict("healthy")
        }),
        Test::new("narrow_link", DRIVER, |scratch| {
            let setup = pci_tree(scratch, VALIDATING, 4096, "identity")?;
            for (n, width) in [(1, "16"), (2, "4")] {
                let above = scratch.path(&format!("pci0000:00/0000:00:0{n}.0"));
                for end in [above.join(format!("0000:0{n}:00.0")), above] {
                    fs::write(end.join("current_link_width"), format!("{width}\n"))?;
                    fs::write(end.join("max_link_width"), "16\n")?;
                    fs::write(end.join("current_link_speed"), "2.5 GT/s PCIe\n")?;
                    fs::write(end.join("max_link_speed"), "16.0 GT/s PCIe\n")?;
                }
            }
            let checked = with_driver(scratch, &setup)?;
            let link = json!({"width": 4, "max_width": 16, "speed": 2500, "max_speed": 16000});
            assert_eq!(first(&checked.trace, "hardware")?["gpus"][1]["link"], link);
            let finding = cause(&checked.report, "link-degraded")?;
            let narrow = "the PCIe link of the GPU at 0000:02:00.0 runs at x4 instead of x16";
            assert_eq!(
                (&finding["cause"], &finding["action"]),
                (&json!(narrow), &json!("drain"))
            );
            Ok(())
        }),
        Test::new("acs_is_unknown_without_root", DRIVER, |scratch| {
            let checked = two_gpus(scratch, REDIRECTING, 64, "identity")?;
            assert!(
                checked.has_gap("ACS settings of the PCI bridges could not be read; run `sudo")
            );
            ensure!(
                checked.report.findings().is_empty(),
                "{}",
                checked.report.text
            );
            Ok(())
        }),
    ]
}

/// Commands that make this version of the kernel driver seem loaded, in a mount namespace.
pub fn kernel_driver(version: &str) -> String {
    format!(
        "mount -t tmpfs none /sys/module; mkdir /sys/module/nvidia
        echo {version} >/sys/module/nvidia/version; mount -t tmpfs none /proc/driver\n"
    )
}

fn two_gpus(scratch: &Scratch, control: u16, readable: usize, iommu: &str) -> Result<Checked> {
    with_driver(scratch, &pci_tree(scratch, control, readable, iommu)?)
}

fn with_driver(scratch: &Scratch, tree: &str) -> Result<Checked> {
    driver(scratch, "driver", VERSION)?;
    let setup = format!(
        "{}{tree}\nexport LD_LIBRARY_PATH=$PWD/driver STANDIN_GPUS=2",
        kernel_driver(VERSION)
    );
    Checked::after(scratch, &setup)
}

pub fn two_gpus_behind_acs(scratch: &Scratch) -> Result<String> {
    pci_tree(scratch, REDIRECTING, 4096, "DMA-FQ")
}

/// Commands that show two GPUs in a mount namespace. Each is behind a root port, of whose
/// configuration space `readable` bytes can be read.
fn pci_tree(scratch: &Scratch, control: u16, readable: usize, iommu: &str) -> Result<String> {
    let mut config = vec![0; 4096];
    config[0x100..0x104].copy_from_slice(&0x0001_000d_u32.to_le_bytes());
    config[0x106..0x108].copy_from_slice(&control.to_le_bytes());
    fs::create_dir(scratch.path("bus"))?;
    for n in 1..=2 {
        let (port, gpu) = (format!("0000:00:0{n}.0"), format!("0000:0{n}:00.0"));
        let above = scratch.path("pci0000:00").join(port);
        let own = above.join(&gpu);
        fs::create_dir_all(own.join("iommu_group"))?;
        fs::write(above.join("config"), &config[..readable])?;
        for (name, text) in [
            ("vendor", "0x10de"),
            ("class", "0x030000"),
            ("iommu_group/type", iommu),
        ] {
            fs::write(own.join(name), format!("{text}\n"))?;
        }
        symlink(own, scratch.path("bus").join(gpu))?;
    }
    // The tests may run in a virtual machine, where ACS is needed.
    let commands =
        "mount -t tmpfs none /sys/bus; mkdir /sys/bus/pci; ln -s \"$PWD/bus\" /sys/bus/pci/devices
        echo 'flags : fpu' >cpuinfo; mount --bind cpuinfo /proc/cpuinfo";
    Ok(commands.into())
}
