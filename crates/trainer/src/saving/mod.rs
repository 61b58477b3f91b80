//! Checkpoints, and the best weights.

pub mod best;
pub mod checkpoint;
pub mod divergence;
pub mod export;
pub mod store;
