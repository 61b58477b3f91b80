//! Getting batches to the GPU ahead of their steps.
//!
//! The host writes a batch's description into pinned memory, with its pixels unless the data set is
//! on the GPU, where it is then augmented too. One stream copies the description while another is
//! still at work on earlier batches.

use std::ptr;

use bytemuck::Zeroable;
use ddpl_shared::error::Result;

use super::kernels::{Extent, Images, Kernels, Sample, Step, threads};
use super::tensor::GpuTensor;
use crate::backend::{Batch, Workload};
use crate::config::Augment;
use crate::data::{Dataset, Draws, Element, Split, loader};
use crate::gpu::{Event, Memory, Pinned};
use crate::model::OutputSpec;
use crate::worker::TrainError;

/// How many steps the host may run ahead. More would only delay a stop.
const SLOTS: usize = 4;
/// The host converts about this much of a data set at a time.
const UPLOAD_BYTES: usize = 32 << 20;

/// The batch that the GPU is working on, in one allocation.
#[derive(Clone, Copy)]
pub struct CurrentBatch {
    all: Memory,
    pub step: Memory,
    pub samples: Memory,
    /// This is empty for classes, whose labels are in the samples.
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
    x: GpuTensor,
    current: CurrentBatch,
    /// A `Colour` of the kernels for each channel.
    colours: Memory,
    label_smoothing: f32,
    /// The inputs of the training and test sets.
    resident: [Option<Memory>; 2],
    slots: Vec<Slot>,
    batches: usize,
}

impl CurrentBatch {
    pub fn new(kernels: &Kernels, rows: usize, goal: OutputSpec) -> Result<Self> {
        let numbers = if let OutputSpec::Numbers(count) = goal { count } else { 0 };
        let samples = size_of::<Step>();
        let targets = size_of::<Step>() + rows * size_of::<Sample>();
        let all = kernels.gpu.device.allocate(targets + rows * numbers * size_of::<f32>())?;
        let [step, samples, targets] =
            [0..samples, samples..targets, targets..all.bytes].map(|bytes| all.slice(bytes));
        Ok(Self { all, step, samples, targets })
    }
}

impl<'a> Feed<'a> {
    /// Made last, so that the data gets only memory that the model does not need.
    pub fn new(
        kernels: &Kernels,
        Workload { data, label_smoothing, .. }: Workload<'a>,
        x: GpuTensor,
        current: CurrentBatch,
        may_reside: bool,
    ) -> Result<Self, TrainError> {
        let device = kernels.gpu.device;
        let stream = kernels.gpu.uploads;
        let splits = [&data.train, &data.test]
            .map(|split| (may_reside && data.can_reside(split)).then_some(split));
        let samples: usize = splits.iter().flatten().map(|split| split.samples()).sum();
        // The libraries allocate more during the first steps.
        let fits = samples * data.sample_bytes() <= device.memory()?.0 / 2;
        let mut resident = [None; 2];
        for (memory, split) in resident.iter_mut().zip(splits) {
            if fits && let Some(split) = split {
                *memory = Some(upload(kernels, data, split)?);
            }
        }
        let streams = resident.iter().any(Option::is_none);
        let bytes = current.all.bytes + if streams { x.rows * data.sample_bytes() } else { 0 };
        let slot = |_| {
            Ok(Slot {
                host: device.pin(bytes)?,
                device: device.allocate(bytes)?,
                consumed: Event::new(device)?,
            })
        };
        let colours = Vec::from_iter(
            data.means().enumerate().map(|(at, mean)| [data.scale[at], data.offset[at], mean]),
        );
        Ok(Self {
            data,
            x,
            current,
            colours: stream.store(&colours)?,
            label_smoothing,
            resident,
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            batches: 0,
        })
    }

    pub fn resident(&self, split: &Split) -> Option<Memory> {
        self.resident[usize::from(ptr::eq(split, &self.data.test))]
    }

    /// Queues the work that makes `batch` the current one, and the model's input.
    pub fn load(&mut self, kernels: &Kernels, batch: &Batch) -> Result<(), TrainError> {
        let main = kernels.gpu.main.stream;
        let uploads = kernels.gpu.uploads;
        let Self { data, x, current, .. } = *self;
        let resident = self.resident(batch.split);
        let mut end = current.all.bytes;
        let augment = batch.training.map(|training| training.augment);
        let augment = augment.filter(|_| resident.is_some() && data.augment != Augment::default());
        let slot = &mut self.slots[self.batches % SLOTS];
        self.batches += 1;
        slot.consumed.wait("an earlier step")?;
        describe(batch, self.label_smoothing, current, &mut slot.host, |sample| {
            augment.map_or(Draws::zeroed(), |stream| Draws::new(data, stream.fork(sample.into())))
        });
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
                &self.colours.at(),
                &current.all.at(),
                &x.memory.at(),
                &Extent::from(x.shape),
                &Images {
                    sides: [data.shape.height as u32, data.shape.width as u32],
                    colours: data.shape.channels as u32,
                    is_float: (data.element == Element::Float).into(),
                    is_whole_split: resident.is_some().into(),
                    is_augmented: augment.is_some().into(),
                },
                &((current.all.bytes / size_of::<u32>()) as u32),
                &x.packs(),
            ],
        )?;
        Ok(main.record(slot.consumed)?)
    }
}

fn upload(kernels: &Kernels, data: &Dataset, split: &Split) -> Result<Memory, TrainError> {
    let count = split.samples();
    let size = data.sample_bytes();
    let memory = kernels.gpu.device.allocate(count * size)?;
    let at_once = UPLOAD_BYTES.div_ceil(size);
    for first in (0..count).step_by(at_once) {
        let samples = first..count.min(first + at_once);
        let inputs = loader::inputs(
            data,
            split,
            &Vec::from_iter(samples.clone().map(|sample| sample as u32)),
            None,
        )?;
        kernels.gpu.uploads.upload(&inputs, memory.elements(&samples, size))?;
    }
    Ok(memory)
}

fn describe(
    batch: &Batch,
    smoothing: f32,
    current: CurrentBatch,
    slot: &mut [u8],
    draws: impl Fn(u32) -> Draws,
) {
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
    let numbers = bytemuck::cast_slice(&batch.split.numbers);
    let size = current.targets.bytes / (rows.len() / size_of::<Sample>());
    for (row, (to, &index)) in
        rows.chunks_exact_mut(size_of::<Sample>()).zip(batch.samples).enumerate()
    {
        let label = batch.split.labels.get(index as usize).copied().unwrap_or(0);
        to.copy_from_slice(bytemuck::bytes_of(&Sample { index, label, draws: draws(index) }));
        targets[row * size..][..size].copy_from_slice(&numbers[index as usize * size..][..size]);
    }
}
