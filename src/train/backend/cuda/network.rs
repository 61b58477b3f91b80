//! The work of one batch, from the model's input to new weights. It is the same for every batch,
//! whatever its size, so that it can be captured once.

use super::feed::CurrentBatch;
use super::kernels::{Kernels, RowTotals, threads};
use super::layout::ModelLayout;
use super::parameters::Parameters;
use super::stage::StageKind;
use super::weighted::Workspaces;
use super::wiring::{self, Wired};
use crate::error::Result;
use crate::train::TrainError;
use crate::train::backend::{TrainingState, Workload};
use crate::train::collective::Collective;
use crate::train::collective::GpuGradients;
use crate::train::gpu::Memory;
use crate::train::gpu::cudnn::Planner;
use crate::train::model::Model;
use crate::train::precision::Precision;

pub struct Network<'a> {
    kernels: &'a Kernels<'a>,
    model: &'a Model,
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
        let (device, layout) = (kernels.gpu.device, ModelLayout::new(model, data.shape));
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

    /// Adds to the totals, and leaves the gradient of the outputs.
    pub fn forward(&self, is_training: bool) -> Result<()> {
        let Self { kernels, current, workspaces, wired: Wired { outputs, d_outputs, .. }, .. } =
            *self;
        for stage in self.wired.stages.iter().flatten() {
            stage.forward(kernels, current, workspaces, is_training)?;
        }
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

    pub fn train(
        &self,
        ends_step: bool,
        collective: &mut dyn Collective<Gradients = GpuGradients>,
    ) -> Result<(), TrainError> {
        let Self { kernels, model, current, workspaces, .. } = *self;
        let (main, side, mut started) = (kernels.gpu.main.stream, kernels.gpu.side.stream, 0);
        let mut hand_over = |range| {
            side.follow(main)?;
            let bucket =
                self.parameters.gradients.collect(kernels, &range, current.step, ends_step)?;
            if ends_step {
                started += 1;
                collective.start(bucket)?;
            }
            Ok::<_, TrainError>(())
        };
        self.forward(true)?;
        let (trainable, statistics) = (self.layout.trainable(), self.layout.statistics());
        if statistics > 0 {
            hand_over(trainable..trainable + statistics)?;
        }
        for bucket in &model.buckets {
            for stage in self.wired.stages[bucket.stages.clone()].iter().flatten().rev() {
                stage.backward(kernels, current, workspaces)?;
            }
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
}
