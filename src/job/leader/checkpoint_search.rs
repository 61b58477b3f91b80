//! The search for `--on-resume`'s checkpoint. Each start of the workers waits for one, and the job
//! can stop and requeue meanwhile.

use std::time::Instant;

use ddpl_shared::error::{Error, Result};

use super::timers::SAVE_TIMEOUT;
use super::{FoundCheckpoint, LeaderAction};
use crate::job::options::JobOptions;

#[derive(Default)]
pub enum CheckpointSearch {
    #[default]
    NotBegun,
    Until(Instant),
    Found(Option<String>),
    Failed(Error),
}

impl CheckpointSearch {
    /// Begins the search if need be.
    pub fn is_over(
        &mut self,
        now: Instant,
        options: &JobOptions,
        out: &mut Vec<LeaderAction>,
    ) -> Result<bool> {
        match *self {
            Self::NotBegun if options.finds_checkpoint => {
                out.push(LeaderAction::FindCheckpoint);
                *self = Self::Until(now + SAVE_TIMEOUT);
                Ok(false)
            }
            Self::Until(end) if now >= end => {
                Err(Error::failed("waited half an hour for the disk to show the checkpoints"))
            }
            Self::Until(_) => Ok(false),
            Self::Failed(ref error) => Err(error.clone()),
            Self::NotBegun | Self::Found(_) => Ok(true),
        }
    }

    pub fn hear(&mut self, answer: Result<FoundCheckpoint>, out: &mut Vec<LeaderAction>) {
        *self = answer.map_or_else(Self::Failed, |FoundCheckpoint { path, warnings }| {
            out.extend(warnings.into_iter().map(LeaderAction::Warn));
            Self::Found(path)
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Until(end) = self { Some(*end) } else { None }
    }

    /// The next start needs another search.
    pub fn take(&mut self) -> Option<String> {
        if let Self::Found(checkpoint) = std::mem::take(self) { checkpoint } else { None }
    }
}
