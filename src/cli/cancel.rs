//! `ddpl cancel`

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::events::{self, RunEvent};
use ddpl_shared::run_dir::{RunDir, claim, files};
use ddpl_shared::text::duration::brief;
use ddpl_shared::text::inert;

use super::watch::wait_while;
use crate::cluster::slurm::controller::{self, SlurmError};
use crate::cluster::slurm::queue::Queue;
use crate::record::submissions::{Submission, SubmittedJob};
use crate::record::{cancel_request, catalogue};
use crate::status::{MetricsWanted, StatusReport};

/// NFS may hide the request for a while, and a full disk may have had no room for it.
const REACTION_TIMEOUT: Duration = Duration::from_secs(15);
const SAVE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(clap::Args)]
pub struct CancelArgs {
    /// A name, a path or a job id
    #[arg(required = true)]
    runs: Vec<PathBuf>,
}

/// A job's cluster, if sbatch named one, and its id.
type JobId<'a> = (Option<&'a str>, &'a str);

struct Target {
    run_dir: RunDir,
    /// The run that is working.
    run: Option<u32>,
    job: Option<String>,
    is_requeued: bool,
    submitted: Option<SubmittedJob>,
}

impl Target {
    /// A job that did not come from `ddpl submit` may have other work, unless ddpl has requeued it.
    fn own_jobs(&self) -> impl Iterator<Item = JobId<'_>> {
        let cluster = self.submitted.as_ref().and_then(|job| job.cluster.as_deref());
        let requeued = self.job.as_deref().filter(|_| self.is_requeued);
        self.submitted.iter().flat_map(ids_of).chain(requeued.map(|id| (cluster, id)))
    }

    fn waiting_jobs(&self) -> impl Iterator<Item = JobId<'_>> {
        self.own_jobs().filter(|&(_, id)| self.run.is_none() || Some(id) != self.job.as_deref())
    }

    fn is_live(&self) -> bool {
        self.run.is_some_and(|run| claim::seems_held(&self.run_dir, run))
    }

    fn has_missed_the_request(&self) -> bool {
        let is_stop = |(_, run, event): &(_, u32, _)| {
            Some(*run) == self.run && matches!(event, RunEvent::Stopping { .. })
        };
        self.is_live()
            && !events::read(&self.run_dir).is_ok_and(|events| events.iter().any(is_stop))
    }
}

type Scancel = fn(&[&str], Option<&str>) -> Result<(), SlurmError>;

fn cancel_jobs<'a>(scancel: Scancel, jobs: impl Iterator<Item = JobId<'a>>) -> Result<()> {
    let mut by_cluster = BTreeMap::<_, BTreeSet<&str>>::new();
    for (cluster, id) in jobs {
        by_cluster.entry(cluster).or_default().insert(id);
    }
    for (cluster, ids) in by_cluster {
        scancel(&Vec::from_iter(ids), cluster).map_err(|why| Error::failed(why.text()))?;
    }
    Ok(())
}

fn ids_of(job: &SubmittedJob) -> impl Iterator<Item = JobId<'_>> {
    job.ids.iter().map(|id| (job.cluster.as_deref(), id.as_str()))
}

/// Asks its job to stop. Returns nothing if there is nothing left to cancel.
fn ask_to_stop(run_dir: RunDir, queue: &Queue) -> Result<Option<Target>> {
    let status = StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|job| queue.state(job))?;
    let (run, name) = (status.live_run(), inert(&run_dir.name()));
    let submitted = Submission::current_job(&run_dir);
    if status.state.is_over() {
        eprintln!("{name} is over already");
    } else {
        let asked = run.map_or(Ok(()), |run| cancel_request::make(&run_dir, run));
        if let Err(why) = &asked
            && files::is_lack_of_room(why)
            && submitted.is_some()
        {
            eprintln!("warning: cannot write to {run_dir}, so scancel will stop the job: {why}");
        } else {
            asked.or_failed(format_args!("cannot write to {run_dir}"))?;
        }
        eprintln!("cancelling {name}{}", if run.is_some() { ", once it has saved" } else { "" });
    }
    let (job, is_requeued) = (status.job_name().cloned(), status.is_requeued());
    // A chain that is over may still have jobs in the queue.
    let has_jobs =
        !status.state.is_over() || submitted.as_ref().is_some_and(|job| job.ids.len() > 1);
    Ok(has_jobs.then_some(Target { run_dir, run, job, is_requeued, submitted }))
}

/// Only an array's own id reaches the elements that are yet to start, and so have no directory.
fn whole_arrays(named: &[RunDir]) -> Vec<SubmittedJob> {
    let groups = named.iter().filter(|run_dir| !run_dir.events().exists());
    groups.filter_map(Submission::latest_job).filter(|job| job.index().is_none()).collect()
}

/// A job that misses the request gets scancel, which leaves it less time to save.
fn wait_for_saves(targets: &[Target]) -> Result<()> {
    wait_while(REACTION_TIMEOUT, || targets.iter().any(Target::has_missed_the_request));
    let unaware = targets.iter().filter(|target| target.has_missed_the_request());
    cancel_jobs(controller::cancel, unaware.flat_map(Target::own_jobs))?;
    wait_while(SAVE_TIMEOUT, || targets.iter().any(Target::is_live));
    Ok(())
}

fn cancel_the_rest(targets: &mut [Target], arrays: &[SubmittedJob]) -> Result<()> {
    // A job may have been requeued just as it was asked to stop.
    for target in targets.iter_mut().filter(|target| target.run.is_some()) {
        let status = StatusReport::read_with(&target.run_dir, MetricsWanted::Latest, &|_| None);
        target.is_requeued = status.is_ok_and(|status| status.is_requeued());
    }
    let own = targets.iter().flat_map(Target::own_jobs);
    cancel_jobs(controller::cancel, own.chain(arrays.iter().flat_map(ids_of)))
}

impl CancelArgs {
    pub fn run(self) -> Result<u8> {
        let named = catalogue::find_all(&self.runs)?;
        let (queue, mut targets) = (Queue::ask(), Vec::new());
        for run_dir in named.iter().cloned().flat_map(catalogue::expand) {
            targets.extend(ask_to_stop(run_dir, &queue)?);
        }
        // Those that wait must not start while the others save.
        let arrays = whole_arrays(&named);
        cancel_jobs(controller::cancel_if_pending, arrays.iter().flat_map(ids_of))?;
        cancel_jobs(controller::cancel, targets.iter().flat_map(Target::waiting_jobs))?;
        wait_for_saves(&targets)?;
        cancel_the_rest(&mut targets, &arrays)?;
        for run_dir in targets.iter().map(|target| &target.run_dir).chain(&named) {
            Submission::note_cancel(run_dir);
        }
        if let Some(Target { run_dir, .. }) = targets.iter().find(|target| target.is_live()) {
            let waited = brief(SAVE_TIMEOUT);
            return Err(Error::failed(format_args!("waited {waited} for {run_dir} to stop")));
        }
        Ok(exit::FINISHED)
    }
}
