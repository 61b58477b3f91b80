//! Sums across ranks. Every rank must make the same calls in the same order.

mod nccl;
mod ring;
pub mod timed_collective;

use std::collections::VecDeque;

use ddpl_shared::channel::Client;

use crate::gpu::Gpu;
use crate::worker::{TrainError, WorkerEnv};

pub use self::nccl::GpuGradients;

const NOTHING_STARTED: &str = "a backend finishes only the buckets that it has started";

pub trait Collective {
    /// A backend's bucket of gradients.
    type Gradients;

    /// Begins to sum a bucket across ranks, and returns at once.
    fn start(&mut self, gradients: Self::Gradients) -> Result<(), TrainError>;

    /// The oldest bucket that was started, ready for the backend's next operation.
    fn finish(&mut self) -> Result<Self::Gradients, TrainError>;

    /// Sums values on the host. No bucket may be under way.
    fn sum(&mut self, values: &mut [f32]) -> Result<(), TrainError>;

    /// Replaces `values` with rank 0's. No bucket may be under way.
    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), TrainError>;

    /// Returns once this rank can exit without cutting off what it has sent to others.
    fn close(&mut self, _: &mut Client) -> Result<(), TrainError> {
        Ok(())
    }
}

pub type BoxedCollective<G> = Box<dyn Collective<Gradients = G>>;

/// Up to `buckets` may be under way at once.
pub fn among_cpus(
    worker: &WorkerEnv,
    channel: &mut Client,
    buckets: usize,
) -> Result<BoxedCollective<Vec<f32>>, TrainError> {
    if worker.ranks == 1 {
        return Ok(Box::new(SingleRank::default()));
    }
    let ring = ring::connect(channel, worker.rank, worker.ranks, &worker.master_addr)?;
    Ok(Box::new(ring::RingCollective::new(ring, buckets)?))
}

pub(super) fn among_gpus(
    gpu: &Gpu,
    worker: &WorkerEnv,
    channel: &mut Client,
) -> Result<BoxedCollective<GpuGradients>, TrainError> {
    if worker.ranks == 1 {
        return Ok(Box::new(SingleRank::default()));
    }
    Ok(Box::new(nccl::NcclCollective::connect(gpu, worker, channel)?))
}

/// The collective of a single worker.
pub struct SingleRank<G>(VecDeque<G>);

impl<G> Default for SingleRank<G> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<G> Collective for SingleRank<G> {
    type Gradients = G;

    fn start(&mut self, gradients: G) -> Result<(), TrainError> {
        self.0.push_back(gradients);
        Ok(())
    }

    fn finish(&mut self) -> Result<G, TrainError> {
        Ok(self.0.pop_front().expect(NOTHING_STARTED))
    }

    fn sum(&mut self, _: &mut [f32]) -> Result<(), TrainError> {
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [f32]) -> Result<(), TrainError> {
        Ok(())
    }
}
