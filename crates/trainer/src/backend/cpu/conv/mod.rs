//! Convolutions and linear layers, with a batch norm before them, and the bias, max pooling and ReLU after.
//! A few images at a time pass through all of that while they are in the cache.
//!
//! A [`tiling::Tiling`] spreads each tile of the input into values at one or more *points*. At each point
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

use ddpl_shared::error::Result;
use rayon::prelude::*;

use self::plan::{Plan, Scratch};
use self::sparse::Sparse;
use self::tiling::Side;
use super::buffer::{Workspace, zeros};
use super::isa::vectorised;
use super::norm::Normaliser;
use super::pointwise::{add, relu, relu_backward};
use super::sums::{ChannelSums, task_length};
use super::{Backward, CpuStage, Forward};
use crate::model::{Shape, Window};

pub use self::tiling::Geometry;

pub struct Conv {
    plan: Plan,
    /// This is the shape after any pooling, unlike the geometry's.
    output: Shape,
    pooling: Option<Sparse>,
    /// For each image, the pixel that won each window, which is where its gradient goes. They are
    /// empty without pooling.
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
            plan: Plan::new(g, pool.is_some(), capacity, workspace)?,
            output,
            pooling: pool.map(|pool| Sparse::new(g, pool)).transpose()?,
            winners: winners.collect::<Result<_>>()?,
            relu,
            bias_sums: ChannelSums::new(g.isa, output, capacity)?,
        })
    }
}

/// A chunk of the input, as the filters see it.
fn normalised<'a>(
    plan: &Plan,
    norm: Option<&Normaliser>,
    x: &'a [f32],
    room: &'a mut [f32],
) -> &'a [f32] {
    let Some(norm) = norm else { return x };
    let images = room.par_chunks_mut(plan.g.input.size()).zip(x.par_chunks(plan.g.input.size()));
    images
        .with_min_len(plan.block_grain)
        .for_each(|(y, x)| vectorised!(plan.g.isa, norm.apply(x, y)));
    room
}

impl CpuStage for Conv {
    fn forward(&mut self, Forward { parameters, x, norm, y, workspace, .. }: Forward) {
        let plan = &self.plan;
        let g = self.plan.g;
        let size = self.output.size();
        let (weights, bias) = parameters.split_at(g.weights());
        let (_, in_chunk) = plan.cut(y.len() / size);
        let chunks = (
            x.par_chunks(in_chunk * g.input.size()),
            y.par_chunks_mut(in_chunk * size),
            self.winners.par_chunks_mut(in_chunk),
        );
        chunks.into_par_iter().with_min_len(plan.slice_grain).for_each(|(x, y, winners)| {
            let images = y.len() / size;
            let mut scratch = workspace.scratch.mine();
            let Scratch { inputs, outputs, normalising, unpooled } =
                plan.divide(&mut scratch, images);
            let x = normalised(plan, norm, x, normalising);
            let convolved = if self.pooling.is_some() { &mut *unpooled } else { &mut *y };
            for block in plan.blocks(images) {
                plan.spread(Side::Input, x, &block, inputs);
                plan.multiply(Side::Output, inputs, weights, &block, outputs, &workspace.panels);
                plan.collect(Side::Output, outputs, &block, false, convolved);
            }
            let images = (y.par_chunks_mut(size), unpooled.par_chunks(g.output.size()), winners);
            let images = images.into_par_iter().with_min_len(plan.block_grain);
            images.for_each(|(y, unpooled, winners)| {
                vectorised!(g.isa, {
                    if let Some(Sparse { pool, .. }) = &self.pooling {
                        pool.forward(unpooled, y, winners);
                    }
                    if !bias.is_empty() {
                        for pixel in y.chunks_exact_mut(bias.len()) {
                            add(bias, pixel);
                        }
                    }
                    if self.relu {
                        relu(y);
                    }
                })
            });
        });
    }

    fn backward(&mut self, pass: Backward) {
        let Backward { parameters, x, norm, y, dy, dx, adds_to_dx, gradients, workspace } = pass;
        let plan = &self.plan;
        let g = self.plan.g;
        let size = self.output.size();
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
                    for row in dy.chunks(sums.len()) {
                        add(row, sums);
                    }
                },
            );
            for (to, [sum, _]) in bias_gradients.iter_mut().zip(totals) {
                *to = *sum as f32;
            }
        }

        // Each slice has sums of its own for the weights, and those of the first are the result.
        let Workspace { scratch, panels, sums } = workspace;
        let samples = y.len() / size;
        let (in_slice, in_chunk) = plan.cut(samples);
        let weights = &parameters[..g.weights()];
        if let Some(sparse) = &mut self.pooling {
            sparse.prepare(weights);
        }
        let others = &mut sums[..(samples.div_ceil(in_slice) - 1) * g.weights()];
        let mut dx = dx.unwrap_or_default().chunks_mut(in_slice * g.input.size());
        let slices = [&mut *gradients].into_iter().chain(others.chunks_mut(g.weights()));
        let slices = Vec::from_iter(slices.map(|sums| (sums, dx.next()))).into_par_iter();
        slices.enumerate().with_min_len(plan.slice_grain).for_each(|(slice, (sums, dx))| {
            let mut dx = dx.unwrap_or_default().chunks_mut(in_chunk * g.input.size());
            let start = slice * in_slice;
            let mut scratch = scratch.mine();
            sums.par_chunks_mut(g.filter_size())
                .with_min_len(plan.block_grain)
                .for_each(|filter| filter.fill(0.0));
            for first in (start..samples.min(start + in_slice)).step_by(in_chunk) {
                let images = in_chunk.min(samples - first);
                let mut dx = dx.next();
                let Scratch { inputs, outputs, normalising, .. } =
                    plan.divide(&mut scratch, images);
                let x = normalised(plan, norm, &x[first * g.input.size()..], normalising);
                let dy = &dy[first * size..];
                if let Some(sparse) = &self.pooling {
                    let winners = &self.winners[first..][..images];
                    sparse.add_gradients(x, dy, winners, sums, plan.block_grain);
                    let dx = dx.unwrap_or_default().par_chunks_mut(g.input.size());
                    let images = (dx, dy.par_chunks(size), winners).into_par_iter();
                    images.with_min_len(plan.block_grain).for_each(|(dx, dy, winners)| {
                        sparse.input_gradient(dy, winners, adds_to_dx, dx)
                    });
                    continue;
                }
                for block in plan.blocks(images) {
                    plan.spread(Side::Input, x, &block, inputs);
                    plan.spread(Side::Output, dy, &block, outputs);
                    plan.add_gradients(outputs, inputs, &block, sums, panels);
                    if let Some(dx) = &mut dx {
                        plan.multiply(Side::Input, outputs, weights, &block, inputs, panels);
                        let clears = block.rows.start == 0 && !adds_to_dx;
                        plan.collect(Side::Input, inputs, &block, clears, dx);
                    }
                }
            }
        });
        vectorised!(g.isa, {
            for other in others.chunks(g.weights()) {
                add(other, gradients);
            }
        });
    }
}
