//! The GPUs that this task may use. The launcher never computes on one.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ddpl_shared::system::subprocess;
use serde::{Deserialize, Serialize};

use super::ProcessEnv;

const MAX_ON_NODE: usize = 1024;
/// Without persistence mode the driver takes seconds to start each GPU.
const CUDA_TIMEOUT: Duration = Duration::from_secs(60);
/// The last is WSL's.
const SIGNS_OF_CUDA: [&str; 3] = ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"];
const SIGN_OF_ROCM: &str = "/dev/kfd";
pub(super) const COUNTED_BY_CUDA: &str = "the CUDA driver";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const ORDINAL: &str = "GPU_DEVICE_ORDINAL";

/// How many GPUs the machine has and who says so, if anyone does.
pub type CountGpus = fn() -> Option<(usize, &'static str)>;

/// Whose rules the variables follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Cuda,
    Rocm,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Devices {
    /// The machine's indices, or `GPU-...` and `MIG-...` ids.
    pub visible: Vec<String>,
    /// The same as `CUDA_VISIBLE_DEVICES` would name them, which under ROCm counts within its own list.
    pub selectors: Vec<String>,
    pub is_rocm: bool,
    /// How many all the node's tasks have between them, where that is known.
    pub on_node: Option<usize>,
}

impl Runtime {
    /// Returns nothing if the machine has both drivers, or neither.
    pub(super) fn observe() -> Option<Self> {
        match (has_cuda(), Path::new(SIGN_OF_ROCM).exists()) {
            (true, false) => Some(Self::Cuda),
            (false, true) => Some(Self::Rocm),
            _ => None,
        }
    }

    /// Slurm gives every vendor's variable the same list, and a user may then narrow CUDA's.
    fn guess(process_env: &ProcessEnv) -> Self {
        let [cuda, rocr] = [CUDA, ROCR].map(|name| process_env.get(name).map(parse_list));
        let is_cudas = cuda
            .is_some_and(|cuda| rocr.is_none_or(|all| cuda.iter().all(|gpu| all.contains(gpu))));
        if is_cudas && process_env.get(HIP).is_none() { Self::Cuda } else { Self::Rocm }
    }
}

fn has_cuda() -> bool {
    SIGNS_OF_CUDA.iter().any(|path| Path::new(path).exists())
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|index| index.to_string()).collect()
}

/// The devices and their selectors, and the variable that has the last word.
fn listed(process_env: &ProcessEnv) -> Option<(Vec<String>, Vec<String>, &'static str)> {
    let list = |name| Some((parse_list(process_env.get(name)?), name));
    if process_env.runtime.unwrap_or_else(|| Runtime::guess(process_env)) == Runtime::Cuda {
        return list(CUDA).map(|(all, name)| (all.clone(), all, name));
    }
    // Slurm's copy of the outer list is for OpenCL, and does not hide devices from HIP.
    let ordinal = list(ORDINAL).filter(|_| process_env.get(ORDINAL) != process_env.get(ROCR));
    match (list(ROCR), list(HIP).or(list(CUDA)).or(ordinal)) {
        (None, inner) => inner.map(|(all, name)| (all.clone(), all, name)),
        (Some((outer, name)), None) => Some((outer.clone(), numbered(outer.len()), name)),
        (Some((outer, _)), Some((inner, name))) => {
            let found = inner.into_iter().map_while(|selector| match selector.parse::<usize>() {
                Ok(index) => Some((outer.get(index)?.clone(), selector)),
                Err(_) => Some((selector.clone(), selector)),
            });
            let (visible, selectors) = found.unzip();
            Some((visible, selectors, name))
        }
    }
}

impl Devices {
    /// Also says where the list came from.
    pub(super) fn read(process_env: &ProcessEnv, in_job: bool) -> (Self, Option<&'static str>) {
        let on_node = process_env
            .get("SLURM_GPUS_ON_NODE")
            .and_then(|count| count.parse().ok())
            .filter(|&count| in_job && count <= MAX_ON_NODE);
        let is_rocm = process_env.runtime == Some(Runtime::Rocm);
        if let Some((visible, selectors, name)) = listed(process_env) {
            return (Self { visible, selectors, is_rocm, on_node }, Some(name));
        }
        let (count, source) = match on_node {
            // `--gpu-bind=none` unsets the list.
            Some(count) => Some((count, "SLURM_GPUS_ON_NODE")),
            // A job that asked for no GPU must leave the node's alone.
            None if in_job => None,
            None => process_env.count_gpus.and_then(|count| count()),
        }
        .unzip();
        let visible = numbered(count.unwrap_or(0));
        (Self { selectors: visible.clone(), visible, is_rocm, on_node }, source)
    }

    pub(super) fn warning(&self, process_env: &ProcessEnv, source: &str) -> Option<String> {
        if source == COUNTED_BY_CUDA && self.visible.is_empty() {
            let warning = "this machine has NVIDIA's driver, but CUDA finds no GPU; see nvidia-smi";
            return Some(warning.into());
        }
        let (inner, outer) = (process_env.get(source)?, process_env.get(ROCR)?);
        (self.visible.len() < parse_list(inner).len()).then(|| {
            format!(
                "ROCm reads {source}={inner:.100} as places in {ROCR}={outer:.100}, which leaves {} GPU(s)\n  \
                 help: unset {source}",
                self.visible.len()
            )
        })
    }

    /// The variables that leave a worker only that one of the visible devices.
    pub fn only(&self, index: usize) -> impl Iterator<Item = (&'static str, &str)> {
        let overriding = Some(HIP).filter(|name| std::env::var_os(name).is_some());
        [CUDA].into_iter().chain(overriding).map(move |name| (name, &*self.selectors[index]))
    }

    /// Returns whether the task sees only a part of the step's GPUs on its node.
    pub fn is_bound(&self) -> bool {
        self.on_node.is_some_and(|on_node| self.visible.len() < on_node)
    }
}

/// Stops at the first entry that is no device, such as `-1` or Slurm's `NoDevFiles`, or is a repeat.
fn parse_list(list: &str) -> Vec<String> {
    let mut devices = Vec::new();
    for entry in list.split(',').map(str::trim).take(MAX_ON_NODE).map(String::from) {
        let is_id = entry.starts_with("GPU-") || entry.starts_with("MIG-");
        if !(is_id || entry.parse::<u32>().is_ok()) || devices.contains(&entry) {
            break;
        }
        devices.push(entry);
    }
    devices
}

/// A container may show device files that it cannot open, and under MIG a file is not a device. So
/// CUDA is asked, in a process of its own. If it cannot answer, the workers will say why.
pub(super) fn count_gpus() -> Option<(usize, &'static str)> {
    let files = count_gpu_files();
    if files == 0 && !has_cuda() {
        return None;
    }
    let mut command = Command::new(subprocess::OWN_BINARY);
    command.arg("internal-count-gpus");
    let answer = subprocess::output(command, CUDA_TIMEOUT).ok();
    match answer.and_then(|count| count.trim().parse().ok()) {
        Some(count) => Some((count, COUNTED_BY_CUDA)),
        None => (files > 0).then_some((files, "/dev/nvidia*")),
    }
}

pub(super) fn count_usable_amd_gpus() -> usize {
    let entries = std::fs::read_dir("/dev/dri").into_iter().flatten().flatten();
    let nodes =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"renderD"));
    nodes.filter(|entry| std::fs::File::open(entry.path()).is_ok()).count()
}

fn count_gpu_files() -> usize {
    let is_gpu =
        |name: &str| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok());
    let entries = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_gpu)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_taken_as_cuda_takes_them() {
        assert_eq!(parse_list("4,5, 6"), ["4", "5", "6"]);
        assert_eq!(parse_list("GPU-8932f937,MIG-41b3"), ["GPU-8932f937", "MIG-41b3"]);
        assert_eq!(parse_list("0,2,-1,1"), ["0", "2"]);
        assert!(["", "-1", "NoDevFiles"].iter().all(|list| parse_list(list).is_empty()));
    }

    #[test]
    fn rocms_lists_nest_and_cudas_stands_alone() {
        use Runtime::{Cuda, Rocm};
        for (runtime, variables, visible, selectors) in [
            (None, "ROCR=4,5", "4,5", "0,1"),
            (None, "ROCR=4,5,6 CUDA=2,0", "6,4", "2,0"),
            (None, "ROCR=4,5 CUDA=4,5 HIP=1", "5", "1"),
            (None, "ROCR=4,5 CUDA=5 ORDINAL=4,5", "5", "5"),
            (None, "HIP=1,2 CUDA=0", "1,2", "1,2"),
            (None, "ROCR=GPU-ab,3 HIP=0,2,1", "GPU-ab", "0"),
            (None, "ROCR= HIP=0", "", ""),
            (Some(Rocm), "ROCR=1,2 CUDA=1,2", "2", "1"),
            (Some(Rocm), "ROCR=4,5 ORDINAL=4,5", "4,5", "0,1"),
            (Some(Rocm), "ROCR=4,5 ORDINAL=1", "5", "1"),
            (Some(Cuda), "ROCR=0 HIP=0 CUDA=1,2,1", "1,2", "1,2"),
            (Some(Cuda), "ROCR=4,5", "", ""),
        ] {
            let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
            let whole =
                |short| [CUDA, HIP, ROCR, ORDINAL].into_iter().find(|name| name.contains(short));
            let variables =
                variables.map(|(name, list)| (whole(name).unwrap().into(), list.into()));
            let process_env =
                ProcessEnv { variables: variables.collect(), runtime, ..Default::default() };
            let (devices, source) = Devices::read(&process_env, true);
            let found = (&*devices.visible.join(","), &*devices.selectors.join(","));
            assert_eq!(found, (visible, selectors), "{:?}", process_env.variables);
            if process_env.get(CUDA) == Some("1,2") {
                assert!(devices.warning(&process_env, source.unwrap()).is_some());
            }
        }
    }

    #[test]
    fn only_a_process_outside_a_job_helps_itself_to_the_machines_gpus() {
        let process_env =
            ProcessEnv { count_gpus: Some(|| Some((2, "a test"))), ..Default::default() };
        assert_eq!(Devices::read(&process_env, false).0.visible, ["0", "1"]);
        assert!(Devices::read(&process_env, true).0.visible.is_empty());
    }
}
