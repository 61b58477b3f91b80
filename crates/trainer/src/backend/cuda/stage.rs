//! One stage of the model on the GPU, bound to the buffers that it reads and writes.

use ddpl_shared::error::Result;

use super::activation::ActivationStage;
use super::feed::CurrentBatch;
use super::gradient::Gradient;
use super::kernels::{Average, Extent, Kernels, threads};
use super::norm::NormStage;
use super::tensor::GpuTensor;
use super::weighted::{WeightedStage, Workspaces};
use crate::gpu::{Kernel, Memory};
use crate::random::DropoutThreshold;

pub enum StageKind {
    Weighted(Box<WeightedStage>),
    Norm(Box<NormStage>),
    Activation(ActivationStage),
    /// The activation serves only the way back, on which the skip's gradient stays in `dy`.
    Add {
        skip: Memory,
        relu: bool,
        activation: ActivationStage,
    },
    Average(Average),
    Dropout {
        layer: u32,
        dropping: DropoutThreshold,
    },
}

pub struct GpuStage {
    pub work: StageKind,
    pub x: GpuTensor,
    pub y: GpuTensor,
    /// Empty if no weights lie before its output.
    pub dy: Gradient,
    /// May be in `dy`'s place. Layers with weights keep their own.
    pub dx: Memory,
}

impl GpuStage {
    pub fn forward(
        &self,
        kernels: &Kernels,
        current: CurrentBatch,
        workspaces: Workspaces,
        is_training: bool,
    ) -> Result<()> {
        let Self { x, y, .. } = *self;
        match &self.work {
            StageKind::Weighted(layer) => layer.forward(kernels, workspaces),
            StageKind::Norm(norm) => norm.forward(kernels, is_training),
            StageKind::Activation(activation) => activation.forward(kernels, Memory::NONE),
            &StageKind::Add { skip, relu, .. } => kernels.add.launch(
                kernels.gpu.main.stream,
                threads(y.packs()),
                &[&x.memory.at(), &skip.at(), &y.memory.at(), &u32::from(relu), &y.packs()],
            ),
            StageKind::Average(geometry) => {
                average(kernels, kernels.average, x.memory, y, geometry)
            }
            &StageKind::Dropout { layer, dropping } => {
                drop_out(kernels, current, x, y.memory, layer, dropping)
            }
        }
    }

    pub fn backward(
        &self,
        kernels: &Kernels,
        current: CurrentBatch,
        workspaces: Workspaces,
    ) -> Result<()> {
        let &Self { x, y, dx, .. } = self;
        let dy = self.dy.first;
        if self.dy.is_empty() {
            return Ok(());
        }
        // A norm adds up the parts as it reads them.
        if !matches!(self.work, StageKind::Norm(_)) {
            self.dy.join(kernels, y)?;
        }
        match &self.work {
            StageKind::Weighted(layer) => layer.backward(kernels, workspaces),
            StageKind::Norm(norm) => norm.backward(kernels),
            StageKind::Activation(activation) => activation.backward(kernels, dy, dx, Memory::NONE),
            StageKind::Add { relu, activation, .. } => {
                activation.backward(kernels, dy, dx, Memory::NONE)?;
                if *relu {
                    activation.backward(kernels, dy, dy, Memory::NONE)?;
                }
                Ok(())
            }
            StageKind::Average(geometry) => average(
                kernels,
                kernels.average_backward,
                dy,
                GpuTensor { memory: dx, ..x },
                geometry,
            ),
            &StageKind::Dropout { layer, dropping } => {
                drop_out(kernels, current, GpuTensor { memory: dy, ..y }, dx, layer, dropping)
            }
        }
    }
}

fn average(
    kernels: &Kernels,
    kernel: Kernel,
    from: Memory,
    to: GpuTensor,
    geometry: &Average,
) -> Result<()> {
    let stream = kernels.gpu.main.stream;
    kernel.launch(
        stream,
        threads(to.packs()),
        &[&from.at(), &to.memory.at(), geometry, &to.packs()],
    )
}

fn drop_out(
    kernels: &Kernels,
    current: CurrentBatch,
    from: GpuTensor,
    to: Memory,
    layer: u32,
    dropping: DropoutThreshold,
) -> Result<()> {
    kernels.dropout.launch(
        kernels.gpu.main.stream,
        threads(from.packs()),
        &[
            &from.memory.at(),
            &to.at(),
            &current.step.at(),
            &current.samples.at(),
            &Extent::from(from.shape),
            &layer,
            &dropping.below,
            &dropping.scale,
            &from.packs(),
        ],
    )
}
