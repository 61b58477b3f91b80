//! What happens next. Events and `now` go in and actions come out: no I/O, and no clock.
//!
//! Every task runs an [`agent::Agent`], which looks after its own workers. The first also runs the
//! [`leader::Leader`], which makes every decision that concerns the whole job.

pub mod agent;
mod binding;
pub mod failure;
pub mod layout;
pub mod leader;
mod liveness;
pub mod options;
pub mod protocol;
pub mod signal;
#[cfg(test)]
mod tests;
