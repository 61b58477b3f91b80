//! How long the leader waits for each thing, where no option says. Heartbeats are in
//! `job/liveness.rs` and Slurm's retries in `job/attempt.rs`, since followers use those too.

use std::time::Duration;

// Joining

/// After this long, the user is told which tasks have not joined.
pub const JOIN_REMINDER: Duration = Duration::from_secs(15);
/// Agents have this long to join a job that has failed already, and to be told so.
pub const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

// The time limit

/// The stop begins at least this long before the limit, unless the limit is short.
pub const SHORTEST_LEAD: Duration = Duration::from_secs(120);
/// This long before the limit, the job is requeued whether or not its save has ended.
pub const REQUEUE_MARGIN: Duration = Duration::from_secs(10);
/// A TERM up to this long before the limit may be the warning of `--signal`.
pub const LONGEST_WARNING: Duration = Duration::from_secs(15 * 60);
/// Slurm checks limits this often, so `--signal=...@N` comes up to this much early.
pub const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// However short the limit, Slurm is asked no more often whether it has changed.
pub const SHORTEST_POLL: Duration = Duration::from_secs(10);
/// However long the limit, Slurm is asked this often.
pub const LONGEST_POLL: Duration = Duration::from_secs(5 * 60);

/// Each element of a large array stops this much earlier than the one before. Under `rl_enable`,
/// Slurm answers two of a user's calls a second, and a requeue with its questions takes four.
pub const ARRAY_SPACING: Duration = Duration::from_secs(3);
/// The turns of a larger array are closer, and its elements rely on sharing their requeues.
pub const LONGEST_ARRAY_ROUND: Duration = Duration::from_secs(10 * 60);
/// A job that ends sooner never asks what it was submitted with, and accounting knows it by then.
pub const LOOK_UP_DELAY: Duration = Duration::from_secs(10);
/// After a requeue, the run's end waits this long for Slurm to take the next run's time. It must
/// be recorded within `KillWait`.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

// Stopping

/// For this long after a TERM, Slurm is asked what it meant.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// A question that Slurm has not answered is asked again no sooner than this.
pub const SOONEST_RETRY: Duration = Duration::from_millis(500);
/// After this long, workers that have not taken the notice are reported.
pub const HANDLER_TIMEOUT: Duration = Duration::from_secs(3);
/// Workers have this long to stop, unless the lead is longer or a time limit ends them sooner.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// After this long, the user is told of ranks that go on when others have finished.
pub const EXIT_REMINDER: Duration = Duration::from_secs(60);

// Saving

/// A save waits this long for a rank or for the disk. The errors call it "half an hour".
pub const SAVE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A write from memory that takes less is never called slow.
pub const SLOW_WRITE: Duration = Duration::from_secs(5);
/// If a stop has brought no copy after this long, an older one goes to the disk.
pub const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// A question for the newest checkpoint waits this long for ranks that have not begun their part.
pub const NEWEST_PATIENCE: Duration = Duration::from_secs(10);

// Hangs

/// The first step may take this long on top of the hang timeout.
pub const START_UP_ALLOWANCE: Duration = Duration::from_secs(30 * 60);
/// A save may take this long on top of the hang timeout.
pub const SAVE_ALLOWANCE: Duration = Duration::from_secs(30 * 60);
/// A phase that names no length may take this long on top of the hang timeout.
pub const PHASE_ALLOWANCE: Duration = Duration::from_secs(60 * 60);
/// A stopped rank is mentioned only after this long, since Slurm stops the workers of a job that it
/// suspends 2 s before it stops their agents.
pub const PAUSE_REMINDER: Duration = Duration::from_secs(10);
/// Ranks have this long to say where they are.
pub const INSPECTION_TIMEOUT: Duration = Duration::from_secs(5);

// Failures

/// Other nodes have this long to show the same fault as one, and so to clear it.
pub const SAME_FAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// After an abort, an agent that can be heard has this long to say that its workers are gone.
pub const ABORT_TIMEOUT: Duration = Duration::from_secs(30);
/// A requeue for a lost agent waits this long. `scancel JOB.STEP` kills all tasks without a word,
/// and the leader must not outrun its own end and requeue the job for having lost the others.
pub const KILL_SKEW: Duration = Duration::from_secs(2);
/// How long all ranks wait at a step that is to be kept: for an earlier save, and again for its marks.
pub const GATE_TIMEOUT: Duration = Duration::from_secs(5);
