//! Convolutions whose channels come in groups of 16, as matrix products over blocks of tiles.
//!
//! A [`TilingMethod`] spreads each tile of the input into values at one or more *points*. At each point
//! those are multiplied by a matrix of filters, and the products are collected into a tile of the
//! output. The backward pass is the transpose of each of these steps.

mod matrices;
mod patches;
mod plan;
mod transform;
mod winograd;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use self::plan::BlockPlan;
use super::buffer::Buffer;
use super::isa::{Isa, vectorised};
use super::pointwise::{add, relu, relu_backward};
use super::sums::ChannelSums;
use super::{Backward, CpuStage, Forward};
use crate::error::Result;
use crate::train::model::{Shape, Window};

pub const GROUP: usize = 16;
type Line = [f32; GROUP];
type Square = [Line; GROUP];

#[derive(Clone, Copy)]
pub struct TileGeometry {
    pub isa: Isa,
    pub input: Shape,
    pub output: Shape,
    pub window: Window,
}

/// Where a block lies in a buffer of `[group][point][tile]` lines.
#[derive(Clone, Copy)]
struct Strides {
    point: usize,
    group: usize,
}

#[derive(Clone, Copy)]
enum Side {
    Input,
    Output,
}

/// `tiles` are counted within one image, and the first of them is the first line of `lines`.
trait TilingMethod: Send + Sync {
    /// Of one image.
    fn tiles(&self) -> usize;
    fn points(&self) -> usize;
    /// Groups of values at one point of an input tile.
    fn depth(&self) -> usize;
    /// Fills one group's lines from an image: the input, or the output's gradient.
    fn spread(
        &self,
        side: Side,
        image: &[f32],
        tiles: Range<usize>,
        group: usize,
        lines: &mut [Line],
        strides: Strides,
    );
    /// From all groups' lines. Sets the output, or adds to the input's gradient.
    fn collect(
        &self,
        side: Side,
        lines: &[Line],
        strides: Strides,
        tiles: Range<usize>,
        image: &mut [f32],
    );
    /// A filter has so many taps, each of `depth` groups.
    fn taps(&self) -> usize;
    /// From 16 lines for each tap, to 16 lines at each point. The points are `stride` apart.
    fn spread_filters(&self, taps: &[Square], lines: &mut [Line], stride: usize);
    /// The transpose of that.
    fn collect_filters(&self, lines: &[Line], stride: usize, taps: &mut [Square]);
}

/// Memory that all such layers share.
#[derive(Default)]
pub struct Workspace {
    /// `[group][point][other side's channel]`
    filters: Buffer,
    /// The same, for each slice.
    sums: Buffer,
    /// A block's inputs and outputs, for each thread.
    blocks: Vec<Mutex<Buffer>>,
}

pub struct Tiled {
    plan: BlockPlan,
    /// Absent without a bias.
    bias_sums: Option<ChannelSums>,
    relu: bool,
}

pub fn suits(output: Shape) -> bool {
    output.channels.is_multiple_of(GROUP)
}

fn lines(values: &mut [f32]) -> &mut [Line] {
    values.as_chunks_mut().0
}

impl Tiled {
    pub fn new(
        g: TileGeometry,
        bias: bool,
        relu: bool,
        capacity: usize,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let plan = BlockPlan::new(g, capacity);
        workspace.filters.grow(plan.filter_values())?;
        workspace.sums.grow(plan.slices * plan.filter_values())?;
        workspace.blocks.resize_with(rayon::current_num_threads(), Mutex::default);
        for buffer in workspace.blocks.iter_mut().take(if plan.slices > 1 { usize::MAX } else { 1 })
        {
            let buffer = buffer.get_mut().unwrap_or_else(PoisonError::into_inner);
            buffer.grow(plan.block_values())?;
        }
        let bias_sums = bias.then(|| ChannelSums::new(g.isa, g.output, capacity)).transpose()?;
        Ok(Self { plan, bias_sums, relu })
    }
}

impl CpuStage for Tiled {
    fn forward(&mut self, Forward { parameters, x, y, workspace, .. }: Forward) {
        let (plan, Workspace { filters, blocks, .. }) = (&self.plan, workspace);
        let (filters, g) = (lines(&mut filters[..plan.filter_values()]), plan.g);
        plan.spread_filters(Side::Output, parameters, filters);
        let bias =
            self.bias_sums.as_ref().map(|_| &parameters[parameters.len() - g.output.channels..]);
        let each = (x.len() / g.input.size()).div_ceil(plan.slices);
        let slices =
            x.par_chunks(each * g.input.size()).zip(y.par_chunks_mut(each * g.output.size()));
        slices.for_each(|(x, y)| {
            plan.with_block(blocks, |inputs, outputs| {
                for block in plan.blocks(x.len() / g.input.size()) {
                    plan.spread(Side::Input, x, &block, inputs);
                    plan.multiply(inputs, filters, block.len(), outputs);
                    plan.collect(Side::Output, outputs, &block, y);
                }
            });
            vectorised!(g.isa, {
                if let Some(bias) = bias {
                    y.chunks_exact_mut(bias.len()).for_each(|pixel| add(bias, pixel));
                }
                if self.relu {
                    relu(y);
                }
            });
        });
    }

    fn backward(&mut self, Backward { parameters, x, y, dy, dx, gradients, workspace }: Backward) {
        let (plan, Workspace { filters, sums, blocks }) = (&self.plan, workspace);
        let (values, g) = (plan.filter_values(), plan.g);
        if self.relu {
            let images = dy.par_chunks_mut(g.output.size()).zip(y.par_chunks(g.output.size()));
            images.for_each(|(dy, y)| vectorised!(g.isa, relu_backward(y, dy)));
        }
        let biases = if self.bias_sums.is_some() { g.output.channels } else { 0 };
        let (gradients, bias_gradients) = gradients.split_at_mut(gradients.len() - biases);
        if let Some(sums) = &mut self.bias_sums {
            let totals = sums.of(
                dy.len(),
                #[inline(always)]
                |row, sums, _| add(&dy[row], sums),
            );
            bias_gradients.iter_mut().zip(totals).for_each(|(to, [sum, _])| *to = *sum as f32);
        }
        let filters = lines(&mut filters[..values]);
        if dx.is_some() {
            plan.spread_filters(Side::Input, parameters, filters);
        }
        let images = x.len() / g.input.size();
        let each = images.div_ceil(plan.slices);
        let sums = &mut sums[..images.div_ceil(each) * values];
        let slice = |index: usize, sums: &mut [f32], mut dx: Option<&mut [f32]>| {
            let (x, dy) =
                (&x[index * each * g.input.size()..], &dy[index * each * g.output.size()..]);
            plan.with_block(blocks, |inputs, outputs| {
                for block in plan.blocks(each.min(images - index * each)) {
                    plan.spread(Side::Input, x, &block, inputs);
                    plan.spread(Side::Output, dy, &block, outputs);
                    plan.add_sums(outputs, inputs, block.len(), block.start == 0, lines(sums));
                    if let Some(dx) = &mut dx {
                        plan.multiply(outputs, filters, block.len(), inputs);
                        plan.collect(Side::Input, inputs, &block, dx);
                    }
                }
            })
        };
        let slices = sums.par_chunks_mut(values).enumerate();
        match dx {
            Some(dx) => (slices.zip(dx.par_chunks_mut(each * g.input.size())))
                .for_each(|((index, sums), dx)| slice(index, sums, Some(dx))),
            None => slices.for_each(|(index, sums)| slice(index, sums, None)),
        }
        let (total, others) = sums.split_at_mut(values);
        vectorised!(g.isa, others.chunks_exact(values).for_each(|other| add(other, total)));
        plan.collect_filters(lines(total), gradients);
    }
}
