//! Batch norm, with the pooling, ReLUs and residual sum that are [fused](FusedNorm) with it.

use ddpl_shared::error::Result;

use super::activation::geometry;
use super::gradient::Gradient;
use super::kernels::{self, Kernels, PACK, Tiling, over_pixels};
use super::layout::StageLayout;
use super::parameters::Parameters;
use super::tensor::GpuTensor;
use crate::gpu::{Grid, Memory};
use crate::model::{FusedNorm, NORM_EPSILON};

/// The values of `Line` in the kernels.
const LINES: usize = 6;
/// Sums for each channel in the backward pass, which has the most.
const SUMS: usize = 3;

/// Narrow columns and few blocks, since one block of each column adds up its shares.
const SUMMING: Tiling = Tiling { most_across: 8, pixels_a_thread: 2, most_blocks: 256 };
/// A thread that pools has few loads in flight, so it takes more of them to keep the memory busy.
const POOLING: Tiling = Tiling { pixels_a_thread: 1, most_blocks: 1024, ..SUMMING };
const MAPPING: Tiling = Tiling { most_across: 32, pixels_a_thread: 2, most_blocks: 65535 };

/// What belongs to one batch norm layer. All of it is empty for one that is not there.
#[derive(Clone, Copy, Default)]
pub struct NormLayer {
    x: Memory,
    /// This may be the memory of `x`, if nothing else reads that on the way back.
    dx: Memory,
    /// Weights, then biases.
    parameters: Memory,
    gradients: Memory,
    running: Memory,
    observed: Memory,
    lines: Memory,
}

pub struct NormStage {
    own: NormLayer,
    /// The norm that ends the block's shortcut, if this stage does its work too.
    of_skip: NormLayer,
    /// What is added, or else what `of_skip` takes.
    skip: Memory,
    y: GpuTensor,
    dy: Gradient,
    /// The winning values and their positions.
    pooled: Option<[Memory; 2]>,
    masks: Memory,
    geometry: kernels::Activation,
    shares: Memory,
    arrivals: Memory,
    step: Memory,
    statistics_grid: Grid,
    input_grid: Grid,
}

impl NormLayer {
    pub fn new(
        kernels: &Kernels,
        stage: &StageLayout,
        parameters: &Parameters,
        x: Memory,
        dx: Memory,
    ) -> Result<Self> {
        let floats = |memory: Memory, range| memory.elements(range, size_of::<f32>());
        let both = stage.weights.start..stage.biases.end;
        Ok(Self {
            x,
            dx,
            parameters: floats(parameters.master, &both),
            gradients: parameters.gradients.of(&both),
            running: floats(parameters.running, &stage.statistics),
            observed: floats(parameters.observed, &stage.statistics),
            lines: kernels.gpu.device.allocate(LINES * stage.weights.len() * size_of::<f32>())?,
        })
    }
}

fn grid(tensor: GpuTensor, tiling: Tiling) -> Grid {
    over_pixels(tensor.pixels(), tensor.packs_per_pixel(), tiling)
}

impl NormStage {
    pub fn new(
        kernels: &Kernels,
        fused: FusedNorm,
        [own, of_skip]: [NormLayer; 2],
        [x, y]: [GpuTensor; 2],
        skip: Memory,
        dy: Gradient,
        step: Memory,
    ) -> Result<Self> {
        let device = kernels.gpu.device;
        let packs = y.packs() as usize;
        let statistics_grid = grid(y, if fused.pool.is_some() { POOLING } else { SUMMING });
        let [columns, lines] = statistics_grid.blocks.map(|count| count as usize);
        let arrivals = device.allocate(columns * size_of::<u32>())?;
        kernels.gpu.main.stream.zero(arrivals)?;
        Ok(Self {
            own,
            of_skip,
            skip: if of_skip.x.bytes > 0 { of_skip.x } else { skip },
            y,
            dy,
            pooled: match fused.pool {
                Some(_) => Some([y.twin(kernels)?, device.allocate(packs * PACK)?]),
                None => None,
            },
            masks: device.allocate(if fused.outer_relu { packs } else { 0 })?,
            geometry: geometry(x, y, fused.inner_relu, fused.pool),
            shares: device
                .allocate(SUMS * lines * y.packs_per_pixel() as usize * size_of::<[f32; PACK]>())?,
            arrivals,
            step,
            statistics_grid,
            input_grid: grid(x, MAPPING),
        })
    }

    /// What is normalised.
    fn values(&self) -> Memory {
        self.pooled.map_or(self.own.x, |[values, _]| values)
    }

    pub fn forward(&self, kernels: &Kernels, is_training: bool) -> Result<()> {
        let stream = kernels.gpu.main.stream;
        let [pooled, winners] = self.pooled.unwrap_or_default();
        for layer in [self.of_skip, self.own].iter().filter(|layer| layer.x.bytes > 0) {
            kernels.norm_statistics.launch(
                stream,
                self.statistics_grid,
                &[
                    &layer.x.at(),
                    &pooled.at(),
                    &winners.at(),
                    &layer.parameters.at(),
                    &layer.running.at(),
                    &if is_training { layer.observed } else { Memory::NONE }.at(),
                    &layer.lines.at(),
                    &self.shares.at(),
                    &self.arrivals.at(),
                    &self.step.at(),
                    &self.geometry,
                    &NORM_EPSILON,
                ],
            )?;
        }
        kernels.normalise.launch(
            stream,
            grid(self.y, MAPPING),
            &[
                &self.values().at(),
                &self.own.lines.at(),
                &self.skip.at(),
                &self.of_skip.lines.at(),
                &self.y.memory.at(),
                &self.masks.at(),
                &self.step.at(),
                &self.geometry,
            ],
        )
    }

    /// Leaves the gradient of what was added in the first part of `dy`.
    pub fn backward(&self, kernels: &Kernels) -> Result<()> {
        let stream = kernels.gpu.main.stream;
        let &Self { own, of_skip, dy, .. } = self;
        kernels.norm_backward_sums.launch(
            stream,
            grid(self.y, SUMMING),
            &[
                &self.values().at(),
                &own.lines.at(),
                &own.gradients.at(),
                &of_skip.x.at(),
                &of_skip.lines.at(),
                &of_skip.gradients.at(),
                &dy.first.at(),
                &dy.second.at(),
                &self.masks.at(),
                &self.shares.at(),
                &self.arrivals.at(),
                &self.step.at(),
                &self.geometry,
                &dy.parts(self.y),
                &u32::from(self.pooled.is_some()),
            ],
        )?;
        kernels.normalise_backward.launch(
            stream,
            self.input_grid,
            &[
                &own.x.at(),
                &own.lines.at(),
                &own.dx.at(),
                &of_skip.x.at(),
                &of_skip.lines.at(),
                &of_skip.dx.at(),
                &dy.first.at(),
                &self.pooled.unwrap_or_default()[1].at(),
                &self.step.at(),
                &self.geometry,
            ],
        )
    }
}
