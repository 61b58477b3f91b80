//! Where am I? What one process can tell from its environment, without asking anyone.

mod cpus;
mod devices;
pub mod slurm;
mod topology;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::ops::RangeInclusive;

pub use self::cpus::Cpus;
pub use self::devices::Devices;
pub use self::topology::{Core, Topology};
use crate::error::{Error, Result};

/// Everything that a placement is derived from.
#[derive(Default)]
pub struct Surroundings {
    pub variables: BTreeMap<String, String>,
    pub host: String,
    pub pid: u32,
    pub has_terminal: bool,
    /// How many `/dev/nvidiaN` there are.
    pub gpu_files: usize,
}

impl Surroundings {
    pub fn observe() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            variables: variables.collect(),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            pid: std::process::id(),
            has_terminal: std::io::stdin().is_terminal(),
            gpu_files: devices::count_gpu_files(),
        }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }
}

/// This process's place among the agents of a job: one agent for each task.
#[derive(Debug)]
pub struct Placement {
    pub nodes: Vec<String>,
    pub tasks_per_node: Vec<usize>,
    pub node_rank: usize,
    /// Which of its node's tasks this is.
    pub local_task: usize,
    pub devices: Devices,
    pub job: Option<slurm::Job>,
    /// For each field of the plan, the variables that it came from.
    pub sources: BTreeMap<&'static str, &'static str>,
    pub warnings: Vec<String>,
}

impl Placement {
    pub fn derive(surroundings: &Surroundings) -> Result<Self> {
        match slurm::Job::read(surroundings)? {
            Some(job) => slurm::place(surroundings, job),
            None => Ok(Self::alone(surroundings, surroundings.host.clone(), None)),
        }
    }

    fn alone(surroundings: &Surroundings, host: String, job: Option<slurm::Job>) -> Self {
        let (devices, source) = Devices::read(surroundings, job.is_some());
        let sources = source.map(|source| ("devices", source)).into_iter().collect();
        Self {
            nodes: vec![host],
            tasks_per_node: vec![1],
            node_rank: 0,
            local_task: 0,
            devices,
            job,
            sources,
            warnings: Vec::new(),
        }
    }

    pub fn check_nodes(&self, wanted: &RangeInclusive<usize>) -> Result<()> {
        let (nodes, least, most) = (self.nodes.len(), wanted.start(), wanted.end());
        if wanted.contains(&nodes) {
            return Ok(());
        }
        let wanted = if least == most { least.to_string() } else { format!("{least}:{most}") };
        Err(Error::input(format_args!("--nnodes is {wanted}, but ddpl runs on {nodes} node(s)"))
            .help("leave it out: the nodes are those that srun starts ddpl on"))
    }

    pub fn host(&self) -> &str {
        &self.nodes[self.node_rank]
    }

    /// Agents are numbered by node, then by task. Number 0 leads.
    pub fn agent(&self) -> usize {
        self.tasks_per_node[..self.node_rank].iter().sum::<usize>() + self.local_task
    }

    /// The node of each agent.
    pub fn agent_nodes(&self) -> impl Iterator<Item = usize> {
        self.tasks_per_node
            .iter()
            .enumerate()
            .flat_map(|(node, &tasks)| std::iter::repeat_n(node, tasks))
    }
}
