//! The launcher, which is the `ddpl` command. It is a library only so that the binary, the tests and the
//! benchmarks can share it: it offers no public API, and anything in it may change.
#![doc(hidden)]

mod checkpoints;
pub mod cli;
pub mod cluster;
mod fetch;
pub mod job;
pub mod launch;
pub mod performance;
pub mod record;
mod source;
mod status;
mod submit;
