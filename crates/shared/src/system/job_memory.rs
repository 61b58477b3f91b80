//! The memory that this job uses on its node, beside what it may use.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::system::procfs;

/// Both are in bytes. What the kernel could drop, such as its cache of files, does not count as
/// used.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MemoryUse {
    pub used: u64,
    pub limit: u64,
}

/// The names of a cgroup's files, and of the counts in its `memory.stat`.
struct CgroupVersion {
    mount: &'static str,
    limit: &'static str,
    used: [&'static str; 2],
    events: &'static str,
}

const V1: CgroupVersion = CgroupVersion {
    mount: "/sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    used: ["total_rss ", "total_shmem "],
    events: "memory.oom_control",
};
const V2: CgroupVersion = CgroupVersion {
    mount: "/sys/fs/cgroup",
    limit: "memory.max",
    used: ["anon ", "shmem "],
    events: "memory.events",
};

impl MemoryUse {
    /// Reports on the limit that leaves the least room, since the job meets that one first: a
    /// cgroup's, Slurm's or the node's.
    pub fn observe() -> Option<Self> {
        let of_cgroups = Vec::from_iter(of_cgroups());
        let used = used_by_tasks();
        // Slurm may enforce its limit by polling, with no cgroup.
        let of_slurm =
            slurms_limit().filter(|&limit| of_cgroups.iter().all(|group| group.limit > limit));
        let others = [of_slurm, free_on_node().map(|free| used + free)];
        let others = others.into_iter().flatten().map(|limit| Self { used, limit });
        of_cgroups.into_iter().chain(others).min_by_key(|memory| memory.room())
    }

    pub fn room(self) -> u64 {
        self.limit.saturating_sub(self.used)
    }
}

/// Lists this process's memory cgroups and all above them, since a limit on any of them binds it.
fn cgroups() -> Vec<(PathBuf, &'static CgroupVersion)> {
    let lines = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = lines.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((group, &V2)),
        ("memory", group) => Some((group, &V1)),
        _ => None,
    });
    let with_ancestors = |(group, version): (_, &'static CgroupVersion)| {
        Path::ancestors(group)
            .map(move |ancestor| (Path::new(version.mount).join(ancestor), version))
    };
    own.map(|(group, version)| (Path::new(group), version)).flat_map(with_ancestors).collect()
}

fn of_cgroups() -> impl Iterator<Item = MemoryUse> {
    cgroups().into_iter().filter_map(|(group, version)| {
        let read = |file| fs::read_to_string(group.join(file)).ok();
        // Version 1 gives a huge number for no limit.
        let limit = read(version.limit)?.trim().parse().ok().filter(|&limit| limit < 1 << 60)?;
        let counts = read("memory.stat")?;
        let used = version.used.iter().filter_map(|name| procfs::number_after(&counts, name)).sum();
        Some(MemoryUse { used, limit })
    })
}

/// The tightest of this process's cgroups.
pub fn cgroup_limit() -> Option<u64> {
    of_cgroups().map(|memory| memory.limit).min()
}

fn slurms_limit() -> Option<u64> {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok().filter(|&number| number > 0);
    let for_cpus = || number("SLURM_MEM_PER_CPU")?.checked_mul(number("SLURM_CPUS_ON_NODE")?);
    number("SLURM_MEM_PER_NODE").or_else(for_cpus)?.checked_mul(1 << 20)
}

/// Counts as Slurm's polling does. Slurm starts all of a node's tasks from one process, so with
/// several the count begins at the parent.
fn used_by_tasks() -> u64 {
    let is_task = env::var_os("SLURM_STEP_TASKS_PER_NODE").is_some_and(|tasks| tasks != "1");
    let root = if is_task { nix::unistd::getppid() } else { nix::unistd::getpid() };
    procfs::tree(root.as_raw()).iter().map(|process| procfs::resident_memory(process.pid)).sum()
}

fn free_on_node() -> Option<u64> {
    Some(procfs::number_after(&fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? << 10)
}

/// How many processes the OOM killer has ended in this process's cgroup, or else on the node.
pub fn oom_kills() -> u64 {
    let files = cgroups().into_iter().map(|(group, version)| group.join(version.events));
    let count = |file| procfs::number_after(&fs::read_to_string(file).ok()?, "oom_kill ");
    files.chain(["/proc/vmstat".into()]).find_map(count).unwrap_or(0)
}
