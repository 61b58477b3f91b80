//! Sums among CPUs, round a ring of the ranks.

mod algorithm;
mod link;
mod pipe;
mod setup;

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use ddpl_shared::error::Context;

use self::algorithm::Ring;
use super::{Collective, NOTHING_STARTED};
use crate::worker::TrainError;

pub use self::setup::connect;

pub struct RingCollective {
    ring: Arc<Mutex<Ring>>,
    buckets: Buckets,
}

enum Buckets {
    /// Within one node a sum is all work for the cores, and no waiting. So `finish` does it.
    Waiting(VecDeque<Vec<f32>>),
    /// A thread waits for the network while the backward pass goes on.
    InBackground { started: SyncSender<Vec<f32>>, finished: Receiver<io::Result<Vec<f32>>> },
}

fn lock(ring: &Mutex<Ring>) -> MutexGuard<'_, Ring> {
    ring.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RingCollective {
    /// Up to `buckets` may be under way at once.
    pub fn new(mut ring: Ring, buckets: usize) -> Result<Self, TrainError> {
        let uses_network = ring.uses_network().map_err(TrainError::LostPeer)?;
        let ring = Arc::new(Mutex::new(ring));
        if !uses_network {
            return Ok(Self { ring, buckets: Buckets::Waiting(VecDeque::new()) });
        }
        let (started, to_reduce) = sync_channel::<Vec<f32>>(buckets);
        let (reduced, finished) = sync_channel(buckets);
        let shared = Arc::clone(&ring);
        let thread = thread::Builder::new().name("all-reduce".into()).spawn(move || {
            for mut bucket in to_reduce {
                let result = lock(&shared).all_reduce(&mut bucket);
                if reduced.send(result.map(|()| bucket)).is_err() {
                    return;
                }
            }
        });
        thread.or_failed("cannot start threads")?;
        Ok(Self { ring, buckets: Buckets::InBackground { started, finished } })
    }
}

impl Collective for RingCollective {
    type Gradients = Vec<f32>;

    fn start(&mut self, gradients: Vec<f32>) -> Result<(), TrainError> {
        match &mut self.buckets {
            Buckets::Waiting(waiting) => waiting.push_back(gradients),
            // If the thread is gone, `finish` says so.
            Buckets::InBackground { started, .. } => drop(started.send(gradients)),
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<f32>, TrainError> {
        match &mut self.buckets {
            Buckets::Waiting(waiting) => {
                let mut bucket = waiting.pop_front().expect(NOTHING_STARTED);
                self.sum(&mut bucket).map(|()| bucket)
            }
            // The ring has the deadline.
            Buckets::InBackground { finished, .. } => (finished.recv())
                .unwrap_or_else(|gone| Err(io::Error::other(gone)))
                .map_err(TrainError::LostPeer),
        }
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        lock(&self.ring).all_reduce(values).map_err(TrainError::LostPeer)
    }

    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        lock(&self.ring).broadcast(values).map_err(TrainError::LostPeer)
    }
}
