//! The user's source code: which files it is, what they held, and a frozen copy of them.

mod arguments;
pub mod configs;
pub mod freeze;
pub mod frozen;
mod git;
pub mod snapshot;
pub mod tree;
