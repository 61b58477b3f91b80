//! The GPUs that this task may use. The launcher never opens one.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ProcessEnv;
use crate::subprocess;

const MAX_ON_NODE: usize = 1024;
/// Without persistence mode the driver takes seconds to start each GPU.
const CUDA_TIMEOUT: Duration = Duration::from_secs(60);
/// The last is WSL's.
const SIGNS_OF_A_DRIVER: [&str; 3] = ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"];
pub(super) const COUNTED_BY_CUDA: &str = "the CUDA driver";

/// How many GPUs the machine has and who says so, if anyone does.
pub type CountGpus = fn() -> Option<(usize, &'static str)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Devices {
    /// Indices, or `GPU-...` and `MIG-...` ids.
    pub visible: Vec<String>,
    /// How many all the node's tasks have between them, where that is known.
    pub on_node: Option<usize>,
}

impl Devices {
    /// Also says where the list came from.
    pub(super) fn read(process_env: &ProcessEnv, in_job: bool) -> (Self, Option<&'static str>) {
        let on_node = process_env
            .get("SLURM_GPUS_ON_NODE")
            .and_then(|count| count.parse().ok())
            .filter(|&count| in_job && count <= MAX_ON_NODE);
        let numbered = |count: usize| (0..count).map(|index| index.to_string()).collect();
        let listed = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
            .into_iter()
            .find_map(|name| Some((process_env.get(name)?, name)));
        let (visible, source) = match (listed, on_node) {
            (Some((list, name)), _) => (parse_list(list), Some(name)),
            // `--gpu-bind=none` unsets the list.
            (None, Some(count)) => (numbered(count), Some("SLURM_GPUS_ON_NODE")),
            // A job that asked for no GPU must leave the node's alone.
            (None, None) if in_job => (Vec::new(), None),
            (None, None) => {
                let (count, source) = process_env.count_gpus.and_then(|count| count()).unzip();
                (numbered(count.unwrap_or(0)), source)
            }
        };
        (Self { visible, on_node }, source)
    }

    /// Whether the task sees only a part of the step's GPUs on its node.
    pub fn is_bound(&self) -> bool {
        self.on_node.is_some_and(|on_node| self.visible.len() < on_node)
    }
}

/// Like CUDA, stops at the first entry that is no device, such as `-1` or Slurm's `NoDevFiles`.
fn parse_list(list: &str) -> Vec<String> {
    let is_device = |entry: &&str| {
        entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
    };
    list.split(',')
        .map(str::trim)
        .take_while(is_device)
        .take(MAX_ON_NODE)
        .map(String::from)
        .collect()
}

/// A container may show device files that it cannot open, and under MIG a file is not a device. So
/// CUDA is asked, in a process of its own. If it cannot answer, the workers will say why.
pub(super) fn count_gpus() -> Option<(usize, &'static str)> {
    let files = count_gpu_files();
    if files == 0 && !SIGNS_OF_A_DRIVER.iter().any(|path| Path::new(path).exists()) {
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
    fn only_a_process_outside_a_job_helps_itself_to_the_machines_gpus() {
        let process_env =
            ProcessEnv { count_gpus: Some(|| Some((2, "a test"))), ..Default::default() };
        assert_eq!(Devices::read(&process_env, false).0.visible, ["0", "1"]);
        assert!(Devices::read(&process_env, true).0.visible.is_empty());
    }
}
