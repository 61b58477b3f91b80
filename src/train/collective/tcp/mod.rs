//! A ring of TCP connections, with a thread that reduces buckets while the backward pass goes on.

mod ring;
mod setup;

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

pub use self::ring::Ring;
pub use self::setup::connect;
use super::Collective;
use crate::train::TrainError;

pub struct TcpCollective {
    ring: Arc<Mutex<Ring>>,
    started: SyncSender<Vec<f32>>,
    finished: Receiver<io::Result<Vec<f32>>>,
}

fn lock(ring: &Mutex<Ring>) -> MutexGuard<'_, Ring> {
    ring.lock().unwrap_or_else(PoisonError::into_inner)
}

impl TcpCollective {
    /// Up to `buckets` may be under way at once.
    pub fn new(ring: Ring, buckets: usize) -> io::Result<Self> {
        let ring = Arc::new(Mutex::new(ring));
        let (started, to_reduce) = sync_channel::<Vec<f32>>(buckets);
        let (reduced, finished) = sync_channel(buckets);
        let shared = Arc::clone(&ring);
        thread::Builder::new().name("all-reduce".into()).spawn(move || {
            for mut bucket in to_reduce {
                let result = lock(&shared).all_reduce(&mut bucket);
                if reduced.send(result.map(|()| bucket)).is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { ring, started, finished })
    }
}

impl Collective for TcpCollective {
    type Gradients = Vec<f32>;

    fn start(&mut self, gradients: Vec<f32>) -> Result<(), TrainError> {
        // If the thread is gone, `finish` says so.
        let _ = self.started.send(gradients);
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<f32>, TrainError> {
        // The ring has the deadline.
        self.finished
            .recv()
            .unwrap_or_else(|gone| Err(io::Error::other(gone)))
            .map_err(TrainError::LostPeer)
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        lock(&self.ring).all_reduce(values).map_err(TrainError::LostPeer)
    }

    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        lock(&self.ring).broadcast(values).map_err(TrainError::LostPeer)
    }
}
