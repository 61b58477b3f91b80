//! The leader's wait, at the end of a run, for a disk that has not taken the record yet.

use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::duration::brief;

use super::output::Output;
use crate::cluster::slurm::comment::EndingNote;
use crate::job::agent::RECORD_TIMEOUT;

/// A stalled disk would keep the processes from exiting in any case. A full one only idles the GPUs.
const ROOM_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct LastRecord {
    /// It counts until the job's time limit, if that would change how the job ends.
    pub time_left: Option<Duration>,
    /// What Slurm is to keep in case the record stays unwritten, and on which job.
    pub note: Option<(EndingNote, String)>,
}

impl LastRecord {
    /// Returns whether it had to wait.
    pub fn await_disk(
        self,
        run_dir: &RunDir,
        output: &mut Output,
        is_interrupted: impl Fn() -> bool,
    ) -> bool {
        let is_written = |output: &Output| output.are_files_idle() && !output.owes_events();
        if is_written(output) {
            return false;
        }
        let (start, is_full) = (Instant::now(), output.owes_events());
        if let Some((note, job)) = &self.note
            && let Err(why) = note.leave_on(job)
        {
            output.warn(&format!("cannot tell job {job} how this run has ended: {}", why.text()));
        }
        let (timeout, trouble) = if is_full {
            (ROOM_TIMEOUT, "refuses the record")
        } else {
            (RECORD_TIMEOUT, "does not answer")
        };
        let timeout = timeout.min(self.time_left.unwrap_or(timeout));
        output.warn(&format!("the disk of {run_dir} {trouble}; waiting up to {}", brief(timeout)));
        let mut next_try = start;
        while !is_written(output) {
            if start.elapsed() >= timeout || is_interrupted() {
                output.warn(&format!("the end of this run is not recorded in {run_dir}"));
                break;
            }
            if output.are_files_idle() && Instant::now() >= next_try {
                next_try = Instant::now() + RETRY_INTERVAL;
                output.write_back();
            }
            thread::sleep(CHECK_INTERVAL);
        }
        true
    }
}
