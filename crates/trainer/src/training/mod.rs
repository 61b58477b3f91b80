//! The loop that trains, how it starts, and how it evaluates.

pub mod eval;
pub mod micro_batches;
pub mod report;
pub mod schedule;
pub mod session;
pub mod setup;
pub mod start;
