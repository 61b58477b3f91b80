//! The parameters' gradients, from where the layers leave them to where the optimiser reads them.

use std::ops::Range;

use ddpl_shared::error::Result;

use super::kernels::{Kernels, PACK, threads};
use super::layout::ModelLayout;
use crate::collective::GpuGradients;
use crate::config::Precision;
use crate::gpu::Memory;
use crate::model::Op;
use crate::worker::TrainError;

pub struct ParameterGradients {
    /// These are in f32. A batch's statistics follow the gradients, and are treated like them.
    pub wide: Memory,
    /// Laid out like the parameters. cuDNN leaves the filters' gradients here, in their own precision,
    /// unless that is 32 bits.
    narrow: Memory,
    /// A byte for each pack tells the kernels whether to read it from `narrow`.
    is_narrow: Memory,
    narrow_ranges: Vec<Range<usize>>,
    /// Like `wide`, for a step's earlier batches if it can have several.
    earlier: Memory,
    /// The gradients in bf16, if they are summed so. The statistics never are.
    compressed: Memory,
    /// Accumulating and summing need the gradients in one place. Without those, the optimiser reads
    /// each where it is.
    are_collected: bool,
}

/// Cuts `values` out of a buffer that has so many bytes for each pack. The part is empty if the
/// buffer does not reach that far.
fn part(memory: Memory, values: &Range<usize>, bytes: usize) -> Memory {
    let packs = values.start / PACK..values.end / PACK;
    if packs.end * bytes <= memory.bytes { memory.elements(&packs, bytes) } else { Memory::NONE }
}

impl ParameterGradients {
    pub fn new(
        kernels: &Kernels,
        layout: &ModelLayout,
        accumulates: bool,
        sums: Option<Precision>,
    ) -> Result<Self, TrainError> {
        let device = kernels.gpu.device;
        let stream = kernels.gpu.main.stream;
        let values = layout.trainable() + layout.statistics();
        let filters = layout
            .stages
            .iter()
            .filter(|stage| matches!(stage.op, Op::Conv { .. }) && kernels.precision.is_16_bit());
        let narrow_ranges = Vec::from_iter(filters.map(|stage| stage.weights.clone()));
        let mut narrow = Memory::NONE;
        let mut is_narrow = Memory::NONE;
        let mut earlier = Memory::NONE;
        if !narrow_ranges.is_empty() {
            let mut flags = vec![0_u8; values / PACK];
            for range in narrow_ranges.iter() {
                flags[range.start / PACK..range.end / PACK].fill(1);
            }
            narrow = device.allocate(values * size_of::<u16>())?;
            is_narrow = stream.store(&flags)?;
        }
        let wide = device.allocate(values * size_of::<f32>())?;
        if accumulates {
            earlier = device.allocate(wide.bytes)?;
            stream.zero(earlier)?;
        }
        let compressed = if sums == Some(Precision::Bf16) { layout.trainable() } else { 0 };
        Ok(Self {
            compressed: device.allocate(compressed * size_of::<u16>())?,
            wide,
            narrow,
            is_narrow,
            narrow_ranges,
            earlier,
            are_collected: accumulates || sums.is_some(),
        })
    }

    /// Says where a layer leaves the gradients of a range of its parameters.
    pub fn of(&self, values: &Range<usize>) -> Memory {
        if self.narrow_ranges.contains(values) {
            part(self.narrow, values, size_of::<[u16; PACK]>())
        } else {
            part(self.wide, values, size_of::<[f32; PACK]>())
        }
    }

    /// Works on the side lane. Returns what is to be summed, if this ends the step.
    pub fn collect(
        &self,
        kernels: &Kernels,
        values: &Range<usize>,
        step: Memory,
        ends_step: bool,
    ) -> Result<GpuGradients> {
        let [wide, earlier] =
            [self.wide, self.earlier].map(|buffer| part(buffer, values, size_of::<[f32; PACK]>()));
        let compressed = part(self.compressed, values, size_of::<[u16; PACK]>());
        let has_narrow = self.narrow_ranges.iter().any(|range| values.contains(&range.start));
        if self.are_collected && (has_narrow || earlier.bytes > 0 || compressed.bytes > 0) {
            let packs = (values.len() / PACK) as u32;
            kernels.collect_gradients.launch(
                kernels.gpu.side.stream,
                threads(packs),
                &[
                    &wide.at(),
                    &part(self.narrow, values, size_of::<[u16; PACK]>()).at(),
                    &part(self.is_narrow, values, 1).at(),
                    &earlier.at(),
                    &compressed.at(),
                    &step.at(),
                    &u32::from(ends_step),
                    &packs,
                ],
            )?;
        }
        let (values, precision) = if compressed.bytes > 0 {
            (compressed, Precision::Bf16)
        } else {
            (wide, Precision::F32)
        };
        Ok(GpuGradients { values, precision, ready_on: kernels.gpu.side.stream })
    }

    /// Widens the sums from bf16 again. Call it once every bucket has been summed.
    pub fn decompress(&self, kernels: &Kernels) -> Result<()> {
        let packs = (self.compressed.bytes / size_of::<[u16; PACK]>()) as u32;
        if packs == 0 {
            return Ok(());
        }
        let stream = kernels.gpu.main.stream;
        kernels.decompress_gradients.launch(
            stream,
            threads(packs),
            &[&self.compressed.at(), &self.wide.at(), &packs],
        )
    }

    /// The arguments of `gradient_at`, for the end of a step.
    pub fn sources(&self) -> [u64; 3] {
        [self.wide, self.narrow, if self.are_collected { Memory::NONE } else { self.is_narrow }]
            .map(Memory::at)
    }
}
