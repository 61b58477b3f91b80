//! `ddpl train`

use std::path::PathBuf;

use ddpl_shared::config::{Document, expand_path};
use ddpl_shared::error::Result;
use ddpl_trainer::TrainerTask;
use ddpl_trainer::config::Config;

use super::options::{LaunchFlags, default_run_dir, short_hash};
use crate::cluster::Placement;
use crate::launch::process::program::Program;
use crate::launch::{Launch, RunDirLocation};
use crate::record::experiment::{Experiment, ExperimentKind};

#[derive(Clone, clap::Args)]
pub struct ConfigFile {
    /// A TOML file with the data, the model and the optimiser
    pub config: PathBuf,

    /// Override a key of the config, as in --set optimizer.lr=0.01
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,

    /// Variables in its paths are left as they are, since they may be set only in the job.
    #[arg(skip)]
    pub leaves_variables: bool,
}

#[derive(clap::Args)]
pub struct TrainArgs {
    #[command(flatten)]
    pub file: ConfigFile,

    #[command(flatten)]
    pub flags: LaunchFlags,
}

impl ConfigFile {
    pub fn read(&self) -> Result<(Document, Config)> {
        let mut document = Document::read(&self.config, &self.set)?;
        document.leaves_variables = self.leaves_variables;
        document.root().allow(&[&Config::KEYS[..], &["launch", "slurm"]].concat())?;
        Config::read(&document.root()).map(|config| (document, config))
    }

    /// Whether it would be valid with that `--set` before its own.
    pub fn takes(&self, setting: String) -> bool {
        Self { set: [&[setting], &self.set[..]].concat(), ..self.clone() }.read().is_ok()
    }

    pub fn default_run_dir(&self, placement: &Placement) -> PathBuf {
        let stem = self.config.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let index =
            placement.job.as_ref().and_then(|job| job.array).map(|(_, index)| index.to_string());
        let parts = [Some(stem), index, (!self.set.is_empty()).then(|| short_hash(&self.set))];
        default_run_dir(&Vec::from_iter(parts.into_iter().flatten()).join("-"))
    }
}

impl TrainArgs {
    /// Even if the config has been spoiled since the job began.
    pub fn run_dir(self, placement: &Placement) -> PathBuf {
        let of_config = || {
            let document = Document::read(&self.file.config, &self.file.set).ok()?;
            let launch = document.root().section("launch").ok()?;
            launch.optional("run_dir", |field| field.parsed(expand_path)).ok()?
        };
        let default = || self.flags.keeping.default_run_dir(self.file.default_run_dir(placement));
        self.flags.run_dir.clone().or_else(of_config).unwrap_or_else(default)
    }

    pub fn prepare(self, placement: &Placement) -> Result<Launch> {
        let (document, mut config) = self.file.read()?;
        let mut flags = self.flags.or_config(&document.root().section("launch")?)?;
        flags.max_restarts.get_or_insert(3);
        flags.keeping.check()?;
        let keep = flags.keeping.rules();
        ddpl_trainer::check_score(&keep)?;
        config.train.keep_checkpoints = keep.newest.unwrap_or(config.train.keep_checkpoints);
        let default = || flags.keeping.default_run_dir(self.file.default_run_dir(placement));
        let run_dir = flags.run_dir.clone().unwrap_or_else(default);
        let experiment = Experiment::new(ExperimentKind::Train, config.identity());
        let mut options = flags.with_defaults();
        options.job.is_hang_fatal = true;
        options.job.expects_channel = true;
        let deterministic = config.train.deterministic;
        let task =
            serde_json::json!(TrainerTask { config, allow_changes: options.allow_changes, keep })
                .to_string();
        let mut program = Program::own(["internal-train".into(), task.into()]);
        // An NVSwitch does not always sum in the same order.
        program.defaults.extend(deterministic.then(|| ("NCCL_NVLS_ENABLE", "0".into())));
        let location = RunDirLocation::Stable(run_dir);
        Ok(Launch { options, program, experiment, location, routing: Default::default() })
    }
}
