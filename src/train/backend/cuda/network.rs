//! The work of one batch, from the model's input to new weights. It is the same for every batch,
//! whatever its size, so that it can be captured once.

use super::Gradients;
use super::activation::Activation;
use super::feed::Current;
use super::kernels::{Extent, Kernels, RowTotals, threads};
use super::layout::Layout;
use super::parameters::Parameters;
use super::tensor::Tensor;
use super::weighted::{Weighted, Workspaces};
use crate::error::Result;
use crate::train::Halt;
use crate::train::backend::{State, Workload};
use crate::train::collective::Collective;
use crate::train::gpu::Memory;
use crate::train::model::{Model, Op};
use crate::train::random::Dropping;

enum Stage {
    Weighted(Box<Weighted>),
    Activation(Activation),
    Dropout { x: Tensor, y: Tensor, layer: u32, dropping: Dropping },
}

pub struct Network<'a> {
    kernels: &'a Kernels<'a>,
    model: &'a Model,
    pub layout: Layout,
    pub parameters: Parameters,
    pub input: Tensor,
    pub current: Current,
    /// One [`RowTotals`] for each row.
    pub totals: Memory,
    stages: Vec<Stage>,
    scores: Tensor,
    /// The gradient that enters a stage of the backward pass, and room for what leaves it.
    flows: [Memory; 2],
    workspaces: Workspaces,
}

impl<'a> Network<'a> {
    pub fn new(
        kernels: &'a Kernels<'a>,
        Workload { model, data, optimizer, capacity }: Workload<'a>,
        state: &State,
        deterministic: bool,
    ) -> Result<Self, Halt> {
        let (device, layout) = (kernels.gpu.device, Layout::new(model, data.shape));
        let parameters = Parameters::new(kernels, &layout, optimizer, state)?;
        let input = Tensor::new(kernels, capacity, layout.input)?;
        let (mut x, mut stages, mut largest, mut workspace) = (input, Vec::new(), 0, [0; 2]);
        for stage in &layout.stages {
            let y = Tensor::new(kernels, capacity, stage.output)?;
            stages.push(match stage.op {
                Op::Conv { .. } | Op::Linear { .. } => {
                    let layer = Weighted::new(kernels, stage, &parameters, [x, y], deterministic)?;
                    workspace =
                        [0, 1].map(|lane| layer.workspace_bytes()[lane].max(workspace[lane]));
                    Stage::Weighted(Box::new(layer))
                }
                Op::MaxPool(window) => {
                    Stage::Activation(Activation::new(kernels, x, y, false, Some(window))?)
                }
                Op::Relu => Stage::Activation(Activation::new(kernels, x, y, true, None)?),
                Op::Dropout { p, layer } => {
                    Stage::Dropout { x, y, layer: layer as u32, dropping: Dropping::new(p) }
                }
            });
            (x, largest) = (y, largest.max(y.memory.bytes));
        }
        let totals = device.allocate(capacity * size_of::<RowTotals>())?;
        kernels.gpu.main.stream.zero(totals)?;
        Ok(Self {
            kernels,
            model,
            layout,
            parameters,
            input,
            current: Current::new(kernels, capacity)?,
            totals,
            stages,
            scores: x,
            flows: [device.allocate(largest)?, device.allocate(largest)?],
            workspaces: Workspaces {
                main: device.allocate(workspace[0])?,
                side: device.allocate(workspace[1])?,
            },
        })
    }

    /// Adds to the totals, and leaves the gradient of the scores in the first flow.
    pub fn forward(&self) -> Result<()> {
        let Self { kernels, scores, current, .. } = *self;
        for stage in &self.stages {
            match stage {
                Stage::Weighted(layer) => layer.forward(kernels, self.workspaces),
                Stage::Activation(activation) => activation.forward(kernels, Memory::NONE),
                &Stage::Dropout { x, y, layer, dropping } => {
                    self.drop_out(x, y.memory, layer, dropping)
                }
            }?;
        }
        kernels.cross_entropy.launch(
            kernels.gpu.main.stream,
            threads(scores.rows as u32),
            &[
                &scores.memory.at(),
                &self.flows[0].at(),
                &self.totals.at(),
                &current.step.at(),
                &current.samples.at(),
                &self.parameters.scaler.at(),
                &(self.model.outputs as u32),
                &(scores.rows as u32),
            ],
        )
    }

    pub fn train(
        &self,
        collective: &mut dyn Collective<Gradients = Gradients>,
    ) -> Result<(), Halt> {
        let Self { kernels, model, flows: [mut dy, mut dx], .. } = *self;
        self.forward()?;
        for bucket in &model.buckets {
            for index in bucket.stages.clone().rev() {
                match &self.stages[index] {
                    Stage::Weighted(layer) => {
                        let is_first = self.layout.stages[index].weights.start == 0;
                        layer.backward(kernels, self.workspaces, dy, (!is_first).then_some(dx))
                    }
                    Stage::Activation(activation) => {
                        activation.backward(kernels, dy, dx, Memory::NONE)
                    }
                    &Stage::Dropout { y, layer, dropping, .. } => {
                        self.drop_out(Tensor { memory: dy, ..y }, dx, layer, dropping)
                    }
                }?;
                (dy, dx) = (dx, dy);
            }
            let values = self
                .parameters
                .gradients
                .elements(&self.layout.parameters(bucket), size_of::<f32>());
            collective.start(Gradients { values, ready_on: kernels.gpu.side.stream })?;
        }
        for _ in &model.buckets {
            kernels.gpu.main.stream.follow(collective.finish()?.ready_on)?;
        }
        Ok(self.parameters.update(kernels, self.current)?)
    }

    fn drop_out(&self, from: Tensor, to: Memory, layer: u32, dropping: Dropping) -> Result<()> {
        self.kernels.dropout.launch(
            self.kernels.gpu.main.stream,
            threads(from.packs()),
            &[
                &from.memory.at(),
                &to.at(),
                &self.current.step.at(),
                &self.current.samples.at(),
                &Extent::from(from.shape),
                &layer,
                &dropping.below,
                &dropping.scale,
                &from.packs(),
            ],
        )
    }
}
