//! Which state a run directory's job is in, by its record and by Slurm's word.

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::events::RunOutcome;
use ddpl_shared::run_dir::{RunDir, claim};
use ddpl_shared::text::quote;
use serde::Serialize;

use crate::cluster::slurm::controller::{self, OtherJob, QueueState};
use crate::record::ending;
use crate::record::runs::{RunSummary, unix};
use crate::record::submissions::{Submission, SubmittedJob};

pub type AskSlurm<'a> = &'a dyn Fn(OtherJob) -> Option<QueueState>;

const NO_ANSWER: &str = "Slurm cannot be asked from here, or does not show this job";
const UNRECORDED: &str = "its end is not in the record, and Slurm says";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Queued,
    Running,
    Finished,
    Failed,
    Cancelled,
    Unfinished,
    /// It ended without a word.
    Killed,
}

impl RunState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Returns the state, the job that is in it, and a remark.
pub(super) fn find(
    run_dir: &RunDir,
    last: Option<&RunSummary>,
    is_alive: bool,
    ask: AskSlurm,
) -> Result<(RunState, Option<String>, Option<String>)> {
    let of_last = last.and_then(|run| run.job.clone());
    if is_alive && last.is_some_and(|run| run.outcome.is_none()) {
        let is_delayed = last.is_some_and(|run| run.is_requeue_delayed);
        let detail = is_delayed.then(|| "stopped; Slurm has yet to answer its requeue".into());
        return Ok((RunState::Running, of_last, detail));
    }
    let submitted = Submission::current_job(run_dir);
    let is_cancelled = submitted.as_ref().is_some_and(|job| job.is_cancelled);
    let ask: AskSlurm = &|job| match ask(job) {
        Some(QueueState::Over) if is_cancelled => Some(QueueState::Cancelled),
        state => state,
    };
    let ran = submitted
        .as_ref()
        .and_then(|job| job.ids.iter().position(|id| last.is_some_and(|run| run.is_of(id))));
    let is_over = |run: &RunSummary| ![None, Some(RunOutcome::Unfinished)].contains(&run.outcome);
    // The next of a chain does no work once one has ended for good.
    let next = ran.map_or(Some(0), |at| (!last.is_some_and(is_over)).then_some(at + 1));
    let to_come = submitted.as_ref().and_then(|job| {
        let (cluster, is_this_users, ids) =
            (job.cluster.as_deref(), job.is_this_users, &job.ids[next?..]);
        let waits = |id: &&String| {
            ask(OtherJob { id, cluster, is_this_users }).is_some_and(|state| !state.is_over())
        };
        Some((job, ids.iter().filter(|_| ids.len() > 1).find(waits).or(ids.first())?))
    });
    if let Some((job, id)) = to_come
        && let Some((state, detail)) = of_submission(job, id, last, ask)
    {
        return Ok((state, Some(id.clone()), Some(detail)));
    }
    let Some(last) = last else {
        return Err(Error::input(format_args!("no job has been in {run_dir}"))
            .help("give a run directory, such as ddpl-runs/NAME"));
    };
    let submitted = submitted.filter(|_| ran.is_some());
    let cluster = submitted.as_ref().and_then(|job| job.cluster.as_deref());
    let is_this_users = claim::is_this_users(run_dir, last.run);
    let job = of_last.as_deref().map(|id| OtherJob { id, cluster, is_this_users });
    let go_on = match &submitted {
        Some(_) => format!("to go on, run: ddpl resume {}", quote(&run_dir.name())),
        None if last.is_requeue_delayed => {
            format!("to go on, submit it again with --run-dir {}", quote(&run_dir.to_string()))
        }
        None => "start it again to go on".into(),
    };
    let (state, detail) = of_run(last, job, go_on.clone(), ask);
    let is_unrecorded = state == RunState::Killed && !last.has_lost_its_leader;
    let job = job.filter(|&job| is_unrecorded && job.cluster.is_none() && ask(job).is_some());
    let (state, detail) = match job.and_then(|job| controller::final_state(job.id)).as_deref() {
        // Another script may exit with 0 whatever has become of ddpl.
        Some("COMPLETED") if submitted.is_some() => {
            if is_this_users {
                let _ = ending::record_as_finished(run_dir, last.run);
            }
            (RunState::Finished, None)
        }
        Some("FAILED") => (RunState::Failed, Some(format!("{UNRECORDED} FAILED; {go_on}"))),
        Some(other) => (state, Some(format!("{UNRECORDED} {other}; {go_on}"))),
        None => (state, detail),
    };
    Ok((state, of_last, detail))
}

/// Why the job waits, if it does.
fn reason_to_wait(job: OtherJob, state: &Option<QueueState>) -> Option<String> {
    let on_cluster = job.cluster.map(|name| format!("-M {} ", quote(name))).unwrap_or_default();
    match state {
        Some(QueueState::Waiting(reason, _)) => Some(reason.clone()),
        Some(QueueState::Suspended) => Some("suspended".into()),
        Some(QueueState::Held(reason)) if reason == "JobHoldMaxRequeue" => Some(format!(
            "held: {reason}; run scancel {on_cluster}{0}, or have an administrator run: scontrol release {0}",
            job.id
        )),
        Some(QueueState::Held(reason)) => {
            Some(format!("held: {reason}; run: scontrol {on_cluster}release {}", job.id))
        }
        _ => None,
    }
}

/// Judges a job in which ddpl has not started. Returns nothing if the last run says more.
fn of_submission(
    job: &SubmittedJob,
    id: &str,
    last: Option<&RunSummary>,
    ask: AskSlurm,
) -> Option<(RunState, String)> {
    let is_news = last.is_none_or(|run| {
        unix(job.time) > run.started && run.outcome != Some(RunOutcome::Finished)
    });
    let job = OtherJob { id, cluster: job.cluster.as_deref(), is_this_users: job.is_this_users };
    let queued = ask(job);
    if let Some(reason) = reason_to_wait(job, &queued) {
        return Some((RunState::Queued, reason));
    }
    let (state, remark) = match queued {
        Some(QueueState::Cancelled) => (RunState::Cancelled, "before it started"),
        Some(_) => (RunState::Failed, "the job ended before ddpl started; see ddpl logs"),
        None => (RunState::Queued, NO_ANSWER),
    };
    is_news.then(|| (state, remark.into()))
}

fn of_run(
    run: &RunSummary,
    job: Option<OtherJob>,
    go_on: String,
    ask: AskSlurm,
) -> (RunState, Option<String>) {
    let state = match run.outcome {
        Some(RunOutcome::Cancelled) => return (RunState::Cancelled, None),
        Some(RunOutcome::Finished) => RunState::Finished,
        Some(RunOutcome::Failed) => RunState::Failed,
        None if !run.is_requeue_delayed => RunState::Killed,
        _ => RunState::Unfinished,
    };
    let is_over = matches!(state, RunState::Finished | RunState::Failed);
    // After a preemption, Slurm may hold even a job that is over.
    let queued = job.filter(|_| !is_over || run.run > 1).and_then(ask);
    let reason = job.and_then(|job| reason_to_wait(job, &queued));
    let (state, detail) = match (reason, queued) {
        (Some(reason), Some(QueueState::Held(_))) if is_over => (state, reason),
        _ if is_over => return (state, None),
        (Some(reason), _) => (RunState::Queued, reason),
        (_, None) if run.outcome == Some(RunOutcome::Requeued) => {
            (RunState::Queued, NO_ANSWER.into())
        }
        (_, Some(QueueState::Cancelled)) if run.outcome != Some(RunOutcome::Unfinished) => {
            (RunState::Cancelled, go_on)
        }
        _ if run.is_requeue_delayed && run.outcome != Some(RunOutcome::Requeued) => {
            (state, format!("Slurm did not answer in time to requeue it; {go_on}"))
        }
        _ => (state, go_on),
    };
    (state, Some(detail))
}
