//! Batch norm.

use super::feed::Current;
use super::kernels::{self, BLOCK, Kernels, PACK, summing, threads};
use super::layout::Placed;
use super::parameters::Parameters;
use super::tensor::Tensor;
use crate::error::Result;
use crate::train::gpu::{Argument, Grid, Kernel, Memory};
use crate::train::model::NORM_EPSILON;

/// The values of `Line` in the kernels.
const LINES: usize = 5;

pub struct Norm {
    x: Tensor,
    y: Memory,
    skip: Memory,
    geometry: kernels::Norm,
    summing: Grid,
    shares: Memory,
    lines: Memory,
    weights: Memory,
    biases: Memory,
    gradients: Memory,
    running: Memory,
    observed: Memory,
    step: Memory,
}

impl Norm {
    pub fn new(
        kernels: &Kernels,
        stage: &Placed,
        parameters: &Parameters,
        [x, y]: [Tensor; 2],
        (skip, relu): (Memory, bool),
        current: Current,
    ) -> Result<Self> {
        let (packs_per_pixel, device) = (x.packs_per_pixel(), kernels.gpu.device);
        let (summing, line) = (
            summing(x.packs(), packs_per_pixel),
            packs_per_pixel as usize * size_of::<[f32; PACK]>(),
        );
        let floats = |memory: Memory, range| memory.elements(range, size_of::<f32>());
        let (pixels, shares) = (x.shape.pixels() as u32, summing.blocks[1]);
        Ok(Self {
            x,
            y: y.memory,
            skip,
            geometry: kernels::Norm {
                pixels,
                packs_per_pixel,
                shares,
                relu: relu.into(),
                epsilon: NORM_EPSILON,
            },
            summing,
            shares: device.allocate(2 * shares as usize * line)?,
            lines: device.allocate(LINES * line)?,
            weights: floats(parameters.master, &stage.weights),
            biases: floats(parameters.master, &stage.biases),
            gradients: floats(parameters.gradients, &(stage.weights.start..stage.biases.end)),
            running: floats(parameters.running, &stage.statistics),
            observed: floats(parameters.observed, &stage.statistics),
            step: current.step,
        })
    }

    /// Each of these kernels takes its buffers, the step and the geometry. One that has a thread for
    /// each pack takes their number too.
    fn launch(
        &self,
        kernels: &Kernels,
        kernel: Kernel,
        grid: Option<Grid>,
        buffers: &[Memory],
    ) -> Result<()> {
        let (packs, addresses) =
            (self.x.packs(), buffers.iter().chain([&self.step]).map(|it| it.at()));
        let addresses = Vec::from_iter(addresses);
        let mut arguments = Vec::from_iter(addresses.iter().map(|it| it as &dyn Argument));
        arguments.push(&self.geometry);
        arguments.extend(grid.is_none().then_some(&packs as &dyn Argument));
        kernel.launch(kernels.gpu.main.stream, grid.unwrap_or(threads(packs)), &arguments)
    }

    fn block_for_each_pack(&self) -> Option<Grid> {
        Some(threads(self.geometry.packs_per_pixel * BLOCK))
    }

    pub fn forward(&self, kernels: &Kernels, is_training: bool) -> Result<()> {
        let Self { x: Tensor { memory: x, .. }, lines, .. } = *self;
        let shares = if is_training { self.shares } else { Memory::NONE };
        if is_training {
            self.launch(kernels, kernels.norm_sums, Some(self.summing), &[x, shares])?;
        }
        let buffers = [x, shares, self.weights, self.running, self.observed, lines];
        self.launch(kernels, kernels.norm_lines, self.block_for_each_pack(), &buffers)?;
        self.launch(kernels, kernels.normalise, None, &[x, self.skip, lines, self.biases, self.y])
    }

    /// Leaves the skip's gradient in `dy`, unless that is `dx` too.
    pub fn backward(&self, kernels: &Kernels, dy: Memory, dx: Memory) -> Result<()> {
        let Self { x: Tensor { memory: x, .. }, y, lines, shares, gradients, .. } = *self;
        self.launch(
            kernels,
            kernels.norm_backward_sums,
            Some(self.summing),
            &[x, y, dy, lines, shares],
        )?;
        self.launch(
            kernels,
            kernels.norm_backward_lines,
            self.block_for_each_pack(),
            &[shares, lines, gradients],
        )?;
        self.launch(kernels, kernels.normalise_backward, None, &[x, dy, lines, dx])
    }
}
