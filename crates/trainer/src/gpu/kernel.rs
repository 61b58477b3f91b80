//! Loading and launching ddpl's own kernels.

use std::ffi::{CString, c_void};
use std::ptr;

use bytemuck::Pod;
use ddpl_shared::error::{Context, Result};

use super::library::{Handle, call};
use super::{Device, Memory, Stream};

const CU_LAUNCH_PARAM_END_AS_INT: usize = 0;
const CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT: usize = 1;
const CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT: usize = 2;

pub struct Module {
    device: &'static Device,
    handle: Handle,
}

impl Module {
    pub(super) fn load(device: &'static Device, cubin: &[u8]) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the image is NVRTC's, whole.
        unsafe { call!(device.driver, cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) }?;
        Ok(Self { device, handle })
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let name = CString::new(name).or_failed("invalid kernel name")?;
        let mut handle = ptr::null_mut();
        // SAFETY: the pointers are to a live local and to a C string.
        unsafe {
            call!(self.device.driver, cuModuleGetFunction(&mut handle, self.handle, name.as_ptr()))
        }?;
        Ok(Kernel(handle))
    }
}

/// Each is x and y.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [u32; 2],
    pub threads: [u32; 2],
}

/// The bytes of an argument, and their alignment.
pub trait Argument {
    fn layout(&self) -> (&[u8], usize);
}

impl<T: Pod> Argument for T {
    fn layout(&self) -> (&[u8], usize) {
        (bytemuck::bytes_of(self), align_of::<T>())
    }
}

impl Memory {
    /// What a kernel's pointer parameter takes.
    pub fn at(self) -> u64 {
        self.address
    }
}

#[derive(Clone, Copy)]
pub struct Kernel(Handle);

impl Kernel {
    pub fn launch(self, stream: Stream, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        // One buffer with its size, unlike a list of pointers, is never read past its end.
        let mut words = [0_u64; 32];
        let buffer = bytemuck::bytes_of_mut(&mut words);
        let mut size = 0_usize;
        for (bytes, alignment) in arguments.iter().map(|argument| argument.layout()) {
            size = size.next_multiple_of(alignment) + bytes.len();
            buffer[size - bytes.len()..size].copy_from_slice(bytes);
        }
        let mut extra: [*mut c_void; 5] = [
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            buffer.as_mut_ptr().cast(),
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut size).cast(),
            ptr::without_provenance_mut(CU_LAUNCH_PARAM_END_AS_INT),
        ];
        let Grid { blocks: [bx, by], threads: [tx, ty] } = grid;
        let driver = &stream.device.driver;
        let stream = stream.handle;
        let extra = extra.as_mut_ptr();
        // SAFETY: the driver copies the arguments before it returns, and they point to no host memory.
        unsafe {
            call!(
                driver,
                cuLaunchKernel(self.0, bx, by, 1, tx, ty, 1, 0, stream, ptr::null_mut(), extra)
            )
        }
    }
}
