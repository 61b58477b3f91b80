//! How the leader ends a run: its cause, the facts for its verdict, and the time of the next.

use std::time::Instant;

use ddpl_shared::error::{Error, exit};

use super::time_requests::RunFacts;
use super::{Conclusion, Leader, LeaderAction, Phase};
use crate::job::options::RequeueMode;
use crate::job::verdict::{Cause, Facts};

impl Leader {
    pub(super) fn stop_cause(&self) -> Option<Cause> {
        self.stop.cause(self.recovery.has_lost_a_node())
    }

    /// Why the run ends, once that is known.
    pub(super) fn cause(&self) -> Option<Cause> {
        let workers = self.generation.workers();
        // Only where lack of progress can be seen, or the user insists: else it may go on for ever.
        let forgives_late =
            workers.uses_channel || self.settings.options.requeue == RequeueMode::Always;
        let is_unasked = self.phase == Phase::Concluding && !self.stop.is_stopping();
        if workers.is_finished() && !self.recovery.is_final(false) {
            Some(Cause::Finished)
        } else if is_unasked || self.recovery.is_final(forgives_late && !workers.is_finished()) {
            Some(Cause::Failed(self.recovery.error().map_or(exit::FAILED, |error| error.code())))
        } else {
            self.stop_cause()
        }
    }

    pub(super) fn facts(&self, cause: Cause) -> Facts {
        let (requeues, idle_runs) = (self.stop.requeues(), self.requeuer.idle_runs());
        Facts {
            cause,
            requeue: self.settings.options.requeue,
            max_requeues: self.settings.options.max_requeues,
            is_batch_job: self.stop.is_batch_job(),
            is_chained: self.settings.options.is_chained,
            requeues,
            excused_requeues: self.time_requests.excused(requeues.saturating_add(1)),
            uses_channel: self.generation.workers().uses_channel,
            // Workers that may be restarted can be requeued, and after a node's failure Slurm would.
            // A gap may have ended before they could show that they save.
            is_resumable: self.generation.is_resumable()
                || self.remedy().is_some()
                || self.time_requests.is_in_gap(),
            idle_runs: idle_runs.saturating_sub(self.time_requests.excused_idle_runs(idle_runs)),
        }
    }

    pub(super) fn follow_time_requests(&mut self, now: Instant) {
        let uses_channel = self.generation.workers().uses_channel;
        let saves_unseen = !uses_channel && self.generation.is_resumable();
        let highest_saved = self.requeuer.highest_saved();
        let run = RunFacts {
            timer: self.stop.timer(),
            goes_on: self.cause() == Some(Cause::Stopped),
            is_requeued: self.requeuer.has_requeued() || self.stop.is_requeued(),
            can_save: highest_saved.is_some() || saves_unseen,
            highest_saved,
            is_idle: !saves_unseen && self.requeuer.idle_runs() > 0,
        };
        self.time_requests.advance(now, &run, &mut self.actions);
    }

    pub(super) fn conclude(&mut self) {
        let Some(cause) = self.cause() else { return };
        let (facts, slurm) = (self.facts(cause), self.stop.status_for_attempt());
        let Some(verdict) = self.requeuer.conclude(facts, slurm, &mut self.actions) else { return };
        if !self.time_requests.is_settled() {
            return;
        }
        self.time_requests.finish(self.stop.timer(), &mut self.actions);
        let error = match (cause, self.recovery.error()) {
            (Cause::Finished, _) => None,
            (Cause::Failed(_), None) => Some(Error::failed("the workers stopped unasked")),
            (_, error) => error,
        };
        self.actions.extend(verdict.warning.clone().map(LeaderAction::Warn));
        self.kept.finish(cause, &mut self.actions);
        let cause = error.as_ref().and(self.recovery.telling_line());
        self.actions
            .push(LeaderAction::End(Conclusion { cause, ..Conclusion::of(verdict, error) }));
        self.phase = Phase::Ended;
    }

    pub(super) fn requeue_deadline(&self) -> Option<Instant> {
        let is_open = !self.is_past_requeue_deadline && self.phase != Phase::Concluding;
        let is_stopped = self.stop_cause() == Some(Cause::Stopped);
        self.stop.timer().requeue_deadline().filter(|_| is_open && is_stopped)
    }

    /// The workers go on saving until Slurm kills them.
    pub(super) fn requeue_in_time(&mut self, now: Instant) {
        let is_due = self.requeue_deadline().is_some_and(|at| now >= at);
        self.is_past_requeue_deadline |= is_due;
        if !self.is_past_requeue_deadline || self.phase == Phase::Concluding {
            return;
        }
        let Some(facts) = self.cause().map(|cause| self.facts(cause)) else { return };
        if is_due && self.requeuer.would_requeue(&facts) {
            let wait =
                self.generation.still_saving().map(|ranks| format!(" for the save of {ranks}"));
            let step = self.memory.step_being_written();
            let write = step.map(|step| format!(" for step {step} to reach the disk"));
            let wait = wait.or(write).unwrap_or_default();
            self.warn(format!("time is almost up; requeueing without waiting any longer{wait}"));
        }
        self.requeuer.requeue_early(facts, self.stop.status_for_attempt(), &mut self.actions);
    }
}
