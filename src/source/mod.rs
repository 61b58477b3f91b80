//! The user's source code: which files it is, what they held, and a frozen copy of them.

pub mod freeze;
mod git;
pub mod snapshot;
mod tree;
