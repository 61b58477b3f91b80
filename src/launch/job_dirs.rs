//! The run directories of a batch job of the user's own. After a requeue its script runs again from the
//! top, and may start a command as another step, with other arguments, or in another directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::claim::{self, HolderJob};
use ddpl_shared::run_dir::events::{self, RunEvent};
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir, files, names};

use crate::cluster::slurm::{SlurmJob, variables};
use crate::record::experiment::Experiment;

/// A checksum of each variable's value.
type Variables = BTreeMap<String, u32>;

fn own_variables(job: &SlurmJob) -> Variables {
    let text = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    // A task's host is no sign of which command it belongs to.
    let own = text.filter(|(name, value)| {
        name != "HOSTNAME" && !variables::is_of_job(&job.id.to_string(), name, value)
    });
    own.map(|(name, value)| (name, crc32c::crc32c(value.as_bytes()))).collect()
}

fn variables_file(run_dir: &RunDir) -> PathBuf {
    run_dir.all_logs().join("variables.json")
}

/// They tell apart steps with the same command, as in `SEED=$seed srun ddpl run train.py &`.
pub fn record_variables(job: &SlurmJob, run_dir: &RunDir) -> io::Result<()> {
    let record = serde_json::json!(own_variables(job)).to_string();
    files::write_private(&variables_file(run_dir), record.as_bytes())
}

/// Those that are named after the job, in the order of their steps.
pub fn named_after(job: &SlurmJob) -> Vec<RunDir> {
    let prefix = format!("{}.", job.name());
    let mut names = names::list(DEFAULT_ROOT.as_ref()).unwrap_or_default();
    names.retain(|name| name.as_bytes().starts_with(prefix.as_bytes()));
    names.sort_by_key(|name| (name.len(), name.clone()));
    names.iter().map(|name| RunDir::new(Path::new(DEFAULT_ROOT).join(name))).collect()
}

fn is_of_this_run(holder: &HolderJob, job: &SlurmJob) -> bool {
    holder.id == job.exact_id() && holder.requeues == job.requeues
}

/// The default directory of a step: the one that its command had before a requeue, whatever step that
/// was. Every task comes to the same answer, before and after the leader has claimed it.
pub fn of_step(job: &SlurmJob, step: u32, experiment: &Experiment) -> PathBuf {
    let by_number = Path::new(DEFAULT_ROOT).join(format!("{}.{step}", job.name()));
    if job.requeues == 0 {
        return by_number;
    }
    let holder =
        |run_dir: &RunDir| claim::last_job(run_dir).filter(|holder| is_of_this_run(holder, job));
    let all = named_after(job);
    if let Some(own) =
        all.iter().find(|run_dir| holder(run_dir).is_some_and(|holder| holder.step == Some(step)))
    {
        return own.path().into();
    }
    let alike =
        all.iter().filter(|run_dir| Experiment::recorded(run_dir).as_ref() == Some(experiment));
    let alike = Vec::from_iter(alike.map(|run_dir| {
        let recorded = fs::read(variables_file(run_dir)).unwrap_or_default();
        (run_dir, serde_json::from_slice::<Variables>(&recorded).unwrap_or_default())
    }));
    let names = BTreeSet::from_iter(alike.iter().flat_map(|(_, variables)| variables.keys()));
    let is_telling =
        |name: &&String| alike.iter().any(|(_, other)| other.get(*name) != alike[0].1.get(*name));
    let (telling, own) = (Vec::from_iter(names.into_iter().filter(is_telling)), own_variables(job));
    let free = alike.iter().filter(|(run_dir, _)| holder(run_dir).is_none());
    let ranked = free.rev().map(|(run_dir, variables)| {
        let same = telling.iter().filter(|name| variables.get(**name) == own.get(**name)).count();
        ((same, run_dir.path() == by_number), run_dir)
    });
    match ranked.max_by_key(|(rank, _)| *rank) {
        Some(((same, _), run_dir)) if same > 0 || telling.is_empty() => run_dir.path().into(),
        _ if holder(&RunDir::new(by_number.clone())).is_some()
            || alike.iter().any(|(run_dir, _)| run_dir.path() == by_number) =>
        {
            format!("{}-{}", by_number.display(), job.requeues).into()
        }
        _ => by_number,
    }
}

/// A file that says where a job has unfinished work, in a place that no requeue changes.
#[derive(Clone)]
pub struct Bookmark {
    path: PathBuf,
    run_dir: RunDir,
}

fn bookmarks_of(job: &SlurmJob) -> (PathBuf, String) {
    let submitted_from = PathBuf::from(env::var_os("SLURM_SUBMIT_DIR").unwrap_or(".".into()));
    (submitted_from.join(DEFAULT_ROOT), format!(".job-{}-", job.name()))
}

impl Bookmark {
    pub fn new(job: &SlurmJob, run_dir: &RunDir) -> Self {
        let (directory, prefix) = bookmarks_of(job);
        let name = format!("{prefix}{:08x}", crc32c::crc32c(run_dir.path().as_os_str().as_bytes()));
        Self { path: directory.join(name), run_dir: run_dir.clone() }
    }

    /// The job's nodes may not be let write there, which is no reason to stop it.
    pub fn set(&self) {
        let _ = files::write_private(&self.path, self.run_dir.path().as_os_str().as_bytes());
    }

    pub fn remove(&self) {
        let _ = files::remove(&self.path);
    }
}

/// Fails if a requeued job is about to start in a new directory, while the same program's work waits in another.
pub fn refuse_second_start(
    job: &SlurmJob,
    run_dir: &RunDir,
    experiment: &Experiment,
) -> Result<()> {
    let is_this_jobs = |(_, _, event): &(_, _, RunEvent)| matches!(event, RunEvent::RunStarted { job: Some(id), .. } if *id == job.exact_id());
    if job.requeues == 0 || events::read(run_dir)?.iter().any(is_this_jobs) {
        return Ok(());
    }
    let (directory, prefix) = bookmarks_of(job);
    let names = names::list(&directory).unwrap_or_default();
    let marked = names.iter().filter(|name| name.as_bytes().starts_with(prefix.as_bytes()));
    let paths = marked.filter_map(|name| fs::read(directory.join(name)).ok());
    let waits = |earlier: &RunDir| {
        claim::last_job(earlier)
            .is_some_and(|holder| holder.id == job.exact_id() && holder.requeues < job.requeues)
            && Experiment::recorded(earlier).is_some_and(|other| other.has_program_of(experiment))
    };
    let Some(earlier) = paths.map(|path| RunDir::new(OsStr::from_bytes(&path).into())).find(waits)
    else {
        return Ok(());
    };
    Err(Error::input(format_args!("this job has unfinished work in {earlier}, but would now start afresh in the directory {run_dir}"))
        .note("its arguments, variables or --run-dir differ from those before the requeue, as with $(date)")
        .help(format_args!("keep them the same; to go on from that save, submit it again with --run-dir {earlier} --allow-changes")))
}
