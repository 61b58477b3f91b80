//! Scoring saved weights on the test set, in one process.

use std::path::Path;

use ddpl_shared::channel::Metrics;
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::files;
use ddpl_shared::text::{inert, table};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use super::micro_batches;
use super::report::Score;
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{self, CudaBackend, Kernels};
use crate::backend::{Backend, TrainingState, Workload};
use crate::collective::SingleRank;
use crate::config::Config;
use crate::data::Dataset;
use crate::device::compute_device::ComputeDevice;
use crate::gpu::Gpu;
use crate::gpu::cudnn::Planner;
use crate::model::{Model, OutputSpec, weights};
use crate::saving::export;
use crate::worker::TrainError;

/// Any size gives the same result, and the job's batch may be meant for many workers.
const LARGEST_BATCH: usize = 64;

pub struct Evaluation {
    score: Score,
    samples: usize,
    /// `[sample][output]`
    outputs: Vec<f32>,
    classes: Vec<Class>,
}

struct Class {
    name: String,
    samples: usize,
    correct: usize,
}

pub fn evaluate(config: &Config, weights: &Path, has_gpu: bool) -> Result<Evaluation> {
    let data = Dataset::load(&config.data, Default::default(), config.train.loss)?;
    data.warn_of_files_passed_over();
    let model = Model::new(&config.model.architecture, data.shape, data.goal)?;
    let mut bytes = weights::read_file(weights)?;
    if export::is_checkpoint(&bytes) {
        bytes.clear();
        export::export_weights(weights, &mut bytes)?;
    }
    let flat = model.read_weights(&bytes, weights, None)?;
    let state = TrainingState::new(&model, &config.optimizer, flat);
    let capacity =
        config.train.micro_batch_size.unwrap_or(config.train.batch_size).min(LARGEST_BATCH);
    let workload = Workload::plain(&model, &data, config.optimizer, capacity);
    let scored = match ComputeDevice::choose(&config.train, has_gpu.then_some(|| Gpu::open(0)))? {
        ComputeDevice::Cpu => score(CpuBackend::new(Isa::detect(), workload, state)?, workload),
        ComputeDevice::Gpu(gpu, precision) => {
            let kernels = Kernels::compile(&gpu, precision)?;
            let options = cuda::CudaOptions { graph: false, resident_data: false, sums: None };
            CudaBackend::new(&kernels, workload, &state, options, &mut Planner::default())
                .and_then(|backend| score(backend, workload))
        }
    };
    scored.map_err(TrainError::into_error)
}

fn score<B: Backend>(
    mut backend: B,
    Workload { model, data, capacity, .. }: Workload,
) -> Result<Evaluation, TrainError> {
    let mut outputs = Vec::new();
    let alone = &mut SingleRank::default();
    let samples = data.test.samples();
    micro_batches::test(&mut backend, alone, data, (0..samples, capacity), |backend, samples| {
        backend.outputs(samples).map(|batch| outputs.extend(batch))
    })?;
    let count = if let OutputSpec::Classes(count) = data.goal { count } else { 0 };
    let mut classes = Vec::from_iter((0..count).map(|index| Class {
        name: data.class_names.get(index).cloned().unwrap_or(index.to_string()),
        samples: 0,
        correct: 0,
    }));
    for (scores, &label) in outputs.chunks(model.outputs).zip(&data.test.labels) {
        let label = label as usize;
        let class = &mut classes[label];
        class.samples += 1;
        class.correct += usize::from(crate::backend::best_guess(scores) == label);
    }
    classes.retain(|class| class.samples > 0);
    let score = Score::gather(backend.take_totals()?, data.goal, alone)?;
    Ok(Evaluation { score, samples, outputs, classes })
}

impl Class {
    fn accuracy(&self) -> f64 {
        self.correct as f64 / self.samples as f64
    }
}

impl Evaluation {
    pub fn text(&self) -> String {
        let rows = self.classes.iter().map(|class| {
            [
                class.name.clone(),
                format!("{:7}", class.samples),
                format!("{:7.2}%", 100.0 * class.accuracy()),
            ]
        });
        let heading =
            self.classes.first().map(|_| ["class", "samples", "accuracy"].map(String::from));
        let table = inert(&table(heading.into_iter().chain(rows).collect()));
        format!("{} samples: {}\n{table}", self.samples, self.score.describe_test())
    }

    pub fn json(&self) -> String {
        let mut values = Metrics::from_iter([("samples".into(), self.samples.into())]);
        self.score.log("", &mut values);
        let classes = (self.classes.iter())
            .map(|class| json!({"name": class.name, "samples": class.samples, "accuracy": class.accuracy()}));
        values.insert("classes".into(), classes.collect());
        format!("{}\n", json!(values))
    }

    pub fn save_outputs(&self, path: &Path) -> Result<()> {
        let shape = vec![self.samples, self.outputs.len() / self.samples];
        let tensor = TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&self.outputs));
        let tensors = vec![("outputs".into(), tensor.map_err(Error::failed)?)];
        std::path::absolute(path)
            .and_then(|path| {
                files::publish_if(&path, |out| weights::write(tensors, [], out), || Ok(()))
            })
            .or_input(format_args!("cannot write {}", path.display()))
    }
}
