//! `ddpl cancel`

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::events::{self, RunEvent};
use ddpl_shared::run_dir::{RunDir, claim, files};
use ddpl_shared::text::duration::brief;
use ddpl_shared::text::inert;

use crate::cluster::slurm::controller::{self, SlurmError};
use crate::cluster::slurm::queue::Queue;
use crate::record::submissions::{Submission, SubmittedJob};
use crate::record::{cancel_request, catalogue};
use crate::status::{MetricsWanted, StatusReport};

/// An older ddpl does not look for the request, and NFS may hide it for a while.
const REACTION_TIMEOUT: Duration = Duration::from_secs(15);
const SAVE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct CancelArgs {
    /// A name, a path or a job id
    #[arg(required = true)]
    runs: Vec<PathBuf>,
}

struct Target {
    run_dir: RunDir,
    /// The run that is working.
    run: Option<u32>,
    job: Option<String>,
    is_requeued: bool,
    /// From `ddpl submit`: all of a chain.
    submitted: Vec<String>,
    cluster: Option<String>,
}

impl Target {
    /// A job that did not come from `ddpl submit` may have other work, unless ddpl has requeued it.
    fn own_jobs(&self) -> impl Iterator<Item = (&Option<String>, &String)> {
        let requeued = self.job.iter().filter(|_| self.is_requeued);
        self.submitted.iter().chain(requeued).map(|id| (&self.cluster, id))
    }

    fn is_live(&self) -> bool {
        self.run.is_some_and(|run| claim::seems_held(&self.run_dir, run))
    }

    fn is_stopping(&self) -> bool {
        let is_stop = |(_, run, event): &(_, u32, _)| {
            Some(*run) == self.run && matches!(event, RunEvent::Stopping { .. })
        };
        events::read(&self.run_dir).is_ok_and(|events| events.iter().any(is_stop))
    }
}

type Scancel = fn(&[&str], Option<&str>) -> Result<(), SlurmError>;

/// One call for each cluster.
fn cancel_jobs<'a>(
    scancel: Scancel,
    jobs: impl Iterator<Item = (&'a Option<String>, &'a String)>,
) -> Result<()> {
    let mut by_cluster = BTreeMap::<_, BTreeSet<&str>>::new();
    jobs.for_each(|(cluster, id)| _ = by_cluster.entry(cluster).or_default().insert(id));
    by_cluster.into_iter().try_for_each(|(cluster, ids)| {
        scancel(&Vec::from_iter(ids), cluster.as_deref()).map_err(|why| Error::failed(why.text()))
    })
}

fn jobs_of(arrays: &[SubmittedJob]) -> impl Iterator<Item = (&Option<String>, &String)> {
    arrays.iter().flat_map(|it| it.ids.iter().map(|id| (&it.cluster, id)))
}

fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while condition() && start.elapsed() < timeout {
        thread::sleep(CHECK_INTERVAL);
    }
}

/// Asks its job to stop. Returns nothing if there is nothing left to cancel.
fn ask_to_stop(run_dir: RunDir, queue: &Queue) -> Result<Option<Target>> {
    let status = StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|it| queue.state(it))?;
    let (run, name) = (status.live_run(), inert(&run_dir.name()));
    let (submitted, cluster) =
        Submission::current_job(&run_dir).map(|it| (it.ids, it.cluster)).unzip();
    let (submitted, cluster) = (submitted.unwrap_or_default(), cluster.flatten());
    if status.state.is_over() {
        eprintln!("{name} is over already");
    } else {
        let asked = run.map_or(Ok(()), |run| cancel_request::make(&run_dir, run));
        if let Err(why) = &asked
            && files::is_lack_of_room(why)
            && !submitted.is_empty()
        {
            eprintln!("warning: cannot write to {run_dir}, so scancel will stop the job: {why}");
        } else {
            asked.or_failed(format_args!("cannot write to {run_dir}"))?;
        }
        eprintln!("cancelling {name}{}", if run.is_some() { ", once it has saved" } else { "" });
    }
    let (job, is_requeued) = (status.job_name().cloned(), status.is_requeued());
    // A chain that is over may still have jobs in the queue.
    let has_jobs = !status.state.is_over() || submitted.len() > 1;
    Ok(has_jobs.then_some(Target { run_dir, run, job, is_requeued, submitted, cluster }))
}

impl CancelArgs {
    pub fn run(self) -> Result<u8> {
        let named =
            self.runs.iter().map(|word| catalogue::find(word)).collect::<Result<Vec<_>>>()?;
        let (queue, mut targets) = (Queue::ask(), Vec::new());
        for run_dir in named.iter().cloned().flat_map(catalogue::expand) {
            targets.extend(ask_to_stop(run_dir, &queue)?);
        }
        // With the elements that are yet to start, and have no directory.
        let arrays =
            named.iter().filter(|it| !it.events().exists()).filter_map(Submission::latest_job);
        let arrays = Vec::from_iter(arrays.filter(|it| it.index().is_none()));
        // Those that wait must not start meanwhile.
        cancel_jobs(controller::cancel_if_pending, jobs_of(&arrays))?;
        let waiting = targets.iter().flat_map(|it| {
            it.own_jobs().filter(|&(_, id)| it.run.is_none() || Some(id) != it.job.as_ref())
        });
        cancel_jobs(controller::cancel, waiting)?;
        let is_deaf = |it: &&Target| it.is_live() && !it.is_stopping();
        wait_while(REACTION_TIMEOUT, || targets.iter().any(|it| is_deaf(&it)));
        cancel_jobs(controller::cancel, targets.iter().filter(is_deaf).flat_map(Target::own_jobs))?;
        wait_while(SAVE_TIMEOUT, || targets.iter().any(Target::is_live));

        // One may have been requeued just then.
        for target in targets.iter_mut().filter(|it| it.run.is_some()) {
            let status = StatusReport::read_with(&target.run_dir, MetricsWanted::Latest, &|_| None);
            target.is_requeued = status.is_ok_and(|it| it.is_requeued());
        }
        cancel_jobs(
            controller::cancel,
            targets.iter().flat_map(Target::own_jobs).chain(jobs_of(&arrays)),
        )?;
        targets.iter().map(|it| &it.run_dir).chain(&named).for_each(Submission::note_cancel);
        match targets.iter().find(|it| it.is_live()) {
            Some(it) => Err(Error::failed(format_args!(
                "waited {} for {} to stop",
                brief(SAVE_TIMEOUT),
                it.run_dir
            ))),
            None => Ok(exit::FINISHED),
        }
    }
}
