//! Batch norm, with the ReLUs, pooling and residual sum that are [fused](FusedNorm) with it.

use std::mem::replace;

use ddpl_shared::error::Result;
use rayon::prelude::*;

use super::buffer::{Buffer, Workspace, zeros};
use super::isa::{Isa, vectorised};
use super::pointwise::{add, kept_if, relu, relu_backward};
use super::pool::Pool;
use super::sums::{ChannelSums, row_length, task_length};
use super::{Backward, CpuStage, Forward};
use crate::model::{FusedNorm, NORM_EPSILON, Shape};

pub struct CpuNorm {
    isa: Isa,
    shape: Shape,
    outer_relu: bool,
    pool: Option<Pool>,
    winners: Vec<u32>,
    sums: ChannelSums,
    inverse_deviation: Vec<f32>,
    normaliser: Normaliser,
}

/// Each channel's values, repeated to the length of a row.
pub struct Normaliser {
    /// What the inner ReLU lets through is above this, which is minus infinity if there is none.
    floor: f32,
    /// `y = (x - mean) * scale + shift`
    mean: Buffer,
    scale: Buffer,
    shift: Buffer,
    /// `dx = dy * scale - (x - mean) * slope - offset`
    slope: Buffer,
    offset: Buffer,
}

fn repeat(row: &mut [f32], channels: usize) {
    for at in (channels..row.len()).step_by(channels) {
        row.copy_within(..channels, at);
    }
}

impl Normaliser {
    /// Applies the norm and its inner ReLU, but neither the skip nor the pooling.
    #[inline(always)]
    pub fn apply(&self, x: &[f32], y: &mut [f32]) {
        let (floor, mean, scale, shift) = (self.floor, &*self.mean, &*self.scale, &*self.shift);
        for (x, y) in x.chunks(mean.len()).zip(y.chunks_mut(mean.len())) {
            for ((y, x), ((mean, scale), shift)) in
                y.iter_mut().zip(x).zip(mean.iter().zip(scale).zip(shift))
            {
                let value = (x - mean) * scale + shift;
                *y = if value < floor { floor } else { value };
            }
        }
    }

    /// For each value of a row: how far it is from the mean, and whether it passed the inner ReLU. Working that
    /// out again costs less than reading the output.
    #[inline(always)]
    fn recall(&self, x: &[f32]) -> impl Iterator<Item = (f32, bool)> {
        let floor = self.floor;
        let rows = self.mean.iter().zip(&*self.scale).zip(&*self.shift);
        x.iter()
            .zip(rows)
            .map(move |(x, ((mean, scale), shift))| (x - mean, (x - mean) * scale + shift > floor))
    }

    #[inline(always)]
    fn add_sums(&self, x: &[f32], dy: &[f32], sums: &mut [f32], products: &mut [f32]) {
        let values = self.recall(x).zip(dy).zip(sums.iter_mut().zip(products));
        for (((distance, passed), &dy), (sum, product)) in values {
            *sum += kept_if(passed, dy);
            *product += kept_if(passed, dy) * distance;
        }
    }

    /// Turns `values` from `dy` into `dx`, in place.
    #[inline(always)]
    fn go_back(&self, x: &[f32], values: &mut [f32]) {
        let rows = self.scale.iter().zip(&*self.slope).zip(&*self.offset);
        for (((distance, passed), value), ((scale, slope), offset)) in
            self.recall(x).zip(values).zip(rows)
        {
            *value = kept_if(passed, *value) * scale - distance * slope - offset;
        }
    }
}

impl CpuNorm {
    pub fn new(
        isa: Isa,
        shape: Shape,
        fused: FusedNorm,
        capacity: usize,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let row = || Buffer::zeros(row_length(shape.channels));
        let pooled = fused.pool.map_or(0, |pool| pool.slide(shape, shape.channels).size());
        workspace.scratch.grow(shape.size())?;
        Ok(Self {
            isa,
            shape,
            outer_relu: fused.outer_relu,
            pool: fused.pool.map(|pool| Pool::new(pool, shape)),
            winners: zeros(capacity * pooled)?,
            sums: ChannelSums::new(isa, shape, capacity)?,
            inverse_deviation: zeros(shape.channels)?,
            normaliser: Normaliser {
                floor: if fused.inner_relu { 0.0 } else { f32::NEG_INFINITY },
                mean: row()?,
                scale: row()?,
                shift: row()?,
                slope: row()?,
                offset: row()?,
            },
        })
    }

    /// The values in a row, and in a task.
    fn lengths(&self) -> (usize, usize) {
        (row_length(self.shape.channels), task_length(self.shape.channels))
    }

    /// Sets the mean and the deviation, and adds `weight` times the statistics to `observed`.
    fn observe(&mut self, x: &[f32], running: &[f32], weight: f32, observed: &mut [f32]) {
        let (row, task) = self.lengths();
        let mean = &mut *self.normaliser.mean;
        let channels = self.shape.channels;
        let count = (x.len() / channels) as f64;
        // Measured from any one value, the squares cannot drown the variance.
        mean[..channels].copy_from_slice(&x[x.len() / channels / 2 * channels..][..channels]);
        repeat(mean, channels);
        let totals = self.sums.of(
            x.par_chunks(task),
            #[inline(always)]
            |x, sums, squares| {
                for x in x.chunks(row) {
                    let sums = sums.iter_mut().zip(&mut *squares);
                    for ((x, origin), (sum, square)) in x.iter().zip(&*mean).zip(sums) {
                        *sum += x - origin;
                        *square += (x - origin) * (x - origin);
                    }
                }
            },
        );
        for (channel, [sum, squares]) in totals.iter().enumerate() {
            let variance = (squares / count - (sum / count).powi(2)).max(0.0);
            mean[channel] += (sum / count) as f32;
            self.inverse_deviation[channel] =
                (variance + f64::from(NORM_EPSILON)).sqrt().recip() as f32;
            let unbiased = match count {
                1.0 => running[channels + channel],
                _ => (variance * count / (count - 1.0)) as f32,
            };
            observed[channel] += weight * mean[channel];
            observed[channels + channel] += weight * unbiased;
        }
    }
}

impl CpuStage for CpuNorm {
    fn normaliser(&self) -> Option<&Normaliser> {
        Some(&self.normaliser)
    }

    fn forward(&mut self, pass: Forward) {
        let Forward { batch, parameters, statistics: (running, observed), x, skip, y, .. } = pass;
        let (row, task) = self.lengths();
        let channels = self.shape.channels;
        if let Some(training) = batch.training {
            self.observe(x, running, training.loss_weight * batch.samples.len() as f32, observed);
        } else {
            self.normaliser.mean[..channels].copy_from_slice(&running[..channels]);
            for (to, variance) in self.inverse_deviation.iter_mut().zip(&running[channels..]) {
                *to = (variance + NORM_EPSILON).sqrt().recip();
            }
        }
        let Normaliser { mean, scale, shift, .. } = &mut self.normaliser;
        for (channel, inverse) in self.inverse_deviation.iter().enumerate() {
            scale[channel] = parameters[channel] * inverse;
            shift[channel] = parameters[channels + channel];
        }
        for values in [mean, scale, shift] {
            repeat(values, channels);
        }

        let normalise = |first: usize, y: &mut [f32]| {
            vectorised!(self.isa, {
                for (at, y) in (first..).step_by(row).zip(y.chunks_mut(row)) {
                    self.normaliser.apply(&x[at..], y);
                    if let Some(skip) = skip {
                        add(&skip[at..], y);
                    }
                    if self.outer_relu {
                        relu(y);
                    }
                }
            })
        };
        let Some(pool) = &self.pool else {
            return y
                .par_chunks_mut(task)
                .enumerate()
                .for_each(|(index, y)| normalise(index * task, y));
        };
        let images = y.par_chunks_mut(pool.size()).zip(self.winners.par_chunks_mut(pool.size()));
        images.enumerate().for_each(|(index, (y, winners))| {
            let unpooled = &mut pass.workspace.scratch.mine()[..self.shape.size()];
            normalise(index * self.shape.size(), unpooled);
            vectorised!(self.isa, pool.forward(unpooled, y, winners));
        });
    }

    fn backward(&mut self, Backward { x, y, mut dy, mut dx, gradients, .. }: Backward) {
        let (row, task) = self.lengths();
        let Shape { channels, .. } = self.shape;
        let size = self.shape.size();
        let count = (x.len() / channels) as f64;
        // Pooling's gradient is spread over whole images of `dx`, and the rest works in place there.
        let mut pooled = None;
        if let Some(pool) = &self.pool
            && let Some(dx) = dx.take()
        {
            pooled = Some((pool, &*replace(&mut dy, dx)));
        }
        let task = if pooled.is_some() { task.next_multiple_of(size) } else { task };
        let totals = self.sums.of(
            dy.par_chunks_mut(task).enumerate(),
            #[inline(always)]
            |(index, dy), sums, products| {
                if let Some((pool, pooled)) = pooled {
                    for (image, dy) in (index * task / size..).zip(dy.chunks_mut(size)) {
                        let at = image * pool.size()..(image + 1) * pool.size();
                        pool.backward(&pooled[at.clone()], &self.winners[at], dy);
                    }
                }
                for (at, dy) in (index * task..).step_by(row).zip(dy.chunks_mut(row)) {
                    if self.outer_relu {
                        relu_backward(&y[at..], dy);
                    }
                    self.normaliser.add_sums(&x[at..], dy, sums, products);
                }
            },
        );
        let Normaliser { scale, slope, offset, .. } = &mut self.normaliser;
        for (channel, [sum, product]) in totals.iter().enumerate() {
            let inverse = f64::from(self.inverse_deviation[channel]);
            let scale = f64::from(scale[channel]);
            gradients[channel] = (product * inverse) as f32;
            gradients[channels + channel] = *sum as f32;
            slope[channel] = (scale * product * inverse * inverse / count) as f32;
            offset[channel] = (scale * sum / count) as f32;
        }
        for values in [slope, offset] {
            repeat(values, channels);
        }

        // A skip needs `dy` as it is.
        let (from, to) = match dx {
            Some(dx) => (Some(&*dy), dx),
            None => (None, dy),
        };
        to.par_chunks_mut(task).enumerate().for_each(|(index, values)| {
            vectorised!(self.isa, {
                for (at, values) in (index * task..).step_by(row).zip(values.chunks_mut(row)) {
                    if let Some(dy) = from {
                        values.copy_from_slice(&dy[at..][..values.len()]);
                    }
                    self.normaliser.go_back(&x[at..], values);
                }
            })
        });
    }
}
