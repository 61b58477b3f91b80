//! How `ddpl cancel` reaches a leader. Unlike `scancel`, this sets no limit on the save.

use std::io;
use std::path::PathBuf;

use ddpl_shared::run_dir::{RunDir, files, names};

fn path(run_dir: &RunDir, run: u32) -> PathBuf {
    run_dir.claims().join(format!("cancel-{run}"))
}

pub fn make(run_dir: &RunDir, run: u32) -> io::Result<()> {
    files::append(&path(run_dir, run)).map(drop)
}

pub fn is_made(run_dir: &RunDir, run: u32) -> bool {
    names::exists(&path(run_dir, run)).unwrap_or(false)
}
