//! The leader's share of the verdict: it weighs the progress, keeps the record up to date for those
//! who may outlive it, and tries Slurm until the verdict is carried out.

use std::time::Instant;

use ddpl_shared::run_dir::events::{Actor, RunEvent, RunOutcome};

use super::{LeaderAction, LeaderSettings};
use crate::job::attempt::{Attempt, LastStatus, Retries};
use crate::job::verdict::{Cause, Facts, SlurmAction, Verdict, decide};

pub struct Requeuer {
    id: String,
    /// Only this job's saves count.
    highest_saved: Option<u64>,
    /// Runs in a row that saved no higher step, this one included.
    idle_runs: u32,
    /// What the record was last held against, and what it says.
    recorded: Option<(Facts, RunEvent)>,
    state: RequeueState,
    retries: Retries,
}

/// An attempt is early if the workers were still saving.
enum RequeueState {
    Idle,
    Asked { is_early: bool },
    PausedUntil(Instant),
    Settled { verdict: Verdict, is_early: bool },
}

impl Requeuer {
    pub fn new(settings: &LeaderSettings) -> Self {
        Self {
            id: settings.job.as_ref().map(|job| job.id.clone()).unwrap_or_default(),
            highest_saved: settings.history.highest_saved,
            idle_runs: settings.history.idle_runs + 1,
            recorded: None,
            state: RequeueState::Idle,
            retries: Retries::default(),
        }
    }

    /// Returns whether the job has never got so far.
    pub fn note_save(&mut self, step: u64) -> bool {
        let is_progress = Some(step) > self.highest_saved;
        if is_progress {
            (self.highest_saved, self.idle_runs) = (Some(step), 0);
        }
        is_progress
    }

    pub fn highest_saved(&self) -> Option<u64> {
        self.highest_saved
    }

    pub fn has_requeued(&self) -> bool {
        matches!(&self.state, RequeueState::Settled { verdict, .. }
            if verdict.outcome == RunOutcome::Requeued && verdict.action != Some(SlurmAction::Exit))
    }

    /// The last attempt asks Slurm itself what has become of the job, so the TERM that its requeue
    /// brings needs no other question.
    pub fn explains_term(&self) -> bool {
        matches!(
            self.state,
            RequeueState::Asked { is_early: false } | RequeueState::Settled { is_early: false, .. }
        )
    }

    pub fn idle_runs(&self) -> u32 {
        self.idle_runs
    }

    pub fn would_requeue(&self, facts: &Facts) -> bool {
        decide(&self.id, facts, None).needs_requeue()
    }

    /// `facts` are those that hold if the leader dies now.
    pub fn keep_record(&mut self, facts: Facts, out: &mut Vec<LeaderAction>) {
        if !facts.is_batch_job || self.recorded.as_ref().is_some_and(|(old, _)| *old == facts) {
            return;
        }
        let verdict = decide(&self.id, &facts, None);
        let (requeue, exit_code) = (verdict.needs_requeue(), verdict.code);
        let event = RunEvent::Verdict { by: Actor::Leader, requeue, exit_code };
        if self.recorded.replace((facts, event.clone())).is_none_or(|(_, old)| old != event) {
            out.push(LeaderAction::Record(event));
        }
    }

    pub fn attempted(
        &mut self,
        now: Instant,
        attempt: Attempt,
        has_slurm_answered: bool,
        out: &mut Vec<LeaderAction>,
    ) {
        let RequeueState::Asked { is_early } = self.state else { return };
        let pause = self.retries.after(&attempt, has_slurm_answered);
        if let Some(notice) = self.retries.notice(&self.id, &attempt) {
            out.push(LeaderAction::Warn(notice));
            out.push(LeaderAction::Record(RunEvent::RequeueDelayed));
        }
        out.extend(attempt.exclusions.warnings.iter().cloned().map(LeaderAction::Warn));
        if let Some((text, event)) = attempt.exclusions.news() {
            out.extend([LeaderAction::Say(text), LeaderAction::Record(event)]);
        }
        self.state = match pause {
            Some(pause) => RequeueState::PausedUntil(now + pause),
            None => RequeueState::Settled { verdict: attempt.verdict, is_early },
        };
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let RequeueState::PausedUntil(at) = self.state { Some(at) } else { None }
    }

    pub fn advance(&mut self, now: Instant) {
        if self.deadline().is_some_and(|at| now >= at) {
            self.state = RequeueState::Idle;
        }
    }

    /// Requeues while the workers are still saving.
    pub fn requeue_early(&mut self, facts: Facts, slurm: LastStatus, out: &mut Vec<LeaderAction>) {
        if matches!(self.state, RequeueState::Idle) && self.would_requeue(&facts) {
            self.state = RequeueState::Asked { is_early: true };
            out.push(LeaderAction::AttemptVerdict(facts, slurm));
        }
    }

    /// Returns nothing while Slurm has yet to answer.
    pub fn conclude(
        &mut self,
        facts: Facts,
        slurm: LastStatus,
        out: &mut Vec<LeaderAction>,
    ) -> Option<Verdict> {
        let is_outdated = |early: &Verdict| {
            facts.cause == Cause::Finished || early.action == Some(SlurmAction::Exit)
        };
        match &self.state {
            RequeueState::Asked { .. } | RequeueState::PausedUntil(_) => return None,
            RequeueState::Settled { verdict, is_early } if !is_early || !is_outdated(verdict) => {
                return Some(verdict.clone());
            }
            _ => {}
        }
        let verdict = decide(&self.id, &facts, None);
        if verdict.action.is_none()
            && !slurm.status.is_some_and(|status| status.preempted && status.is_batch)
        {
            return Some(verdict);
        }
        self.state = RequeueState::Asked { is_early: false };
        out.push(LeaderAction::AttemptVerdict(facts, slurm));
        None
    }
}
