//! ddpl's own kernels, and the host's twins of the structs that they take.

use bytemuck::{Pod, Zeroable};
use ddpl_shared::error::Result;

use crate::config::Precision;
use crate::data::Draws;
use crate::gpu::{Gpu, Grid, Kernel};
use crate::model::Shape;

const SOURCE: &str = concat!(
    include_str!("kernels/common.cu"),
    include_str!("kernels/sums.cu"),
    include_str!("kernels/gather.cu"),
    include_str!("kernels/activation.cu"),
    include_str!("kernels/average.cu"),
    include_str!("kernels/residual.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/dropout.cu"),
    include_str!("kernels/loss.cu"),
    include_str!("kernels/gradients.cu"),
    include_str!("kernels/optimizer.cu"),
);

/// Values that a thread handles at once.
pub const PACK: usize = 8;
/// A block has this many threads.
pub const BLOCK: u32 = 256;

/// It does not depend on the GPU, because it decides the order of sums.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// Threads side by side on one pixel. A sum needs one thread of the block for each of their values.
    pub most_across: u32,
    pub pixels_a_thread: u32,
    pub most_blocks: u32,
}

macro_rules! kernels {
    ($($name:ident),*) => {
        /// A GPU, with the kernels compiled for it in one precision.
        pub struct Kernels<'a> {
            pub(super) gpu: &'a Gpu,
            pub precision: Precision,
            $(pub(super) $name: Kernel,)*
        }

        impl<'a> Kernels<'a> {
            pub fn compile(gpu: &'a Gpu, precision: Precision) -> Result<Self> {
                let stored = if precision.is_16_bit() { precision } else { Precision::F32 };
                let module = gpu.compile(SOURCE, &[stored.to_string().to_uppercase()])?;
                Ok(Self { gpu, precision, $($name: module.kernel(stringify!($name))?,)* })
            }
        }
    };
}

kernels! {
    gather, activate, activate_backward, sum_bias_shares, add, join_parts, average, average_backward,
    norm_statistics, normalise, norm_backward_sums, normalise_backward, dropout, cross_entropy, squared_error,
    collect_gradients, decompress_gradients, square_sums, clip, find_overflow, rescale, narrow_weights, sgd, adamw, track
}

/// At least that many threads, in a line.
pub fn threads(count: u32) -> Grid {
    Grid { blocks: [count.div_ceil(BLOCK), 1], threads: [BLOCK, 1] }
}

/// The layout for `EACH_PIXEL`, with so many pixels for each thread unless that takes too many blocks.
pub fn over_pixels(pixels: u32, packs_per_pixel: u32, tiling: Tiling) -> Grid {
    let across = packs_per_pixel.min(tiling.most_across);
    let down = BLOCK / across;
    let columns = packs_per_pixel.div_ceil(across);
    let lines =
        pixels.div_ceil(down * tiling.pixels_a_thread).min(tiling.most_blocks.div_ceil(columns));
    Grid { blocks: [columns, lines], threads: [across, down] }
}

/// Lays out a sum whose shares a later kernel adds up. Each row of blocks leaves one.
pub fn summing(packs: u32, packs_per_pixel: u32) -> Grid {
    let tiling = Tiling { most_across: BLOCK / PACK as u32, pixels_a_thread: 1, most_blocks: 1024 };
    over_pixels(packs / packs_per_pixel, packs_per_pixel, tiling)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub number: u64,
    pub dropout_stream: u64,
    pub loss_weight: f32,
    pub lr: f32,
    pub smoothing: f32,
    pub samples: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub index: u32,
    pub label: u32,
    pub draws: Draws,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Images {
    pub sides: [u32; 2],
    pub colours: u32,
    pub is_float: u32,
    pub is_whole_split: u32,
    pub is_augmented: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pixels: u32,
    channels: u32,
}

impl From<Shape> for Extent {
    fn from(shape: Shape) -> Self {
        Self { pixels: shape.pixels() as u32, channels: shape.channels as u32 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scaler {
    pub skipped: u64,
    pub scale: f32,
    pub good_steps: u32,
    pub has_overflowed: u32,
    pub factor: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activation {
    pub rows: u32,
    pub input: [u32; 2],
    pub output: [u32; 2],
    pub packs_per_pixel: u32,
    pub kernel: u32,
    pub stride: u32,
    pub padding: u32,
    pub relu: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowTotals {
    pub loss: f64,
    pub correct: u64,
    pub top5: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sgd {
    pub momentum: f32,
    pub weight_decay: f32,
    pub nesterov: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AdamW {
    pub weight_decay: f32,
    pub eps: f32,
    pub rates: [f32; 2],
    pub logs: [f32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Average {
    pub input: [u32; 2],
    pub output: [u32; 2],
    pub kernel: [u32; 2],
    pub stride: u32,
    pub packs_per_pixel: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Parts {
    pub sides: [u32; 2],
    pub packs_per_pixel: u32,
    pub stride: u32,
}
