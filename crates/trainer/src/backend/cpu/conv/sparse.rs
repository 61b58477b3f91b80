//! A pooled convolution's gradients, from the outputs that have one.
//!
//! Max pooling passes a gradient to one pixel of each window, and ReLU zeroes many of those.
//! Listing the rest and skipping the zeros saves three quarters of the arithmetic or more.

use std::ops::Range;

use ddpl_shared::error::Result;
use pulp::Simd;
use rayon::prelude::*;

use super::matrices::Sums;
use super::tiling::{GROUP, Geometry, Line};
use crate::backend::cpu::buffer::{Buffer, PerThread};
use crate::backend::cpu::isa::{Isa, vectorised, with_simd};
use crate::backend::cpu::pointwise::add;
use crate::backend::cpu::pool::Pool;
use crate::model::{Shape, Window};

/// A list has at most this many terms, since it has one bit for each.
const WORD: usize = u64::BITS as usize;
/// Lines that the registers can sum at once: if they lie side by side, and if each needs an address.
const WIDE: usize = 6;
const NARROW: usize = 3;
const PATCH: usize = 0;
const FILTER: usize = 1;

pub struct Sparse {
    g: Geometry,
    pub pool: Pool,
    /// The input with its border of zeros.
    padded: Shape,
    /// Where each output's patch starts in that.
    patches: Vec<u32>,
    segments: Vec<Segment>,
    /// A copy with a line to spare, so that a whole line can be read at the last weight.
    weights: Buffer,
    /// A padded image and its gradient, each with a line to spare.
    scratch: PerThread,
}

/// Up to a line of values that lie side by side, both in a patch and in a filter.
struct Segment {
    starts: [usize; 2],
    length: usize,
}

/// Some of the gradients from `first` on, each the factor of a term.
struct List {
    bits: u64,
    first: usize,
    /// Where the sum goes.
    place: usize,
}

impl Sparse {
    pub fn new(g: Geometry, pool: Window) -> Result<Self> {
        let Geometry { input, output, window: Window { kernel, stride, padding }, .. } = g;
        let padded =
            Shape { height: input.height + 2 * padding, width: input.width + 2 * padding, ..input };
        let row = padded.width * input.channels;
        let run = kernel * input.channels;
        let patch = |at| stride * (at / output.width * row + at % output.width * input.channels);
        let segments = (0..kernel).flat_map(|down| {
            (0..run).step_by(GROUP).map(move |first| Segment {
                starts: [down * row + first, down * run + first],
                length: GROUP.min(run - first),
            })
        });
        let mut scratch = PerThread::default();
        scratch.grow(2 * (padded.size() + GROUP))?;
        Ok(Self {
            g,
            pool: Pool::new(pool, output),
            padded,
            patches: (0..output.pixels()).map(|at| patch(at) as u32).collect(),
            segments: segments.collect(),
            weights: Buffer::zeros(g.weights() + GROUP)?,
            scratch,
        })
    }

    /// Copies the weights, which change with each step. Call it before `input_gradient`.
    pub fn prepare(&mut self, weights: &[f32]) {
        self.weights[..weights.len()].copy_from_slice(weights);
    }

    /// Where each row of the input lies in a padded image.
    fn interior(&self) -> impl Iterator<Item = Range<usize>> {
        let padding = self.g.window.padding;
        let Shape { height, width, channels } = self.g.input;
        let starts = (padding..padding + height).map(move |row| row * self.padded.width + padding);
        starts.map(move |start| start * channels..(start + width) * channels)
    }

    /// Adds the share of some images to `sums`. A task takes `grain` groups of filters.
    pub fn add_gradients(
        &self,
        x: &[f32],
        dy: &[f32],
        winners: &[Vec<u32>],
        sums: &mut [f32],
        grain: usize,
    ) {
        let Geometry { input, output, .. } = self.g;
        let size = self.g.filter_size();
        let in_task = grain.saturating_mul(GROUP).min(output.channels);
        sums.par_chunks_mut(in_task * size).enumerate().for_each(|(task, sums)| {
            let padded = &mut self.scratch.mine()[..self.padded.size() + GROUP];
            for ((x, dy), winners) in
                x.chunks(input.size()).zip(dy.chunks(self.pool.size())).zip(winners)
            {
                let rows = x.chunks(input.width * input.channels);
                for (at, row) in self.interior().zip(rows) {
                    padded[at].copy_from_slice(row);
                }
                for first in (task * in_task..dy.len()).step_by(WORD * output.channels) {
                    self.add_windows(padded, &dy[first..], &winners[first..dy.len()], sums);
                }
            }
        });
    }

    /// Takes up to `WORD` windows. A filter's gradient is the weighted sum of the patches that won
    /// in its channel.
    fn add_windows(&self, from: &[f32], dy: &[f32], winners: &[u32], to: &mut [f32]) {
        let isa = self.g.isa;
        let channels = self.g.output.channels;
        let size = self.g.filter_size();
        let patches = &self.patches[..];
        let segments = &self.segments;
        let mut words = vec![0; to.len() / size];
        vectorised!(isa, {
            for (window, dy) in (0..WORD).zip(dy.chunks(channels)) {
                for (word, &dy) in words.iter_mut().zip(dy) {
                    *word |= u64::from(dy != 0.0) << window;
                }
            }
        });
        let list = |(first, bits)| List { bits, first, place: first * size };
        let lists = &Vec::from_iter(words.into_iter().enumerate().map(list));
        let term = move |first: usize, window: usize| {
            let at = first + window * channels;
            (dy[at], patches[winners[at] as usize])
        };
        WeightedSums::<_, PATCH> { segments, lists, term, from, to }.run(isa);
    }

    /// Takes one image. A patch's gradient is the weighted sum of the filters that won at its
    /// pixel.
    pub fn input_gradient(&self, dy: &[f32], winners: &[u32], adds: bool, dx: &mut [f32]) {
        let Geometry { isa, input, output: Shape { channels, .. }, .. } = self.g;
        let size = self.g.filter_size();
        let to = &mut self.scratch.mine()[self.padded.size() + GROUP..];
        to.fill(0.0);
        let mut lists = Vec::with_capacity(self.patches.len());
        for channel in (0..channels).step_by(WORD) {
            lists.clear();
            vectorised!(isa, {
                for (first, pixels) in (channel..).step_by(channels).zip(self.pool.windows()) {
                    let word = first..first + WORD.min(channels - channel);
                    let flowing = bits(&dy[word.clone()], |dy| dy != 0.0);
                    for pixel in pixels {
                        let bits =
                            flowing & bits(&winners[word.clone()], |winner| winner == pixel as u32);
                        lists.push(List { bits, first, place: self.patches[pixel] as usize });
                    }
                }
            });
            lists.retain(|list| list.bits != 0);
            let term =
                move |first: usize, filter: usize| (dy[first + filter], (filter * size) as u32);
            let segments = &self.segments;
            let from = &self.weights[channel * size..];
            WeightedSums::<_, FILTER> { segments, lists: &lists, term, from, to }.run(isa);
        }
        let rows = dx.chunks_mut(input.width * input.channels);
        for (at, row) in self.interior().zip(rows) {
            if adds { add(&to[at], row) } else { row.copy_from_slice(&to[at]) }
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

/// Adds the sum of each list to its place in `to`. The terms are patches and that place is a filter, or
/// the other way round.
struct WeightedSums<'a, F, const TERMS: usize> {
    segments: &'a [Segment],
    lists: &'a [List],
    /// From a list's `first` and one of its bits, to a factor and a place in `from`.
    term: F,
    from: &'a [f32],
    to: &'a mut [f32],
}

impl<F: Fn(usize, usize) -> (f32, u32), const TERMS: usize> WeightedSums<'_, F, TERMS> {
    fn run(mut self, isa: Isa) {
        // One part serves all lists while its values are in the first-level cache.
        with_simd!(isa, |simd: S| {
            while let Some(first) = self.segments.first() {
                let is_whole = |last: &Segment, side: usize| {
                    last.starts[side] + last.length == first.starts[side] + WIDE * GROUP
                };
                let last = self.segments.get(WIDE - 1);
                if last.is_some_and(|last| is_whole(last, PATCH) && is_whole(last, FILTER)) {
                    self.add::<S, WIDE>(simd)
                } else {
                    self.add::<S, NARROW>(simd)
                }
            }
        })
    }

    #[inline(always)]
    fn add<S: Simd, const N: usize>(&mut self, simd: S) {
        let segments;
        (segments, self.segments) = self.segments.split_at(N.min(self.segments.len()));
        let mut sources = [self.from; N];
        for (source, segment) in sources.iter_mut().zip(segments) {
            *source = &source[segment.starts[TERMS]..];
        }
        for &List { mut bits, first, place } in self.lists {
            let mut sums = Sums::<S, 1, N>::zeros(simd);
            let first_line = place + segments[0].starts[1 - TERMS];
            if N == WIDE {
                sums.load(self.to[first_line..].as_chunks().0, 1);
            }
            while bits != 0 {
                let (factor, start) = (self.term)(first, bits.trailing_zeros() as usize);
                let lines = |index: usize, count: usize| {
                    sources[index][start as usize..start as usize + count * GROUP].as_chunks().0
                };
                let line = |at| if N == WIDE { &lines(0, N)[at] } else { &lines(at, 1)[0] };
                sums.add(|_| factor, line);
                bits &= bits - 1;
            }
            if N == WIDE {
                sums.store(self.to[first_line..].as_chunks_mut().0, 1);
                continue;
            }
            let mut lines = [Line::default(); N];
            sums.store(&mut lines, 1);
            for (line, segment) in lines.iter().zip(segments) {
                let to = &mut self.to[place + segment.starts[1 - TERMS]..];
                match segment.length {
                    GROUP => add(line, &mut to[..GROUP]),
                    length => add(line, &mut to[..length]),
                }
            }
        }
    }
}
