//! Getting batches to the GPU ahead of their steps.
//!
//! The host writes a batch's description into pinned memory, with its pixels unless the data set is
//! on the GPU. One stream copies it while another is still at work on earlier batches.

use std::ptr;

use bytemuck::Zeroable;

use super::kernels::{Extent, Kernels, Sample, Step, threads};
use super::tensor::Tensor;
use crate::error::Result;
use crate::train::Halt;
use crate::train::backend::{Batch, Workload};
use crate::train::data::{Dataset, Element};
use crate::train::gpu::{Event, Memory, Pinned};
use crate::train::model::Goal;

/// How many steps the host may run ahead. More would only delay a stop.
const SLOTS: usize = 4;

/// The batch that the GPU is working on, in one allocation.
#[derive(Clone, Copy)]
pub struct Current {
    all: Memory,
    pub step: Memory,
    pub samples: Memory,
    /// Empty for classes.
    pub targets: Memory,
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
    label_smoothing: f32,
    /// The inputs of the training and test sets.
    resident: [Option<Memory>; 2],
    slots: Vec<Slot>,
    batches: usize,
}

impl Current {
    pub fn new(kernels: &Kernels, rows: usize, goal: Goal) -> Result<Self> {
        let numbers = if let Goal::Numbers(count) = goal { count } else { 0 };
        let (samples, targets) =
            (size_of::<Step>(), size_of::<Step>() + rows * size_of::<Sample>());
        let all = kernels.gpu.device.allocate(targets + rows * numbers * size_of::<f32>())?;
        let [step, samples, targets] =
            [0..samples, samples..targets, targets..all.bytes].map(|it| all.slice(it));
        Ok(Self { all, step, samples, targets })
    }
}

impl<'a> Feed<'a> {
    /// Made last, so that the data gets only memory that the model does not need.
    pub fn new(
        kernels: &Kernels,
        Workload { data, label_smoothing, .. }: Workload<'a>,
        x: Tensor,
        current: Current,
        may_reside: bool,
    ) -> Result<Self, Halt> {
        let (device, stream) = (kernels.gpu.device, kernels.gpu.uploads);
        let ready = [&data.train, &data.test].map(|split| data.ready(split));
        // The libraries allocate more during the first steps.
        let fits =
            ready.iter().flatten().map(|it| it.len()).sum::<usize>() <= device.memory()?.0 / 2;
        let [train, test] =
            ready.map(|it| it.filter(|_| may_reside && fits).map(|it| stream.store(it)));
        let resident = [train.transpose()?, test.transpose()?];
        let streams = resident.iter().any(Option::is_none);
        let bytes = current.all.bytes + if streams { x.rows * data.sample_bytes() } else { 0 };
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
            label_smoothing,
            resident,
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            batches: 0,
        })
    }

    pub fn is_resident(&self) -> bool {
        self.resident[0].is_some()
    }

    /// Queues the work that makes `batch` the current one, and the model's input.
    pub fn load(&mut self, kernels: &Kernels, batch: &Batch) -> Result<(), Halt> {
        let (main, uploads) = (kernels.gpu.main.stream, kernels.gpu.uploads);
        let Self { data, x, current, .. } = *self;
        let slot = &mut self.slots[self.batches % SLOTS];
        self.batches += 1;
        slot.consumed.wait("an earlier step")?;
        describe(batch, self.label_smoothing, current, &mut slot.host);
        let (resident, mut end) =
            (self.resident[usize::from(ptr::eq(batch.split, &data.test))], current.all.bytes);
        if resident.is_none() {
            for input in (0..batch.samples.len()).map(|row| batch.input(data, row)) {
                slot.host[end..][..input.len()].copy_from_slice(input);
                end += input.len();
            }
        }
        uploads.send(&slot.host, slot.device.slice(0..end))?;
        main.follow(uploads)?;
        kernels.gather.launch(
            main,
            threads(x.packs()),
            &[
                &slot.device.at(),
                &resident.unwrap_or(slot.device.slice(current.all.bytes..end)).at(),
                &self.scale_and_offset.at(),
                &current.all.at(),
                &x.memory.at(),
                &Extent::from(x.shape),
                &(data.shape.channels as u32),
                &u32::from(data.element == Element::Float),
                &u32::from(resident.is_some()),
                &((current.all.bytes / size_of::<u32>()) as u32),
                &x.packs(),
            ],
        )?;
        Ok(main.record(slot.consumed)?)
    }
}

fn describe(batch: &Batch, smoothing: f32, current: Current, slot: &mut [u8]) {
    let samples = batch.samples.len() as u32;
    let step = batch.training.map_or(Step { samples, ..Step::zeroed() }, |training| Step {
        number: training.step,
        dropout_stream: training.dropout.state(),
        loss_weight: training.loss_weight,
        lr: training.lr as f32,
        smoothing,
        samples,
    });
    let (head, rest) = slot.split_at_mut(current.step.bytes);
    head.copy_from_slice(bytemuck::bytes_of(&step));
    let (rows, targets) = rest.split_at_mut(current.samples.bytes);
    let (numbers, size) = (
        bytemuck::cast_slice(&batch.split.numbers),
        current.targets.bytes / (rows.len() / size_of::<Sample>()),
    );
    for (row, (to, &index)) in
        rows.chunks_exact_mut(size_of::<Sample>()).zip(batch.samples).enumerate()
    {
        let label = batch.split.labels.get(index as usize).copied().unwrap_or(0);
        to.copy_from_slice(bytemuck::bytes_of(&Sample { index, label }));
        targets[row * size..][..size].copy_from_slice(&numbers[index as usize * size..][..size]);
    }
}
