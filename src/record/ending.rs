//! How one run of a job stands in events.jsonl, for whoever outlives its leader.

use std::io;
use std::time::SystemTime;

use ddpl_shared::error::exit;
use ddpl_shared::run_dir::events::{self, Actor, RunEvent, RunOutcome};
use ddpl_shared::run_dir::{RunDir, claim, files};

#[derive(Default)]
pub struct RunEnding {
    pub run: u32,
    /// The latest verdict says whether the job is to be requeued, and gives the exit code.
    pub verdict: Option<(bool, u8)>,
    pub outcome: Option<RunOutcome>,
    pub has_started_workers: bool,
    pub has_lost_an_agent: bool,
    /// One of the lost agents never joined.
    pub has_missed_an_agent: bool,
    /// Someone other than the leader has set out to act.
    pub is_taken_over: bool,
}

/// Writes the end that a run could not, since Slurm will forget that it finished.
pub fn record_as_finished(run_dir: &RunDir, run: u32) -> io::Result<()> {
    let (outcome, exit_code) = (RunOutcome::Finished, exit::FINISHED);
    let time = claim::last_heartbeat(run_dir, run).filter(|&time| time >= SystemTime::UNIX_EPOCH);
    let time = time.unwrap_or(SystemTime::now()).min(SystemTime::now());
    let line = RunEvent::RunEnded { outcome, exit_code, steps: None }.into_line_at(time, run);
    files::append_line(&run_dir.events(), &line)
}

impl RunEnding {
    /// Returns nothing unless that run of the job was the last in the directory.
    pub fn read(run_dir: &RunDir, job: &str, requeues: u32) -> Option<Self> {
        let mut ending = None::<Self>;
        for (_, run, event) in events::read(run_dir).ok()? {
            if let RunEvent::RunStarted { job: its_job, requeues: its_requeues, .. } = &event {
                let is_meant = (its_job.as_deref(), *its_requeues) == (Some(job), requeues);
                ending = is_meant.then(|| Self { run, ..Self::default() });
            }
            if let Some(ending) = &mut ending
                && ending.run == run
            {
                ending.hear(&event);
            }
        }
        ending
    }

    pub fn hear(&mut self, event: &RunEvent) {
        match *event {
            RunEvent::Verdict { by, requeue, exit_code } => {
                self.verdict = Some((requeue, exit_code));
                self.is_taken_over |= by != Actor::Leader;
            }
            RunEvent::WorkersStarted { .. } => self.has_started_workers = true,
            RunEvent::AgentLost { had_joined, .. } => {
                self.has_lost_an_agent = true;
                self.has_missed_an_agent |= !had_joined;
            }
            RunEvent::RunEnded { outcome, exit_code, .. } => {
                self.verdict = Some((exit_code == exit::UNFINISHED, exit_code));
                self.outcome = Some(outcome);
            }
            _ => {}
        }
    }
}
