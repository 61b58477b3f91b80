//! The real controller behind an attempt to carry out a verdict, and behind the next run's time.

use std::fs;

use ddpl_shared::run_dir::RunDir;

use super::background;
use super::requeue_pool::{DISK_TIMEOUT, RequeuePool};
use crate::cluster::slurm::SlurmJob;
use crate::cluster::slurm::controller::{self, JobStatus, SlurmError};
use crate::cluster::slurm::exclusion::{ExclusionPlan, NodeChoice};
use crate::cluster::slurm::submitted::{self, Submitted};
use crate::job::attempt::{Controller, Exclusions, Requeue};
use crate::record::submissions::Submission;

pub(super) struct JobController<'a> {
    pub id: &'a str,
    pub bad_nodes: &'a [String],
    pub cleared_nodes: &'a [String],
    pub least_nodes: Option<usize>,
    pub pool: Option<&'a RequeuePool>,
}

impl Controller for JobController<'_> {
    fn status(&mut self) -> Result<JobStatus, SlurmError> {
        controller::status(self.id)
    }

    fn requeue(&mut self) -> Result<Requeue, SlurmError> {
        let plan = match (self.bad_nodes, self.cleared_nodes) {
            ([], []) => Ok(ExclusionPlan::default()),
            (bad, cleared) => {
                NodeChoice::ask(self.id, self.least_nodes).map(|choice| choice.plan(bad, cleared))
            }
        };
        let is_slurm_busy = match self.pool {
            Some(pool) => pool.requeue(self.id)?,
            None => controller::requeue(self.id).map(|()| false)?,
        };
        let applied = plan.and_then(|plan| match plan.apply(self.id) {
            Ok(()) => Ok(Exclusions { nodes: plan.added, warnings: plan.warnings }),
            Err(error) => Err(error.text().into()),
        });
        let exclusions = applied.unwrap_or_else(|why| {
            let warning = |node| format!("not excluding {node}: {why}");
            Exclusions { nodes: Vec::new(), warnings: self.bad_nodes.iter().map(warning).collect() }
        });
        Ok(Requeue { exclusions, is_slurm_busy })
    }

    fn forbid_requeue(&mut self) -> Result<(), SlurmError> {
        controller::forbid_requeue(self.id)
    }
}

/// A site may have lowered the limit as the job was submitted, and ddpl does not undo that.
pub(super) fn look_up_submission(
    job: &SlurmJob,
    run_dir: Option<&RunDir>,
    time_min: Option<u32>,
) -> Result<Submitted, SlurmError> {
    let (run_dir, ids) = (run_dir.cloned(), [job.name(), job.exact_id()]);
    let read = move || {
        let files = Submission::that_made(&run_dir?, &ids)?;
        Some((fs::read_to_string(files.script()).ok()?, files.granted_limit()))
    };
    let (stored, granted) = background::within(DISK_TIMEOUT, read).flatten().unzip();
    let submitted = submitted::ask(&job.exact_id(), time_min, stored)?;
    Ok(Submitted { limit: submitted.limit.into_iter().chain(granted.flatten()).min(), ..submitted })
}
