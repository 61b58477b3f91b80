//! ReLU, dropout, and the sum at the end of a residual block.

use ddpl_shared::error::Result;
use rayon::prelude::*;

use super::buffer::zeros;
use super::isa::{Isa, vectorised};
use super::{Backward, CpuStage, Forward};
use crate::random::{DropoutThreshold, element_bits};

/// Gives the value or zero. Without the `+ 0.0`, a loop that works in place would be compiled to
/// masked stores, which are many times slower on AMD's processors.
#[inline(always)]
pub fn kept_if(is_kept: bool, value: f32) -> f32 {
    if is_kept { value + 0.0 } else { 0.0 }
}

/// Keeps NaN, as PyTorch does: a diverged model must show in the loss.
#[inline(always)]
pub fn relu(values: &mut [f32]) {
    for value in values {
        *value = kept_if(value.is_nan() | (*value > 0.0), *value);
    }
}

#[inline(always)]
pub fn relu_backward(y: &[f32], dy: &mut [f32]) {
    for (dy, &y) in dy.iter_mut().zip(y) {
        *dy = kept_if(y > 0.0, *dy);
    }
}

#[inline(always)]
pub fn add(values: &[f32], sums: &mut [f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// A skip or a ReLU, or both, that could not be fused with the layer before.
pub struct ResidualSum {
    pub isa: Isa,
    pub relu: bool,
}

impl CpuStage for ResidualSum {
    fn forward(&mut self, Forward { x, skip, y, .. }: Forward) {
        y.copy_from_slice(x);
        vectorised!(self.isa, {
            add(skip.unwrap_or_default(), y);
            if self.relu {
                relu(y);
            }
        });
    }

    fn backward(&mut self, Backward { y, dy, dx, .. }: Backward) {
        if self.relu {
            vectorised!(self.isa, relu_backward(y, dy));
        }
        if let Some(dx) = dx {
            dx.copy_from_slice(dy);
        }
    }
}

pub struct Dropout {
    isa: Isa,
    layer: usize,
    size: usize,
    dropping: DropoutThreshold,
    /// Each sample's mask is computed again from its key, not stored.
    keys: Vec<u64>,
}

impl Dropout {
    pub fn new(isa: Isa, p: f64, layer: usize, size: usize, capacity: usize) -> Result<Self> {
        Ok(Self { isa, layer, size, dropping: DropoutThreshold::new(p), keys: zeros(capacity)? })
    }

    fn mask(&self, from: &[f32], to: &mut [f32]) {
        let Self { isa, size, dropping: DropoutThreshold { below, scale }, .. } = *self;
        (from.par_chunks(size), to.par_chunks_mut(size), &self.keys).into_par_iter().for_each(
            |(from, to, &key)| {
                vectorised!(isa, {
                    for (element, (to, from)) in to.iter_mut().zip(from).enumerate() {
                        *to = from
                            * if element_bits(key, element as u32) < below { 0.0 } else { scale };
                    }
                })
            },
        );
    }
}

impl CpuStage for Dropout {
    fn forward(&mut self, Forward { batch, x, y, .. }: Forward) {
        let Some(training) = batch.training else { return y.copy_from_slice(x) };
        let stream = training.dropout.fork(self.layer as u64);
        for (key, &sample) in self.keys.iter_mut().zip(batch.samples) {
            *key = stream.fork(sample.into()).bits();
        }
        self.mask(x, y);
    }

    fn backward(&mut self, Backward { dy, dx, .. }: Backward) {
        if let Some(dx) = dx {
            self.mask(dy, dx);
        }
    }
}
