//! Matrix products.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use ddpl_shared::error::{Error, Result};

use super::driver::out_of_memory;
use super::library::{self, Handle, call, functions};
use super::library_search::{LibrarySearch, LibrarySpec};
use super::{Device, Memory, Stream};
use crate::config::Precision;

const CUBLAS_STATUS_ALLOC_FAILED: c_int = 3;
const CUBLAS_OP_N: c_int = 0;
const CUBLAS_OP_T: c_int = 1;
const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_COMPUTE_32F_FAST_TF32: c_int = 77;
const CUBLAS_GEMM_DEFAULT: c_int = -1;
const CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
const CUDA_R_32F: c_int = 0;
const CUDA_R_16F: c_int = 2;
const CUDA_R_16BF: c_int = 14;
const MAJOR_VERSION: c_int = 0;
const MINOR_VERSION: c_int = 1;

/// What NVIDIA recommends for Hopper, and more than earlier GPUs need.
const WORKSPACE_BYTES: usize = 32 << 20;

pub const WHEELS: [&str; 2] = ["nvidia-cublas-cu12", "nvidia-cublas<14"];

functions!(Functions {
    fn cublasGetProperty(c_int, *mut c_int) -> c_int;
    fn cublasGetStatusString(c_int) -> *const c_char;
    fn cublasCreate_v2(*mut Handle) -> c_int;
    fn cublasSetStream_v2(Handle, Handle) -> c_int;
    fn cublasSetWorkspace_v2(Handle, *mut c_void, usize) -> c_int;
    fn cublasSetMathMode(Handle, c_int) -> c_int;
    fn cublasGemmEx(
        Handle, c_int, c_int, c_int, c_int, c_int, *const f32,
        *const c_void, c_int, c_int, *const c_void, c_int, c_int, *const f32,
        *mut c_void, c_int, c_int, c_int, c_int
    ) -> c_int;
});

pub struct Cublas {
    functions: Functions,
    pub major: c_int,
    pub origin: String,
}

impl Cublas {
    pub fn load(search: &LibrarySearch, device: &Device) -> Result<&'static Self> {
        let wanted = LibrarySpec {
            name: "cuBLAS",
            stem: "libcublas",
            majors: device.cuda_majors(),
            companion: Some("libcublasLt"),
            is_irrevocable: false,
            wheels: WHEELS,
        };
        let ((functions, major), origin) = search.find(device, &wanted, |library| {
            let functions = Functions::bind(library)?;
            let mut major = 0;
            let mut minor = 0;
            // SAFETY: the pointers are to live locals.
            unsafe {
                (functions.cublasGetProperty)(MAJOR_VERSION, &mut major);
                (functions.cublasGetProperty)(MINOR_VERSION, &mut minor);
            }
            Ok(((functions, major), format!("{major}.{minor}")))
        })?;
        Ok(Box::leak(Box::new(Self { functions, major, origin })))
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            CUBLAS_STATUS_ALLOC_FAILED => Err(out_of_memory(format!("{function} failed"))),
            _ => {
                // SAFETY: cuBLAS returns a static string.
                let text = unsafe { library::text((self.functions.cublasGetStatusString)(status)) };
                Err(Error::failed(format_args!("{function} failed: {text}")).note(&self.origin))
            }
        }
    }
}

/// Stored row by row, and perhaps read as its transpose. Sides are below 2^31.
#[derive(Clone, Copy)]
pub struct Matrix {
    memory: Memory,
    precision: Precision,
    rows: usize,
    columns: usize,
    is_transposed: bool,
}

impl Matrix {
    pub fn new(memory: Memory, precision: Precision, rows: usize, columns: usize) -> Self {
        assert!(rows * columns * precision.bytes() <= memory.bytes);
        Self { memory, precision, rows, columns, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    fn operation(self) -> c_int {
        if self.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N }
    }

    fn data_type(self) -> c_int {
        match self.precision {
            Precision::F32 | Precision::Tf32 => CUDA_R_32F,
            Precision::Bf16 => CUDA_R_16BF,
            Precision::F16 => CUDA_R_16F,
        }
    }
}

/// cuBLAS on one stream.
pub struct Blas {
    cublas: &'static Cublas,
    handle: Handle,
}

impl Blas {
    pub(super) fn new(cublas: &'static Cublas, stream: Stream) -> Result<Self> {
        let mut handle = ptr::null_mut();
        let workspace = stream.device.allocate(WORKSPACE_BYTES)?;
        // SAFETY: the pointer is to a live local, and the workspace is never freed.
        unsafe {
            call!(cublas, cublasCreate_v2(&mut handle))?;
            call!(cublas, cublasSetStream_v2(handle, stream.handle))?;
            // Setting the stream drops any workspace. With none of its own, a handle would allocate
            // during capture, and its results could depend on what other streams do.
            call!(cublas, cublasSetWorkspace_v2(handle, workspace.pointer(), workspace.bytes))?;
            call!(
                cublas,
                cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
            )?;
        }
        Ok(Self { cublas, handle })
    }

    /// `product = left * right`, summed in f32.
    pub fn multiply(&self, left: Matrix, right: Matrix, product: Matrix) -> Result<()> {
        let depth = if left.is_transposed { left.rows } else { left.columns };
        let compute_type = match left.precision {
            Precision::Tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        // cuBLAS reads column by column, so it sees the transposes, which multiply the other way round.
        // SAFETY: the only host pointers are to the two factors, which are read before the return.
        unsafe {
            call!(
                self.cublas,
                cublasGemmEx(
                    self.handle,
                    right.operation(),
                    left.operation(),
                    product.columns as c_int,
                    product.rows as c_int,
                    depth as c_int,
                    &1.0,
                    right.memory.pointer(),
                    right.data_type(),
                    right.columns as c_int,
                    left.memory.pointer(),
                    left.data_type(),
                    left.columns as c_int,
                    &0.0,
                    product.memory.pointer(),
                    product.data_type(),
                    product.columns as c_int,
                    compute_type,
                    CUBLAS_GEMM_DEFAULT,
                )
            )
        }
    }
}
