//! The checks that `ddpl submit` makes of a command, before anyone waits in the queue for it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Parser;
use ddpl_shared::error::{Error, Result};
use ddpl_trainer::config::Config;

use super::words::first_operand;
use crate::cli::options::{default_run_dir, short_hash};
use crate::cli::run::{LauncherStyle, RunArgs};
use crate::cli::train::TrainArgs;
use crate::cli::{Cli, Command};
use crate::cluster::{Placement, ProcessEnv};
use crate::launch::process::container;
use crate::launch::{Launch, RunDirLocation, stage};
use crate::submit::options::SbatchOptions;
use crate::submit::sweep::SweepAxis;

pub const USAGE: &str = "as in: ddpl submit --nodes=2 --gres=gpu:4 -- train config.toml";

pub struct CheckedCommand {
    pub launch: Launch,
    pub run_dir: PathBuf,
    pub has_run_dir_flag: bool,
    /// Where among its words the config's path is, and that file's text.
    pub config: Option<(usize, String)>,
    /// Where more flags can go.
    pub flags_end: usize,
    /// From the config's `[slurm]`.
    pub options: SbatchOptions,
    pub setup: Vec<String>,
}

pub struct CommandChecker {
    skips_files: bool,
    /// Then the job's programs may not be those that are found here.
    has_setup: bool,
    /// What a sweep's earlier points have shown to be sound.
    passed: BTreeSet<String>,
}

fn parse(words: &[String]) -> Result<Command, clap::Error> {
    Cli::try_parse_from([&["ddpl".into()], words].concat()).map(|cli| cli.command)
}

/// The config key that an axis means: `lr` is `optimizer.lr`, if no other table takes it.
pub fn config_key(words: &[String], axis: &SweepAxis) -> String {
    let Ok(Command::Train(TrainArgs { file, .. })) = parse(words) else { return axis.name.clone() };
    let is_taken =
        |key: &String| axis.values.iter().any(|value| file.takes(format!("{key}={value}")));
    let keys = Config::KEYS.iter().map(|table| format!("{table}.{}", axis.name));
    match &Vec::from_iter([axis.name.clone()].into_iter().chain(keys).filter(is_taken))[..] {
        [only] => only.clone(),
        _ => axis.name.clone(),
    }
}

/// Where more flags can go, in the words before a program.
fn flags_end(words: &[String]) -> usize {
    words.iter().position(|word| word == "--").unwrap_or(words.len())
}

impl CommandChecker {
    pub fn new(skips_files: bool, has_setup: bool) -> Self {
        Self { skips_files, has_setup, passed: BTreeSet::new() }
    }

    pub fn check(&mut self, words: &[String]) -> Result<CheckedCommand> {
        // The job that this may be submitted from has no bearing on the new one.
        let placement = Placement::derive(&ProcessEnv::default())?;
        let mut checked = match parse(words).unwrap_or_else(|usage| usage.exit()) {
            Command::Train(arguments) => self.check_train(arguments, words, &placement)?,
            Command::Run(arguments) | Command::Launch(arguments) => {
                self.check_run(arguments, words, &placement)?
            }
            _ => return Err(Error::input("only train and run can be submitted").help(USAGE)),
        };
        if let RunDirLocation::Stable(path) = &checked.launch.location {
            checked.run_dir = path.clone();
        }
        let options = &checked.launch.options;
        if let Some(image) = options.image.as_ref().filter(|_| !self.skips_files) {
            container::find_image(image)?;
            if !self.has_setup && checked.setup.is_empty() {
                container::find_runtime()?;
            }
        }
        if let Some(source) = options.stage.as_ref().filter(|_| !self.skips_files) {
            stage::check(source)?;
        }
        Ok(checked)
    }

    fn is_new(&mut self, what: serde_json::Value) -> bool {
        !self.skips_files && self.passed.insert(what.to_string())
    }

    fn check_train(
        &mut self,
        mut arguments: TrainArgs,
        words: &[String],
        placement: &Placement,
    ) -> Result<CheckedCommand> {
        arguments.file.leaves_variables = self.skips_files;
        let (document, config) = arguments.file.read()?;
        let (slurm, mut options) = (document.root().section("slurm")?, SbatchOptions::default());
        options.add_table(&slurm)?;
        let lines = slurm.get("setup").map(|lines| lines.items()).unwrap_or_default();
        let setup = lines.into_iter().map(|line| line.parsed(|text| Ok(text.into())));
        let setup = setup.collect::<Result<_>>()?;
        let Config { data, augment, model, train, .. } = &config;
        if self.is_new(serde_json::json!([data, augment, model, train.loss])) {
            ddpl_trainer::check(&config)
                .map_err(|error| error.note("(--no-check submits it anyway)"))?;
        }
        Ok(CheckedCommand {
            has_run_dir_flag: arguments.flags.run_dir.is_some(),
            launch: arguments.prepare(placement)?,
            run_dir: PathBuf::new(),
            config: first_operand::<TrainArgs>(words).map(|at| (at, document.source().into())),
            flags_end: flags_end(words),
            options,
            setup,
        })
    }

    fn check_run(
        &mut self,
        arguments: RunArgs,
        words: &[String],
        placement: &Placement,
    ) -> Result<CheckedCommand> {
        let (flags, program) = words.split_at(words.len() - arguments.command.len());
        let has_run_dir_flag = arguments.flags.run_dir.is_some();
        let launch = arguments.prepare(placement, LauncherStyle::Torchrun)?;
        let has_image = launch.options.image.is_some();
        // An absolute path may be in the image.
        let is_hidden = has_image
            && launch.program.script().is_some_and(|script| Path::new(script).is_absolute());
        if !is_hidden && self.is_new(program[0].clone().into()) {
            launch.program.check(!self.has_setup && !has_image)?;
        }
        let stem = Path::new(&program[0]).file_stem().unwrap_or_default().to_string_lossy();
        Ok(CheckedCommand {
            has_run_dir_flag,
            launch,
            run_dir: default_run_dir(&format!("{stem}-{}", short_hash(program))),
            config: None,
            flags_end: flags_end(flags),
            options: SbatchOptions::default(),
            setup: Vec::new(),
        })
    }
}
