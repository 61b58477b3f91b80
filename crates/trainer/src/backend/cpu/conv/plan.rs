//! How a batch is cut up, and each step of the work on a block.
//!
//! A *slice* of the batch has its own sums for the weights' gradient. It is made of *chunks* of whole
//! images, and a chunk is one *block* unless its one image is too large. The cuts depend on neither the
//! threads nor the vectors at hand, and so the order of the sums does not.

use ddpl_shared::error::Result;
use rayon::prelude::*;

use super::filters::Filters;
use super::matrices::{self, Inner, MAX_ROWS, Outer, PANEL_DEPTH, PANEL_STRIDE};
use super::patches::Patches;
use super::tiling::{Block, GROUP, Geometry, Line, Side, Tiling};
use super::transform::{FILTER, POOLED_FILTER};
use super::winograd::choose;
use crate::backend::cpu::buffer::{PerThread, Workspace};

/// A block should stay in the second-level cache.
const BLOCK_BYTES: usize = 200 << 10;
/// Each block transforms the filters anew. The more groups a layer has, the more tiles must pay for that.
const TILES_FOR_A_GROUP: usize = 64;
const MAX_PAYING_TILES: usize = 288;
const MAX_SLICES: usize = 16;
/// Adding up more of the slices' sums would cost more than the slices gain.
const MAX_SUMS: usize = 1 << 20;

pub struct Scratch<'a> {
    /// These two hold the lines of one block.
    pub inputs: &'a mut [Line],
    pub outputs: &'a mut [Line],
    /// A chunk's input and output.
    pub normalising: &'a mut [f32],
    pub unpooled: &'a mut [f32],
}

pub struct Plan {
    pub g: Geometry,
    tiling: Box<dyn Tiling>,
    /// The most images in a chunk, and the most rows of tiles that a block takes from each.
    images: usize,
    rows: usize,
    slices: usize,
    /// Threads share out either the slices or the work on each block. The other grain is too large to split.
    pub slice_grain: usize,
    pub block_grain: usize,
}

fn lines(values: &mut [f32]) -> &mut [Line] {
    values.as_chunks_mut().0
}

/// The length of the fewest equal parts of `count` that are no longer than `most`.
fn even_part(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most.max(1)))
}

impl Plan {
    pub fn new(
        g: Geometry,
        is_pooled: bool,
        capacity: usize,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let choose = if is_pooled { choose::<POOLED_FILTER> } else { choose::<FILTER> };
        let tiling = choose(g).unwrap_or_else(|| Box::new(Patches::new(g)));
        let mut plan =
            Self { g, tiling, images: 1, rows: 1, slices: 1, slice_grain: 1, block_grain: 1 };
        let points = plan.tiling.points();
        let [down, across] = plan.tiles();
        let groups = [Side::Input, Side::Output].map(|side| plan.values(side).div_ceil(GROUP));
        let fitting = BLOCK_BYTES / (points * (groups[0] + groups[1]) * size_of::<Line>());
        let tiles =
            fitting.max((TILES_FOR_A_GROUP * groups[0].min(groups[1])).min(MAX_PAYING_TILES));
        plan.rows = even_part(down, tiles / across);
        plan.images = even_part(capacity, tiles / (down * across));
        let slices = capacity.div_ceil(plan.images).min(MAX_SUMS / g.weights());
        plan.slices = 1 << slices.clamp(1, MAX_SLICES).ilog2();
        if plan.slices >= rayon::current_num_threads().min(MAX_SLICES / 2) {
            plan.block_grain = usize::MAX;
        } else {
            plan.slice_grain = usize::MAX;
        }
        let block = (groups[0] + groups[1]) * points * plan.point_stride() * GROUP;
        workspace.scratch.grow(block + plan.images * (g.input.size() + g.output.size()))?;
        let panels = matrices::span(g.isa) * points * PANEL_STRIDE;
        workspace.panels.grow((plan.tiling.taps() * GROUP + panels) * GROUP)?;
        workspace.sums.grow((plan.slices - 1) * g.weights())?;
        Ok(plan)
    }

    /// Counts the tiles down and across one image.
    fn tiles(&self) -> [usize; 2] {
        [self.g.output.height, self.g.output.width]
            .map(|extent| extent.div_ceil(self.tiling.tile_side()))
    }

    /// Counts a side's values at one point of one tile.
    fn values(&self, side: Side) -> usize {
        match side {
            Side::Input => self.g.filter_size() / self.tiling.taps(),
            Side::Output => self.g.output.channels,
        }
    }

    /// The stride leaves room for a product's spare rows. It is odd, to spread the points over the
    /// cache's sets.
    fn point_stride(&self) -> usize {
        (self.images * self.rows * self.tiles()[1] + MAX_ROWS) | 1
    }

    /// The images in a slice of this batch, and in a chunk. A slice is a whole number of chunks.
    pub fn cut(&self, images: usize) -> (usize, usize) {
        let in_slice = images.div_ceil(self.slices);
        let in_chunk = even_part(in_slice, self.images);
        (in_slice.next_multiple_of(in_chunk), in_chunk)
    }

    pub fn divide<'a>(&self, scratch: &'a mut [f32], images: usize) -> Scratch<'a> {
        let group = self.tiling.points() * self.point_stride() * GROUP;
        let (inputs, rest) = scratch.split_at_mut(self.values(Side::Input).div_ceil(GROUP) * group);
        let (outputs, rest) = rest.split_at_mut(self.values(Side::Output).div_ceil(GROUP) * group);
        let (normalising, rest) = rest.split_at_mut(images * self.g.input.size());
        let unpooled = &mut rest[..images * self.g.output.size()];
        Scratch { inputs: lines(inputs), outputs: lines(outputs), normalising, unpooled }
    }

    /// Cuts a chunk of so many images into blocks that fit in the cache.
    pub fn blocks(&self, images: usize) -> impl Iterator<Item = Block> {
        let [down, across] = self.tiles();
        let point_stride = self.point_stride();
        let group_stride = self.tiling.points() * point_stride;
        (0..down).step_by(self.rows).map(move |first| {
            let rows = first..down.min(first + self.rows);
            Block { images, rows, across, point_stride, group_stride }
        })
    }

    pub fn spread(&self, side: Side, images: &[f32], block: &Block, lines: &mut [Line]) {
        let groups = lines.par_chunks_mut(block.group_stride).with_min_len(self.block_grain);
        groups
            .enumerate()
            .for_each(|(group, lines)| self.tiling.spread(side, images, block, group, lines));
    }

    pub fn collect(
        &self,
        side: Side,
        lines: &[Line],
        block: &Block,
        clears: bool,
        images: &mut [f32],
    ) {
        let images =
            images.par_chunks_mut(self.g.side(side).0.size()).with_min_len(self.block_grain);
        images.enumerate().for_each(|(index, image)| {
            if clears {
                image.fill(0.0);
            }
            let lines = &lines[index * block.rows.len() * block.across..];
            self.tiling.collect(side, lines, block, image);
        });
    }

    /// Makes the lines of `side` from those of the other. Filters are transformed a panel at a time,
    /// just before their use, and so never leave the cache.
    pub fn multiply(
        &self,
        side: Side,
        left: &[Line],
        weights: &[f32],
        block: &Block,
        out: &mut [Line],
        panels: &PerThread,
    ) {
        let span = matrices::span(self.g.isa);
        let points = self.tiling.points();
        let depth = self.values(if side == Side::Input { Side::Output } else { Side::Input });
        let tasks = out.par_chunks_mut(span * block.group_stride).with_min_len(self.block_grain);
        tasks.enumerate().for_each(|(task, out)| {
            let mut room = panels.mine();
            let groups = out.len() / block.group_stride;
            let (mut filters, right) = Filters::new(self.g, &*self.tiling, &mut room);
            for first in (0..depth).step_by(PANEL_DEPTH) {
                let values = first..depth.min(first + PANEL_DEPTH);
                let is_first = first == 0;
                for (group, panel) in
                    right.chunks_mut(points * PANEL_STRIDE).take(groups).enumerate()
                {
                    filters.spread(
                        side,
                        weights,
                        (task * span + group) * GROUP,
                        values.clone(),
                        panel,
                    );
                }
                let left = &left[first / GROUP * block.group_stride..];
                let depth = values.len();
                matrices::compute(
                    self.g.isa,
                    Inner { block, points, left, right, depth, out, is_first },
                );
            }
        });
    }

    /// Adds a block's share to `sums`, which are laid out like the weights.
    pub fn add_gradients(
        &self,
        outputs: &[Line],
        inputs: &[Line],
        block: &Block,
        sums: &mut [f32],
        panels: &PerThread,
    ) {
        let points = self.tiling.points();
        let groups = PANEL_DEPTH / GROUP;
        let tasks = (sums.par_chunks_mut(GROUP * self.g.filter_size()))
            .zip(outputs.par_chunks(block.group_stride));
        tasks.with_min_len(self.block_grain).for_each(|(sums, left)| {
            let mut room = panels.mine();
            let (mut filters, out) = Filters::new(self.g, &*self.tiling, &mut room);
            for (index, right) in inputs.chunks(groups * block.group_stride).enumerate() {
                matrices::compute(self.g.isa, Outer { block, points, left, right, out });
                let values =
                    index * PANEL_DEPTH..self.values(Side::Input).min((index + 1) * PANEL_DEPTH);
                filters.collect(out, values, sums);
            }
        });
    }
}
