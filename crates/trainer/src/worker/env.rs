//! What the agent tells a worker through its environment.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;

use ddpl_shared::channel;
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::RunDir;

pub struct WorkerEnv {
    pub rank: usize,
    pub ranks: usize,
    pub(crate) master_addr: String,
    pub socket: PathBuf,
    pub(crate) run_dir: RunDir,
    pub(crate) run_number: u32,
    pub(crate) threads: usize,
    /// An index among the visible GPUs.
    pub(crate) gpu: Option<usize>,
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
        let gpu = match env::var_os(channel::env::GPU) {
            Some(_) => Some(variable(channel::env::GPU)?),
            None => None,
        };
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
            gpu,
        })
    }
}
