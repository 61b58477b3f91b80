//! ddpl's own kernels, and the host's twins of the structs that they take.

use bytemuck::{Pod, Zeroable};

use crate::error::Result;
use crate::train::gpu::{Gpu, Grid, Kernel};
use crate::train::model::Shape;
use crate::train::precision::Precision;

const SOURCE: &str = concat!(
    include_str!("kernels/common.cu"),
    include_str!("kernels/gather.cu"),
    include_str!("kernels/activation.cu"),
    include_str!("kernels/average.cu"),
    include_str!("kernels/norm.cu"),
    include_str!("kernels/dropout.cu"),
    include_str!("kernels/loss.cu"),
    include_str!("kernels/optimizer.cu"),
);

/// Values that a thread handles at once.
pub const PACK: usize = 8;
/// Threads.
pub const BLOCK: u32 = 256;
/// Enough blocks to fill any GPU. It is fixed because it decides the order of sums.
const MAX_BLOCKS: u32 = 1024;
/// Threads side by side on one pixel. A sum needs one thread of the block for each of their values.
const MAX_ACROSS: u32 = BLOCK / PACK as u32;

/// A GPU, with the kernels compiled for it in one precision.
pub struct Kernels<'a> {
    pub(super) gpu: &'a Gpu,
    pub precision: Precision,
    pub(super) gather: Kernel,
    pub(super) activate: Kernel,
    pub(super) activate_backward: Kernel,
    pub(super) collect_gradients: Kernel,
    pub(super) add: Kernel,
    pub(super) average: Kernel,
    pub(super) average_backward: Kernel,
    pub(super) norm_sums: Kernel,
    pub(super) norm_lines: Kernel,
    pub(super) normalise: Kernel,
    pub(super) norm_backward_sums: Kernel,
    pub(super) norm_backward_lines: Kernel,
    pub(super) normalise_backward: Kernel,
    pub(super) dropout: Kernel,
    pub(super) cross_entropy: Kernel,
    pub(super) squared_error: Kernel,
    pub(super) accumulate: Kernel,
    pub(super) square_sums: Kernel,
    pub(super) clip: Kernel,
    pub(super) find_overflow: Kernel,
    pub(super) rescale: Kernel,
    pub(super) narrow_weights: Kernel,
    pub(super) sgd: Kernel,
    pub(super) adamw: Kernel,
    pub(super) track: Kernel,
}

impl<'a> Kernels<'a> {
    pub fn compile(gpu: &'a Gpu, precision: Precision) -> Result<Self> {
        let stored = if precision.is_16_bit() { precision } else { Precision::F32 };
        let module = gpu.compile(SOURCE, &[stored.to_string().to_uppercase()])?;
        Ok(Self {
            gpu,
            precision,
            gather: module.kernel(c"gather")?,
            activate: module.kernel(c"activate")?,
            activate_backward: module.kernel(c"activate_backward")?,
            collect_gradients: module.kernel(c"collect_gradients")?,
            add: module.kernel(c"add")?,
            average: module.kernel(c"average")?,
            average_backward: module.kernel(c"average_backward")?,
            norm_sums: module.kernel(c"norm_sums")?,
            norm_lines: module.kernel(c"norm_lines")?,
            normalise: module.kernel(c"normalise")?,
            norm_backward_sums: module.kernel(c"norm_backward_sums")?,
            norm_backward_lines: module.kernel(c"norm_backward_lines")?,
            normalise_backward: module.kernel(c"normalise_backward")?,
            dropout: module.kernel(c"dropout")?,
            cross_entropy: module.kernel(c"cross_entropy")?,
            squared_error: module.kernel(c"squared_error")?,
            accumulate: module.kernel(c"accumulate")?,
            square_sums: module.kernel(c"square_sums")?,
            clip: module.kernel(c"clip")?,
            find_overflow: module.kernel(c"find_overflow")?,
            rescale: module.kernel(c"rescale")?,
            narrow_weights: module.kernel(c"narrow_weights")?,
            sgd: module.kernel(c"sgd")?,
            adamw: module.kernel(c"adamw")?,
            track: module.kernel(c"track")?,
        })
    }
}

/// At least that many threads, in a line.
pub fn threads(count: u32) -> Grid {
    Grid { blocks: [count.div_ceil(BLOCK), 1], threads: [BLOCK, 1] }
}

/// The layout that `share_sums` needs. Each row of blocks leaves one share.
pub fn summing(packs: u32, packs_per_pixel: u32) -> Grid {
    let across = packs_per_pixel.min(MAX_ACROSS);
    let (down, columns) = (BLOCK / across, packs_per_pixel.div_ceil(across));
    let lines = (packs / packs_per_pixel).div_ceil(down).min(MAX_BLOCKS.div_ceil(columns));
    Grid { blocks: [columns, lines], threads: [across, down] }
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
pub struct Norm {
    pub pixels: u32,
    pub packs_per_pixel: u32,
    pub shares: u32,
    pub relu: u32,
    pub epsilon: f32,
}
