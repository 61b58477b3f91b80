//! Machines, or pods, that are each told their number and where the first one is.

use ddpl_shared::error::{Error, Result};

use super::slurm::hostlist::MAX_HOSTS;
use super::{ONE_SRUN, Peers, Placement, ProcessEnv, Scheduler, kubeflow};

impl Placement {
    /// Changes nothing under Slurm or MPI, which know better.
    pub fn among(self, process_env: &ProcessEnv, peers: &mut Peers) -> Result<Self> {
        let is_pod = kubeflow::is_in_pod_of_job(process_env);
        match self.scheduler {
            Scheduler::Local if is_pod => kubeflow::complete(process_env, peers)?,
            Scheduler::Local => {}
            // It would train alone, beside the node that it is meant to join.
            Scheduler::Slurm if self.tasks_per_node == [1] && peers.node_rank > Some(0) => {
                let error = "--node-rank is above 0, but srun has started ddpl on one node only";
                return Err(Error::input(error).help(ONE_SRUN));
            }
            _ => return Ok(self),
        }
        let (nodes, Some(rank)) = (peers.nodes.unwrap_or(1), peers.node_rank) else {
            return Ok(self);
        };
        if rank >= nodes || nodes > MAX_HOSTS {
            let error = format!("this is node {rank} of {nodes}, which cannot be");
            let help = format!("--node-rank counts from 0, and --nnodes is at most {MAX_HOSTS}");
            return Err(Error::input(error).help(help));
        }
        if rank > 0 && peers.master_addr.is_none() {
            return Err(Error::input(format_args!("node {rank} does not know where node 0 is"))
                .help("give its name or address with --master-addr"));
        }
        let (scheduler, source) = if is_pod {
            let has_torchruns = process_env.get("PET_NODE_RANK").is_some();
            (Scheduler::Kubeflow, if has_torchruns { "PET_NODE_RANK" } else { "RANK" })
        } else if nodes == 1 {
            return Ok(self);
        } else {
            (Scheduler::Manual, "--node-rank")
        };
        let mut placement = self.among_unnamed(scheduler, vec![1; nodes], rank);
        placement.sources.extend([("scheduler", source), ("node_rank", source)]);
        Ok(placement)
    }
}
