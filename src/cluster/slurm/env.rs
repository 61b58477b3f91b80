//! Reading `SLURM_*`.

use std::str::FromStr;

use ddpl_shared::error::{Error, Result};
use serde::{Deserialize, Serialize};

use super::hostlist;
use super::share::NodeShare;
use crate::cluster::{Placement, ProcessEnv, devices};

/// Ids from here up stand for the batch script, `salloc`'s shell and the like.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

#[derive(Clone, Debug, PartialEq)]
pub struct SlurmJob {
    pub cluster: String,
    pub id: u32,
    /// It is absent unless `srun` started this process.
    pub step: Option<u32>,
    pub requeues: u32,
    /// The array's id and this element's index.
    pub array: Option<(u32, u32)>,
    pub place_in_array: Option<ArrayPlace>,
    /// Unix times, from Slurm 23.02 on. They do not follow later changes of the limit.
    pub start_and_end: Option<(u64, u64)>,
    /// Slurm did not start this process, as in an ssh session. The job is then not ddpl's to requeue.
    pub is_login: bool,
}

/// Where an element stands among those of its array, which may all reach their limit together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayPlace {
    pub before: u32,
    pub count: u32,
}

impl ArrayPlace {
    /// The indices are taken to be evenly spaced.
    fn read(process_env: &ProcessEnv) -> Option<Self> {
        let get = |name| process_env.get(&format!("SLURM_ARRAY_TASK_{name}"))?.parse::<u32>().ok();
        let (first, count) = (get("MIN")?, get("COUNT")?);
        let (offset, span) = (get("ID")?.checked_sub(first)?, get("MAX")?.checked_sub(first)?);
        let before = u64::from(offset.min(span)) * u64::from(count) / (u64::from(span) + 1);
        Some(Self { before: before as u32, count })
    }
}

fn invalid(process_env: &ProcessEnv, name: &str, why: &str) -> Error {
    let error = match process_env.get(name) {
        Some(value) => Error::input(format_args!("{name}={value:.200} is not valid: {why}")),
        None => Error::input(format_args!("this looks like a Slurm job, but {name} is not set")),
    };
    error.help(
        "pass Slurm's variables on unchanged, or unset SLURM_JOB_ID to run on this machine alone",
    )
}

fn read<T>(
    process_env: &ProcessEnv,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T> {
    let parsed = process_env.get(name).ok_or_else(String::new).and_then(parse);
    parsed.map_err(|why| invalid(process_env, name, &why))
}

fn number<T: FromStr>(process_env: &ProcessEnv, name: &str) -> Result<Option<T>> {
    let Some(text) = process_env.get(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    text.parse().map(Some).map_err(|_| invalid(process_env, name, "expected a number"))
}

/// Slurm 26.05 gives the batch script its special id, as -5.
fn step(process_env: &ProcessEnv) -> Result<Option<u32>> {
    let id = number::<i64>(process_env, "SLURM_STEP_ID")?;
    Ok(id.and_then(|id| u32::try_from(id).ok()).filter(|&id| id < FIRST_SPECIAL_STEP))
}

fn index(process_env: &ProcessEnv, name: &str, count: usize) -> Result<usize> {
    read(process_env, name, |text| {
        let index = text.parse().ok().filter(|&index| index < count);
        index.ok_or(format!("expected a number below {count}"))
    })
}

impl SlurmJob {
    pub fn read(process_env: &ProcessEnv) -> Result<Option<Self>> {
        let Some(id) = number(process_env, "SLURM_JOB_ID")? else { return Ok(None) };
        // `srun --pty bash` starts a shell for each task, but the user types into only one.
        let is_typed_in_shell = process_env.get("SLURM_PTY_PORT").is_some()
            && process_env.has_terminal
            && number(process_env, "SLURM_TASK_PID")? != Some(process_env.pid);
        Ok(Some(Self {
            cluster: process_env.get("SLURM_CLUSTER_NAME").unwrap_or_default().into(),
            id,
            step: step(process_env)?.filter(|_| !is_typed_in_shell),
            requeues: number(process_env, "SLURM_RESTART_COUNT")?.unwrap_or(0),
            array: number(process_env, "SLURM_ARRAY_JOB_ID")?
                .zip(number(process_env, "SLURM_ARRAY_TASK_ID")?),
            place_in_array: ArrayPlace::read(process_env),
            start_and_end: number(process_env, "SLURM_JOB_START_TIME")?
                .zip(number(process_env, "SLURM_JOB_END_TIME")?),
            is_login: false,
        }))
    }

    /// The id to give to Slurm's commands. One element of an array has the array's own id, which
    /// would mean all of them. In any other job the array's variables may be inherited ones.
    pub fn exact_id(&self) -> String {
        if self.array.is_some_and(|(array, _)| array == self.id) {
            self.name()
        } else {
            self.id.to_string()
        }
    }

    /// This is the id that `squeue` shows.
    pub fn name(&self) -> String {
        self.array.map_or(self.id.to_string(), |(array, index)| format!("{array}_{index}"))
    }
}

pub fn place(process_env: &ProcessEnv, job: SlurmJob) -> Result<Placement> {
    let id_source = if job.array.is_some() {
        "SLURM_ARRAY_JOB_ID, SLURM_ARRAY_TASK_ID"
    } else {
        "SLURM_JOB_ID"
    };
    let mut placement = if job.step.is_some() {
        place_task(process_env, job)?
    } else {
        place_shell(process_env, job)?
    };
    placement.sources.extend([
        ("scheduler", "SLURM_JOB_ID"),
        ("requeue_id", id_source),
        ("requeues", "SLURM_RESTART_COUNT"),
    ]);
    Ok(placement)
}

/// The `JOB` variables describe the whole job, not the step. `PROCID` follows
/// `--distribution`, not the order of nodes, and no task is told where task 0 is.
fn place_task(process_env: &ProcessEnv, job: SlurmJob) -> Result<Placement> {
    let nodes = read(process_env, "SLURM_STEP_NODELIST", hostlist::expand)?;
    let tasks_per_node = read(process_env, "SLURM_STEP_TASKS_PER_NODE", hostlist::expand_counts)?;
    if tasks_per_node.len() != nodes.len() {
        let why = format!("the step has {} node(s)", nodes.len());
        return Err(invalid(process_env, "SLURM_STEP_TASKS_PER_NODE", &why));
    }
    // In a heterogeneous step the list is sorted, while `NODEID` follows the components.
    let by_name =
        nodes.iter().position(|node| Some(node.as_str()) == process_env.get("SLURMD_NODENAME"));
    let node_rank = by_name.map_or_else(|| index(process_env, "SLURM_NODEID", nodes.len()), Ok)?;
    let local_task = index(process_env, "SLURM_LOCALID", tasks_per_node[node_rank])?;
    let is_placed =
        process_env.get("SLURM_DISTRIBUTION").is_some_and(|kind| kind.starts_with("arbitrary"));
    let mut placement = Placement {
        placed_as: number(process_env, "SLURM_PROCID")?.filter(|_| is_placed),
        nodes,
        tasks_per_node,
        node_rank,
        local_task,
        ..Placement::alone(process_env, String::new(), Some(job))
    };
    placement.sources.extend([
        ("nodes", "SLURM_STEP_NODELIST"),
        ("master_addr", "SLURM_STEP_NODELIST"),
        ("tasks_per_node", "SLURM_STEP_TASKS_PER_NODE"),
        ("node_rank", if by_name.is_some() { "SLURMD_NODENAME" } else { "SLURM_NODEID" }),
        ("local_task", "SLURM_LOCALID"),
    ]);
    Ok(placement)
}

/// Places ddpl in the batch script or an interactive shell, with no `srun`.
fn place_shell(process_env: &ProcessEnv, job: SlurmJob) -> Result<Placement> {
    let is_in_step = step(process_env)?.is_some();
    let help =
        format!("start it with srun: srun {}ddpl ...", if is_in_step { "--overlap " } else { "" });
    let mut placement = match process_env.get("SLURMD_NODENAME") {
        Some(host) => Placement::alone(process_env, host.into(), Some(job)),
        None => place_login(process_env, job).map_err(|error| error.help(&help))?,
    };
    let host = placement.host();
    let parts = [("SLURM_JOB_NUM_NODES", "nodes"), ("SLURM_HET_SIZE", "components")];
    for (name, what) in parts {
        if let Some(count @ 2..) = number::<u32>(process_env, name)? {
            return Err(Error::input(format_args!(
                "this job has {count} {what}, but ddpl was started on only one of them ({host})"
            ))
            .note(format_args!("{name}={count}, and srun did not start this process"))
            .help(help));
        }
    }
    placement
        .sources
        .extend(process_env.get("SLURMD_NODENAME").map(|_| ("nodes", "SLURMD_NODENAME")));
    if process_env.get("SLURM_STEP_ID").is_none_or(|id| id.starts_with('-')) {
        placement.warnings.push(format!(
            "without srun, a preemption or scancel may kill ddpl before it can save\n  help: {help}"
        ));
    }
    Ok(placement)
}

/// In the shell of `salloc`, or after ssh to a node, ddpl takes the job's share of this node.
fn place_login(process_env: &ProcessEnv, job: SlurmJob) -> Result<Placement> {
    let host = process_env.host.split('.').next().unwrap_or_default();
    let listed = process_env.get("SLURM_JOB_NODELIST").and_then(|list| hostlist::expand(list).ok());
    let share = match listed {
        Some(nodes) if !nodes.iter().any(|node| node == host) => Some(NodeShare::Elsewhere),
        _ => process_env.ask_share.and_then(|ask| ask(job.id, host)),
    };
    let (node, gpus) = match share {
        Some(NodeShare::Here(node, gpus)) => (node, Some(gpus)),
        None => (host.into(), None),
        Some(NodeShare::Elsewhere) => {
            let why = format!("ddpl was started on {host}, not on a node of job {}", job.id);
            return Err(Error::input(why).note("SLURM_JOB_ID is set, as in the shell of salloc"));
        }
    };
    let mut placement =
        Placement::alone(process_env, node, Some(SlurmJob { is_login: true, ..job }));
    match gpus {
        _ if placement.sources.contains_key("devices") => {}
        None => placement.warnings.push(
            "cannot ask Slurm for the job's GPUs, so none is used\n  help: name them in CUDA_VISIBLE_DEVICES".into(),
        ),
        Some(gpus) => {
            // A cgroup that confines the session also numbers its GPUs from 0.
            let seen = if placement.devices.is_rocm { Some(devices::count_usable_amd_gpus()) } else { process_env.count_gpus.and_then(|count| count()).map(|(count, _)| count) };
            let is_confined = seen.is_some_and(|count| count <= gpus.len());
            let indices = if is_confined { Vec::from_iter(0..gpus.len()) } else { gpus };
            let visible = Vec::from_iter(indices.iter().map(usize::to_string));
            (placement.devices.selectors, placement.devices.visible) = (visible.clone(), visible);
            placement.exports_devices = true;
            placement.sources.insert("devices", "scontrol");
        }
    }
    Ok(placement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_batch_script_is_no_step() {
        for (id, expected) in [("0", Some(0)), ("-5", None), ("4294967290", None)] {
            let mut process_env = ProcessEnv::default();
            process_env.variables.insert("SLURM_STEP_ID".into(), id.into());
            assert_eq!(step(&process_env), Ok(expected));
        }
    }
}
