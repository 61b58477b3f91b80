//! The run directory. See docs/reference/run-directory.md.

pub mod checkpoints;
pub mod claim;
pub mod events;
pub mod files;
pub mod kept;
pub mod names;
pub mod parent;
pub mod past_work;
pub mod time_request;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

pub const DEFAULT_ROOT: &str = "ddpl-runs";
/// What ddpl writes whether or not any work gets done.
const BOOKKEEPING: [&str; 11] = [
    "kept",
    "parent.json",
    "experiment.json",
    "engines.json",
    "seeds.json",
    "events.jsonl",
    "progress.json",
    "submissions",
    "claims",
    "keys",
    "logs",
];

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// What a user can type for it.
    pub fn name(&self) -> String {
        let shown = self.to_string();
        shown
            .strip_prefix(DEFAULT_ROOT)
            .and_then(|rest| rest.strip_prefix('/'))
            .unwrap_or(&shown)
            .into()
    }

    pub fn experiment(&self) -> PathBuf {
        self.0.join("experiment.json")
    }

    pub fn events(&self) -> PathBuf {
        self.0.join("events.jsonl")
    }

    pub fn metrics(&self) -> PathBuf {
        self.0.join("metrics.jsonl")
    }

    pub fn tensorboard(&self) -> PathBuf {
        self.0.join("tensorboard")
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }

    pub fn loops(&self) -> PathBuf {
        self.0.join("loops")
    }

    pub fn kept(&self) -> PathBuf {
        self.0.join("kept")
    }

    pub fn parent(&self) -> PathBuf {
        self.0.join("parent.json")
    }

    pub fn model(&self) -> PathBuf {
        self.0.join("model.safetensors")
    }

    pub fn best_model(&self) -> PathBuf {
        self.0.join("best.safetensors")
    }

    pub fn engines(&self) -> PathBuf {
        self.0.join("engines.json")
    }

    /// The Python package writes and reads it.
    pub fn seeds(&self) -> PathBuf {
        self.0.join("seeds.json")
    }

    pub fn claims(&self) -> PathBuf {
        self.0.join("claims")
    }

    pub fn keys(&self) -> PathBuf {
        self.0.join("keys")
    }

    pub fn logs(&self, run: u32) -> PathBuf {
        self.all_logs().join(format!("run-{run}"))
    }

    /// Where a run keeps what it has taken out of one of the directory's files.
    pub fn replaced(&self, run: u32, file: &Path) -> PathBuf {
        self.logs(run).join("replaced").join(file.file_name().unwrap_or_default())
    }

    pub fn all_logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn configs(&self) -> PathBuf {
        self.all_logs().join("configs")
    }

    pub fn compile_caches(&self) -> PathBuf {
        self.all_logs().join("compile-caches")
    }

    pub fn traces(&self) -> PathBuf {
        self.all_logs().join("trace")
    }

    pub fn performance(&self) -> PathBuf {
        self.all_logs().join("performance.json")
    }

    pub fn progress(&self) -> PathBuf {
        self.0.join("progress.json")
    }

    pub fn submissions(&self) -> PathBuf {
        self.0.join("submissions")
    }

    pub fn rank_log(&self, run: u32, rank: u32) -> PathBuf {
        self.logs(run).join(format!("rank-{rank}.log"))
    }

    /// Whether workers have left anything here.
    pub fn has_files_from_workers(&self) -> bool {
        !self.files_from_workers().is_empty()
    }

    pub fn files_from_workers(&self) -> Vec<OsString> {
        let is_own = |name: &OsString| {
            BOOKKEEPING.iter().any(|own| name == *own)
                || name.as_encoded_bytes().starts_with(files::PARTIAL_PREFIX.as_bytes())
        };
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name()).filter(|name| !is_own(name)).collect()
    }

    pub fn has_trained_weights(&self) -> bool {
        self.model().exists()
            || names::list(&self.checkpoints()).is_ok_and(|names| !names.is_empty())
    }
}

/// Relative to the working directory where possible, as the user would type it.
impl fmt::Display for RunDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relative = std::env::current_dir().ok().and_then(|here| self.0.strip_prefix(here).ok());
        relative.filter(|path| !path.as_os_str().is_empty()).unwrap_or(&self.0).display().fmt(f)
    }
}
