//! Moving between the weights, which are `[output][tap][input]`, and a panel of `[point][depth]` lines.

use std::ops::Range;

use super::matrices::PANEL_STRIDE;
use super::tiling::{GROUP, Geometry, Line, Side, Square, Tiling};
use crate::train::backend::cpu::isa::vectorised;
use crate::train::backend::cpu::pointwise::add;

const MAX_TAPS: usize = 9;

pub struct Filters<'a> {
    g: Geometry,
    tiling: &'a dyn Tiling,
    /// For each tap, a group of outputs by a group of inputs.
    squares: Squares,
}

#[repr(align(64))]
struct Squares([Square; MAX_TAPS]);

impl<'a> Filters<'a> {
    pub fn new(g: Geometry, tiling: &'a dyn Tiling) -> Self {
        Self { g, tiling, squares: Squares(Default::default()) }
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
        let (squares, size) = (&mut self.squares.0[..self.tiling.taps()], self.g.filter_size());
        let tap_size = size / squares.len();
        for other in depth.clone().step_by(GROUP) {
            let (output, input) =
                if side == Side::Output { (first, other) } else { (other, first) };
            vectorised!(self.g.isa, {
                for (row, filter) in (0..GROUP).zip(weights[output * size..].chunks(size)) {
                    for (tap, square) in squares.iter_mut().enumerate() {
                        let values = &filter[tap * tap_size + input..];
                        match values.first_chunk() {
                            Some(line) => square[row] = *line,
                            None => square[row][..values.len()].copy_from_slice(values),
                        }
                    }
                }
                if side == Side::Output {
                    for square in &mut *squares {
                        transpose(square);
                    }
                }
            });
            self.tiling.spread_filters(squares, &mut panel[other - depth.start..], PANEL_STRIDE);
        }
    }

    /// Adds to the sums of a group of filters, or sets them. The panel has a square for each group of `inputs`.
    pub fn collect(&mut self, panel: &[Line], inputs: Range<usize>, sets: bool, sums: &mut [f32]) {
        let (squares, size) = (&mut self.squares.0[..self.tiling.taps()], self.g.filter_size());
        let tap_size = size / squares.len();
        for input in inputs.clone().step_by(GROUP) {
            self.tiling.collect_filters(&panel[input - inputs.start..], PANEL_STRIDE, squares);
            vectorised!(self.g.isa, {
                for (row, filter) in (0..GROUP).zip(sums.chunks_mut(size)) {
                    for (tap, square) in squares.iter().enumerate() {
                        let (line, sums) = (square[row], &mut filter[tap * tap_size + input..]);
                        match (sums.first_chunk_mut(), sets) {
                            (Some(sums), true) => *sums = line,
                            (Some(sums), false) => add(&line, sums),
                            (None, true) => sums.copy_from_slice(&line[..sums.len()]),
                            (None, false) => add(&line, sums),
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
    #[inline(always)]
    fn shuffle(from: &Square, to: &mut Square) {
        let (low, high) = from.as_flattened().split_at(GROUP * GROUP / 2);
        for (pair, (low, high)) in
            to.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(low.iter().zip(high))
        {
            *pair = [*low, *high];
        }
    }
    let mut other = Square::default();
    for _ in 0..2 {
        shuffle(square, &mut other);
        shuffle(&other, square);
    }
}
