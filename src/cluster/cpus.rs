//! The CPUs that this task may use. Slurm's variables are no guide to that; the kernel is.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpus {
    pub count: usize,
    /// It is equal in tasks that run on the same CPUs.
    pub set: u32,
}

pub(super) fn allowed() -> Vec<usize> {
    allowed_for(Pid::this().as_raw())
}

pub fn allowed_for(pid: i32) -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(pid)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect()
}

impl Cpus {
    pub fn observe() -> Self {
        let set =
            allowed().iter().fold(0, |sum, cpu| crc32c::crc32c_append(sum, &cpu.to_le_bytes()));
        Self { count: std::thread::available_parallelism().map_or(1, usize::from), set }
    }
}
