//! progress.json: how far rank 0 is, written every few seconds.

use std::io;

use ddpl_shared::run_dir::{RunDir, files};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub run: u32,
    pub step: u64,
    pub total: Option<u64>,
    /// It is measured from the workers' first step, and includes pauses.
    pub steps_per_s: Option<f64>,
}

impl Progress {
    pub fn read(run_dir: &RunDir) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(run_dir.progress()).ok()?).ok()
    }

    pub fn write(self, run_dir: &RunDir) -> io::Result<()> {
        files::replace(&run_dir.progress(), format!("{}\n", serde_json::json!(self)).as_bytes())
    }
}
