//! The weights, their gradients and the optimiser's state on the GPU, and the step that updates them.

use super::feed::Current;
use super::kernels::{self, AdamW, Kernels, PACK, Sgd, threads};
use super::layout::Layout;
use crate::error::Result;
use crate::train::Halt;
use crate::train::backend::State;
use crate::train::config::Optimizer;
use crate::train::gpu::{Argument, Grid, Memory};
use crate::train::precision::{Precision, Scaler};

pub struct Parameters {
    /// Always f32, like the gradients and the moments.
    pub master: Memory,
    /// What the products read. In f32 it is the master copy.
    pub working: Memory,
    pub gradients: Memory,
    /// One after another.
    moments: Memory,
    pub scaler: Memory,
    /// An earlier run's, which only f16 changes.
    inherited_scaler: Option<Scaler>,
    optimizer: Optimizer,
}

impl Parameters {
    pub fn new(
        kernels: &Kernels,
        layout: &Layout,
        optimizer: Optimizer,
        state: &State,
    ) -> Result<Self, Halt> {
        let (device, stream) = (kernels.gpu.device, kernels.gpu.main.stream);
        let master = stream.store(&layout.pad(&state.weights))?;
        let moments = device.allocate(state.moments.len() * master.bytes)?;
        for (index, moment) in state.moments.iter().enumerate() {
            stream
                .upload(&layout.pad(moment), moments.elements(&(index..index + 1), master.bytes))?;
        }
        let Scaler { scale, good_steps, skipped } = state.scaler.unwrap_or_default();
        let scale = if kernels.precision == Precision::F16 { scale } else { 1.0 };
        let scaler = kernels::Scaler { skipped, scale, good_steps, has_overflowed: 0, unused: 0 };
        let mut new = Self {
            master,
            working: master,
            gradients: device.allocate(master.bytes)?,
            moments,
            scaler: stream.store(&[scaler])?,
            inherited_scaler: state.scaler,
            optimizer,
        };
        if kernels.precision != Precision::F32 {
            new.working = device.allocate(master.bytes / 2)?;
            let arguments: [&dyn Argument; _] = [&master.at(), &new.working.at(), &new.packs()];
            kernels.narrow_weights.launch(stream, threads(new.packs()), &arguments)?;
        }
        Ok(new)
    }

    fn packs(&self) -> u32 {
        (self.master.bytes / size_of::<[f32; PACK]>()) as u32
    }

    /// Needs every bucket's sum: in f16, an overflow in any of them skips the whole step.
    pub fn update(&self, kernels: &Kernels, current: Current) -> Result<()> {
        let (stream, packs) = (kernels.gpu.main.stream, self.packs());
        let (gradients, scaler, step) = (self.gradients.at(), self.scaler.at(), current.step.at());
        let is_scaled = kernels.precision == Precision::F16;
        if is_scaled {
            kernels.find_overflow.launch(stream, threads(packs), &[&gradients, &scaler, &packs])?;
        }
        let (kernel, rule): (_, &dyn Argument) = match self.optimizer {
            Optimizer::Sgd { lr, momentum, nesterov, weight_decay } => (
                kernels.sgd,
                &Sgd {
                    lr: lr as f32,
                    momentum: momentum as f32,
                    weight_decay: weight_decay as f32,
                    nesterov: nesterov.into(),
                },
            ),
            Optimizer::AdamW { lr, betas, eps, weight_decay } => (
                kernels.adamw,
                &AdamW {
                    lr: lr as f32,
                    decay: (1.0 - lr * weight_decay) as f32,
                    eps: eps as f32,
                    rates: betas.map(|beta| (1.0 - beta) as f32),
                    logs: betas.map(|beta| beta.ln() as f32),
                },
            ),
        };
        let working = if kernels.precision == Precision::F32 { Memory::NONE } else { self.working };
        kernel.launch(
            stream,
            threads(packs),
            &[
                &self.master.at(),
                &working.at(),
                &gradients,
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
    pub fn active_scaler(&self, kernels: &Kernels) -> Result<Option<Scaler>, Halt> {
        if kernels.precision != Precision::F16 {
            return Ok(None);
        }
        let mut scaler = [bytemuck::Zeroable::zeroed()];
        kernels.gpu.main.stream.download(self.scaler, &mut scaler)?;
        let [kernels::Scaler { scale, good_steps, skipped, .. }] = scaler;
        Ok(Some(Scaler { scale, good_steps, skipped }))
    }

    pub fn export(&self, kernels: &Kernels, layout: &Layout) -> Result<State, Halt> {
        let mut padded = vec![0.0; layout.parameter_count()];
        let mut fetch = |from| {
            kernels.gpu.main.stream.download(from, &mut padded).map(|()| layout.unpad(&padded))
        };
        let weights = fetch(self.master)?;
        let moments = (0..self.moments.bytes / self.master.bytes)
            .map(|index| fetch(self.moments.elements(&(index..index + 1), self.master.bytes)));
        Ok(State {
            weights,
            moments: moments.collect::<Result<_, _>>()?,
            scaler: self.active_scaler(kernels)?.or(self.inherited_scaler),
        })
    }
}
