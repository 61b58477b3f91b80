//! `--on-end`. The leader runs it, or else `ddpl conclude`, which finds the line in the run directory.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};
use ddpl_shared::run_dir::{RunDir, files};

use super::END_TIMEOUT;
use crate::checkpoints;
use crate::cluster::slurm::SlurmJob;
use crate::launch::{background, takeover};
use crate::record::submissions::Submission;

/// An alert must go out even if the shared disk does not answer.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct JobEnd {
    /// It is absent if the job has failed before it had one.
    pub run_dir: Option<RunDir>,
    pub job: Option<SlurmJob>,
    pub outcome: RunOutcome,
    pub exit_code: u8,
}

fn line_file(run_dir: &RunDir, run: u32) -> PathBuf {
    run_dir.logs(run).join("on-end")
}

pub fn leave_for_batch_script(run_dir: &RunDir, run: u32, line: &str) -> io::Result<()> {
    files::write_private(&line_file(run_dir, run), line.as_bytes())
}

pub fn take_back(run_dir: &RunDir, run: u32) -> io::Result<()> {
    files::remove(&line_file(run_dir, run))
}

impl JobEnd {
    /// Returns whether no job will go on with the work, and none has told of this end before.
    fn is_news(&self) -> bool {
        let (Some(run_dir), Some(job)) = (&self.run_dir, &self.job) else { return true };
        match self.outcome {
            RunOutcome::Unfinished => {
                Submission::next_in_chain(run_dir, &job.name()).flatten().is_none()
            }
            // After a requeue, a batch script starts its finished steps again.
            RunOutcome::Finished => {
                let (mut is_earlier, events) = (false, events::read(run_dir).unwrap_or_default());
                !events.iter().any(|(_, _, event)| {
                    if let RunEvent::RunStarted { job: id, requeues, .. } = event {
                        is_earlier = *id == Some(job.exact_id()) && *requeues < job.requeues;
                    }
                    is_earlier
                        && matches!(event, RunEvent::RunEnded { outcome: RunOutcome::Finished, .. })
                })
            }
            _ => true,
        }
    }

    /// The error is a message for the user.
    pub fn announce(
        &self,
        line: &str,
        is_late: impl FnMut(Duration) -> bool,
    ) -> Result<(), String> {
        if self.outcome == RunOutcome::Requeued {
            return Ok(());
        }
        let this = self.clone();
        let look = move || {
            let all = this.run_dir.as_ref().and_then(|run_dir| checkpoints::list(run_dir).ok());
            (this.is_news(), all.unwrap_or_default().pop())
        };
        let (true, newest) = background::within(DISK_TIMEOUT, look).unwrap_or((true, None)) else {
            return Ok(());
        };
        let values = [
            ("outcome", Some(format!("{:?}", self.outcome).to_lowercase())),
            ("exit_code", Some(self.exit_code.to_string())),
            ("job", self.job.as_ref().map(SlurmJob::name)),
            ("run_dir", self.run_dir.as_ref().map(|own| own.path().to_string_lossy().into())),
            ("checkpoint", newest.as_ref().map(|newest| newest.path.to_string_lossy().into())),
            ("step", newest.map(|newest| newest.step.to_string())),
        ];
        let values =
            values.each_ref().map(|(name, value)| (*name, value.as_deref().unwrap_or_default()));
        super::run(line, &values, is_late).map_err(|why| format!("--on-end {why}"))
    }

    /// For a process with no event loop.
    pub fn announce_and_report(&self, line: &str) -> Result<(), String> {
        self.announce(line, |spent| spent > END_TIMEOUT)
            .inspect_err(|why| takeover::say(&format!("warning: {why}")))
    }

    /// Does nothing if that run's leader has seen to it.
    pub fn announce_in_place_of_leader(&self, run: u32) {
        let Some(run_dir) = &self.run_dir else { return };
        let path = line_file(run_dir, run);
        if let Ok(Some(line)) = files::read_if_present(&path)
            && files::is_this_users(&path)
            && fs::remove_file(&path).is_ok()
            && let Err(message) = self.announce_and_report(&String::from_utf8_lossy(&line))
        {
            let _ = events::append(run_dir, run, RunEvent::CommandFailed { message });
        }
    }
}
