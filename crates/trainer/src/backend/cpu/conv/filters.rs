//! Moving between the weights, which are `[output][tap][input]`, and a panel of `[point][depth]` lines.

use std::ops::Range;

use super::matrices::PANEL_STRIDE;
use super::tiling::{GROUP, Geometry, Line, Side, Square, Tiling};
use crate::backend::cpu::isa::{prefetch, vectorised};
use crate::backend::cpu::pointwise::add;

pub struct Filters<'a> {
    g: Geometry,
    tiling: &'a dyn Tiling,
    /// For each tap, a group of outputs by a group of inputs.
    squares: &'a mut [Square],
}

impl<'a> Filters<'a> {
    /// Takes its squares from `room`, and returns the rest for panels.
    pub fn new(g: Geometry, tiling: &'a dyn Tiling, room: &'a mut [f32]) -> (Self, &'a mut [Line]) {
        let (squares, panels) = room.as_chunks_mut().0.split_at_mut(tiling.taps() * GROUP);
        (Self { g, tiling, squares: squares.as_chunks_mut().0 }, panels)
    }

    /// Along a line are the values of `side` from `first` on. `depth` has those of the other side.
    pub fn spread(
        &mut self,
        side: Side,
        weights: &[f32],
        first: usize,
        depth: Range<usize>,
        panel: &mut [Line],
    ) {
        let squares = &mut *self.squares;
        let size = self.g.filter_size();
        let tap_size = size / squares.len();
        let ahead = if side == Side::Output { 2 * GROUP } else { GROUP * size };
        for other in depth.clone().step_by(GROUP) {
            let (output, input) =
                if side == Side::Output { (first, other) } else { (other, first) };
            vectorised!(self.g.isa, {
                for (tap, square) in squares.iter_mut().enumerate() {
                    let rows = square.iter_mut().take(self.g.output.channels - output);
                    for (row, line) in rows.enumerate() {
                        let values = &weights[(output + row) * size + tap * tap_size + input..];
                        prefetch(values, ahead);
                        match values.first_chunk() {
                            Some(values) => *line = *values,
                            None => line[..values.len()].copy_from_slice(values),
                        }
                    }
                    if side == Side::Output {
                        transpose(square);
                    }
                }
            });
            self.tiling.spread_filters(squares, &mut panel[other - depth.start..], PANEL_STRIDE);
        }
    }

    /// Adds to the sums of a group of filters. The panel has a square for each group of `inputs`.
    pub fn collect(&mut self, panel: &[Line], inputs: Range<usize>, sums: &mut [f32]) {
        let squares = &mut *self.squares;
        let size = self.g.filter_size();
        let tap_size = size / squares.len();
        for input in inputs.clone().step_by(GROUP) {
            self.tiling.collect_filters(&panel[input - inputs.start..], PANEL_STRIDE, squares);
            vectorised!(self.g.isa, {
                for (row, filter) in (0..GROUP).zip(sums.chunks_mut(size)) {
                    for (tap, square) in squares.iter().enumerate() {
                        let line = square[row];
                        let sums = &mut filter[tap * tap_size + input..];
                        match sums.first_chunk_mut::<GROUP>() {
                            Some(sums) => add(&line, sums),
                            None => add(&line, sums),
                        }
                    }
                }
            });
        }
    }
}

/// Four perfect shuffles, which the compiler turns into a few instructions for each vector.
#[inline(always)]
fn transpose(square: &mut Square) {
    for _ in 0..GROUP.ilog2() {
        let old = *square;
        let (low, high) = old.as_flattened().split_at(GROUP * GROUP / 2);
        let pairs = square.as_flattened_mut().as_chunks_mut().0.iter_mut();
        pairs.zip(low.iter().zip(high)).for_each(|(pair, (&low, &high))| *pair = [low, high]);
    }
}
