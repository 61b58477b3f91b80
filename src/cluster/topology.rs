//! Which of this task's CPUs are near each of its GPUs, read without opening a GPU.

use std::fs;
use std::path::Path;

use ddpl_shared::system::procfs;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::{Devices, cpus};

const NVIDIA_GPUS: &str = "/proc/driver/nvidia/gpus";
const AMD_NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

/// The hardware threads of one core.
pub type Core = Vec<usize>;

/// It is empty where it is not known for every GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    /// Each visible device has a list.
    pub near: Vec<Vec<Core>>,
}

struct GpuLocation {
    /// Its device's, in sysfs.
    directory: String,
    uuid: String,
}

impl Topology {
    pub fn observe(devices: &Devices) -> Self {
        if devices.visible.is_empty() {
            return Self::default();
        }
        let gpus = if devices.is_rocm { usable_amd_gpus() } else { usable_nvidia_gpus() };
        let allowed = cpus::allowed();
        let near = devices.visible.iter().map(|name| {
            let gpu = match name.parse::<usize>() {
                Ok(index) => gpus.get(index),
                Err(_) => gpus.iter().find(|gpu| gpu.uuid.starts_with(name)),
            }?;
            let local = read_list(&format!("{}/local_cpulist", gpu.directory), &allowed)?;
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

/// They come in the bus's order, which is CUDA's for GPUs of one kind. A cgroup may hide some.
fn usable_nvidia_gpus() -> Vec<GpuLocation> {
    let entries = fs::read_dir(NVIDIA_GPUS).into_iter().flatten().flatten();
    let mut gpus: Vec<_> = entries
        .filter_map(|entry| {
            let text = fs::read_to_string(entry.path().join("information")).ok()?;
            let field =
                |name: &str| text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
            let is_hidden = is_hidden(&format!("/dev/nvidia{}", field("Device Minor:")?));
            let pci_address = entry.file_name().to_str()?.to_lowercase();
            (!is_hidden).then(|| GpuLocation {
                directory: format!("/sys/bus/pci/devices/{pci_address}"),
                uuid: field("GPU UUID:").unwrap_or_default().into(),
            })
        })
        .collect();
    gpus.sort_by(|a, b| a.directory.cmp(&b.directory));
    gpus
}

/// They come in the order of the driver's nodes, which is ROCm's and need not be the bus's.
fn usable_amd_gpus() -> Vec<GpuLocation> {
    let nodes =
        (0..).map(|node| format!("{AMD_NODES}/{node}")).take_while(|node| Path::new(node).exists());
    let gpus = nodes.filter_map(|node| {
        // A cgroup that hides the GPU refuses this too.
        let properties = fs::read_to_string(format!("{node}/properties")).ok()?;
        let number = |name| procfs::number_after(&properties, name).filter(|&value| value > 0);
        // A CPU is a node too.
        let minor = number("simd_count ").and(number("drm_render_minor "))?;
        // The partitions of one GPU differ in the function, and only the first is on the bus.
        let (domain, place) = (number("domain ").unwrap_or(0), number("location_id ")?);
        let directory = format!(
            "/sys/bus/pci/devices/{domain:04x}:{:02x}:{:02x}.0",
            place >> 8 & 0xff,
            place >> 3 & 0x1f
        );
        let uuid = format!("GPU-{:016x}", number("unique_id ").unwrap_or(0));
        (!is_hidden(&format!("/dev/dri/renderD{minor}"))).then_some(GpuLocation { directory, uuid })
    });
    gpus.collect()
}

fn is_hidden(device: &str) -> bool {
    matches!(access(device, AccessFlags::R_OK), Err(Errno::EPERM | Errno::EACCES | Errno::ENOENT))
}

/// Returns those of `cpus` that are in a list such as `0-19,40-59`.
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
