//! Sums across ranks. Every rank must make the same calls in the same order.

pub mod tcp;

use std::collections::VecDeque;
use std::io;

pub trait Collective {
    /// A backend's [`Gradients`](super::backend::Backend::Gradients).
    type Gradients;

    /// Begins to sum a bucket across ranks, and returns at once.
    fn start(&mut self, gradients: Self::Gradients);

    /// The oldest bucket that was started, ready for the backend's next operation.
    fn finish(&mut self) -> io::Result<Self::Gradients>;

    /// Sums a few values on the host. No bucket may be under way.
    fn sum(&mut self, values: &mut [f32]) -> io::Result<()>;

    /// Replaces `values` with rank 0's. No bucket may be under way.
    fn broadcast(&mut self, values: &mut [f32]) -> io::Result<()>;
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

    fn start(&mut self, gradients: G) {
        self.0.push_back(gradients);
    }

    fn finish(&mut self) -> io::Result<G> {
        self.0.pop_front().ok_or_else(|| io::Error::other("no bucket was started"))
    }

    fn sum(&mut self, _: &mut [f32]) -> io::Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [f32]) -> io::Result<()> {
        Ok(())
    }
}
