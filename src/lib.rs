//! The inside of the `ddpl` command. It is a library only so that the binary, the tests and the
//! benchmarks can share it: it offers no public API, and anything in it may change.
#![doc(hidden)]

pub mod channel;
pub mod cli;
mod cluster;
mod config;
mod duration;
pub mod error;
mod job;
mod launch;
mod procfs;
mod record;
mod share;
mod subprocess;
pub mod train;
