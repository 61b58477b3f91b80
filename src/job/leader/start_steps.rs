//! Whether all ranks have started from the same step.

use ddpl_shared::error::{Error, Result};

use super::worker_set::WorkerSet;
use crate::job::protocol::RankStart;

/// Each rank is held against the first of its kind and the first of the other kind.
#[derive(Default)]
pub struct StartSteps {
    with_steps: Option<RankStart>,
    /// A rank takes no step if it has loaded the last checkpoint, and has nothing left to do.
    without_steps: Option<RankStart>,
}

impl StartSteps {
    pub fn hear(&mut self, workers: &WorkerSet, start: RankStart) -> Result<()> {
        for other in [self.with_steps, self.without_steps].into_iter().flatten() {
            // A `begin` may come before a script has loaded anything, so steps say more.
            let (how, steps) = match start.first_step.zip(other.first_step) {
                Some(steps) => ("with", Some(steps)),
                None => ("after", start.after.zip(other.after)),
            };
            if let Some((own, others)) = steps.filter(|(own, others)| own != others) {
                let [rank, other] = [start, other].map(|start| workers.name_ranks([&start.rank]));
                let error =
                    format!("{rank} began {how} step {own}, but {other} {how} step {others}");
                return Err(Error::failed(error).help("have every rank load the same checkpoint, as from ddpl.Checkpoints().newest(), and report the same steps"));
            }
        }
        match start.first_step {
            Some(_) => self.with_steps.get_or_insert(start),
            None => self.without_steps.get_or_insert(start),
        };
        Ok(())
    }
}
