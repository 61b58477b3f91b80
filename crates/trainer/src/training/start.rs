//! From a config to the first step: device, data, model, collective, and the state to start from.

use std::time::Duration;

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::files;
use ddpl_shared::run_dir::kept::KeepRules;
use ddpl_shared::run_dir::parent::Parent;
use ddpl_shared::run_dir::past_work::PastWork;
use serde::{Deserialize, Serialize};

use super::session::Session;
use super::setup::SessionSetup;
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{self, CudaBackend, Kernels};
use crate::backend::{Backend, TrainingState, Workload};
use crate::collective::{self, Collective};
use crate::config::{Config, Length, Precision, TrainConfig};
use crate::data::Dataset;
use crate::data::order::SampleOrder;
use crate::device::compute_device::{ComputeDevice, open_gpu};
use crate::device::tuning;
use crate::gpu::Device;
use crate::model::{Model, OutputSpec};
use crate::saving::checkpoint::{Checkpoint, CheckpointHeader, Position};
use crate::saving::store::CheckpointStore;
use crate::worker::{TrainError, WorkerEnv};

/// Short, since the job's GPUs wait for it.
const IMAGE_CHECK_TIME: Duration = Duration::from_secs(1);

/// What `ddpl train` hands to each of its workers.
#[derive(Serialize, Deserialize)]
pub struct TrainerTask {
    pub config: Config,
    pub allow_changes: bool,
    pub keep: KeepRules,
}

/// What rank 0 tells the others before it broadcasts the state.
#[derive(Serialize, Deserialize)]
struct StateAnnouncement {
    header: CheckpointHeader,
    config_checksum: u32,
    engine: String,
}

pub fn train(
    task: &TrainerTask,
    worker: &WorkerEnv,
    channel: &mut Client,
) -> Result<(), TrainError> {
    let config = &task.config;
    let data = Dataset::load(&config.data, config.augment, config.train.loss)?;
    let model = Model::new(&config.model.architecture, data.shape, data.goal)?;
    let engine = ComputeDevice::choose(
        &config.train,
        worker.gpu.map(|index| {
            let channel = &*channel;
            move || open_gpu(index, channel)
        }),
    )?;
    let spare_store = CheckpointStore {
        run_dir: &worker.run_dir,
        run_number: worker.run_number,
        config,
        model: &model,
    };
    let store = (worker.rank == 0).then_some(spare_store);
    let samples = data.train.samples();
    let order = SampleOrder::new(
        samples,
        config.train.batch_size,
        config.train.shuffle.then_some(config.seed),
    );
    let length = match config.train.length {
        Length::Steps(steps) => steps,
        Length::Epochs(epochs) => order.steps_until(0, epochs),
    };
    let Some(Checkpoint { position, mut state }) =
        agree_on_start(task, &data, &model, &engine, (store, length), channel)?
    else {
        return Ok(());
    };
    let (last_step, is_past_end) = match config.train.length {
        Length::Steps(steps) => (steps, position.step > steps),
        Length::Epochs(epochs) => (
            position.step + order.steps_until(position.samples, epochs),
            position.samples > epochs * samples as u64,
        ),
    };
    if position.step >= last_step {
        if let Some(store) = store {
            say_finished(store, position.step, is_past_end, &state)?;
        }
        return Ok(());
    }

    let share = config.train.batch_size.min(samples).div_ceil(worker.ranks);
    // The batches of a step are made about equal, so that the backend needs the least memory.
    let capacity = share.div_ceil(share.div_ceil(config.train.micro_batch_size.unwrap_or(share)));
    let workload = Workload {
        label_smoothing: config.train.label_smoothing.unwrap_or(0.0) as f32,
        clip_norm: config.train.clip_norm.map(|norm| norm as f32),
        accumulates: capacity < share,
        ..Workload::plain(&model, &data, config.optimizer, capacity)
    };
    let keep = &task.keep;
    let setup =
        SessionSetup { config, worker, data: &data, store, spare_store, capacity, last_step, keep };
    match engine {
        ComputeDevice::Cpu => {
            let mut collective = collective::among_cpus(worker, channel, model.buckets.len())?;
            broadcast(&mut state, &mut *collective)?;
            let isa = Isa::detect();
            let backend = CpuBackend::new(isa, workload, state)?;
            if worker.rank == 0 {
                let device =
                    format!("the CPU ({}), {} thread(s) a worker", isa.name(), worker.threads);
                describe(workload, &device, position);
                warn_of_unmet_wishes(&config.train, worker);
            }
            Session::run(setup, backend, &mut *collective, channel, order, position)
        }
        ComputeDevice::Gpu(gpu, precision) => {
            let kernels = Kernels::compile(&gpu, precision)?;
            let mut collective = collective::among_gpus(&gpu, worker, channel)?;
            broadcast(&mut state, &mut *collective)?;
            let TrainConfig { cuda_graph: graph, deterministic, .. } = config.train;
            let options = cuda::CudaOptions {
                graph,
                resident_data: true,
                sums: (worker.ranks > 1).then_some(config.train.all_reduce_precision),
            };
            let backend = tuning::with_planner(deterministic, store, channel, |planner| {
                CudaBackend::new(&kernels, workload, &{ state }, options, planner)
            })?;
            if worker.rank == 0 {
                let feed = if backend.holds(&data.train) {
                    "on the GPU"
                } else {
                    "streamed from the host"
                };
                describe(
                    workload,
                    &format!("{} in {precision}, with the data {feed}", gpu.device),
                    position,
                );
                if precision == Precision::F32 {
                    warn_of_idle_tensor_cores(gpu.device);
                }
            }
            Session::run(setup, backend, &mut *collective, channel, order, position)
        }
    }
}

/// Finds where to start. Only rank 0's tensors are filled in, and a broadcast follows. There is no
/// start if only the final weights of `length` steps are left.
fn agree_on_start(
    task: &TrainerTask,
    data: &Dataset,
    model: &Model,
    engine: &ComputeDevice,
    (store, length): (Option<CheckpointStore>, u64),
    channel: &mut Client,
) -> Result<Option<Checkpoint>> {
    let config_checksum = crc32c::crc32c(serde_json::json!(task.config).to_string().as_bytes());
    let engine = engine.kind();
    if let Some(store) = store {
        let start = resume_or_begin(task, data, store, length)?;
        let header = start.as_ref().map(Checkpoint::header);
        let announcement =
            header.map(|header| StateAnnouncement { header, config_checksum, engine });
        channel.put("opening".into(), &announcement)?;
        return Ok(start);
    }
    let announcement: Option<StateAnnouncement> = channel.get("opening".into())?;
    let Some(announcement) = announcement else { return Ok(None) };
    let CheckpointHeader { position, scaler } = announcement.header;
    if (announcement.config_checksum, position.data) != (config_checksum, data.train.fingerprint())
    {
        let what = if announcement.config_checksum == config_checksum {
            "training data"
        } else {
            "config"
        };
        return Err(Error::input(format_args!("this rank's {what} differs from rank 0's"))
            .help("give every node the same files"));
    }
    if announcement.engine != engine {
        return Err(Error::input(format_args!("this rank would train {engine}, and rank 0 {}", announcement.engine))
            .help("ask for nodes of one kind, or set `train.device` and `train.precision` to what all have"));
    }
    let state =
        TrainingState::new(model, &task.config.optimizer, vec![0.0; model.parameter_count()]);
    Ok(Some(Checkpoint { position, state: TrainingState { scaler, ..state } }))
}

fn broadcast<G>(
    state: &mut TrainingState,
    collective: &mut dyn Collective<Gradients = G>,
) -> Result<(), TrainError> {
    collective.broadcast(&mut state.weights)?;
    for moment in &mut state.moments {
        collective.broadcast(moment)?;
    }
    Ok(())
}

fn say_finished(
    store: CheckpointStore,
    step: u64,
    is_past_end: bool,
    state: &TrainingState,
) -> Result<()> {
    if is_past_end {
        println!(
            "already finished: this run is at step {step}, past the end that the config asks for"
        );
    } else {
        let path = store.save_weights(&state.weights, step)?;
        println!("already finished at step {step}; the weights are in {}", path.display());
    }
    Ok(())
}

fn resume_or_begin(
    task: &TrainerTask,
    data: &Dataset,
    store: CheckpointStore,
    length: u64,
) -> Result<Option<Checkpoint>> {
    // A restart may have killed a write.
    files::remove_partial(&store.run_dir.checkpoints());
    let fingerprint = data.train.fingerprint();
    if let Some(mut checkpoint) = store.newest()? {
        let step = checkpoint.position.step;
        let is_parents = Parent::read(store.run_dir)?.is_some_and(|parent| parent.step == step);
        if checkpoint.position.data != fingerprint && !task.allow_changes && !is_parents {
            let run_dir = store.run_dir;
            return Err(Error::input(format_args!(
                "{run_dir} was trained on other data than {} (`data.path`)",
                data.name
            ))
            .help("use another --run-dir, or pass --allow-changes to go on with this data"));
        }
        checkpoint.position.data = fingerprint;
        return Ok(Some(checkpoint));
    }
    let past = PastWork::read(store.run_dir)?;
    if past.final_step(store.run_dir) == Some(length) && !task.allow_changes {
        let path = store.run_dir.model();
        println!("already finished at step {length}; the weights are in {}", path.display());
        return Ok(None);
    }
    past.require_checkpoints(store.run_dir)?;
    // A new start will replace the best weights, which may be all that is left of an earlier one.
    let best = store.run_dir.best_model();
    if best.exists() {
        store.keep(&best)?;
    }
    data.check_images(IMAGE_CHECK_TIME)?;
    let weights = store.model.starting_weights(&task.config)?;
    Ok(Some(Checkpoint {
        position: Position { step: 0, samples: 0, data: fingerprint },
        state: TrainingState::new(store.model, &task.config.optimizer, weights),
    }))
}

fn describe(Workload { data, model, .. }: Workload, device: &str, position: Position) {
    let Dataset { name, shape, goal, train, test, .. } = data;
    let inputs = match shape.pixels() {
        1 => format!("samples of {} feature(s)", shape.channels),
        _ => format!("images of {shape}"),
    };
    let targets = match goal {
        OutputSpec::Classes(classes) if data.class_names.is_empty() => {
            format!("in {classes} classes")
        }
        OutputSpec::Classes(classes) => {
            let first = Vec::from_iter(data.class_names.iter().take(3).cloned()).join(", ");
            format!("in {classes} classes ({first}{})", if *classes > 3 { ", ..." } else { "" })
        }
        OutputSpec::Numbers(numbers) => format!("with {numbers} target(s) each"),
    };
    println!(
        "{name}: {} training and {} test {inputs}, {targets}",
        train.samples(),
        test.samples()
    );
    data.warn_of_files_passed_over();
    println!("{} parameters, on {device}", model.trainable);
    if let OutputSpec::Classes(classes) = *goal
        && model.outputs > classes
    {
        eprintln!(
            "warning: the model has {} outputs, and the data only {classes} classes",
            model.outputs
        );
    }
    if position.step > 0 {
        println!("resuming after step {}", position.step);
    }
}

/// Every GPU that ddpl runs on has tensor cores, so this needs no check.
fn warn_of_idle_tensor_cores(device: &Device) {
    let tf32 = if device.supports(Precision::Tf32) {
        ", or \"tf32\" to keep activations in 32 bits"
    } else {
        ""
    };
    eprintln!(
        "warning: in f32 the tensor cores of the {device} are idle, so steps can take several times as long\n  \
         help: set `train.precision` to \"auto\"{tf32}"
    );
}

/// A run on the CPU ignores the settings for GPUs, which the user may not expect.
fn warn_of_unmet_wishes(wishes: &TrainConfig, worker: &WorkerEnv) {
    if worker.gpu.is_some() {
        eprintln!("warning: `train.device` is \"cpu\", so this job's GPUs are idle");
    }
    if let Some(precision) = wishes.precision.filter(|&precision| precision != Precision::F32) {
        eprintln!("warning: `train.precision` is \"{precision}\", but the CPU trains in f32");
    }
    if wishes.all_reduce_precision != Precision::F32 {
        eprintln!("warning: `train.all_reduce_precision` is \"bf16\", but the CPU sums in f32");
    }
}
