//! Batch norm, fused with the skip and the ReLU that follow it.

use rayon::prelude::*;

use super::buffer::zeros;
use super::isa::{Isa, vectorised};
use super::pointwise::{add, relu, relu_backward};
use super::sums::{ChannelSums, row_length, task_length};
use super::{Backward, CpuStage, Forward};
use crate::error::Result;
use crate::train::model::{NORM_EPSILON, Shape};

pub struct CpuNorm {
    isa: Isa,
    channels: usize,
    relu: bool,
    sums: ChannelSums,
    inverse_deviation: Vec<f32>,
    /// These are repeated to the length of a row. Forward, `y = (x - mean) * scale + shift`.
    /// Backward, `dx = dy * scale - (x - mean) * slope - shift`.
    mean: Vec<f32>,
    scale: Vec<f32>,
    slope: Vec<f32>,
    shift: Vec<f32>,
}

fn repeat(row: &mut [f32], channels: usize) {
    (channels..row.len()).step_by(channels).for_each(|at| row.copy_within(..channels, at));
}

impl CpuNorm {
    pub fn new(isa: Isa, shape: Shape, relu: bool, capacity: usize) -> Result<Self> {
        let (channels, row) = (shape.channels, || zeros(row_length(shape.channels)));
        Ok(Self {
            isa,
            channels,
            relu,
            sums: ChannelSums::new(isa, shape, capacity)?,
            inverse_deviation: zeros(channels)?,
            mean: row()?,
            scale: row()?,
            slope: row()?,
            shift: row()?,
        })
    }

    /// Sets the mean and the deviation, and adds `weight` times the statistics to `observed`.
    fn observe(&mut self, x: &[f32], running: &[f32], weight: f32, observed: &mut [f32]) {
        let (channels, count) = (self.channels, (x.len() / self.channels) as f64);
        // Measured from any one value, the squares cannot drown the variance.
        self.mean[..channels].copy_from_slice(&x[x.len() / channels / 2 * channels..][..channels]);
        repeat(&mut self.mean, channels);
        let totals = self.sums.of(
            x.len(),
            #[inline(always)]
            |row, sums, squares| {
                for (((x, origin), sum), square) in
                    x[row].iter().zip(&self.mean).zip(sums).zip(squares)
                {
                    *sum += x - origin;
                    *square += (x - origin) * (x - origin);
                }
            },
        );
        for (channel, [sum, squares]) in totals.iter().enumerate() {
            let variance = (squares / count - (sum / count).powi(2)).max(0.0);
            self.mean[channel] += (sum / count) as f32;
            self.inverse_deviation[channel] =
                (variance + f64::from(NORM_EPSILON)).sqrt().recip() as f32;
            let unbiased = match count {
                1.0 => running[channels + channel],
                _ => (variance * count / (count - 1.0)) as f32,
            };
            observed[channel] += weight * self.mean[channel];
            observed[channels + channel] += weight * unbiased;
        }
    }
}

impl CpuStage for CpuNorm {
    fn forward(&mut self, Forward { batch, parameters, statistics, x, skip, y, .. }: Forward) {
        let (channels, (running, observed)) = (self.channels, statistics);
        if let Some(training) = batch.training {
            self.observe(x, running, training.loss_weight * batch.samples.len() as f32, observed);
        } else {
            self.mean[..channels].copy_from_slice(&running[..channels]);
            let pairs = self.inverse_deviation.iter_mut().zip(&running[channels..]);
            pairs.for_each(|(to, variance)| *to = (variance + NORM_EPSILON).sqrt().recip());
        }
        for (channel, inverse) in self.inverse_deviation.iter().enumerate() {
            self.scale[channel] = parameters[channel] * inverse;
            self.shift[channel] = parameters[channels + channel];
        }
        [&mut self.mean, &mut self.scale, &mut self.shift]
            .into_iter()
            .for_each(|it| repeat(it, channels));
        let (row, task, this) = (row_length(channels), task_length(channels), &*self);
        y.par_chunks_mut(task).enumerate().for_each(|(index, y)| {
            vectorised!(this.isa, {
                for (at, y) in (index * task..).step_by(row).zip(y.chunks_mut(row)) {
                    let lines = this.mean.iter().zip(&this.scale).zip(&this.shift);
                    for ((y, x), ((mean, scale), shift)) in y.iter_mut().zip(&x[at..]).zip(lines) {
                        *y = (x - mean) * scale + shift;
                    }
                    if let Some(skip) = skip {
                        add(&skip[at..], y);
                    }
                    if this.relu {
                        relu(y);
                    }
                }
            })
        });
    }

    fn backward(&mut self, Backward { x, y, dy, dx, gradients, .. }: Backward) {
        let (channels, count, relu) = (self.channels, (x.len() / self.channels) as f64, self.relu);
        let totals = self.sums.of(
            x.len(),
            #[inline(always)]
            |row, sums, products| {
                let values =
                    dy[row.clone()].iter().zip(&y[row.clone()]).zip(&x[row]).zip(&self.mean);
                for ((((&dy, &y), x), mean), (sum, product)) in
                    values.zip(sums.iter_mut().zip(products))
                {
                    let dy = if !relu | (y > 0.0) { dy } else { 0.0 };
                    *sum += dy;
                    *product += dy * (x - mean);
                }
            },
        );
        for (channel, [sum, product]) in totals.iter().enumerate() {
            let (inverse, scale) =
                (f64::from(self.inverse_deviation[channel]), f64::from(self.scale[channel]));
            gradients[channel] = (product * inverse) as f32;
            gradients[channels + channel] = *sum as f32;
            self.slope[channel] = (scale * product * inverse * inverse / count) as f32;
            self.shift[channel] = (scale * sum / count) as f32;
        }
        [&mut self.slope, &mut self.shift].into_iter().for_each(|it| repeat(it, channels));
        let (row, task, this) = (row_length(channels), task_length(channels), &*self);
        let go_back = |first: usize, values: &mut [f32]| {
            vectorised!(this.isa, {
                for (at, values) in (first..).step_by(row).zip(values.chunks_mut(row)) {
                    if relu {
                        relu_backward(&y[at..], values);
                    }
                    let lines =
                        this.mean.iter().zip(&this.scale).zip(this.slope.iter().zip(&this.shift));
                    for ((value, x), ((mean, scale), (slope, shift))) in
                        values.iter_mut().zip(&x[at..]).zip(lines)
                    {
                        *value = *value * scale - (x - mean) * slope - shift;
                    }
                }
            })
        };
        let tasks = dy.par_chunks_mut(task).enumerate();
        match dx {
            None => tasks.for_each(|(index, dy)| go_back(index * task, dy)),
            Some(dx) => tasks.zip(dx.par_chunks_mut(task)).for_each(|((index, dy), dx)| {
                if relu {
                    vectorised!(this.isa, relu_backward(&y[index * task..], dy));
                }
                dx.copy_from_slice(dy);
                go_back(index * task, dx);
            }),
        }
    }
}
