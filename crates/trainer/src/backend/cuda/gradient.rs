//! The gradient of an activation, as the stages that read the activation leave it.

use ddpl_shared::error::Result;

use super::kernels::{Kernels, Parts, threads};
use super::tensor::GpuTensor;
use crate::gpu::Memory;

/// The input of a residual block gets a part from each branch. Only the stage that made the
/// activation reads them, and it may overwrite them.
#[derive(Clone, Copy, Default)]
pub struct Gradient {
    /// Empty until a stage has given one.
    pub first: Memory,
    pub second: Memory,
    /// The second has only every so many rows and columns.
    second_stride: usize,
}

impl Gradient {
    pub fn is_empty(self) -> bool {
        self.first.bytes == 0
    }

    /// Only a second part may have a stride above 1.
    pub fn add(&mut self, part: Memory, stride: usize) {
        if self.is_empty() {
            self.first = part;
        } else {
            self.second = part;
            self.second_stride = stride;
        }
    }

    pub fn parts(self, of: GpuTensor) -> Parts {
        Parts {
            sides: of.sides(),
            packs_per_pixel: of.packs_per_pixel(),
            stride: self.second_stride as u32,
        }
    }

    /// Leaves the whole of it in the first part.
    pub fn join(self, kernels: &Kernels, of: GpuTensor) -> Result<()> {
        if self.second.bytes == 0 {
            return Ok(());
        }
        kernels.join_parts.launch(
            kernels.gpu.main.stream,
            threads(of.packs()),
            &[&self.first.at(), &self.second.at(), &self.parts(of), &of.packs()],
        )
    }
}
