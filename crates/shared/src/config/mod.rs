//! Reading a TOML config so that every complaint can point at its line.
//!
//! This module knows no keys: the trainer and the command line each read their own sections.

mod document;
mod section;

pub use document::Document;
pub use section::{Field, Section, expand_path};
