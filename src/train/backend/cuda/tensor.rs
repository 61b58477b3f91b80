//! A batch of activations on the GPU.

use super::kernels::{Kernels, PACK};
use super::layout::padded;
use crate::error::{Error, Result};
use crate::train::gpu::{Matrix, Memory};
use crate::train::model::Shape;
use crate::train::precision::Precision;

/// cuDNN and cuBLAS index with 32 bits.
const MAX_VALUES: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub struct Tensor {
    pub memory: Memory,
    pub rows: usize,
    /// Without the padding.
    pub shape: Shape,
}

impl Tensor {
    pub fn new(kernels: &Kernels, rows: usize, shape: Shape) -> Result<Self> {
        let values = rows.saturating_mul(padded(shape).size());
        if values > MAX_VALUES {
            return Err(Error::input(format_args!(
                "{rows} samples of {shape} are more than the {MAX_VALUES} values that a GPU takes in one layer"
            ))
            .help("lower `train.batch_size`, or use more GPUs"));
        }
        let memory = kernels.gpu.device.allocate(values * kernels.precision.bytes())?;
        Ok(Self { memory, rows, shape })
    }

    pub fn packs(self) -> u32 {
        (self.rows * padded(self.shape).size() / PACK) as u32
    }

    /// With a row for each sample.
    pub fn matrix(self, precision: Precision) -> Matrix {
        Matrix::new(self.memory, precision, self.rows, padded(self.shape).size())
    }
}
