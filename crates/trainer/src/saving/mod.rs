//! Checkpoints, and the best weights.

pub mod best;
pub mod checkpoint;
pub mod store;
