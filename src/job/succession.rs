//! What those who outlive the leader make of the record: a follower, the batch script, or the
//! next job of a chain.

use ddpl_shared::error::exit;
use ddpl_shared::run_dir::events::RunOutcome;

use super::options::JobOptions;
use super::signal::Signal;
use super::verdict::{Cause, Facts};
use crate::record::ending::RunEnding;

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

/// A follower that has lost its leader goes by these.
pub fn of_follower(ending: Option<&RunEnding>, options: &JobOptions, requeues: u32) -> Facts {
    ending.and_then(|ending| recorded(ending, requeues)).unwrap_or(Facts {
        requeue: options.requeue,
        max_requeues: options.max_requeues,
        is_chained: options.is_chained,
        ..Facts::new(Cause::Stopped, requeues)
    })
}

/// Whether the status can have come from this run, and the record knows better. A later step may
/// have failed before it left a record, or the leader's last word may not have reached the disk.
fn accounts_for(ending: &RunEnding, status: u8) -> bool {
    let by_user = [Signal::INT, Signal::HUP].map(|signal| exit::by_signal(signal.0));
    match status {
        exit::FINISHED => false,
        exit::BAD_INPUT => ending.has_missed_an_agent,
        exit::UNFINISHED => true,
        _ if by_user.contains(&status) => false,
        _ => ending.has_lost_an_agent || ending.verdict != Some((false, exit::FINISHED)),
    }
}

/// `status` is srun's, which is the highest of any task and, after a node's failure, never 0.
/// `was_step_cancelled` is asked only if the leader has left without its last word.
pub fn of_batch_script(
    ending: Option<&RunEnding>,
    status: u8,
    requeues: u32,
    was_step_cancelled: impl FnOnce() -> bool,
) -> Facts {
    let is_about = |ending: &&RunEnding| accounts_for(ending, status);
    // srun itself cancels a step that it cannot launch on every node.
    let is_cut_short =
        ending.is_some_and(|ending| ending.outcome.is_none() && ending.has_started_workers);
    let cause = match ending.filter(is_about).and_then(|ending| recorded(ending, requeues)) {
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

/// How a job of a chain has ended, by the record and by Slurm.
pub struct EarlierLink {
    pub outcome: Option<RunOutcome>,
    pub slurm_state: Option<String>,
}

/// If later jobs are to do no work: their exit code, and why.
pub fn end_of_chain(mut links: impl Iterator<Item = EarlierLink>) -> Option<(u8, &'static str)> {
    links.find_map(|link| match (link.outcome, link.slurm_state.as_deref()) {
        // The record may lack its end. The job's script exits with 0 only when the work is finished.
        (Some(RunOutcome::Finished), _) | (_, Some("COMPLETED")) => {
            Some((exit::FINISHED, "has finished the work"))
        }
        // Without a requeue, their TERM looks like a cancel's.
        (_, Some("PREEMPTED" | "NODE_FAIL")) => None,
        (Some(RunOutcome::Failed), _) => Some((exit::FAILED, "has failed")),
        (Some(RunOutcome::Cancelled), _) | (_, Some("CANCELLED")) => {
            Some((exit::by_signal(Signal::TERM.0), "was cancelled"))
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_work_excuses_only_a_status_that_a_lost_agent_explains() {
        let causes = |has_lost_an_agent, has_missed_an_agent| {
            let (verdict, outcome) = (Some((false, 0)), Some(RunOutcome::Finished));
            let ending = RunEnding {
                verdict,
                outcome,
                has_lost_an_agent,
                has_missed_an_agent,
                ..RunEnding::default()
            };
            [1, 2, 75, 137].map(|status| of_batch_script(Some(&ending), status, 0, || false).cause)
        };
        let (failed, finished) = (Cause::Failed, Cause::Finished);
        assert_eq!(causes(false, false), [failed(1), failed(2), finished, failed(137)]);
        assert_eq!(causes(true, false), [finished, failed(2), finished, finished]);
        assert_eq!(causes(true, true), [finished; 4]);
    }
}
