//! What the training loop asks of a device.
//!
//! A backend owns every tensor. Only `take_totals` and `export` return anything that the host can
//! read, so a device may queue all the rest without waiting.

pub mod cpu;

use super::config::Optimizer;
use super::data::Split;
use super::random::Random;

/// This rank's share of a batch. It may be empty.
pub struct Batch<'a> {
    pub split: &'a Split,
    pub samples: &'a [u32],
    /// Absent when evaluating.
    pub training: Option<Training>,
}

#[derive(Clone, Copy)]
pub struct Training {
    /// The epoch's dropout stream.
    pub dropout: Random,
    /// One over the size of the global batch, so that the ranks' gradients sum to the mean.
    pub loss_weight: f32,
}

/// Sums over this rank's samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub loss: f64,
    pub correct: u64,
    pub samples: u64,
}

/// Everything that training changes, on the host. Each buffer is laid out like the parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub weights: Vec<f32>,
    /// One for each of [`Optimizer::moment_names`].
    pub moments: Vec<Vec<f32>>,
}

impl Optimizer {
    /// PyTorch's names for the optimiser's buffers.
    pub fn moment_names(&self) -> &'static [&'static str] {
        match self {
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::AdamW { .. } => &["exp_avg", "exp_avg_sq"],
        }
    }
}

pub trait Backend {
    /// One bucket's gradients on the device. Whoever holds the value may use the memory: it goes
    /// from `backward` to the collective, and comes back through `update`.
    type Gradients;

    /// Gathers the batch, runs the model and adds its loss to the totals.
    fn forward(&mut self, batch: &Batch);

    /// Runs one bucket's stages backwards. Called for each of the model's buckets in turn.
    fn backward(&mut self, bucket: usize) -> Self::Gradients;

    /// Applies optimiser step number `step`, counted from 1, to one bucket.
    fn update(
        &mut self,
        bucket: usize,
        gradients: Self::Gradients,
        optimizer: &Optimizer,
        step: u64,
    );

    /// The totals since the last call.
    fn take_totals(&mut self) -> Totals;

    fn export(&mut self) -> State;
}
