//! Training on the processor's own cores. The results do not depend on how many there are.

mod buffer;
mod conv;
mod isa;
mod loss;
mod norm;
mod optimizer;
mod pointwise;
mod pool;
mod sums;
#[cfg(test)]
mod tests;

use std::mem::take;

use ddpl_shared::error::Result;
use rayon::prelude::*;

use self::buffer::{Buffer, Workspace, zeros};
use self::conv::{Conv, Geometry};
use self::isa::vectorised;
use self::norm::Normaliser;
use self::optimizer::Update;
use self::pointwise::add;
use super::step::{self, Operations, Summand};
use super::{Backend, Batch, Totals, Training, TrainingState, Workload};
use crate::collective::Collective;
use crate::data::{Dataset, Element};
use crate::model::{Model, NORM_MOMENTUM, Op, OutputSpec, Shape, Stage, Window};
use crate::worker::TrainError;

pub use self::isa::Isa;

/// One stage of the model. It is never given an empty batch.
trait CpuStage: Send {
    fn forward(&mut self, pass: Forward);
    fn backward(&mut self, pass: Backward);

    /// A norm offers this after its forward pass, so that the next convolution can apply it.
    fn normaliser(&self) -> Option<&Normaliser> {
        None
    }
}

struct Forward<'a> {
    batch: &'a Batch<'a>,
    parameters: &'a [f32],
    /// The running ones, and the sums of those that this step has observed.
    statistics: (&'a [f32], &'a mut [f32]),
    x: &'a [f32],
    /// For a convolution to apply to `x`. See [`Model::feeds_only_a_convolution`].
    norm: Option<&'a Normaliser>,
    skip: Option<&'a [f32]>,
    /// This is empty for a norm that the next convolution applies.
    y: &'a mut [f32],
    workspace: &'a mut Workspace,
}

struct Backward<'a> {
    parameters: &'a [f32],
    x: &'a [f32],
    norm: Option<&'a Normaliser>,
    y: &'a [f32],
    /// May be overwritten. A stage with a skip leaves the gradient of that in it.
    dy: &'a mut [f32],
    /// Absent for a norm that works in place, and for any other stage with no weights before it.
    dx: Option<&'a mut [f32]>,
    /// Only for a convolution: `dx` holds the gradient from a block's other branch.
    adds_to_dx: bool,
    gradients: &'a mut [f32],
    workspace: &'a mut Workspace,
}

pub struct CpuBackend<'a> {
    isa: Isa,
    workload: Workload<'a>,
    state: TrainingState,
    kernels: Vec<Box<dyn CpuStage>>,
    workspace: Workspace,
    /// The input, then each stage's output.
    activations: Vec<Buffer>,
    /// Each with the place that it starts a pass in, so that it touches the same pages. See [`Stage::pass_on`].
    flows: [(u8, Buffer); 3],
    /// One for each bucket; empty while the collective has it.
    gradients: Vec<Vec<f32>>,
    /// Sums the gradients of a step's earlier batches. It is empty if a step has only one.
    earlier: Vec<f32>,
    observed: Vec<f32>,
    samples: usize,
    totals: Totals,
}

impl<'a> CpuBackend<'a> {
    pub fn new(isa: Isa, workload: Workload<'a>, state: TrainingState) -> Result<Self> {
        let Workload { model, data, capacity, accumulates, .. } = workload;
        let outputs = model.stages.iter().enumerate().map(|(index, stage)| {
            if model.feeds_only_a_convolution(index) { 0 } else { stage.output.size() }
        });
        let sizes = Vec::from_iter([data.shape.size()].into_iter().chain(outputs));
        let largest =
            model.stages.iter().map(|stage| stage.input.size().max(stage.output.size())).max();
        let flow = || Buffer::zeros(capacity * largest.unwrap_or(0));
        let mut workspace = Workspace::default();
        let kernels = model.stages.iter().map(|stage| kernel(isa, stage, capacity, &mut workspace));
        let buckets = model.buckets.iter().map(|bucket| zeros(bucket.parameters.len()));
        Ok(Self {
            isa,
            workload,
            state,
            flows: [(0, flow()?), (1, flow()?), (2, flow()?)],
            activations: sizes
                .into_iter()
                .map(|size| Buffer::zeros(capacity * size))
                .collect::<Result<_>>()?,
            kernels: kernels.collect::<Result<_>>()?,
            workspace,
            gradients: buckets.collect::<Result<_>>()?,
            earlier: zeros(if accumulates { model.trainable } else { 0 })?,
            observed: zeros(model.parameter_count() - model.trainable)?,
            samples: 0,
            totals: Totals::default(),
        })
    }

    /// Makes the batch the model's input.
    pub fn load(&mut self, batch: &Batch) {
        self.samples = batch.samples.len();
        self.flows.sort_unstable_by_key(|&(place, _)| place);
        let isa = self.isa;
        let data @ Dataset { shape, scale, offset, .. } = self.workload.data;
        let images =
            self.activations[0][..self.samples * shape.size()].par_chunks_mut(shape.size());
        images.enumerate().for_each(|(row, image)| {
            let input = batch.input(data, row);
            vectorised!(isa, {
                match data.element {
                    Element::Byte => {
                        for (to, &byte) in image.iter_mut().zip(input) {
                            *to = byte.into();
                        }
                    }
                    Element::Float => {
                        for (to, &bytes) in image.iter_mut().zip(input.as_chunks().0) {
                            *to = f32::from_le_bytes(bytes);
                        }
                    }
                }
                // With one channel there is no cycle, and the loop vectorises.
                if let ([scale], [offset]) = (&scale[..], &offset[..]) {
                    for value in image {
                        *value = *value * scale + offset;
                    }
                } else {
                    let channels = scale.iter().zip(offset).cycle();
                    for (value, (scale, offset)) in image.iter_mut().zip(channels) {
                        *value = *value * scale + offset;
                    }
                }
            })
        });
    }

    /// The gradients are first multiplied by `scale`, which is how they are clipped.
    fn update_bucket(&mut self, bucket: usize, step: Training, scale: f32) {
        let range = &self.workload.model.buckets[bucket].parameters;
        let TrainingState { weights, moments, scaler } = &mut self.state;
        // A resumed run may have skipped steps in f16, which AdamW does not count.
        let number = step.step.saturating_sub(scaler.map_or(0, |scaler| scaler.skipped));
        optimizer::update(
            self.isa,
            &self.workload.optimizer,
            Update { number, lr: step.lr, scale },
            &self.gradients[bucket],
            &mut weights[range.clone()],
            moments,
            range.start,
        );
    }
}

impl Operations for CpuBackend<'_> {
    type Gradients = Vec<f32>;

    fn forward(&mut self, index: usize, batch: &Batch) -> Result<()> {
        if self.samples == 0 {
            return Ok(());
        }
        let model = self.workload.model;
        let weights = &self.state.weights;
        let stage = &model.stages[index];
        let (before, after) = self.activations.split_at_mut(index + 1);
        let statistics = stage.statistics.clone();
        let outputs = self.samples * stage.output.size();
        let (kernel, norm, from) = with_input(&mut self.kernels, model, index);
        kernel.forward(Forward {
            batch,
            parameters: &weights[stage.parameters.clone()],
            statistics: (
                &weights[model.trainable..][statistics.clone()],
                &mut self.observed[statistics],
            ),
            x: &before[from][..self.samples * stage.input.size()],
            norm,
            skip: stage.skip.map(|skip| &before[skip][..outputs]),
            y: after[0].get_mut(..outputs).unwrap_or_default(),
            workspace: &mut self.workspace,
        });
        Ok(())
    }

    fn loss(&mut self, Batch { split, samples, training, .. }: &Batch) -> Result<()> {
        let Workload { model, data, label_smoothing, .. } = self.workload;
        let (weight, smoothing) = match training {
            Some(training) => (training.loss_weight, label_smoothing),
            None => (0.0, 0.0),
        };
        let rows = self.activations[self.kernels.len()].chunks_exact(model.outputs);
        for ((outputs, dy), &sample) in
            rows.zip(self.flows[0].1.chunks_exact_mut(model.outputs)).zip(*samples)
        {
            let sample = sample as usize;
            let totals = &mut self.totals;
            match data.goal {
                OutputSpec::Classes(_) => {
                    let label = split.labels[sample] as usize;
                    loss::cross_entropy(outputs, label, smoothing, weight, dy, totals)
                }
                OutputSpec::Numbers(count) => loss::squared_error(
                    outputs,
                    &split.numbers[sample * count..],
                    weight,
                    dy,
                    totals,
                ),
            }
            totals.samples += 1;
        }
        Ok(())
    }

    fn backward(&mut self, index: usize) -> Result<()> {
        let isa = self.isa;
        let model = self.workload.model;
        let stage @ Stage { input, output, parameters, .. } = &model.stages[index];
        let bucket = model.buckets.partition_point(|bucket| bucket.stages.start > index);
        let first = parameters.start - model.buckets[bucket].parameters.start;
        let gradients = &mut self.gradients[bucket][first..][..parameters.len()];
        if self.samples == 0 {
            gradients.fill(0.0);
            return Ok(());
        }
        let (inputs, outputs) = (self.samples * input.size(), self.samples * output.size());
        let adds_to_dx = stage.opens_a_block && matches!(stage.op, Op::Conv { .. });
        if adds_to_dx {
            self.flows.swap(1, 2);
        }
        let [(_, dy), (_, dx), _] = &mut self.flows;
        let needs_dx = match stage.op {
            Op::Norm(_) => !stage.works_in_place(),
            _ => stage.needs_input_gradient(),
        };
        let (kernel, norm, from) = with_input(&mut self.kernels, model, index);
        kernel.backward(Backward {
            parameters: &self.state.weights[parameters.clone()],
            x: &self.activations[from][..inputs],
            norm,
            y: self.activations[index + 1].get(..outputs).unwrap_or_default(),
            dy: &mut dy[..outputs],
            dx: needs_dx.then(|| &mut dx[..inputs]),
            adds_to_dx,
            gradients,
            workspace: &mut self.workspace,
        });
        if stage.pass_on(index, &mut self.flows) && !adds_to_dx {
            let [(_, dy), _, (_, waiting)] = &mut self.flows;
            let images =
                dy[..inputs].par_chunks_mut(input.size()).zip(waiting.par_chunks(input.size()));
            images.for_each(|(dy, waiting)| vectorised!(isa, add(waiting, dy)));
        }
        Ok(())
    }

    /// The norms themselves add to the statistics.
    fn accumulate(&mut self, summand: Summand) -> Result<()> {
        if let Summand::Bucket(bucket) = summand {
            let range = self.workload.model.buckets[bucket].parameters.clone();
            add(&self.gradients[bucket], &mut self.earlier[range]);
        }
        Ok(())
    }

    fn hand_over(&mut self, summand: Summand) -> Result<Vec<f32>> {
        let Summand::Bucket(bucket) = summand else { return Ok(take(&mut self.observed)) };
        let range = self.workload.model.buckets[bucket].parameters.clone();
        if let Some(earlier) = self.earlier.get_mut(range) {
            add(earlier, &mut self.gradients[bucket]);
            earlier.fill(0.0);
        }
        Ok(take(&mut self.gradients[bucket]))
    }

    fn take_back(&mut self, summand: Summand, sum: Vec<f32>, step: Training) -> Result<()> {
        match summand {
            Summand::Statistics => {
                self.observed = sum;
                let running = &mut self.state.weights[self.workload.model.trainable..];
                for (running, observed) in running.iter_mut().zip(&mut self.observed) {
                    *running += NORM_MOMENTUM * (take(observed) - *running);
                }
            }
            Summand::Bucket(bucket) => {
                self.gradients[bucket] = sum;
                // While the sum is in the cache, unless clipping needs all buckets first.
                if self.workload.clip_norm.is_none() {
                    self.update_bucket(bucket, step, 1.0);
                }
            }
        }
        Ok(())
    }

    fn update(&mut self, step: Training) -> Result<()> {
        if let Some(most) = self.workload.clip_norm {
            let squares =
                self.gradients.iter().map(|bucket| optimizer::sum_of_squares(self.isa, bucket));
            let scale = (most / (squares.sum::<f64>().sqrt() as f32 + 1e-6)).min(1.0);
            for bucket in 0..self.gradients.len() {
                self.update_bucket(bucket, step, scale);
            }
        }
        Ok(())
    }
}

/// A stage's kernel, the norm that it has to apply, and the activation that it reads.
fn with_input<'a>(
    kernels: &'a mut [Box<dyn CpuStage>],
    model: &Model,
    index: usize,
) -> (&'a mut dyn CpuStage, Option<&'a Normaliser>, usize) {
    let (before, after) = kernels.split_at_mut(index);
    let norm = index.checked_sub(1).filter(|&norm| model.feeds_only_a_convolution(norm));
    let from = model.stages[norm.unwrap_or(index)].from;
    (&mut *after[0], norm.and_then(|norm| before[norm].normaliser()), from)
}

fn kernel(
    isa: Isa,
    stage: &Stage,
    capacity: usize,
    workspace: &mut Workspace,
) -> Result<Box<dyn CpuStage>> {
    let Stage { input, output, .. } = *stage;
    Ok(match stage.op {
        Op::Conv { window, relu, pool, .. } => {
            let geometry = Geometry::new(isa, input, window, output.channels);
            Box::new(Conv::new(geometry, relu, pool, capacity, workspace)?)
        }
        Op::Linear { relu } => {
            let geometry =
                Geometry::new(isa, Shape::row(input.size()), Window::PIXEL, output.channels);
            Box::new(Conv::new(geometry, relu, None, capacity, workspace)?)
        }
        Op::Norm(fused) => Box::new(norm::CpuNorm::new(isa, input, fused, capacity, workspace)?),
        Op::MaxPool(window) => Box::new(pool::MaxPool::new(isa, window, input, capacity)?),
        Op::AvgPool { kernel, stride } => Box::new(pool::AvgPool::new(isa, kernel, stride, input)),
        Op::Add { relu } => Box::new(pointwise::ResidualSum { isa, relu }),
        Op::Relu => Box::new(pointwise::ResidualSum { isa, relu: true }),
        Op::Dropout { p, layer } => {
            Box::new(pointwise::Dropout::new(isa, p, layer, input.size(), capacity)?)
        }
    })
}

impl Backend for CpuBackend<'_> {
    type Gradients = Vec<f32>;

    fn run(
        &mut self,
        batch: &Batch,
        collective: &mut dyn Collective<Gradients = Vec<f32>>,
    ) -> Result<(), TrainError> {
        self.load(batch);
        step::run(self, self.workload.model, batch, collective)
    }

    fn take_totals(&mut self) -> Result<Totals, TrainError> {
        Ok(take(&mut self.totals))
    }

    fn outputs(&mut self, samples: usize) -> Result<Vec<f32>, TrainError> {
        Ok(self.activations[self.kernels.len()][..samples * self.workload.model.outputs].into())
    }

    fn weights(&mut self) -> Result<Vec<f32>, TrainError> {
        Ok(self.state.weights.clone())
    }

    fn export(&mut self) -> Result<TrainingState, TrainError> {
        Ok(self.state.clone())
    }
}
