//! `ddpl resume`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use ddpl_shared::error::{Context, Error, Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::text::inert;

use crate::cluster::slurm::queue::Queue;
use crate::record::catalogue;
use crate::record::submissions::{Submission, SubmittedJob};
use crate::status::{MetricsWanted, RunState, StatusReport};
use crate::submit::queueing::JobToQueue;
use crate::submit::{self, paths};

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

/// Of Slurm's `1-9:2,12%4`.
fn indices(array: &str) -> impl Iterator<Item = u32> {
    let ranges = array.split('%').next().unwrap_or_default().split(',').filter_map(|range| {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?..=last.parse().ok()?).step_by(step.parse::<usize>().ok()?.max(1)))
    });
    ranges.flatten()
}

fn read_script(job: &SubmittedJob) -> Result<String> {
    fs::read_to_string(&job.script)
        .or_input(format_args!("cannot read {}", job.script.display()))
        .map_err(|error| error.help("run ddpl submit again, with this --run-dir"))
}

/// With the elements of an array that never started, and so have no directory.
fn all_runs(named: RunDir) -> Result<Vec<RunDir>> {
    let mut runs = catalogue::members(&named);
    let is_sweep = catalogue::is_sweep(&named);
    if let Some(job) = Submission::latest_job(&named).filter(|it| it.index().is_none() && !is_sweep)
    {
        let (options, _) = submit::take_apart(&read_script(&job)?)?;
        let elements = options.value("array").into_iter().flat_map(indices);
        let elements = elements.map(|index| RunDir::new(named.path().join(index.to_string())));
        runs.extend(elements.filter(|it| !it.events().exists() && !it.submissions().exists()));
    }
    Ok(if runs.is_empty() { vec![named] } else { runs })
}

/// Those that are not resumed would otherwise be taken for elements of the new job.
fn keep_jobs_of_elements(array: RunDir) -> Result<()> {
    for element in all_runs(array)?.iter().filter(|it| !it.submissions().exists()) {
        if let Some(job) = Submission::job_of_element(element) {
            Submission::add_to_member(element, &job.script, &job.ids, job.cluster.as_deref())
                .or_input(format_args!("cannot write to {element}"))?;
        }
    }
    Ok(())
}

impl ResumeArgs {
    pub fn run(self) -> Result<u8> {
        let (named, queue) = (catalogue::find(&self.run)?, Queue::ask());
        let (mut by_script, mut busy) = (BTreeMap::<_, Vec<_>>::new(), None);
        for run_dir in all_runs(named.clone())? {
            let status =
                StatusReport::read_with(&run_dir, MetricsWanted::Latest, &|it| queue.state(it))?;
            if !status.state.is_over() {
                busy = Some(run_dir);
            } else if status.state != RunState::Finished {
                let job = Submission::current_job(&run_dir).ok_or_else(|| {
                    Error::input(format_args!("{run_dir} did not come from ddpl submit"))
                        .help(format_args!("run its command again, with --run-dir {run_dir}"))
                })?;
                by_script.entry(read_script(&job)?).or_default().push((run_dir, job));
            }
        }
        match busy.filter(|_| by_script.is_empty()) {
            Some(busy) => {
                Err(Error::input(format_args!("{} is still queued or running", busy.name()))
                    .help("wait for it, or stop it with ddpl cancel"))
            }
            None if by_script.is_empty() => {
                eprintln!("{} has finished", inert(&named.name()));
                Ok(exit::FINISHED)
            }
            None => by_script
                .iter()
                .try_fold(exit::FINISHED, |_, (script, runs)| self.submit(script, runs)),
        }
    }

    fn submit(&self, script: &str, runs: &[(RunDir, SubmittedJob)]) -> Result<u8> {
        let here = env::current_dir().or_input("cannot find the working directory")?;
        let (mut options, body) = submit::take_apart(script)?;
        ONE_TIME_OPTIONS.iter().for_each(|name| options.remove(name));
        let members = runs.iter().filter_map(|(run_dir, job)| {
            Some((job.index()?, RunDir::new(here.join(run_dir.path()))))
        });
        let members = Vec::from_iter(members);
        let limit = options
            .value("array")
            .and_then(|it| it.split_once('%'))
            .map(|(_, most)| format!("%{most}"));
        options.add_words(self.options.iter().cloned())?;
        options.normalise()?;
        paths::anchor_outputs(&mut options, &here)?;
        let (first, job) = &runs[0];
        let mut path = here.join(first.path());
        if !members.is_empty() {
            path.pop();
            keep_jobs_of_elements(RunDir::new(path.clone()))?;
            let list = Vec::from_iter(members.iter().map(|(index, _)| index.to_string())).join(",");
            options.set("array", list + &limit.unwrap_or_default());
        }
        if body.contains(" --frozen ") {
            eprintln!(
                "note: it runs the code that was frozen; for newer code, use ddpl submit again"
            );
        }
        let (run_dir, script) = (&RunDir::new(path), submit::with_directives(&options, body)?);
        let (submission, chain) = (&Submission::next(run_dir), job.ids.len() as u32);
        super::print(
            &JobToQueue { run_dir, submission, options, script, chain, members }
                .queue(&here, || Ok(()))?,
        )
    }
}
