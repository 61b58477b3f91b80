//! One stage of the model on the GPU, bound to the buffers that it reads and writes.

use super::activation::Activation;
use super::feed::Current;
use super::gradient::Gradient;
use super::kernels::{Average, Extent, Kernels, threads};
use super::norm::Norm;
use super::tensor::Tensor;
use super::weighted::{Weighted, Workspaces};
use crate::error::Result;
use crate::train::gpu::{Kernel, Memory};
use crate::train::random::Dropping;

pub enum Work {
    Weighted(Box<Weighted>),
    Norm(Box<Norm>),
    Activation(Activation),
    /// The activation serves only the way back, on which the skip's gradient stays in `dy`.
    Add {
        skip: Memory,
        relu: bool,
        activation: Activation,
    },
    Average(Average),
    Dropout {
        layer: u32,
        dropping: Dropping,
    },
}

pub struct Stage {
    pub work: Work,
    pub x: Tensor,
    pub y: Tensor,
    /// Empty if no weights lie before its output.
    pub dy: Gradient,
    /// May be in `dy`'s place. Layers with weights keep their own.
    pub dx: Memory,
}

impl Stage {
    pub fn forward(
        &self,
        kernels: &Kernels,
        current: Current,
        workspaces: Workspaces,
        is_training: bool,
    ) -> Result<()> {
        let Self { x, y, .. } = *self;
        match &self.work {
            Work::Weighted(layer) => layer.forward(kernels, workspaces),
            Work::Norm(norm) => norm.forward(kernels, is_training),
            Work::Activation(activation) => activation.forward(kernels, Memory::NONE),
            &Work::Add { skip, relu, .. } => kernels.add.launch(
                kernels.gpu.main.stream,
                threads(y.packs()),
                &[&x.memory.at(), &skip.at(), &y.memory.at(), &u32::from(relu), &y.packs()],
            ),
            Work::Average(geometry) => average(kernels, kernels.average, x.memory, y, geometry),
            &Work::Dropout { layer, dropping } => {
                drop_out(kernels, current, x, y.memory, layer, dropping)
            }
        }
    }

    pub fn backward(
        &self,
        kernels: &Kernels,
        current: Current,
        workspaces: Workspaces,
    ) -> Result<()> {
        let (&Self { x, y, dx, .. }, dy) = (self, self.dy.first);
        if self.dy.is_empty() {
            return Ok(());
        }
        // A norm adds up the parts as it reads them.
        if !matches!(self.work, Work::Norm(_)) {
            self.dy.join(kernels, y)?;
        }
        match &self.work {
            Work::Weighted(layer) => layer.backward(kernels, workspaces),
            Work::Norm(norm) => norm.backward(kernels),
            Work::Activation(activation) => activation.backward(kernels, dy, dx, Memory::NONE),
            Work::Add { relu, activation, .. } => [Some(dx), relu.then_some(dy)]
                .into_iter()
                .flatten()
                .try_for_each(|to| activation.backward(kernels, dy, to, Memory::NONE)),
            Work::Average(geometry) => {
                average(kernels, kernels.average_backward, dy, Tensor { memory: dx, ..x }, geometry)
            }
            &Work::Dropout { layer, dropping } => {
                drop_out(kernels, current, Tensor { memory: dy, ..y }, dx, layer, dropping)
            }
        }
    }
}

fn average(
    kernels: &Kernels,
    kernel: Kernel,
    from: Memory,
    to: Tensor,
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
    current: Current,
    from: Tensor,
    to: Memory,
    layer: u32,
    dropping: Dropping,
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
