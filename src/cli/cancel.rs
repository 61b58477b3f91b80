//! `ddpl cancel`

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};
use ddpl_shared::run_dir::{RunDir, claim, files};
use ddpl_shared::text::duration::brief;
use ddpl_shared::text::inert;

use super::watch::wait_while;
use crate::cluster::slurm::controller::{self, OtherJob, QueueState, SlurmError};
use crate::cluster::slurm::queue::Queue;
use crate::record::submissions::{Submission, SubmittedJob};
use crate::record::{cancel_request, catalogue};
use crate::status::{MetricsWanted, StatusReport};

/// NFS may hide the request for a while, and a full disk may have had no room for it.
const REACTION_TIMEOUT: Duration = Duration::from_secs(15);
const SAVE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(clap::Args)]
pub struct CancelArgs {
    /// A whole name, a path or a job id
    #[arg(required = true)]
    runs: Vec<PathBuf>,
}

/// A job's cluster, if sbatch named one, and its id.
type JobId = (Option<String>, String);

struct Target {
    run_dir: RunDir,
    /// The run that is working, and its job.
    run: Option<u32>,
    working_job: Option<String>,
    is_suspended: bool,
    /// A job that did not come from `ddpl submit` may have other work, unless ddpl has requeued it.
    jobs: BTreeSet<JobId>,
}

impl Target {
    fn waiting_jobs(&self) -> impl Iterator<Item = &JobId> {
        self.jobs.iter().filter(|(_, id)| Some(id) != self.working_job.as_ref())
    }

    fn is_live(&self) -> bool {
        self.run.is_some_and(|run| claim::seems_held(&self.run_dir, run))
    }

    /// Those of the working run, from the start of its stop on.
    fn events_of_stop(&self) -> Vec<RunEvent> {
        let events = events::read(&self.run_dir).unwrap_or_default().into_iter();
        let own = events.filter(|(_, run, _)| Some(*run) == self.run).map(|(_, _, event)| event);
        own.skip_while(|event| !matches!(event, RunEvent::Stopping { .. })).collect()
    }

    fn has_missed_the_request(&self) -> bool {
        self.is_live() && self.events_of_stop().is_empty()
    }

    /// What a run that was working has kept.
    fn ending(&self, status: &StatusReport) -> String {
        let has_saved =
            self.events_of_stop().iter().any(|event| matches!(event, RunEvent::Saved { .. }));
        match status.saved_step {
            Some(step) if has_saved => format!("has saved step {step} and stopped"),
            Some(step) => format!("has stopped with no further save; its last is of step {step}"),
            None => "has stopped, and has reported no save".into(),
        }
    }
}

type Scancel = fn(&[&str], Option<&str>) -> Result<(), SlurmError>;

fn cancel_jobs<'a>(scancel: Scancel, jobs: impl IntoIterator<Item = &'a JobId>) -> Result<()> {
    let mut by_cluster = BTreeMap::<_, BTreeSet<&str>>::new();
    for (cluster, id) in jobs {
        by_cluster.entry(cluster.as_deref()).or_default().insert(id);
    }
    for (cluster, ids) in by_cluster {
        scancel(&Vec::from_iter(ids), cluster).map_err(|why| Error::failed(why.text()))?;
    }
    Ok(())
}

/// The id of an old submission may be another job's by now, or on another cluster with the same disk.
fn is_still_queued(submitted: &SubmittedJob, id: &str, queue: &Queue) -> bool {
    let cluster = submitted.cluster.as_deref();
    let job = OtherJob { id, cluster, is_this_users: submitted.is_this_users };
    let is_own = |script: String| {
        Path::new(&script).canonicalize().ok() == submitted.files.script().canonicalize().ok()
    };
    queue.state(job).is_some_and(|state| !state.is_over())
        && controller::script_of(job).is_none_or(is_own)
}

/// Those of the last submission are taken without a question, unless the run is over.
fn submitted_jobs(mut all: Vec<SubmittedJob>, is_over: bool, queue: &Queue) -> BTreeSet<JobId> {
    let ids = |job: &SubmittedJob, is_sure: bool| {
        let live = job.ids.iter().filter(|id| is_sure || is_still_queued(job, id, queue));
        Vec::from_iter(live.map(|id| (job.cluster.clone(), id.clone())))
    };
    let last = all.pop().map(|job| ids(&job, !is_over)).unwrap_or_default();
    all.iter().flat_map(|job| ids(job, false)).chain(last).collect()
}

/// Those whose last run here has ended in a requeue, and that did not come from `ddpl submit`.
fn requeued_jobs(run_dir: &RunDir, status: &StatusReport, queue: &Queue) -> Vec<JobId> {
    let runs = status.runs.iter();
    let last_outcomes = BTreeMap::from_iter(
        runs.filter_map(|run| Some((run.element.clone().or(run.job.clone())?, run.outcome))),
    );
    let may_run = |id: &String| {
        let state = queue.state(OtherJob { id, cluster: None, is_this_users: true });
        !state.is_some_and(|state| state.is_over())
            && !Submission::has_made(run_dir, std::slice::from_ref(id))
    };
    let requeued =
        last_outcomes.into_iter().filter(|(_, outcome)| *outcome == Some(RunOutcome::Requeued));
    requeued.map(|(id, _)| id).filter(may_run).map(|id| (None, id)).collect()
}

/// Asks its job to stop. Returns nothing if there is nothing left to cancel.
fn ask_to_stop(run_dir: RunDir, queue: &Queue) -> Result<Option<Target>> {
    let status = StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|job| queue.state(job))?;
    let name = inert(&run_dir.name());
    let mut jobs = submitted_jobs(Submission::jobs_of_run(&run_dir), status.state.is_over(), queue);
    jobs.extend(requeued_jobs(&run_dir, &status, queue));
    let unended = status.runs.last().filter(|last| last.outcome.is_none());
    let its_job = unended.and_then(|last| last.element.clone().or(last.job.clone()));
    let is_suspended = its_job.as_deref().is_some_and(|id| {
        queue.state(OtherJob { id, cluster: None, is_this_users: true })
            == Some(QueueState::Suspended)
    });
    // A suspended run has no heartbeat.
    let run = status.live_run().or(unended.filter(|_| is_suspended).map(|last| last.run));
    if run.is_none() && jobs.is_empty() && status.state.is_over() {
        eprintln!("{name} is over already");
        return Ok(None);
    }
    let working_job = its_job.filter(|_| run.is_some());
    let is_own = jobs.iter().any(|(_, id)| Some(id) == working_job.as_ref());
    match run.map_or(Ok(()), |run| cancel_request::make(&run_dir, run)) {
        Err(why) if files::is_lack_of_room(&why) && is_own => {
            eprintln!("warning: cannot write to {run_dir}, so scancel will stop the job: {why}");
        }
        asked => asked.or_failed(format_args!("cannot write to {run_dir}"))?,
    }
    match (is_suspended, is_own) {
        (false, _) => eprintln!("cancelling {name}"),
        (true, true) => eprintln!("cancelling {name}, which is suspended and so cannot save"),
        (true, false) => {
            eprintln!("{name} is suspended, and will stop when Slurm lets its job go on");
            cancel_jobs(controller::cancel, &jobs)?;
            return Ok(None);
        }
    }
    Ok(Some(Target { run_dir, run, working_job, is_suspended, jobs }))
}

/// Only an array's own id reaches the elements that are yet to start, and so have no directory.
fn whole_arrays(named: &[RunDir], queue: &Queue) -> BTreeSet<JobId> {
    let groups = named.iter().filter(|run_dir| !catalogue::members(run_dir).is_empty());
    groups.flat_map(|group| submitted_jobs(Submission::all_jobs(group), false, queue)).collect()
}

/// A job that misses the request gets scancel, which leaves it less time to save.
fn wait_for_saves(targets: &[Target]) -> Result<()> {
    let awake = || targets.iter().filter(|target| !target.is_suspended);
    wait_while(REACTION_TIMEOUT, || awake().any(Target::has_missed_the_request));
    let unaware = awake().filter(|target| target.has_missed_the_request());
    cancel_jobs(controller::cancel, unaware.flat_map(|target| &target.jobs))?;
    wait_while(SAVE_TIMEOUT, || awake().any(Target::is_live));
    Ok(())
}

impl CancelArgs {
    pub fn run(self) -> Result<u8> {
        let named = self.runs.iter().map(|word| catalogue::find_exact(word));
        let named = named.collect::<Result<Vec<_>>>()?;
        let (queue, mut targets) = (Queue::ask(), Vec::new());
        for run_dir in named.iter().cloned().flat_map(catalogue::expand) {
            targets.extend(ask_to_stop(run_dir, &queue)?);
        }
        // Those that wait must not start while the others save.
        let mut rest = whole_arrays(&named, &queue);
        cancel_jobs(controller::cancel_if_pending, &rest)?;
        cancel_jobs(controller::cancel, targets.iter().flat_map(Target::waiting_jobs))?;
        wait_for_saves(&targets)?;
        let mut endings = String::new();
        for target in &targets {
            rest.extend(target.jobs.iter().cloned());
            let Target { run_dir, run: Some(_), .. } = target else { continue };
            let status = StatusReport::read_with(run_dir, MetricsWanted::Latest, &|_| None)?;
            // A job may have been requeued just as it was asked to stop.
            rest.extend(requeued_jobs(run_dir, &status, &queue));
            endings += &format!("{} {}\n", run_dir.name(), target.ending(&status));
        }
        cancel_jobs(controller::cancel, &rest)?;
        for run_dir in targets.iter().map(|target| &target.run_dir).chain(&named) {
            Submission::note_cancel(run_dir);
        }
        if let Some(target) = targets.iter().find(|target| !target.is_suspended && target.is_live())
        {
            let (waited, run_dir) = (brief(SAVE_TIMEOUT), &target.run_dir);
            return Err(Error::failed(format_args!("waited {waited} for {run_dir} to stop")));
        }
        eprint!("{}", inert(&endings));
        Ok(exit::FINISHED)
    }
}
