//! What follows a failure: which one is the cause, and whether the job goes on.

use std::time::{Duration, Instant};

use super::{Leader, LeaderAction, Phase};
use crate::cluster::slurm::controller::NODE_DOWN_TIMEOUT;
use crate::duration::brief;
use crate::error::Error;
use crate::job::failure::Failure;
use crate::job::protocol::WorkerOrder;
use crate::record::events::RunEvent;

/// `scancel JOB.STEP` kills all tasks without a word. This leader must not outrun its own end, and
/// requeue the job for having lost the others.
const KILL_SKEW: Duration = Duration::from_secs(2);

/// The failure to report.
pub struct RootCause {
    pub error: Error,
    pub kind: FailureKind,
    /// It came when the job was stopping already.
    pub is_late: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FailureKind {
    /// Workers also exit when they lose a peer.
    MaybeSecondary,
    Certain,
    /// Running again would fail again.
    Permanent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Remedy {
    Restart,
    Shrink,
    /// Only a new allocation will do.
    Requeue,
}

#[derive(Default)]
pub struct Recovery {
    /// How often the workers have been started.
    pub starts: u32,
    restarts: u32,
    /// Since the last start.
    loss: Option<NodeLoss>,
    /// Some processes would not die, and may still hold their GPUs.
    pub has_leftovers: bool,
}

#[derive(Clone, Copy)]
struct NodeLoss {
    noticed: Instant,
    /// When the lost agents have certainly stopped their workers.
    fenced: Instant,
    /// Nothing closed the connection, so it may be the node that is dead.
    is_silent: bool,
}

impl Leader {
    pub(super) fn worker_failed(&mut self, now: Instant, failure: Failure) {
        let error = failure.report(self.membership.host_of_rank(failure.rank));
        let kind = if failure.is_permanent() {
            FailureKind::Permanent
        } else if failure.status.is_certainly_a_cause() {
            FailureKind::Certain
        } else {
            FailureKind::MaybeSecondary
        };
        self.fail(now, error, kind);
    }

    /// The first failure stands, unless it may be the echo of a later one.
    pub(super) fn fail(&mut self, now: Instant, error: Error, kind: FailureKind) {
        match &mut self.cause {
            None => {
                self.cause = Some(RootCause { error, kind, is_late: self.stop_state.is_stopping() })
            }
            Some(first) if first.kind == FailureKind::MaybeSecondary && kind != first.kind => {
                (first.error, first.kind) = (error, kind)
            }
            Some(_) => {}
        }
        self.abort(now);
    }

    pub(super) fn abort(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Running(_)) {
            self.phase = Phase::Aborting { since: now };
            self.broadcast(WorkerOrder::Abort);
        }
    }

    pub(super) fn lose(&mut self, now: Instant, agent: usize, error: Error) {
        self.membership.lose(agent);
        self.actions.push_back(LeaderAction::HangUp(agent));
        let fenced = self.heartbeats.forget(agent);
        let is_silent = fenced.is_some_and(|at| at <= now)
            || self.recovery.loss.is_some_and(|loss| loss.is_silent);
        let is_needed = !matches!(self.phase, Phase::Concluding)
            && !self.is_finished()
            && !self.membership.is_left_out(agent);
        if is_needed {
            let fenced = fenced.unwrap_or(now);
            let fenced = self.recovery.loss.map_or(fenced, |earlier| earlier.fenced.max(fenced));
            self.recovery.loss = Some(NodeLoss { noticed: now, fenced, is_silent });
            self.stop_state.has_lost_a_node = true;
            if is_silent && self.cause.is_none() && self.stop_state.can_ask() && !self.may_shrink()
            {
                let timeout = brief(NODE_DOWN_TIMEOUT);
                let text = format!("{}\n  waiting up to {timeout} for Slurm to notice", error.text);
                self.warn(text);
            }
            self.fail(now, error, FailureKind::Certain);
        }
    }

    pub(super) fn may_shrink(&self) -> bool {
        let survivors = self.membership.surviving_nodes();
        survivors
            .zip(self.settings.options.nodes.as_ref())
            .is_some_and(|(left, nodes)| left >= *nodes.start())
    }

    pub(super) fn remedy(&self) -> Option<Remedy> {
        self.cause.as_ref().filter(|cause| cause.kind != FailureKind::Permanent)?;
        let remedy = match self.recovery.loss {
            Some(_) if self.may_shrink() => Remedy::Shrink,
            Some(_) => Remedy::Requeue,
            None if self.recovery.restarts < self.settings.options.max_restarts => Remedy::Restart,
            None => return None,
        };
        Some(if self.recovery.has_leftovers { Remedy::Requeue } else { remedy })
    }

    pub(super) fn recovery_deadline(&self) -> Option<Instant> {
        let loss = self.recovery.loss?;
        match self.remedy()? {
            Remedy::Shrink => Some(loss.fenced),
            _ if loss.is_silent && self.stop_state.can_ask() => {
                Some(loss.noticed + NODE_DOWN_TIMEOUT)
            }
            _ => self.settings.job.as_ref().map(|_| loss.noticed + KILL_SKEW),
        }
    }

    /// Every worker that can be reached is gone. A stop wins over any remedy.
    pub(super) fn advance_recovery(&mut self, now: Instant) {
        match self.remedy().filter(|_| !self.stop_state.is_stopping()) {
            None => self.phase = Phase::Concluding,
            Some(_) if self.recovery_deadline().is_some_and(|at| now < at) => {}
            Some(Remedy::Requeue) => {
                self.stop_state.give_up_allocation();
                self.phase = Phase::Concluding;
            }
            Some(remedy) => self.start_again(now, remedy),
        }
    }

    fn start_again(&mut self, now: Instant, remedy: Remedy) {
        let cause = self.cause.take().map(|cause| cause.error.text).unwrap_or_default();
        let lost = self.membership.leave_out_lost_nodes();
        let plan = if remedy == Remedy::Restart {
            self.recovery.restarts += 1;
            let (count, most) = (self.recovery.restarts, self.settings.options.max_restarts);
            format!("restarting the workers ({count} of {most})")
        } else {
            format!("going on without {}", self.membership.name_nodes(&lost))
        };
        let lost_nodes = lost.iter().map(|&node| self.membership.node_name(node).into()).collect();
        self.actions.extend([
            LeaderAction::Warn(cause.clone()),
            LeaderAction::Say(plan),
            LeaderAction::Record(RunEvent::Restarting { cause, lost_nodes }),
        ]);
        (self.recovery.loss, self.stop_state.has_lost_a_node) = (None, false);
        self.start(now);
    }

    pub(super) fn final_error(&self) -> Option<Error> {
        let error = self.cause.as_ref()?.error.clone();
        Some(match self.recovery.restarts {
            0 => error,
            count => error.note(format_args!("(after {count} restart(s))")),
        })
    }
}
