//! From the first sign of a stop to the run's conclusion.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::requeue::{Conclusion, ResumeEvidence};
use super::stop_state::{StopReason, StopVerdict};
use super::{FailureKind, Leader, LeaderAction, Phase};
use crate::cluster::slurm::controller::{JobStatus, RequeueResult, SlurmError, TimeLimit};
use crate::duration::brief;
use crate::error::Error;
use crate::job::options::RequeueMode;
use crate::job::protocol::WorkerOrder;
use crate::job::signal::Signal;
use crate::record::events::RunEvent;

/// How long workers may take to stop, when no time limit ends them sooner.
const STOP_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// After this long, workers that have not taken the notice are reported.
const HANDLER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Stop {
    /// When the workers were told.
    since: Option<Instant>,
    /// The ranks that have a handler for the notice.
    savers: BTreeSet<u32>,
    requeueing: Requeueing,
    is_interactive: bool,
    done: BTreeSet<Once>,
}

#[derive(Default)]
enum Requeueing {
    #[default]
    NotAsked,
    Asked,
    Answered(RequeueResult),
}

/// What is done at most once in a run.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Once {
    DescribeJob,
    MissSlurm,
    TellOfPreemption,
    MissHandlers,
    TellOfKill,
    Forward,
    LastCall,
}

impl Stop {
    pub fn requeued(&mut self, result: RequeueResult) {
        self.requeueing = Requeueing::Answered(result);
    }

    fn is_first(&mut self, command: Once) -> bool {
        self.done.insert(command)
    }
}

impl Leader {
    pub(super) fn hear_slurm(&mut self, now: Instant, answer: Result<JobStatus, SlurmError>) {
        self.stop_state.answered(now, &answer);
        let Some(id) = self.settings.job.as_ref().map(|job| job.id.clone()) else { return };
        let (limit, lead) =
            (self.stop_state.timer.limit().map(brief), brief(self.stop_state.timer.lead()));
        match answer {
            Ok(status) if self.stop.is_first(Once::DescribeJob) => {
                self.stop.is_interactive = !status.is_batch;
                self.actions
                    .extend(self.settings.options.warning(&id, &status).map(LeaderAction::Warn));
                let (Some(limit), Some(time)) = (limit, status.time.filter(TimeLimit::is_real))
                else {
                    return;
                };
                let [seconds, left, ahead] = [time.whole, time.left, self.stop_state.timer.lead()]
                    .map(|it| it.as_secs() as f64);
                self.actions.push_back(LeaderAction::Record(RunEvent::TimeLimit {
                    seconds,
                    left,
                    lead: ahead,
                }));
                if self.stop_state.timer.is_lead_too_long() {
                    self.warn(format!(
                        "ignoring --lead, which is no shorter than the limit of {limit}"
                    ));
                }
                self.actions.push_back(LeaderAction::Say(format!(
                    "the time limit is {limit}; the stop begins {lead} before it"
                )));
            }
            Ok(status) if status.preempted && self.stop.is_first(Once::TellOfPreemption) => {
                self.actions.push_back(LeaderAction::Say(format!("job {id} is being preempted")));
            }
            Err(SlurmError::Unavailable(why) | SlurmError::Failed(why))
                if !self.stop.done.contains(&Once::DescribeJob)
                    && self.stop.is_first(Once::MissSlurm) =>
            {
                let signal = if limit.is_some() {
                    ""
                } else {
                    "submit with --signal=USR1@120 to stop in time, and "
                };
                self.warn(format!(
                    "cannot ask Slurm about job {id}, so ddpl may not be able to requeue it: {why}\n  \
                     help: {signal}have the batch script requeue on exit code 75"
                ));
            }
            _ => {}
        }
    }

    pub(super) fn can_save(&mut self, rank: u32, can_save: bool) {
        if can_save {
            self.stop.savers.insert(rank)
        } else {
            self.stop.savers.remove(&rank)
        };
        self.evidence.is_resumable = !self.stop.savers.is_empty();
    }

    pub(super) fn killed_unsaved(&mut self, rank: u32, signal: Signal) {
        if self.stop.is_first(Once::TellOfKill) {
            self.warn(format!(
                "rank {rank} was killed by {signal} before it could save\n  \
                 help: have it handle or ignore {signal}, and `exec` it in any wrapper script"
            ));
        }
    }

    pub(super) fn advance_stop(&mut self, now: Instant) {
        let Some(cause) = self.stop_state.first_cause else { return };
        let is_due = |at: Option<Instant>| at.is_some_and(|at| now >= at);
        // The workers go on saving until Slurm kills them.
        if is_due(self.requeue_deadline())
            && self.stop.is_first(Once::LastCall)
            && self.wants_requeue()
            && self.refusal().is_none()
        {
            let owing = match &self.phase {
                Phase::Running(saves) if self.evidence.uses_channel => saves.owing(),
                _ => Vec::new(),
            };
            let wait = match &owing[..] {
                [] => String::new(),
                ranks => format!(" for the save of {}", self.membership.name_ranks(ranks)),
            };
            self.warn(format!("time is almost up; requeueing without waiting any longer{wait}"));
            self.requeue();
        }
        if !matches!(self.phase, Phase::Running(_)) {
            return;
        }
        if self.stop.since.is_none() {
            self.stop.since = Some(now);
            let hint = if cause == StopReason::Signal(Signal::INT) {
                " (Ctrl-C again to kill)"
            } else {
                ""
            };
            self.broadcast(WorkerOrder::Stop);
            self.actions.extend([
                LeaderAction::Record(RunEvent::Stopping { cause: cause.to_string() }),
                LeaderAction::Say(format!("stopping: {cause}{hint}")),
            ]);
        }
        let last_signal = match self.stop_state.verdict() {
            Some(StopVerdict::Cancelled(signal)) => Some(signal),
            Some(StopVerdict::RequeuedBySlurm | StopVerdict::TimedOut) => Some(Signal::TERM),
            Some(StopVerdict::RunAgain) | None => None,
        };
        if let Some(signal) = last_signal.filter(|_| self.stop.is_first(Once::Forward)) {
            self.stop.since = Some(now);
            self.broadcast(WorkerOrder::Forward(signal));
        }
        if is_due(self.miss_handlers_at()) && self.stop.is_first(Once::MissHandlers) {
            let requeue = if self.settings.options.requeue == RequeueMode::Always {
                ""
            } else {
                " or requeued"
            };
            self.warn(format!(
                "no worker handles {} so far: they go on running, and nothing is saved{requeue}",
                self.settings.options.notice
            ));
        }
        if is_due(self.give_up_at()) {
            let (waited, hosts) = (brief(STOP_TIMEOUT), self.membership.awaited_hosts());
            self.fail(
                now,
                Error::failed(format_args!("waited {waited} for the workers on {hosts} to stop")),
                FailureKind::Certain,
            );
        }
    }

    /// Workers that take no notice of a mere warning are left to run.
    fn must_workers_stop(&self) -> bool {
        self.stop.done.contains(&Once::Forward)
            || self.evidence.uses_channel
            || self.evidence.is_resumable
    }

    fn miss_handlers_at(&self) -> Option<Instant> {
        let is_open = !self.must_workers_stop() && !self.stop.done.contains(&Once::MissHandlers);
        self.stop.since.filter(|_| is_open).map(|since| since + HANDLER_TIMEOUT)
    }

    fn give_up_at(&self) -> Option<Instant> {
        self.stop
            .since
            .filter(|_| self.must_workers_stop())
            .map(|since| since + STOP_TIMEOUT.max(self.stop_state.timer.lead()))
    }

    pub(super) fn stop_deadlines(&self) -> impl Iterator<Item = Instant> {
        self.miss_handlers_at().into_iter().chain(self.give_up_at())
    }

    pub(super) fn requeue_deadline(&self) -> Option<Instant> {
        let is_open = !self.stop.done.contains(&Once::LastCall)
            && !matches!(self.phase, Phase::Concluding | Phase::Ended);
        self.stop_state
            .timer
            .requeue_deadline()
            .filter(|_| is_open && self.stop_state.verdict() == Some(StopVerdict::RunAgain))
    }

    /// A crash in the middle of a stop does not cost the requeue, where lack of progress can be
    /// seen and so cannot go on for ever.
    fn is_failure_final(&self) -> bool {
        let may_go_on =
            self.evidence.uses_channel || self.settings.options.requeue == RequeueMode::Always;
        let is_fatal =
            |kind, is_late: bool| kind == FailureKind::Permanent || !is_late || !may_go_on;
        self.remedy().is_none()
            && self.cause.as_ref().is_some_and(|cause| is_fatal(cause.kind, cause.is_late))
    }

    pub(super) fn is_finished(&self) -> bool {
        let finished = self.exit_barrier.finished.len() as u32;
        finished > 0 && finished == self.membership.ranks()
    }

    fn wants_requeue(&self) -> bool {
        let is_batch_job = self.settings.job.is_some() && !self.stop.is_interactive;
        is_batch_job
            && !self.is_finished()
            && !self.is_failure_final()
            && self.stop_state.verdict() == Some(StopVerdict::RunAgain)
    }

    fn refusal(&self) -> Option<Error> {
        // Workers that may be restarted can be requeued, and after a node's failure Slurm would.
        let is_resumable = self.evidence.is_resumable || self.remedy().is_some();
        self.settings
            .options
            .refusal(self.stop_state.requeues, ResumeEvidence { is_resumable, ..self.evidence })
    }

    fn requeue(&mut self) {
        if matches!(self.stop.requeueing, Requeueing::NotAsked) {
            self.stop.requeueing = Requeueing::Asked;
            self.actions.push_back(LeaderAction::Requeue(self.stop_state.requeues));
        }
    }

    /// Nothing while Slurm has yet to answer.
    pub(super) fn conclude(&mut self) -> Option<Conclusion> {
        let error = self.final_error();
        let conclusion = match (&self.stop.requeueing, &self.settings.job) {
            (Requeueing::Asked, _) => return None,
            _ if self.is_finished() && error.is_none() => Conclusion::FINISHED,
            (Requeueing::Answered(result), Some(job)) => Conclusion::of_requeue(&job.id, result),
            _ if self.is_failure_final() || !self.stop_state.is_stopping() => {
                return Some(Conclusion::failed(
                    error.unwrap_or_else(|| Error::failed("the workers stopped unasked")),
                ));
            }
            _ if !self.wants_requeue() => Conclusion::of_verdict(self.stop_state.verdict()?),
            _ => match (self.refusal(), &error) {
                (Some(refusal), None) => return Some(Conclusion::failed(refusal)),
                (Some(refusal), Some(_)) => {
                    Conclusion { remark: Some(refusal.text.clone()), ..Conclusion::failed(refusal) }
                }
                (None, _) => {
                    self.requeue();
                    return None;
                }
            },
        };
        Some(Conclusion { error, ..conclusion })
    }
}
