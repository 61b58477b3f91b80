//! Which of this task's CPUs are near each of its GPUs, read without opening a GPU.

use std::fs;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::{Devices, cpus};

const DRIVER_GPUS: &str = "/proc/driver/nvidia/gpus";

/// The hardware threads of one core.
pub type Core = Vec<usize>;

/// Empty where it is not known for every GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// For each visible device.
    pub near: Vec<Vec<Core>>,
}

struct GpuLocation {
    pci_address: String,
    uuid: String,
}

impl Topology {
    pub fn observe(devices: &Devices) -> Self {
        if devices.visible.is_empty() {
            return Self::default();
        }
        let (gpus, allowed) = (usable_gpus(), cpus::allowed());
        let near = devices.visible.iter().map(|name| {
            let gpu = match name.parse::<usize>() {
                Ok(index) => gpus.get(index),
                Err(_) => gpus.iter().find(|gpu| gpu.uuid.starts_with(name)),
            }?;
            let local = read_list(
                &format!("/sys/bus/pci/devices/{}/local_cpulist", gpu.pci_address),
                &allowed,
            )?;
            let core_of = |&cpu: &usize| {
                let siblings =
                    format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
                read_list(&siblings, &local).unwrap_or(vec![cpu])
            };
            let mut cores: Vec<_> = local.iter().map(core_of).collect();
            cores.sort();
            cores.dedup();
            Some(cores)
        });
        Self { near: near.collect::<Option<_>>().unwrap_or_default() }
    }
}

/// In the order of the bus, which is CUDA's for GPUs of one kind, and without those that a cgroup hides.
fn usable_gpus() -> Vec<GpuLocation> {
    let entries = fs::read_dir(DRIVER_GPUS).into_iter().flatten().flatten();
    let mut gpus: Vec<_> = entries
        .filter_map(|entry| {
            let text = fs::read_to_string(entry.path().join("information")).ok()?;
            let field =
                |name: &str| text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
            let file = Path::new("/dev").join(format!("nvidia{}", field("Device Minor:")?));
            let is_hidden = matches!(
                access(&file, AccessFlags::R_OK),
                Err(Errno::EPERM | Errno::EACCES | Errno::ENOENT)
            );
            let pci_address = entry.file_name().to_str()?.to_lowercase();
            (!is_hidden).then(|| GpuLocation {
                pci_address,
                uuid: field("GPU UUID:").unwrap_or_default().into(),
            })
        })
        .collect();
    gpus.sort_by(|a, b| a.pci_address.cmp(&b.pci_address));
    gpus
}

/// Those of `cpus` that are in a list such as `0-19,40-59`.
fn read_list(path: &str, cpus: &[usize]) -> Option<Vec<usize>> {
    let text = fs::read_to_string(path).ok()?;
    let ranges = text.trim().split(',').map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    });
    let ranges: Vec<_> = ranges.collect::<Option<_>>()?;
    Some(
        cpus.iter().copied().filter(|cpu| ranges.iter().any(|range| range.contains(cpu))).collect(),
    )
}
