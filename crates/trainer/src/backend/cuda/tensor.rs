//! A batch of activations on the GPU.

use ddpl_shared::error::{Error, Result};
use half::{bf16, f16};

use super::kernels::{Kernels, PACK};
use super::layout::padded;
use crate::config::Precision;
use crate::gpu::{Matrix, Memory};
use crate::model::Shape;
use crate::worker::TrainError;

/// cuDNN and cuBLAS index with 32 bits.
const MAX_VALUES: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub struct GpuTensor {
    pub memory: Memory,
    pub rows: usize,
    /// The shape leaves out the padding, which the memory has.
    pub shape: Shape,
}

impl GpuTensor {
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

    /// New memory of the same size.
    pub fn twin(self, kernels: &Kernels) -> Result<Memory> {
        kernels.gpu.device.allocate(self.memory.bytes)
    }

    pub fn pixels(self) -> u32 {
        (self.rows * self.shape.pixels()) as u32
    }

    pub fn packs(self) -> u32 {
        (self.rows * padded(self.shape).size() / PACK) as u32
    }

    pub fn packs_per_pixel(self) -> u32 {
        self.shape.channels.div_ceil(PACK) as u32
    }

    pub fn sides(self) -> [u32; 2] {
        [self.shape.height as u32, self.shape.width as u32]
    }

    /// Waits for the first `rows`, and leaves the padding out.
    pub fn download(self, kernels: &Kernels, rows: usize) -> Result<Vec<f32>, TrainError> {
        let width = kernels.precision.bytes();
        let mut bytes = vec![0_u8; self.memory.bytes];
        kernels.gpu.main.stream.download(self.memory, &mut bytes)?;
        let pixels =
            bytes.chunks(padded(self.shape).channels * width).take(rows * self.shape.pixels());
        let values = pixels.flat_map(|pixel| pixel.chunks(width).take(self.shape.channels));
        Ok(Vec::from_iter(values.map(|value| match kernels.precision {
            Precision::F32 | Precision::Tf32 => {
                f32::from_le_bytes([value[0], value[1], value[2], value[3]])
            }
            Precision::Bf16 => bf16::from_le_bytes([value[0], value[1]]).to_f32(),
            Precision::F16 => f16::from_le_bytes([value[0], value[1]]).to_f32(),
        })))
    }

    /// Views it as a matrix with a row for each sample.
    pub fn matrix(self, precision: Precision) -> Matrix {
        Matrix::new(self.memory, precision, self.rows, padded(self.shape).size())
    }
}
