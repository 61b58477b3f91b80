//! The forward pass of a 3x3 convolution by Winograd's F(2x2, 3x3): a tile of four outputs takes
//! 16 multiplications for each pair of channels, and not 36.

use super::ConvGeometry;
use crate::error::Result;
use crate::train::backend::cpu::buffer::{Buffer, PerThread};
use crate::train::backend::cpu::isa::vectorised;
use crate::train::backend::cpu::panels::Panels;
use crate::train::backend::cpu::product::Offsets;

/// Values of a transformed tile.
const POINTS: usize = 16;
/// Channels transformed at once.
const LANES: usize = 8;
/// Tiles in the cache at once; a multiple of every height of a product's tile.
const BLOCK: usize = 24;

type LaneArray = [f32; LANES];

/// With few channels the transforms cost more than they save.
pub fn suits(g: &ConvGeometry) -> bool {
    let is_wide = |channels: usize| channels >= 16 && channels.is_multiple_of(LANES);
    let has_whole_tiles =
        g.convolved.height.is_multiple_of(2) && g.convolved.width.is_multiple_of(2);
    (g.window.kernel, g.window.stride) == (3, 1)
        && has_whole_tiles
        && is_wide(g.input.channels)
        && is_wide(g.output.channels)
}

pub struct FusedWinograd {
    /// `[point][output channel][input channel]`, and the same packed.
    filters: Buffer,
    panels: Vec<Panels>,
    rows: Offsets,
    depth: Offsets,
    /// A block's transformed inputs and its products, each `[point][tile][channel]`.
    scratch: PerThread<(Buffer, Buffer)>,
}

/// How far apart the points of a block are. The extra cache line spreads them over the cache's sets.
fn point_stride(channels: usize) -> usize {
    BLOCK * channels + 16
}

impl FusedWinograd {
    pub fn new(g: &ConvGeometry) -> Result<Self> {
        let (inputs, outputs) = (g.input.channels, g.output.channels);
        Ok(Self {
            filters: Buffer::zeros(POINTS * outputs * inputs)?,
            panels: (0..POINTS)
                .map(|_| Panels::new(g.isa, inputs, outputs))
                .collect::<Result<_>>()?,
            rows: Offsets::line(BLOCK, inputs),
            depth: Offsets::line(inputs, 1),
            scratch: PerThread::new(|| {
                Ok((
                    Buffer::zeros(POINTS * point_stride(inputs))?,
                    Buffer::zeros(POINTS * point_stride(outputs))?,
                ))
            })?,
        })
    }

    pub fn prepare(&mut self, g: &ConvGeometry, weights: &[f32]) {
        let (inputs, pairs) = (g.input.channels, g.input.channels * g.output.channels);
        let filters = &mut *self.filters;
        vectorised!(g.isa, {
            for (output, filter) in weights.chunks_exact(9 * inputs).enumerate() {
                for first in (0..inputs).step_by(LANES) {
                    let points = transform(&filter[first..], g.patch_row(), inputs, filter_points);
                    store(points, &mut filters[output * inputs + first..], 4 * pairs, pairs);
                }
            }
        });
        self.panels
            .iter_mut()
            .zip(filters.chunks_exact(pairs))
            .for_each(|(panels, point)| panels.pack_transposed(point));
    }

    pub fn convolve(&self, g: &ConvGeometry, padded: &[f32], bias: &[f32], out: &mut [f32]) {
        let (inputs, outputs) = (g.input.channels, g.output.channels);
        let (input_stride, output_stride) = (point_stride(inputs), point_stride(outputs));
        let (across, tiles) = (g.convolved.width / 2, g.convolved.pixels() / 4);
        let corner = |tile: usize, width: usize| 2 * (tile / across * width + tile % across);
        let (transformed, products) = &mut *self.scratch.mine();
        let (transformed, products) = (&mut **transformed, &mut **products);
        for block in (0..tiles).step_by(BLOCK).map(|start| start..tiles.min(start + BLOCK)) {
            vectorised!(g.isa, {
                for (slot, tile) in block.clone().enumerate() {
                    let patch = &padded[corner(tile, g.padded.width) * inputs..];
                    for first in (0..inputs).step_by(LANES) {
                        let points =
                            transform(&patch[first..], g.padded_row(), inputs, input_points);
                        store(
                            points,
                            &mut transformed[slot * inputs + first..],
                            4 * input_stride,
                            input_stride,
                        );
                    }
                }
            });
            for (point, panels) in self.panels.iter().enumerate() {
                // This point is in each of a tile's four outputs once, with a plus.
                let bias = (point == 5).then_some(bias);
                let (left, rows) =
                    (&transformed[point * input_stride..], self.rows.part(0..block.len()));
                panels.multiply(
                    left,
                    rows,
                    self.depth.all(),
                    bias,
                    &mut products[point * output_stride..],
                );
            }
            vectorised!(g.isa, {
                for (slot, tile) in block.enumerate() {
                    let out = &mut out[corner(tile, g.convolved.width) * outputs..];
                    for first in (0..outputs).step_by(LANES) {
                        let values = transform(
                            &products[slot * outputs + first..],
                            4 * output_stride,
                            output_stride,
                            output_values,
                        );
                        store(values, &mut out[first..], g.convolved.width * outputs, outputs);
                    }
                }
            });
        }
    }
}

#[inline(always)]
fn filter_points([a, b, c]: [f32; 3]) -> [f32; 4] {
    [a, 0.5 * (a + c + b), 0.5 * (a + c - b), c]
}

#[inline(always)]
fn input_points([a, b, c, d]: [f32; 4]) -> [f32; 4] {
    [a - c, b + c, c - b, b - d]
}

#[inline(always)]
fn output_values([a, b, c, d]: [f32; 4]) -> [f32; 2] {
    [a + b + c, b - c - d]
}

/// Applies `line` along the rows and then the columns of a square in `from`, for several channels.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices let the loop over lanes vectorise")]
fn transform<const N: usize, const M: usize>(
    from: &[f32],
    row_stride: usize,
    column_stride: usize,
    line: impl Fn([f32; N]) -> [f32; M],
) -> [[LaneArray; M]; M] {
    let mut square = [[[0.0; LANES]; N]; N];
    for row in 0..N {
        for column in 0..N {
            square[row][column]
                .copy_from_slice(&from[row * row_stride + column * column_stride..][..LANES]);
        }
    }
    let mut result = [[[0.0; LANES]; M]; M];
    for lane in 0..LANES {
        let rows: [_; N] = std::array::from_fn(|row| {
            line(std::array::from_fn(|column| square[row][column][lane]))
        });
        for column in 0..M {
            let values = line(std::array::from_fn(|row| rows[row][column]));
            for row in 0..M {
                result[row][column][lane] = values[row];
            }
        }
    }
    result
}

#[inline(always)]
fn store<const M: usize>(
    square: [[LaneArray; M]; M],
    to: &mut [f32],
    row_stride: usize,
    column_stride: usize,
) {
    for (row, values) in square.iter().enumerate() {
        for (column, lanes) in values.iter().enumerate() {
            to[row * row_stride + column * column_stride..][..LANES].copy_from_slice(lanes);
        }
    }
}
