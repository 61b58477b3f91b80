//! `ddpl resume`

use std::env;
use std::path::PathBuf;

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::inert;

use crate::cluster::slurm::queue::Queue;
use crate::record::catalogue;
use crate::record::submissions::Submission;
use crate::status::{MetricsWanted, RunState, StatusReport};
use crate::submit::job::JobSpec;
use crate::submit::queueing::JobToQueue;
use crate::submit::{gaps, paths};

/// These were meant for the first submission.
const ONE_TIME_OPTIONS: [&str; 4] = ["begin", "deadline", "dependency", "hold"];

#[derive(clap::Args)]
#[command(override_usage = "ddpl resume RUN [SBATCH OPTION]...")]
pub struct ResumeArgs {
    /// A name, a path or a job id. Of a sweep or an array, the unfinished runs are submitted
    run: PathBuf,

    /// Options of sbatch that replace the job's own, such as --time
    #[arg(value_name = "SBATCH OPTION", allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

/// A run that is to go on, with its index if it is an element of an array.
type UnfinishedRun = (Option<u32>, RunDir);

/// With the elements of an array that never started, and so have no directory.
fn all_runs(named: RunDir) -> Result<Vec<RunDir>> {
    let mut runs = catalogue::members(&named);
    if let Some(job) = Submission::latest_job(&named)
        && job.index().is_none()
        && !catalogue::is_sweep(&named)
    {
        for index in JobSpec::of(&job)?.options.array_indices() {
            let element = RunDir::new(named.path().join(index.to_string()));
            if !element.events().exists() && !element.submissions().exists() {
                runs.push(element);
            }
        }
    }
    Ok(if runs.is_empty() { vec![named] } else { runs })
}

/// Those that are not resumed would otherwise be taken for elements of the new job.
fn keep_jobs_of_elements(array: RunDir) -> Result<()> {
    for element in all_runs(array)? {
        if !element.submissions().exists()
            && let Some(job) = Submission::job_of_element(&element)
        {
            job.files
                .add_to_member(&element, &job.ids, job.cluster.as_deref())
                .or_input(format_args!("cannot write to {element}"))?;
        }
    }
    Ok(())
}

impl ResumeArgs {
    pub fn run(self) -> Result<u8> {
        let (named, queue) = (catalogue::find(&self.run)?, Queue::ask());
        // The points of a sweep may come from several submissions.
        let mut jobs = Vec::<(JobSpec, Vec<UnfinishedRun>)>::new();
        let mut busy = None;
        for run_dir in all_runs(named.clone())? {
            let status =
                StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|job| queue.state(job))?;
            if !status.state.is_over() {
                busy = Some(run_dir);
            } else if status.state != RunState::Finished {
                let job = Submission::current_job(&run_dir).ok_or_else(|| {
                    Error::input(format_args!("{run_dir} did not come from ddpl submit"))
                        .help(format_args!("run its command again, with --run-dir {run_dir}"))
                })?;
                let (spec, run) = (JobSpec::of(&job)?, (job.index(), run_dir));
                match jobs.iter_mut().find(|(known, _)| *known == spec) {
                    Some((_, runs)) => runs.push(run),
                    None => jobs.push((spec, vec![run])),
                }
            }
        }
        if jobs.is_empty() {
            if let Some(busy) = busy {
                return Err(Error::input(format_args!(
                    "{} is still queued or running",
                    busy.name()
                ))
                .help("wait for it, or stop it with ddpl cancel"));
            }
            eprintln!("{} has finished", inert(&named.name()));
        }
        for (spec, runs) in jobs {
            self.submit(spec, &runs)?;
        }
        Ok(exit::FINISHED)
    }

    fn submit(&self, mut spec: JobSpec, runs: &[UnfinishedRun]) -> Result<u8> {
        let here = env::current_dir().or_input("cannot find the working directory")?;
        let options = &mut spec.options;
        for name in ONE_TIME_OPTIONS {
            options.remove(name);
        }
        let limit =
            options.value("array").and_then(|array| Some(array[array.find('%')?..].to_owned()));
        // It had gaps only if it was known to save.
        let can_save = spec.is_time_min_auto && options.has("time-min");
        if spec.is_time_min_auto {
            options.set("time-min", gaps::AUTO.into());
        }
        let signal = options.value("signal").map(String::from);
        options.add_words(self.options.iter().cloned())?;
        options.normalise()?;
        if options.value("signal") == signal.as_deref() {
            options.drop_early_signal();
        }
        gaps::check(options, spec.chain > 1)?;
        spec.is_time_min_auto = gaps::choose(options, runs.iter().map(|(_, run)| run), can_save);
        paths::anchor_outputs(options, &here)?;
        let members = runs
            .iter()
            .filter_map(|(index, run)| Some(((*index)?, RunDir::new(here.join(run.path())))));
        let members = Vec::from_iter(members);
        let mut path = here.join(runs[0].1.path());
        if !members.is_empty() {
            path.pop();
            keep_jobs_of_elements(RunDir::new(path.clone()))?;
            let list = Vec::from_iter(members.iter().map(|(index, _)| index.to_string())).join(",");
            options.set("array", list + &limit.unwrap_or_default());
        }
        if spec.is_frozen {
            eprintln!(
                "note: it runs the code that was frozen; for newer code, use ddpl submit again"
            );
        }
        let run_dir = &RunDir::new(path);
        let job =
            JobToQueue { run_dir, submission: &Submission::next(run_dir), spec: &spec, members };
        super::print(&job.queue(&here, || Ok(()))?)
    }
}
