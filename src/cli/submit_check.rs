//! The checks that `ddpl submit` makes of a command, before anyone waits in the queue for it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::Parser;
use ddpl_shared::error::{Error, Result};
use ddpl_trainer::config::Config;

use super::options::{default_run_dir, short_hash};
use super::run::LauncherStyle;
use super::{Cli, Command};
use crate::cluster::{Placement, ProcessEnv};
use crate::launch::process::container;
use crate::launch::{Launch, RunDirLocation, stage};
use crate::submit::options::SbatchOptions;
use crate::submit::sweep::SweepAxis;

pub const USAGE: &str = "as in: ddpl submit --nodes=2 --gres=gpu:4 -- train config.toml";

pub struct CheckedCommand {
    pub launch: Launch,
    pub run_dir: PathBuf,
    /// Where among its words the config's path is, and that file's text.
    pub config: Option<(usize, String)>,
    /// Where more flags can go.
    pub flags_end: usize,
    /// From the config's `[slurm]`.
    pub options: SbatchOptions,
    pub setup: Vec<String>,
}

#[derive(Default)]
pub struct CommandChecker {
    /// `--no-check`
    pub skips_files: bool,
    /// Then the job's programs may not be those that are found here.
    pub has_setup: bool,
    /// What a sweep's earlier points have shown to be sound.
    pub passed: BTreeSet<String>,
}

fn parse(words: &[String]) -> Result<Command, clap::Error> {
    Cli::try_parse_from([&["ddpl".into()], words].concat()).map(|cli| cli.command)
}

/// The config key that an axis means: `lr` is `optimizer.lr`, if no other table takes it.
pub fn config_key(words: &[String], axis: &SweepAxis) -> String {
    let is_taken = |key: &String| {
        axis.values.iter().any(|value| {
            let words = [&words[..1], &[format!("--set={key}={value}")], &words[1..]].concat();
            matches!(parse(&words), Ok(Command::Train(it)) if it.file.read().is_ok())
        })
    };
    let keys = Config::KEYS.iter().map(|table| format!("{table}.{}", axis.name));
    match &Vec::from_iter([axis.name.clone()].into_iter().chain(keys).filter(is_taken))[..] {
        [only] => only.clone(),
        _ => axis.name.clone(),
    }
}

impl CommandChecker {
    fn is_new(&mut self, what: serde_json::Value) -> bool {
        !self.skips_files && self.passed.insert(what.to_string())
    }

    pub fn check(&mut self, words: &[String]) -> Result<CheckedCommand> {
        // The job that this may be submitted from has no bearing on the new one.
        let placement = Placement::derive(&ProcessEnv::default())?;
        let (mut options, mut setup) = (SbatchOptions::default(), Vec::new());
        let (launch, config, operands, name) = match parse(words)
            .unwrap_or_else(|usage| usage.exit())
        {
            Command::Train(mut arguments) => {
                arguments.file.leaves_variables = self.skips_files;
                let (document, config) = arguments.file.read()?;
                let slurm = document.root().section("slurm")?;
                options.add_table(&slurm)?;
                let lines = slurm.get("setup").map(|lines| lines.items()).unwrap_or_default();
                let lines = lines.into_iter().map(|line| line.parsed(|text| Ok(text.into())));
                setup = lines.collect::<Result<_>>()?;
                let Config { data, augment, model, train, .. } = &config;
                if self.is_new(serde_json::json!([data, augment, model, train.loss])) {
                    ddpl_trainer::check(&config)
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
                let has_image = launch.options.image.is_some();
                // An absolute path may be in the image.
                let is_hidden = launch
                    .program
                    .script()
                    .is_some_and(|it| has_image && Path::new(it).is_absolute());
                if !is_hidden && self.is_new(program[0].clone().into()) {
                    launch.program.check(!self.has_setup && !has_image)?;
                }
                (launch, None, program.len(), format!("{stem}-{}", short_hash(program)))
            }
            _ => return Err(Error::input("only train and run can be submitted").help(USAGE)),
        };
        if let Some(image) = launch.options.image.as_ref().filter(|_| !self.skips_files) {
            container::find_image(image)?;
            (!self.has_setup && setup.is_empty()).then(container::find_runtime).transpose()?;
        }
        launch
            .options
            .stage
            .as_deref()
            .filter(|_| !self.skips_files)
            .map_or(Ok(()), stage::check)?;
        let run_dir = match &launch.location {
            RunDirLocation::Stable(path) => path.clone(),
            _ => default_run_dir(&name),
        };
        let flags = &words[..words.len() - operands];
        let flags_end = flags.iter().position(|word| word == "--").unwrap_or(flags.len());
        Ok(CheckedCommand { launch, run_dir, config, flags_end, options, setup })
    }
}
