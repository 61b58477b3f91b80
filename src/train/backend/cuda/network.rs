//! The work of one batch, from the model's input to new weights. It is the same for every batch,
//! whatever its size, so that it can be captured once.

use super::Gradients;
use super::activation::Activation;
use super::feed::Current;
use super::kernels::{Average, Extent, Kernels, RowTotals, threads};
use super::layout::Layout;
use super::norm::Norm;
use super::parameters::Parameters;
use super::tensor::Tensor;
use super::weighted::{Weighted, Workspaces};
use crate::error::Result;
use crate::train::Halt;
use crate::train::backend::{State, Workload};
use crate::train::collective::Collective;
use crate::train::gpu::cudnn::Planner;
use crate::train::gpu::{Kernel, Memory};
use crate::train::model::{Model, Op};
use crate::train::random::Dropping;

enum Stage {
    Weighted(Box<Weighted>),
    Norm(Box<Norm>),
    Activation(Activation),
    /// The activation serves only the way back.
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

pub struct Network<'a> {
    kernels: &'a Kernels<'a>,
    model: &'a Model,
    pub layout: Layout,
    pub parameters: Parameters,
    /// The input, then each stage's output.
    pub activations: Vec<Tensor>,
    pub current: Current,
    /// One [`RowTotals`] for each row.
    pub totals: Memory,
    stages: Vec<Stage>,
    /// See [`pass_on`](crate::train::model::Stage::pass_on).
    flows: [Memory; 3],
    workspaces: Workspaces,
}

impl<'a> Network<'a> {
    pub fn new(
        kernels: &'a Kernels<'a>,
        workload @ Workload { model, data, capacity, .. }: Workload<'a>,
        state: &State,
        planner: &mut Planner,
    ) -> Result<Self, Halt> {
        let (device, layout) = (kernels.gpu.device, Layout::new(model, data.shape));
        let parameters = Parameters::new(kernels, &layout, workload, state)?;
        let current = Current::new(kernels, capacity, data.goal)?;
        let mut activations = vec![Tensor::new(kernels, capacity, layout.input)?];
        let (mut stages, mut workspace) = (Vec::new(), [0; 2]);
        for (stage, links) in layout.stages.iter().zip(&model.stages) {
            let (x, y) = (activations[links.from], Tensor::new(kernels, capacity, stage.output)?);
            let skip = links.skip.map_or(Memory::NONE, |skip| activations[skip].memory);
            stages.push(match stage.op {
                Op::Conv { .. } | Op::Linear { .. } => {
                    let layer = Weighted::new(kernels, stage, &parameters, [x, y], planner)?;
                    workspace =
                        [0, 1].map(|lane| layer.workspace_bytes()[lane].max(workspace[lane]));
                    Stage::Weighted(Box::new(layer))
                }
                Op::Norm { relu } => Stage::Norm(Box::new(Norm::new(
                    kernels,
                    stage,
                    &parameters,
                    [x, y],
                    (skip, relu),
                    current,
                )?)),
                Op::Add { relu } => Stage::Add {
                    skip,
                    relu,
                    activation: Activation::new(kernels, x, y, relu, None)?,
                },
                Op::MaxPool(window) => {
                    Stage::Activation(Activation::new(kernels, x, y, false, Some(window))?)
                }
                Op::AvgPool { kernel, stride } => Stage::Average(Average {
                    input: x.sides(),
                    output: y.sides(),
                    kernel: kernel.map(|side| side as u32),
                    stride: stride as u32,
                    packs_per_pixel: x.packs_per_pixel(),
                }),
                Op::Relu => Stage::Activation(Activation::new(kernels, x, y, true, None)?),
                Op::Dropout { p, layer } => {
                    Stage::Dropout { layer: layer as u32, dropping: Dropping::new(p) }
                }
            });
            activations.push(y);
        }
        let [first, second, third] =
            model.flow_sizes(|at| activations[at].memory.bytes).map(|bytes| device.allocate(bytes));
        let totals = device.allocate(capacity * size_of::<RowTotals>())?;
        kernels.gpu.main.stream.zero(totals)?;
        Ok(Self {
            kernels,
            model,
            layout,
            parameters,
            activations,
            current,
            totals,
            stages,
            flows: [first?, second?, third?],
            workspaces: Workspaces {
                main: device.allocate(workspace[0])?,
                side: device.allocate(workspace[1])?,
            },
        })
    }

    pub fn outputs(&self) -> Tensor {
        self.activations[self.stages.len()]
    }

    fn ends(&self, stage: usize) -> [Tensor; 2] {
        [self.activations[self.model.stages[stage].from], self.activations[stage + 1]]
    }

    /// Adds to the totals, and leaves the gradient of the outputs in the first flow.
    pub fn forward(&self, is_training: bool) -> Result<()> {
        let Self { kernels, current, .. } = *self;
        for (index, stage) in self.stages.iter().enumerate() {
            let [x, y] = self.ends(index);
            match stage {
                Stage::Weighted(layer) => layer.forward(kernels, self.workspaces),
                Stage::Norm(norm) => norm.forward(kernels, is_training),
                Stage::Activation(activation) => activation.forward(kernels, Memory::NONE),
                &Stage::Add { skip, relu, .. } => self.add([x.memory, skip], y, relu),
                Stage::Average(average) => self.average(kernels.average, x.memory, y, average),
                &Stage::Dropout { layer, dropping } => self.drop_out(x, y.memory, layer, dropping),
            }?;
        }
        let outputs = self.outputs();
        let (loss, targets) = match current.targets.bytes {
            0 => (kernels.cross_entropy, current.samples),
            _ => (kernels.squared_error, current.targets),
        };
        loss.launch(
            kernels.gpu.main.stream,
            threads(outputs.rows as u32),
            &[
                &outputs.memory.at(),
                &self.flows[0].at(),
                &self.totals.at(),
                &current.step.at(),
                &targets.at(),
                &self.parameters.scaler.at(),
                &(self.model.outputs as u32),
                &(outputs.rows as u32),
            ],
        )
    }

    fn backward(&self, index: usize, flows: &mut [Memory; 3]) -> Result<()> {
        let (kernels, links, [x, y], [dy, dx, _]) =
            (self.kernels, &self.model.stages[index], self.ends(index), *flows);
        match &self.stages[index] {
            Stage::Weighted(layer) => layer.backward(
                kernels,
                self.workspaces,
                dy,
                links.needs_input_gradient().then_some(dx),
            ),
            Stage::Norm(norm) => {
                norm.backward(kernels, dy, if links.works_in_place() { dy } else { dx })
            }
            Stage::Activation(activation) => activation.backward(kernels, dy, dx, Memory::NONE),
            Stage::Add { activation, .. } => [dx, dy]
                .into_iter()
                .try_for_each(|to| activation.backward(kernels, dy, to, Memory::NONE)),
            Stage::Average(average) => {
                self.average(kernels.average_backward, dy, Tensor { memory: dx, ..x }, average)
            }
            &Stage::Dropout { layer, dropping } => {
                self.drop_out(Tensor { memory: dy, ..y }, dx, layer, dropping)
            }
        }?;
        if links.pass_on(index, flows) {
            self.add([flows[0], flows[2]], Tensor { memory: flows[0], ..x }, false)?;
        }
        Ok(())
    }

    pub fn train(
        &self,
        ends_step: bool,
        collective: &mut dyn Collective<Gradients = Gradients>,
    ) -> Result<(), Halt> {
        let Self { kernels, model, mut flows, current, .. } = *self;
        let (main, side, mut started) = (kernels.gpu.main.stream, kernels.gpu.side.stream, 0);
        let mut hand_over = |range| {
            side.follow(main)?;
            self.parameters.accumulate(kernels, &range, current, ends_step)?;
            let values = self.parameters.gradients_and_observed.elements(&range, size_of::<f32>());
            if ends_step {
                started += 1;
                collective.start(Gradients { values, ready_on: side })?;
            }
            Ok::<_, Halt>(())
        };
        self.forward(true)?;
        let (trainable, statistics) = (self.layout.trainable(), self.layout.statistics());
        if statistics > 0 {
            hand_over(trainable..trainable + statistics)?;
        }
        for bucket in &model.buckets {
            bucket.stages.clone().rev().try_for_each(|index| self.backward(index, &mut flows))?;
            hand_over(self.layout.parameters(bucket))?;
        }
        if !ends_step {
            return Ok(main.follow(side)?);
        }
        for _ in 0..started {
            main.follow(collective.finish()?.ready_on)?;
        }
        Ok(self.parameters.update(kernels, current)?)
    }

    fn add(&self, [first, second]: [Memory; 2], sum: Tensor, relu: bool) -> Result<()> {
        self.kernels.add.launch(
            self.kernels.gpu.main.stream,
            threads(sum.packs()),
            &[&first.at(), &second.at(), &sum.memory.at(), &u32::from(relu), &sum.packs()],
        )
    }

    fn average(&self, kernel: Kernel, from: Memory, to: Tensor, average: &Average) -> Result<()> {
        let stream = self.kernels.gpu.main.stream;
        kernel.launch(
            stream,
            threads(to.packs()),
            &[&from.at(), &to.memory.at(), average, &to.packs()],
        )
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
