//! What those who outlive the leader make of the record: a follower, or the batch script.

use super::options::JobOptions;
use super::signal::Signal;
use super::verdict::{Cause, Facts};
use crate::error::exit;
use crate::record::ending::RunEnding;
use crate::record::events::RunOutcome;

/// The leader has applied the user's options and weighed the progress already.
fn recorded(ending: &RunEnding, requeues: u32) -> Option<Facts> {
    let cause = match ending.verdict? {
        _ if ending.outcome == Some(RunOutcome::Requeued) => Cause::RequeuedBySlurm,
        (true, _) => Cause::Stopped,
        (false, exit::FINISHED) => Cause::Finished,
        (false, code) => Cause::Failed(code),
    };
    Some(Facts { max_requeues: Some(u32::MAX), ..Facts::new(cause, requeues) })
}

/// For a follower that has lost its leader.
pub fn of_follower(ending: Option<&RunEnding>, options: &JobOptions, requeues: u32) -> Facts {
    ending.and_then(|it| recorded(it, requeues)).unwrap_or(Facts {
        requeue: options.requeue,
        max_requeues: options.max_requeues,
        ..Facts::new(Cause::Stopped, requeues)
    })
}

/// `status` is srun's, which is the highest of any task and, after a node's failure, never 0.
/// `was_step_cancelled` is asked only if the leader has left without its last word.
pub fn of_batch_script(
    ending: Option<&RunEnding>,
    status: u8,
    requeues: u32,
    was_step_cancelled: impl FnOnce() -> bool,
) -> Facts {
    // Only a leader's own verdict gives these, and it may not have reached the disk.
    let by_user = [Signal::INT, Signal::HUP].map(|it| exit::by_signal(it.0)).contains(&status);
    let is_certain = by_user || [exit::FINISHED, exit::BAD_INPUT].contains(&status);
    let is_cut_short = ending.is_some_and(|it| it.outcome.is_none());
    let cause = match ending.and_then(|it| recorded(it, requeues)).filter(|_| !is_certain) {
        Some(Facts { cause: Cause::Stopped, .. }) if is_cut_short && was_step_cancelled() => {
            Cause::Cancelled(Signal::KILL)
        }
        Some(facts) => return facts,
        None if status == exit::FINISHED => Cause::Finished,
        None if status == exit::UNFINISHED => Cause::Stopped,
        None => Cause::Failed(status),
    };
    Facts::new(cause, requeues)
}
