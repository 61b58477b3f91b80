//! Worker processes: what they run, how they are watched, and how they are ended.

pub mod container;
pub(super) mod environment;
pub mod init;
mod inspect;
pub mod keeper;
pub mod own_binary;
pub(super) mod private_dir;
pub mod program;
pub mod python;
pub mod signals;
mod spare_readers;
mod starter;
mod symptom;
pub(super) mod sys;
mod tree;
pub(super) mod warm;
pub(super) mod worker;
mod wrappers;
