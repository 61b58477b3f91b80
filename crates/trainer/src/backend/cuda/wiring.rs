//! Giving each stage its buffers.
//!
//! No buffer passes from one activation's gradient to an unrelated one. The side lane can then read a
//! layer's gradient for as long as it likes, with no copy.

use ddpl_shared::error::Result;

use super::activation::ActivationStage;
use super::feed::CurrentBatch;
use super::gradient::Gradient;
use super::kernels::{Average, Kernels};
use super::layout::ModelLayout;
use super::norm::{NormLayer, NormStage};
use super::parameters::Parameters;
use super::stage::{GpuStage, StageKind};
use super::tensor::GpuTensor;
use super::weighted::WeightedStage;
use crate::backend::Workload;
use crate::gpu::Memory;
use crate::gpu::cudnn::Planner;
use crate::model::{FusedNorm, Model, Op};
use crate::random::DropoutThreshold;
use crate::worker::TrainError;

pub struct Wired {
    pub input: GpuTensor,
    pub outputs: GpuTensor,
    pub d_outputs: Memory,
    /// One for each of the model's. A shortcut's norm is absent if the block's last does its work.
    pub stages: Vec<Option<GpuStage>>,
}

struct Wiring<'a> {
    kernels: &'a Kernels<'a>,
    model: &'a Model,
    layout: &'a ModelLayout,
    parameters: &'a Parameters,
    current: CurrentBatch,
    /// The input, then each stage's output. One that never exists has no memory.
    activations: Vec<GpuTensor>,
    /// Absent for an activation that depends on no weights.
    gradients: Vec<Option<Gradient>>,
}

pub fn wire(
    kernels: &Kernels,
    Workload { model, capacity, .. }: Workload,
    layout: &ModelLayout,
    parameters: &Parameters,
    current: CurrentBatch,
    planner: &mut Planner,
) -> Result<Wired, TrainError> {
    let count = model.stages.len();
    let absorbed = Vec::from_iter(model.stages.iter().filter_map(|end| model.shortcut_norm(end)));
    let shapes = [layout.input].into_iter().chain(layout.stages.iter().map(|stage| stage.output));
    let mut activations = Vec::from_iter(shapes.map(|shape| GpuTensor {
        memory: Memory::NONE,
        rows: capacity,
        shape,
    }));
    let made = (0..count).filter(|index| !absorbed.contains(index)).map(|index| index + 1);
    for at in [0].into_iter().chain(made) {
        activations[at] = GpuTensor::new(kernels, capacity, activations[at].shape)?;
    }
    let mut gradients = vec![None];
    for stage in &model.stages {
        let inherits =
            [Some(stage.from), stage.skip].iter().flatten().any(|&at| gradients[at].is_some());
        gradients.push((inherits || !stage.parameters.is_empty()).then(Gradient::default));
    }

    let (input, outputs) = (activations[0], activations[count]);
    let mut wiring = Wiring { kernels, model, layout, parameters, current, activations, gradients };
    let d_outputs = outputs.twin(kernels)?;
    wiring.give(count, d_outputs);
    // From the back, so that each stage knows where its gradient will be.
    let mut stages = Vec::new();
    for index in (0..count).rev() {
        if absorbed.contains(&index) {
            stages.push(None);
        } else {
            stages.push(Some(wiring.stage(index, planner)?));
        }
    }
    stages.reverse();
    Ok(Wired { input, outputs, d_outputs, stages })
}

impl Wiring<'_> {
    fn give(&mut self, activation: usize, part: Memory) {
        if let Some(gradient) = &mut self.gradients[activation] {
            gradient.add(part, 1);
        }
    }

    fn stage(&mut self, index: usize, planner: &mut Planner) -> Result<GpuStage, TrainError> {
        let kernels = self.kernels;
        let links = &self.model.stages[index];
        let placed = &self.layout.stages[index];
        let (x, y) = (self.activations[links.from], self.activations[index + 1]);
        let dy = self.gradients[index + 1].unwrap_or_default();
        let work = match placed.op {
            Op::Conv { .. } | Op::Linear { .. } => {
                let gradients = (dy.first, self.gradients[links.from].as_mut());
                let layer = WeightedStage::new(
                    kernels,
                    placed,
                    self.parameters,
                    [x, y],
                    gradients,
                    planner,
                )?;
                return Ok(GpuStage {
                    work: StageKind::Weighted(Box::new(layer)),
                    x,
                    y,
                    dy,
                    dx: Memory::NONE,
                });
            }
            Op::Norm(fused) => return Ok(self.norm(index, fused, [x, y], dy)?),
            Op::Add { relu } => StageKind::Add {
                skip: self.added(links.skip, dy),
                relu,
                activation: ActivationStage::new(kernels, x, y, relu, None)?,
            },
            Op::MaxPool(window) => {
                StageKind::Activation(ActivationStage::new(kernels, x, y, false, Some(window))?)
            }
            Op::AvgPool { kernel, stride } => StageKind::Average(Average {
                input: x.sides(),
                output: y.sides(),
                kernel: kernel.map(|side| side as u32),
                stride: stride as u32,
                packs_per_pixel: x.packs_per_pixel(),
            }),
            Op::Relu => StageKind::Activation(ActivationStage::new(kernels, x, y, true, None)?),
            Op::Dropout { p, layer } => {
                StageKind::Dropout { layer: layer as u32, dropping: DropoutThreshold::new(p) }
            }
        };
        let is_in_place = dy.is_empty() || matches!(placed.op, Op::Relu | Op::Dropout { .. });
        let dx = if is_in_place { dy.first } else { x.twin(kernels)? };
        self.give(links.from, dx);
        Ok(GpuStage { work, x, y, dy, dx })
    }

    /// The memory of a skip, which takes over `dy`.
    fn added(&mut self, skip: Option<usize>, dy: Gradient) -> Memory {
        let Some(skip) = skip else { return Memory::NONE };
        self.give(skip, dy.first);
        self.activations[skip].memory
    }

    fn norm(
        &mut self,
        index: usize,
        fused: FusedNorm,
        [x, y]: [GpuTensor; 2],
        dy: Gradient,
    ) -> Result<GpuStage> {
        let stage = &self.model.stages[index];
        let skip = self.added(stage.skip, dy);
        let of_skip = match self.model.shortcut_norm(stage) {
            Some(norm) => self.norm_layer(norm)?,
            None => NormLayer::default(),
        };
        let layers = [self.norm_layer(index)?, of_skip];
        let norm =
            NormStage::new(self.kernels, fused, layers, [x, y], skip, dy, self.current.step)?;
        Ok(GpuStage { work: StageKind::Norm(Box::new(norm)), x, y, dy, dx: Memory::NONE })
    }

    fn norm_layer(&mut self, index: usize) -> Result<NormLayer> {
        let from = self.model.stages[index].from;
        let x = self.activations[from];
        let maker = from.checked_sub(1).map(|at| self.model.stages[at].op);
        // Without a ReLU, such a layer does not read its output on the way back.
        let is_spent =
            matches!(maker, Some(Op::Conv { relu: false, .. } | Op::Linear { relu: false }))
                && self.model.has_one_reader(from);
        let dx = if is_spent { x.memory } else { x.twin(self.kernels)? };
        self.give(from, dx);
        NormLayer::new(self.kernels, &self.layout.stages[index], self.parameters, x.memory, dx)
    }
}
