//! Max pooling, alone or at the end of a convolution.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::zeros;
use super::isa::{Isa, vectorised};
use super::product::Offsets;
use super::{Backward, Forward, Kernel};
use crate::error::Result;
use crate::train::model::{Shape, Window};

/// Pools one image.
pub struct Pool {
    channels: usize,
    /// The first pixel of each window, and each pixel of a window from there.
    corners: Offsets,
    taps: Offsets,
}

impl Pool {
    pub fn new(window: Window, input: Shape) -> Self {
        let output = window.slide(input, input.channels);
        Self {
            channels: input.channels,
            corners: Offsets::grid(
                output.height,
                window.stride * input.width,
                output.width,
                window.stride,
            ),
            taps: Offsets::grid(window.kernel, input.width, window.kernel, 1),
        }
    }

    /// The pixels of each window.
    #[inline(always)]
    pub fn windows(&self) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        self.corners
            .as_slice()
            .iter()
            .map(|corner| self.taps.as_slice().iter().map(move |tap| corner + tap))
    }

    /// Also notes the pixel that each maximum came from: the first of equals, as in PyTorch.
    #[inline(always)]
    pub fn forward(&self, x: &[f32], y: &mut [f32], winners: &mut [u32]) {
        let channels = self.channels;
        let outputs = y.chunks_exact_mut(channels).zip(winners.chunks_exact_mut(channels));
        for (&corner, (y, winners)) in self.corners.as_slice().iter().zip(outputs) {
            let mut first = 0;
            while first + 16 <= channels {
                self.maxima::<16>(&x[first..], corner, &mut y[first..], &mut winners[first..]);
                first += 16;
            }
            for first in first..channels {
                self.maxima::<1>(&x[first..], corner, &mut y[first..], &mut winners[first..]);
            }
        }
    }

    #[inline(always)]
    fn maxima<const N: usize>(&self, x: &[f32], corner: usize, y: &mut [f32], winners: &mut [u32]) {
        let (mut best, mut from) = ([f32::NEG_INFINITY; N], [corner as u32; N]);
        for tap in self.taps.as_slice() {
            let pixel = corner + tap;
            let values = &x[pixel * self.channels..][..N];
            for lane in 0..N {
                let wins = (values[lane] > best[lane]) | values[lane].is_nan();
                best[lane] = if wins { values[lane] } else { best[lane] };
                from[lane] = if wins { pixel as u32 } else { from[lane] };
            }
        }
        y[..N].copy_from_slice(&best);
        winners[..N].copy_from_slice(&from);
    }

    /// Sends the gradients of some channels back to their winners, in `dx` as `[pixel][stride]`.
    #[inline(always)]
    pub fn backward(
        &self,
        dy: &[f32],
        winners: &[u32],
        channels: Range<usize>,
        dx: &mut [f32],
        stride: usize,
    ) {
        dx.fill(0.0);
        for (dy, winners) in dy.chunks_exact(self.channels).zip(winners.chunks_exact(self.channels))
        {
            for (column, (dy, &pixel)) in
                dy[channels.clone()].iter().zip(&winners[channels.clone()]).enumerate()
            {
                dx[pixel as usize * stride + column] += dy;
            }
        }
    }
}

/// A pooling layer that could not be fused with a convolution.
pub struct MaxPool {
    isa: Isa,
    pool: Pool,
    input_size: usize,
    output_size: usize,
    winners: Vec<u32>,
}

impl MaxPool {
    pub fn new(isa: Isa, window: Window, input: Shape, capacity: usize) -> Result<Self> {
        let output_size = window.slide(input, input.channels).size();
        Ok(Self {
            isa,
            pool: Pool::new(window, input),
            input_size: input.size(),
            output_size,
            winners: zeros(capacity * output_size)?,
        })
    }
}

impl Kernel for MaxPool {
    fn forward(&mut self, Forward { x, y, .. }: Forward) {
        (
            x.par_chunks(self.input_size),
            y.par_chunks_mut(self.output_size),
            self.winners.par_chunks_mut(self.output_size),
        )
            .into_par_iter()
            .for_each(|(x, y, winners)| vectorised!(self.isa, self.pool.forward(x, y, winners)));
    }

    fn backward(&mut self, Backward { dy, dx, .. }: Backward) {
        let Some(dx) = dx else { return };
        let channels = self.pool.channels;
        (
            dx.par_chunks_mut(self.input_size),
            dy.par_chunks(self.output_size),
            self.winners.par_chunks(self.output_size),
        )
            .into_par_iter()
            .for_each(|(dx, dy, winners)| {
                self.pool.backward(dy, winners, 0..channels, dx, channels)
            });
    }
}
