//! What the parts of the training loop share.

use ddpl_shared::run_dir::kept::KeepRules;

use crate::config::Config;
use crate::data::Dataset;
use crate::saving::store::CheckpointStore;
use crate::worker::WorkerEnv;

/// What stays the same throughout a run.
#[derive(Clone, Copy)]
pub struct SessionSetup<'a> {
    pub config: &'a Config,
    pub worker: &'a WorkerEnv,
    pub data: &'a Dataset,
    /// Only rank 0 has one. Every rank holds the whole state, so one of them is enough to save it.
    pub store: Option<CheckpointStore<'a>>,
    /// A rank that meets a bad sample saves through this before it fails.
    pub spare_store: CheckpointStore<'a>,
    /// The most samples that the backend takes at once.
    pub capacity: usize,
    pub last_step: u64,
    pub keep: &'a KeepRules,
}
