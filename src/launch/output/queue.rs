//! A thread that works through writes in order, and how far behind it is.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

/// With this much waiting, workers are slowed down.
const CONGESTED_BYTES: usize = 1 << 20;
/// With this much, their output is dropped.
const OVERFLOWING_BYTES: usize = 16 << 20;
/// After this long, a reader is no longer slow but stalled, and is not waited for.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

type QueuedWrite<T> = Box<dyn FnOnce(&mut T) -> io::Result<()> + Send>;

pub struct WriteQueue<T> {
    sender: Sender<(usize, QueuedWrite<T>)>,
    backlog: Arc<Mutex<Backlog>>,
}

struct Backlog {
    items: usize,
    bytes: usize,
    last_moved: Instant,
    error: Option<io::Error>,
}

fn lock(backlog: &Mutex<Backlog>) -> MutexGuard<'_, Backlog> {
    backlog.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Send + 'static> WriteQueue<T> {
    pub fn new(name: &str, mut target: T) -> io::Result<Self> {
        let (sender, receiver) = channel::<(usize, QueuedWrite<T>)>();
        let backlog = Backlog { items: 0, bytes: 0, last_moved: Instant::now(), error: None };
        let backlog = Arc::new(Mutex::new(backlog));
        let shared = Arc::clone(&backlog);
        thread::Builder::new().name(name.into()).spawn(move || {
            for (bytes, work) in receiver {
                let error = work(&mut target).err();
                let mut backlog = lock(&shared);
                (backlog.items, backlog.bytes) = (backlog.items - 1, backlog.bytes - bytes);
                backlog.last_moved = Instant::now();
                backlog.error = backlog.error.take().or(error);
            }
        })?;
        Ok(Self { sender, backlog })
    }

    pub fn push(&self, bytes: usize, work: impl FnOnce(&mut T) -> io::Result<()> + Send + 'static) {
        let mut backlog = lock(&self.backlog);
        if backlog.items == 0 {
            backlog.last_moved = Instant::now();
        }
        backlog.items += 1;
        backlog.bytes += bytes;
        // The thread lives as long as the sender.
        let _ = self.sender.send((bytes, Box::new(work)));
    }

    /// How long the current write has taken, if there is one.
    pub fn stalled_for(&self) -> Option<Duration> {
        let backlog = lock(&self.backlog);
        (backlog.items > 0).then(|| backlog.last_moved.elapsed())
    }

    pub fn is_idle(&self) -> bool {
        self.stalled_for().is_none()
    }

    pub fn is_congested(&self) -> bool {
        let backlog = lock(&self.backlog);
        backlog.bytes > CONGESTED_BYTES && backlog.last_moved.elapsed() < STALL_TIMEOUT
    }

    pub fn is_overflowing(&self) -> bool {
        lock(&self.backlog).bytes > OVERFLOWING_BYTES
    }

    pub fn take_error(&self) -> Option<io::Error> {
        lock(&self.backlog).error.take()
    }
}
