//! Memory for kernels, all of it allocated before the first step.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};

const CACHE_LINE_FLOATS: usize = 16;

pub fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        Error::input(format_args!(
            "out of memory: cannot allocate {} MiB",
            len.saturating_mul(size_of::<T>()) >> 20
        ))
        .help("lower `train.batch_size`, or make the model smaller")
    })?;
    values.resize(len, T::default());
    Ok(values)
}

/// Floats that start on a cache line, so that vector loads do not straddle two.
#[derive(Default)]
pub struct Buffer {
    storage: Vec<f32>,
    start: usize,
}

impl Buffer {
    pub fn zeros(len: usize) -> Result<Self> {
        let mut storage: Vec<f32> = zeros(len + CACHE_LINE_FLOATS)?;
        let start = storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % CACHE_LINE_FLOATS;
        storage.truncate(start + len);
        Ok(Self { storage, start })
    }

    /// To at least that length. The values are lost.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if self.len() < len {
            *self = Self::default();
            *self = Self::zeros(len)?;
        }
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..]
    }
}

/// One value for each thread of the pool.
pub struct PerThread<T>(Vec<Mutex<T>>);

impl<T> PerThread<T> {
    pub fn new(make: impl Fn() -> Result<T>) -> Result<Self> {
        (0..rayon::current_num_threads())
            .map(|_| make().map(Mutex::new))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Do not start parallel work while holding it: the thread may pick up a task that wants it.
    pub fn mine(&self) -> MutexGuard<'_, T> {
        self.0[rayon::current_thread_index().unwrap_or(0)]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
