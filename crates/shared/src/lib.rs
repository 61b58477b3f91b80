//! What the launcher and the trainer share. It offers no public API, and anything in it may change.

pub mod channel;
pub mod config;
pub mod error;
pub mod ranks;
pub mod run_dir;
pub mod system;
pub mod text;
