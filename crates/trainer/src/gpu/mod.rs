//! NVIDIA's libraries for computing, loaded at run time. This is the only code that calls them.
//!
//! Memory, streams and handles last until the worker exits. Freeing them would wait for the GPU,
//! which may itself be waiting for a rank that has died.
#![allow(unsafe_code)]

mod cublas;
pub mod cudnn;
mod device;
mod driver;
mod kernel;
mod library_search;
mod memory;
pub mod nccl;
mod nvrtc;
mod stream;

use std::cell::OnceCell;

use ddpl_shared::error::Result;
use ddpl_shared::system::shared_library as library;

use self::cublas::Cublas;
use self::cudnn::{Cudnn, Dnn};
use self::library_search::LibrarySearch;
use self::nccl::Nccl;
use self::nvrtc::Nvrtc;

pub use self::cublas::{Blas, Matrix};
pub use self::device::Device;
pub use self::driver::count_gpus;
pub use self::kernel::{Argument, Grid, Kernel, Module};
pub use self::memory::{Memory, Pinned};
pub use self::stream::{Event, Graph, Stream};

/// One GPU, and the libraries that run on it. cuDNN and NCCL load when they are first needed.
pub struct Gpu {
    pub device: &'static Device,
    /// For the chain of work from a batch to new weights.
    pub main: StreamContext,
    /// For the gradients of weights, on which nothing else in the backward pass waits.
    pub side: StreamContext,
    pub uploads: Stream,
    search: LibrarySearch,
    nvrtc: Nvrtc,
    cublas: &'static Cublas,
    cudnn: OnceCell<&'static Cudnn>,
    nccl: OnceCell<&'static Nccl>,
}

/// A stream with its own library handles.
pub struct StreamContext {
    pub stream: Stream,
    pub blas: Blas,
    dnn: OnceCell<Dnn>,
}

impl Gpu {
    /// Opens the GPU with that index among the visible ones, for the calling thread.
    pub fn open(index: usize) -> Result<Self> {
        let device = Device::open(index)?;
        let search = LibrarySearch::default();
        let nvrtc = Nvrtc::load(&search, device)?;
        let cublas = Cublas::load(&search, device)?;
        let lane = || {
            let stream = Stream::new(device)?;
            Ok(StreamContext { stream, blas: Blas::new(cublas, stream)?, dnn: OnceCell::new() })
        };
        Ok(Self {
            device,
            main: lane()?,
            side: lane()?,
            uploads: Stream::new(device)?,
            search,
            nvrtc,
            cublas,
            cudnn: OnceCell::new(),
            nccl: OnceCell::new(),
        })
    }

    pub fn compile(&self, source: &str, defines: &[String]) -> Result<Module> {
        Module::load(self.device, &self.nvrtc.compile(source, defines)?)
    }

    pub fn dnn(&self, lane: &StreamContext) -> Result<Dnn> {
        let cudnn =
            once(&self.cudnn, || Cudnn::load(&self.search, self.device, self.cublas.major))?;
        once(&lane.dnn, || Dnn::new(cudnn, lane.stream))
    }

    pub fn nccl(&self) -> Result<&'static Nccl> {
        once(&self.nccl, || Nccl::load(&self.search, self.device))
    }

    /// The name, version and origin of each library that is loaded.
    pub fn libraries(&self) -> Vec<&str> {
        let mut origins = vec![self.nvrtc.origin.as_str(), &self.cublas.origin];
        if let Some(cudnn) = self.cudnn.get() {
            origins.push(&cudnn.origin);
        }
        if let Some(nccl) = self.nccl.get() {
            origins.push(&nccl.origin);
        }
        origins
    }
}

fn once<T: Copy>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<T> {
    match cell.get() {
        Some(&made) => Ok(made),
        None => make().map(|made| *cell.get_or_init(|| made)),
    }
}
