//! The runs that a submission makes, one or a sweep's, and the directory of each.

use std::path::Path;

use ddpl_shared::error::{Error, Result};
use ddpl_shared::run_dir::past_work::PastWork;
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir};
use ddpl_shared::text::{fill, shell_line};

use super::SubmitArgs;
use super::check::{CheckedCommand, CommandChecker, config_key};
use crate::checkpoints::branch::{self, Branch};
use crate::cli::keeping::COMMAND_FLAGS;
use crate::cli::options::{default_run_dir, short_hash};
use crate::cluster::slurm::queue;
use crate::record::catalogue;
use crate::record::submissions::Submission;
use crate::source::configs;
use crate::submit::job::{INDEX, JobCommand, Word};
use crate::submit::paths;
use crate::submit::sweep::{self, SweepAxis, SweepPoint};

pub struct PlannedRun {
    pub words: Vec<String>,
    pub checked: CheckedCommand,
    pub run_dir: RunDir,
    pub branch: Option<Branch>,
}

/// If that word holds a line for the shell, returns any `--flag=` and the line.
fn shell_line_in(words: &[String], at: usize) -> Option<(&str, &str)> {
    let word = &words[at];
    if at > 0 && COMMAND_FLAGS.contains(&&*words[at - 1]) {
        return Some(("", word));
    }
    let (flag, _) = word.split_once('=').filter(|(flag, _)| COMMAND_FLAGS.contains(flag))?;
    Some(word.split_at(flag.len() + 1))
}

impl SubmitArgs {
    /// Returns the directory of the whole, and the runs.
    pub(super) fn plan(&self, here: &Path) -> Result<(RunDir, Vec<PlannedRun>)> {
        let mut checker = CommandChecker::new(self.no_check, !self.setup.is_empty());
        if !self.sweep.is_empty() {
            return self.plan_sweep(here, checker);
        }
        // Any index does for the checks. A config's own `array` is not known yet.
        let with_index = |word: &String| {
            if word.contains('=') { word.replace(INDEX, "0") } else { word.clone() }
        };
        let checked = checker.check(&Vec::from_iter(self.command.iter().map(with_index)))?;
        let run_dir = self.run_dir(here, &checked)?;
        if catalogue::is_sweep(&run_dir) {
            return Err(Error::input(format_args!("{run_dir} holds a sweep"))
                .help("give this run another --name"));
        }
        Ok((
            run_dir.clone(),
            vec![PlannedRun { words: self.command.clone(), checked, run_dir, branch: None }],
        ))
    }

    fn plan_sweep(
        &self,
        here: &Path,
        mut checker: CommandChecker,
    ) -> Result<(RunDir, Vec<PlannedRun>)> {
        let words = &self.command;
        let axes =
            self.sweep.iter().map(|text| SweepAxis::parse(text)).collect::<Result<Vec<_>>>()?;
        let points = sweep::points(&axes, queue::array_limit())?;
        let is_training = words[0] == "train";
        let keys =
            Vec::from_iter(axes.iter().filter(|_| is_training).map(|axis| config_key(words, axis)));
        for SweepAxis { name, .. } in &axes {
            if !is_training && words.iter().all(|word| fill(word, &[(name, "")]) == *word) {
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
            let swept = Vec::from_iter(values);
            let values = [&swept[..], &[("run_dir", run_dir)]].concat();
            let fill_word = |(at, word): (usize, &String)| match shell_line_in(words, at) {
                Some((flag, line)) => {
                    format!("{flag}{}", shell_line::fill(line, "DDPL_SWEEP_", &swept))
                }
                None => fill(word, &values),
            };
            let settings =
                keys.iter().zip(&point.values).map(|(key, value)| format!("--set={key}={value}"));
            Vec::from_iter(words.iter().enumerate().map(fill_word).chain(settings))
        };
        let mut check = |point: &SweepPoint, words: &[String]| {
            checker
                .check(words)
                .map_err(|error| error.note(format_args!("(in the point {})", point.name)))
        };
        let group = self.run_dir(here, &check(&points[0], &of_point(&points[0], ""))?)?;
        if group.events().exists() {
            return Err(Error::input(format_args!("{group} holds a single run"))
                .help("give the sweep another --name"));
        }
        let runs = points.iter().map(|point| {
            let run_dir = RunDir::new(group.path().join(&point.name));
            let words = of_point(point, paths::as_text(run_dir.path())?);
            Ok(PlannedRun { checked: check(point, &words)?, words, run_dir, branch: None })
        });
        let runs = runs.collect::<Result<_>>()?;
        Ok((group, runs))
    }

    fn run_dir(&self, here: &Path, checked: &CheckedCommand) -> Result<RunDir> {
        let is_default = !checked.has_run_dir_flag && checked.run_dir.starts_with(DEFAULT_ROOT);
        let path = match &self.name {
            Some(_) if checked.has_run_dir_flag => {
                return Err(Error::input("--name and --run-dir both choose the run directory")
                    .help("leave one out"));
            }
            Some(name) => default_run_dir(name),
            None if is_default && !self.sweep.is_empty() => {
                let name = checked.run_dir.file_name().unwrap_or_default().to_string_lossy();
                let stem = name.rsplit_once('-').map_or(&*name, |(stem, _)| stem);
                let hash = short_hash(&[&self.command[..], &self.sweep].concat());
                default_run_dir(&format!("{stem}-sweep-{hash}"))
            }
            None => checked.run_dir.clone(),
        };
        Ok(RunDir::new(here.join(path)))
    }
}

impl PlannedRun {
    /// Braces are common enough in arguments, unless the user means to fill some in.
    pub fn warn_of_unfilled_names(&self, is_sweep: bool) {
        let launch = &self.checked.launch;
        let (resumes, stages) =
            (launch.program.options.on_resume.is_some(), launch.options.stage.is_some());
        let is_unfilled = |name: &&str| match *name {
            "staged" => !stages,
            "run_dir" => false,
            "checkpoint" => !resumes,
            _ => {
                (is_sweep || resumes)
                    && !name.is_empty()
                    && name.chars().all(|c| c.is_alphabetic() || c == '_')
            }
        };
        for (at, word) in self.words.iter().enumerate() {
            if shell_line_in(&self.words, at).is_some() {
                continue;
            }
            let word = word.replace("${", "");
            let names = word.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            for name in names.filter(is_unfilled) {
                eprintln!("warning: nothing fills in {{{name}}}, so the program gets it as it is");
            }
        }
    }

    pub fn check_run_dir(&mut self) -> Result<()> {
        let (CheckedCommand { launch, config, .. }, run_dir) = (&self.checked, &self.run_dir);
        paths::as_text(run_dir.path())?;
        let from = launch.options.from.as_deref();
        self.branch =
            from.map(|from| Branch::plan(run_dir, from, launch.experiment.kind)).transpose()?;
        launch.experiment.replaces_another(run_dir, launch.options.allow_changes)?;
        configs::check(run_dir, None, launch.options.allow_changes)?;
        let past = PastWork::read(run_dir)?;
        if config.is_some() && past.final_step(run_dir).is_none() {
            past.require_checkpoints(run_dir)?;
        }
        Ok(())
    }

    /// A command `has_index` in an array that is no sweep.
    pub fn command(&self, submission: &Submission, has_index: bool, is_frozen: bool) -> JobCommand {
        let path = |path: &Path| Word::Text(path.to_string_lossy().into());
        let word = |word: &String| {
            if has_index { Word::with_index(word) } else { Word::Text(word.clone()) }
        };
        let mut arguments = Vec::from_iter(self.words.iter().map(word));
        if let Some((at, _)) = self.checked.config {
            arguments[at] = path(&submission.config());
        }
        let run_dir = if has_index {
            Word::AroundIndex(vec![format!("{}/", self.run_dir.path().display()), String::new()])
        } else {
            path(self.run_dir.path())
        };
        let mut flags = vec![Word::Text("--run-dir".into()), run_dir.clone()];
        // It overrides the user's own, which may mean another checkpoint by the time the job starts.
        if let Some(branch) = &self.branch {
            flags.push(Word::Text(format!("--from={}", branch::name_of(&branch.parent))));
        }
        if is_frozen {
            flags.extend([Word::Text("--frozen".into()), path(&submission.source())]);
        }
        arguments.splice(self.checked.flags_end..self.checked.flags_end, flags);
        JobCommand { arguments, run_dir }
    }
}
