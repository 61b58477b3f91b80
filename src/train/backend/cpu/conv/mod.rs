//! Convolutions and linear layers, with the bias, max pooling and ReLU that follow them.
//!
//! A [`Tiling`] spreads each tile of the input into values at one or more *points*. At each point
//! those are multiplied by a matrix of filters, and the products are collected into a tile of the
//! output. The backward pass is the transpose of each of these steps.

mod filters;
mod matrices;
mod patches;
mod plan;
mod sparse;
mod tiling;
mod transform;
mod winograd;

use rayon::prelude::*;

use self::plan::Plan;
pub use self::plan::Workspace;
use self::sparse::Sparse;
pub use self::tiling::Geometry;
use self::tiling::Side;
use super::buffer::zeros;
use super::isa::vectorised;
use super::pointwise::{add, relu, relu_backward};
use super::pool::Pool;
use super::sums::{ChannelSums, task_length};
use super::{Backward, CpuStage, Forward};
use crate::error::{Error, Result};
use crate::train::model::{Shape, Window};

pub struct Conv {
    plan: Plan,
    /// After any pooling.
    output: Shape,
    pooling: Option<(Pool, Sparse)>,
    /// For each image. Empty without pooling.
    winners: Vec<Vec<u32>>,
    relu: bool,
    bias_sums: ChannelSums,
}

impl Conv {
    pub fn new(
        g: Geometry,
        relu: bool,
        pool: Option<Window>,
        capacity: usize,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let output = pool.map_or(g.output, |pool| pool.slide(g.output, g.output.channels));
        let winners = (0..capacity).map(|_| zeros(pool.map_or(0, |_| output.size())));
        Ok(Self {
            plan: Plan::new(g, capacity, workspace)?,
            output,
            pooling: pool
                .map(|pool| Ok::<_, Error>((Pool::new(pool, g.output), Sparse::new(g)?)))
                .transpose()?,
            winners: winners.collect::<Result<_>>()?,
            relu,
            bias_sums: ChannelSums::new(g.isa, output, capacity)?,
        })
    }
}

impl CpuStage for Conv {
    fn forward(&mut self, Forward { parameters, x, y, workspace, .. }: Forward) {
        let (plan, g, size) = (&self.plan, self.plan.g, self.output.size());
        let (weights, bias) = parameters.split_at(g.weights());
        let (_, each) = plan.cut(y.len() / size);
        let chunks = (
            x.par_chunks(each * g.input.size()),
            y.par_chunks_mut(each * size),
            self.winners.par_chunks_mut(each),
        );
        chunks.into_par_iter().with_min_len(plan.slice_grain).for_each(|(x, y, winners)| {
            let (images, mut scratch) = (y.len() / size, workspace.scratch.mine());
            let (inputs, outputs, unpooled) = plan.divide(&mut scratch, images);
            let convolved = if self.pooling.is_some() { &mut *unpooled } else { &mut *y };
            for block in plan.blocks(images) {
                plan.spread(Side::Input, x, &block, inputs);
                plan.multiply(Side::Output, inputs, weights, &block, outputs, &workspace.panels);
                plan.collect(Side::Output, outputs, &block, convolved);
            }
            let images = (y.par_chunks_mut(size), unpooled.par_chunks(g.output.size()), winners);
            images.into_par_iter().with_min_len(plan.block_grain).for_each(
                |(y, unpooled, winners)| {
                    vectorised!(g.isa, {
                        if let Some((pool, _)) = &self.pooling {
                            pool.forward(unpooled, y, winners);
                        }
                        if !bias.is_empty() {
                            y.chunks_exact_mut(bias.len()).for_each(|pixel| add(bias, pixel));
                        }
                        if self.relu {
                            relu(y);
                        }
                    })
                },
            );
        });
    }

    fn backward(&mut self, Backward { parameters, x, y, dy, dx, gradients, workspace }: Backward) {
        let (plan, g, size) = (&self.plan, self.plan.g, self.output.size());
        let (gradients, bias_gradients) = gradients.split_at_mut(g.weights());
        if self.relu || !bias_gradients.is_empty() {
            let task = task_length(self.output.channels);
            let totals = self.bias_sums.of(
                dy.par_chunks_mut(task).zip(y.par_chunks(task)),
                #[inline(always)]
                |(dy, y), sums, _| {
                    if self.relu {
                        relu_backward(y, dy);
                    }
                    dy.chunks(sums.len()).for_each(|row| add(row, sums));
                },
            );
            bias_gradients.iter_mut().zip(totals).for_each(|(to, [sum, _])| *to = *sum as f32);
        }

        // Each slice has sums of its own for the weights, and those of the first are the result.
        let (Workspace { scratch, panels, sums }, samples) = (workspace, y.len() / size);
        let ((in_slice, each), weights) = (plan.cut(samples), &parameters[..g.weights()]);
        self.pooling.iter_mut().for_each(|(_, sparse)| sparse.prepare(weights));
        let others = &mut sums[..(samples.div_ceil(in_slice) - 1) * g.weights()];
        let mut dx = dx.unwrap_or_default().chunks_mut(in_slice * g.input.size());
        let slices = [&mut *gradients].into_iter().chain(others.chunks_mut(g.weights()));
        let slices = Vec::from_iter(slices.map(|sums| (sums, dx.next()))).into_par_iter();
        slices.enumerate().with_min_len(plan.slice_grain).for_each(|(slice, (sums, dx))| {
            let (slice, dx) =
                (slice * in_slice..samples.min((slice + 1) * in_slice), dx.unwrap_or_default());
            let input_size = g.input.size();
            if let Some((pool, sparse)) = &self.pooling {
                let mut dx = dx.chunks_mut(input_size);
                sums.fill(0.0);
                return slice.for_each(|image| {
                    let (dy, winners) = (&dy[image * size..][..size], &self.winners[image]);
                    sparse.add_gradients(&x[image * input_size..], dy, winners, sums);
                    dx.next()
                        .into_iter()
                        .for_each(|dx| sparse.input_gradient(pool, dy, winners, dx));
                });
            }
            let (mut dx, mut scratch) = (dx.chunks_mut(each * input_size), scratch.mine());
            for first in slice.clone().step_by(each) {
                let (images, mut dx) = (each.min(samples - first), dx.next());
                let (inputs, outputs, _) = plan.divide(&mut scratch, images);
                for block in plan.blocks(images) {
                    let is_first = first == slice.start && block.rows.start == 0;
                    plan.spread(Side::Input, &x[first * input_size..], &block, inputs);
                    plan.spread(Side::Output, &dy[first * size..], &block, outputs);
                    plan.add_gradients(outputs, inputs, &block, is_first, sums, panels);
                    if let Some(dx) = &mut dx {
                        plan.multiply(Side::Input, outputs, weights, &block, inputs, panels);
                        plan.collect(Side::Input, inputs, &block, dx);
                    }
                }
            }
        });
        vectorised!(g.isa, others.chunks(g.weights()).for_each(|other| add(other, gradients)));
    }
}
