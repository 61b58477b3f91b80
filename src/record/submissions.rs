//! `submissions/N/`: the batch script, the config and the job's id of each `ddpl submit`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::RunDir;

pub struct Submission(pub PathBuf);

fn numbered(directory: &Path) -> BTreeSet<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl Submission {
    fn count(run_dir: &RunDir) -> u32 {
        numbered(&run_dir.submissions()).pop_last().unwrap_or(0)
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

    /// The run directories of an array's elements that have started, in order.
    pub fn elements(run_dir: &RunDir) -> Vec<RunDir> {
        let indices = numbered(run_dir.path()).into_iter();
        let elements = indices.map(|index| RunDir::new(run_dir.path().join(index.to_string())));
        elements.filter(|element| !run_dir.events().exists() && element.events().exists()).collect()
    }

    pub fn job_of_element(run_dir: &RunDir) -> Option<(String, SystemTime)> {
        let index: u32 = run_dir.path().file_name()?.to_str()?.parse().ok()?;
        let (array, time) = Self::latest_job(&RunDir::new(run_dir.path().parent()?.into()))?;
        Some((format!("{array}_{index}"), time))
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
