//! The real controller behind an attempt to carry out a verdict.

use crate::cluster::slurm::controller::{self, JobStatus, SlurmError};
use crate::job::attempt::Controller;

pub(super) struct JobController<'a>(pub &'a str);

impl Controller for JobController<'_> {
    fn status(&mut self) -> Result<JobStatus, SlurmError> {
        controller::status(self.0)
    }

    fn requeue(&mut self) -> Result<(), SlurmError> {
        controller::requeue(self.0)
    }

    fn forbid_requeue(&mut self) -> Result<(), SlurmError> {
        controller::forbid_requeue(self.0)
    }
}
