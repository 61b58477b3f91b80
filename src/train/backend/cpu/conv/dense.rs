//! A convolution's gradients as matrix products.

use std::ops::Range;

use super::{ConvGeometry, Image, Method, patch_offsets};
use crate::error::Result;
use crate::train::backend::cpu::buffer::{Buffer, PerThread};
use crate::train::backend::cpu::isa::vectorised;
use crate::train::backend::cpu::panels::Panels;
use crate::train::backend::cpu::product::{InitialSum, Offsets, Product, copy_short};
use crate::train::model::Shape;

/// The input gradient is itself a convolution: of the output gradient, spread out by the stride
/// and padded, with the filters turned round.
pub struct Dense {
    flipped_weights: Panels,
    spread: Shape,
    patches: Offsets,
    taps: Offsets,
    scratch: PerThread<DenseScratch>,
}

struct DenseScratch {
    /// The gradient before pooling: all of it, or one panel.
    unpooled: Buffer,
    /// Zero wherever no gradient is ever written.
    spread: Buffer,
}

impl Dense {
    pub fn new(g: &ConvGeometry) -> Result<Self> {
        let (kernel, channels) = (g.window.kernel, g.output.channels);
        let spread = Shape {
            height: g.input.height + kernel - 1,
            width: g.input.width + kernel - 1,
            channels,
        };
        let (patches, taps) = patch_offsets(spread, kernel, 1, g.input);
        let scratch = || {
            Ok(DenseScratch {
                unpooled: Buffer::zeros(g.convolved.pixels() * channels.max(g.width))?,
                spread: Buffer::zeros(spread.size())?,
            })
        };
        Ok(Self {
            flipped_weights: Panels::new(g.isa, kernel * kernel * channels, g.input.channels)?,
            spread,
            patches,
            taps,
            scratch: PerThread::new(scratch)?,
        })
    }
}

impl Method for Dense {
    fn add_weight_sums(
        &self,
        g: &ConvGeometry,
        image: Image,
        channels: Range<usize>,
        sums: &mut [f32],
    ) {
        let panel = &mut self.scratch.mine().unpooled[..g.convolved.pixels() * g.width];
        match &g.pool {
            Some(pool) => pool.backward(image.dy, image.winners, channels, panel, g.width),
            None => vectorised!(g.isa, {
                for (from, to) in
                    image.dy.chunks_exact(g.output.channels).zip(panel.chunks_exact_mut(g.width))
                {
                    copy_short(&from[channels.clone()], to);
                }
            }),
        }
        g.isa.dispatch(Product {
            left: image.padded_input,
            rows: g.taps.all(),
            depth: g.patches.all(),
            panel,
            start: InitialSum::Out,
            out: sums,
            out_stride: g.width,
            columns: g.width,
        });
    }

    fn sum_strides(&self, g: &ConvGeometry) -> (usize, usize) {
        (1, g.width)
    }

    fn prepare(&mut self, g: &ConvGeometry, weights: &[f32]) {
        let (area, channels) = (g.window.kernel * g.window.kernel, g.output.channels);
        let row_start =
            |k: usize| (k % channels * area + area - 1 - k / channels) * g.input.channels;
        self.flipped_weights.pack(area * channels, weights, row_start);
    }

    fn input_gradient(&self, g: &ConvGeometry, image: Image, dx: &mut [f32]) {
        let DenseScratch { unpooled, spread } = &mut *self.scratch.mine();
        let channels = g.output.channels;
        let dy = match &g.pool {
            Some(pool) => {
                pool.backward(image.dy, image.winners, 0..channels, unpooled, channels);
                &unpooled[..g.convolved.size()]
            }
            None => image.dy,
        };
        // None for an output that saw only padding.
        let worker = |position: usize, extent: usize| {
            (position * g.window.stride + g.window.kernel - 1)
                .checked_sub(g.window.padding)
                .filter(|&at| at < extent)
        };
        for (row, dy) in dy.chunks_exact(g.convolved.width * channels).enumerate() {
            for (column, dy) in dy.chunks_exact(channels).enumerate() {
                if let Some((y, x)) =
                    worker(row, self.spread.height).zip(worker(column, self.spread.width))
                {
                    copy_short(dy, &mut spread[(y * self.spread.width + x) * channels..]);
                }
            }
        }
        self.flipped_weights.multiply(spread, self.patches.all(), self.taps.all(), None, dx);
    }
}
