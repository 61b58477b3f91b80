//! Which agents have joined, which are lost, and which ranks the rest get.

use std::collections::BTreeSet;
use std::time::Instant;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::text::duration::brief;

use super::hosts::Hosts;
use super::timers::JOIN_REMINDER;
use super::worker_set::WorkerSet;
use super::{LeaderAction, LeaderSettings, StartPlan};
use crate::job::layout::{self, TaskResources};
use crate::job::options::JobOptions;

pub struct Membership {
    hosts: Hosts,
    tasks: Vec<TaskResources>,
    /// The agents that have yet to join.
    absent: BTreeSet<usize>,
    options: JobOptions,
    since: Instant,
    has_reminded: bool,
    lost_agents: BTreeSet<usize>,
    /// A node goes as a whole, with any of its agents.
    lost_nodes: BTreeSet<usize>,
    /// The lost nodes that the job has gone on without.
    left_out: BTreeSet<usize>,
}

impl Membership {
    pub fn new(now: Instant, settings: &LeaderSettings) -> Self {
        Self {
            hosts: Hosts { names: settings.nodes.clone(), node_of: settings.agent_nodes.clone() },
            tasks: vec![TaskResources::default(); settings.agent_nodes.len()],
            absent: (0..settings.agent_nodes.len()).collect(),
            options: settings.options.clone(),
            since: now,
            has_reminded: false,
            lost_agents: BTreeSet::new(),
            lost_nodes: BTreeSet::new(),
            left_out: BTreeSet::new(),
        }
    }

    pub fn host(&self, agent: usize) -> String {
        self.hosts.of_agents([&agent])
    }

    pub fn node(&self, agent: usize) -> usize {
        self.hosts.node_of[agent]
    }

    pub fn name(&self, node: usize) -> &str {
        &self.hosts.names[node]
    }

    /// Lost nodes do not count.
    pub fn node_count(&self) -> usize {
        self.hosts.names.len() - self.lost_nodes.len()
    }

    /// Returns each failed check with its node.
    pub fn failed_checks(&mut self) -> Result<Vec<(usize, Error)>> {
        self.learn_nodes()?;
        let failures = self.tasks.iter().zip(&self.hosts.node_of).filter_map(|(task, &node)| {
            let (flag, why) = task.failed_check.as_ref()?;
            let error = Error::failed(format_args!("{} failed {flag}", self.name(node))).note(why);
            (!self.lost_nodes.contains(&node)).then_some((node, error))
        });
        Ok(failures.collect())
    }

    pub fn join(&mut self, agent: usize, task: TaskResources) {
        if let Some((host, 0)) = &task.place {
            self.hosts.names[self.hosts.node_of[agent]].clone_from(host);
        }
        self.tasks[agent] = task;
        self.absent.remove(&agent);
    }

    pub fn absent(&self) -> Vec<usize> {
        self.absent.iter().copied().collect()
    }

    pub fn is_complete(&self) -> bool {
        self.absent.is_empty()
    }

    pub fn join_deadline(&self) -> Instant {
        let timeout = self.options.join_timeout;
        self.since + if self.has_reminded { timeout } else { timeout.min(JOIN_REMINDER) }
    }

    /// Fails when the wait for the absent agents is over.
    pub fn await_absent(&mut self, now: Instant, out: &mut Vec<LeaderAction>) -> Result<()> {
        if now < self.join_deadline() {
            return Ok(());
        }
        let (timeout, hosts) = (self.options.join_timeout, self.hosts.of_agents(&self.absent));
        if now >= self.since + timeout {
            let error = format!("waited {} for the tasks on {hosts} to join", brief(timeout));
            let help = "see their output for errors; they must reach this node over TCP, and share its run directory or its DDPL_TOKEN";
            return Err(Error::failed(error).help(help));
        }
        self.has_reminded = true;
        out.push(LeaderAction::Say(format!("waiting for the tasks on {hosts} to join")));
        Ok(())
    }

    /// Returns whether it had joined.
    pub fn lose(&mut self, agent: usize) -> bool {
        self.lost_agents.insert(agent);
        self.lost_nodes.insert(self.hosts.node_of[agent]);
        !self.absent.remove(&agent)
    }

    pub fn is_lost(&self, agent: usize) -> bool {
        self.lost_agents.contains(&agent)
    }

    pub fn is_given_up(&self, agent: usize) -> bool {
        self.lost_nodes.contains(&self.node(agent))
    }

    pub fn is_left_out(&self, agent: usize) -> bool {
        self.left_out.contains(&self.hosts.node_of[agent])
    }

    pub fn may_shrink(&self) -> bool {
        self.may_shrink_without(&BTreeSet::new())
    }

    /// The job never goes on without the leader's own node.
    pub fn may_shrink_without(&self, nodes: &BTreeSet<usize>) -> bool {
        let gone = &self.lost_nodes | nodes;
        let left = self.hosts.names.len() - gone.len();
        !gone.contains(&0)
            && self.options.nodes.as_ref().is_some_and(|nodes| left >= *nodes.start())
    }

    /// Their agents stay, and get no ranks.
    pub fn give_up_nodes(&mut self, nodes: BTreeSet<usize>) {
        self.lost_nodes.extend(nodes);
    }

    /// Returns whether the next workers would have the same ranks in the same places.
    pub fn is_unchanged(&self) -> bool {
        self.left_out == self.lost_nodes
    }

    /// Returns the names of those that are new.
    pub fn leave_out_lost_nodes(&mut self) -> Vec<String> {
        let earlier = std::mem::replace(&mut self.left_out, self.lost_nodes.clone());
        self.lost_nodes.difference(&earlier).map(|&node| self.hosts.names[node].clone()).collect()
    }

    /// Takes the nodes from what the agents said. Under MPI they were only a guess until now.
    fn learn_nodes(&mut self) -> Result<()> {
        let places = self.tasks.iter().map(|task| task.place.as_ref()).collect::<Option<Vec<_>>>();
        let Some(places) = places.filter(|_| self.lost_nodes.is_empty()) else { return Ok(()) };
        let mut hosts = Hosts::default();
        for (host, local) in places {
            if *local == 0 {
                hosts.names.push(host.clone());
            } else if hosts.names.last() != Some(host) {
                let error = format!("the tasks on {host} do not have consecutive ranks");
                let help =
                    "fill one node after another: --map-by slot in Open MPI, -ppn N in MPICH";
                return Err(Error::input(error).help(help));
            }
            hosts.node_of.push(hosts.names.len() - 1);
        }
        self.hosts = hosts;
        Ok(())
    }

    /// The workers that follow `last`. Agents that are left out get no ranks.
    pub fn start(
        &mut self,
        last: &WorkerSet,
        copy: Option<usize>,
        checkpoint: Option<String>,
        out: &mut Vec<LeaderAction>,
    ) -> Result<WorkerSet> {
        self.learn_nodes()?;
        let mut rest = &self.tasks[..];
        let nodes = self.hosts.node_of.chunk_by(PartialEq::eq).filter_map(|agents| {
            let tasks = rest.split_off(..agents.len())?;
            (!self.left_out.contains(&agents[0])).then(|| (&*self.hosts.names[agents[0]], tasks))
        });
        let layout = layout::assign_ranks(nodes, self.options.nproc)?;
        let agents =
            BTreeSet::from_iter((0..self.tasks.len()).filter(|&agent| !self.is_left_out(agent)));
        let mut agent_of = vec![0; layout.assignments.iter().map(Vec::len).sum()];
        let mut assignments = vec![Vec::new(); self.tasks.len()];
        for (&agent, own) in agents.iter().zip(layout.assignments) {
            for assignment in &own {
                agent_of[assignment.rank as usize] = agent;
            }
            assignments[agent] = own;
        }
        let (generation, hosts) = (last.generation + 1, self.hosts.clone());
        out.extend(layout.warnings.into_iter().filter(|_| generation == 1).map(LeaderAction::Warn));
        let (agent_nodes, lost_nodes) =
            (hosts.node_of.clone(), Vec::from_iter(self.left_out.clone()));
        let gpus = layout.gpus;
        let plan =
            StartPlan { generation, assignments, gpus, agent_nodes, lost_nodes, copy, checkpoint };
        out.push(LeaderAction::Start(plan));
        let (live, finished) = ((0..agent_of.len() as u32).collect(), BTreeSet::new());
        Ok(WorkerSet { generation, hosts, agent_of, agents, live, finished, ..*last })
    }
}
