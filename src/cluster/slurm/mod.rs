//! Slurm: its environment, its host lists and its controller.

pub mod caller;
mod command;
pub mod comment;
pub mod controller;
mod env;
pub mod exclusion;
pub mod hostlist;
pub mod options;
pub mod preemption;
pub mod queue;
pub mod share;
pub mod submitted;
pub mod variables;

pub(super) use self::env::place;
pub use self::env::{ArrayPlace, SlurmJob};
