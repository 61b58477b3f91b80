//! `submissions/N/`: the batch script, the config and the job's id of each `ddpl submit`.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use super::RunDir;

pub struct Submission(pub PathBuf);

impl Submission {
    fn count(run_dir: &RunDir) -> u32 {
        let entries = fs::read_dir(run_dir.submissions()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).max().unwrap_or(0)
    }

    pub fn next(run_dir: &RunDir) -> Self {
        Self(run_dir.submissions().join(Self::count(run_dir).saturating_add(1).to_string()))
    }

    pub fn script(&self) -> PathBuf {
        self.0.join("job.sbatch")
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    pub fn job(&self) -> PathBuf {
        self.0.join("job")
    }

    /// With the time of its submission.
    pub fn latest_job(run_dir: &RunDir) -> Option<(String, SystemTime)> {
        let path = Self(run_dir.submissions().join(Self::count(run_dir).to_string())).job();
        Some((
            fs::read_to_string(&path).ok()?.trim().into(),
            path.metadata().ok()?.modified().ok()?,
        ))
    }
}
