//! Convolutions, through cuDNN's graph API: the older calls are deprecated.

mod convolution;
mod descriptor;
mod engine;
mod plan;
mod planner;

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use ddpl_shared::error::{Error, Result};

use super::driver::out_of_memory;
use super::library::{self, Handle, call, functions};
use super::library_search::{LibrarySearch, LibrarySpec};
use super::{Device, Stream, cublas};

pub use self::convolution::{Convolution, Pass};
pub use self::plan::Plan;
pub use self::planner::{Choices, Planner, Search};

const CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED: c_int = 4004;
/// 9.11, as `cudnnGetVersion` gives it.
const FIRST_WITHOUT_VOLTA: usize = 91100;

functions!(Functions {
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetErrorString(c_int) -> *const c_char;
    fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
    fn cudnnCreate(*mut Handle) -> c_int;
    fn cudnnSetStream(Handle, Handle) -> c_int;
    fn cudnnBackendCreateDescriptor(c_int, *mut Handle) -> c_int;
    fn cudnnBackendDestroyDescriptor(Handle) -> c_int;
    fn cudnnBackendSetAttribute(Handle, c_int, c_int, i64, *const c_void) -> c_int;
    fn cudnnBackendGetAttribute(Handle, c_int, c_int, i64, *mut i64, *mut c_void) -> c_int;
    fn cudnnBackendFinalize(Handle) -> c_int;
    fn cudnnBackendExecute(Handle, Handle, Handle) -> c_int;
});

pub struct Cudnn {
    functions: Functions,
    version: usize,
    pub origin: String,
}

impl Cudnn {
    pub(super) fn load(
        search: &LibrarySearch,
        device: &Device,
        cublas_major: i32,
    ) -> Result<&'static Self> {
        let is_volta = device.capability < 75;
        let wanted = LibrarySpec {
            name: "cuDNN",
            stem: "libcudnn",
            majors: vec![9],
            companion: Some("libcudnn_graph"),
            is_irrevocable: true,
            wheels: [
                if is_volta { "nvidia-cudnn-cu12<9.11" } else { "nvidia-cudnn-cu12<10" },
                "nvidia-cudnn-cu13<10",
            ],
        };
        let ((functions, version, cuda), origin) = search.find(device, &wanted, |library| {
            let functions = Functions::bind(library)?;
            // SAFETY: they take nothing.
            let (version, cuda) = unsafe {
                ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)() / 1000)
            };
            let shown = format!("{}.{}", version / 10000, version % 10000 / 100);
            if !device.cuda_majors().contains(&(cuda as i32)) {
                Err(format!("it is for CUDA {cuda}, which ddpl cannot run on this driver and GPU"))
            } else if is_volta && version >= FIRST_WITHOUT_VOLTA {
                Err(format!("version {shown} no longer supports the {device}"))
            } else {
                Ok(((functions, version, cuda as i32), shown))
            }
        })?;
        // cuDNN opens the cuBLASLt of its own CUDA by name, and ends the process if there is none.
        if cuda != cublas_major {
            let wanted = LibrarySpec {
                name: "cuBLASLt for cuDNN",
                stem: "libcublasLt",
                majors: vec![cuda],
                companion: None,
                is_irrevocable: false,
                wheels: [cublas::WHEELS[usize::from(cuda == 13)]; 2],
            };
            search.find(device, &wanted, |_| Ok(((), String::new())))?;
        }
        Ok(Box::leak(Box::new(Self { functions, version, origin })))
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED => {
                Err(out_of_memory(format!("{function} failed")))
            }
            _ => {
                let mut detail = [0_u8; 1024];
                // SAFETY: the buffer's length is given, and the status's name is a static string.
                let name = unsafe {
                    (self.functions.cudnnGetLastErrorString)(
                        detail.as_mut_ptr().cast(),
                        detail.len(),
                    );
                    library::text((self.functions.cudnnGetErrorString)(status))
                };
                Err(Error::failed(format_args!("{function} failed: {name}"))
                    .note(library::text_in(&detail))
                    .note(&self.origin))
            }
        }
    }
}

/// cuDNN on one stream.
#[derive(Clone, Copy)]
pub struct Dnn {
    cudnn: &'static Cudnn,
    handle: Handle,
    stream: Stream,
}

impl Dnn {
    pub(super) fn new(cudnn: &'static Cudnn, stream: Stream) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe {
            call!(cudnn, cudnnCreate(&mut handle))?;
            call!(cudnn, cudnnSetStream(handle, stream.handle))?;
        }
        Ok(Self { cudnn, handle, stream })
    }
}
