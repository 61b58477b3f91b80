//! SGD and AdamW, by PyTorch's formulas.

use rayon::prelude::*;

use super::isa::{Isa, vectorised};
use crate::backend::power;
use crate::config::Optimizer;

const CHUNK: usize = 1 << 14;

/// The moment of a dead unit decays into subnormal numbers and stays there, and some processors
/// are many times slower on those.
#[inline(always)]
fn flushed(moment: f32) -> f32 {
    if moment.abs() < f32::MIN_POSITIVE { 0.0 } else { moment }
}

/// What changes from step to step.
#[derive(Clone, Copy)]
pub struct Update {
    /// Counted from 1.
    pub number: u64,
    pub lr: f64,
    /// Clipping multiplies the gradients by this.
    pub scale: f32,
}

pub fn sum_of_squares(isa: Isa, values: &[f32]) -> f64 {
    let mut sums = [0.0; 16];
    vectorised!(isa, {
        for values in values.chunks(sums.len()) {
            for (sum, &value) in sums.iter_mut().zip(values) {
                *sum += f64::from(value).powi(2);
            }
        }
    });
    sums.iter().sum()
}

/// Updates `weights`, which begin at `start` in each buffer of `moments`.
pub fn update(
    isa: Isa,
    optimizer: &Optimizer,
    Update { number: step, lr, scale }: Update,
    gradients: &[f32],
    weights: &mut [f32],
    moments: &mut [Vec<f32>],
    start: usize,
) {
    let chunks = weights.par_chunks_mut(CHUNK).zip(gradients.par_chunks(CHUNK));
    match (*optimizer, moments) {
        (Optimizer::Sgd { momentum, nesterov, weight_decay, .. }, [velocities]) => {
            let (lr, momentum, weight_decay) = (lr as f32, momentum as f32, weight_decay as f32);
            chunks.zip(velocities[start..].par_chunks_mut(CHUNK)).for_each(
                |((weights, gradients), velocities)| {
                    vectorised!(isa, {
                        for ((weight, gradient), velocity) in
                            weights.iter_mut().zip(gradients).zip(velocities)
                        {
                            let gradient = scale * gradient + weight_decay * *weight;
                            *velocity = flushed(momentum * *velocity + gradient);
                            *weight -= lr
                                * if nesterov {
                                    gradient + momentum * *velocity
                                } else {
                                    *velocity
                                };
                        }
                    })
                },
            );
        }
        (Optimizer::AdamW { betas, eps, weight_decay, .. }, [means, squares]) => {
            let [first_correction, second_correction] = betas.map(|beta| 1.0 - power(beta, step));
            let step_size = (lr / first_correction) as f32;
            let root_correction = second_correction.sqrt().recip() as f32;
            let decay = (1.0 - lr * weight_decay) as f32;
            let eps = eps as f32;
            let beta2 = betas[1] as f32;
            let [rate1, rate2] = betas.map(|beta| (1.0 - beta) as f32);
            let moments =
                means[start..].par_chunks_mut(CHUNK).zip(squares[start..].par_chunks_mut(CHUNK));
            chunks.zip(moments).for_each(|((weights, gradients), (means, squares))| {
                vectorised!(isa, {
                    for ((weight, gradient), (mean, square)) in
                        weights.iter_mut().zip(gradients).zip(means.iter_mut().zip(squares))
                    {
                        let gradient = scale * gradient;
                        *mean = flushed(*mean + rate1 * (gradient - *mean));
                        *square = flushed(beta2 * *square + rate2 * gradient * gradient);
                        *weight = *weight * decay
                            - step_size * *mean / (square.sqrt() * root_correction + eps);
                    }
                })
            });
        }
        _ => unreachable!("a state has one buffer for each of its optimiser's moments"),
    }
}
