//! A job as a value, the batch script that is rendered from it, and handing that to sbatch.

pub mod gaps;
mod inherited;
pub mod job;
mod migration;
pub mod options;
pub mod paths;
pub mod queueing;
pub mod sbatch;
mod script;
pub mod sizing;
pub mod sweep;
pub mod warning_signal;
