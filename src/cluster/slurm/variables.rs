//! The variables that describe a job or its step, as opposed to those that the user has set.

/// After `SLURM_`: how the variables begin that sbatch, salloc and srun export. Those that only a
/// user sets, such as `SLURM_CONF`, `SLURM_HINT` and `SLURM_ACCOUNT`, are not among them.
const OF_SLURM: &str = "ACCTG_FREQ ARBITRARY_ ARRAY_ CLUSTER_NAME CONTAINER CPU DIST EXPORT_ENV \
    EXTERNAL_LAUNCHER GET_USER_ENV GPU GTIDS HET_ JOB LABELIO LAUNCH_NODE_ LOCALID MEM_ \
    MPI_TYPE NETWORK NNODES NODE NO_KILL NPROCS NTASKS OOM_KILL_STEP OPEN_MODE OVERCOMMIT PACK_ \
    PMI2_ PMIXP_ PMIX_MAPPING PRIO_PROCESS PROCID PROFILE PTY_ RESTART_COUNT RLIMIT_ \
    SCRIPT_CONTEXT SHARDS_ SRUN_COMM_ STEP SUBMIT_ TASKS_PER_NODE TASK_PID THREADS_PER_CORE \
    TOPOLOGY_ TRES_ UMASK UNBUFFEREDIO WORKING_CLUSTER";
/// The same for other names: the step's GPUs, and MPI's idea of this task.
const OF_STEP: &str = "SLURMD_ SRUN_DEBUG CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES \
    GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK PMI_FD PMI_JOBID PMI_RANK PMI_SIZE PMIX_NAMESPACE PMIX_RANK \
    PMIX_SERVER_ OMPI_COMM_WORLD_ MPI_LOCAL";

pub fn is_of_job(job: &str, name: &str, value: &str) -> bool {
    let is_among = |name: &str, all: &str| all.split(' ').any(|start| name.starts_with(start));
    name.strip_prefix("SLURM_").is_some_and(|rest| is_among(rest, OF_SLURM))
        || is_among(name, OF_STEP)
        // A site's prolog makes one for each job, and its epilog removes it.
        || (name.ends_with("TMPDIR") && value.split(|c: char| !c.is_ascii_digit()).any(|number| number == job))
}
