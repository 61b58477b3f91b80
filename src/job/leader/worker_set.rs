//! The members of a generation. Its parts all read this, and only the generation changes it.

use std::collections::BTreeSet;
use std::time::Instant;

use super::LeaderAction;
use super::hosts::Hosts;
use crate::job::options::JobOptions;
use crate::job::protocol::{Order, WorkerOrder};

#[derive(Default)]
pub struct WorkerSet {
    /// 0 stands for the time before the first start, and has no workers.
    pub generation: u32,
    pub hosts: Hosts,
    /// It is indexed by rank.
    pub agent_of: Vec<usize>,
    /// The agents that were told to start.
    pub agents: BTreeSet<usize>,
    /// The ranks that have not exited.
    pub live: BTreeSet<u32>,
    /// The ranks that exited with 0 unasked.
    pub finished: BTreeSet<u32>,
    pub uses_channel: bool,
}

/// What a generation lends each of its parts, to decide by and to put its decisions in.
pub struct PartContext<'a> {
    pub now: Instant,
    pub workers: &'a WorkerSet,
    pub options: &'a JobOptions,
    pub out: &'a mut Vec<LeaderAction>,
}

impl PartContext<'_> {
    pub fn is_due(&self, at: Option<Instant>) -> bool {
        at.is_some_and(|at| self.now >= at)
    }

    pub fn broadcast(&mut self, order: WorkerOrder) {
        self.out.push(LeaderAction::Broadcast(Order::Workers(self.workers.generation, order)));
    }

    pub fn warn(&mut self, text: String) {
        self.out.push(LeaderAction::Warn(text));
    }
}

impl WorkerSet {
    pub fn is_finished(&self) -> bool {
        !self.finished.is_empty() && self.finished.len() == self.agent_of.len()
    }

    /// Returns "ranks 0-2, 5 on n1, n2" or the like. The ranks must be in order.
    pub fn name_ranks<'a>(&self, ranks: impl IntoIterator<Item = &'a u32>) -> String {
        let ranks = Vec::from_iter(ranks.into_iter().copied());
        let agents = ranks.iter().map(|&rank| &self.agent_of[rank as usize]);
        format!("{} on {}", ddpl_shared::ranks::name_ranks(&ranks), self.hosts.of_agents(agents))
    }
}
