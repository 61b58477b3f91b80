//! Worker processes: what they run, how they are watched, and how they are ended.

pub mod keeper;
pub mod program;
pub mod signals;
mod sys;
mod tree;
pub(super) mod worker;
