//! Bias, max pooling and ReLU: the end of a layer with weights, or a stage of its own.

use ddpl_shared::error::{Error, Result};

use super::kernels::{self, Kernels, PACK, summing, threads};
use super::tensor::GpuTensor;
use crate::gpu::{Grid, Memory};
use crate::model::Window;

/// A position in the window is kept in 16 bits.
const MAX_KERNEL: usize = 255;

pub struct ActivationStage {
    pub x: GpuTensor,
    y: GpuTensor,
    winners: Memory,
    geometry: kernels::Activation,
    backward_grid: Grid,
}

pub fn geometry(
    x: GpuTensor,
    y: GpuTensor,
    relu: bool,
    pool: Option<Window>,
) -> kernels::Activation {
    let Window { kernel, stride, padding } =
        pool.unwrap_or(Window { kernel: 1, stride: 1, padding: 0 });
    kernels::Activation {
        rows: x.rows as u32,
        input: x.sides(),
        output: y.sides(),
        packs_per_pixel: x.packs_per_pixel(),
        kernel: kernel as u32,
        stride: stride as u32,
        padding: padding as u32,
        relu: relu.into(),
    }
}

impl ActivationStage {
    pub fn new(
        kernels: &Kernels,
        x: GpuTensor,
        y: GpuTensor,
        relu: bool,
        pool: Option<Window>,
    ) -> Result<Self> {
        let kernel = pool.map_or(1, |window| window.kernel);
        if kernel > MAX_KERNEL {
            return Err(Error::input(format_args!(
                "on a GPU the kernel of a maxpool layer is at most {MAX_KERNEL}, not {kernel}"
            ))
            .help("pool in two layers"));
        }
        let winners = pool.map_or(0, |_| y.packs() as usize * size_of::<[u16; PACK]>());
        Ok(Self {
            x,
            y,
            winners: kernels.gpu.device.allocate(winners)?,
            geometry: geometry(x, y, relu, pool),
            backward_grid: summing(x.packs(), x.packs_per_pixel()),
        })
    }

    pub fn changes_gradients(&self) -> bool {
        self.geometry.relu != 0 || self.winners.bytes > 0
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

    /// Does not read `x`, so `dx` may be its memory. Without pooling it may also be `dy`, or empty.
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
