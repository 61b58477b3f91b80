//! Training on one GPU. The host only queues work, and stays a few steps ahead of it.

mod activation;
mod feed;
mod gradient;
mod kernels;
mod layout;
mod network;
mod norm;
mod parameter_gradients;
mod parameters;
mod stage;
mod tensor;
mod weighted;
mod wiring;

use bytemuck::Zeroable;

use self::feed::Feed;
use self::kernels::RowTotals;
use self::network::Network;
use super::{Backend, Batch, Totals, TrainingState, Workload, step};
use crate::collective::{Collective, GpuGradients};
use crate::config::Precision;
use crate::data::Split;
use crate::gpu::Graph;
use crate::gpu::cudnn::Planner;
use crate::worker::TrainError;

pub use self::kernels::Kernels;

#[derive(Clone, Copy)]
pub struct CudaOptions {
    pub graph: bool,
    /// Whether a data set that fits is kept on the GPU.
    pub resident_data: bool,
    /// What gradients are summed in. Absent if there is no other rank.
    pub sums: Option<Precision>,
}

pub struct CudaBackend<'a> {
    kernels: &'a Kernels<'a>,
    network: Network<'a>,
    feed: Feed<'a>,
    uses_graphs: bool,
    /// For evaluating, for a step's earlier batches and for its last, each captured at its first use.
    graphs: [Option<Graph>; 3],
    rows: Vec<RowTotals>,
    samples: u64,
}

impl<'a> CudaBackend<'a> {
    pub fn new(
        kernels: &'a Kernels<'a>,
        workload: Workload<'a>,
        state: &TrainingState,
        options: CudaOptions,
        planner: &mut Planner,
    ) -> Result<Self, TrainError> {
        let network = Network::new(kernels, workload, state, options.sums, planner)?;
        Ok(Self {
            kernels,
            feed: Feed::new(
                kernels,
                workload,
                network.wired.input,
                network.current,
                options.resident_data,
            )?,
            network,
            uses_graphs: options.graph,
            graphs: [None, None, None],
            rows: vec![RowTotals::zeroed(); workload.capacity],
            samples: 0,
        })
    }
}

impl Backend for CudaBackend<'_> {
    type Gradients = GpuGradients;

    fn holds(&self, split: &Split) -> bool {
        self.feed.resident(split).is_some()
    }

    fn run(
        &mut self,
        batch: &Batch,
        collective: &mut dyn Collective<Gradients = GpuGradients>,
    ) -> Result<(), TrainError> {
        let Self { kernels, network, feed, .. } = self;
        let mut queue = || step::run(network, network.model, batch, collective);
        let graph = &mut self.graphs
            [batch.training.map_or(0, |training| 1 + usize::from(training.ends_step))];
        if self.uses_graphs && graph.is_none() {
            // The libraries load code and connect ranks at their first calls, which capture forbids.
            // A rehearsal that changes nothing lets every real step run in the same way.
            feed.load(kernels, &Batch { samples: &[], training: None, ..*batch })?;
            queue()?;
            kernels.gpu.main.stream.finish("the first step")?;
            *graph = Some(kernels.gpu.main.stream.capture(&mut queue)?);
        }
        feed.load(kernels, batch)?;
        self.samples += batch.samples.len() as u64;
        match graph {
            Some(graph) => Ok(graph.launch()?),
            None => queue(),
        }
    }

    fn take_totals(&mut self) -> Result<Totals, TrainError> {
        let stream = self.kernels.gpu.main.stream;
        stream.download(self.network.totals, &mut self.rows)?;
        stream.zero(self.network.totals)?;
        Ok(Totals {
            loss: self.rows.iter().map(|row| row.loss).sum(),
            correct: self.rows.iter().map(|row| row.correct).sum(),
            top5: self.rows.iter().map(|row| row.top5).sum(),
            samples: std::mem::take(&mut self.samples),
            scaler: self.network.parameters.active_scaler(self.kernels)?,
        })
    }

    fn outputs(&mut self, samples: usize) -> Result<Vec<f32>, TrainError> {
        self.network.wired.outputs.download(self.kernels, samples)
    }

    fn weights(&mut self) -> Result<Vec<f32>, TrainError> {
        self.network.parameters.weights(self.kernels, &self.network.layout)
    }

    fn export(&mut self) -> Result<TrainingState, TrainError> {
        self.network.parameters.export(self.kernels, &self.network.layout)
    }
}
