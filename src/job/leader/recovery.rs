//! What follows a failure: which one is the cause, and whether the job goes on.

use std::collections::BTreeSet;
use std::time::Instant;

use ddpl_shared::error::{Error, ErrorKind};
use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::list;

use super::LeaderAction::{self, Record, Say, Warn};
use super::bad_nodes::Aftermath;
use super::timers::KILL_SKEW;
use crate::cluster::slurm::controller::NODE_DOWN_TIMEOUT;
use crate::job::failure::Failure;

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
        let is_certain =
            failure.status.is_certainly_a_cause() || failure.symptom.node_fault.is_some();
        let kind = if failure.is_permanent() {
            FailureKind::Permanent
        } else if is_certain {
            FailureKind::Certain
        } else {
            FailureKind::MaybeSecondary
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
    /// This is absent unless the cause is a worker's failure.
    origin: Option<Origin>,
    has_looked_for_bad_nodes: bool,
    /// How the job gets away from them.
    escape: Option<Remedy>,
    /// It came when the job was stopping already.
    is_late: bool,
    loss: Option<NodeLoss>,
    /// Lost agents whose connections nothing has closed, so it may be their nodes that are dead.
    silent: BTreeSet<usize>,
}

pub struct Origin {
    pub node: usize,
    pub telling_line: Option<String>,
}

#[derive(Clone, Copy)]
pub struct NodeLoss {
    pub noticed: Instant,
    /// When the lost agents have certainly stopped their workers.
    pub fenced: Instant,
    pub may_shrink: bool,
}

impl Incident {
    fn is_permanent(&self) -> bool {
        self.cause.1 == FailureKind::Permanent
    }
}

impl Recovery {
    pub fn new(max_restarts: u32) -> Self {
        Self { max_restarts, ..Self::default() }
    }

    /// The first failure stands, unless it may be the echo of a later one.
    pub fn fail(&mut self, cause: JobFailure, origin: Option<Origin>, is_late: bool) {
        match &mut self.incident {
            None => {
                let (has_looked_for_bad_nodes, escape, loss, silent) = Default::default();
                self.incident = Some(Incident {
                    cause,
                    origin,
                    has_looked_for_bad_nodes,
                    escape,
                    is_late,
                    loss,
                    silent,
                })
            }
            Some(incident)
                if incident.cause.1 == FailureKind::MaybeSecondary
                    && cause.1 != incident.cause.1 =>
            {
                (incident.cause, incident.origin) = (cause, origin)
            }
            Some(_) => {}
        }
    }

    /// A divergence explains any crash that it has led to, and no remedy helps against it.
    pub fn diverged(&mut self, step: u64, what: &str) {
        let text = format!("training has diverged: {what} is not finite at step {step}");
        self.incident.take_if(|incident| incident.cause.0.kind != ErrorKind::Diverged);
        let error = Error::new(ErrorKind::Diverged, text);
        self.fail(JobFailure(error, FailureKind::Permanent), None, false);
    }

    pub fn may_restart(&self) -> bool {
        self.restarts < self.max_restarts
    }

    /// Returns something once for each incident that a bad node could explain.
    pub fn take_aftermath(&mut self, nodes: usize) -> Option<Aftermath> {
        let may_restart = self.may_restart();
        let incident = self.incident.as_mut().filter(|incident| !incident.is_permanent())?;
        let is_first = !std::mem::replace(&mut incident.has_looked_for_bad_nodes, true);
        let origin = incident.origin.as_ref().map(|origin| origin.node);
        is_first.then_some(Aftermath { nodes, origin, may_restart })
    }

    /// Returns nothing if there is no way, and the node must not be used either.
    pub fn escape(&mut self, remedy: Option<Remedy>) {
        let Some(incident) = &mut self.incident else { return };
        incident.escape = remedy;
        if remedy.is_none() {
            incident.cause.1 = FailureKind::Permanent;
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
        if let Some(incident) = &mut self.incident {
            incident.silent.remove(&agent);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.incident.is_some()
    }

    pub fn has_lost_a_node(&self) -> bool {
        self.incident.as_ref().is_some_and(|incident| incident.loss.is_some())
    }

    pub fn remedy(&self) -> Option<Remedy> {
        let incident = self.incident.as_ref().filter(|incident| !incident.is_permanent())?;
        match (incident.loss, incident.escape) {
            (Some(NodeLoss { may_shrink: false, .. }), _) => Some(Remedy::Requeue),
            (_, Some(remedy)) => Some(remedy),
            (Some(_), None) => Some(Remedy::Shrink),
            (None, None) => self.may_restart().then_some(Remedy::Restart),
        }
    }

    /// `forgives_late` if a crash in the middle of a stop is not to cost the requeue.
    pub fn is_final(&self, forgives_late: bool) -> bool {
        let Some(incident) = &self.incident else { return false };
        let is_forgiven = forgives_late && incident.is_late && !incident.is_permanent();
        self.remedy().is_none() && !is_forgiven
    }

    /// Returns until when `remedy` must wait.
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
        let Some(Incident { cause, .. }) = self.incident.take() else { return };
        self.restarts += u32::from(lost_nodes.is_empty());
        let plan = if lost_nodes.is_empty() {
            format!("restarting the workers ({} of {})", self.restarts, self.max_restarts)
        } else {
            format!("going on without {}", list(lost_nodes.clone()))
        };
        let cause = cause.0.text();
        out.extend([Warn(cause.clone()), Say(plan)]);
        out.push(Record(RunEvent::Restarting { cause, lost_nodes }));
    }

    pub fn telling_line(&self) -> Option<String> {
        self.incident.as_ref()?.origin.as_ref()?.telling_line.clone()
    }

    pub fn error(&self) -> Option<Error> {
        let error = self.incident.as_ref()?.cause.0.clone();
        Some(match self.restarts {
            0 => error,
            count => error.note(format_args!("(after {count} restart(s))")),
        })
    }
}
