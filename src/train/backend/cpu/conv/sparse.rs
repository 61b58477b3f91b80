//! A pooled convolution's gradients, from the outputs that have one.
//!
//! Max pooling passes a gradient to one pixel of each window, and ReLU zeroes many of those.
//! Listing the rest and skipping the zeros saves three quarters of the arithmetic or more.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Geometry, Image, Method};
use crate::error::Result;
use crate::train::backend::cpu::buffer::{Buffer, PerThread, zeros};
use crate::train::backend::cpu::product::{Term, add_sparse};
use crate::train::model::Window;

/// Whether pooling thins the gradient, and a row of a patch is a few whole vectors. Windows must
/// not overlap, so that a pixel wins at most once for each channel.
pub fn suits(g: &Geometry, pool: Window) -> bool {
    let (run, lanes) = (g.window.kernel * g.input.channels, g.isa.lanes());
    pool.stride >= pool.kernel.max(2) && run.is_multiple_of(lanes) && run >= 3 * lanes
}

pub struct Sparse(PerThread<Scratch>);

struct Scratch {
    /// Equally long lists, one after the other, of which `lengths` entries are in use.
    terms: Vec<Term>,
    lengths: Vec<usize>,
    padded_dx: Buffer,
}

impl Sparse {
    pub fn new(g: &Geometry) -> Result<Self> {
        let scratch = || {
            Ok(Scratch {
                terms: zeros(g.convolved.pixels() * (g.output.channels + 1))?,
                lengths: zeros(g.convolved.pixels().max(g.width))?,
                padded_dx: Buffer::zeros(g.padded.size())?,
            })
        };
        PerThread::new(scratch).map(Self)
    }
}

impl Method for Sparse {
    fn add_weight_sums(
        &self,
        g: &Geometry,
        image: Image,
        channels: Range<usize>,
        sums: &mut [f32],
    ) {
        g.isa.dispatch(WeightSums { g, image, channels, sums, scratch: &mut self.0.mine() });
    }

    fn sum_strides(&self, g: &Geometry) -> (usize, usize) {
        (g.patch_size(), 1)
    }

    fn input_gradient(&self, g: &Geometry, image: Image, weights: &[f32], dx: &mut [f32]) {
        let scratch = &mut *self.0.mine();
        g.isa.dispatch(InputGradient { g, image, weights, scratch });
        let rows = dx.chunks_exact_mut(g.input.width * g.input.channels);
        g.interior().zip(rows).for_each(|(at, row)| row.copy_from_slice(&scratch.padded_dx[at]));
    }
}

/// For each channel: its filter's gradient is the weighted sum of the patches that won.
struct WeightSums<'a> {
    g: &'a Geometry,
    image: Image<'a>,
    channels: Range<usize>,
    sums: &'a mut [f32],
    scratch: &'a mut Scratch,
}

impl WithSimd for WeightSums<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { g, image, channels, sums, scratch: Scratch { terms, lengths, .. } } = self;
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
        let (run, image_row) =
            (g.window.kernel * g.input.channels, g.padded.width * g.input.channels);
        let lists = terms.chunks_exact(capacity).zip(lengths.iter());
        for (filter, (terms, &length)) in
            sums.chunks_exact_mut(g.patch_size()).zip(lists).take(channels.len())
        {
            for (row, sums) in filter.chunks_exact_mut(run).enumerate() {
                add_sparse(simd, &terms[..length], &image.padded_input[row * image_row..], sums);
            }
        }
    }
}

/// For each pixel: its patch gets the weighted sum of the filters that won there.
struct InputGradient<'a> {
    g: &'a Geometry,
    image: Image<'a>,
    weights: &'a [f32],
    scratch: &'a mut Scratch,
}

impl WithSimd for InputGradient<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { g, image, weights, scratch: Scratch { terms, lengths, padded_dx } } = self;
        let (channels, patch_size) = (g.output.channels, g.patch_size());
        let capacity = channels + 1;
        lengths.fill(0);
        for (dy, winners) in
            image.dy.chunks_exact(channels).zip(image.winners.chunks_exact(channels))
        {
            for (channel, (&weight, &pixel)) in dy.iter().zip(winners).enumerate() {
                let length = &mut lengths[pixel as usize];
                terms[pixel as usize * capacity + *length] =
                    Term { offset: (channel * patch_size) as u32, weight };
                *length += usize::from(weight != 0.0);
            }
        }
        padded_dx.fill(0.0);
        let (run, image_row) =
            (g.window.kernel * g.input.channels, g.padded.width * g.input.channels);
        // One row of the filters at a time, so that it stays in the first-level cache.
        for row in 0..g.window.kernel {
            let (weights, dx) = (&weights[row * run..], &mut padded_dx[row * image_row..]);
            for ((&patch, terms), &length) in
                g.patches.as_slice().iter().zip(terms.chunks_exact(capacity)).zip(lengths.iter())
            {
                add_sparse(simd, &terms[..length], weights, &mut dx[patch..patch + run]);
            }
        }
    }
}
