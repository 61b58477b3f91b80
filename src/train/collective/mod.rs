//! Sums across ranks. Every rank must make the same calls in the same order.

mod nccl;
mod tcp;

use std::collections::VecDeque;

use super::backend::cuda;
use super::gpu::Gpu;
use super::{Halt, Place};
use crate::channel::Client;
use crate::error::Context;

const NOTHING_STARTED: &str = "a backend finishes only the buckets that it has started";

pub trait Collective {
    /// A backend's [`Gradients`](super::backend::Backend::Gradients).
    type Gradients;

    /// Begins to sum a bucket across ranks, and returns at once.
    fn start(&mut self, gradients: Self::Gradients) -> Result<(), Halt>;

    /// The oldest bucket that was started, ready for the backend's next operation.
    fn finish(&mut self) -> Result<Self::Gradients, Halt>;

    /// Sums values on the host. No bucket may be under way.
    fn sum(&mut self, values: &mut [f32]) -> Result<(), Halt>;

    /// Replaces `values` with rank 0's. No bucket may be under way.
    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), Halt>;

    /// Returns once this rank can exit without cutting off what it has sent to others.
    fn close(&mut self, _: &mut Client) -> Result<(), Halt> {
        Ok(())
    }
}

pub type Boxed<G> = Box<dyn Collective<Gradients = G>>;

/// Up to `buckets` may be under way at once.
pub fn among_cpus(
    place: &Place,
    channel: &mut Client,
    buckets: usize,
) -> Result<Boxed<Vec<f32>>, Halt> {
    if place.ranks == 1 {
        return Ok(Box::new(Alone::default()));
    }
    let ring = tcp::connect(channel, place.rank, place.ranks, &place.master_addr)?;
    Ok(Box::new(tcp::Tcp::new(ring, buckets).or_failed("cannot start threads")?))
}

pub(super) fn among_gpus(
    gpu: &Gpu,
    place: &Place,
    channel: &mut Client,
) -> Result<Boxed<cuda::Gradients>, Halt> {
    if place.ranks == 1 {
        return Ok(Box::new(Alone::default()));
    }
    Ok(Box::new(nccl::Nccl::connect(gpu, place, channel)?))
}

/// The collective of a single worker.
pub struct Alone<G>(VecDeque<G>);

impl<G> Default for Alone<G> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<G> Collective for Alone<G> {
    type Gradients = G;

    fn start(&mut self, gradients: G) -> Result<(), Halt> {
        self.0.push_back(gradients);
        Ok(())
    }

    fn finish(&mut self) -> Result<G, Halt> {
        Ok(self.0.pop_front().expect(NOTHING_STARTED))
    }

    fn sum(&mut self, _: &mut [f32]) -> Result<(), Halt> {
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [f32]) -> Result<(), Halt> {
        Ok(())
    }
}
