//! A collective whose waits count as waits for other ranks. On a GPU the host does not wait.

use ddpl_shared::channel::step_log::StepWriter;

use super::Collective;
use crate::worker::TrainError;

pub struct TimedCollective<'a, G> {
    pub inner: &'a mut dyn Collective<Gradients = G>,
    pub times: &'a mut StepWriter,
}

impl<G> Collective for TimedCollective<'_, G> {
    type Gradients = G;

    fn start(&mut self, gradients: G) -> Result<(), TrainError> {
        self.inner.start(gradients)
    }

    fn finish(&mut self) -> Result<G, TrainError> {
        self.times.wait_for_peers(|| self.inner.finish())
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        self.times.wait_for_peers(|| self.inner.sum(values))
    }

    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        self.times.wait_for_peers(|| self.inner.broadcast(values))
    }
}
