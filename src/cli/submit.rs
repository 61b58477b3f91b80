//! `ddpl submit`

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::{Args, FromArgMatches};
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir};
use ddpl_shared::text::{fill, quote};

use super::options::{default_run_dir, short_hash};
use super::submit_check::{CheckedCommand, CommandChecker, USAGE, config_key};
use crate::cluster::slurm::queue::{self, Queue};
use crate::record::catalogue;
use crate::record::submissions::Submission;
use crate::source::freeze::FreezePlan;
use crate::status::{MetricsWanted, StatusReport};
use crate::submit::options::{JobNeeds, SbatchOptions};
use crate::submit::queueing::JobToQueue;
use crate::submit::sweep::{self, SweepAxis, SweepPoint};
use crate::submit::{self, BatchScript, JobCommand, JobCommands, paths, warning_signal};

const INDEX: &str = "%a";
const INDEX_IN_SHELL: &str = "\"$SLURM_ARRAY_TASK_ID\"";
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

    #[arg(hide = true, allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<String>,
}

/// One command, with its run directory.
struct PlannedRun {
    words: Vec<String>,
    checked: CheckedCommand,
    run_dir: RunDir,
}

fn parse_name(text: &str) -> Result<String, String> {
    let is_plain = !text.is_empty() && !text.starts_with(['.', '-']) && !text.contains('/');
    is_plain.then(|| text.into()).ok_or(
        "a name cannot be empty, have a / or start with . or -; for a path, use --run-dir".into(),
    )
}

impl SubmitArgs {
    /// clap cannot tell this command's own flags from sbatch's once it has met one of those, so
    /// this sorts the words and parses again. Returns sbatch's words, and ddpl's command.
    fn take_apart(&mut self) -> Result<(Vec<String>, Vec<String>)> {
        let parser = Self::augment_args(clap::Command::new("ddpl submit").args_override_self(true));
        let (mut own, mut for_sbatch, mut command) = (vec![String::new()], Vec::new(), Vec::new());
        let mut words = env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned());
        while let Some(word) = words.next() {
            let name = word.strip_prefix("--").and_then(|flag| flag.split('=').next());
            match (
                word.as_str(),
                parser.get_arguments().find(|it| name.is_some() && it.get_long() == name),
            ) {
                ("--", _) => break,
                ("train" | "run" | "launch", _) if for_sbatch.is_empty() => {
                    command.push(word);
                    break;
                }
                (_, Some(flag)) => {
                    let lacks_value = flag.get_action().takes_values() && !word.contains('=');
                    own.push(word);
                    own.extend(words.by_ref().take(lacks_value.into()));
                }
                (_, None) => for_sbatch.push(word),
            }
        }
        command.extend(words);
        *self =
            Self::from_arg_matches(&parser.get_matches_from(own)).or_input("invalid options")?;
        if command.is_empty() {
            return Err(Error::input("there is nothing to submit")
                .help(format_args!("put -- before train or run, {USAGE}")));
        }
        if !["train", "run", "launch"].contains(&command[0].as_str()) {
            return Err(Error::input("only train and run can be submitted")
                .help("for a program of your own, write: -- run train.py"));
        }
        if let Some(image) = &self.container {
            // sbatch has an option of the same name, for an OCI bundle.
            match Path::new(image).join("config.json").exists() {
                true => for_sbatch.push(format!("--container={image}")),
                false => command.insert(1, format!("--container={image}")),
            }
        }
        if self.chain.is_some() {
            command.insert(1, "--chained".into());
        }
        Ok((for_sbatch, command))
    }

    fn run_dir(&self, here: &Path, checked: &CheckedCommand, words: &[String]) -> Result<RunDir> {
        let is_given = |word: &String| word.split('=').next() == Some("--run-dir");
        let path = match &self.name {
            Some(_) if words.iter().take(checked.flags_end).any(is_given) => {
                return Err(Error::input("--name and --run-dir both choose the run directory")
                    .help("leave one out"));
            }
            Some(name) => default_run_dir(name),
            None if self.sweep.is_empty() || words.iter().take(checked.flags_end).any(is_given) => {
                checked.run_dir.clone()
            }
            None => {
                let name = checked.run_dir.file_name().unwrap_or_default().to_string_lossy();
                let stem = name.rsplit_once('-').map_or(&*name, |(stem, _)| stem);
                let name = format!("{stem}-sweep-{}", short_hash(&[words, &self.sweep].concat()));
                if checked.run_dir.starts_with(DEFAULT_ROOT) {
                    default_run_dir(&name)
                } else {
                    checked.run_dir.clone()
                }
            }
        };
        Ok(RunDir::new(here.join(path)))
    }

    /// The directory of the whole, and one run or those of a sweep.
    fn plan(&self, words: Vec<String>, here: &Path) -> Result<(RunDir, Vec<PlannedRun>)> {
        let mut checker = CommandChecker {
            skips_files: self.no_check,
            has_setup: !self.setup.is_empty(),
            ..Default::default()
        };
        if self.sweep.is_empty() {
            // Any index does for the checks. A config's own `array` is not known yet.
            let with_index = |word: &String| {
                if word.contains('=') { word.replace(INDEX, "0") } else { word.clone() }
            };
            let checked = checker.check(&Vec::from_iter(words.iter().map(with_index)))?;
            let run_dir = self.run_dir(here, &checked, &words)?;
            return Ok((run_dir.clone(), vec![PlannedRun { words, checked, run_dir }]));
        }
        let axes =
            self.sweep.iter().map(|text| SweepAxis::parse(text)).collect::<Result<Vec<_>>>()?;
        let points = sweep::points(&axes, queue::array_limit())?;
        let is_training = words[0] == "train";
        let keys = Vec::from_iter(
            axes.iter().filter(|_| is_training).map(|axis| config_key(&words, axis)),
        );
        for SweepAxis { name, .. } in &axes {
            if !is_training && !words.iter().any(|word| word.contains(&format!("{{{name}}}"))) {
                return Err(Error::input(format_args!(
                    "no argument has {{{name}}}, so its values would all run the same"
                ))
                .help(format_args!("add one, as in --{name} {{{name}}}")));
            }
            if name.starts_with("slurm.") {
                return Err(Error::input(format_args!(
                    "`{name}` cannot be swept, since one array has one size"
                )));
            }
        }
        let of_point = |point: &SweepPoint, run_dir: &str| {
            let values =
                axes.iter().zip(&point.values).map(|(axis, value)| (&*axis.name, &**value));
            let values = Vec::from_iter(values.chain([("run_dir", run_dir)]));
            let settings =
                keys.iter().zip(&point.values).map(|(key, value)| format!("--set={key}={value}"));
            Vec::from_iter(words.iter().map(|word| fill(word, &values)).chain(settings))
        };
        let mut check = |point: &SweepPoint, words: &[String]| {
            checker
                .check(words)
                .map_err(|error| error.note(format_args!("(in the point {})", point.name)))
        };
        let group = self.run_dir(here, &check(&points[0], &of_point(&points[0], ""))?, &words)?;
        if group.events().exists() {
            return Err(Error::input(format_args!("{group} holds a single run"))
                .help("give the sweep another --name"));
        }
        let runs = points.iter().map(|point| {
            let run_dir = RunDir::new(group.path().join(&point.name));
            let words = of_point(point, paths::as_text(run_dir.path())?);
            Ok(PlannedRun { checked: check(point, &words)?, words, run_dir })
        });
        let runs = runs.collect::<Result<_>>()?;
        Ok((group, runs))
    }

    fn options(
        &self,
        first: &mut PlannedRun,
        for_sbatch: Vec<String>,
        points: usize,
    ) -> Result<SbatchOptions> {
        let mut options = std::mem::take(&mut first.checked.options);
        options.add_words(for_sbatch)?;
        let limit = self.max_parallel.map(|most| format!("%{most}")).unwrap_or_default();
        match (self.sweep.is_empty(), options.has("array")) {
            (false, true) => {
                return Err(Error::input("a sweep makes its own array")
                    .help("leave out --array; --max-parallel limits how many run at once"));
            }
            (false, false) => options.set("array", format!("0-{}{limit}", points - 1)),
            (true, _) if self.max_parallel.is_some() => {
                return Err(Error::input("--max-parallel needs --sweep"));
            }
            (true, true)
                if first.checked.config.is_some()
                    && !first.words.iter().any(|word| word.contains(INDEX)) =>
            {
                eprintln!(
                    "warning: every element will train the same\n  help: {INDEX} is its index, as in --set seed={INDEX}"
                )
            }
            (true, _) => {}
        }
        Ok(options)
    }

    pub fn run(mut self) -> Result<u8> {
        let (for_sbatch, words) = self.take_apart()?;
        let here = env::current_dir().or_input("cannot find the working directory")?;
        let own_path = env::current_exe().or_failed("cannot find ddpl's own path")?;
        let (directory, ddpl) = (paths::as_text(&here)?, paths::as_text(&own_path)?);
        let (run_dir, mut runs) = self.plan(words, &here)?;
        runs.iter().try_for_each(PlannedRun::check_run_dir)?;
        let (count, is_sweep) = (runs.len(), !self.sweep.is_empty());
        let mut options = self.options(&mut runs[0], for_sbatch, count)?;
        let CheckedCommand { launch, config, setup, .. } = &runs[0].checked;
        if !is_sweep && catalogue::is_sweep(&run_dir) {
            return Err(Error::input(format_args!("{run_dir} holds a sweep"))
                .help("give this run another --name"));
        }
        runs[0].warn_of_unfilled_names(is_sweep);
        if !options.has("dependency") && !self.dry_run {
            warn_of_busy_runs(&runs);
        }

        let log = if options.has("array") { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        paths::anchor_outputs(&mut options, &here)?;
        let output = match options.has("output") {
            true => String::new(),
            false => format!("{}/{log}", paths::as_pattern(&run_dir.all_logs())?),
        };
        let needs = JobNeeds {
            name: &run_dir.path().file_name().unwrap_or_default().to_string_lossy(),
            output: &output,
            nodes: launch.options.job.nodes.clone(),
            has_own_lead: launch.options.job.lead.is_some(),
            forbids_requeue: launch.options.job.forbids_requeue(),
        };
        options.complete(&needs)?;
        if let Some(warning) = warning_signal::warning(&options, launch.options.job.notice) {
            eprintln!("warning: {warning}");
        }

        let (submission, has_index) =
            (Submission::next(&run_dir), options.has("array") && !is_sweep);
        // The trainer's config is copied in any case.
        let freezes = self.freeze && config.is_none();
        let program = Some(Path::new(launch.program.file()));
        let frozen = freezes.then(|| FreezePlan::new(program, &self.freeze_also)).transpose()?;
        if freezes && !launch.program.options.has_python_hook {
            return Err(Error::input("--freeze needs the hook that --no-python-hook turns off"));
        }
        let commands = match is_sweep {
            true => JobCommands::Sweep(
                runs.iter().map(|run| run.command(&submission, false, freezes)).collect(),
            ),
            false => JobCommands::One(runs[0].command(&submission, has_index, freezes)),
        };
        let (setup, is_chained) = (&[&setup[..], &self.setup].concat(), self.chain.is_some());
        let script = BatchScript {
            directory,
            setup,
            may_shrink: needs.may_shrink(),
            is_chained,
            ddpl,
            commands,
        };
        let script = submit::with_directives(&options, &script.body())?;
        if self.dry_run {
            return super::print(&script);
        }
        let members =
            (0..).zip(runs.iter().filter(|_| is_sweep).map(|run| run.run_dir.clone())).collect();
        let (run_dir, submission, chain) = (&run_dir, &submission, self.chain.unwrap_or(1));
        let id = JobToQueue { run_dir, submission, options, script, chain, members }.queue(
            &here,
            || {
                frozen.iter().try_for_each(|plan| plan.copy_to(&submission.source()))?;
                let written =
                    config.iter().try_for_each(|(_, text)| fs::write(submission.config(), text));
                written.or_input(format_args!("cannot write to {run_dir}"))
            },
        )?;
        super::print(&id)
    }
}

fn warn_of_busy_runs(runs: &[PlannedRun]) {
    let queue = LazyCell::new(Queue::ask);
    let is_busy = |run: &&PlannedRun| {
        let status =
            StatusReport::read_with(&run.run_dir, MetricsWanted::Latest, &|it| queue.state(it));
        status.is_ok_and(|it| !it.state.is_over())
    };
    if let Some(busy) = runs.iter().find(is_busy) {
        let name = quote(&busy.run_dir.name());
        eprintln!(
            "warning: {name} is queued or running already, and whichever job starts second may fail\n  help: for a second experiment, use another --name"
        );
    }
}

impl PlannedRun {
    /// Braces are common enough in arguments, unless the user means to fill some in.
    fn warn_of_unfilled_names(&self, is_sweep: bool) {
        let launch = &self.checked.launch;
        let (resumes, stages) =
            (launch.program.options.on_resume.is_some(), launch.options.stage.is_some());
        let is_unfilled = |name: &&str| match *name {
            "staged" => !stages,
            "run_dir" | "checkpoint" => !resumes,
            _ => {
                (is_sweep || resumes)
                    && !name.is_empty()
                    && name.chars().all(|c| c.is_alphabetic() || c == '_')
            }
        };
        let words = self.words.iter().map(|word| word.replace("${", ""));
        for word in words {
            for name in word
                .split('{')
                .skip(1)
                .filter_map(|it| Some(it.split_once('}')?.0))
                .filter(is_unfilled)
            {
                eprintln!("warning: nothing fills in {{{name}}}, so the program gets it as it is");
            }
        }
    }

    fn check_run_dir(&self) -> Result<()> {
        let (CheckedCommand { launch, config, .. }, run_dir) = (&self.checked, &self.run_dir);
        paths::as_text(run_dir.path())?;
        launch.experiment.replaces_another(run_dir, launch.options.allow_changes)?;
        let past = PastWork::read(run_dir)?;
        match config.is_some() && past.final_step(run_dir).is_none() {
            true => past.require_checkpoints(run_dir),
            false => Ok(()),
        }
    }

    /// `has_index` in an array that is no sweep.
    fn command(&self, submission: &Submission, has_index: bool, is_frozen: bool) -> JobCommand {
        let path = |path: PathBuf| quote(&path.to_string_lossy());
        let mut words =
            Vec::from_iter(self.words.iter().map(|word| match has_index && word.contains(INDEX) {
                true => Vec::from_iter(word.split(INDEX).map(quote)).join(INDEX_IN_SHELL),
                false => quote(word),
            }));
        self.checked.config.iter().for_each(|&(at, _)| words[at] = path(submission.config()));
        let element = if has_index { format!("/{INDEX_IN_SHELL}") } else { String::new() };
        let run_dir = path(self.run_dir.path().into()) + &element;
        let frozen = is_frozen.then(|| format!(" --frozen {}", path(submission.source())));
        words.insert(
            self.checked.flags_end,
            format!("--run-dir {run_dir}{}", frozen.unwrap_or_default()),
        );
        JobCommand { arguments: words.join(" "), run_dir }
    }
}
