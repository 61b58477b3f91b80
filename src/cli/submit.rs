//! `ddpl submit`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::Parser;

use super::options::{default_run_dir, short_hash};
use super::run::LauncherStyle;
use super::{Cli, Command};
use crate::cluster::{Placement, ProcessEnv};
use crate::error::{Context, Error, Result, exit};
use crate::launch::process::container;
use crate::launch::{Launch, RunDirLocation};
use crate::record::RunDir;
use crate::record::past_work::PastWork;
use crate::record::submissions::Submission;
use crate::submit::options::{JobNeeds, SbatchOptions};
use crate::submit::{self, JobCommand, SbatchAnswer, paths, quote, warning_signal};

const INDEX: &str = "%a";
const INDEX_IN_SHELL: &str = "\"$SLURM_ARRAY_TASK_ID\"";
const USAGE: &str = "as in: ddpl submit --nodes=2 --gres=gpu:4 -- train config.toml";

#[derive(clap::Args)]
#[command(override_usage = "ddpl submit [OPTIONS] [SBATCH OPTION]... -- train|run ...")]
pub struct SubmitArgs {
    /// Print the batch script, and submit nothing
    #[arg(long)]
    dry_run: bool,

    /// A line for the script to run first, such as 'module load pytorch'
    #[arg(long, value_name = "LINE")]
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

/// A command that has passed its checks.
struct CheckedCommand {
    launch: Launch,
    run_dir: PathBuf,
    /// Where among its words the config's path is, and that file's text.
    config: Option<(usize, String)>,
    /// Where more flags can go.
    flags_end: usize,
}

fn parse(words: &[String]) -> Result<Command, clap::Error> {
    Cli::try_parse_from([&["ddpl".into()], words].concat()).map(|cli| cli.command)
}

impl SubmitArgs {
    /// clap cannot tell this command's own flags from sbatch's, once it has met one of those.
    fn take_apart(&mut self) -> Result<(Vec<String>, Vec<String>)> {
        let (mut words, mut for_sbatch) = (std::mem::take(&mut self.words).into_iter(), Vec::new());
        while let Some(word) = words.next() {
            match word.as_str() {
                "--" => break,
                "train" | "run" | "launch" if for_sbatch.is_empty() => {
                    return Ok((for_sbatch, [word].into_iter().chain(words).collect()));
                }
                "--dry-run" => self.dry_run = true,
                "--no-check" => self.no_check = true,
                "--setup" => self.setup.extend(words.next()),
                "--container" => self.container = words.next(),
                _ => match word.split_once('=') {
                    Some(("--setup", line)) => self.setup.push(line.into()),
                    Some(("--container", image)) => self.container = Some(image.into()),
                    _ => for_sbatch.push(word),
                },
            }
        }
        match Vec::from_iter(words) {
            command if command.is_empty() => Err(Error::input("there is nothing to submit")
                .help(format_args!("put -- before train or run, {USAGE}"))),
            command => Ok((for_sbatch, command)),
        }
    }

    fn check(&mut self, words: &[String], options: &mut SbatchOptions) -> Result<CheckedCommand> {
        // The job that this may be submitted from has no bearing on the new one.
        let placement = Placement::derive(&ProcessEnv::default())?;
        let (launch, config, operands, name) = match parse(words)
            .unwrap_or_else(|usage| usage.exit())
        {
            Command::Train(mut arguments) => {
                arguments.file.leaves_variables = self.no_check;
                let (document, config) = arguments.file.read()?;
                let slurm = document.root().section("slurm")?;
                options.add_table(&slurm)?;
                let lines = slurm.get("setup").map(|lines| lines.items()).unwrap_or_default();
                let lines = lines.into_iter().map(|line| line.parsed(|text| Ok(text.into())));
                self.setup.splice(..0, lines.collect::<Result<Vec<_>>>()?);
                if !self.no_check {
                    crate::train::check(&config)
                        .map_err(|error| error.note("(--no-check submits it anyway)"))?;
                }
                // The same word may also be the value of a flag.
                let is_the_config = |&at: &usize| {
                    let other = [&words[..at], &["\0".into()], &words[at + 1..]].concat();
                    matches!(parse(&other), Ok(Command::Train(it)) if it.file.config == Path::new("\0"))
                };
                let config =
                    (1..words.len()).find(is_the_config).map(|at| (at, document.source().into()));
                (arguments.prepare(&placement)?, config, 0, String::new())
            }
            Command::Run(arguments) | Command::Launch(arguments) => {
                let program = &words[words.len() - arguments.command.len()..];
                let stem = Path::new(&program[0]).file_stem().unwrap_or_default().to_string_lossy();
                let launch = arguments.prepare(&placement, LauncherStyle::Torchrun)?;
                if !self.no_check {
                    // An absolute path may be in the image.
                    let is_hidden =
                        |script| launch.options.image.is_some() && Path::new(script).is_absolute();
                    if !launch.program.script().is_some_and(is_hidden) {
                        launch
                            .program
                            .check(self.setup.is_empty() && launch.options.image.is_none())?;
                    }
                }
                (launch, None, program.len(), format!("{stem}-{}", short_hash(program)))
            }
            _ => return Err(Error::input("only train and run can be submitted").help(USAGE)),
        };
        if let Some(image) = launch.options.image.as_ref().filter(|_| !self.no_check) {
            container::find_image(image)?;
            self.setup.is_empty().then(container::find_runtime).transpose()?;
        }
        let run_dir = if let RunDirLocation::Stable(path) = &launch.location {
            path.clone()
        } else {
            default_run_dir(&name)
        };
        let flags = &words[..words.len() - operands];
        let flags_end = flags.iter().position(|word| word == "--").unwrap_or(flags.len());
        Ok(CheckedCommand { launch, run_dir, config, flags_end })
    }

    pub fn run(mut self) -> Result<u8> {
        let ((mut for_sbatch, mut words), mut options) =
            (self.take_apart()?, SbatchOptions::default());
        if let Some(image) = &self.container {
            // sbatch has an option of the same name, for an OCI bundle.
            match Path::new(image).join("config.json").exists() {
                true => for_sbatch.push(format!("--container={image}")),
                false => words.insert(1, format!("--container={image}")),
            }
        }
        // Any index does for the checks. A config's own `array` is not known yet.
        let with_index = |word: &String| {
            if word.contains('=') { word.replace(INDEX, "0") } else { word.clone() }
        };
        let CheckedCommand { launch, run_dir, config, flags_end } =
            self.check(&Vec::from_iter(words.iter().map(with_index)), &mut options)?;
        options.add_words(for_sbatch)?;
        let here = env::current_dir().or_input("cannot find the working directory")?;
        let (run_dir, is_array) = (RunDir::new(here.join(run_dir)), options.has("array"));
        launch.experiment.replaces_another(&run_dir, launch.options.allow_changes)?;
        let past = PastWork::read(&run_dir)?;
        if config.is_some() && past.final_step(&run_dir).is_none() {
            past.require_checkpoints(&run_dir)?;
        }

        let log = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let own_path = env::current_exe().or_failed("cannot find ddpl's own path")?;
        [&here, run_dir.path(), &own_path]
            .into_iter()
            .try_for_each(|it| paths::as_text(it).map(drop))?;
        let given_output = options.value("output").map(String::from);
        paths::anchor_outputs(&mut options, &here)?;
        let output = match given_output {
            Some(_) => String::new(),
            None => format!("{}/{log}", paths::as_pattern(&run_dir.all_logs())?),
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
        if is_array && config.is_some() && !words.iter().any(|word| word.contains(INDEX)) {
            eprintln!(
                "warning: every element will train the same\n  help: {INDEX} is its index, as in --set seed={INDEX}"
            );
        }
        let (submission, path) =
            (Submission::next(&run_dir), |path: &Path| quote(&path.to_string_lossy()));
        let mut words =
            Vec::from_iter(words.iter().map(|word| match is_array && word.contains(INDEX) {
                true => Vec::from_iter(word.split(INDEX).map(quote)).join(INDEX_IN_SHELL),
                false => quote(word),
            }));
        config.iter().for_each(|&(at, _)| words[at] = path(&submission.config()));
        let element = if is_array { format!("/{INDEX_IN_SHELL}") } else { String::new() };
        let of_job = format!("{}{element}", path(run_dir.path()));
        words.insert(flags_end, format!("--run-dir {of_job}"));
        let ddpl = path(&own_path);
        let command = JobCommand { ddpl, arguments: words.join(" "), run_dir: of_job };
        let directory = here.to_string_lossy();
        let script =
            submit::script(&options, &directory, &self.setup, needs.may_shrink(), &command)?;
        if self.dry_run {
            return super::print(&script);
        }

        let attempt = format!("cannot write to {run_dir}");
        [run_dir.all_logs(), run_dir.submissions()]
            .iter()
            .try_for_each(fs::create_dir_all)
            .or_input(&attempt)?;
        // Only the job's nodes may be able to.
        paths::output_directories(&options, &here)
            .iter()
            .for_each(|it| drop(fs::create_dir_all(it)));
        fs::create_dir(&submission.0).or_input(&attempt)?;
        let submitted = (config.map_or(Ok(()), |(_, text)| fs::write(submission.config(), text)))
            .and_then(|()| fs::write(submission.script(), script))
            .or_input(&attempt)
            .and_then(|()| submit::sbatch(&options, &submission.script()));
        // An sbatch that gave no answer may still have queued the job, which needs its config.
        let is_refusal = |error: &Error| error.code == exit::BAD_INPUT;
        let answer = submitted.inspect_err(|error| {
            drop(is_refusal(error).then(|| fs::remove_dir_all(&submission.0)))
        })?;
        let Some(SbatchAnswer { id: job, cluster }) = answer else {
            let _ = fs::remove_dir_all(&submission.0);
            eprintln!("sbatch takes the job, and has not submitted it");
            return Ok(exit::FINISHED);
        };
        if let Some(cluster) = &cluster {
            fs::write(submission.cluster(), format!("{cluster}\n")).or_failed(&attempt)?;
        }
        let on_cluster = cluster.map(|name| format!("-M {} ", quote(&name))).unwrap_or_default();
        fs::write(submission.job(), format!("{job}\n")).or_failed(&attempt)?;
        let (shown, index) = (quote(&run_dir.to_string()), if is_array { "/INDEX" } else { "" });
        let log = match given_output {
            Some(given) => given,
            None => format!(
                "{shown}/logs/{}",
                log.replace("%j", &job).replace("%A", &job).replace("%a", "INDEX")
            ),
        };
        eprintln!(
            "submitted job {job}\n  follow it:   ddpl status {shown}{index} --watch\n  its output:  {log}\n  stop it:     scancel {on_cluster}{job}"
        );
        // For `$(ddpl submit ...)`; a person has just read it.
        if std::io::stdout().is_terminal() {
            Ok(exit::FINISHED)
        } else {
            super::print(&format!("{job}\n"))
        }
    }
}
