//! Slurm: its environment, its host lists and its controller.

pub mod caller;
mod command;
pub mod comment;
pub mod controller;
mod env;
pub mod exclusion;
pub mod hostlist;
pub mod preemption;
pub mod queue;
pub mod share;
pub mod variables;

pub use self::env::SlurmJob;
pub(super) use self::env::place;
