//! What a follower does once it has lost its leader: it leaves, or takes over the requeue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::error::exit;
use ddpl_shared::run_dir::events::{self, Actor};
use ddpl_shared::run_dir::{RunDir, claim};

use super::takeover::{carry_out, say};
use super::{AgentContext, background};
use crate::cluster::Scheduler;
use crate::cluster::slurm::SlurmJob;
use crate::cluster::slurm::controller::{self, JobState, NODE_DOWN_TIMEOUT};
use crate::job::options::JobOptions;
use crate::job::succession;
use crate::job::verdict::decide;
use crate::record::ending::RunEnding;

/// There is more than one, since nodes fail together.
const DEPUTY_NODES: usize = 3;
/// The deputy before has this long to leave its mark in the record.
const DEPUTY_TURN: Duration = Duration::from_secs(1);
/// How long the record is waited for, where the requeue can do without it.
const RECORD_TIMEOUT: Duration = Duration::from_secs(5);
const NODE_POLL_INTERVAL: Duration = Duration::from_secs(5);
const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(20);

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
    let code = thread.filter(|thread| !is_busy(thread)).and_then(|thread| thread.join().ok());
    Some(code.unwrap_or_else(|| decide("", &fallback, None).code))
}

impl Orphan {
    fn settle(self) -> u8 {
        let (id, may_shrink) = (self.job.exact_id(), self.options.may_shrink());
        let read = || RunEnding::read(&self.run_dir, &id, self.job.requeues);
        let facts = |ending: Option<&RunEnding>| {
            succession::of_follower(ending, &self.options, self.job.requeues)
        };
        let is_open = |ending: &RunEnding| ending.outcome.is_none() && !ending.is_taken_over;
        // A job of fixed size is over, whether its leader is dead or alive. One that was killed in
        // a stall is only silent: its sockets close after its files, which wait for the disk.
        if !may_shrink && !self.does_disk_answer() {
            let verdict = decide(&id, &facts(None), None);
            if !(verdict.needs_requeue() && self.await_turn(&id)) {
                return verdict.code;
            }
            say(&format!("the leader is gone, and the disk of {} does not answer", self.run_dir));
            return carry_out(Actor::Follower, &self.job, facts(None), None).code;
        }
        let has_a_part = may_shrink || (self.was_closed && self.turn.is_some());
        if let Some(RunEnding { run, .. }) = read().filter(|ending| has_a_part && is_open(ending)) {
            // This wait also outlasts `scancel JOB.STEP`, which kills the tasks one by one.
            let is_leader_alive = claim::has_heartbeat(&self.run_dir, run);
            if is_leader_alive && may_shrink {
                // srun reports the highest status, which must be the leader's.
                say("the job goes on without this task");
                return exit::FINISHED;
            } else if !is_leader_alive
                && self.turn.is_some()
                && (self.was_closed || self.await_node_failure(&id))
                && self.await_turn(&id)
                && let Some(ending) = read().filter(is_open)
                && let facts = facts(Some(&ending))
                && decide(&id, &facts, None).needs_requeue()
            {
                return carry_out(Actor::Follower, &self.job, facts, Some(&(self.run_dir, ending)))
                    .code;
            }
        }
        decide(&id, &facts(read().as_ref()), None).code
    }

    fn does_disk_answer(&self) -> bool {
        let run_dir = self.run_dir.clone();
        background::within(RECORD_TIMEOUT, move || events::read(&run_dir)).is_some()
    }

    fn await_turn(&self, id: &str) -> bool {
        let Some(turn) = self.turn else { return false };
        thread::sleep(DEPUTY_TURN * turn);
        let status = controller::status(id);
        status.is_ok_and(|status| {
            status.phase == JobState::Running && status.requeues <= self.job.requeues
        })
    }

    /// With `--no-kill`, a job that loses its first node has no batch script either, and Slurm lets
    /// it idle. But a silent leader may be going on with the job, so that takes Slurm's word.
    fn await_node_failure(&self, id: &str) -> bool {
        while !self.is_signalled.load(Ordering::Relaxed)
            && let Some(nodes) = controller::running_nodes(id)
        {
            if !nodes.contains(&self.leader_node) {
                return true;
            }
            thread::sleep(NODE_POLL_INTERVAL);
        }
        false
    }
}
