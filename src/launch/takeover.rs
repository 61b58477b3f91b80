//! Carrying out the recorded verdict where the leader could not: in a follower that has lost it, or
//! in the batch script. All of this blocks.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::AgentContext;
use super::job_controller::JobController;
use crate::cluster::slurm::SlurmJob;
use crate::cluster::slurm::controller::{self, JobState, NODE_DOWN_TIMEOUT};
use crate::cluster::slurm::exclusion::{MAX_EXCLUDED, NodeChoice};
use crate::cluster::{Placement, Scheduler};
use crate::error::{Error, exit};
use crate::job::attempt::{Attempt, Retries};
use crate::job::options::JobOptions;
use crate::job::succession;
use crate::job::verdict::{Facts, Verdict, decide};
use crate::node_fault::NodeFault;
use crate::record::ending::RunEnding;
use crate::record::events::{Actor, History, RunEvent, RunOutcome};
use crate::record::{RunDir, claim, files};
use crate::text::inert;

/// More than one, since nodes fail together.
const DEPUTY_NODES: usize = 3;
/// Time for the deputy before to leave its mark in the record.
const DEPUTY_TURN: Duration = Duration::from_secs(1);
const NODE_POLL_INTERVAL: Duration = Duration::from_secs(5);
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(20);

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "ddpl: {}", inert(text));
}

/// Returns the exit code. `record` is absent if the run left none that can be found.
pub fn conclude(job: &SlurmJob, status: u8, record: Option<(RunDir, RunEnding)>) -> u8 {
    let (id, ending) = (job.exact_id(), record.as_ref().map(|(_, ending)| ending));
    let was_cancelled = || controller::was_step_cancelled(&id);
    let facts = succession::of_batch_script(ending, status, job.requeues, was_cancelled);
    let mut verdict = decide(&id, &facts, None);
    if verdict.needs_requeue() {
        verdict = carry_out(Actor::BatchScript, &id, facts, record.as_ref());
    } else if verdict.code == exit::FINISHED && status != exit::FINISHED {
        say(&format!("the work is finished; srun's status {status} comes from a lost node"));
    }
    verdict.code
}

fn carry_out(by: Actor, id: &str, facts: Facts, record: Option<&(RunDir, RunEnding)>) -> Verdict {
    let note = |event: RunEvent| {
        let Some((run_dir, ending)) = record else { return };
        // The requeue matters more than its record.
        let file = files::append_lines(&run_dir.events());
        let _ = file.and_then(|mut file| file.write_all(&event.into_line(ending.run)));
    };
    note(RunEvent::Verdict { by, requeue: true, exit_code: exit::UNFINISHED });
    let history = record.and_then(|(run_dir, _)| History::read(run_dir, Some(id)).ok());
    let controller = &mut JobController { id, bad_nodes: &history.unwrap_or_default().bad_nodes };
    let mut retries = Retries::default();
    let verdict = loop {
        let attempt = Attempt::make(id, facts, None, controller);
        attempt.exclusions.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
        if let Some((text, event)) = attempt.exclusions.news() {
            say(&text);
            note(event);
        }
        // A follower that waited could outlive its run, and requeue the next.
        let Some(pause) = retries.after(&attempt, by == Actor::BatchScript) else {
            break attempt.verdict;
        };
        if let Some(notice) = retries.notice(id, &attempt) {
            say(&notice);
            note(RunEvent::RequeueDelayed);
        }
        thread::sleep(pause);
    };
    verdict.warning.iter().for_each(|warning| say(&format!("warning: {warning}")));
    verdict.remark.iter().for_each(|remark| say(remark));
    if record.is_some_and(|(_, ending)| ending.outcome.is_none()) {
        let message = "the leader's ddpl is gone: it was killed, or its node failed".into();
        note(RunEvent::Failed { message });
        note(RunEvent::RunEnded { outcome: verdict.outcome, exit_code: verdict.code, steps: None });
    }
    verdict
}

/// For an error that keeps this task from joining the job, as on a node with a broken mount. With
/// no record to count attempts in, it requeues only if that gets the job off this node.
pub(super) fn leave_bad_node(placement: &Placement, options: &JobOptions, error: Error) -> Error {
    let is_ours = placement.scheduler == Scheduler::Slurm && placement.local_task == 0;
    let is_needed = placement.node_rank == 0 || !options.may_shrink();
    let job = placement.job.as_ref().filter(|_| is_ours && is_needed);
    let (Some(job), Some(fault)) = (job, NodeFault::shown_by(&error.text)) else { return error };
    let (id, host) = (&job.exact_id(), placement.host());
    let bad_nodes = &[host.to_owned()];
    let can_leave = |it: NodeChoice| {
        it.excluded_count() < MAX_EXCLUDED && it.plan(bad_nodes).added == bad_nodes
    };
    let facts = succession::of_follower(None, options, job.requeues);
    if !decide(id, &facts, None).needs_requeue() || !NodeChoice::ask(id).is_ok_and(can_leave) {
        return error;
    }
    let Attempt { verdict, .. } =
        Attempt::make(id, facts, None, &mut JobController { id, bad_nodes });
    if verdict.outcome != RunOutcome::Requeued {
        return error;
    }
    Error { code: verdict.code, ..error }
        .note(format_args!("requeued job {id} without {host}: {fault}"))
}

/// A follower that has lost its leader, and whose workers are gone.
struct Orphan {
    job: SlurmJob,
    run_dir: RunDir,
    options: JobOptions,
    leader_node: String,
    /// Its place among those that may act.
    turn: Option<u32>,
    /// The leader did not just go silent.
    was_closed: bool,
    is_signalled: Arc<AtomicBool>,
}

/// Returns the follower's exit code. The run directory may be out of reach, so a thread reads it.
pub(super) fn after_losing_leader(
    context: AgentContext,
    was_closed: bool,
    takes_signal: impl Fn() -> bool,
) -> Option<u8> {
    let AgentContext { placement, launch, run_dir } = context;
    let job = placement.job.clone().filter(|_| placement.scheduler == Scheduler::Slurm)?;
    let fallback = succession::of_follower(None, &launch.options.job, job.requeues);
    let is_deputy = match placement.node_rank {
        0 => placement.local_task == 1,
        node => node <= DEPUTY_NODES && placement.local_task == 0,
    };
    let is_signalled = Arc::new(AtomicBool::new(false));
    let orphan = Orphan {
        job,
        run_dir: run_dir.clone(),
        options: launch.options.job.clone(),
        leader_node: placement.nodes[0].clone(),
        turn: is_deputy
            .then(|| placement.node_rank as u32 - u32::from(placement.tasks_per_node[0] == 1)),
        was_closed,
        is_signalled: Arc::clone(&is_signalled),
    };
    let (start, thread) =
        (Instant::now(), thread::Builder::new().spawn(move || orphan.settle()).ok());
    let is_busy = |thread: &thread::JoinHandle<u8>| !thread.is_finished();
    while thread.as_ref().is_some_and(is_busy) && start.elapsed() < NODE_DOWN_TIMEOUT {
        is_signalled.fetch_or(takes_signal(), Ordering::Relaxed);
        thread::sleep(SIGNAL_POLL_INTERVAL);
    }
    let code = thread.filter(|it| !is_busy(it)).and_then(|thread| thread.join().ok());
    Some(code.unwrap_or_else(|| decide("", &fallback, None).code))
}

impl Orphan {
    fn settle(self) -> u8 {
        let (id, may_shrink) = (self.job.exact_id(), self.options.may_shrink());
        let read = || RunEnding::read(&self.run_dir, &id, self.job.requeues);
        let facts = |ending: Option<&RunEnding>| {
            succession::of_follower(ending, &self.options, self.job.requeues)
        };
        let is_open = |it: &RunEnding| it.outcome.is_none() && !it.is_taken_over;
        let has_a_part = may_shrink || (self.was_closed && self.turn.is_some());
        if let Some(RunEnding { run, .. }) = read().filter(|it| has_a_part && is_open(it)) {
            // This wait also outlasts `scancel JOB.STEP`, which kills the tasks one by one.
            let is_leader_alive = claim::has_heartbeat(&self.run_dir, run);
            if is_leader_alive && may_shrink {
                // srun reports the highest status, which must be the leader's.
                say("the job goes on without this task");
                return exit::FINISHED;
            } else if !is_leader_alive
                && self.await_turn(&id)
                && let Some(ending) = read().filter(is_open)
                && let facts = facts(Some(&ending))
                && decide(&id, &facts, None).needs_requeue()
            {
                return carry_out(Actor::Follower, &id, facts, Some(&(self.run_dir, ending))).code;
            }
        }
        decide(&id, &facts(read().as_ref()), None).code
    }

    /// With `--no-kill`, a job that loses its first node has no batch script either, and Slurm lets
    /// it idle. But a silent leader may be going on with the job, so that takes Slurm's word.
    fn await_turn(&self, id: &str) -> bool {
        let Some(turn) = self.turn else { return false };
        while !self.was_closed {
            match controller::running_nodes(id) {
                Some(nodes) if !nodes.contains(&self.leader_node) => break,
                Some(_) if !self.is_signalled.load(Ordering::Relaxed) => {
                    thread::sleep(NODE_POLL_INTERVAL)
                }
                _ => return false,
            }
        }
        thread::sleep(DEPUTY_TURN * turn);
        let status = controller::status(id);
        status.is_ok_and(|it| it.phase == JobState::Running && it.requeues <= self.job.requeues)
    }
}
