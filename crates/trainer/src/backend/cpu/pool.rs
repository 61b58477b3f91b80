//! Max pooling, alone or at the end of a convolution, and average pooling.

use std::collections::HashMap;
use std::sync::Arc;

use ddpl_shared::error::Result;
use rayon::prelude::*;

use super::buffer::zeros;
use super::isa::{Isa, vectorised};
use super::pointwise::add;
use super::{Backward, CpuStage, Forward};
use crate::model::{Shape, Window};

/// Pools one image.
pub struct Pool {
    channels: usize,
    /// Each window's first pixel inside the image, and the distances to all of them. Windows of one
    /// shape share that list.
    windows: Vec<(usize, Arc<[usize]>)>,
}

impl Pool {
    pub fn new(Window { kernel, stride, padding }: Window, input: Shape) -> Self {
        Self::oblong([kernel; 2], stride, padding, input)
    }

    fn oblong(kernel: [usize; 2], stride: usize, padding: usize, input: Shape) -> Self {
        let spans = |kernel: usize, extent: usize| {
            (0..=extent + 2 * padding - kernel).step_by(stride).map(move |start| {
                start.saturating_sub(padding)..extent.min(start + kernel - padding)
            })
        };
        let mut windows = Vec::new();
        let mut known = HashMap::<_, Arc<[usize]>>::new();
        for rows in spans(kernel[0], input.height) {
            for columns in spans(kernel[1], input.width) {
                let (height, width) = (rows.len(), columns.len());
                let taps = || {
                    (0..height * width).map(|at| at / width * input.width + at % width).collect()
                };
                let taps = known.entry((height, width)).or_insert_with(taps);
                windows.push((rows.start * input.width + columns.start, Arc::clone(taps)));
            }
        }
        Self { channels: input.channels, windows }
    }

    /// Counts the values of a pooled image.
    pub fn size(&self) -> usize {
        self.windows.len() * self.channels
    }

    /// The pixels of each window.
    #[inline(always)]
    pub fn windows(&self) -> impl Iterator<Item = impl Iterator<Item = usize>> {
        self.windows.iter().map(|(corner, taps)| taps.iter().map(move |tap| corner + tap))
    }

    /// Also notes the pixel that each maximum came from: the first of equals, as in PyTorch.
    #[inline(always)]
    pub fn forward(&self, x: &[f32], y: &mut [f32], winners: &mut [u32]) {
        let channels = self.channels;
        let outputs = y.chunks_exact_mut(channels).zip(winners.chunks_exact_mut(channels));
        for (window, (y, winners)) in self.windows.iter().zip(outputs) {
            let mut first = 0;
            while first + 16 <= channels {
                self.maxima::<16>(&x[first..], window, &mut y[first..], &mut winners[first..]);
                first += 16;
            }
            for first in first..channels {
                self.maxima::<1>(&x[first..], window, &mut y[first..], &mut winners[first..]);
            }
        }
    }

    #[inline(always)]
    fn maxima<const N: usize>(
        &self,
        x: &[f32],
        (corner, taps): &(usize, Arc<[usize]>),
        y: &mut [f32],
        winners: &mut [u32],
    ) {
        let mut best = [f32::NEG_INFINITY; N];
        let mut from = [*corner as u32; N];
        for pixel in taps.iter().map(|tap| corner + tap) {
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

    /// Sends each gradient back to its winner.
    pub fn backward(&self, dy: &[f32], winners: &[u32], dx: &mut [f32]) {
        dx.fill(0.0);
        for (dy, winners) in dy.chunks_exact(self.channels).zip(winners.chunks_exact(self.channels))
        {
            for (channel, (dy, &pixel)) in dy.iter().zip(winners).enumerate() {
                dx[pixel as usize * self.channels + channel] += dy;
            }
        }
    }
}

/// A pooling layer that could not be fused with a convolution.
pub struct MaxPool {
    isa: Isa,
    pool: Pool,
    input_size: usize,
    winners: Vec<u32>,
}

impl MaxPool {
    pub fn new(isa: Isa, window: Window, input: Shape, capacity: usize) -> Result<Self> {
        let pool = Pool::new(window, input);
        Ok(Self { isa, input_size: input.size(), winners: zeros(capacity * pool.size())?, pool })
    }
}

impl CpuStage for MaxPool {
    fn forward(&mut self, Forward { x, y, .. }: Forward) {
        (
            x.par_chunks(self.input_size),
            y.par_chunks_mut(self.pool.size()),
            self.winners.par_chunks_mut(self.pool.size()),
        )
            .into_par_iter()
            .for_each(|(x, y, winners)| vectorised!(self.isa, self.pool.forward(x, y, winners)));
    }

    fn backward(&mut self, Backward { dy, dx, .. }: Backward) {
        let Some(dx) = dx else { return };
        (
            dx.par_chunks_mut(self.input_size),
            dy.par_chunks(self.pool.size()),
            self.winners.par_chunks(self.pool.size()),
        )
            .into_par_iter()
            .for_each(|(dx, dy, winners)| self.pool.backward(dy, winners, dx));
    }
}

pub struct AvgPool {
    isa: Isa,
    pool: Pool,
    input_size: usize,
    share: f32,
}

impl AvgPool {
    pub fn new(isa: Isa, kernel: [usize; 2], stride: usize, input: Shape) -> Self {
        let pool = Pool::oblong(kernel, stride, 0, input);
        let share = 1.0 / (kernel[0] * kernel[1]) as f32;
        Self { isa, pool, input_size: input.size(), share }
    }
}

impl CpuStage for AvgPool {
    fn forward(&mut self, Forward { x, y, .. }: Forward) {
        let Self { isa, ref pool, input_size, share } = *self;
        let images = y.par_chunks_mut(pool.size()).zip(x.par_chunks(input_size));
        images.for_each(|(y, x)| {
            y.fill(0.0);
            vectorised!(isa, {
                for (pixels, y) in pool.windows().zip(y.chunks_exact_mut(pool.channels)) {
                    for pixel in pixels {
                        add(&x[pixel * pool.channels..], y);
                    }
                }
                for sum in y.iter_mut() {
                    *sum *= share;
                }
            })
        });
    }

    fn backward(&mut self, Backward { dy, dx, .. }: Backward) {
        let (Self { isa, pool, input_size, share }, Some(dx)) = (&*self, dx) else { return };
        let images = dy.par_chunks_mut(pool.size()).zip(dx.par_chunks_mut(*input_size));
        images.for_each(|(dy, dx)| {
            dx.fill(0.0);
            vectorised!(isa, {
                for dy in dy.iter_mut() {
                    *dy *= share;
                }
                for (pixels, dy) in pool.windows().zip(dy.chunks_exact(pool.channels)) {
                    for pixel in pixels {
                        add(dy, &mut dx[pixel * pool.channels..]);
                    }
                }
            })
        });
    }
}
