//! Does the job run again? [`decide`] alone says so, for the leader, a follower and the batch script.

use ddpl_shared::error::{Error, exit};
use ddpl_shared::run_dir::events::RunOutcome::{
    self, Cancelled, Failed, Finished, Requeued, Unfinished,
};
use serde::{Deserialize, Serialize};

use super::options::RequeueMode;
use super::signal::Signal;
use crate::cluster::slurm::controller::{JobState, JobStatus};
use crate::cluster::slurm::preemption::PreemptMode;

const MAX_IDLE_RUNS: u32 = 3;
/// From this version on, a job that exits in its grace time counts as preempted.
const FIRST_TO_MARK_PREEMPTED: (u8, u8) = (24, 5);
/// Before this one, `scontrol requeue` leaves that mark, and it strikes when the job finishes.
const FIRST_TO_CLEAR_THE_MARK: (u8, u8) = (26, 5);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Cause {
    Finished,
    /// It holds the exit code.
    Failed(u8),
    /// The time limit, a warning, a preemption or a node's fault has cut the work short.
    Stopped,
    RequeuedBySlurm,
    Cancelled(Signal),
    /// Slurm is ending the job for its time limit, and will no longer requeue it.
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Facts {
    #[serde(rename = "ending")]
    pub cause: Cause,
    pub requeue: RequeueMode,
    pub max_requeues: Option<u32>,
    pub is_batch_job: bool,
    /// Another job is queued to go on with the work.
    pub is_chained: bool,
    /// It counts those before this run.
    pub requeues: u32,
    /// So many of them do not count, since runs were shorter than the job's whole limit.
    pub excused_requeues: u32,
    pub uses_channel: bool,
    /// Workers without the channel have shown that they save, or the user takes them to.
    pub is_resumable: bool,
    /// Runs in a row that saved no higher step, this one included.
    pub idle_runs: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// It holds once the action has been taken.
    pub outcome: RunOutcome,
    pub code: u8,
    pub action: Option<SlurmAction>,
    /// If the outcome is a failure, this is the refusal to requeue.
    pub remark: Option<String>,
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlurmAction {
    Requeue,
    /// Slurm requeues the job when its script exits.
    Exit,
    ForbidRequeue,
}

/// `slurm` is its word on job `id`, if it has been asked.
pub fn decide(id: &str, facts: &Facts, slurm: Option<&JobStatus>) -> Verdict {
    let is_batch_job = facts.is_batch_job && slurm.is_none_or(|status| status.is_batch);
    let verdict = match facts.cause {
        Cause::Finished => Verdict::new(Finished, exit::FINISHED),
        Cause::Failed(code) => Verdict::new(Failed, code),
        Cause::Cancelled(signal) => Verdict::new(Cancelled, exit::by_signal(signal.0))
            .saying(format!("stopped by {signal}")),
        Cause::TimedOut => Verdict::timed_out(),
        Cause::RequeuedBySlurm => {
            Verdict::new(Requeued, exit::UNFINISHED).saying("stopped; Slurm has requeued the job")
        }
        Cause::Stopped if !is_batch_job => Verdict::new(Unfinished, exit::UNFINISHED)
            .saying("stopped unfinished; start it again to go on"),
        Cause::Stopped => match facts.refusal() {
            Some(refusal) => Verdict::new(Failed, refusal.code()).saying(refusal.text()),
            None if facts.is_chained => Verdict::new(Unfinished, exit::UNFINISHED)
                .saying("stopped unfinished; the next job of its chain goes on, if there is one"),
            None => return requeue(id, facts, slurm),
        },
    };
    match slurm.filter(|status| {
        is_batch_job && status.requeues <= facts.requeues && is_requeued_on_exit(status)
    }) {
        None => verdict,
        Some(slurm) => in_grace_time(id, facts, slurm, verdict),
    }
}

fn requeue(id: &str, facts: &Facts, slurm: Option<&JobStatus>) -> Verdict {
    let requeued = Verdict::new(Requeued, exit::UNFINISHED).saying(format!("requeued job {id}"));
    let by_scontrol = Verdict { action: Some(SlurmAction::Requeue), ..requeued.clone() };
    let Some(slurm) = slurm else { return by_scontrol };
    let marks_linger = FIRST_TO_MARK_PREEMPTED..FIRST_TO_CLEAR_THE_MARK;
    let warning = match slurm.rules.filter(|rules| marks_linger.contains(&rules.version)) {
        _ if slurm.requeues > facts.requeues => return requeued,
        _ if slurm.hit_time_limit => return Verdict::timed_out(),
        _ if matches!(slurm.phase, JobState::Completing | JobState::Idle) => {
            return Verdict::new(Cancelled, exit::by_signal(Signal::TERM.0))
                .saying(format!("not requeued: job {id} was cancelled"));
        }
        None => return by_scontrol,
        Some(rules) if is_requeued_on_exit(slurm) && !rules.is_at_requeue_limit => {
            let leave = Verdict { action: Some(SlurmAction::Exit), ..requeued };
            return leave.saying(format!("stopped; Slurm requeues job {id} when its script ends"));
        }
        Some(_) if is_requeued_on_exit(slurm) => format!(
            "job {id} has used up Slurm's MaxBatchRequeue. It goes on, but Slurm will hold it when it has finished\n  \
             help: then remove it with scancel. Only an administrator can let it complete, with: scontrol release {id}"
        ),
        Some(_) => format!(
            "when job {id} has finished, this version of Slurm may record it as PREEMPTED, and then starts no job that waits for it with afterok\n  \
             help: use afterany, and check ddpl status in that job"
        ),
    };
    Verdict { warning: Some(warning), ..by_scontrol }
}

fn is_requeued_on_exit(slurm: &JobStatus) -> bool {
    let does = slurm.rules.is_some_and(|rules| {
        rules.version >= FIRST_TO_MARK_PREEMPTED && rules.preempt_mode == PreemptMode::Requeue
    });
    does && slurm.is_batch && slurm.may_requeue && slurm.phase == JobState::Running
}

/// ddpl would not requeue the job, but Slurm is about to. Only the user's word stops it.
fn in_grace_time(id: &str, facts: &Facts, slurm: &JobStatus, verdict: Verdict) -> Verdict {
    let is_forbidden = verdict.outcome == Cancelled || facts.refusal_by_options().is_some();
    if is_forbidden {
        return Verdict { action: Some(SlurmAction::ForbidRequeue), ..verdict };
    }
    let mut warning =
        format!("job {id} is being preempted, so Slurm will run it again all the same");
    if slurm.rules.is_some_and(|rules| rules.is_at_requeue_limit) {
        warning += &format!(
            "\n  help: MaxBatchRequeue holds it until you cancel it, or an administrator runs: scontrol release {id}"
        );
    }
    Verdict { action: Some(SlurmAction::Exit), warning: Some(warning), ..verdict }
}

impl Facts {
    /// Assumes the defaults, for a run of which little else is known.
    pub fn new(cause: Cause, requeues: u32) -> Self {
        Self {
            cause,
            requeue: RequeueMode::Auto,
            max_requeues: None,
            is_batch_job: true,
            is_chained: false,
            requeues,
            excused_requeues: 0,
            uses_channel: true,
            is_resumable: true,
            idle_runs: 0,
        }
    }

    fn refusal_by_options(&self) -> Option<Error> {
        let limit = self.max_requeues.unwrap_or(if self.uses_channel { 100 } else { 10 });
        if self.requeue == RequeueMode::Never {
            return Some(refusal("--requeue is never", "run the same command again to go on"));
        }
        (self.requeues.saturating_sub(self.excused_requeues) >= limit).then(|| {
            let why = format!("the job has had its {limit} requeue(s)");
            refusal(&why, "submit it again to go on, or raise --max-requeues")
        })
    }

    fn refusal(&self) -> Option<Error> {
        if self.requeue == RequeueMode::Auto && !self.uses_channel && !self.is_resumable {
            return Some(refusal(
                "the workers had no handler for the notice signal",
                "save and exit on that signal, or pass --requeue always if they save by themselves",
            ));
        }
        let is_idle = self.uses_channel && self.idle_runs >= MAX_IDLE_RUNS;
        self.refusal_by_options().or_else(|| {
            let why = format!("{MAX_IDLE_RUNS} runs in a row saved no new step");
            let help = "raise the time limit or --lead, so that a save fits in a run";
            is_idle.then(|| refusal(&why, help))
        })
    }
}

fn refusal(why: &str, help: &str) -> Error {
    Error::failed(format_args!("stopped unfinished, and not requeued: {why}")).help(help)
}

impl Verdict {
    pub(super) fn new(outcome: RunOutcome, code: u8) -> Self {
        Self { outcome, code, action: None, remark: None, warning: None }
    }

    pub(super) fn saying(self, remark: impl Into<String>) -> Self {
        Self { remark: Some(remark.into()), ..self }
    }

    fn timed_out() -> Self {
        Self::new(Unfinished, exit::by_signal(Signal::TERM.0))
            .saying("stopped by the time limit, and not requeued")
    }

    pub fn needs_requeue(&self) -> bool {
        self.action == Some(SlurmAction::Requeue)
    }
}
