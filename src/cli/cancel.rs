//! `ddpl cancel`

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use crate::cluster::slurm::controller;
use crate::cluster::slurm::queue::Queue;
use crate::duration::brief;
use crate::error::{Context, Error, Result, exit};
use crate::record::events::{self, RunEvent};
use crate::record::submissions::Submission;
use crate::record::{RunDir, cancel_request, catalogue, claim};
use crate::status::{MetricsWanted, StatusReport};
use crate::text::inert;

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
    /// From `ddpl submit`: all of a chain.
    submitted: Vec<String>,
    cluster: Option<String>,
}

impl Target {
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

/// One call for each cluster.
fn cancel_jobs<'a>(jobs: impl Iterator<Item = (&'a Option<String>, &'a String)>) -> Result<()> {
    let mut by_cluster = BTreeMap::<_, BTreeSet<&str>>::new();
    jobs.for_each(|(cluster, id)| _ = by_cluster.entry(cluster).or_default().insert(id));
    by_cluster.into_iter().try_for_each(|(cluster, ids)| {
        controller::cancel(&Vec::from_iter(ids), cluster.as_deref())
            .map_err(|why| Error::failed(why.text()))
    })
}

fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while condition() && start.elapsed() < timeout {
        thread::sleep(CHECK_INTERVAL);
    }
}

impl CancelArgs {
    pub fn run(self) -> Result<u8> {
        let named =
            self.runs.iter().map(|word| catalogue::find(word)).collect::<Result<Vec<_>>>()?;
        let (queue, mut targets) = (Queue::ask(), Vec::new());
        for run_dir in named.iter().cloned().flat_map(catalogue::expand) {
            let status =
                StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|it| queue.state(it))?;
            let (run, name) = (status.live_run(), inert(&run_dir.name()));
            let (submitted, cluster) =
                Submission::current_job(&run_dir).map(|it| (it.ids, it.cluster)).unzip();
            if status.state.is_over() {
                eprintln!("{name} is over already");
                continue;
            }
            run.map_or(Ok(()), |run| cancel_request::make(&run_dir, run))
                .or_failed(format_args!("cannot write to {run_dir}"))?;
            eprintln!(
                "cancelling {name}{}",
                if run.is_some() { ", once it has saved" } else { "" }
            );
            let (submitted, cluster) = (submitted.unwrap_or_default(), cluster.flatten());
            targets.push(Target {
                run_dir,
                run,
                job: status.job_name().cloned(),
                submitted,
                cluster,
            });
        }
        // Those that wait must not start meanwhile.
        cancel_jobs(targets.iter().flat_map(|it| {
            let all = it.submitted.iter().chain(&it.job);
            all.filter(|&id| it.run.is_none() || Some(id) != it.job.as_ref())
                .map(|id| (&it.cluster, id))
        }))?;
        let is_deaf = |it: &&Target| it.is_live() && !it.is_stopping();
        wait_while(REACTION_TIMEOUT, || targets.iter().any(|it| is_deaf(&it)));
        cancel_jobs(
            targets.iter().filter(is_deaf).filter_map(|it| Some((&it.cluster, it.job.as_ref()?))),
        )?;
        wait_while(SAVE_TIMEOUT, || targets.iter().any(Target::is_live));

        // One may have been requeued just then, and an array may have elements that are yet to start.
        let arrays = Vec::from_iter(
            named.iter().filter(|it| !it.events().exists()).filter_map(Submission::latest_job),
        );
        let was_requeued = |it: &Target| {
            let status =
                StatusReport::read_with(&it.run_dir, MetricsWanted::Latest, &controller::queued);
            it.run.is_some()
                && (!it.submitted.is_empty() || status.is_ok_and(|it| !it.state.is_over()))
        };
        let jobs = targets
            .iter()
            .filter(|it| was_requeued(it))
            .filter_map(|it| Some((&it.cluster, it.job.as_ref()?)));
        cancel_jobs(
            jobs.chain(arrays.iter().flat_map(|it| it.ids.iter().map(|id| (&it.cluster, id)))),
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
