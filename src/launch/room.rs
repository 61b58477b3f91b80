//! The leader's wait, at the start of a run, for room on a full disk. A requeued job that failed at
//! once would lose its place in the queue for what is often a moment's trouble.

use std::time::{Duration, Instant};
use std::{io, thread};

use ddpl_shared::error::{Error, ErrorKind, Result, exit};
use ddpl_shared::run_dir::events::Actor;
use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::system::procfs;
use ddpl_shared::text::duration::brief;

use super::takeover::{carry_out, say};
use crate::cluster::Placement;
use crate::cluster::slurm::controller;
use crate::job::options::JobOptions;
use crate::job::signal::Signal;
use crate::job::succession;

/// This is room for the claim, the key and the first lines of the record.
const NEEDED_BYTES: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 60);
/// What is left of the time limit when the wait is given up.
const MARGIN: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Only a write meets the user's quota. Any other error is left to those that follow.
fn lack_of_room(run_dir: &RunDir) -> Option<io::Error> {
    let probe = files::stage(&run_dir.events(), &vec![b'\n'; NEEDED_BYTES], files::ORDINARY_MODE);
    probe.err().filter(files::is_lack_of_room)
}

pub(super) fn await_room(
    placement: &Placement,
    options: &JobOptions,
    run_dir: &RunDir,
) -> Result<()> {
    let Some(why) = lack_of_room(run_dir) else { return Ok(()) };
    let (start, job) = (Instant::now(), placement.job.as_ref().filter(|job| !job.is_login));
    let time = job.and_then(|job| controller::status(&job.exact_id()).ok()?.time);
    let left = time.map_or(Duration::MAX, |time| time.left.saturating_sub(MARGIN));
    // The other tasks must still be looking for the leader when it ends.
    let timeout = LONGEST_WAIT.min(options.join_timeout / 5 * 4).min(left);
    let cause = format!("there is no room for {run_dir} on its disk: {why}");
    say(&format!("warning: {cause}\n  waiting up to {} for room", brief(timeout)));
    while lack_of_room(run_dir).is_some() {
        if start.elapsed() >= timeout {
            return Err(Error::failed(cause)
                .note(format_args!("waited {} for room", brief(timeout)))
                .help("free some, or have your quota raised; then start the job again, as with ddpl resume"));
        }
        let pending = procfs::pending_signals(std::process::id() as i32);
        let ends =
            [Signal::TERM, Signal::INT].into_iter().find(|signal| pending.contains(signal.0));
        if let Some(signal) = ends {
            // Slurm does not requeue a job that was cancelled, but does one that is being preempted.
            let code = job.map_or(exit::by_signal(signal.0), |job| {
                let facts = succession::of_follower(None, options, job.requeues);
                carry_out(Actor::Leader, job, facts, None).code
            });
            return Err(Error::new(ErrorKind::Exit(code), cause));
        }
        thread::sleep(RETRY_INTERVAL);
    }
    // The job's output may be on the same disk, and have lost the warning.
    say(&format!("waited {} for room on the disk of {run_dir}: {why}", brief(start.elapsed())));
    Ok(())
}
