//! `submissions/N/`: the batch script, the config and the job's id of each `ddpl submit`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{RunDir, files};

pub struct Submission(pub PathBuf);

pub struct SubmittedJob {
    pub id: String,
    /// If sbatch named one.
    pub cluster: Option<String>,
    pub time: SystemTime,
    pub is_this_users: bool,
    pub script: PathBuf,
}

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

    pub fn cluster(&self) -> PathBuf {
        self.0.join("cluster")
    }

    /// The run directories of an array's elements that have started, in order.
    pub fn elements(run_dir: &RunDir) -> Vec<RunDir> {
        let indices = numbered(run_dir.path()).into_iter();
        let elements = indices.map(|index| RunDir::new(run_dir.path().join(index.to_string())));
        elements.filter(|element| !run_dir.events().exists() && element.events().exists()).collect()
    }

    pub fn job_of_element(run_dir: &RunDir) -> Option<SubmittedJob> {
        let index: u32 = run_dir.path().file_name()?.to_str()?.parse().ok()?;
        let array = Self::latest_job(&RunDir::new(run_dir.path().parent()?.into()))?;
        Some(SubmittedJob { id: format!("{}_{index}", array.id), ..array })
    }

    pub fn latest_job(run_dir: &RunDir) -> Option<SubmittedJob> {
        let latest = Self(run_dir.submissions().join(Self::count(run_dir).to_string()));
        let read = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        Some(SubmittedJob {
            id: read(latest.job())?,
            cluster: read(latest.cluster()),
            time: latest.job().metadata().ok()?.modified().ok()?,
            is_this_users: files::is_this_users(&latest.job()),
            script: latest.script(),
        })
    }
}
