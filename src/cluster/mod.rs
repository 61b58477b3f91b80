//! Where am I? What one process can tell from its environment, without asking anyone.

pub mod cpus;
mod devices;
mod kubeflow;
mod manual;
mod mpi;
pub mod slurm;
mod topology;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::ops::RangeInclusive;

use ddpl_shared::error::{Error, Result};

use self::slurm::share::NodeShare;

pub use self::cpus::Cpus;
pub use self::devices::Devices;
pub use self::topology::{Core, Topology};

const ONE_SRUN: &str = "ask Slurm for all the nodes, and start ddpl on them with one srun: srun ddpl ...\n  each srun is a training of its own";

#[derive(Default)]
pub struct ProcessEnv {
    pub variables: BTreeMap<String, String>,
    pub host: String,
    pub pid: u32,
    pub has_terminal: bool,
    pub runtime: Option<devices::Runtime>,
    /// It can be slow, so it is called only if no variable lists the GPUs.
    pub count_gpus: Option<devices::CountGpus>,
    /// Called only in a job that has left no other variable than its id.
    pub ask_share: Option<fn(u32, &str) -> Option<NodeShare>>,
}

impl ProcessEnv {
    pub fn observe() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            variables: variables.collect(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            pid: std::process::id(),
            has_terminal: std::io::stdin().is_terminal(),
            runtime: devices::Runtime::observe(),
            count_gpus: Some(devices::count_gpus),
            ask_share: Some(slurm::share::ask),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Scheduler {
    #[default]
    Local,
    Slurm,
    /// `world` names this `mpirun`, if it has one.
    Mpi {
        world: String,
    },
    Kubeflow,
    Manual,
}

impl Scheduler {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Slurm => "slurm",
            Self::Mpi { .. } => "mpi",
            Self::Kubeflow => "kubeflow",
            Self::Manual => "manual",
        }
    }

    /// Returns whether each agent's output goes to a place of its own.
    pub fn keeps_nodes_apart(&self) -> bool {
        matches!(self, Self::Kubeflow | Self::Manual)
    }
}

/// What flags or a pod's variables say about the other nodes, where there is no scheduler.
pub struct Peers {
    pub nodes: Option<usize>,
    pub node_rank: Option<usize>,
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
}

/// This process's place among the agents of a job: one agent for each task.
#[derive(Debug, Default)]
pub struct Placement {
    pub scheduler: Scheduler,
    /// Only Slurm tells the names of the others.
    pub nodes: Vec<String>,
    pub tasks_per_node: Vec<usize>,
    pub node_rank: usize,
    /// Which of its node's tasks this is.
    pub local_task: usize,
    /// Its number among all tasks, if the user has placed them one by one.
    pub placed_as: Option<u32>,
    pub devices: Devices,
    /// ddpl must name the GPUs, since workers would otherwise see GPUs of other jobs.
    pub exports_devices: bool,
    pub job: Option<slurm::SlurmJob>,
    /// It names the variables that each field of the plan came from.
    pub sources: BTreeMap<&'static str, &'static str>,
    pub warnings: Vec<String>,
}

impl Placement {
    pub fn derive(process_env: &ProcessEnv) -> Result<Self> {
        let job = slurm::SlurmJob::read(process_env)?;
        if let Some(placed) = mpi::place(process_env, job.clone()) {
            return placed;
        }
        match job {
            Some(job) => slurm::place(process_env, job),
            None => Ok(Self::alone(process_env, process_env.host.clone(), None)),
        }
    }

    /// This is for work that needs no other task, and so can be done wherever it is started.
    pub fn for_one_process(process_env: &ProcessEnv) -> Self {
        let alone = |_| Self::alone(process_env, process_env.host.clone(), None);
        Self::derive(process_env).unwrap_or_else(alone)
    }

    fn alone(process_env: &ProcessEnv, host: String, job: Option<slurm::SlurmJob>) -> Self {
        let (devices, source) = Devices::read(process_env, job.is_some());
        let sources = source.map(|source| ("devices", source)).into_iter().collect();
        let warning = source.and_then(|source| devices.warning(process_env, source));
        Self {
            scheduler: if job.is_some() { Scheduler::Slurm } else { Scheduler::Local },
            nodes: vec![host],
            tasks_per_node: vec![1],
            devices,
            job,
            sources,
            warnings: Vec::from_iter(warning),
            ..Self::default()
        }
    }

    fn among_unnamed(
        self,
        scheduler: Scheduler,
        tasks_per_node: Vec<usize>,
        node_rank: usize,
    ) -> Self {
        let mut nodes =
            Vec::from_iter((0..tasks_per_node.len()).map(|node| format!("node {node}")));
        nodes[node_rank] = self.host().into();
        Self { scheduler, nodes, tasks_per_node, node_rank, ..self }
    }

    pub fn check_nodes(&self, wanted: &RangeInclusive<usize>) -> Result<()> {
        let (nodes, least, most) = (self.nodes.len(), wanted.start(), wanted.end());
        if wanted.contains(&nodes) || matches!(self.scheduler, Scheduler::Mpi { .. }) {
            return Ok(());
        }
        let wanted = if least == most { least.to_string() } else { format!("{least}:{most}") };
        Err(Error::input(format_args!("--nnodes is {wanted}, but ddpl runs on {nodes} node(s)"))
            .help(match self.scheduler {
                Scheduler::Slurm if nodes < *least => ONE_SRUN,
                Scheduler::Slurm => "leave it out: the nodes are those that srun starts ddpl on",
                _ => "without a scheduler, start ddpl on each node, with --node-rank and --master-addr",
            }))
    }

    pub fn host(&self) -> &str {
        &self.nodes[self.node_rank]
    }

    /// Agents are numbered by node, then by task. Number 0 leads.
    pub fn agent(&self) -> usize {
        self.tasks_per_node[..self.node_rank].iter().sum::<usize>() + self.local_task
    }

    pub fn agent_nodes(&self) -> impl Iterator<Item = usize> {
        let nodes = self.tasks_per_node.iter().enumerate();
        nodes.flat_map(|(node, &tasks)| std::iter::repeat_n(node, tasks))
    }
}
