//! Whether a job that wants to run again may, and how each way of stopping ends.

use super::stop_state::StopVerdict;
use crate::cluster::slurm::controller::{JobStatus, RequeueResult};
use crate::error::{Error, exit};
use crate::job::options::{JobOptions, RequeueMode};
use crate::job::signal::Signal;
use crate::record::events::RunOutcome;

const MAX_IDLE_RUNS: u32 = 3;

/// What this run has shown about its workers.
#[derive(Clone, Copy, Default)]
pub struct ResumeEvidence {
    pub uses_channel: bool,
    /// A worker caught a signal that tells it to save, or none had started.
    pub is_resumable: bool,
    /// Runs in a row that saved no higher step, this one included.
    pub idle_runs: u32,
}

impl JobOptions {
    /// Why the job must not be requeued, if it must not. None of these exits with 75, on which a
    /// batch script would requeue it.
    pub fn refusal(&self, requeues: u32, evidence: ResumeEvidence) -> Option<Error> {
        let stopped =
            |why: &str| Error::failed(format_args!("stopped unfinished, and not requeued: {why}"));
        let limit = self.max_requeues.unwrap_or(if evidence.uses_channel { 100 } else { 10 });
        Some(match self.requeue {
            RequeueMode::Never => {
                stopped("--requeue is never").help("run the same command again to go on")
            }
            RequeueMode::Auto if !evidence.uses_channel && !evidence.is_resumable => stopped(
                "the workers had no handler for the notice signal",
            )
            .help(
                "save and exit on that signal, or pass --requeue always if they save by themselves",
            ),
            _ if requeues >= limit => stopped(&format!("the job has had its {limit} requeue(s)"))
                .help("submit it again to go on, or raise --max-requeues"),
            _ if evidence.uses_channel && evidence.idle_runs >= MAX_IDLE_RUNS => {
                stopped(&format!("{MAX_IDLE_RUNS} runs in a row saved no new step"))
                    .help("raise the time limit or --lead, so that a save fits in a run")
            }
            _ => return None,
        })
    }

    /// What the user should know at the start, and not when the time is up.
    pub fn warning(&self, id: &str, status: &JobStatus) -> Option<String> {
        let consequence =
            "at its time limit ddpl will save and stop, and you will have to start it again";
        match self.requeue {
            RequeueMode::Never => None,
            _ if !status.is_batch => status.time.map(|_| format!("job {id} cannot be requeued, since it is not a batch job: {consequence}\n  help: submit long runs with sbatch")),
            _ if !status.may_requeue => {
                Some(format!("job {id} cannot be requeued: {consequence}\n  help: submit with sbatch --requeue, or run: scontrol update JobId={id} Requeue=1"))
            }
            _ => None,
        }
    }
}

/// How a run ends.
#[derive(Debug, PartialEq)]
pub struct Conclusion {
    pub outcome: RunOutcome,
    pub code: u8,
    pub remark: Option<String>,
    /// Printed last.
    pub error: Option<Error>,
}

impl Conclusion {
    pub const FINISHED: Self =
        Self { outcome: RunOutcome::Finished, code: exit::FINISHED, remark: None, error: None };

    fn new(outcome: RunOutcome, code: u8, remark: String) -> Self {
        Self { outcome, code, remark: Some(remark), error: None }
    }

    pub fn failed(error: Error) -> Self {
        Self { outcome: RunOutcome::Failed, code: error.code, remark: None, error: Some(error) }
    }

    /// For a stop in which ddpl did not ask for a requeue.
    pub fn of_verdict(verdict: StopVerdict) -> Self {
        match verdict {
            StopVerdict::RunAgain => Self::new(
                RunOutcome::Unfinished,
                exit::UNFINISHED,
                "stopped unfinished; start it again to go on".into(),
            ),
            StopVerdict::RequeuedBySlurm => Self::new(
                RunOutcome::Requeued,
                exit::UNFINISHED,
                "stopped; Slurm has requeued the job".into(),
            ),
            StopVerdict::Cancelled(signal) => Self::new(
                RunOutcome::Cancelled,
                exit::by_signal(signal.0),
                format!("stopped by {signal}"),
            ),
            StopVerdict::TimedOut => Self::new(
                RunOutcome::Unfinished,
                exit::by_signal(Signal::TERM.0),
                "stopped by the time limit, and not requeued".into(),
            ),
        }
    }

    pub fn of_requeue(id: &str, result: &RequeueResult) -> Self {
        match result {
            RequeueResult::Done => {
                Self::new(RunOutcome::Requeued, exit::UNFINISHED, format!("requeued job {id}"))
            }
            RequeueResult::TooLate => Self::new(
                RunOutcome::Cancelled,
                exit::by_signal(Signal::TERM.0),
                format!("not requeued: job {id} was cancelled or out of time"),
            ),
            RequeueResult::Refused(why) => Self::new(
                RunOutcome::Unfinished,
                exit::UNFINISHED,
                format!("stopped unfinished, and could not requeue job {id}: {why}"),
            ),
        }
    }
}
