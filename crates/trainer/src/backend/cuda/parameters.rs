//! The weights, their gradients and the optimiser's state on the GPU, and the step that updates them.

use ddpl_shared::error::Result;

use super::feed::CurrentBatch;
use super::kernels::{self, AdamW, BLOCK, Kernels, PACK, Sgd, summing, threads};
use super::layout::ModelLayout;
use super::parameter_gradients::ParameterGradients;
use crate::backend::{LossScaler, TrainingState, Workload};
use crate::config::{Optimizer, Precision};
use crate::gpu::{Argument, Grid, Memory};
use crate::model::NORM_MOMENTUM;
use crate::worker::TrainError;

pub struct Parameters {
    /// Always f32, like the gradients and the moments.
    pub master: Memory,
    /// What the products read. In f32 it is the master copy.
    pub working: Memory,
    /// Batch norm's statistics. They follow the master copy in one allocation.
    pub running: Memory,
    weights_and_running: Memory,
    pub gradients: ParameterGradients,
    /// A batch's statistics.
    pub observed: Memory,
    /// The optimiser's buffers lie here one after another.
    moments: Memory,
    pub scaler: Memory,
    /// An earlier run's scaler is kept, so that a run in another precision passes it on unchanged.
    inherited_scaler: Option<LossScaler>,
    optimizer: Optimizer,
    /// The limit, and room for the shares of the sum of squares.
    clipping: Option<(f32, Memory)>,
}

fn packs(floats: Memory) -> u32 {
    (floats.bytes / size_of::<[f32; PACK]>()) as u32
}

fn fetch(kernels: &Kernels, layout: &ModelLayout, from: Memory) -> Result<Vec<f32>, TrainError> {
    let mut padded = vec![0.0; from.bytes / size_of::<f32>()];
    kernels.gpu.main.stream.download(from, &mut padded).map(|()| layout.unpad(&padded))
}

impl Parameters {
    pub fn new(
        kernels: &Kernels,
        layout: &ModelLayout,
        workload: Workload,
        state: &TrainingState,
        sums: Option<Precision>,
    ) -> Result<Self, TrainError> {
        let device = kernels.gpu.device;
        let stream = kernels.gpu.main.stream;
        let weights_and_running = stream.store(&layout.pad(&state.weights))?;
        let middle = layout.trainable() * size_of::<f32>();
        let end = weights_and_running.bytes;
        let master = weights_and_running.slice(0..middle);
        let gradients = ParameterGradients::new(kernels, layout, workload.accumulates, sums)?;
        let moments = device.allocate(state.moments.len() * master.bytes)?;
        for (index, moment) in state.moments.iter().enumerate() {
            stream
                .upload(&layout.pad(moment), moments.elements(&(index..index + 1), master.bytes))?;
        }
        let shares = summing(packs(master), 1).blocks[1] as usize * size_of::<[f32; PACK]>();
        let clipping = match workload.clip_norm {
            Some(most) => Some((most, device.allocate(shares)?)),
            None => None,
        };
        let LossScaler { scale, good_steps, skipped } = state.scaler.unwrap_or_default();
        let scale = if kernels.precision == Precision::F16 { scale } else { 1.0 };
        let scaler = kernels::Scaler { skipped, scale, good_steps, has_overflowed: 0, factor: 1.0 };
        let mut new = Self {
            master,
            working: master,
            running: weights_and_running.slice(middle..end),
            weights_and_running,
            observed: gradients.wide.slice(middle..end),
            gradients,
            moments,
            scaler: stream.store(&[scaler])?,
            inherited_scaler: state.scaler,
            optimizer: workload.optimizer,
            clipping,
        };
        if kernels.precision.is_16_bit() {
            new.working = device.allocate(master.bytes / 2)?;
            let arguments: [&dyn Argument; _] = [&master.at(), &new.working.at(), &packs(master)];
            kernels.narrow_weights.launch(stream, threads(packs(master)), &arguments)?;
        }
        Ok(new)
    }

    /// Needs every bucket's sum: in f16, an overflow in any of them skips the whole step.
    pub fn update(&self, kernels: &Kernels, current: CurrentBatch) -> Result<()> {
        let stream = kernels.gpu.main.stream;
        let statistics = packs(self.running);
        let packs = packs(self.master);
        let gradients = self.gradients.sources();
        let scaler = self.scaler.at();
        let step = current.step.at();
        self.gradients.decompress(kernels)?;
        let is_scaled = kernels.precision == Precision::F16;
        if is_scaled {
            let all = packs + statistics;
            kernels.find_overflow.launch(stream, threads(all), &[&gradients, &scaler, &all])?;
        }
        if let Some((most, shares)) = self.clipping {
            let grid = summing(packs, 1);
            let shares = shares.at();
            kernels.square_sums.launch(stream, grid, &[&gradients, &shares, &scaler, &packs])?;
            kernels.clip.launch(
                stream,
                threads(BLOCK),
                &[&shares, &scaler, &grid.blocks[1], &most],
            )?;
        }
        if statistics > 0 {
            kernels.track.launch(
                stream,
                threads(statistics),
                &[
                    &self.running.at(),
                    &self.observed.at(),
                    &step,
                    &scaler,
                    &NORM_MOMENTUM,
                    &statistics,
                ],
            )?;
        }
        let (kernel, rule): (_, &dyn Argument) = match self.optimizer {
            Optimizer::Sgd { momentum, nesterov, weight_decay, .. } => (
                kernels.sgd,
                &Sgd {
                    momentum: momentum as f32,
                    weight_decay: weight_decay as f32,
                    nesterov: nesterov.into(),
                },
            ),
            Optimizer::AdamW { betas, eps, weight_decay, .. } => (
                kernels.adamw,
                &AdamW {
                    weight_decay: weight_decay as f32,
                    eps: eps as f32,
                    rates: betas.map(|beta| (1.0 - beta) as f32),
                    logs: betas.map(|beta| beta.ln() as f32),
                },
            ),
        };
        let working = if kernels.precision.is_16_bit() { self.working } else { Memory::NONE };
        kernel.launch(
            stream,
            threads(packs),
            &[
                &gradients,
                &self.master.at(),
                &working.at(),
                &self.moments.at(),
                &step,
                &scaler,
                &packs,
                rule,
            ],
        )?;
        if is_scaled {
            kernels.rescale.launch(
                stream,
                Grid { blocks: [1, 1], threads: [1, 1] },
                &[&scaler, &step],
            )?;
        }
        Ok(())
    }

    /// The scaler, if it is at work.
    pub fn active_scaler(&self, kernels: &Kernels) -> Result<Option<LossScaler>, TrainError> {
        if kernels.precision != Precision::F16 {
            return Ok(None);
        }
        let mut scaler = [bytemuck::Zeroable::zeroed()];
        kernels.gpu.main.stream.download(self.scaler, &mut scaler)?;
        let [kernels::Scaler { scale, good_steps, skipped, .. }] = scaler;
        Ok(Some(LossScaler { scale, good_steps, skipped }))
    }

    pub fn weights(&self, kernels: &Kernels, layout: &ModelLayout) -> Result<Vec<f32>, TrainError> {
        fetch(kernels, layout, self.weights_and_running)
    }

    pub fn export(
        &self,
        kernels: &Kernels,
        layout: &ModelLayout,
    ) -> Result<TrainingState, TrainError> {
        let weights = self.weights(kernels, layout)?;
        let moments = (0..self.moments.bytes / self.master.bytes).map(|index| {
            fetch(kernels, layout, self.moments.elements(&(index..index + 1), self.master.bytes))
        });
        Ok(TrainingState {
            weights,
            moments: moments.collect::<Result<_, _>>()?,
            scaler: self.active_scaler(kernels)?.or(self.inherited_scaler),
        })
    }
}
