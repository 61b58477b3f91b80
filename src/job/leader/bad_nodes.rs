//! Which nodes a failure points at.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::run_dir::events::History;

use crate::job::failure::{Failure, Symptom, WorkerStatus};

/// So many failures in a row that begin on one node are held against it.
const CRASHES_IN_A_ROW: u32 = 3;
/// A job of one node has no other to compare with. If this many were no better, the fault is its own.
const LONE_NODES_TRIED: u32 = 2;

pub struct BadNodes {
    /// These two hold each node's first failure and its fault, since the last start.
    failures: BTreeMap<usize, (WorkerStatus, String)>,
    faults: BTreeMap<usize, NodeFault>,
    /// These nodes have had a restart for a fault that may pass.
    retried: BTreeSet<usize>,
    /// Where the latest failures began, and how many.
    streak: Option<(usize, u32)>,
    /// How many were blamed since the job last got anywhere.
    fruitless: u32,
}

/// How the job stands once its workers are gone.
pub struct Aftermath {
    pub nodes: usize,
    /// This is the node of the failure that is taken to be the cause.
    pub origin: Option<usize>,
    pub may_restart: bool,
}

impl BadNodes {
    pub fn new(history: &History) -> Self {
        let (failures, faults, retried, streak) = Default::default();
        Self { failures, faults, retried, streak, fruitless: history.fruitless_blames }
    }

    pub fn has_failed_check(&self) -> bool {
        self.faults.values().any(|&fault| fault == NodeFault::Check)
    }

    pub fn note_progress(&mut self) {
        self.fruitless = 0;
    }

    pub fn suspect(&mut self, node: usize, fault: NodeFault) {
        let known = self.faults.entry(node).or_insert(fault);
        if known.may_pass() {
            *known = fault;
        }
    }

    /// Returns whether to let the other nodes run on a little, to see if they fail alike.
    pub fn hear(&mut self, node: usize, failure: &Failure, may_restart: bool) -> bool {
        let Symptom { node_fault, gist, .. } = &failure.symptom;
        self.failures.entry(node).or_insert_with(|| (failure.status.clone(), gist.clone()));
        if let Some(fault) = *node_fault {
            self.suspect(node, fault);
        }
        let are_all_faults = self.failures.keys().all(|node| self.faults.contains_key(node));
        let ends_streak =
            self.failures.len() == 1 && !may_restart && self.would_blame_crashes(node);
        !failure.is_permanent() && (are_all_faults || ends_streak)
    }

    fn would_blame_crashes(&self, origin: usize) -> bool {
        let is_long = |(node, count)| node == origin && count + 1 >= CRASHES_IN_A_ROW;
        self.fruitless == 0 && self.streak.is_some_and(is_long)
    }

    /// Call it once for each incident.
    pub fn judge(&mut self, aftermath: Aftermath) -> BTreeMap<usize, NodeFault> {
        let Aftermath { nodes, origin, may_restart } = aftermath;
        let (failures, mut faults) =
            (std::mem::take(&mut self.failures), std::mem::take(&mut self.faults));
        let is_alone = |node| {
            failures.values().filter(|&other| Some(other) == failures.get(&node)).count() == 1
        };
        let origin = origin.filter(|&node| is_alone(node) && nodes > 1);
        if let Some(node) = origin.filter(|&node| !may_restart && self.would_blame_crashes(node)) {
            faults.entry(node).or_insert(NodeFault::Crashes);
        }
        let so_far =
            self.streak.filter(|&(node, _)| Some(node) == origin).map_or(0, |(_, count)| count);
        self.streak = origin.map(|node| (node, so_far + 1));
        if faults.len() >= nodes && (nodes > 1 || self.fruitless >= LONE_NODES_TRIED) {
            return BTreeMap::new();
        }
        faults
            .retain(|&node, fault| !(fault.may_pass() && may_restart && self.retried.insert(node)));
        faults
    }

    pub fn note_blame(&mut self) {
        self.fruitless += 1;
    }
}
