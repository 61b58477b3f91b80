//! Memory for kernels, all of it allocated before the first step.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ddpl_shared::error::{Error, Result};
use memmap2::{Advice, MmapMut};

fn out_of_memory(bytes: usize) -> Error {
    Error::input(format_args!("out of memory: cannot allocate {} MiB", bytes >> 20))
        .help("lower `train.batch_size`, or make the model smaller")
}

pub fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| out_of_memory(len.saturating_mul(size_of::<T>())))?;
    values.resize(len, T::default());
    Ok(values)
}

/// Floats in pages of their own, so that no vector straddles two cache lines. A page that is never
/// touched takes no memory.
#[derive(Default)]
pub struct Buffer(Option<MmapMut>);

impl Buffer {
    pub fn zeros(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f32>());
        let pages = MmapMut::map_anon(bytes).map_err(|_| out_of_memory(bytes))?;
        // Kernels stride through megabytes, and small pages would overflow the TLB.
        let _ = pages.advise(Advice::HugePage);
        Ok(Self(Some(pages)))
    }

    /// Grows to at least that length. The values are lost, which does no harm before the first
    /// step.
    pub fn grow(&mut self, len: usize) -> Result<()> {
        if self.len() < len {
            *self = Self::zeros(len)?;
        }
        Ok(())
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        self.0.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

/// A buffer for each thread of the pool.
#[derive(Default)]
pub struct PerThread(Vec<Mutex<Buffer>>);

impl PerThread {
    pub fn grow(&mut self, len: usize) -> Result<()> {
        self.0.resize_with(rayon::current_num_threads(), Mutex::default);
        for buffer in &mut self.0 {
            buffer.get_mut().unwrap_or_else(PoisonError::into_inner).grow(len)?;
        }
        Ok(())
    }

    /// While a thread holds it, no task that wants it may be waiting: the thread could pick that up.
    pub fn mine(&self) -> MutexGuard<'_, Buffer> {
        self.0[rayon::current_thread_index().unwrap_or(0)]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Memory that all stages share, since only one of them runs at a time.
#[derive(Default)]
pub struct Workspace {
    /// Holds the images that a thread is working on, between the parts of a fused stage.
    pub scratch: PerThread,
    /// Holds some of a convolution's filters, or their gradients, at all points.
    pub panels: PerThread,
    /// Holds the weights' gradient for each slice of a batch but the first, which sums in place.
    pub sums: Buffer,
}
