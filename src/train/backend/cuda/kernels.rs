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
    include_str!("kernels/dropout.cu"),
    include_str!("kernels/loss.cu"),
    include_str!("kernels/optimizer.cu"),
);

/// Values that a thread handles at once.
pub const PACK: usize = 8;
/// Threads.
pub const BLOCK: u32 = 256;

/// A GPU, with the kernels compiled for it in one precision.
pub struct Kernels<'a> {
    pub(super) gpu: &'a Gpu,
    pub precision: Precision,
    pub(super) gather: Kernel,
    pub(super) activate: Kernel,
    pub(super) activate_backward: Kernel,
    pub(super) collect_gradients: Kernel,
    pub(super) dropout: Kernel,
    pub(super) cross_entropy: Kernel,
    pub(super) find_overflow: Kernel,
    pub(super) rescale: Kernel,
    pub(super) narrow_weights: Kernel,
    pub(super) sgd: Kernel,
    pub(super) adamw: Kernel,
}

impl<'a> Kernels<'a> {
    pub fn compile(gpu: &'a Gpu, precision: Precision) -> Result<Self> {
        let module = gpu.compile(SOURCE, &[precision.to_string().to_uppercase()])?;
        Ok(Self {
            gpu,
            precision,
            gather: module.kernel(c"gather")?,
            activate: module.kernel(c"activate")?,
            activate_backward: module.kernel(c"activate_backward")?,
            collect_gradients: module.kernel(c"collect_gradients")?,
            dropout: module.kernel(c"dropout")?,
            cross_entropy: module.kernel(c"cross_entropy")?,
            find_overflow: module.kernel(c"find_overflow")?,
            rescale: module.kernel(c"rescale")?,
            narrow_weights: module.kernel(c"narrow_weights")?,
            sgd: module.kernel(c"sgd")?,
            adamw: module.kernel(c"adamw")?,
        })
    }
}

/// At least that many threads, in a line.
pub fn threads(count: u32) -> Grid {
    Grid { blocks: [count.div_ceil(BLOCK), 1], threads: [BLOCK, 1] }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub number: u64,
    pub dropout_stream: u64,
    pub loss_weight: f32,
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
    pub unused: u32,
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
    pub relu: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowTotals {
    pub loss: f64,
    pub correct: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sgd {
    pub lr: f32,
    pub momentum: f32,
    pub weight_decay: f32,
    pub nesterov: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AdamW {
    pub lr: f32,
    pub decay: f32,
    pub eps: f32,
    pub rates: [f32; 2],
    pub logs: [f32; 2],
}
