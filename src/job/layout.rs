//! Assigning ranks: exactly one worker for each GPU, however Slurm cut the nodes into tasks.

use std::collections::BTreeMap;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::ranks::partition_range;
use serde::{Deserialize, Serialize};

use super::binding;
use crate::cluster::{Cpus, Devices, Topology};

const MAX_WORKERS_PER_NODE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Nproc {
    Auto,
    Gpu,
    Cpu,
    Count(usize),
}

impl Nproc {
    pub fn parse(text: &str) -> Result<Self, String> {
        match (text, text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("gpu", _) => Ok(Self::Gpu),
            ("cpu", _) => Ok(Self::Cpu),
            (_, Ok(count @ 1..=MAX_WORKERS_PER_NODE)) => Ok(Self::Count(count)),
            _ => Err(format!(
                "expected auto, gpu, cpu, or a number from 1 to {MAX_WORKERS_PER_NODE}"
            )),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskResources {
    /// Its host, and which of the tasks there it is.
    pub place: Option<(String, usize)>,
    /// Its number, if the user has placed the tasks.
    pub placed_as: Option<u32>,
    /// Nodes that are started one by one may each have their own.
    pub nproc: Option<Nproc>,
    pub devices: Devices,
    pub cpus: Cpus,
    pub topology: Topology,
    /// Which of `--node-check` and `--stage` has failed, and how.
    pub failed_check: Option<(String, String)>,
}

/// One worker's place in the job.
///
/// A group is the workers that see the same GPUs, so that `local_rank` always indexes a device
/// that the worker can see. It is a whole node unless Slurm binds GPUs to tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankAssignment {
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    pub local_world_size: u32,
    pub group_rank: u32,
    pub groups: u32,
    /// An index into the task's visible devices.
    pub gpu: Option<usize>,
    pub gpu_access: GpuAccess,
    /// It is empty if it is not bound.
    pub cpus: Vec<usize>,
    pub threads: usize,
}

/// What stands between a worker's GPU and those of the node's other workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum GpuAccess {
    #[default]
    Open,
    /// Some workers have the same GPU.
    Shared,
    /// A cgroup keeps the worker from opening the others.
    Confined,
}

pub struct RankLayout {
    /// Each task has a list, in order. The first has rank 0, unless the user has placed them.
    pub assignments: Vec<Vec<RankAssignment>>,
    pub gpus: u32,
    pub warnings: Vec<String>,
}

/// `nodes` has each node's name and tasks.
pub fn assign_ranks<'a>(
    nodes: impl Iterator<Item = (&'a str, &'a [TaskResources])>,
    nproc: Nproc,
) -> Result<RankLayout> {
    let (mut assignments, mut ranks, mut groups) = (Vec::<Vec<RankAssignment>>::new(), 0, 0);
    let (mut crowded, mut hidden, mut placed_as) = (None, None, Vec::new());
    let mut all_gpus = 0;
    for (host, tasks) in nodes {
        let pools = pools(host, tasks)?;
        let mut on_node = vec![Vec::new(); tasks.len()];
        for (index, pool) in pools.iter().enumerate() {
            let devices = &tasks[pool[0]].devices;
            let gpus = devices.visible.len();
            all_gpus += gpus as u32;
            let workers = match tasks[0].nproc.unwrap_or(nproc) {
                Nproc::Auto if gpus == 0 => pool.len(),
                Nproc::Gpu if gpus == 0 => return Err(no_gpu(host)),
                Nproc::Auto | Nproc::Gpu => gpus,
                Nproc::Cpu => partition_range(cpu_count(tasks), index, pools.len()).len(),
                Nproc::Count(count) => partition_range(count, index, pools.len()).len(),
            };
            // Different GPUs under one name have been renumbered by a cgroup.
            let is_alike = |other: &&Vec<usize>| tasks[other[0]].devices.visible == devices.visible;
            let gpu_access = match pools.iter().filter(is_alike).count() {
                _ if gpus > 0 && workers > gpus => GpuAccess::Shared,
                2.. => GpuAccess::Confined,
                _ => GpuAccess::Open,
            };
            for (position, &task) in pool.iter().enumerate() {
                let own = partition_range(workers, position, pool.len());
                on_node[task].extend(own.map(|local| RankAssignment {
                    rank: ranks + local as u32,
                    local_rank: local as u32,
                    local_world_size: workers as u32,
                    group_rank: groups,
                    gpu: local.checked_rem(gpus),
                    gpu_access,
                    ..RankAssignment::default()
                }));
            }
            ranks += workers as u32;
            groups += u32::from(workers > 0);
        }
        for (index, task) in tasks.iter().enumerate() {
            let sharing = tasks.iter().zip(&on_node).filter(|(other, _)| other.cpus == task.cpus);
            let (cpus, sharers) =
                (task.cpus.count, sharing.map(|(_, own)| own.len()).sum::<usize>());
            for worker in &mut on_node[index] {
                worker.threads = (cpus / sharers).max(1);
            }
            if sharers > cpus {
                crowded.get_or_insert_with(|| format!("on {host}, {sharers} workers share {cpus} CPU(s)\n  help: under Slurm, raise --cpus-per-task"));
            }
        }
        bind(tasks, &mut on_node);
        if pools.len() > 1 {
            hidden.get_or_insert_with(|| {
    format!("on {host}, each task sees only its own GPUs, which can keep NCCL from linking them directly\n  help: ask for --gres=gpu:N, with no --gpus-per-task or --gpu-bind")
});
        }
        assignments.extend(on_node);
        placed_as.extend(tasks.iter().map(|task| task.placed_as));
    }
    if placed_as.iter().all(Option::is_some) {
        follow_tasks(placed_as.into_iter().zip(&mut assignments).collect());
    }
    for worker in assignments.iter_mut().flatten() {
        (worker.world_size, worker.groups) = (ranks, groups);
    }
    let warnings = crowded.into_iter().chain(hidden).collect();
    Ok(RankLayout { assignments, gpus: all_gpus, warnings })
}

/// Numbers the ranks, and their groups, in the order of the tasks' own numbers.
fn follow_tasks(mut tasks: Vec<(Option<u32>, &mut Vec<RankAssignment>)>) {
    tasks.sort_by_key(|(number, _)| *number);
    let mut groups = BTreeMap::new();
    for (rank, worker) in (0..).zip(tasks.into_iter().flat_map(|(_, workers)| workers)) {
        let next = groups.len() as u32;
        (worker.rank, worker.group_rank) = (rank, *groups.entry(worker.group_rank).or_insert(next));
    }
}

fn no_gpu(host: &str) -> Error {
    Error::input(format_args!("--nproc-per-node is gpu, but the job has no GPU on {host}"))
        .help("check CUDA_VISIBLE_DEVICES; under Slurm, ask for GPUs with --gres=gpu:N")
}

/// Binds the workers of one node, separately for each set of CPUs that its tasks have.
fn bind(tasks: &[TaskResources], assignments: &mut [Vec<RankAssignment>]) {
    let sets: BTreeMap<_, _> = tasks.iter().map(|task| (task.cpus.set, task.cpus.count)).collect();
    for (set, count) in sets {
        let sharers = tasks.iter().zip(&mut *assignments).filter(|(task, _)| task.cpus.set == set);
        let workers =
            sharers.flat_map(|(task, own)| own.iter_mut().map(move |worker| (task, worker)));
        let mut workers = Vec::from_iter(workers);
        let near =
            workers.iter().map(|(task, worker)| Some(&task.topology.near.get(worker.gpu?)?[..]));
        let bound = near.collect::<Option<Vec<_>>>().and_then(|near| binding::bind(&near, count));
        for ((_, assignment), cpus) in workers.iter_mut().zip(bound.unwrap_or_default()) {
            // A quota may allow fewer threads than there are CPUs.
            (assignment.threads, assignment.cpus) = (cpus.len().min(count), cpus);
        }
    }
}

fn cpu_count(tasks: &[TaskResources]) -> usize {
    let mut sets: Vec<_> = tasks.iter().map(|task| (task.cpus.set, task.cpus.count)).collect();
    sets.sort_unstable();
    sets.dedup();
    sets.into_iter().map(|(_, count)| count).sum::<usize>().max(1)
}

/// A node's tasks, grouped by the GPUs that they see.
fn pools(host: &str, tasks: &[TaskResources]) -> Result<Vec<Vec<usize>>> {
    let visible = |task: usize| &tasks[task].devices.visible;
    let mut by_name: Vec<Vec<usize>> = Vec::new();
    for task in 0..tasks.len() {
        match by_name.iter_mut().find(|pool| visible(pool[0]) == visible(task)) {
            Some(pool) => pool.push(task),
            None => by_name.push(vec![task]),
        }
    }
    let Some(on_node) = tasks[0].devices.on_node.filter(|_| tasks[0].devices.is_bound()) else {
        return Ok(by_name);
    };
    let gpus =
        |pools: &[Vec<usize>]| pools.iter().map(|pool| visible(pool[0]).len()).sum::<usize>();
    // Where a cgroup confines each task, all of them call their own first GPU 0.
    let apart: Vec<_> = (0..tasks.len()).map(|task| vec![task]).collect();
    match (gpus(&by_name), gpus(&apart)) {
        (named, _) if named == on_node || named == 0 => Ok(by_name),
        (_, separate) if separate <= on_node => Ok(apart),
        _ => Err(Error::input(format_args!("on {host}, {} tasks are bound to {on_node} GPUs, and ddpl cannot tell which of them share one", tasks.len()))
            .help("run one task a node or one task a GPU")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(visible: &str, on_node: usize) -> TaskResources {
        let visible = visible.split_terminator(',').map(String::from).collect();
        TaskResources {
            devices: Devices { visible, on_node: Some(on_node), ..Devices::default() },
            cpus: Cpus { count: 8, set: 0 },
            ..TaskResources::default()
        }
    }

    /// Returns the rank and the local rank of each task's workers.
    fn assigned(nodes: &[&[TaskResources]], nproc: Nproc) -> Vec<Vec<(u32, u32)>> {
        let layout = assign_ranks(nodes.iter().map(|tasks| ("n", *tasks)), nproc).unwrap();
        let ranks = |worker: &RankAssignment| (worker.rank, worker.local_rank);
        layout.assignments.iter().map(|own| own.iter().map(ranks).collect()).collect()
    }

    #[test]
    fn shared_gpus_are_split_between_tasks() {
        let [three, one] = [task("4,5,6", 3), task("0", 1)];
        let nodes: [&[_]; 2] = [&[three.clone(), three], &[one.clone(), one]];
        assert_eq!(
            assigned(&nodes, Nproc::Auto),
            [vec![(0, 0), (1, 1)], vec![(2, 2)], vec![(3, 0)], vec![]]
        );
    }

    #[test]
    fn bound_tasks_can_index_their_own_gpu() {
        for names in [["0", "1"], ["0", "0"]] {
            assert_eq!(
                assigned(&[&names.map(|name| task(name, 2))], Nproc::Auto),
                [[(0, 0)], [(1, 0)]]
            );
        }
        let pairs = ["0", "0", "1", "1"].map(|name| task(name, 2));
        assert_eq!(assigned(&[&pairs], Nproc::Auto), [vec![(0, 0)], vec![], vec![(1, 0)], vec![]]);
        let renumbered_pairs = ["0"; 4].map(|name| task(name, 2));
        assert!(assign_ranks([("n", &renumbered_pairs[..])].into_iter(), Nproc::Auto).is_err());
    }

    #[test]
    fn workers_know_what_keeps_their_gpus_apart() {
        for (names, nproc, access) in [
            (["0,1", "0,1"], Nproc::Auto, GpuAccess::Open),
            (["0", "1"], Nproc::Auto, GpuAccess::Open),
            (["0", "0"], Nproc::Auto, GpuAccess::Confined),
            (["0,1", "0,1"], Nproc::Count(3), GpuAccess::Shared),
        ] {
            let tasks = names.map(|name| task(name, 2));
            let assignments =
                assign_ranks([("n", &tasks[..])].into_iter(), nproc).unwrap().assignments.concat();
            assert!(
                assignments.iter().all(|assignment| assignment.gpu_access == access),
                "{names:?}"
            );
        }
    }

    #[test]
    fn a_count_is_for_the_node_and_not_for_each_task() {
        let tasks = [task("", 0), task("", 0)];
        assert_eq!(assigned(&[&tasks], Nproc::Auto), [[(0, 0)], [(1, 1)]]);
        assert_eq!(assigned(&[&tasks], Nproc::Count(3)), [vec![(0, 0), (1, 1)], vec![(2, 2)]]);
        assert_eq!(assigned(&[&tasks], Nproc::Cpu).concat().len(), 8);
        assert!(assign_ranks([("n", &tasks[..])].into_iter(), Nproc::Gpu).is_err());
    }

    #[test]
    fn workers_share_the_cpus_that_their_tasks_share() {
        let layout = |sets: [u32; 2], count| {
            let tasks =
                sets.map(|set| TaskResources { cpus: Cpus { count, set }, ..task("0,1,2,3", 4) });
            assign_ranks([("n", &tasks[..])].into_iter(), Nproc::Auto).unwrap()
        };
        assert_eq!(layout([0, 0], 8).assignments[1][0].threads, 2);
        assert_eq!(layout([0, 1], 8).assignments[1][0].threads, 4);
        assert!(layout([0, 0], 1).warnings[0].contains("--cpus-per-task"));
    }
}
