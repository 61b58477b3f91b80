//! The files of a run directory that only the launcher writes and reads.

pub mod cancel_request;
pub mod catalogue;
pub mod cluster_time;
pub mod ending;
pub mod experiment;
pub mod findings;
pub mod metrics;
pub mod performance;
pub mod progress;
pub mod runs;
pub mod stack_request;
pub mod submissions;
pub mod tensorboard;
