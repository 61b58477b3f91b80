//! What the parts of the training loop share.

use super::WorkerEnv;
use super::config::Config;
use super::data::Dataset;
use super::store::CheckpointStore;

/// What stays the same throughout a run.
#[derive(Clone, Copy)]
pub struct SessionSetup<'a> {
    pub config: &'a Config,
    pub worker: &'a WorkerEnv,
    pub data: &'a Dataset,
    /// Only rank 0 has one.
    pub store: Option<CheckpointStore<'a>>,
    /// For any rank that must save by itself.
    pub spare_store: CheckpointStore<'a>,
    /// The most samples that the backend takes at once.
    pub capacity: usize,
    pub last_step: u64,
}
