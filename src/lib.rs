//! The inside of the `ddpl` command. It is a library only so that the binary, the tests and the
//! benchmarks can share it: it offers no public API, and anything in it may change.
#![doc(hidden)]

pub mod channel;
pub mod cli;
pub mod cluster;
pub mod config;
mod duration;
pub mod error;
mod fetch;
pub mod job;
pub mod job_memory;
pub mod launch;
pub mod node_fault;
mod partition;
pub mod performance;
mod procfs;
pub mod record;
mod shared_library;
mod source;
mod status;
mod submit;
mod subprocess;
mod suspend_aware_clock;
mod text;
pub mod train;
