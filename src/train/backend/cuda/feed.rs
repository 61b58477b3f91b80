//! Getting batches to the GPU ahead of their steps.
//!
//! The host writes a batch's description into pinned memory, with its pixels unless the data set is
//! on the GPU. One stream copies it while another is still at work on earlier batches.

use std::ptr;

use super::kernels::{Extent, Kernels, Sample, Step, threads};
use super::tensor::Tensor;
use crate::error::Result;
use crate::train::Halt;
use crate::train::backend::Batch;
use crate::train::data::Dataset;
use crate::train::gpu::{Event, Memory, Pinned};

/// How many steps the host may run ahead. More would only delay a stop.
const SLOTS: usize = 4;

/// The batch that the GPU is working on.
#[derive(Clone, Copy)]
pub struct Current {
    pub step: Memory,
    pub samples: Memory,
}

/// A step, the samples, and perhaps their pixels.
struct Slot {
    host: Pinned,
    device: Memory,
    consumed: Event,
}

pub struct Feed<'a> {
    data: &'a Dataset,
    x: Tensor,
    current: Current,
    scale_and_offset: Memory,
    /// The pixels of the training and test sets.
    resident: Option<[Memory; 2]>,
    slots: Vec<Slot>,
    batches: usize,
}

impl Current {
    pub fn new(kernels: &Kernels, rows: usize) -> Result<Self> {
        let device = kernels.gpu.device;
        Ok(Self {
            step: device.allocate(size_of::<Step>())?,
            samples: device.allocate(rows * size_of::<Sample>())?,
        })
    }

    /// Where the pixels start in a slot.
    fn bytes(self) -> usize {
        self.step.bytes + self.samples.bytes
    }
}

impl<'a> Feed<'a> {
    /// Made last, so that the data gets only memory that the model does not need.
    pub fn new(
        kernels: &Kernels,
        data: &'a Dataset,
        x: Tensor,
        current: Current,
        may_reside: bool,
    ) -> Result<Self, Halt> {
        let (device, stream) = (kernels.gpu.device, kernels.gpu.uploads);
        let [train, test] = [&data.train.pixels, &data.test.pixels];
        // The libraries allocate more during the first steps.
        let resident = if may_reside && train.len() + test.len() <= device.memory()?.0 / 2 {
            Some([stream.store(train)?, stream.store(test)?])
        } else {
            None
        };
        let bytes =
            current.bytes() + if resident.is_some() { 0 } else { x.rows * data.shape.size() };
        let slot = |_| {
            Ok(Slot {
                host: device.pin(bytes)?,
                device: device.allocate(bytes)?,
                consumed: Event::new(device)?,
            })
        };
        let lines: Vec<_> = data.scale.iter().zip(&data.offset).map(|(&a, &b)| [a, b]).collect();
        Ok(Self {
            data,
            x,
            current,
            scale_and_offset: stream.store(&lines)?,
            resident,
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            batches: 0,
        })
    }

    pub fn is_resident(&self) -> bool {
        self.resident.is_some()
    }

    /// Queues the work that makes `batch` the current one, and the model's input.
    pub fn load(&mut self, kernels: &Kernels, batch: &Batch) -> Result<(), Halt> {
        let (main, uploads) = (kernels.gpu.main.stream, kernels.gpu.uploads);
        let (Self { data, x, current, .. }, slot) = (&*self, self.batches % SLOTS);
        let (data, x, current) = (*data, *x, *current);
        self.batches += 1;
        let slot = &mut self.slots[slot];
        slot.consumed.wait("an earlier step")?;
        describe(batch, &mut slot.host);
        let mut end = current.bytes();
        let pixels = match self.resident {
            Some([train, test]) => {
                if ptr::eq(batch.split, &data.train) {
                    train
                } else {
                    test
                }
            }
            None => {
                let size = data.shape.size();
                for &sample in batch.samples {
                    slot.host[end..][..size]
                        .copy_from_slice(&batch.split.pixels[sample as usize * size..][..size]);
                    end += size;
                }
                slot.device.slice(current.bytes()..end)
            }
        };
        uploads.send(&slot.host, slot.device.slice(0..end))?;
        main.follow(uploads)?;
        kernels.gather.launch(
            main,
            threads(x.packs()),
            &[
                &slot.device.at(),
                &slot.device.slice(current.step.bytes..end).at(),
                &pixels.at(),
                &self.scale_and_offset.at(),
                &current.step.at(),
                &current.samples.at(),
                &x.memory.at(),
                &Extent::from(x.shape),
                &(data.shape.channels as u32),
                &u32::from(self.resident.is_some()),
                &x.packs(),
            ],
        )?;
        Ok(main.record(slot.consumed)?)
    }
}

fn describe(batch: &Batch, slot: &mut [u8]) {
    let samples = batch.samples.len() as u32;
    let step = match batch.training {
        Some(training) => Step {
            number: training.step,
            dropout_stream: training.dropout.state(),
            loss_weight: training.loss_weight,
            samples,
        },
        None => Step { number: 0, dropout_stream: 0, loss_weight: 0.0, samples },
    };
    let (head, rest) = slot.split_at_mut(size_of::<Step>());
    head.copy_from_slice(bytemuck::bytes_of(&step));
    for (to, &index) in rest.chunks_exact_mut(size_of::<Sample>()).zip(batch.samples) {
        to.copy_from_slice(bytemuck::bytes_of(&Sample {
            index,
            label: batch.split.labels[index as usize],
        }));
    }
}
