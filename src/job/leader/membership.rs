//! Who has joined, who has which rank, who is still at work, and who is lost.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::job::layout::{self, Nproc, RankLayout, TaskResources};

const MAX_SHOWN: usize = 16;

pub struct Membership {
    nodes: Vec<String>,
    /// For each agent.
    node_of: Vec<usize>,
    tasks: Vec<TaskResources>,
    /// For each rank, once they are dealt.
    agent_of: Vec<usize>,
    /// Agents that have yet to join, and later agents whose workers are not gone.
    awaited: BTreeSet<usize>,
    lost_agents: BTreeSet<usize>,
    /// A node goes as a whole, with any of its agents.
    lost_nodes: BTreeSet<usize>,
    /// The lost nodes that the job has gone on without.
    left_out: BTreeSet<usize>,
}

fn list(mut items: impl ExactSizeIterator<Item = String>) -> String {
    let shown = Vec::from_iter(items.by_ref().take(MAX_SHOWN)).join(", ");
    match items.len() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

impl Membership {
    pub fn new(nodes: Vec<String>, node_of: Vec<usize>) -> Self {
        let agents = node_of.len();
        Self {
            nodes,
            node_of,
            tasks: vec![TaskResources::default(); agents],
            agent_of: Vec::new(),
            awaited: (0..agents).collect(),
            lost_agents: BTreeSet::new(),
            lost_nodes: BTreeSet::new(),
            left_out: BTreeSet::new(),
        }
    }

    pub fn ranks(&self) -> u32 {
        self.agent_of.len() as u32
    }

    pub fn host(&self, agent: usize) -> &str {
        &self.nodes[self.node_of[agent]]
    }

    pub fn agent_of(&self, rank: u32) -> usize {
        self.agent_of[rank as usize]
    }

    pub fn host_of_rank(&self, rank: u32) -> &str {
        self.host(self.agent_of(rank))
    }

    pub fn join(&mut self, agent: usize, task: TaskResources) {
        if let Some((host, 0)) = &task.place {
            self.nodes[self.node_of[agent]].clone_from(host);
        }
        self.tasks[agent] = task;
        self.awaited.remove(&agent);
    }

    pub fn agent_nodes(&self) -> &[usize] {
        &self.node_of
    }

    pub fn node_name(&self, node: usize) -> &str {
        &self.nodes[node]
    }

    /// Takes the nodes from what the agents said. Under MPI they were only a guess until now.
    pub fn learn_nodes(&mut self) -> Result<()> {
        let places = self.tasks.iter().map(|task| task.place.as_ref()).collect::<Option<Vec<_>>>();
        let Some(places) = places.filter(|_| self.lost_nodes.is_empty()) else { return Ok(()) };
        let (mut nodes, mut node_of) = (Vec::new(), Vec::new());
        for (host, local) in places {
            if *local == 0 {
                nodes.push(host.clone());
            } else if nodes.last() != Some(host) {
                return Err(Error::input(format_args!(
                    "the tasks on {host} do not have consecutive ranks"
                ))
                .help("fill one node after another: --map-by slot in Open MPI, -ppn N in MPICH"));
            }
            node_of.push(nodes.len() - 1);
        }
        (self.nodes, self.node_of) = (nodes, node_of);
        Ok(())
    }

    pub fn leave(&mut self, agent: usize) {
        self.awaited.remove(&agent);
    }

    pub fn lose(&mut self, agent: usize) {
        self.leave(agent);
        self.lost_agents.insert(agent);
        self.lost_nodes.insert(self.node_of[agent]);
    }

    pub fn is_lost(&self, agent: usize) -> bool {
        self.lost_agents.contains(&agent)
    }

    pub fn is_left_out(&self, agent: usize) -> bool {
        self.left_out.contains(&self.node_of[agent])
    }

    /// Nothing if the leader's own is not among them.
    pub fn surviving_nodes(&self) -> Option<usize> {
        (!self.lost_nodes.contains(&0)).then(|| self.nodes.len() - self.lost_nodes.len())
    }

    /// Returns those that are new.
    pub fn leave_out_lost_nodes(&mut self) -> BTreeSet<usize> {
        &self.lost_nodes - &std::mem::replace(&mut self.left_out, self.lost_nodes.clone())
    }

    pub fn left_out(&self) -> Vec<usize> {
        self.left_out.iter().copied().collect()
    }

    pub fn awaited(&self) -> BTreeSet<usize> {
        self.awaited.clone()
    }

    pub fn awaits_nobody(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn awaited_hosts(&self) -> String {
        self.name_nodes(&self.awaited.iter().map(|&agent| self.node_of[agent]).collect())
    }

    pub fn name_nodes(&self, nodes: &BTreeSet<usize>) -> String {
        list(nodes.iter().map(|&node| self.nodes[node].clone()))
    }

    /// As in "ranks 0-2, 5 on n1, n2". They must be in order.
    pub fn name_ranks(&self, ranks: &[u32]) -> String {
        let runs = ranks.chunk_by(|rank, next| rank + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let nodes = ranks.iter().map(|&rank| self.node_of[self.agent_of(rank)]).collect();
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        format!("{noun} {} on {}", list(Vec::from_iter(runs).into_iter()), self.name_nodes(&nodes))
    }

    /// Agents that are left out get no seats.
    pub fn assign_ranks(&mut self, nproc: Nproc) -> Result<RankLayout> {
        let mut rest = &self.tasks[..];
        let nodes = self.node_of.chunk_by(PartialEq::eq).filter_map(|agents| {
            let tasks = rest.split_off(..agents.len())?;
            (!self.left_out.contains(&agents[0])).then(|| (self.nodes[agents[0]].as_str(), tasks))
        });
        let RankLayout { assignments: assigned, warnings } = layout::assign_ranks(nodes, nproc)?;
        self.awaited = (0..self.tasks.len()).filter(|&agent| !self.is_left_out(agent)).collect();
        self.agent_of = vec![0; assigned.iter().map(Vec::len).sum()];
        let mut assignments = vec![Vec::new(); self.tasks.len()];
        for (&agent, own) in self.awaited.iter().zip(assigned) {
            own.iter().for_each(|assignment| self.agent_of[assignment.rank as usize] = agent);
            assignments[agent] = own;
        }
        Ok(RankLayout { assignments, warnings })
    }
}
