//! What the training loop asks of a device.
//!
//! A backend owns every tensor. Only `take_totals` and `export` return anything that the host can
//! read, so a device may queue all the rest without waiting.

pub mod cpu;
pub mod cuda;

use super::Halt;
use super::collective::Collective;
use super::config::Optimizer;
use super::data::{Dataset, Split};
use super::model::Model;
use super::precision::Scaler;
use super::random::Random;

/// What a backend is built for.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub model: &'a Model,
    pub data: &'a Dataset,
    pub optimizer: Optimizer,
    /// The most samples in one batch.
    pub capacity: usize,
}

/// This rank's share of a batch. It may be empty.
pub struct Batch<'a> {
    pub split: &'a Split,
    pub samples: &'a [u32],
    /// Absent when evaluating.
    pub training: Option<Training>,
}

#[derive(Clone, Copy)]
pub struct Training {
    /// Counted from 1.
    pub step: u64,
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
    /// As it is now, where the loss is scaled.
    pub scaler: Option<Scaler>,
}

/// Everything that training changes, on the host. Each buffer is laid out like the parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub weights: Vec<f32>,
    /// One for each of [`Optimizer::moment_names`].
    pub moments: Vec<Vec<f32>>,
    /// Present once any step has been taken in f16.
    pub scaler: Option<Scaler>,
}

impl State {
    /// Before the first step.
    pub fn new(optimizer: &Optimizer, weights: Vec<f32>) -> Self {
        let moments = vec![vec![0.0; weights.len()]; optimizer.moment_names().len()];
        Self { weights, moments, scaler: None }
    }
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
    /// One bucket's gradients on the device, on their way through the collective.
    type Gradients;

    /// Runs the model on the batch and adds its loss to the totals. In training it goes on to the
    /// backward pass, in which it has each bucket summed, and to the optimiser's step.
    fn run(
        &mut self,
        batch: &Batch,
        collective: &mut dyn Collective<Gradients = Self::Gradients>,
    ) -> Result<(), Halt>;

    /// The totals since the last call.
    fn take_totals(&mut self) -> Result<Totals, Halt>;

    fn export(&mut self) -> Result<State, Halt>;
}
