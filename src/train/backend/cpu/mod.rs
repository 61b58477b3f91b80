//! Training on the processor's own cores. The results do not depend on how many there are.

mod buffer;
mod conv;
mod isa;
mod linear;
mod optimizer;
mod panels;
mod pointwise;
mod pool;
mod product;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

use self::buffer::{Buffer, zeros};
pub use self::isa::Isa;
use self::isa::vectorised;
use super::{Backend, Batch, State, Totals, Workload};
use crate::error::Result;
use crate::train::Halt;
use crate::train::collective::Collective;
use crate::train::config::Optimizer;
use crate::train::data::Dataset;
use crate::train::model::{Model, Op, Stage};

/// One stage of the model. It is never given an empty batch.
trait Kernel: Send {
    fn forward(&mut self, pass: Forward);
    fn backward(&mut self, pass: Backward);
}

struct Forward<'a> {
    batch: &'a Batch<'a>,
    parameters: &'a [f32],
    x: &'a [f32],
    y: &'a mut [f32],
}

struct Backward<'a> {
    parameters: &'a [f32],
    x: &'a [f32],
    y: &'a [f32],
    /// May be overwritten.
    dy: &'a mut [f32],
    /// Absent when no earlier stage has weights.
    dx: Option<&'a mut [f32]>,
    gradients: &'a mut [f32],
}

pub struct Cpu<'a> {
    isa: Isa,
    model: &'a Model,
    data: &'a Dataset,
    optimizer: Optimizer,
    state: State,
    kernels: Vec<Box<dyn Kernel>>,
    /// The input, then each stage's output.
    activations: Vec<Buffer>,
    /// The gradient that enters the next stage of the backward pass, and room for what leaves it.
    dy: Buffer,
    dx: Buffer,
    /// One for each bucket; empty while the collective has it.
    gradients: Vec<Vec<f32>>,
    samples: usize,
    totals: Totals,
}

impl<'a> Cpu<'a> {
    pub fn new(isa: Isa, workload: Workload<'a>, state: State) -> Result<Self> {
        let Workload { model, data, optimizer, capacity } = workload;
        let sizes = || {
            [data.shape]
                .into_iter()
                .chain(model.stages.iter().map(|stage| stage.output))
                .map(|shape| capacity * shape.size())
        };
        let largest = sizes().max().unwrap_or(0);
        Ok(Self {
            isa,
            model,
            data,
            optimizer,
            state,
            dy: Buffer::zeros(largest)?,
            dx: Buffer::zeros(largest)?,
            activations: sizes().map(Buffer::zeros).collect::<Result<_>>()?,
            kernels: model
                .stages
                .iter()
                .map(|stage| kernel(isa, stage, capacity))
                .collect::<Result<_>>()?,
            gradients: model
                .buckets
                .iter()
                .map(|bucket| zeros(bucket.parameters.len()))
                .collect::<Result<_>>()?,
            samples: 0,
            totals: Totals::default(),
        })
    }

    fn gather(&mut self, batch: &Batch) {
        let (isa, Dataset { shape, scale, offset, .. }) = (self.isa, self.data);
        self.activations[0].par_chunks_mut(shape.size()).zip(batch.samples).for_each(
            |(image, &sample)| {
                let values =
                    image.iter_mut().zip(&batch.split.pixels[sample as usize * shape.size()..]);
                let normalise =
                    |((to, &pixel), (scale, offset)): ((&mut f32, &u8), (&f32, &f32))| {
                        *to = f32::from(pixel) * scale + offset
                    };
                match (&scale[..], &offset[..]) {
                    ([scale], [offset]) => vectorised!(
                        isa,
                        values.for_each(|value| normalise((value, (scale, offset))))
                    ),
                    _ => values.zip(scale.iter().zip(offset).cycle()).for_each(normalise),
                }
            },
        );
    }

    /// Adds to the totals, and leaves the gradient of the scores in `dy`.
    fn cross_entropy(&mut self, batch: &Batch) {
        let weight = batch.training.map_or(0.0, |training| training.loss_weight);
        let outputs = self.model.outputs;
        let rows = self.activations[self.kernels.len()]
            .chunks_exact(outputs)
            .zip(self.dy.chunks_exact_mut(outputs));
        for ((scores, dy), &sample) in rows.zip(batch.samples) {
            let label = batch.split.labels[sample as usize] as usize;
            let guess = (1..outputs)
                .fold(0, |best, class| if scores[class] > scores[best] { class } else { best });
            dy.iter_mut().zip(scores).for_each(|(dy, score)| *dy = (score - scores[guess]).exp());
            let sum: f32 = dy.iter().sum();
            for (class, dy) in dy.iter_mut().enumerate() {
                *dy = (*dy / sum - f32::from(class == label)) * weight;
            }
            self.totals.loss += f64::from(sum.ln() + (scores[guess] - scores[label]));
            self.totals.correct += u64::from(guess == label);
            self.totals.samples += 1;
        }
    }

    fn forward(&mut self, batch: &Batch) {
        self.samples = batch.samples.len();
        if self.samples == 0 {
            return;
        }
        self.gather(batch);
        for (index, (kernel, stage)) in self.kernels.iter_mut().zip(&self.model.stages).enumerate()
        {
            let (before, after) = self.activations.split_at_mut(index + 1);
            kernel.forward(Forward {
                batch,
                parameters: &self.state.weights[stage.parameters.clone()],
                x: &before[index][..self.samples * stage.input.size()],
                y: &mut after[0][..self.samples * stage.output.size()],
            });
        }
        self.cross_entropy(batch);
    }

    fn backward(&mut self, bucket: usize) -> Vec<f32> {
        let mut gradients = std::mem::take(&mut self.gradients[bucket]);
        if self.samples == 0 {
            gradients.fill(0.0);
            return gradients;
        }
        let bucket = &self.model.buckets[bucket];
        for index in bucket.stages.clone().rev() {
            let Stage { input, output, ref parameters, .. } = self.model.stages[index];
            let (inputs, outputs) = (self.samples * input.size(), self.samples * output.size());
            self.kernels[index].backward(Backward {
                parameters: &self.state.weights[parameters.clone()],
                x: &self.activations[index][..inputs],
                y: &self.activations[index + 1][..outputs],
                dy: &mut self.dy[..outputs],
                dx: (parameters.start > 0).then(|| &mut self.dx[..inputs]),
                gradients: &mut gradients[parameters.start - bucket.parameters.start..]
                    [..parameters.len()],
            });
            std::mem::swap(&mut self.dy, &mut self.dx);
        }
        gradients
    }

    fn update(&mut self, bucket: usize, gradients: Vec<f32>, step: u64) {
        let range = &self.model.buckets[bucket].parameters;
        let State { weights, moments, scaler } = &mut self.state;
        optimizer::update(
            self.isa,
            &self.optimizer,
            step.saturating_sub(scaler.map_or(0, |scaler| scaler.skipped)),
            &gradients,
            &mut weights[range.clone()],
            moments,
            range.start,
        );
        self.gradients[bucket] = gradients;
    }
}

fn kernel(isa: Isa, stage: &Stage, capacity: usize) -> Result<Box<dyn Kernel>> {
    let Stage { input, output, .. } = *stage;
    Ok(match stage.op {
        Op::Conv { window, relu, pool } => {
            Box::new(conv::Conv::new(isa, input, output.channels, window, relu, pool, capacity)?)
        }
        Op::Linear { relu } => {
            Box::new(linear::Linear::new(isa, input.size(), output.size(), relu, capacity)?)
        }
        Op::MaxPool(window) => Box::new(pool::MaxPool::new(isa, window, input, capacity)?),
        Op::Relu => Box::new(pointwise::Relu(isa)),
        Op::Dropout { p, layer } => {
            Box::new(pointwise::Dropout::new(isa, p, layer, input.size(), capacity)?)
        }
    })
}

impl Backend for Cpu<'_> {
    type Gradients = Vec<f32>;

    fn run(
        &mut self,
        batch: &Batch,
        collective: &mut dyn Collective<Gradients = Vec<f32>>,
    ) -> Result<(), Halt> {
        self.forward(batch);
        let Some(training) = batch.training else { return Ok(()) };
        for bucket in 0..self.model.buckets.len() {
            collective.start(self.backward(bucket))?;
        }
        for bucket in 0..self.model.buckets.len() {
            self.update(bucket, collective.finish()?, training.step);
        }
        Ok(())
    }

    fn take_totals(&mut self) -> Result<Totals, Halt> {
        Ok(std::mem::take(&mut self.totals))
    }

    fn export(&mut self) -> Result<State, Halt> {
        Ok(self.state.clone())
    }
}
