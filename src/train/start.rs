//! From a config to the first step: data, model, ring, and the state to start from.

use serde::{Deserialize, Serialize};

use super::backend::State;
use super::backend::cpu::{Cpu, Isa};
use super::checkpoint::{Checkpoint, Position};
use super::collective::{Alone, Collective, tcp};
use super::config::{Config, Device, Length};
use super::data::Dataset;
use super::data::order::Order;
use super::model::Model;
use super::session::{Session, Setting};
use super::store::Store;
use super::{Halt, Place, Task};
use crate::channel::Client;
use crate::config::expand_path;
use crate::error::{Context, Error, Result};

/// What rank 0 tells the others before it broadcasts the state.
#[derive(Serialize, Deserialize)]
struct Opening {
    position: Position,
    config_checksum: u32,
}

pub fn train(task: &Task, place: &Place, channel: &mut Client) -> Result<(), Halt> {
    let config = &task.config;
    if place.has_gpu && config.train.device == Device::Auto {
        return Err(Error::input(
            "this job has GPUs, but this version of ddpl trains on CPUs only",
        )
        .help("ask for no GPU, or set `device = \"cpu\"` under [train] to leave them idle")
        .into());
    }
    let threads = rayon::ThreadPoolBuilder::new().num_threads(place.threads).use_current_thread();
    threads.build_global().or_failed("cannot start threads")?;
    let data = Dataset::load(&config.data)?;
    let model = Model::new(&config.model.layers, data.shape, data.classes)?;
    let store = (place.rank == 0).then_some(Store {
        run_dir: &place.run_dir,
        run_number: place.run_number,
        config,
        model: &model,
    });

    let mut collective: Box<dyn Collective<Gradients = Vec<f32>>> = if place.ranks == 1 {
        Box::new(Alone::default())
    } else {
        let ring = tcp::connect(channel, place.rank, place.ranks, &place.master_addr)?;
        Box::new(tcp::Tcp::new(ring, model.buckets.len()).or_failed("cannot start threads")?)
    };
    let config_checksum = crc32c::crc32c(serde_json::json!(config).to_string().as_bytes());
    let Checkpoint { position, mut state } = if let Some(store) = store {
        let start = resume_or_begin(task, &data, store)?;
        channel.put("opening".into(), &Opening { position: start.position, config_checksum })?;
        start
    } else {
        let opening: Opening = channel.get("opening".into())?;
        if (opening.config_checksum, opening.position.data) != (config_checksum, data.fingerprint())
        {
            let what =
                if opening.config_checksum == config_checksum { "training data" } else { "config" };
            return Err(Error::input(format_args!("this rank's {what} differs from rank 0's"))
                .help("give every node the same files")
                .into());
        }
        Checkpoint {
            position: opening.position,
            state: fresh_state(config, vec![0.0; model.parameter_count()]),
        }
    };
    for buffer in [&mut state.weights].into_iter().chain(&mut state.moments) {
        collective.broadcast(buffer).map_err(Halt::LostPeer)?;
    }

    let samples = data.train.labels.len();
    let order =
        Order::new(samples, config.train.batch_size, config.train.shuffle.then_some(config.seed));
    let (last_step, is_past_end) = match config.train.length {
        Length::Steps(steps) => (steps, position.step > steps),
        Length::Epochs(epochs) => (
            position.step + order.steps_until(position.samples, epochs),
            position.samples > epochs * samples as u64,
        ),
    };
    if position.step >= last_step {
        if let Some(store) = store {
            let step = position.step;
            if is_past_end {
                println!(
                    "already finished: this run is at step {step}, past the end that the config asks for"
                );
            } else {
                println!(
                    "already finished at step {step}; the weights are in {}",
                    store.save_weights(&state.weights)?.display()
                );
            }
        }
        return Ok(());
    }

    let (isa, capacity) =
        (Isa::detect(), config.train.batch_size.min(samples).div_ceil(place.ranks));
    let backend = Cpu::new(isa, &model, &data, state, capacity)?;
    if place.rank == 0 {
        describe(&data, &model, place, isa, position);
    }
    let setting = Setting { config, place, data: &data, model: &model, store, capacity, last_step };
    Session::run(setting, backend, &mut *collective, channel, order, position)
}

fn fresh_state(config: &Config, weights: Vec<f32>) -> State {
    State {
        moments: vec![vec![0.0; weights.len()]; config.optimizer.moment_names().len()],
        weights,
    }
}

fn resume_or_begin(task: &Task, data: &Dataset, store: Store) -> Result<Checkpoint> {
    let fingerprint = data.fingerprint();
    if let Some(mut checkpoint) = store.newest()? {
        if checkpoint.position.data != fingerprint && !task.allow_changes {
            let run_dir = store.run_dir;
            return Err(Error::input(format_args!(
                "{run_dir} was trained on other data than {} (`data.path`)",
                data.name
            ))
            .help("use another --run-dir, or pass --allow-changes to go on with this data"));
        }
        checkpoint.position.data = fingerprint;
        return Ok(checkpoint);
    }
    let weights = match &task.config.model.weights {
        Some(path) => store.model.read_weights(&expand_path(path).map_err(Error::input)?)?,
        None => store.model.random_weights(task.config.seed),
    };
    Ok(Checkpoint {
        position: Position { step: 0, samples: 0, data: fingerprint },
        state: fresh_state(&task.config, weights),
    })
}

fn describe(data: &Dataset, model: &Model, place: &Place, isa: Isa, position: Position) {
    let Dataset { name, shape, classes, train, test, .. } = data;
    println!(
        "{name}: {} training and {} test images of {shape}, in {classes} classes",
        train.labels.len(),
        test.labels.len()
    );
    println!(
        "{} parameters, on the CPU ({}), {} thread(s) a worker",
        model.parameter_count(),
        isa.name(),
        place.threads
    );
    if place.has_gpu {
        eprintln!("warning: `train.device` is \"cpu\", so this job's GPUs are idle");
    }
    if model.outputs > *classes {
        eprintln!(
            "warning: the model has {} outputs, and the data only {classes} classes",
            model.outputs
        );
    }
    if position.step > 0 {
        println!("resuming after step {}", position.step);
    }
}
