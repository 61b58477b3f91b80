//! What happens next. Events and `now` go in and actions come out: no I/O, and no clock.
//!
//! Every task runs an [`agent::Agent`], which looks after its own workers. The first also runs the
//! [`leader::Leader`], which makes every decision that concerns the whole job.

pub mod agent;
pub mod attempt;
mod binding;
pub mod failure;
pub mod layout;
pub mod leader;
mod liveness;
pub mod next_request;
pub mod options;
pub mod protocol;
pub mod signal;
pub mod succession;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod verdict;

use std::time::Instant;

use serde::Serialize;

pub trait Machine {
    type Settings: Serialize;
    type Input: Serialize;
    type Action: Serialize;

    fn new(now: Instant, settings: Self::Settings) -> Self;
    /// [`Self::advance`] follows each call.
    fn handle(&mut self, now: Instant, input: Self::Input);
    /// Runs the timers, and returns all that has been decided since the last call.
    fn advance(&mut self, now: Instant) -> Vec<Self::Action>;
    /// When [`Self::advance`] next has something to do.
    fn deadline(&self) -> Option<Instant>;
    fn assert_invariants(&self);
}
