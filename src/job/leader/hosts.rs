//! The names of the agents' nodes, for messages.

use std::collections::BTreeSet;

const MAX_SHOWN: usize = 16;

#[derive(Clone, Default)]
pub struct Hosts {
    pub names: Vec<String>,
    /// For each agent.
    pub node_of: Vec<usize>,
}

pub fn list(items: Vec<String>) -> String {
    match items.split_at_checked(MAX_SHOWN) {
        Some((shown, more @ [_, ..])) => format!("{} and {} more", shown.join(", "), more.len()),
        _ => items.join(", "),
    }
}

impl Hosts {
    pub fn of_agents<'a>(&self, agents: impl IntoIterator<Item = &'a usize>) -> String {
        let nodes = BTreeSet::from_iter(agents.into_iter().map(|&agent| self.node_of[agent]));
        list(nodes.into_iter().map(|node| self.names[node].clone()).collect())
    }
}
