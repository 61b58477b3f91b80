//! Convolution, fused with the ReLU and max pooling that follow it. Each image passes through
//! all three while it is in the cache. It also serves channels that `tiled` does not take.

mod dense;
mod sparse;
mod winograd;

use std::ops::Range;

use rayon::prelude::*;

use self::winograd::FusedWinograd;
use super::buffer::{Buffer, PerThread, zeros};
use super::isa::{Isa, vectorised};
use super::panels::Panels;
use super::pointwise::{add, relu, relu_backward};
use super::pool::Pool;
use super::product::{Offsets, panel_width};
use super::{Backward, CpuStage, Forward};
use crate::error::Result;
use crate::partition::partition_range;
use crate::train::model::{Shape, Window};

/// The weight gradient is cut into about this many tasks whatever the threads and vectors at
/// hand, so that its rounding depends on neither.
const GRADIENT_TASKS: usize = 32;

pub struct Conv {
    geometry: ConvGeometry,
    relu: bool,
    /// Zeros, for a layer that has no bias.
    no_bias: Vec<f32>,
    filters: Filters,
    /// The batch with its border of zeros, kept for the backward pass.
    padded_inputs: Buffer,
    winners: Vec<u32>,
    /// One image before pooling.
    unpooled: PerThread<Buffer>,
    method: Box<dyn Method>,
    /// `[slice of the batch][panel of channels]`, each the weight sums and then the bias sums.
    partial_sums: Buffer,
    slices: usize,
}

/// The weights, as the forward pass wants them.
enum Filters {
    Transposed(Panels),
    Winograd(FusedWinograd),
}

struct ConvGeometry {
    isa: Isa,
    window: Window,
    input: Shape,
    padded: Shape,
    /// Before pooling, and after.
    convolved: Shape,
    output: Shape,
    pool: Option<Pool>,
    /// In a padded image: where each patch starts, and each of its values from there.
    patches: Offsets,
    taps: Offsets,
    /// Output channels in a panel.
    width: usize,
}

/// What the backward pass knows of one image.
#[derive(Clone, Copy)]
struct Image<'a> {
    padded_input: &'a [f32],
    dy: &'a [f32],
    /// Empty without pooling.
    winners: &'a [u32],
}

/// A way to compute the two gradients.
trait Method: Send + Sync {
    /// Adds to the weight sums of one panel of output channels.
    fn add_weight_sums(
        &self,
        geometry: &ConvGeometry,
        image: Image,
        channels: Range<usize>,
        sums: &mut [f32],
    );

    /// How far apart those sums are: from channel to channel, and from tap to tap.
    fn sum_strides(&self, geometry: &ConvGeometry) -> (usize, usize);

    /// Called once a step, before `input_gradient`.
    fn prepare(&mut self, geometry: &ConvGeometry, weights: &[f32]);

    fn input_gradient(&self, geometry: &ConvGeometry, image: Image, dx: &mut [f32]);
}

impl ConvGeometry {
    fn patch_size(&self) -> usize {
        self.taps.as_slice().len()
    }

    /// Values in one row of a patch. They lie side by side in an image.
    #[inline(always)]
    fn patch_row(&self) -> usize {
        self.window.kernel * self.input.channels
    }

    #[inline(always)]
    fn padded_row(&self) -> usize {
        self.padded.width * self.input.channels
    }

    /// Where each row of the input lies in a padded image.
    fn interior(&self) -> impl Iterator<Item = Range<usize>> {
        let (padding, Shape { height, width, channels }) = (self.window.padding, self.input);
        let starts = (padding..padding + height)
            .map(move |row| (row * self.padded.width + padding) * channels);
        starts.map(move |start| start..start + width * channels)
    }
}

/// The offsets of a window's positions in `image`, and of the values under it.
fn patch_offsets(
    image: Shape,
    kernel: usize,
    stride: usize,
    positions: Shape,
) -> (Offsets, Offsets) {
    let row = image.width * image.channels;
    (
        Offsets::grid(positions.height, stride * row, positions.width, stride * image.channels),
        Offsets::grid(kernel, row, kernel * image.channels, 1),
    )
}

impl Conv {
    pub fn new(
        isa: Isa,
        input: Shape,
        channels: usize,
        window: Window,
        relu: bool,
        pool: Option<Window>,
        capacity: usize,
    ) -> Result<Self> {
        let padded = Shape {
            height: input.height + 2 * window.padding,
            width: input.width + 2 * window.padding,
            ..input
        };
        let convolved = window.slide(input, channels);
        let output = pool.map_or(convolved, |pool| pool.slide(convolved, channels));
        let (patches, taps) = patch_offsets(padded, window.kernel, window.stride, convolved);
        let width = panel_width(isa);
        let geometry = ConvGeometry {
            isa,
            window,
            input,
            padded,
            convolved,
            output,
            pool: pool.map(|pool| Pool::new(pool, convolved)),
            patches,
            taps,
            width,
        };
        let panels = channels.div_ceil(width);
        let slices = GRADIENT_TASKS.div_ceil(channels.div_ceil(16));
        Ok(Self {
            relu,
            no_bias: zeros(channels)?,
            filters: if winograd::suits(&geometry) {
                Filters::Winograd(FusedWinograd::new(&geometry)?)
            } else {
                Filters::Transposed(Panels::new(isa, geometry.patch_size(), channels)?)
            },
            padded_inputs: Buffer::zeros(capacity * padded.size())?,
            winners: zeros(if geometry.pool.is_some() { capacity * output.size() } else { 0 })?,
            unpooled: PerThread::new(|| Buffer::zeros(convolved.size()))?,
            method: if sparse::suits(&geometry) {
                Box::new(sparse::Sparse::new(&geometry)?)
            } else {
                Box::new(dense::Dense::new(&geometry)?)
            },
            partial_sums: Buffer::zeros(slices * panels * (geometry.patch_size() + 1) * width)?,
            slices,
            geometry,
        })
    }
}

impl CpuStage for Conv {
    fn forward(&mut self, Forward { parameters, x, y, .. }: Forward) {
        let g = &self.geometry;
        let (weights, bias) = parameters.split_at(g.patch_size() * g.output.channels);
        let bias = if bias.is_empty() { &self.no_bias } else { bias };
        match &mut self.filters {
            Filters::Transposed(panels) => panels.pack_transposed(weights),
            Filters::Winograd(winograd) => winograd.prepare(g, weights),
        }
        let convolve = |x: &[f32], padded: &mut [f32], out: &mut [f32]| {
            g.interior()
                .zip(x.chunks_exact(g.input.width * g.input.channels))
                .for_each(|(at, row)| padded[at].copy_from_slice(row));
            match &self.filters {
                Filters::Transposed(panels) => {
                    panels.multiply(padded, g.patches.all(), g.taps.all(), Some(bias), out)
                }
                Filters::Winograd(winograd) => winograd.convolve(g, padded, bias, out),
            }
        };
        let activate = |y: &mut [f32]| {
            if self.relu {
                vectorised!(g.isa, relu(y));
            }
        };
        let images = (
            x.par_chunks(g.input.size()),
            self.padded_inputs.par_chunks_mut(g.padded.size()),
            y.par_chunks_mut(g.output.size()),
        )
            .into_par_iter();
        match &g.pool {
            Some(pool) => images.zip(self.winners.par_chunks_mut(g.output.size())).for_each(
                |((x, padded, y), winners)| {
                    let unpooled = &mut **self.unpooled.mine();
                    convolve(x, padded, unpooled);
                    vectorised!(g.isa, pool.forward(unpooled, y, winners));
                    activate(y);
                },
            ),
            None => images.for_each(|(x, padded, y)| {
                convolve(x, padded, y);
                activate(y);
            }),
        }
    }

    fn backward(&mut self, Backward { parameters, y, dy, dx, gradients, .. }: Backward) {
        let g = &self.geometry;
        let (size, channels, patch_size) = (g.output.size(), g.output.channels, g.patch_size());
        if self.relu {
            dy.par_chunks_mut(size)
                .zip(y.par_chunks(size))
                .for_each(|(dy, y)| vectorised!(g.isa, relu_backward(y, dy)));
        }
        let image = |index: usize| Image {
            padded_input: &self.padded_inputs[index * g.padded.size()..][..g.padded.size()],
            dy: &dy[index * size..][..size],
            winners: self.winners.get(index * size..(index + 1) * size).unwrap_or_default(),
        };

        let (samples, panels, task_size) =
            (dy.len() / size, channels.div_ceil(g.width), (patch_size + 1) * g.width);
        let slices = self.slices.min(samples);
        let sums = &mut self.partial_sums[..slices * panels * task_size];
        sums.par_chunks_mut(task_size).enumerate().for_each(|(task, sums)| {
            let first = task % panels * g.width;
            let panel = first..channels.min(first + g.width);
            sums.fill(0.0);
            let (weight_sums, bias_sums) = sums.split_at_mut(patch_size * g.width);
            for image in partition_range(samples, task / panels, slices).map(image) {
                self.method.add_weight_sums(g, image, panel.clone(), weight_sums);
                vectorised!(g.isa, add_bias_sums(image.dy, channels, panel.clone(), bias_sums));
            }
        });
        let (total, others) = sums.split_at_mut(panels * task_size);
        total.par_chunks_mut(task_size).enumerate().for_each(|(panel, total)| {
            for slice in others.chunks_exact(panels * task_size) {
                vectorised!(g.isa, add(&slice[panel * task_size..], total));
            }
        });
        let (channel_stride, tap_stride) = self.method.sum_strides(g);
        let (weight_gradients, bias_gradients) = gradients.split_at_mut(patch_size * channels);
        for (channel, filter) in weight_gradients.chunks_exact_mut(patch_size).enumerate() {
            let (sums, column) = (&total[channel / g.width * task_size..], channel % g.width);
            filter
                .iter_mut()
                .zip(sums[column * channel_stride..].iter().step_by(tap_stride))
                .for_each(|(to, &sum)| *to = sum);
            if let Some(bias) = bias_gradients.get_mut(channel) {
                *bias = sums[patch_size * g.width + column];
            }
        }

        if let Some(dx) = dx {
            self.method.prepare(g, parameters);
            let images = dx.par_chunks_mut(g.input.size()).enumerate();
            images.for_each(|(index, dx)| self.method.input_gradient(g, image(index), dx));
        }
    }
}

#[inline(always)]
fn add_bias_sums(dy: &[f32], channels: usize, panel: Range<usize>, sums: &mut [f32]) {
    for (first, sums) in panel.clone().step_by(16).zip(sums.as_chunks_mut::<16>().0) {
        if first + 16 <= panel.end {
            // A fixed length keeps the sums in registers.
            let mut local = [0.0; 16];
            dy.chunks_exact(channels).for_each(|pixel| add(&pixel[first..first + 16], &mut local));
            add(&local, sums);
        } else {
            dy.chunks_exact(channels).for_each(|pixel| add(&pixel[first..panel.end], sums));
        }
    }
}
