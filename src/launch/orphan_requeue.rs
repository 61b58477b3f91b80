//! With `--no-kill`, a job that loses its first node has neither a batch script nor a leader, and
//! Slurm lets it idle until its limit. So a follower requeues it.

use std::thread;
use std::time::{Duration, Instant};

use super::AgentContext;
use crate::cluster::Scheduler;
use crate::cluster::slurm::controller::{self, NODE_DOWN_TIMEOUT};
use crate::job::options::RequeueMode;

/// More than one, since nodes fail together; `scontrol` acts only on the first call.
const REQUEUEING_NODES: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// For a follower whose leader has gone silent. It acts only on Slurm's word, because a leader
/// that is merely cut off may be going on with the job.
pub(super) fn requeue_if_orphaned(context: AgentContext, is_ending: impl Fn() -> bool) {
    let (placement, options) = (context.placement, &context.launch.options.job);
    let may_shrink = options.nodes.as_ref().is_some_and(|nodes| nodes.start() < nodes.end());
    let is_ours =
        (1..=REQUEUEING_NODES).contains(&placement.node_rank) && placement.local_task == 0;
    let is_wanted = is_ours && may_shrink && options.requeue != RequeueMode::Never;
    let (true, Some(job), Scheduler::Slurm) = (is_wanted, &placement.job, &placement.scheduler)
    else {
        return;
    };
    let (id, start) = (job.exact_id(), Instant::now());
    while start.elapsed() < NODE_DOWN_TIMEOUT && !is_ending() {
        match controller::running_nodes(&id) {
            Some(nodes) if nodes.contains(&placement.nodes[0]) => thread::sleep(POLL_INTERVAL),
            Some(_) => return drop(controller::requeue(&id, job.requeues)),
            None => return,
        }
    }
}
