//! Which nodes a failure points at.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::run_dir::events::{BlamedFailure, History};

use crate::job::failure::{Failure, Symptom, WorkerStatus};

/// So many failures in a row that begin on one node are held against it.
const CRASHES_IN_A_ROW: u32 = 3;
/// A job of one node has no other to compare with. If this many were no better, the fault is its own.
const LONE_NODES_TRIED: u32 = 2;

pub struct BadNodes {
    /// These two hold each node's first failure and its fault, since the last start.
    failures: BTreeMap<usize, (WorkerStatus, BlamedFailure)>,
    faults: BTreeMap<usize, NodeFault>,
    /// These nodes have had a restart for a fault that may pass.
    retried: BTreeSet<usize>,
    /// Where the latest failures began, and how many.
    streak: Option<(usize, u32)>,
    /// How many were blamed since the job last got anywhere.
    fruitless: u32,
    /// The failures that were held against nodes. One has no node once it is known to be the script's.
    suspects: Vec<(Option<String>, BlamedFailure)>,
}

#[derive(Default)]
pub struct Judgement {
    pub bad: BTreeMap<usize, (NodeFault, Option<BlamedFailure>)>,
    /// The nodes that were blamed for what has now happened on another, each with the rank.
    pub cleared: Vec<(String, u32)>,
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
        let suspects = history.suspects.iter().cloned();
        let suspects = suspects.map(|(node, failure)| (Some(node), failure)).collect();
        Self { failures, faults, retried, streak, fruitless: history.fruitless_blames, suspects }
    }

    pub fn has_failed_check(&self) -> bool {
        self.faults.values().any(|&fault| fault == NodeFault::Check)
    }

    pub fn note_progress(&mut self, saved: u64) {
        self.suspects.retain(|(_, failure)| !failure.is_passed_at(saved));
        self.fruitless = 0;
    }

    pub fn suspect(&mut self, node: usize, fault: NodeFault) {
        let known = self.faults.entry(node).or_insert(fault);
        if known.may_pass() {
            *known = fault;
        }
    }

    /// Returns whether to let the other nodes run on a little, to see if they fail alike.
    pub fn hear(
        &mut self,
        node: usize,
        failure: &Failure,
        step: Option<u64>,
        may_restart: bool,
    ) -> bool {
        let Symptom { node_fault, gist, .. } = &failure.symptom;
        let blamed = BlamedFailure { rank: failure.rank, gist: gist.clone(), step };
        self.failures.entry(node).or_insert((failure.status.clone(), blamed));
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
    pub fn judge(&mut self, aftermath: Aftermath, name: impl Fn(usize) -> String) -> Judgement {
        let failures = std::mem::take(&mut self.failures);
        let mut judgement = Judgement::default();
        let mut faults = self.faults_of_some_nodes(aftermath, &failures);
        for (&node, (_, failure)) in &failures {
            for (suspect, earlier) in &mut self.suspects {
                let is_same = (earlier.rank, &earlier.gist) == (failure.rank, &failure.gist);
                if is_same && *suspect != Some(name(node)) {
                    judgement.cleared.extend(suspect.take().map(|node| (node, failure.rank)));
                    faults.retain(|&other, &mut fault| {
                        other != node || fault == NodeFault::Leftovers
                    });
                }
            }
        }
        for (node, fault) in faults {
            let failure = failures.get(&node).map(|(_, failure)| failure.clone());
            judgement.bad.insert(node, (fault, failure));
        }
        judgement
    }

    /// There are none if every node has one.
    fn faults_of_some_nodes(
        &mut self,
        Aftermath { nodes, origin, may_restart }: Aftermath,
        failures: &BTreeMap<usize, (WorkerStatus, BlamedFailure)>,
    ) -> BTreeMap<usize, NodeFault> {
        let mut faults = std::mem::take(&mut self.faults);
        let look =
            |node: &usize| failures.get(node).map(|(status, failure)| (status, &failure.gist));
        let is_alone =
            |node| failures.keys().filter(|other| look(other) == look(&node)).count() == 1;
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

    pub fn note_blame(&mut self, node: &str, failure: Option<BlamedFailure>) {
        self.fruitless += 1;
        self.suspects.extend(failure.map(|failure| (Some(node.into()), failure)));
    }
}
