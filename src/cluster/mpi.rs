//! Reading what `mpirun` tells its tasks.

use ddpl_shared::error::{Error, Result};

use super::{Placement, ProcessEnv, Scheduler, slurm};

/// The rank and the size, then the same on this node: for Open MPI, and for MPICH and Intel MPI.
/// `srun --mpi=pmi2` sets only the first two of the second kind.
const VARIABLES: [[&str; 4]; 2] = [
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
];

/// Inside an allocation, Slurm's step is that of MPI's daemons and says nothing about this task.
pub fn place(process_env: &ProcessEnv, job: Option<slurm::SlurmJob>) -> Option<Result<Placement>> {
    let is_set = |name: &&str| process_env.get(name).is_some();
    let names = VARIABLES.into_iter().find(|names| names.iter().all(is_set))?;
    let numbers = names.map(|name| process_env.get(name).and_then(|text| text.parse().ok()));
    let (rank, size, local_rank, local_size): (usize, usize, usize, usize) = match numbers {
        [Some(rank), Some(size @ ..=slurm::hostlist::MAX_TASKS), Some(local), Some(here)]
            if local <= rank && local < here && rank < size && here <= size =>
        {
            (rank, size, local, here)
        }
        _ => {
            let shown =
                names.map(|name| format!("{name}={:.20}", process_env.get(name).unwrap_or("")));
            let error = Error::input(format!("MPI's variables disagree: {}", shown.join(" ")));
            let help = "pass them on unchanged, or unset them to run on this machine alone";
            return Some(Err(error.help(help)));
        }
    };
    // The other nodes are taken to be like this one, until the leader hears from them.
    let like_this =
        |tasks: usize| (0..tasks).step_by(local_size).map(move |at| local_size.min(tasks - at));
    let before = rank - local_rank;
    let tasks_per_node = Vec::from_iter(like_this(before).chain(like_this(size - before)));
    let job = job.map(|job| slurm::SlurmJob { step: None, ..job });
    let scheduler =
        Scheduler::Mpi { world: process_env.get("PMIX_NAMESPACE").unwrap_or("").into() };
    let alone = Placement::alone(process_env, process_env.host.clone(), job);
    let mut placement = alone.among_unnamed(scheduler, tasks_per_node, like_this(before).count());
    placement.local_task = local_rank;
    placement.sources.extend([
        ("scheduler", names[0]),
        ("node_rank", names[0]),
        ("local_task", names[2]),
        ("tasks_per_node", names[3]),
    ]);
    Some(Ok(placement))
}
