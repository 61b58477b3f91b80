//! One attempt to have Slurm carry out a verdict, and whether to make another.

use std::time::Duration;

use ddpl_shared::error::exit;
use ddpl_shared::run_dir::events::{RunEvent, RunOutcome};
use serde::{Deserialize, Serialize};

use super::verdict::{Facts, SlurmAction, Verdict, decide};
use crate::cluster::slurm::controller::{JobStatus, SlurmError, seems_down};

const ATTEMPTS_IF_REFUSED: u32 = 5;
const PAUSE_IF_REFUSED: Duration = Duration::from_millis(500);
/// A day at least. A controller that is back ends the job long before.
const ATTEMPTS_IF_UNREACHABLE: u32 = 50_000;
const PAUSE_IF_UNREACHABLE: Duration = Duration::from_secs(2);

/// Slurm's controller, for one job.
pub trait Controller {
    fn status(&mut self) -> Result<JobStatus, SlurmError>;
    /// It must leave alone a job that is no longer running. So of several callers only one acts.
    fn requeue(&mut self) -> Result<Requeue, SlurmError>;
    fn forbid_requeue(&mut self) -> Result<(), SlurmError>;
}

#[derive(Default)]
pub struct Requeue {
    pub exclusions: Exclusions,
    /// Another question might not be answered before Slurm kills this one.
    pub is_slurm_busy: bool,
}

/// What Slurm has last said of the job.
#[derive(Clone, Copy, Default, Serialize)]
pub struct LastStatus {
    pub status: Option<JobStatus>,
    /// No signal has come, so the job is neither being preempted nor ended. Under a limit on a
    /// user's calls, the requeue is then the first of them.
    pub is_current: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// What stands, unless there is another attempt.
    pub verdict: Verdict,
    pub obstacle: Option<Obstacle>,
    pub exclusions: Exclusions,
}

/// What became of the job's bad nodes at its requeue.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Exclusions {
    pub nodes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Exclusions {
    /// Returns a line for the user, and an event for the record.
    pub fn news(&self) -> Option<(String, RunEvent)> {
        let text = format!("the job now excludes {}", self.nodes.join(", "));
        (!self.nodes.is_empty()).then(|| (text, RunEvent::Excluded { nodes: self.nodes.clone() }))
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    Refused,
    Unreachable,
}

impl Attempt {
    /// `last` also serves if Slurm gives no newer status.
    pub fn make(
        id: &str,
        mut facts: Facts,
        last: LastStatus,
        controller: &mut impl Controller,
    ) -> Self {
        let status = last.status.filter(|_| last.is_current).or_else(|| controller.status().ok());
        // A job that a requeued one submits inherits its SLURM_RESTART_COUNT.
        facts.requeues =
            status.map_or(facts.requeues, |status| status.requeues.min(facts.requeues));
        let verdict = decide(id, &facts, status.or(last.status).as_ref());
        let settled = |verdict| Self { verdict, obstacle: None, exclusions: Exclusions::default() };
        match verdict.action {
            None | Some(SlurmAction::Exit) => settled(verdict),
            Some(SlurmAction::ForbidRequeue) => {
                let warning = controller.forbid_requeue().err().map(|error| {
                    let why = error.text();
                    format!("Slurm may run job {id} again, since it was preempted: {why}")
                });
                settled(Verdict { warning, ..verdict })
            }
            Some(SlurmAction::Requeue) => match controller.requeue() {
                Ok(Requeue { exclusions, is_slurm_busy: true }) => {
                    Self { exclusions, ..settled(verdict) }
                }
                // scontrol does not say whether it acted.
                Ok(Requeue { exclusions, .. }) => {
                    match decide(id, &facts, controller.status().ok().as_ref()) {
                        too_late if too_late.code != verdict.code => settled(too_late),
                        _ => Self { exclusions, ..settled(verdict) },
                    }
                }
                Err(SlurmError::Unavailable(why)) => Self::failed(id, &why, None),
                Err(SlurmError::Failed(why)) => {
                    let has_answered = !seems_down(&why)
                        && if last.is_current {
                            controller.status().is_ok()
                        } else {
                            status.is_some()
                        };
                    let obstacle =
                        if has_answered { Obstacle::Refused } else { Obstacle::Unreachable };
                    Self::failed(id, &why, Some(obstacle))
                }
            },
        }
    }

    pub fn failed(id: &str, why: &str, obstacle: Option<Obstacle>) -> Self {
        let remark = format!("stopped unfinished, and could not requeue job {id}: {why}");
        let verdict = Verdict::new(RunOutcome::Unfinished, exit::UNFINISHED).saying(remark);
        Self { verdict, obstacle, exclusions: Exclusions::default() }
    }
}

#[derive(Default)]
pub struct Retries {
    refused: u32,
    unreachable: u32,
}

impl Retries {
    /// How long until the next attempt, if there is to be one. Commands that have never worked
    /// here, as in some containers, are not waited for.
    pub fn after(&mut self, attempt: &Attempt, is_worth_a_wait: bool) -> Option<Duration> {
        if attempt.obstacle? == Obstacle::Unreachable && is_worth_a_wait {
            self.unreachable += 1;
            return (self.unreachable < ATTEMPTS_IF_UNREACHABLE).then_some(PAUSE_IF_UNREACHABLE);
        }
        self.refused += 1;
        (self.refused < ATTEMPTS_IF_REFUSED).then_some(PAUSE_IF_REFUSED)
    }

    /// Returns a line for the user once a long wait begins.
    pub fn notice(&self, id: &str, attempt: &Attempt) -> Option<String> {
        let is_first = self.unreachable == 1 && attempt.obstacle == Some(Obstacle::Unreachable);
        is_first.then(|| format!("Slurm does not answer; trying to requeue job {id} until it does"))
    }
}
