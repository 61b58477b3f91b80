//! Bias, max pooling and ReLU: the end of a layer with weights, or a stage of its own.

use super::kernels::{self, BLOCK, Kernels, PACK, threads};
use super::layout::padded;
use super::tensor::Tensor;
use crate::error::{Error, Result};
use crate::train::gpu::{Grid, Memory};
use crate::train::model::Window;

/// A position in the window is kept in 16 bits.
const MAX_KERNEL: usize = 255;
/// Enough blocks to fill any GPU. It is fixed because it decides the order of the bias's sum.
const MAX_BLOCKS: u32 = 1024;
/// Threads side by side on one pixel. The kernel needs one thread of the block for each of their values.
const MAX_ACROSS: u32 = BLOCK / PACK as u32;

pub struct Activation {
    pub x: Tensor,
    y: Tensor,
    winners: Memory,
    geometry: kernels::Activation,
    backward_grid: Grid,
}

impl Activation {
    pub fn new(
        kernels: &Kernels,
        x: Tensor,
        y: Tensor,
        relu: bool,
        pool: Option<Window>,
    ) -> Result<Self> {
        let (kernel, stride) = pool.map_or((1, 1), |window| (window.kernel, window.stride));
        if kernel > MAX_KERNEL {
            return Err(Error::input(format_args!(
                "on a GPU the kernel of a maxpool layer is at most {MAX_KERNEL}, not {kernel}"
            ))
            .help("pool in two layers"));
        }
        let winners = pool.map_or(0, |_| y.packs() as usize * size_of::<[u16; PACK]>());
        let packs_per_pixel = (padded(x.shape).channels / PACK) as u32;
        let across = packs_per_pixel.min(MAX_ACROSS);
        let (down, columns) = (BLOCK / across, packs_per_pixel.div_ceil(across));
        let lines = (x.packs() / packs_per_pixel).div_ceil(down).min(MAX_BLOCKS.div_ceil(columns));
        Ok(Self {
            x,
            y,
            winners: kernels.gpu.device.allocate(winners)?,
            geometry: kernels::Activation {
                rows: x.rows as u32,
                input: [x.shape.height as u32, x.shape.width as u32],
                output: [y.shape.height as u32, y.shape.width as u32],
                packs_per_pixel,
                kernel: kernel as u32,
                stride: stride as u32,
                relu: relu.into(),
            },
            backward_grid: Grid { blocks: [columns, lines], threads: [across, down] },
        })
    }

    /// How many partial sums of the bias's gradient the backward pass leaves.
    pub fn shares(&self) -> u32 {
        self.backward_grid.blocks[1]
    }

    pub fn forward(&self, kernels: &Kernels, bias: Memory) -> Result<()> {
        kernels.activate.launch(
            kernels.gpu.main.stream,
            threads(self.y.packs()),
            &[
                &self.x.memory.at(),
                &bias.at(),
                &self.y.memory.at(),
                &self.winners.at(),
                &self.geometry,
            ],
        )
    }

    /// Does not read `x`, so `dx` may be its memory.
    pub fn backward(
        &self,
        kernels: &Kernels,
        dy: Memory,
        dx: Memory,
        bias_shares: Memory,
    ) -> Result<()> {
        kernels.activate_backward.launch(
            kernels.gpu.main.stream,
            self.backward_grid,
            &[
                &dy.at(),
                &self.y.memory.at(),
                &self.winners.at(),
                &dx.at(),
                &bias_shares.at(),
                &self.geometry,
            ],
        )
    }
}
