//! The names of the agents' nodes, for messages.

use std::collections::BTreeSet;

use ddpl_shared::text::list;

#[derive(Clone, Default)]
pub struct Hosts {
    pub names: Vec<String>,
    /// It is indexed by agent.
    pub node_of: Vec<usize>,
}

impl Hosts {
    pub fn of_agents<'a>(&self, agents: impl IntoIterator<Item = &'a usize>) -> String {
        let nodes = BTreeSet::from_iter(agents.into_iter().map(|&agent| self.node_of[agent]));
        list(nodes.into_iter().map(|node| self.names[node].clone()).collect())
    }
}
