//! Decoding and augmenting batches on threads of their own, ahead of the steps that need them.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread::{Builder, Scope};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::{Dataset, Split};
use crate::awake::{Awake, TICK};
use crate::duration::brief;
use crate::error::{Context, Error, Result};
use crate::train::random::Random;

/// Batches in memory, besides the one in use and the one being made.
const AHEAD: usize = 2;
const PATIENCE: Duration = Duration::from_secs(60 * 60);

/// Samples for one pass of a backend, and what the caller wants to remember about them.
pub struct Request<T> {
    pub samples: Vec<u32>,
    /// The epoch's stream, in training.
    pub augment: Option<Random>,
    pub note: T,
}

/// With the samples' inputs in a row, unless the split is [ready](Dataset::ready).
pub type Loaded<T> = Result<(Request<T>, Vec<u8>)>;

pub fn load<'scope, T: Send + Sync + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    data: &'scope Dataset,
    split: &'scope Split,
    requests: impl Iterator<Item = Request<T>> + Send + 'scope,
) -> Result<Box<dyn Iterator<Item = Loaded<T>> + 'scope>> {
    if data.ready(split).is_some() {
        return Ok(Box::new(requests.map(|request| Ok((request, Vec::new())))));
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
    let (pool, (sender, receiver)) = (pool.or_failed("cannot start threads")?, sync_channel(AHEAD));
    let work = move || {
        let mut batches = requests.map(|request| pool.install(|| prepare(data, split, request)));
        // Sending fails once the batches are no longer wanted.
        let _ = batches.try_for_each(|batch| sender.send(batch));
    };
    Builder::new()
        .name("loader".into())
        .spawn_scoped(scope, work)
        .or_failed("cannot start a thread")?;
    Ok(Box::new(std::iter::from_fn(move || {
        let start = Instant::now();
        let mut clock = Awake::new(start);
        while clock.now() < start + PATIENCE {
            match receiver.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return received.ok(),
            }
        }
        Some(Err(Error::failed(format!("waited {} for a batch of {}", brief(PATIENCE), data.name))))
    })))
}

fn prepare<T: Sync>(data: &Dataset, split: &Split, request: Request<T>) -> Loaded<T> {
    let mut inputs = vec![0; request.samples.len() * data.sample_bytes()];
    let rows = inputs.par_chunks_mut(data.sample_bytes()).zip(&request.samples);
    rows.try_for_each(|(row, &sample)| {
        let random = request.augment.map(|stream| stream.fork(sample.into()));
        data.prepare(split, sample as usize, random).map(|input| row.copy_from_slice(&input))
    })?;
    Ok((request, inputs))
}
