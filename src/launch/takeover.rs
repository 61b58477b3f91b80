//! Carrying out a verdict where the leader cannot: in the batch script, in a follower that has lost
//! it, or in a task that cannot join. All of this blocks.

use std::io::Write;
use std::thread;

use ddpl_shared::error::{Error, ErrorKind, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{self, Actor, History, RunEvent, RunOutcome};
use ddpl_shared::text::inert;

use super::job_controller::{JobController, look_up_submission};
use super::user_commands::at_end::JobEnd;
use crate::cluster::slurm::comment::EndingNote;
use crate::cluster::slurm::exclusion::{MAX_EXCLUDED, NodeChoice};
use crate::cluster::slurm::{SlurmJob, controller};
use crate::cluster::{Placement, Scheduler};
use crate::job::attempt::{Attempt, LastStatus, Retries};
use crate::job::next_request::{self, Outlook};
use crate::job::options::JobOptions;
use crate::job::succession;
use crate::job::verdict::{Facts, SlurmAction, Verdict, decide};
use crate::record::ending::RunEnding;

pub(super) fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "ddpl: {}", inert(text));
}

/// Returns the exit code. `record` is absent if the run left none that can be found.
pub fn conclude(
    job: &SlurmJob,
    status: u8,
    is_chained: bool,
    record: Option<(RunDir, RunEnding)>,
) -> u8 {
    let (id, ending) = (job.exact_id(), record.as_ref().map(|(_, ending)| ending));
    let lacks_its_end = ending.is_some_and(|ending| ending.outcome.is_none());
    if lacks_its_end && EndingNote::Failed(job.requeues).is_on(&id) {
        return status;
    }
    let was_cancelled = || controller::was_step_cancelled(&id);
    let facts = succession::of_batch_script(ending, status, job.requeues, was_cancelled);
    let facts = Facts { is_chained, ..facts };
    let mut verdict = decide(&id, &facts, None);
    if verdict.needs_requeue() {
        verdict = carry_out(Actor::BatchScript, job, facts, record.as_ref());
    } else if verdict.code == exit::FINISHED && status != exit::FINISHED {
        say(&format!("the work is finished; srun's status {status} comes from a lost node"));
    } else if let Some((run_dir, ending)) = record.as_ref().filter(|_| lacks_its_end) {
        // It shows that the disk was there, and that it was the leader which was not.
        let (by, exit_code) = (Actor::BatchScript, verdict.code);
        let requeue = exit_code == exit::UNFINISHED;
        let _ = events::append(run_dir, ending.run, RunEvent::Verdict { by, requeue, exit_code });
    }
    if let Some((run_dir, ending)) = record {
        let (outcome, exit_code) = (verdict.outcome, verdict.code);
        let end = JobEnd { run_dir: Some(run_dir), job: Some(job.clone()), outcome, exit_code };
        end.announce_in_place_of_leader(ending.run);
    }
    verdict.code
}

pub(super) fn carry_out(
    by: Actor,
    job: &SlurmJob,
    facts: Facts,
    record: Option<&(RunDir, RunEnding)>,
) -> Verdict {
    let id = &job.exact_id();
    let note = |event: RunEvent| {
        let Some((run_dir, ending)) = record else { return };
        // The requeue matters more than its record.
        let _ = events::append(run_dir, ending.run, event);
    };
    note(RunEvent::Verdict { by, requeue: true, exit_code: exit::UNFINISHED });
    let history = record.and_then(|(run_dir, _)| History::read(run_dir, Some(id)).ok());
    let history = history.unwrap_or_default();
    let History { bad_nodes, cleared_nodes, .. } = &history;
    let controller =
        &mut JobController { id, bad_nodes, cleared_nodes, least_nodes: None, pool: None };
    let mut retries = Retries::default();
    let verdict = loop {
        let attempt = Attempt::make(id, facts, LastStatus::default(), controller);
        for warning in &attempt.exclusions.warnings {
            say(&format!("warning: {warning}"));
        }
        if let Some((text, event)) = attempt.exclusions.news() {
            say(&text);
            note(event);
        }
        // A follower that waited could outlive its run, and requeue the next.
        let is_down = attempt.verdict.remark.as_deref().is_some_and(controller::seems_down);
        let Some(pause) = retries.after(&attempt, by == Actor::BatchScript && is_down) else {
            break attempt.verdict;
        };
        if let Some(notice) = retries.notice(id, &attempt) {
            say(&notice);
            note(RunEvent::RequeueDelayed);
        }
        thread::sleep(pause);
    };
    if let Some(warning) = &verdict.warning {
        say(&format!("warning: {warning}"));
    }
    if let Some(remark) = &verdict.remark {
        say(remark);
    }
    if record.is_some_and(|(_, ending)| ending.outcome.is_none()) {
        let message = "the leader's ddpl is gone: it was killed, or its node failed".into();
        note(RunEvent::Failed { message, cause: None });
        note(RunEvent::RunEnded { outcome: verdict.outcome, exit_code: verdict.code, steps: None });
    }
    if verdict.outcome == RunOutcome::Requeued && verdict.action != Some(SlurmAction::Exit) {
        request_whole_limit(job, record.map(|(run_dir, _)| run_dir), &history, note);
    }
    verdict
}

/// Only the leader has a forecast, so this never asks for less.
fn request_whole_limit(
    job: &SlurmJob,
    run_dir: Option<&RunDir>,
    history: &History,
    note: impl Fn(RunEvent),
) -> Option<()> {
    let id = &job.exact_id();
    let current = controller::status(id).ok().filter(|status| !status.preempted)?.request?;
    let whole = match history.time.whole {
        Some(whole) => next_request::following(whole, current),
        None => {
            let submitted = look_up_submission(job, run_dir, current.time_min).ok()?;
            let whole = next_request::whole_request(submitted, current)?;
            note(RunEvent::WholeRequest(whole));
            whole
        }
    };
    let (can_save, shortest_gap) = (history.highest_saved.is_some(), history.time.shortest_gap);
    let outlook = Outlook { can_save, shortest_gap, enough: None };
    let request = next_request::next_request(&whole, current, outlook);
    if request == current {
        return None;
    }
    match controller::request_time(id, request) {
        Ok(()) => {
            say(&format!("the next run asks for {}", next_request::describe(request)));
            note(RunEvent::TimeRequested(request));
        }
        Err(_) if history.time.was_refused => {}
        Err(error) => {
            let message = next_request::refusal_warning(request, error.text());
            say(&format!("warning: {message}"));
            note(RunEvent::TimeRefused { message });
        }
    }
    Some(())
}

/// Handles an error that keeps this task from joining, as on a node with a broken mount. With
/// no record to count attempts in, it requeues only if that gets the job off this node.
pub(super) fn leave_bad_node(placement: &Placement, options: &JobOptions, error: Error) -> Error {
    let is_ours = placement.scheduler == Scheduler::Slurm && placement.local_task == 0;
    let least_nodes = options.least_nodes();
    let is_needed =
        placement.node_rank == 0 || least_nodes.is_none_or(|least| placement.nodes.len() <= least);
    let job = placement.job.as_ref().filter(|job| is_ours && is_needed && !job.is_login);
    let (Some(job), Some(fault)) = (job, error.node_fault()) else { return error };
    let (id, host) = (&job.exact_id(), placement.host());
    let bad_nodes = &[host.to_owned()];
    let can_leave = |choice: NodeChoice| {
        choice.excluded_count() < MAX_EXCLUDED && choice.plan(bad_nodes, &[]).added == bad_nodes
    };
    let facts = succession::of_follower(None, options, job.requeues);
    if !decide(id, &facts, None).needs_requeue()
        || !NodeChoice::ask(id, least_nodes).is_ok_and(can_leave)
    {
        return error;
    }
    let Attempt { verdict, .. } = Attempt::make(
        id,
        facts,
        LastStatus::default(),
        &mut JobController { id, bad_nodes, cleared_nodes: &[], least_nodes, pool: None },
    );
    if verdict.outcome != RunOutcome::Requeued {
        return error;
    }
    request_whole_limit(job, None, &History::default(), |_| {});
    error
        .of_kind(ErrorKind::Exit(verdict.code))
        .note(format_args!("requeued job {id} without {host}: {fault}"))
}
