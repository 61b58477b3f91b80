//! `submissions/N/`: the job, its batch script, its config and its ids, for each `ddpl submit`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use ddpl_shared::run_dir::{RunDir, files, names};

#[derive(Clone)]
pub struct Submission(pub PathBuf);

pub struct SubmittedJob {
    /// A chain has several, in their order.
    pub ids: Vec<String>,
    /// sbatch names it only at a site with several.
    pub cluster: Option<String>,
    pub time: SystemTime,
    pub is_this_users: bool,
    /// The submission that holds its script. For an element of an array, that is the array's.
    pub files: Submission,
    /// By `ddpl cancel`. Slurm soon forgets that, and never knows it of an element that was waiting.
    pub is_cancelled: bool,
}

fn numbers_in(directory: &Path) -> BTreeSet<u32> {
    let names = names::list(directory).unwrap_or_default();
    names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect()
}

impl Submission {
    fn numbered(run_dir: &RunDir, number: u32) -> Self {
        Self(run_dir.submissions().join(number.to_string()))
    }

    fn count(run_dir: &RunDir) -> u32 {
        numbers_in(&run_dir.submissions()).pop_last().unwrap_or(0)
    }

    pub fn next(run_dir: &RunDir) -> Self {
        Self::numbered(run_dir, Self::count(run_dir).saturating_add(1))
    }

    pub fn spec(&self) -> PathBuf {
        self.0.join("job.json")
    }

    pub fn script(&self) -> PathBuf {
        self.0.join("job.sbatch")
    }

    /// In place of a script, an element of an array has the number of the submission that holds it.
    fn of_array(&self) -> PathBuf {
        self.0.join("array-submission")
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    pub fn source(&self) -> PathBuf {
        self.0.join("source")
    }

    pub fn job(&self) -> PathBuf {
        self.0.join("job")
    }

    pub fn cluster(&self) -> PathBuf {
        self.0.join("cluster")
    }

    fn granted(&self) -> PathBuf {
        self.0.join("granted-limit")
    }

    /// In minutes. It is recorded only if the site has lowered the limit of a job with `--time-min`.
    pub fn granted_limit(&self) -> Option<u32> {
        fs::read_to_string(self.granted()).ok()?.trim().parse().ok()
    }

    pub fn record_granted_limit(&self, minutes: u32) -> io::Result<()> {
        fs::write(self.granted(), format!("{minutes}\n"))
    }

    fn cancelled(&self) -> PathBuf {
        self.0.join("cancelled")
    }

    fn latest(run_dir: &RunDir) -> Self {
        Self::numbered(run_dir, Self::count(run_dir))
    }

    /// Only `status` reads it, so a failure does not matter.
    pub fn note_cancel(run_dir: &RunDir) {
        let _ = fs::write(Self::latest(run_dir).cancelled(), "");
    }

    pub fn record(&self, ids: &[String], cluster: Option<&str>) -> io::Result<()> {
        if let Some(name) = cluster {
            fs::write(self.cluster(), format!("{name}\n"))?;
        }
        fs::write(self.job(), ids.join("\n") + "\n")
    }

    /// Tells an element of an array which of this submission's jobs are its own.
    pub fn add_to_member(
        &self,
        member: &RunDir,
        ids: &[String],
        cluster: Option<&str>,
    ) -> io::Result<()> {
        let own = Self::next(member);
        fs::create_dir_all(&own.0)?;
        let number = self.0.file_name().unwrap_or_default();
        fs::write(own.of_array(), format!("{}\n", number.display()))?;
        own.record(ids, cluster)
    }

    pub fn job_of_element(run_dir: &RunDir) -> Option<SubmittedJob> {
        let index: u32 = run_dir.path().file_name()?.to_str()?.parse().ok()?;
        let array = Self::latest_job(&RunDir::new(run_dir.path().parent()?.into()))?;
        let ids = array.ids.iter().map(|id| format!("{id}_{index}")).collect();
        Some(SubmittedJob { ids, ..array })
    }

    fn read(&self) -> Option<SubmittedJob> {
        let read = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let files = match read(self.of_array()) {
            Some(number) => Self(self.0.join("../../../submissions").join(number)),
            None => self.clone(),
        };
        Some(SubmittedJob {
            ids: read(self.job())
                .filter(|ids| !ids.is_empty())?
                .lines()
                .map(String::from)
                .collect(),
            cluster: read(self.cluster()),
            time: self.job().metadata().ok()?.modified().ok()?,
            is_this_users: files::is_this_users(&self.job()),
            files,
            is_cancelled: self.cancelled().exists(),
        })
    }

    pub fn latest_job(run_dir: &RunDir) -> Option<SubmittedJob> {
        Self::latest(run_dir).read()
    }

    /// Its own, or its array's.
    pub fn current_job(run_dir: &RunDir) -> Option<SubmittedJob> {
        Self::latest_job(run_dir).or_else(|| Self::job_of_element(run_dir))
    }

    /// The job that follows `link`, if any does. There is no answer until the chain is recorded.
    pub fn next_in_chain(run_dir: &RunDir, link: &str) -> Option<Option<String>> {
        let ids = Self::current_job(run_dir)?.ids;
        Some(ids.get(ids.iter().position(|id| id == link)? + 1).cloned())
    }

    /// The same with those of earlier submissions, which may still be in the queue.
    pub fn jobs_of_run(run_dir: &RunDir) -> Vec<SubmittedJob> {
        let own = Self::all_jobs(run_dir);
        if own.is_empty() { Vec::from_iter(Self::job_of_element(run_dir)) } else { own }
    }

    /// The one that holds the script of the run's job that goes by one of these ids.
    pub fn that_made(run_dir: &RunDir, ids: &[String]) -> Option<Self> {
        let mut jobs = Self::jobs_of_run(run_dir).into_iter();
        Some(jobs.rfind(|job| job.ids.iter().any(|id| ids.contains(id)))?.files)
    }

    pub fn has_made(run_dir: &RunDir, ids: &[String]) -> bool {
        Self::that_made(run_dir, ids).is_some()
    }

    /// The oldest first.
    pub fn all_jobs(run_dir: &RunDir) -> Vec<SubmittedJob> {
        let all = numbers_in(&run_dir.submissions()).into_iter();
        all.filter_map(|number| Self::numbered(run_dir, number).read()).collect()
    }
}

impl SubmittedJob {
    /// That of an element in its array.
    pub fn index(&self) -> Option<u32> {
        self.ids[0].split_once('_')?.1.parse().ok()
    }
}
