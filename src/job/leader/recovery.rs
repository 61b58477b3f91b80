//! What follows a failure: which one is the cause, and whether the job goes on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::LeaderAction::{self, Record, Say, Warn};
use super::hosts::list;
use crate::cluster::slurm::controller::NODE_DOWN_TIMEOUT;
use crate::error::Error;
use crate::job::failure::Failure;
use crate::record::events::RunEvent;

/// `scancel JOB.STEP` kills all tasks without a word. This leader must not outrun its own end, and
/// requeue the job for having lost the others.
const KILL_SKEW: Duration = Duration::from_secs(2);

pub struct JobFailure(pub Error, pub FailureKind);

#[derive(Clone, Copy, PartialEq)]
pub enum FailureKind {
    /// Workers also exit when they lose a peer.
    MaybeSecondary,
    Certain,
    /// Running again would fail again.
    Permanent,
}

impl JobFailure {
    pub fn of_worker(failure: &Failure, host: &str) -> Self {
        let kind = match failure.status.is_certainly_a_cause() {
            _ if failure.is_permanent() => FailureKind::Permanent,
            true => FailureKind::Certain,
            false => FailureKind::MaybeSecondary,
        };
        Self(failure.report(host), kind)
    }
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
    restarts: u32,
    max_restarts: u32,
    /// What has gone wrong since the last start.
    incident: Option<Incident>,
}

struct Incident {
    cause: JobFailure,
    /// It came when the job was stopping already.
    is_late: bool,
    loss: Option<NodeLoss>,
    /// Lost agents whose connections nothing has closed, so it may be their nodes that are dead.
    silent: BTreeSet<usize>,
}

#[derive(Clone, Copy)]
pub struct NodeLoss {
    pub noticed: Instant,
    /// When the lost agents have certainly stopped their workers.
    pub fenced: Instant,
    pub may_shrink: bool,
}

impl Recovery {
    pub fn new(max_restarts: u32) -> Self {
        Self { max_restarts, ..Self::default() }
    }

    /// The first failure stands, unless it may be the echo of a later one.
    pub fn fail(&mut self, cause: JobFailure, is_late: bool) {
        match &mut self.incident {
            None => {
                self.incident =
                    Some(Incident { cause, is_late, loss: None, silent: BTreeSet::new() })
            }
            Some(Incident {
                cause: first @ JobFailure(_, FailureKind::MaybeSecondary), ..
            }) if cause.1 != first.1 => *first = cause,
            Some(_) => {}
        }
    }

    /// Call it after [`Self::fail`].
    pub fn lose(&mut self, new: NodeLoss, silent_agent: Option<usize>) {
        let Some(Incident { loss, silent, .. }) = &mut self.incident else { return };
        *loss = Some(NodeLoss { fenced: loss.unwrap_or(new).fenced.max(new.fenced), ..new });
        silent.extend(silent_agent);
    }

    /// Its node lives, so Slurm will never find it down.
    pub fn came_back(&mut self, agent: usize) {
        self.incident.iter_mut().for_each(|incident| _ = incident.silent.remove(&agent));
    }

    pub fn has_failed(&self) -> bool {
        self.incident.is_some()
    }

    pub fn has_lost_a_node(&self) -> bool {
        self.incident.as_ref().is_some_and(|incident| incident.loss.is_some())
    }

    pub fn remedy(&self) -> Option<Remedy> {
        match self.incident.as_ref().filter(|it| it.cause.1 != FailureKind::Permanent)?.loss {
            Some(loss) => Some(if loss.may_shrink { Remedy::Shrink } else { Remedy::Requeue }),
            None => (self.restarts < self.max_restarts).then_some(Remedy::Restart),
        }
    }

    /// `forgives_late` if a crash in the middle of a stop is not to cost the requeue.
    pub fn is_final(&self, forgives_late: bool) -> bool {
        let is_forgiven =
            |it: &Incident| forgives_late && it.is_late && it.cause.1 != FailureKind::Permanent;
        self.remedy().is_none() && self.incident.as_ref().is_some_and(|it| !is_forgiven(it))
    }

    /// Until when `remedy` must wait.
    pub fn deadline(&self, remedy: Remedy, has_job: bool, can_ask_slurm: bool) -> Option<Instant> {
        let Incident { loss, silent, .. } = self.incident.as_ref()?;
        let loss = (*loss)?;
        match remedy {
            Remedy::Shrink => Some(loss.fenced),
            _ if !silent.is_empty() && can_ask_slurm => Some(loss.noticed + NODE_DOWN_TIMEOUT),
            _ => has_job.then_some(loss.noticed + KILL_SKEW),
        }
    }

    /// Closes the incident: the job goes on, without these nodes.
    pub fn go_on(&mut self, lost_nodes: Vec<String>, out: &mut Vec<LeaderAction>) {
        let Some(Incident { cause, loss, .. }) = self.incident.take() else { return };
        self.restarts += u32::from(loss.is_none());
        let plan = match loss {
            None => format!("restarting the workers ({} of {})", self.restarts, self.max_restarts),
            Some(_) => format!("going on without {}", list(lost_nodes.clone())),
        };
        let cause = cause.0.text;
        out.extend([
            Warn(cause.clone()),
            Say(plan),
            Record(RunEvent::Restarting { cause, lost_nodes }),
        ]);
    }

    pub fn error(&self) -> Option<Error> {
        let error = self.incident.as_ref()?.cause.0.clone();
        Some(match self.restarts {
            0 => error,
            count => error.note(format_args!("(after {count} restart(s))")),
        })
    }
}
