//! What the user is told, once each, of Slurm's answers about the job.

use ddpl_shared::run_dir::events::RunEvent;
use ddpl_shared::text::duration::brief;

use super::LeaderAction::{self, Record, Say, Warn};
use super::time_limit::StopTimer;
use crate::cluster::slurm::controller::{JobStatus, SlurmError, TimeLimit};

#[derive(Default)]
pub struct SlurmNotices {
    has_described_job: bool,
    has_missed_slurm: bool,
    has_told_of_preemption: bool,
}

fn is_first(has_done: &mut bool) -> bool {
    !std::mem::replace(has_done, true)
}

impl SlurmNotices {
    pub fn tell(
        &mut self,
        id: &str,
        answer: Result<JobStatus, SlurmError>,
        timer: &StopTimer,
        wants_requeue: bool,
    ) -> Vec<LeaderAction> {
        match answer {
            Ok(status) if is_first(&mut self.has_described_job) => {
                let warning = requeue_warning(id, &status).filter(|_| wants_requeue);
                let limit = status
                    .time
                    .filter(TimeLimit::is_real)
                    .and_then(|time| describe_limit(time, timer));
                let takes_gaps = status.request.is_some_and(|request| request.time_min.is_some());
                let wait =
                    status.wait.map(|(from, to)| Record(RunEvent::Queued { from, to, takes_gaps }));
                warning.map(Warn).into_iter().chain(wait).chain(limit.unwrap_or_default()).collect()
            }
            Ok(status) if status.preempted && is_first(&mut self.has_told_of_preemption) => {
                vec![Say(format!("job {id} is being preempted"))]
            }
            Err(SlurmError::Unavailable(why) | SlurmError::Failed(why))
                if !self.has_described_job && is_first(&mut self.has_missed_slurm) =>
            {
                let advice = "submit with --signal=USR1@120 to stop in time, and ";
                let signal = if timer.limit().is_some() { "" } else { advice };
                vec![Warn(format!(
                    "cannot ask Slurm about job {id}, so ddpl may not be able to requeue it: {why}\n  \
                     help: {signal}end the batch script with ddpl conclude"
                ))]
            }
            _ => Vec::new(),
        }
    }
}

fn describe_limit(time: TimeLimit, timer: &StopTimer) -> Option<Vec<LeaderAction>> {
    let (limit, ahead) = (brief(timer.limit()?), brief(timer.lead()));
    let [seconds, left, lead] =
        [time.whole, time.left, timer.lead()].map(|span| span.as_secs() as f64);
    let mut out = vec![Record(RunEvent::TimeLimit { seconds, left, lead })];
    if timer.is_lead_too_long() {
        out.push(Warn(format!("ignoring --lead, which is no shorter than the limit of {limit}")));
    }
    out.push(Say(format!("the time limit is {limit}; the stop begins {ahead} before it")));
    Some(out)
}

/// What the user should know at the start, and not when the time is up.
fn requeue_warning(id: &str, status: &JobStatus) -> Option<String> {
    let consequence =
        "at its time limit ddpl will save and stop, and you will have to start it again";
    if !status.is_batch {
        return status.time.map(|_| format!("job {id} cannot be requeued, since it is not a batch job: {consequence}\n  help: submit long runs with sbatch"));
    }
    (!status.may_requeue).then(|| format!("job {id} cannot be requeued: {consequence}\n  help: submit with sbatch --requeue, or run: scontrol update JobId={id} Requeue=1"))
}
