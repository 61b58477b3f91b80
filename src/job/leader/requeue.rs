//! Whether the job is requeued, which happens at most once in a run, and how the run ends.

use super::stop_state::StopVerdict;
use super::{Conclusion, LeaderAction, LeaderSettings};
use crate::cluster::slurm::controller::RequeueResult;
use crate::error::{Error, exit};
use crate::job::options::RequeueMode;
use crate::job::signal::Signal;
use crate::record::events::RunOutcome::{self, Cancelled, Requeued, Unfinished};

const MAX_IDLE_RUNS: u32 = 3;

/// How the run stands, as the leader's other parts see it.
pub struct RunFacts {
    pub verdict: Option<StopVerdict>,
    pub is_stopping: bool,
    pub is_batch_job: bool,
    /// Before this run.
    pub requeues: u32,
    pub is_finished: bool,
    pub error: Option<Error>,
    pub is_error_final: bool,
    pub uses_channel: bool,
    pub is_resumable: bool,
}

pub struct Requeuer {
    id: String,
    mode: RequeueMode,
    max_requeues: Option<u32>,
    /// By earlier runs of this job.
    highest_saved: Option<u64>,
    /// Runs in a row that saved no higher step, this one included.
    idle_runs: u32,
    state: RequeueState,
}

enum RequeueState {
    NotAsked,
    Asked,
    Answered(RequeueResult),
}

impl RunFacts {
    fn wants_requeue(&self) -> bool {
        let is_over = self.is_finished || self.is_error_final;
        self.is_batch_job && !is_over && self.verdict == Some(StopVerdict::RunAgain)
    }
}

impl Requeuer {
    pub fn new(settings: &LeaderSettings) -> Self {
        Self {
            id: settings.job.as_ref().map(|job| job.id.clone()).unwrap_or_default(),
            mode: settings.options.requeue,
            max_requeues: settings.options.max_requeues,
            highest_saved: settings.history.highest_saved,
            idle_runs: settings.history.idle_runs + 1,
            state: RequeueState::NotAsked,
        }
    }

    pub fn note_save(&mut self, step: u64) {
        if Some(step) > self.highest_saved {
            self.idle_runs = 0;
        }
    }

    pub fn answered(&mut self, result: RequeueResult) {
        self.state = RequeueState::Answered(result);
    }

    pub fn has_asked(&self) -> bool {
        !matches!(self.state, RequeueState::NotAsked)
    }

    pub fn may_requeue(&self, run: &RunFacts) -> bool {
        run.wants_requeue() && self.refusal(run).is_none()
    }

    pub fn requeue(&mut self, run: &RunFacts, out: &mut Vec<LeaderAction>) {
        if !self.has_asked() {
            self.state = RequeueState::Asked;
            out.push(LeaderAction::Requeue(run.requeues));
        }
    }

    /// Why the job must not be requeued, if it must not. None of these exits with 75, on which a
    /// batch script would requeue it.
    fn refusal(&self, run: &RunFacts) -> Option<Error> {
        let limit = self.max_requeues.unwrap_or(if run.uses_channel { 100 } else { 10 });
        let (why, help) = match self.mode {
            RequeueMode::Never => ("--requeue is never", "run the same command again to go on"),
            RequeueMode::Auto if !run.uses_channel && !run.is_resumable => (
                "the workers had no handler for the notice signal",
                "save and exit on that signal, or pass --requeue always if they save by themselves",
            ),
            _ if run.requeues >= limit => (
                &*format!("the job has had its {limit} requeue(s)"),
                "submit it again to go on, or raise --max-requeues",
            ),
            _ if run.uses_channel && self.idle_runs >= MAX_IDLE_RUNS => (
                &*format!("{MAX_IDLE_RUNS} runs in a row saved no new step"),
                "raise the time limit or --lead, so that a save fits in a run",
            ),
            _ => return None,
        };
        Some(Error::failed(format_args!("stopped unfinished, and not requeued: {why}")).help(help))
    }

    /// Nothing while Slurm has yet to answer.
    pub fn conclude(&mut self, run: RunFacts, out: &mut Vec<LeaderAction>) -> Option<Conclusion> {
        let (outcome, code, remark) = match (&self.state, self.refusal(&run)) {
            (RequeueState::Asked, _) => return None,
            _ if run.is_finished && run.error.is_none() => {
                (RunOutcome::Finished, exit::FINISHED, None)
            }
            (RequeueState::Answered(result), _) => self.after_requeue(result),
            _ if run.is_error_final || !run.is_stopping => {
                let unasked = || Error::failed("the workers stopped unasked");
                return Some(Conclusion::failed(run.error.unwrap_or_else(unasked)));
            }
            _ if !run.wants_requeue() => without_requeue(run.verdict?),
            (_, Some(refusal)) if run.error.is_none() => return Some(Conclusion::failed(refusal)),
            (_, Some(refusal)) => (RunOutcome::Failed, refusal.code, Some(refusal.text)),
            (_, None) => {
                self.requeue(&run, out);
                return None;
            }
        };
        Some(Conclusion { outcome, code, remark, error: run.error })
    }

    fn after_requeue(&self, result: &RequeueResult) -> (RunOutcome, u8, Option<String>) {
        let (id, by_term) = (&self.id, exit::by_signal(Signal::TERM.0));
        let (outcome, code, remark) = match result {
            RequeueResult::Done => (Requeued, exit::UNFINISHED, format!("requeued job {id}")),
            RequeueResult::TooLate => {
                (Cancelled, by_term, format!("not requeued: job {id} was cancelled or out of time"))
            }
            RequeueResult::Refused(why) => (
                Unfinished,
                exit::UNFINISHED,
                format!("stopped unfinished, and could not requeue job {id}: {why}"),
            ),
        };
        (outcome, code, Some(remark))
    }
}

fn without_requeue(verdict: StopVerdict) -> (RunOutcome, u8, Option<String>) {
    let (again, by_term) = (exit::UNFINISHED, exit::by_signal(Signal::TERM.0));
    let (outcome, code, remark) = match verdict {
        StopVerdict::RunAgain => (Unfinished, again, "stopped unfinished; start it again to go on"),
        StopVerdict::RequeuedBySlurm => (Requeued, again, "stopped; Slurm has requeued the job"),
        StopVerdict::Cancelled(signal) => {
            (Cancelled, exit::by_signal(signal.0), &*format!("stopped by {signal}"))
        }
        StopVerdict::TimedOut => {
            (Unfinished, by_term, "stopped by the time limit, and not requeued")
        }
    };
    (outcome, code, Some(remark.into()))
}
