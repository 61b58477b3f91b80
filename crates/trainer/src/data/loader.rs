//! Decoding and augmenting batches on threads of their own, ahead of the steps that need them.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread::{Builder, Scope};
use std::time::{Duration, Instant};

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::system::suspend_aware_clock::{SuspendAwareClock, TICK};
use ddpl_shared::text::duration::brief;
use rayon::prelude::*;

use super::{Dataset, Split};
use crate::random::Random;

/// Batches in memory, besides the one in use and the one being made.
const PREFETCH_BATCHES: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// Samples for one pass of a backend. A request comes back with its inputs, so it may carry more.
pub trait BatchRequest: Send {
    fn samples(&self) -> &[u32];

    /// Gives the epoch's stream in training, and nothing in a test.
    fn augment(&self) -> Option<Random>;
}

/// Bare samples are for a test, and so are left as they are.
impl BatchRequest for Vec<u32> {
    fn samples(&self) -> &[u32] {
        self
    }

    fn augment(&self) -> Option<Random> {
        None
    }
}

/// A request with its samples' inputs in a row, unless the backend can get those by itself.
pub type LoadedBatch<T> = Result<(T, Vec<u8>)>;

/// Starts no thread if the backend holds the split (`is_resident`), or can read it as it is stored.
pub fn load<'scope, T: BatchRequest + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    data: &'scope Dataset,
    split: &'scope Split,
    is_resident: bool,
    requests: impl Iterator<Item = T> + Send + 'scope,
) -> Result<Box<dyn Iterator<Item = LoadedBatch<T>> + 'scope>> {
    if is_resident || data.ready(split).is_some() {
        return Ok(Box::new(requests.map(|request| Ok((request, Vec::new())))));
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
    let pool = pool.or_failed("cannot start threads")?;
    let (sender, receiver) = sync_channel(PREFETCH_BATCHES);
    let work = move || {
        for request in requests {
            let samples = request.samples();
            let augment = request.augment();
            let loaded = pool.install(|| inputs(data, split, samples, augment));
            // Sending fails once the batches are no longer wanted.
            if sender.send(loaded.map(|inputs| (request, inputs))).is_err() {
                break;
            }
        }
    };
    Builder::new()
        .name("loader".into())
        .spawn_scoped(scope, work)
        .or_failed("cannot start a thread")?;
    Ok(Box::new(std::iter::from_fn(move || {
        let start = Instant::now();
        let mut clock = SuspendAwareClock::new(start);
        while clock.now() < start + TIMEOUT {
            match receiver.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
        Some(Err(Error::failed(format!("waited {} for a batch of {}", brief(TIMEOUT), data.name))))
    })))
}

/// Prepares those samples, in a row. `augment` is the epoch's stream, in training.
pub fn inputs(
    data: &Dataset,
    split: &Split,
    samples: &[u32],
    augment: Option<Random>,
) -> Result<Vec<u8>> {
    let mut inputs = vec![0; samples.len() * data.sample_bytes()];
    let rows = inputs.par_chunks_mut(data.sample_bytes()).zip(samples);
    rows.try_for_each(|(row, &sample)| {
        let random = augment.map(|stream| stream.fork(sample.into()));
        data.prepare(split, sample as usize, random).map(|input| row.copy_from_slice(&input))
    })?;
    Ok(inputs)
}
