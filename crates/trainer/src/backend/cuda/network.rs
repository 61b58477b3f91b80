//! The operations of a step on a GPU. They are the same for every batch, whatever its size, so that
//! they can be captured once.

use ddpl_shared::error::Result;

use super::feed::CurrentBatch;
use super::kernels::{Kernels, RowTotals, threads};
use super::layout::ModelLayout;
use super::parameters::Parameters;
use super::stage::StageKind;
use super::weighted::Workspaces;
use super::wiring::{self, Wired};
use crate::backend::step::{Operations, Summand};
use crate::backend::{Batch, Training, TrainingState, Workload};
use crate::collective::GpuGradients;
use crate::config::Precision;
use crate::gpu::Memory;
use crate::gpu::cudnn::Planner;
use crate::model::Model;
use crate::worker::TrainError;

pub struct Network<'a> {
    kernels: &'a Kernels<'a>,
    pub model: &'a Model,
    pub layout: ModelLayout,
    pub parameters: Parameters,
    pub wired: Wired,
    pub current: CurrentBatch,
    /// One [`RowTotals`] for each row.
    pub totals: Memory,
    workspaces: Workspaces,
}

impl<'a> Network<'a> {
    pub fn new(
        kernels: &'a Kernels<'a>,
        workload @ Workload { model, data, capacity, .. }: Workload<'a>,
        state: &TrainingState,
        sums: Option<Precision>,
        planner: &mut Planner,
    ) -> Result<Self, TrainError> {
        let device = kernels.gpu.device;
        let layout = ModelLayout::new(model, data.shape);
        let parameters = Parameters::new(kernels, &layout, workload, state, sums)?;
        let current = CurrentBatch::new(kernels, capacity, data.goal)?;
        let wired = wiring::wire(kernels, workload, &layout, &parameters, current, planner)?;
        let workspace = |lane: usize| {
            let needs = wired.stages.iter().flatten().map(|stage| match &stage.work {
                StageKind::Weighted(layer) => layer.workspace_bytes()[lane],
                _ => 0,
            });
            device.allocate(needs.max().unwrap_or(0))
        };
        let workspaces = Workspaces { main: workspace(0)?, side: workspace(1)? };
        let totals = device.allocate(capacity * size_of::<RowTotals>())?;
        kernels.gpu.main.stream.zero(totals)?;
        Ok(Self { kernels, model, layout, parameters, wired, current, totals, workspaces })
    }

    /// Works on the side lane, so that the backward pass goes on meanwhile.
    fn collect(&self, summand: Summand, ends_step: bool) -> Result<GpuGradients> {
        let Self { kernels, model, ref layout, current, .. } = *self;
        let values = match summand {
            Summand::Statistics => layout.trainable()..layout.trainable() + layout.statistics(),
            Summand::Bucket(bucket) => layout.parameters(&model.buckets[bucket]),
        };
        kernels.gpu.side.stream.follow(kernels.gpu.main.stream)?;
        self.parameters.gradients.collect(kernels, &values, current.step, ends_step)
    }
}

impl Operations for Network<'_> {
    type Gradients = GpuGradients;

    fn forward(&mut self, stage: usize, batch: &Batch) -> Result<()> {
        let Some(stage) = &self.wired.stages[stage] else { return Ok(()) };
        stage.forward(self.kernels, self.current, self.workspaces, batch.training.is_some())
    }

    fn loss(&mut self, _: &Batch) -> Result<()> {
        let Self { kernels, current, wired: Wired { outputs, d_outputs, .. }, .. } = *self;
        let (loss, targets) = match current.targets.bytes {
            0 => (kernels.cross_entropy, current.samples),
            _ => (kernels.squared_error, current.targets),
        };
        loss.launch(
            kernels.gpu.main.stream,
            threads(outputs.rows as u32),
            &[
                &outputs.memory.at(),
                &d_outputs.at(),
                &self.totals.at(),
                &current.step.at(),
                &targets.at(),
                &self.parameters.scaler.at(),
                &(self.model.outputs as u32),
                &(outputs.rows as u32),
            ],
        )
    }

    fn backward(&mut self, stage: usize) -> Result<()> {
        let Some(stage) = &self.wired.stages[stage] else { return Ok(()) };
        stage.backward(self.kernels, self.current, self.workspaces)
    }

    fn accumulate(&mut self, summand: Summand) -> Result<()> {
        let side = self.collect(summand, false)?.ready_on;
        // The next batch must not overwrite what the side lane still reads.
        match summand {
            Summand::Bucket(bucket) if bucket + 1 == self.model.buckets.len() => {
                self.kernels.gpu.main.stream.follow(side)
            }
            _ => Ok(()),
        }
    }

    fn hand_over(&mut self, summand: Summand) -> Result<GpuGradients> {
        self.collect(summand, true)
    }

    fn take_back(&mut self, _: Summand, sum: GpuGradients, _: Training) -> Result<()> {
        self.kernels.gpu.main.stream.follow(sum.ready_on)
    }

    fn update(&mut self, _: Training) -> Result<()> {
        self.parameters.update(self.kernels, self.current)
    }
}
