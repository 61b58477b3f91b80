//! A right-hand matrix, cut into the column panels that [`Product`] reads.

use rayon::prelude::*;

use super::buffer::Buffer;
use super::isa::{Isa, vectorised};
use super::product::{Axis, InitialSum, Product, copy_short, panel_width};
use crate::error::Result;

pub struct Panels {
    isa: Isa,
    /// `[panel][depth][width]`. Columns past the last hold stale values, whose results are dropped.
    values: Buffer,
    width: usize,
    depth: usize,
    columns: usize,
}

impl Panels {
    /// Room for a matrix of up to `depth` by `columns`.
    pub fn new(isa: Isa, depth: usize, columns: usize) -> Result<Self> {
        let width = panel_width(isa);
        Ok(Self {
            isa,
            values: Buffer::zeros(depth * columns.next_multiple_of(width))?,
            width,
            depth,
            columns,
        })
    }

    /// Packs the matrix whose row `k` starts at `source[row_start(k)]`.
    pub fn pack(
        &mut self,
        depth: usize,
        source: &[f32],
        row_start: impl Fn(usize) -> usize + Sync,
    ) {
        self.depth = depth;
        let (isa, width) = (self.isa, self.width);
        self.fill(|first, columns, panel| {
            vectorised!(isa, {
                for (k, row) in panel.chunks_exact_mut(width).enumerate() {
                    copy_short(&source[row_start(k) + first..][..columns], row);
                }
            })
        });
    }

    /// Packs the transpose of `source`, which is `[columns][depth]`.
    pub fn pack_transposed(&mut self, source: &[f32]) {
        const BLOCK: usize = 64;
        let (width, depth) = (self.width, self.depth);
        self.fill(|first, columns, panel| {
            for (block, rows) in panel.chunks_mut(BLOCK * width).enumerate() {
                for column in 0..columns {
                    let values = &source[(first + column) * depth + block * BLOCK..];
                    rows.chunks_exact_mut(width)
                        .zip(values)
                        .for_each(|(row, &value)| row[column] = value);
                }
            }
        });
    }

    fn fill(&mut self, fill: impl Fn(usize, usize, &mut [f32]) + Sync) {
        let Self { width, depth, columns, .. } = *self;
        let panels =
            self.values[..depth * columns.next_multiple_of(width)].par_chunks_mut(depth * width);
        panels.enumerate().for_each(|(index, panel)| {
            fill(index * width, width.min(columns - index * width), panel)
        });
    }

    /// `out = left * self + bias` on this thread, where `out` is `[rows][columns]`.
    pub fn multiply(
        &self,
        left: &[f32],
        rows: Axis,
        depth: Axis,
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) {
        for first in (0..self.columns).step_by(self.width) {
            self.isa.dispatch(Product {
                left,
                rows,
                depth,
                panel: &self.values[first * self.depth..],
                start: bias.map_or(InitialSum::Zero, |bias| InitialSum::Bias(&bias[first..])),
                out: &mut out[first..],
                out_stride: self.columns,
                columns: self.width.min(self.columns - first),
            });
        }
    }
}
