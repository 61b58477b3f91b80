//! `ddpl submit`

mod check;
mod plan;
pub mod words;

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::Args;
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::text::quote;

use self::check::USAGE;
use self::plan::PlannedRun;
use self::words::LAUNCHING_COMMANDS;
use crate::checkpoints::branch;
use crate::cluster::slurm::queue::Queue;
use crate::job::options::RequeueMode;
use crate::record::submissions::Submission;
use crate::source::freeze::FreezePlan;
use crate::status::{MetricsWanted, StatusReport};
use crate::submit::job::{FORMAT, INDEX, JobCommands, JobLaunch, JobSpec, Work};
use crate::submit::options::{JobNeeds, SbatchOptions};
use crate::submit::queueing::JobToQueue;
use crate::submit::{gaps, paths, sbatch, sizing, warning_signal};

const MAX_CHAIN: i64 = 1000;

#[derive(Args)]
#[command(override_usage = "ddpl submit [OPTIONS] [SBATCH OPTION]... -- train|run ...")]
pub struct SubmitArgs {
    /// The run's name, which is its directory in ddpl-runs/
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,

    /// Run once for each value, or each combination. For run, it fills {NAME} in the arguments
    #[arg(long, value_name = "NAME=VALUE,...")]
    sweep: Vec<String>,

    /// The most points of the sweep that run at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_parallel: Option<u32>,

    /// Queue so many jobs, one after another, in place of requeues
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_CHAIN))]
    chain: Option<u32>,

    /// Have the job and all its requeues run a copy of the source as it is now
    #[arg(long)]
    freeze: bool,

    /// Copy the source in this directory too
    #[arg(long, value_name = "DIR", requires = "freeze")]
    freeze_also: Vec<PathBuf>,

    /// Start from a checkpoint of another run: its newest, or RUN@STEP, or RUN@best
    #[arg(long, value_name = "RUN[@STEP]")]
    from: Option<String>,

    /// Print the batch script, and submit nothing
    #[arg(long)]
    dry_run: bool,

    /// A line for the script to run first, such as 'module load pytorch'
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    setup: Vec<String>,

    /// An Apptainer or Singularity image to run the workers in
    #[arg(long, value_name = "IMAGE")]
    container: Option<String>,

    /// Do not look at the data or the program, which only the job can see
    #[arg(long)]
    no_check: bool,

    /// From `words::mark_sbatch_options`
    #[arg(long, hide = true)]
    sbatch: Vec<String>,

    #[arg(hide = true, allow_hyphen_values = true, trailing_var_arg = true)]
    command: Vec<String>,
}

fn parse_name(text: &str) -> Result<String, String> {
    let is_plain = !text.is_empty() && !text.starts_with(['.', '-']) && !text.contains('/');
    is_plain.then(|| text.into()).ok_or(
        "a name cannot be empty, have a / or start with . or -; for a path, use --run-dir".into(),
    )
}

impl SubmitArgs {
    pub fn run(mut self) -> Result<u8> {
        self.complete_command()?;
        let here = env::current_dir().or_input("cannot find the working directory")?;
        let (run_dir, mut runs) = self.plan(&here)?;
        runs.iter_mut().try_for_each(PlannedRun::check_run_dir)?;
        let submission = Submission::next(&run_dir);
        let spec = self.job(&here, &run_dir, &runs, &submission)?;
        let checked = &runs[0].checked;
        let mut frozen = None;
        if spec.is_frozen {
            let program = &checked.launch.program;
            if !program.options.has_python_hook {
                return Err(Error::input(
                    "--freeze needs the hook that --no-python-hook turns off",
                ));
            }
            frozen = Some(FreezePlan::new(Some(Path::new(program.file())), &self.freeze_also)?);
        }
        if self.dry_run {
            return super::print(&spec.script()?);
        }
        if !spec.options.has("dependency") {
            warn_of_busy_runs(&runs);
        }
        // An array's elements get their directories only when they start.
        let is_plain_array = self.sweep.is_empty() && spec.options.has("array");
        let branches = runs.iter().filter(|_| !is_plain_array);
        let branches = branches.filter_map(|run| Some((&run.run_dir, run.branch.as_ref()?)));
        let branches = Vec::from_iter(branches.filter(|(_, branch)| branch.is_new()));
        let copy_files = || {
            // The parent may prune the checkpoint while the job waits.
            branches.iter().try_for_each(|(run_dir, branch)| branch.make(run_dir))?;
            if let Some(plan) = &frozen {
                plan.copy_to(&submission.source())?;
            }
            if let Some((_, text)) = &checked.config {
                files::write_private(&submission.config(), text.as_bytes())
                    .or_input(format_args!("cannot write to {run_dir}"))?;
            }
            Ok(())
        };
        let points = runs.iter().filter(|_| !self.sweep.is_empty());
        let members = (0..).zip(points.map(|run| run.run_dir.clone())).collect();
        let job = JobToQueue { run_dir: &run_dir, submission: &submission, spec: &spec, members };
        let queued = job.queue(&here, copy_files);
        if !submission.0.exists() {
            for (run_dir, _) in branches {
                let _ = branch::discard(run_dir).and_then(|()| fs::remove_dir(run_dir.path()));
            }
        }
        super::print(&queued?)
    }

    /// Passes on the flags that are for the job's own ddpl.
    fn complete_command(&mut self) -> Result<()> {
        let Some(name) = self.command.first() else {
            return Err(Error::input("there is nothing to submit")
                .help(format_args!("put -- before train or run, {USAGE}")));
        };
        if !LAUNCHING_COMMANDS.contains(&name.as_str()) {
            return Err(Error::input("only train and run can be submitted")
                .help("for a program of your own, write: -- run train.py"));
        }
        if let Some(image) = &self.container {
            // sbatch has an option of the same name, for an OCI bundle.
            if Path::new(image).join("config.json").exists() {
                self.sbatch.push(format!("--container={image}"));
            } else {
                self.command.insert(1, format!("--container={image}"));
            }
        }
        if let Some(from) = &self.from {
            self.command.insert(1, format!("--from={from}"));
        }
        if self.chain.is_some() {
            self.command.insert(1, "--chained".into());
        }
        Ok(())
    }

    fn job(
        &self,
        here: &Path,
        run_dir: &RunDir,
        runs: &[PlannedRun],
        submission: &Submission,
    ) -> Result<JobSpec> {
        let (first, is_sweep) = (&runs[0], !self.sweep.is_empty());
        let job_options = &first.checked.launch.options.job;
        let mut options = self.sbatch_options(first, runs.len())?;
        first.warn_of_unfilled_names(is_sweep);
        paths::fill_run_dir(&mut options, run_dir.path())?;
        paths::anchor_outputs(&mut options, here)?;
        let log = if options.has("array") { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let mut output = String::new();
        if !options.has("output") {
            output = format!("{}/{log}", paths::as_pattern(&run_dir.all_logs())?);
        }
        let needs = JobNeeds {
            name: &run_dir.path().file_name().unwrap_or_default().to_string_lossy(),
            output: &output,
            nodes: job_options.nodes.clone(),
            has_own_lead: job_options.lead.is_some(),
            forbids_requeue: job_options.forbids_requeue(),
        };
        options.complete(&needs)?;
        if let Some(warning) = warning_signal::warning(&options, job_options.notice) {
            eprintln!("warning: {warning}");
        }
        gaps::check(&options, job_options.is_chained)?;
        let can_save = job_options.expects_channel || job_options.requeue == RequeueMode::Always;
        let is_time_min_auto =
            gaps::choose(&mut options, runs.iter().map(|run| &run.run_dir), can_save);
        let options = sizing::complete(&options, sbatch::would_run);
        // The trainer's config is copied in any case.
        let is_frozen = self.freeze && first.checked.config.is_none();
        let commands = if is_sweep {
            JobCommands::Sweep(
                runs.iter().map(|run| run.command(submission, false, is_frozen)).collect(),
            )
        } else {
            JobCommands::One(first.command(submission, options.has("array"), is_frozen))
        };
        let own_path = env::current_exe().or_failed("cannot find ddpl's own path")?;
        let work = Work::Launch(JobLaunch {
            directory: paths::as_text(here)?.into(),
            setup: [&first.checked.setup[..], &self.setup].concat(),
            ddpl: paths::as_text(&own_path)?.into(),
            may_shrink: needs.may_shrink(),
            is_chained: self.chain.is_some(),
            commands,
        });
        let chain = self.chain.unwrap_or(1);
        Ok(JobSpec { format: FORMAT, options, chain, is_frozen, is_time_min_auto, work })
    }

    /// The config's, then the command line's, and a sweep's array.
    fn sbatch_options(&self, first: &PlannedRun, points: usize) -> Result<SbatchOptions> {
        let mut options = first.checked.options.clone();
        options.add_words(self.sbatch.iter().cloned())?;
        if !self.sweep.is_empty() {
            if options.has("array") {
                return Err(Error::input("a sweep makes its own array")
                    .help("leave out --array; --max-parallel limits how many run at once"));
            }
            let limit = self.max_parallel.map(|most| format!("%{most}")).unwrap_or_default();
            options.set("array", format!("0-{}{limit}", points - 1));
        } else if self.max_parallel.is_some() {
            return Err(Error::input("--max-parallel needs --sweep"));
        } else if options.has("array")
            && first.checked.config.is_some()
            && !first.words.iter().any(|word| word.contains(INDEX))
        {
            eprintln!(
                "warning: every element will train the same\n  help: {INDEX} is its index, as in --set seed={INDEX}"
            )
        }
        Ok(options)
    }
}

fn warn_of_busy_runs(runs: &[PlannedRun]) {
    let queue = LazyCell::new(Queue::ask);
    let is_busy = |run: &&PlannedRun| {
        let status =
            StatusReport::read_with(&run.run_dir, MetricsWanted::Latest, &|job| queue.state(job));
        status.is_ok_and(|status| !status.state.is_over())
    };
    if let Some(busy) = runs.iter().find(is_busy) {
        let name = quote(&busy.run_dir.name());
        eprintln!(
            "warning: {name} is queued or running already, and whichever job starts second may fail\n  help: for a second experiment, use another --name"
        );
    }
}
