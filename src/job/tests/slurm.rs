//! A scripted Slurm of any version, the batch script, and what must hold once the job has ended.

use ddpl_shared::run_dir::events::{Actor, RunEvent, RunOutcome};
use ddpl_shared::run_dir::time_request::TimeRequest;

use super::world::{Bug, COMPLETING, World};
use crate::cluster::slurm::controller::{JobState, JobStatus, SlurmError, TimeLimit};
use crate::cluster::slurm::preemption::PreemptMode;
use crate::job::attempt::{Attempt, Controller, LastStatus, Requeue, Retries};
use crate::job::options::RequeueMode;
use crate::job::signal::Signal;
use crate::job::succession;
use crate::job::verdict::{Facts, decide};

pub const VERSIONS: [(u8, u8); 6] = [(22, 5), (23, 2), (24, 5), (24, 11), (25, 11), (26, 5)];

/// What follows `srun`.
#[derive(Clone, Copy, PartialEq)]
pub enum BatchScript {
    Nothing,

    Concludes,
}

impl Controller for World {
    fn status(&mut self) -> Result<JobStatus, SlurmError> {
        // squeue asks for the partitions too.
        self.calls.extend([self.elapsed(); 2]);
        if self.is_squeue_silent || self.is_controller_down {
            self.history.was_ever_silent = true;
            return Err(SlurmError::Failed(String::new()));
        }
        let left = self.end.saturating_sub(self.elapsed());
        let is_in_grace_time = self.slurm.preempted && self.slurm.phase == JobState::Running;
        let rules =
            (is_in_grace_time && self.bug != Some(Bug::IgnoresSlurmsVersion)).then_some(self.rules);
        Ok(JobStatus { time: Some(TimeLimit { whole: self.end, left }), rules, ..self.slurm })
    }

    fn requeue(&mut self) -> Result<Requeue, SlurmError> {
        self.calls.push(self.elapsed());
        if std::mem::take(&mut self.cancels_before_scontrol) {
            self.cancel();
        }
        self.check(!self.options.is_chained, "a job of a chain asked for a requeue");
        if self.is_controller_down || !self.slurm.may_requeue {
            return Err(SlurmError::Failed(String::new()));
        }
        let is_working = self.workers.iter().any(|worker| worker.is_alive);
        self.requeues.push((self.elapsed(), is_working));
        self.check(self.requeues.len() == 1 || self.history.was_ever_silent, "requeued twice");
        self.check(self.is_requeue_allowed() && self.has_job, "requeued against the options");
        let acts = self.slurm.phase == JobState::Running
            || self.bug == Some(Bug::RequeuesWithoutIncomplete);
        let is_unwanted = self.heard.contains(&Signal::INT) || (acts && self.is_cancelled);
        self.check(!is_unwanted, "a cancelled job came back");
        if acts {
            self.history.has_stale_mark =
                self.slurm.preempted && (24..26).contains(&self.rules.version.0);
            self.slurm = JobStatus {
                requeues: self.slurm.requeues + 1,
                request: self.slurm.request,
                ..COMPLETING
            };
            self.signal_all(Signal::TERM);
        }
        Ok(Requeue::default())
    }

    fn forbid_requeue(&mut self) -> Result<(), SlurmError> {
        self.slurm.may_requeue &= self.is_controller_down;
        Ok(())
    }
}

impl World {
    /// How much short runs count is tested over several runs, in `gaps.rs`.
    pub fn is_requeue_allowed(&self) -> bool {
        let is_in_gap = self.slurm.request.map(|request| request.limit) < self.submitted.limit;
        self.allows_requeue_after(if is_in_gap { 0 } else { self.earlier_requeues })
    }

    pub fn allows_requeue_after(&self, requeues: u32) -> bool {
        let is_used_up = self.options.max_requeues.is_some_and(|most| requeues >= most);
        self.options.requeue != RequeueMode::Never && !is_used_up && !self.options.is_chained
    }

    pub fn request_time(&mut self, request: TimeRequest) -> Result<(), SlurmError> {
        self.calls.push(self.elapsed());
        let is_waiting = self.slurm.requeues > self.earlier_requeues;
        // After a cancel that came first, a silent Slurm leaves ddpl thinking that it has requeued.
        self.check(is_waiting || self.history.was_ever_silent, "changed a job that does not wait");
        self.check(request.time_min <= Some(request.limit), "asked for a gap above the limit");
        let most = self.submitted.limit.max(self.slurm.request.map(|request| request.limit));
        self.check(Some(request.limit) <= most, "asked for more than the user did");
        if self.refuses_updates || self.is_controller_down || !is_waiting {
            return Err(SlurmError::Failed("Access/permission denied".into()));
        }
        self.slurm.request = Some(request);
        Ok(())
    }

    pub fn attempt(&mut self, facts: Facts, last_status: LastStatus) -> Attempt {
        let attempt = Attempt::make("1", facts, last_status, self);
        self.warnings.extend(attempt.verdict.warning.clone());
        attempt
    }

    /// The controller comes back while the batch script waits, but not for a follower.
    fn carry_out(&mut self, by: Actor, facts: Facts) -> u8 {
        self.record.hear(&RunEvent::Verdict { by, requeue: true, exit_code: 75 });
        let mut retries = Retries::default();
        loop {
            let attempt = self.attempt(facts, LastStatus::default());
            self.is_controller_down &= by == Actor::Follower || self.network.below(20) > 0;
            let waits = by == Actor::BatchScript && self.slurm.may_requeue;
            if retries.after(&attempt, waits).is_none() {
                let (outcome, exit_code) = (attempt.verdict.outcome, attempt.verdict.code);
                self.record.hear(&RunEvent::RunEnded { outcome, exit_code, steps: None });
                return exit_code;
            }
        }
    }

    /// Returns the follower's exit code.
    pub fn lose_leader(&mut self) -> u8 {
        let facts =
            succession::of_follower(Some(&self.record), &self.options, self.earlier_requeues);
        let is_open = self.record.outcome.is_none() && !self.record.is_taken_over;
        let verdict = decide("1", &facts, None);
        let is_running = |status: JobStatus| status.phase == JobState::Running;
        if is_open && self.has_leader() && self.options.may_shrink() {
            0
        } else if is_open
            && self.history.was_leader_killed
            && verdict.needs_requeue()
            && self.status().is_ok_and(is_running)
        {
            self.carry_out(Actor::Follower, facts)
        } else {
            verdict.code
        }
    }

    /// Once every agent is gone.
    pub fn end_batch_script(&mut self) {
        let of_node_failure = u8::from(self.history.has_dead_node && self.rules.version >= (23, 2));
        let codes = self.exit_codes.iter().map(|code| code.unwrap_or(137));
        let status = codes.fold(of_node_failure, u8::max);
        let (is_due, was_running) = (
            self.record.verdict.is_some_and(|(requeue, _)| requeue),
            self.slurm.phase == JobState::Running,
        );
        let (is_finished, requeues) =
            (self.record.outcome == Some(RunOutcome::Finished), self.requeues.len());
        let code = match self.script {
            BatchScript::Concludes if self.bug != Some(Bug::TrustsSrunsStatus) => {
                let record = Some(&self.record);
                let facts =
                    succession::of_batch_script(record, status, self.earlier_requeues, || false);
                let facts = Facts { is_chained: self.options.is_chained, ..facts };
                match decide("1", &facts, None) {
                    verdict if verdict.needs_requeue() => self.carry_out(Actor::BatchScript, facts),
                    verdict => verdict.code,
                }
            }
            _ => status,
        };
        self.history.script_code = Some(code);
        self.history.is_requeued_on_exit = self.slurm.preempted
            && self.slurm.phase == JobState::Running
            && self.slurm.may_requeue
            && self.rules.version >= (24, 5)
            && self.rules.preempt_mode == PreemptMode::Requeue;
        if self.script == BatchScript::Concludes {
            let is_back = self.requeues.len() > requeues || self.history.is_requeued_on_exit;
            let could_be = was_running && self.slurm.may_requeue && !self.is_cancelled;
            self.check(is_back || !is_due || !could_be, "a job that could go on was lost");
            // A task that dies after the leader has ended looks like a later step that failed.
            let may_fail = !self.record.has_lost_an_agent && status != 75;
            let is_left_alone = (code == 0 || may_fail) && self.requeues.len() == requeues;
            self.check(!is_finished || is_left_alone, "a finished job did not complete");
        }
        self.check_preemption();
    }

    /// Where the leader could know of it in time.
    fn check_preemption(&mut self) {
        if self.history.was_ever_silent
            || self.conclusion.is_none()
            || !self.history.was_told_of_preemption
        {
            return;
        }
        let is_warned = |text: &str| self.warnings.iter().any(|warning| warning.contains(text));
        let (of_hold, of_mark) = (is_warned("scontrol release"), is_warned("afterok"));
        let is_held = self.history.is_requeued_on_exit && self.rules.is_at_requeue_limit;
        self.check(
            !self.history.has_stale_mark || of_hold || of_mark,
            "a finished job will run again",
        );
        self.check(!is_held || of_hold, "the job was held without a word");
        let is_obeyed = !self.history.is_requeued_on_exit || self.is_requeue_allowed();
        self.check(is_obeyed, "Slurm requeued against the options");
    }
}
