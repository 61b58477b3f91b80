//! What the training loop asks of a device.
//!
//! A backend owns every tensor. Only `take_totals`, `outputs`, `weights` and `export` return anything that
//! the host can read, so a device may queue all the rest without waiting.

pub mod cpu;
pub mod cuda;
pub mod step;

use serde::{Deserialize, Serialize};

use crate::collective::Collective;
use crate::config::Optimizer;
use crate::data::{Dataset, Split};
use crate::model::Model;
use crate::random::Random;
use crate::worker::TrainError;

/// What a backend is built for.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub model: &'a Model,
    pub data: &'a Dataset,
    pub optimizer: Optimizer,
    pub label_smoothing: f32,
    pub clip_norm: Option<f32>,
    /// The most samples in one batch.
    pub capacity: usize,
    /// Whether a step can be several batches.
    pub accumulates: bool,
}

impl<'a> Workload<'a> {
    pub fn plain(
        model: &'a Model,
        data: &'a Dataset,
        optimizer: Optimizer,
        capacity: usize,
    ) -> Self {
        Self {
            model,
            data,
            optimizer,
            label_smoothing: 0.0,
            clip_norm: None,
            capacity,
            accumulates: false,
        }
    }
}

/// This rank's share of a step's samples, or a piece of that. It may be empty.
pub struct Batch<'a> {
    pub split: &'a Split,
    pub samples: &'a [u32],
    /// The samples' inputs, in a row. This is empty if the split is [ready](Dataset::ready), or the
    /// backend [holds](Backend::holds) it.
    pub inputs: &'a [u8],
    /// Absent when evaluating.
    pub training: Option<Training>,
}

impl Batch<'_> {
    fn input<'a>(&'a self, data: &Dataset, row: usize) -> &'a [u8] {
        let (all, at) = match data.ready(self.split) {
            Some(all) => (all, self.samples[row] as usize),
            None => (self.inputs, row),
        };
        &all[at * data.sample_bytes()..][..data.sample_bytes()]
    }
}

#[derive(Clone, Copy)]
pub struct Training {
    /// Counted from 1.
    pub step: u64,
    /// If the step goes on, the gradients are only kept, to be added to those of the next batch.
    pub ends_step: bool,
    pub lr: f64,
    /// These are the epoch's streams. Each sample forks its own, so that its draws do not depend on
    /// its rank.
    pub dropout: Random,
    pub augment: Random,
    /// One over the size of the global batch, so that the ranks' gradients sum to the mean.
    pub loss_weight: f32,
}

/// Sums over this rank's samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub loss: f64,
    pub correct: u64,
    pub top5: u64,
    pub samples: u64,
    /// The scaler as it is now, if the loss is scaled.
    pub scaler: Option<LossScaler>,
}

/// Dynamic loss scaling, which keeps small gradients within the range of f16.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScaler {
    pub scale: f32,
    /// Counts the steps since the scale last changed.
    pub good_steps: u32,
    /// Steps that overflowed and changed nothing. AdamW does not count them, in any precision.
    pub skipped: u64,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self { scale: 65536.0, good_steps: 0, skipped: 0 }
    }
}

/// Everything that training changes, on the host. Each buffer is laid out like the parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainingState {
    pub weights: Vec<f32>,
    /// One for each of [`Optimizer::moment_names`], over the trainable values.
    pub moments: Vec<Vec<f32>>,
    /// Present once any step has been taken in f16.
    pub scaler: Option<LossScaler>,
}

impl TrainingState {
    /// Makes the state before the first step, in which all moments are zero.
    pub fn new(model: &Model, optimizer: &Optimizer, weights: Vec<f32>) -> Self {
        let moments = optimizer.moment_names().iter().map(|_| vec![0.0; model.trainable]).collect();
        Self { weights, moments, scaler: None }
    }
}

impl Optimizer {
    pub fn lr(&self) -> f64 {
        let (Self::Sgd { lr, .. } | Self::AdamW { lr, .. }) = *self;
        lr
    }

    /// PyTorch's names for the optimiser's buffers.
    pub fn moment_names(&self) -> &'static [&'static str] {
        match self {
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::AdamW { .. } => &["exp_avg", "exp_avg_sq"],
        }
    }
}

/// Finds the class with the highest score. The first of equals wins, as in PyTorch.
pub fn best_guess(scores: &[f32]) -> usize {
    (1..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}

/// Works by squaring, which unlike `powf` gives the same bits on every node, whatever its C
/// library.
pub fn power(base: f64, exponent: u64) -> f64 {
    (0..u64::BITS).rev().fold(1.0, |result, bit| {
        result * result * if exponent >> bit & 1 == 1 { base } else { 1.0 }
    })
}

pub trait Backend {
    /// One bucket's gradients on the device, on their way through the collective.
    type Gradients;

    /// Whether it has its own copy of the split, which it augments by itself.
    fn holds(&self, _: &Split) -> bool {
        false
    }

    /// Runs the model on the batch and adds its loss to the totals. In training it goes on to the
    /// backward pass, in which it has each bucket summed, and to the optimiser's step.
    fn run(
        &mut self,
        batch: &Batch,
        collective: &mut dyn Collective<Gradients = Self::Gradients>,
    ) -> Result<(), TrainError>;

    /// The totals since the last call.
    fn take_totals(&mut self) -> Result<Totals, TrainError>;

    /// What the model made of the last batch, which had so many samples and was not for training.
    fn outputs(&mut self, samples: usize) -> Result<Vec<f32>, TrainError>;

    /// Gives the weights of [`Self::export`], without the cost of the moments.
    fn weights(&mut self) -> Result<Vec<f32>, TrainError>;

    fn export(&mut self) -> Result<TrainingState, TrainError>;
}
