//! The order of the work on one batch. It is the same on every device, which supplies the operations.

use ddpl_shared::error::Result;

use super::{Batch, Training};
use crate::collective::Collective;
use crate::model::Model;
use crate::worker::TrainError;

/// Values that the ranks sum together.
#[derive(Clone, Copy)]
pub enum Summand {
    /// What the batch norms have observed.
    Statistics,
    /// The gradients of one of the model's buckets.
    Bucket(usize),
}

/// These work on the batch that the device has loaded. Stages are counted as in the model.
pub trait Operations {
    type Gradients;

    fn forward(&mut self, stage: usize, batch: &Batch) -> Result<()>;

    /// Adds to the totals, and leaves the gradient of the outputs.
    fn loss(&mut self, batch: &Batch) -> Result<()>;

    fn backward(&mut self, stage: usize) -> Result<()>;

    /// Keeps this batch's share, for the batch that ends the step.
    fn accumulate(&mut self, summand: Summand) -> Result<()>;

    /// This batch's share, plus those that were kept.
    fn hand_over(&mut self, summand: Summand) -> Result<Self::Gradients>;

    /// Receives the sum over all ranks. A device may update that part of the model at once.
    fn take_back(&mut self, summand: Summand, sum: Self::Gradients, step: Training) -> Result<()>;

    /// Does what is left of the optimiser's step.
    fn update(&mut self, step: Training) -> Result<()>;
}

pub fn run<O: Operations>(
    device: &mut O,
    model: &Model,
    batch: &Batch,
    collective: &mut dyn Collective<Gradients = O::Gradients>,
) -> Result<(), TrainError> {
    for stage in 0..model.stages.len() {
        device.forward(stage, batch)?;
    }
    device.loss(batch)?;
    let Some(step) = batch.training else { return Ok(()) };

    let statistics = (model.parameter_count() > model.trainable).then_some(Summand::Statistics);
    let summands = statistics.into_iter().chain((0..model.buckets.len()).map(Summand::Bucket));
    for summand in summands.clone() {
        if let Summand::Bucket(bucket) = summand {
            for stage in model.buckets[bucket].stages.clone().rev() {
                device.backward(stage)?;
            }
        }
        if step.ends_step {
            collective.start(device.hand_over(summand)?)?;
        } else {
            device.accumulate(summand)?;
        }
    }
    if step.ends_step {
        for summand in summands {
            device.take_back(summand, collective.finish()?, step)?;
        }
        device.update(step)?;
    }
    Ok(())
}
