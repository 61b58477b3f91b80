//! Who has joined, who has which rank, and who is still at work.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::job::layout::{self, Layout, Nproc, Task};

const MAX_HOSTS_SHOWN: usize = 16;

pub struct Roster {
    nodes: Vec<String>,
    /// For each agent.
    node_of: Vec<usize>,
    tasks: Vec<Task>,
    /// For each rank, once they are dealt.
    agent_of: Vec<usize>,
    /// Agents that have yet to join, and later agents whose workers are not gone.
    awaited: BTreeSet<usize>,
}

impl Roster {
    pub fn new(nodes: Vec<String>, node_of: Vec<usize>) -> Self {
        let agents = node_of.len();
        Self {
            nodes,
            node_of,
            tasks: vec![Task::default(); agents],
            agent_of: Vec::new(),
            awaited: (0..agents).collect(),
        }
    }

    pub fn agents(&self) -> usize {
        self.node_of.len()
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

    pub fn join(&mut self, agent: usize, task: Task) {
        self.tasks[agent] = task;
        self.awaited.remove(&agent);
    }

    pub fn leave(&mut self, agent: usize) {
        self.awaited.remove(&agent);
    }

    pub fn awaits_nobody(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn awaited_hosts(&self) -> String {
        let nodes: BTreeSet<_> = self.awaited.iter().map(|&agent| self.node_of[agent]).collect();
        let shown: Vec<_> =
            nodes.iter().take(MAX_HOSTS_SHOWN).map(|&node| self.nodes[node].as_str()).collect();
        let more = if nodes.len() > shown.len() {
            format!(" and {} more", nodes.len() - shown.len())
        } else {
            String::new()
        };
        shown.join(", ") + &more
    }

    pub fn deal(&mut self, nproc: Nproc) -> Result<Layout> {
        let mut rest = &self.tasks[..];
        let nodes = self.node_of.chunk_by(PartialEq::eq).map(|agents| {
            (self.nodes[agents[0]].as_str(), rest.split_off(..agents.len()).unwrap_or_default())
        });
        let layout = layout::deal(nodes, nproc)?;
        self.agent_of = vec![0; layout.seats.iter().map(Vec::len).sum()];
        for (agent, seats) in layout.seats.iter().enumerate() {
            seats.iter().for_each(|seat| self.agent_of[seat.rank as usize] = agent);
        }
        self.awaited = (0..self.agents()).collect();
        Ok(layout)
    }
}
