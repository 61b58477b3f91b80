//! The trainer: a worker like any other, which knows its rank and its channel and nothing of Slurm.

pub mod backend;
pub mod collective;
pub mod config;
pub mod data;
mod device;
mod doctor;
mod gpu;
pub mod model;
mod saving;
mod training;

use std::env;
use std::ffi::CStr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ddpl_shared::channel::{self, Client, Request};
use ddpl_shared::error::{Context, Error, ErrorKind, Result, exit};
use ddpl_shared::run_dir::RunDir;
use serde::{Deserialize, Serialize};

use self::config::Config;

pub use self::doctor::{Check, DoctorTask};
pub use self::gpu::count_gpus;
pub use self::training::eval::evaluate;

/// How long a rank that lost a peer waits, so that the peer's own failure is reported first.
const PEER_FAILURE_DELAY: Duration = Duration::from_secs(5);
const IMAGE_CHECK_TIME: Duration = Duration::from_secs(10);

/// What `ddpl train` hands to each of its workers.
#[derive(Serialize, Deserialize)]
pub struct TrainerTask {
    pub config: Config,
    pub allow_changes: bool,
}

/// A worker's environment.
pub struct WorkerEnv {
    pub rank: usize,
    pub ranks: usize,
    master_addr: String,
    pub socket: PathBuf,
    run_dir: RunDir,
    run_number: u32,
    threads: usize,
    /// An index among the visible GPUs.
    gpu: Option<usize>,
}

impl WorkerEnv {
    pub fn from_env() -> Result<Self> {
        fn variable<T: FromStr>(name: &str) -> Result<T> {
            let value = env::var(name).ok().and_then(|text| text.parse().ok());
            value.ok_or_else(|| Error::input(format_args!("{name} is not set or not valid")))
        }
        let path =
            |name| env::var_os(name).map(PathBuf::from).ok_or("not started by ddpl").or_input(name);
        // OpenMP allows a list, for nested parallelism.
        let threads = env::var("OMP_NUM_THREADS")
            .ok()
            .and_then(|list| list.split(',').next()?.trim().parse().ok());
        Ok(Self {
            rank: variable("RANK")?,
            ranks: variable("WORLD_SIZE")?,
            master_addr: variable("MASTER_ADDR")?,
            socket: path(channel::env::SOCKET)?,
            run_dir: RunDir::new(path(channel::env::RUN_DIR)?),
            run_number: variable(channel::env::RUN_NUMBER)?,
            threads: threads
                .unwrap_or(1)
                .clamp(1, std::thread::available_parallelism().map_or(1, usize::from)),
            gpu: env::var_os(channel::env::GPU).map(|_| variable(channel::env::GPU)).transpose()?,
        })
    }
}

/// Why a rank cannot go on.
#[derive(Debug)]
pub enum TrainError {
    Cause(Error),
    /// A restart would only repeat it.
    Final(Error),
    /// A sample cannot be read. The steps before it are sound.
    Data(Error),
    /// Most likely the echo of another rank's failure.
    LostPeer(std::io::Error),
}

impl TrainError {
    fn into_error(self) -> Error {
        match self {
            Self::Cause(error) | Self::Final(error) | Self::Data(error) => error,
            Self::LostPeer(cause) => Error::failed(cause),
        }
    }
}

impl From<Error> for TrainError {
    fn from(error: Error) -> Self {
        Self::Cause(error)
    }
}

pub fn train(task: &TrainerTask) -> Result<u8> {
    work(c"ddpl-trainer", |worker, channel| training::start::train(task, worker, channel))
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
    work(c"ddpl-doctor", |worker, channel| doctor::examine(task, worker, channel))
}

/// Runs one rank, and exits. Errors go to the agent, which prints one for the job.
fn work(
    name: &CStr,
    job: impl FnOnce(&WorkerEnv, &mut Client) -> Result<(), TrainError>,
) -> Result<u8> {
    let _ = nix::sys::prctl::set_name(name);
    let worker = WorkerEnv::from_env()?;
    let threads = rayon::ThreadPoolBuilder::new().num_threads(worker.threads).use_current_thread();
    threads.build_global().or_failed("cannot start threads")?;
    let mut channel = Client::connect(&worker.socket)?;
    let code = match job(&worker, &mut channel) {
        Ok(()) => exit::FINISHED,
        Err(TrainError::Cause(error) | TrainError::Data(error)) => {
            fail(&mut channel, error.kind != ErrorKind::Input, error)
        }
        Err(TrainError::Final(error)) => fail(&mut channel, false, error),
        Err(TrainError::LostPeer(_)) if channel.is_closed_within(PEER_FAILURE_DELAY) => {
            exit::FAILED
        }
        Err(TrainError::LostPeer(cause)) => {
            eprintln!("error: the all-reduce failed: {cause}");
            exit::FAILED
        }
    };
    gpu::exit(code)
}

fn fail(channel: &mut Client, transient: bool, error: Error) -> u8 {
    // If this fails the agent has hung up, and has a cause already.
    let _ = channel.tell(&Request::Fail {
        message: error.text(),
        transient,
        node_fault: error.node_fault(),
    });
    error.code()
}
