//! What one rank gives its backend: its share of each step, in pieces that fit, and of the test set.

use std::ops::Range;
use std::thread;

use ddpl_shared::ranks::partition_range;

use super::schedule::Rates;
use super::setup::SessionSetup;
use crate::backend::{Backend, Batch, Training};
use crate::collective::Collective;
use crate::data::Dataset;
use crate::data::loader::{self, BatchRequest};
use crate::data::order::SampleOrder;
use crate::random::{Purpose, Random};
use crate::saving::checkpoint::Position;
use crate::worker::TrainError;

pub struct MicroBatch {
    pub samples: Vec<u32>,
    pub training: Training,
    /// Samples seen by the end of its step.
    pub seen: u64,
}

impl BatchRequest for MicroBatch {
    fn samples(&self) -> &[u32] {
        &self.samples
    }

    fn augment(&self) -> Option<Random> {
        Some(self.training.augment)
    }
}

/// From `start` to the end of the run.
pub fn of_training(
    setup: SessionSetup<'_>,
    mut order: SampleOrder,
    start: Position,
) -> impl Iterator<Item = MicroBatch> + Send {
    let SessionSetup { config, worker, capacity, last_step, .. } = setup;
    let rates =
        Rates::new(config.optimizer.lr(), &config.schedule, order.steps_until(0, 1), last_step);
    let mut seen = start.samples;
    (start.step + 1..=last_step).flat_map(move |step| {
        let (epoch, _) = order.position(seen);
        let batch = order.batch(seen);
        seen += batch.len() as u64;
        let mine = &batch[partition_range(batch.len(), worker.rank, worker.ranks)];
        // A rank with no samples still takes part in the step's sums.
        let count = mine.len().div_ceil(capacity).max(1);
        Vec::from_iter((0..count).map(|index| MicroBatch {
            samples: mine[partition_range(mine.len(), index, count)].into(),

            training: Training {
                step,
                ends_step: index + 1 == count,
                lr: rates.at(step, epoch),
                dropout: Random::new(config.seed, Purpose::Dropout).fork(epoch),
                augment: Random::new(config.seed, Purpose::Augment).fork(epoch),
                loss_weight: 1.0 / batch.len() as f32,
            },
            seen,
        }))
    })
}

/// Adds those samples of the test set to the backend's totals. `after` is told each batch's size.
pub fn test<B: Backend>(
    backend: &mut B,
    collective: &mut dyn Collective<Gradients = B::Gradients>,
    data: &Dataset,
    (samples, capacity): (Range<usize>, usize),
    mut after: impl FnMut(&mut B, usize) -> Result<(), TrainError>,
) -> Result<(), TrainError> {
    let requests = samples
        .clone()
        .step_by(capacity)
        .map(|first| Vec::from_iter(first as u32..samples.end.min(first + capacity) as u32));
    thread::scope(|scope| {
        for loaded in loader::load(scope, data, &data.test, backend.holds(&data.test), requests)? {
            let (samples, inputs) = &loaded.map_err(TrainError::Data)?;
            backend
                .run(&Batch { split: &data.test, samples, inputs, training: None }, collective)?;
            after(backend, samples.len())?;
        }
        Ok(())
    })
}
