//! Which files hold a job's output, over all of its runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{self, RunEvent};

use crate::record::submissions::Submission;

pub struct LogFile {
    pub path: PathBuf,
    /// It is put before each line.
    pub prefix: String,
    /// It is shown before the first line.
    pub heading: Option<String>,
}

/// Looks where `ddpl submit` has Slurm write. An array's file is in the directory above.
fn slurms_file(run_dir: &RunDir, job: &str) -> Option<PathBuf> {
    let places = [run_dir.all_logs(), run_dir.path().join("../logs")];
    places.into_iter().map(|logs| logs.join(format!("slurm-{job}.out"))).find(|path| path.exists())
}

fn ranks(run_dir: &RunDir, run: u32) -> BTreeMap<u32, PathBuf> {
    let entries = fs::read_dir(run_dir.logs(run)).into_iter().flatten().flatten();
    let rank = |name: &str| name.strip_prefix("rank-")?.strip_suffix(".log")?.parse().ok();
    entries.filter_map(|entry| Some((rank(entry.file_name().to_str()?)?, entry.path()))).collect()
}

/// The oldest comes first. Slurm's file is preferred: it has all ranks, and the script's own errors.
pub fn files(run_dir: &RunDir, rank: Option<u32>) -> Result<Vec<LogFile>> {
    let (mut dated, plain) =
        (Vec::new(), |path| LogFile { path, prefix: String::new(), heading: None });
    for (time, run, event) in events::read(run_dir)? {
        let RunEvent::RunStarted { job, element, .. } = event else { continue };
        let of_slurm = element.or(job).and_then(|job| slurms_file(run_dir, &job));
        let heading = Some(format!("run {run}"));
        let mut add =
            |path, prefix| dated.push((time, LogFile { path, prefix, heading: heading.clone() }));
        match (rank, of_slurm) {
            (Some(rank), _) => add(run_dir.rank_log(run, rank), String::new()),
            (None, Some(path)) => dated.push((time, plain(path))),
            (None, None) => {
                for (rank, path) in ranks(run_dir, run) {
                    add(path, format!("[{rank}] "));
                }
                add(run_dir.logs(run).join("ddpl.log"), String::new());
            }
        }
    }
    let submitted =
        Submission::all_jobs(run_dir).into_iter().chain(Submission::job_of_element(run_dir));
    for job in submitted.filter(|_| rank.is_none()) {
        for path in job.ids.iter().filter_map(|id| slurms_file(run_dir, id)) {
            // A job that ended before ddpl started has no run.
            let time = path.metadata().and_then(|file| file.modified()).unwrap_or(job.time);
            if !dated.iter().any(|(_, known)| known.path == path) {
                dated.push((time, plain(path)));
            }
        }
    }
    dated.sort_by_key(|(time, _)| *time);
    Ok(dated.into_iter().map(|(_, file)| file).collect())
}
