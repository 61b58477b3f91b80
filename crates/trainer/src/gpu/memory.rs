//! Memory on the GPU, and host memory that the GPU can copy from by itself.

use std::ops::{Deref, DerefMut, Range};
use std::ptr;

use ddpl_shared::error::{Error, ErrorKind, Result};

use super::Device;
use super::driver::out_of_memory;
use super::library::call;

/// A range of the GPU's memory. Only the GPU can follow the address.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub(super) address: u64,
    pub bytes: usize,
}

impl Memory {
    /// A null pointer to kernels.
    pub const NONE: Self = Self { address: 0, bytes: 0 };

    pub fn slice(self, bytes: Range<usize>) -> Self {
        assert!(bytes.end <= self.bytes);
        Self { address: self.address + bytes.start as u64, bytes: bytes.len() }
    }

    /// A range of elements that have `size` bytes each.
    pub fn elements(self, range: &Range<usize>, size: usize) -> Self {
        self.slice(range.start * size..range.end * size)
    }

    pub(super) fn pointer(self) -> *mut std::ffi::c_void {
        ptr::without_provenance_mut(self.address as usize)
    }
}

pub struct Pinned(&'static mut [u8]);

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}

impl Device {
    /// Returns the bytes that are free, and then the total.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live locals.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// The contents are undefined.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        if bytes == 0 {
            return Ok(Memory::NONE);
        }
        // SAFETY: the pointer is to a live local.
        match unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, bytes)) } {
            Err(error) if error.kind == ErrorKind::Input => {
                let (free, total) = self.memory()?;
                let [bytes, free, total] =
                    [bytes, free, total].map(|bytes| bytes.div_ceil(1 << 20));
                Err(out_of_memory(format!(
                    "ddpl needs {bytes} MiB more, and the {self} has {free} of its {total} MiB left"
                )))
            }
            allocated => allocated.map(|()| Memory { address, bytes }),
        }
    }

    /// Freeing waits for the GPU, so no collective may be under way. `memory` must be a whole
    /// allocation that no queued work uses.
    pub(super) fn free(&self, memory: Memory) -> Result<()> {
        if memory.bytes == 0 {
            return Ok(());
        }
        // SAFETY: no host memory is involved.
        unsafe { call!(self.driver, cuMemFree_v2(memory.address)) }
    }

    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(self.driver, cuMemHostAlloc(&mut start, bytes, 0)) }.map_err(|error| {
            Error::input(format_args!("cannot pin {bytes} bytes of the host's memory"))
                .note(error.notes().next().unwrap_or(error.headline()))
                .help("ask for more memory, or lower `train.batch_size`")
        })?;
        // SAFETY: the driver has given us that many bytes, and they are never freed.
        Ok(Pinned(unsafe {
            start.cast::<u8>().write_bytes(0, bytes);
            std::slice::from_raw_parts_mut(start.cast(), bytes)
        }))
    }
}
