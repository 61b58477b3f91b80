//! What the leader does about failures and lost nodes, from the facts of its parts.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ddpl_shared::error::Error;
use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::brief;

use super::bad_nodes::Judgement;
use super::recovery::{FailureKind, JobFailure, NodeLoss, Origin, Remedy};
use super::timers::SAME_FAULT_TIMEOUT;
use super::{Leader, LeaderAction, Phase};
use crate::cluster::slurm::controller::NODE_DOWN_TIMEOUT;
use crate::job::failure::Failure;
use crate::job::verdict::{Cause, Facts};

impl Leader {
    pub(super) fn fail(&mut self, now: Instant, failure: JobFailure) {
        self.recovery.fail(failure, None, self.stop.is_stopping());
        self.generation.abort(now, Duration::ZERO);
    }

    pub(super) fn worker_failed(&mut self, now: Instant, agent: usize, failure: &Failure) {
        let node = self.membership.node(agent);
        if failure.symptom.is_out_of_memory {
            self.memory.ran_out_of_memory(&mut self.actions);
        }
        let step = self.generation.last_step();
        let is_in_doubt = self.bad_nodes.hear(node, failure, step, self.recovery.may_restart());
        let waits = is_in_doubt
            && self.membership.node_count() > 1
            && self.escape(&[node].into()).is_some();
        let origin = Origin { node, telling_line: failure.symptom.cause.clone() };
        let failure = JobFailure::of_worker(failure, self.membership.name(node));
        self.recovery.fail(failure, Some(origin), self.stop.is_stopping());
        self.generation.abort(now, if waits { SAME_FAULT_TIMEOUT } else { Duration::ZERO });
    }

    /// How the job could get away from these nodes.
    fn escape(&self, nodes: &BTreeSet<usize>) -> Option<Remedy> {
        if self.membership.may_shrink_without(nodes) {
            return Some(Remedy::Shrink);
        }
        let facts = Facts { is_resumable: true, ..self.facts(Cause::Stopped) };
        self.requeuer.would_requeue(&facts).then_some(Remedy::Requeue)
    }

    fn leave_bad_nodes(&mut self) {
        let Some(aftermath) = self.recovery.take_aftermath(self.membership.node_count()) else {
            return;
        };
        for &agent in self.generation.leftovers() {
            self.bad_nodes.suspect(self.membership.node(agent), NodeFault::Leftovers);
        }
        let has_failed_check = self.bad_nodes.has_failed_check();
        let Judgement { bad: mut faults, cleared } =
            self.bad_nodes.judge(aftermath, |node| self.membership.name(node).into());
        for (node, rank) in cleared {
            self.warn(format!(
                "the same error has followed rank {rank} to another node, so {node} was not to blame"
            ));
            self.actions.push(LeaderAction::Record(RunEvent::NodeCleared { node }));
        }
        // Crashes are weak evidence: too weak for a requeue that only the batch script could try.
        let may_shrink = self.membership.may_shrink_without(&faults.keys().copied().collect());
        faults.retain(|_, (fault, _)| {
            *fault != NodeFault::Crashes || may_shrink || self.stop.last_status().is_some()
        });
        let nodes = BTreeSet::from_iter(faults.keys().copied());
        let escape = self.escape(&nodes).filter(|_| !nodes.is_empty());
        if escape.is_some() || has_failed_check {
            self.recovery.escape(escape);
        }
        if escape.is_none() {
            return;
        }
        for (node, (fault, failure)) in faults {
            let (node, reason) = (self.membership.name(node).to_owned(), fault.to_string());
            self.warn(format!("{node} seems to be a bad node: {reason}"));
            self.bad_nodes.note_blame(&node, failure.clone());
            self.actions.push(LeaderAction::Record(RunEvent::BadNode { node, reason, failure }));
        }
        self.membership.give_up_nodes(nodes);
    }

    /// Fails while no worker is running.
    pub(super) fn give_up(&mut self, now: Instant, error: Error) {
        self.phase = Phase::Concluding;
        self.fail(now, JobFailure(error, FailureKind::Permanent));
    }

    pub(super) fn lose(&mut self, now: Instant, agent: usize, error: Error) {
        let (node, had_joined) = (self.membership.host(agent), self.membership.lose(agent));
        self.actions.push(LeaderAction::Record(RunEvent::AgentLost { node, had_joined }));
        self.generation.lose(agent);
        self.store.lose(agent);
        if self.generation.workers().agent_of.contains(&agent) {
            self.memory.lose(agent);
        }
        self.actions.push(LeaderAction::HangUp(agent));
        let fenced = self.heartbeats.forget(now, agent);
        let is_done = self.generation.workers().is_finished();
        if is_done || self.phase == Phase::Concluding || self.membership.is_left_out(agent) {
            return;
        }
        let is_silent = fenced.is_some_and(|at| at <= now);
        let may_shrink = self.membership.may_shrink();
        if is_silent && !may_shrink && !self.recovery.has_failed() && self.stop.can_ask() {
            let timeout = brief(NODE_DOWN_TIMEOUT);
            self.warn(format!("{}\n  waiting up to {timeout} for Slurm to notice", error.text()));
        }
        self.fail(now, JobFailure(error, FailureKind::Certain));
        let fenced = fenced.unwrap_or(now);
        self.recovery
            .lose(NodeLoss { noticed: now, fenced, may_shrink }, is_silent.then_some(agent));
    }

    pub(super) fn remedy(&self) -> Option<Remedy> {
        let remedy = self.recovery.remedy()?;
        let is_in_the_way =
            self.generation.leftovers().iter().any(|&agent| !self.membership.is_given_up(agent));
        Some(if is_in_the_way { Remedy::Requeue } else { remedy })
    }

    pub(super) fn recovery_deadline(&self) -> Option<Instant> {
        self.recovery.deadline(self.remedy()?, self.settings.job.is_some(), self.stop.can_ask())
    }

    /// A stop wins over any remedy, and finished work needs none.
    fn next_remedy(&self) -> Option<Remedy> {
        let is_over = self.stop.is_stopping() || self.generation.workers().is_finished();
        self.remedy().filter(|_| !is_over)
    }

    /// Only workers in the same places can go on from memory.
    pub(super) fn waits_for_disk(&self) -> bool {
        let is_in_place = self.next_remedy() == Some(Remedy::Restart)
            && self.membership.is_unchanged()
            && self.memory.serves_a_restart();
        !self.store.is_settled() || (!is_in_place && !self.memory.is_settled())
    }

    pub(super) fn recover(&mut self, now: Instant) {
        self.leave_bad_nodes();
        match self.next_remedy() {
            _ if self.waits_for_disk() => {}
            None => self.phase = Phase::Concluding,
            Some(_) if self.recovery_deadline().is_some_and(|at| now < at) => {}
            Some(Remedy::Requeue) => {
                self.stop.give_up_allocation();
                self.phase = Phase::Concluding;
            }
            Some(Remedy::Restart | Remedy::Shrink) => {
                if !self.has_searched(now) {
                    return;
                }
                let copy = self.memory.workers_start(self.membership.is_unchanged());
                self.recovery.go_on(self.membership.leave_out_lost_nodes(), &mut self.actions);
                self.start(now, copy);
            }
        }
    }
}
