//! The trainer: a worker like any other, which knows its rank and its channel and nothing of Slurm.

pub mod backend;
pub mod collective;
pub mod config;
pub mod data;
mod device;
mod doctor;
mod gpu;
pub mod model;
pub mod random;
mod saving;
mod training;
mod worker;

use std::time::Duration;

use ddpl_shared::error::Result;

use self::config::Config;

pub use self::doctor::{Check, DoctorTask};
pub use self::gpu::count_gpus;
pub use self::saving::export::export_weights;
pub use self::training::eval::evaluate;
pub use self::training::report::check_score;
pub use self::training::start::TrainerTask;
pub use self::worker::{TrainError, WorkerEnv};

/// A data set may have millions of images, and a user is waiting for the check.
const IMAGE_CHECK_TIME: Duration = Duration::from_secs(10);

pub fn train(task: &TrainerTask) -> Result<u8> {
    worker::run(c"ddpl-trainer", |worker, channel| training::start::train(task, worker, channel))
}

/// Whether the data can be read, and the model and its starting weights fit it.
pub fn check(config: &Config) -> Result<()> {
    let data = data::Dataset::load(&config.data, config.augment, config.train.loss)?;
    let model = model::Model::new(&config.model.architecture, data.shape, data.goal)?;
    model.starting_weights(config)?;
    data.warn_of_files_passed_over();
    if let unread @ 1.. = data.check_images(IMAGE_CHECK_TIME)? {
        eprintln!("note: {unread} images were not checked, for lack of time");
    }
    Ok(())
}

pub fn doctor(task: DoctorTask) -> Result<u8> {
    worker::run(c"ddpl-doctor", |worker, channel| doctor::examine(task, worker, channel))
}
