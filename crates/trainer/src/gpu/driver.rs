//! The CUDA driver's functions and errors.

use std::ffi::{c_char, c_int, c_uint, c_void};

use ddpl_shared::error::node_fault::NodeFault;
use ddpl_shared::error::{Error, ErrorKind, Result};

use super::library::{self, Handle, call, functions};

const CUDA_ERROR_OUT_OF_MEMORY: c_int = 2;
const CUDA_ERROR_NO_DEVICE: c_int = 100;
const CUDA_ERROR_DEVICE_UNAVAILABLE: c_int = 46;
const CUDA_ERROR_ECC_UNCORRECTABLE: c_int = 214;
const CUDA_ERROR_NVLINK_UNCORRECTABLE: c_int = 220;
const CUDA_ERROR_SYSTEM_NOT_READY: c_int = 802;
const CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: c_int = 803;
const CUDA_ERROR_UNKNOWN: c_int = 999;
/// Another node's GPU would not have these.
const BROKEN_GPU_ERRORS: [c_int; 7] = [
    CUDA_ERROR_NO_DEVICE,
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUDA_ERROR_UNKNOWN,
    CUDA_ERROR_DEVICE_UNAVAILABLE,
    CUDA_ERROR_ECC_UNCORRECTABLE,
    CUDA_ERROR_NVLINK_UNCORRECTABLE,
    CUDA_ERROR_SYSTEM_NOT_READY,
];
pub const CUDA_ERROR_NOT_READY: c_int = 600;
const OLDEST_MAJOR: i32 = 12;

functions!(Functions {
    fn cuInit(c_uint) -> c_int;
    fn cuDriverGetVersion(*mut c_int) -> c_int;
    fn cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    fn cuDeviceGetCount(*mut c_int) -> c_int;
    fn cuDeviceGet(*mut c_int, c_int) -> c_int;
    fn cuDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
    fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
    fn cuCtxSetCurrent(Handle) -> c_int;
    fn cuMemGetInfo_v2(*mut usize, *mut usize) -> c_int;
    fn cuMemAlloc_v2(*mut u64, usize) -> c_int;
    fn cuMemFree_v2(u64) -> c_int;
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> c_int;
    fn cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle) -> c_int;
    fn cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle) -> c_int;
    fn cuMemsetD8Async(u64, u8, usize, Handle) -> c_int;
    fn cuStreamCreate(*mut Handle, c_uint) -> c_int;
    fn cuStreamSynchronize(Handle) -> c_int;
    fn cuStreamWaitEvent(Handle, Handle, c_uint) -> c_int;
    fn cuStreamBeginCapture_v2(Handle, c_int) -> c_int;
    fn cuStreamEndCapture(Handle, *mut Handle) -> c_int;
    fn cuEventCreate(*mut Handle, c_uint) -> c_int;
    fn cuEventRecord(Handle, Handle) -> c_int;
    fn cuEventQuery(Handle) -> c_int;
    fn cuEventElapsedTime(*mut f32, Handle, Handle) -> c_int;
    fn cuEventDestroy_v2(Handle) -> c_int;
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> c_int;
    fn cuGraphLaunch(Handle, Handle) -> c_int;
    fn cuGraphDestroy(Handle) -> c_int;
    fn cuGraphExecDestroy(Handle) -> c_int;
    fn cuModuleLoadData(*mut Handle, *const c_void) -> c_int;
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
    fn cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle,
        *mut *mut c_void, *mut *mut c_void
    ) -> c_int;
});

pub struct Driver {
    pub(super) functions: Functions,
    /// The newest CUDA that it runs: major and minor.
    pub version: (i32, i32),
}

fn unusable(why: String) -> Error {
    Error::input("this job has GPUs, but no usable NVIDIA driver").note(why).help(
        "libcuda.so.1 comes with the driver, and a container needs --nv or --gpus to see it; \
         to leave the GPUs idle, set `device = \"cpu\"` under [train]",
    )
}

/// Counts the GPUs that CUDA would let this process use.
pub fn count_gpus() -> Result<usize> {
    let driver = Driver::bind()?;
    let mut count = 0;
    // SAFETY: the pointer is to a live local.
    unsafe {
        match (driver.functions.cuInit)(0) {
            CUDA_ERROR_NO_DEVICE => return Ok(0),
            status => driver.check("cuInit", status)?,
        }
        call!(driver, cuDeviceGetCount(&mut count))?;
    }
    Ok(count as usize)
}

impl Driver {
    fn bind() -> Result<Self> {
        let library = library::open("libcuda.so.1".as_ref()).map_err(unusable)?;
        let functions = Functions::bind(&library).map_err(unusable)?;
        std::mem::forget(library);
        Ok(Self { functions, version: (0, 0) })
    }

    pub fn load() -> Result<Self> {
        let mut driver = Self::bind()?;
        let mut version = 0;
        // SAFETY: the pointer is to a live local.
        let started = unsafe {
            call!(driver, cuInit(0)).and_then(|()| call!(driver, cuDriverGetVersion(&mut version)))
        };
        started.map_err(|error| unusable(error.text()).of_kind(ErrorKind::UnusableGpu))?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        if major < OLDEST_MAJOR {
            return Err(unusable(format!(
                "it runs CUDA {major}.{minor}, and ddpl needs {OLDEST_MAJOR} (driver 525) or later"
            )));
        }
        driver.version = (major, minor);
        Ok(driver)
    }

    pub(super) fn check(&self, function: &str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory(format!("{function} failed"))),
            _ => {
                let mut text = std::ptr::null();
                // SAFETY: the driver leaves null or a static string.
                let text = unsafe {
                    (self.functions.cuGetErrorString)(status, &mut text);
                    library::text(text)
                };
                let is_broken = function == "cuInit" || BROKEN_GPU_ERRORS.contains(&status);
                let kind = if is_broken {
                    ErrorKind::NodeFault(NodeFault::Gpu)
                } else {
                    ErrorKind::Failed
                };
                Err(Error::new(kind, format_args!("CUDA error {status} in {function}: {text}")))
            }
        }
    }
}

pub fn out_of_memory(detail: String) -> Error {
    Error::input("out of GPU memory")
        .note(detail)
        .help("lower `train.batch_size`, use more GPUs, or set `train.precision` to \"auto\"")
}
