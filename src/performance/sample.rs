//! What an agent tells the leader every few seconds. Times are in seconds.

use ddpl_shared::system::job_memory::MemoryUse;
use serde::{Deserialize, Serialize};

use crate::record::performance::StepSplit;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub generation: u32,
    pub host: String,
    /// So many have passed since the sample before. The last of a generation has only steps.
    pub seconds: f64,
    pub steps: Vec<(u32, StepWindow)>,
    pub processes: Vec<(u32, ProcessUse)>,
    pub memory: Option<MemoryUse>,
    pub gpus: Vec<GpuSample>,
}

/// The steps that one rank has finished since the sample before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepWindow {
    pub count: u64,
    /// Estimated from those that were timed.
    pub split: StepSplit,
    /// The part of `split.data` in which the rank itself computed, or was ready to.
    pub loading: f64,
    /// It is absent in the trainer, which loads on threads.
    pub loader_workers: Option<u32>,
    /// Medians, which an evaluation among the steps does not move. `own` is all but the waits for
    /// other ranks and for a free CPU.
    pub own: f64,
    pub peers: f64,
}

/// It covers a worker and all its descendants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessUse {
    /// The first of the CPUs that it may use, and how many those are.
    pub cpus: (usize, usize),
    pub running: f64,
    /// Running, or waiting for a free CPU.
    pub runnable: f64,
    /// The part of that which falls to processes without children.
    pub runnable_in_leaves: f64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// What a GPU cannot tell is absent or zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuSample {
    /// This is the task's name for it.
    pub name: String,
    pub uuid: String,
    /// The share of the time in which a kernel ran.
    pub busy: Option<f64>,
    pub memory: MemoryUse,
    pub watts: f64,
    pub processes: u32,
    /// Its clock, as a share of the highest.
    pub speed: Option<f64>,
    pub throttle: Option<Throttle>,
    /// Uncorrected ones, since the agent began.
    pub ecc_errors: u64,
    pub xids: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Throttle {
    Heat,
    /// The board or its power supply has pulled the brake.
    Hardware,
    PowerCap,
}

impl std::ops::AddAssign for ProcessUse {
    fn add_assign(&mut self, more: Self) {
        *self = Self {
            cpus: more.cpus,
            running: self.running + more.running,
            runnable: self.runnable + more.runnable,
            runnable_in_leaves: self.runnable_in_leaves + more.runnable_in_leaves,
            bytes_read: self.bytes_read.saturating_add(more.bytes_read),
            bytes_written: self.bytes_written.saturating_add(more.bytes_written),
        }
    }
}
