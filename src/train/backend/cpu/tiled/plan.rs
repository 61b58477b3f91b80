//! How a batch is cut into slices and blocks, and each step of the work on a block.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::matrices::{Inner, Outer, ROWS};
use super::{
    GROUP, Line, Side, Square, Strides, TileGeometry, TilingMethod, lines, patches, winograd,
};
use crate::train::backend::cpu::buffer::Buffer;
use crate::train::backend::cpu::isa::vectorised;
use crate::train::backend::cpu::product::copy_short;

const MAX_TAPS: usize = 9;
/// A block's values should stay in the second-level cache.
const BLOCK_BYTES: usize = 400 << 10;
/// The batch is cut into at most so many slices, whatever the threads, and each has its own sums.
const MAX_SLICES: usize = 8;

pub struct BlockPlan {
    pub g: TileGeometry,
    tiling: Box<dyn TilingMethod>,
    /// Groups of outputs.
    width: usize,
    /// Tiles in a block.
    block: usize,
    strides: Strides,
    pub slices: usize,
}

impl BlockPlan {
    pub fn new(g: TileGeometry, capacity: usize) -> Self {
        let tiling = winograd::choose(g).unwrap_or_else(|| Box::new(patches::Patches::new(g)));
        let (points, depth, width) = (tiling.points(), tiling.depth(), g.output.channels / GROUP);
        let tiles = capacity * tiling.tiles();
        // The more filters there are, the more tiles it takes to pay for reading them.
        let fewest = (GROUP * depth.min(width) / 4).clamp(3 * ROWS, 8 * ROWS);
        let fitting = BLOCK_BYTES / (points * (depth + width) * size_of::<Line>());
        let block = fitting.clamp(fewest, 32 * ROWS).min(tiles).next_multiple_of(ROWS);
        // The extra line spreads the points over the cache's sets.
        let strides = Strides { point: block + 1, group: points * (block + 1) };
        let slices = (tiles / (4 * g.output.channels)).clamp(1, MAX_SLICES);
        Self { g, tiling, width, block, strides, slices }
    }

    pub fn block_values(&self) -> usize {
        (self.tiling.depth() + self.width) * self.strides.group * GROUP
    }

    pub fn filter_values(&self) -> usize {
        self.tiling.points() * self.tiling.depth() * self.width * GROUP * GROUP
    }

    /// Threads share out either the slices, or the work within each block.
    fn grain(&self) -> usize {
        if self.slices > 1 { usize::MAX } else { 1 }
    }

    pub fn with_block<T>(
        &self,
        blocks: &[Mutex<Buffer>],
        work: impl FnOnce(&mut [Line], &mut [Line]) -> T,
    ) -> T {
        let thread = rayon::current_thread_index().filter(|_| self.slices > 1).unwrap_or(0);
        let mut buffer = blocks[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let (inputs, rest) =
            lines(&mut buffer).split_at_mut(self.tiling.depth() * self.strides.group);
        work(inputs, &mut rest[..self.width * self.strides.group])
    }

    /// Runs of tiles, counted through all images, of about equal length.
    pub fn blocks(&self, images: usize) -> impl Iterator<Item = Range<usize>> {
        let tiles = images * self.tiling.tiles();
        let length = tiles.div_ceil(tiles.div_ceil(self.block)).next_multiple_of(ROWS);
        (0..tiles).step_by(length).map(move |start| start..tiles.min(start + length))
    }

    fn images_of(&self, block: &Range<usize>) -> Range<usize> {
        block.start / self.tiling.tiles()..block.end.div_ceil(self.tiling.tiles())
    }

    /// An image's tiles that are in the block, and where they start in it.
    fn part(&self, block: &Range<usize>, image: usize) -> (Range<usize>, usize) {
        let first = image * self.tiling.tiles();
        let start = block.start.max(first);
        (start - first..(block.end - first).min(self.tiling.tiles()), start - block.start)
    }

    fn size(&self, side: Side) -> usize {
        if let Side::Input = side { self.g.input.size() } else { self.g.output.size() }
    }

    pub fn spread(&self, side: Side, images: &[f32], block: &Range<usize>, lines: &mut [Line]) {
        let groups = lines.par_chunks_mut(self.strides.group).with_min_len(self.grain());
        groups.enumerate().for_each(|(group, lines)| {
            for index in self.images_of(block) {
                let (tiles, slot) = self.part(block, index);
                let image = &images[index * self.size(side)..][..self.size(side)];
                self.tiling.spread(side, image, tiles, group, &mut lines[slot..], self.strides);
            }
        });
    }

    pub fn collect(&self, side: Side, lines: &[Line], block: &Range<usize>, images: &mut [f32]) {
        let (indices, size) = (self.images_of(block), self.size(side));
        let images = images[indices.start * size..].par_chunks_mut(size).zip(indices);
        images.with_min_len(self.grain()).for_each(|(image, index)| {
            let (tiles, slot) = self.part(block, index);
            if matches!(side, Side::Input) && tiles.start == 0 {
                image.fill(0.0);
            }
            self.tiling.collect(side, &lines[slot..], self.strides, tiles, image);
        });
    }

    pub fn multiply(&self, left: &[Line], filters: &[Line], tiles: usize, out: &mut [Line]) {
        let (strides, points, depth) =
            (self.strides, self.tiling.points(), left.len() / self.strides.group);
        let pairs = out
            .par_chunks_mut(2 * strides.group)
            .zip(filters.par_chunks(2 * points * depth * GROUP));
        pairs.with_min_len(self.grain()).for_each(|(out, right)| {
            self.g.isa.dispatch(Inner { left, right, out, strides, points, tiles })
        });
    }

    pub fn add_sums(
        &self,
        outputs: &[Line],
        inputs: &[Line],
        tiles: usize,
        is_first: bool,
        sums: &mut [Line],
    ) {
        let (strides, points) = (self.strides, self.tiling.points());
        let pairs = sums
            .par_chunks_mut(2 * points * self.g.output.channels)
            .zip(inputs.par_chunks(2 * strides.group));
        pairs.with_min_len(self.grain()).for_each(|(out, right)| {
            self.g.isa.dispatch(Outer {
                left: outputs,
                right,
                out,
                strides,
                points,
                tiles,
                is_first,
            })
        });
    }

    /// Where the weights of a group of filters are, for a group of inputs: by tap, then by filter.
    fn weights_of(&self, outputs: usize, inputs: usize) -> impl Iterator<Item = Range<usize>> {
        let TileGeometry { input, window, .. } = self.g;
        let (filter, taps) = (window.kernel * window.kernel * input.channels, self.tiling.taps());
        let (run, first) = (filter / taps, inputs * GROUP);
        (0..taps * GROUP).map(move |at| {
            let start = (outputs * GROUP + at % GROUP) * filter + at / GROUP * run + first;
            start..start + GROUP.min(run - first)
        })
    }

    /// With the channels of `side` along a line.
    pub fn spread_filters(&self, side: Side, weights: &[f32], filters: &mut [Line]) {
        let (depth, taps) = (self.tiling.depth(), self.tiling.taps());
        let others = if let Side::Input = side { self.width } else { depth };
        let groups = filters.par_chunks_mut(self.tiling.points() * others * GROUP);
        groups.enumerate().for_each(|(group, lines)| {
            let squares = &mut [Square::default(); MAX_TAPS][..taps];
            for other in 0..others {
                let (outputs, inputs) =
                    if let Side::Input = side { (other, group) } else { (group, other) };
                vectorised!(self.g.isa, {
                    for (line, at) in
                        squares.as_flattened_mut().iter_mut().zip(self.weights_of(outputs, inputs))
                    {
                        *line = Line::default();
                        copy_short(&weights[at], line);
                    }
                    if let Side::Output = side {
                        squares.iter_mut().for_each(transpose);
                    }
                });
                self.tiling.spread_filters(squares, &mut lines[other * GROUP..], others * GROUP);
            }
        });
    }

    pub fn collect_filters(&self, sums: &[Line], gradients: &mut [f32]) {
        let (channels, size) = (self.g.output.channels, gradients.len() / self.width);
        gradients.par_chunks_mut(size).enumerate().for_each(|(outputs, gradients)| {
            let squares = &mut [Square::default(); MAX_TAPS][..self.tiling.taps()];
            for (inputs, lines) in sums.chunks(self.tiling.points() * channels).enumerate() {
                self.tiling.collect_filters(&lines[outputs * GROUP..], channels, squares);
                for (line, at) in squares.as_flattened().iter().zip(self.weights_of(0, inputs)) {
                    copy_short(&line[..at.len()], &mut gradients[at]);
                }
            }
        });
    }
}

#[inline(always)]
fn transpose(square: &mut Square) {
    let old = *square;
    *square = std::array::from_fn(|row| std::array::from_fn(|column| old[column][row]));
}
