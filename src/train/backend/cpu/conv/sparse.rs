//! A pooled convolution's gradients, from the outputs that have one.
//!
//! Max pooling passes a gradient to one pixel of each window, and ReLU zeroes many of those.
//! Listing the rest and skipping the zeros saves three quarters of the arithmetic or more.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{ConvGeometry, Image, Method};
use crate::error::Result;
use crate::train::backend::cpu::buffer::{Buffer, PerThread, zeros};
use crate::train::backend::cpu::product::{Term, add_sparse};

/// Output channels taken at once for the input gradient: one bit for each.
const WORD: usize = u64::BITS as usize;

/// Whether pooling thins the gradient enough, and a row of a patch is a few of the widest vectors.
pub fn suits(g: &ConvGeometry) -> bool {
    let run = g.patch_row();
    4 * g.output.pixels() <= g.convolved.pixels() && run.is_multiple_of(16) && run >= 48
}

pub struct Sparse {
    /// The filters as `[row][channel][rest of the row]`.
    rows: Buffer,
    scratch: PerThread<SparseScratch>,
}

struct SparseScratch {
    /// An equally long list for each channel of a panel, of which `lengths` entries are in use.
    terms: Vec<Term>,
    lengths: Vec<usize>,
    wins: Vec<PoolArgmax>,
    padded_dx: Buffer,
}

/// The channels in which one pixel won one window and has a gradient.
#[derive(Clone, Default)]
struct PoolArgmax {
    channels: u64,
    /// Where the window's gradients are, and where the pixel's patch is.
    dy: usize,
    patch: usize,
}

impl Sparse {
    pub fn new(g: &ConvGeometry) -> Result<Self> {
        let scratch = || {
            Ok(SparseScratch {
                terms: zeros(g.output.pixels() * g.width)?,
                lengths: zeros(g.width)?,
                wins: zeros(g.pool.iter().flat_map(|pool| pool.windows().flatten()).count())?,
                padded_dx: Buffer::zeros(g.padded.size())?,
            })
        };
        Ok(Self {
            rows: Buffer::zeros(g.patch_size() * g.output.channels)?,
            scratch: PerThread::new(scratch)?,
        })
    }
}

impl Method for Sparse {
    fn add_weight_sums(
        &self,
        g: &ConvGeometry,
        image: Image,
        channels: Range<usize>,
        sums: &mut [f32],
    ) {
        g.isa.dispatch(WeightSums { g, image, channels, sums, scratch: &mut self.scratch.mine() });
    }

    fn sum_strides(&self, g: &ConvGeometry) -> (usize, usize) {
        (g.patch_size(), 1)
    }

    fn prepare(&mut self, g: &ConvGeometry, weights: &[f32]) {
        let (kernel, channels) = (g.window.kernel, g.output.channels);
        let run = g.patch_row();
        for (index, to) in self.rows.chunks_exact_mut(run).enumerate() {
            to.copy_from_slice(
                &weights[(index % channels * kernel + index / channels) * run..][..run],
            );
        }
    }

    fn input_gradient(&self, g: &ConvGeometry, image: Image, dx: &mut [f32]) {
        let scratch = &mut *self.scratch.mine();
        g.isa.dispatch(InputGradient { g, image, rows: &self.rows, scratch });
        let rows = dx.chunks_exact_mut(g.input.width * g.input.channels);
        g.interior().zip(rows).for_each(|(at, row)| row.copy_from_slice(&scratch.padded_dx[at]));
    }
}

/// For each channel: its filter's gradient is the weighted sum of the patches that won.
struct WeightSums<'a> {
    g: &'a ConvGeometry,
    image: Image<'a>,
    channels: Range<usize>,
    sums: &'a mut [f32],
    scratch: &'a mut SparseScratch,
}

impl WithSimd for WeightSums<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { g, image, channels, sums, scratch: SparseScratch { terms, lengths, .. } } = self;
        let (patches, capacity) = (g.patches.as_slice(), g.output.pixels());
        for ((channel, terms), length) in
            channels.clone().zip(terms.chunks_exact_mut(capacity)).zip(lengths.iter_mut())
        {
            let mut count = 0;
            for (dy, winners) in image
                .dy
                .chunks_exact(g.output.channels)
                .zip(image.winners.chunks_exact(g.output.channels))
            {
                // Written always and kept if not zero: a branch here would be unpredictable.
                terms[count] =
                    Term { offset: patches[winners[channel] as usize] as u32, weight: dy[channel] };
                count += usize::from(dy[channel] != 0.0);
            }
            *length = count;
        }
        let (run, image_row) = (g.patch_row(), g.padded_row());
        let lists = terms.chunks_exact(capacity).zip(lengths.iter());
        for (filter, (terms, &length)) in
            sums.chunks_exact_mut(g.patch_size()).zip(lists).take(channels.len())
        {
            for (row, sums) in filter.chunks_exact_mut(run).enumerate() {
                add_sparse(
                    simd,
                    terms[..length].iter().copied(),
                    &image.padded_input[row * image_row..],
                    sums,
                );
            }
        }
    }
}

/// For each pixel: its patch gets the weighted sum of the filters that won there.
struct InputGradient<'a> {
    g: &'a ConvGeometry,
    image: Image<'a>,
    rows: &'a [f32],
    scratch: &'a mut SparseScratch,
}

impl WithSimd for InputGradient<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { g, image, rows, scratch: SparseScratch { wins, padded_dx, .. } } = self;
        let (channels, run, image_row) = (g.output.channels, g.patch_row(), g.padded_row());
        padded_dx.fill(0.0);
        for first in (0..channels).step_by(WORD) {
            let (len, mut count) = (WORD.min(channels - first), 0);
            for (window, pixels) in g.pool.iter().flat_map(|pool| pool.windows()).enumerate() {
                let dy = window * channels + first;
                let flowing = bits(&image.dy[dy..dy + len], |dy| dy != 0.0);
                for pixel in pixels {
                    let channels = flowing
                        & bits(&image.winners[dy..dy + len], |winner| winner == pixel as u32);
                    wins[count] = PoolArgmax { channels, dy, patch: g.patches.as_slice()[pixel] };
                    count += usize::from(channels != 0);
                }
            }
            // One row of a word's filters at a time, which stays in the first-level cache.
            for row in 0..g.window.kernel {
                let (filters, dx) =
                    (&rows[(row * channels + first) * run..], &mut padded_dx[row * image_row..]);
                for &PoolArgmax { channels: mut left, dy, patch } in &wins[..count] {
                    let terms = std::iter::from_fn(move || {
                        let channel = (left != 0).then(|| left.trailing_zeros() as usize)?;
                        left &= left - 1;
                        Some(Term {
                            offset: (channel * run) as u32,
                            weight: image.dy[dy + channel],
                        })
                    });
                    add_sparse(simd, terms, filters, &mut dx[patch..patch + run]);
                }
            }
        }
    }
}

/// A bit for each of up to 64 values.
#[inline(always)]
fn bits<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> u64 {
    let (halves, rest) = values.as_chunks::<32>();
    let mut word = rest.iter().rev().fold(0, |word, &value| word << 1 | u64::from(test(value)));
    // A fixed length vectorises.
    for half in halves.iter().rev() {
        let mut bits = 0_u32;
        for (bit, &value) in half.iter().enumerate() {
            bits |= u32::from(test(value)) << bit;
        }
        word = word << 32 | u64::from(bits);
    }
    word
}
