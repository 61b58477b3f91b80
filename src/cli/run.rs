//! `ddpl run` and `ddpl launch`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::FalseyValueParser;
use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::text::duration;

use super::options::{LaunchFlags, default_run_dir, short_hash};
use super::torchrun;
use crate::cluster::Placement;
use crate::job::options::RequeueMode;
use crate::launch::on_resume::OnResume;
use crate::launch::process::program::{Program, Python, WorkerOptions};
use crate::launch::{Launch, LaunchOptions, RunDirLocation, job_dirs};
use crate::record::experiment::{Experiment, ExperimentKind};
use crate::source::frozen::FrozenSource;
use crate::source::{configs, tree};

/// The launcher whose way of starting a script is followed.
#[derive(PartialEq)]
pub enum LauncherStyle {
    Torchrun,
    DistributedLaunch,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// Run PROGRAM as a Python module
    #[arg(short, long, env = "PET_MODULE", value_parser = FalseyValueParser::new())]
    module: bool,

    /// Run PROGRAM directly, even if it looks like a Python script
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", value_parser = FalseyValueParser::new())]
    no_python: bool,

    /// Do not protect Python's child processes from Slurm's signals
    #[arg(long)]
    no_python_hook: bool,

    /// Leave SLURM_PROCID and the like as they are, and do not make them describe the worker
    #[arg(long)]
    keep_slurm_env: bool,

    /// Have an unedited script's Lightning or Hugging Face trainers save when asked, and go on from there
    #[arg(long, conflicts_with_all = ["on_resume", "no_python_hook"])]
    auto_resume: bool,

    /// Arguments to add only when there is a checkpoint, as in '--resume {checkpoint}'
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    on_resume: Option<String>,

    /// Where --on-resume looks, as in 'out/*.pt' [default: in the run directory]
    #[arg(long, value_name = "PATTERN", requires = "on_resume")]
    checkpoints: Option<String>,

    /// Time between the copies in memory that ddpl.resume makes between checkpoints [default: none]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    copy_every: Option<Duration>,

    /// Have ddpl.resume write its checkpoints itself, and keep no copy in memory
    #[arg(long, conflicts_with = "copy_every")]
    direct_saves: bool,

    /// Keep a Python that has imported PyTorch and the like, and restart the workers from it
    #[arg(long)]
    warm_restart: bool,

    /// From `ddpl submit --freeze`
    #[arg(long, hide = true)]
    frozen: Option<PathBuf>,

    /// The program and its arguments. A .py file, or a file that is not executable, runs under Python
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,

    #[command(flatten)]
    pub flags: LaunchFlags,

    #[command(flatten)]
    torchrun: torchrun::TorchrunFlags,
}

impl RunArgs {
    pub fn options(&self) -> LaunchOptions {
        let mut flags = self.flags.clone();
        // Such a script saves by itself.
        flags.requeue = flags.requeue.or(self.on_resume.as_ref().map(|_| RequeueMode::Always));
        let mut options = flags.with_defaults();
        options.job.copy_every = self.copy_every;
        options.job.expects_channel = self.auto_resume;
        options.job.finds_checkpoint = self.on_resume.is_some();
        self.torchrun.adjust(&mut options.endpoints);
        options
    }

    fn on_resume(&self) -> Result<Option<OnResume>> {
        let Some(text) = &self.on_resume else { return Ok(None) };
        let words = shlex::split(text)
            .ok_or("a quote is not closed")
            .or_input("--on-resume is not valid")?;
        if let Some(pattern) = &self.checkpoints {
            glob::Pattern::new(pattern).or_input("--checkpoints is not valid")?;
        }
        let knows_run_dir =
            self.command.iter().any(|word| word.to_string_lossy().contains("{run_dir}"));
        Ok(Some(OnResume { words, pattern: self.checkpoints.clone(), knows_run_dir }))
    }

    pub fn prepare(self, placement: &Placement, peer: LauncherStyle) -> Result<Launch> {
        self.torchrun.check(placement)?;
        self.flags.keeping.check()?;
        let (mut options, on_resume) = (self.options(), self.on_resume()?);
        let words = self
            .module
            .then_some("-m".into())
            .into_iter()
            .chain(self.command.iter().map(|word| word.to_string_lossy().into_owned()));
        let words: Vec<String> = words.collect();
        let python = match (self.module, self.no_python) {
            _ if self.torchrun.run_path => Python::Script,
            (true, true) => {
                return Err(Error::input("--module and --no-python exclude each other"));
            }
            (true, _) => Python::Module,
            (_, true) => Python::Never,
            _ => Python::Auto,
        };
        let stem = Path::new(&self.command[0])
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let own_arguments = self.command.len() - 1;
        let named_configs = configs::named_by(&Vec::from_iter(words.iter().map(OsString::from)));
        let mut frozen = self.frozen.as_deref().map(FrozenSource::open).transpose()?;
        let source_roots = tree::roots(Some(self.command[0].as_ref()), &[]);
        let mut program = match &mut frozen {
            Some(frozen) => Program::of_frozen(self.command, python, frozen),
            None => Program::of_user(self.command, python),
        };
        let takes_local_rank = peer == LauncherStyle::DistributedLaunch && !self.torchrun.use_env;
        program.options = WorkerOptions {
            keeps_slurm_env: self.keep_slurm_env,
            has_python_hook: !self.no_python_hook,
            saves_directly: self.direct_saves,
            restarts_warm: self.warm_restart,
            resumes_trainers: self.auto_resume,
            frozen,
            named_configs,
            source_roots,
            on_resume,
            local_rank_at: takes_local_rank.then_some(program.command.len() - own_arguments),
            ..self.torchrun.worker_options()
        };
        let run_dir = self.flags.run_dir.clone();
        if self.torchrun.standalone {
            (options.job.nodes, options.node_rank) = (options.job.nodes.or(Some(1..=1)), Some(0));
        }
        let hash = short_hash(&words);
        let experiment =
            Experiment::new(ExperimentKind::Run, [("command".into(), words.into())].into());
        let location = match (run_dir, &placement.job) {
            (Some(path), _) => RunDirLocation::Stable(path),
            (None, Some(job)) => RunDirLocation::OfJob(match job.step {
                Some(step) => job_dirs::of_step(job, step, &experiment),
                // Without srun a job has no steps to tell its commands apart.
                None => default_run_dir(&format!("{}.{hash}", job.name())),
            }),
            // The temporary directory may be on a disk that takes no link to the parent's files.
            (None, None) if options.from.is_some() => RunDirLocation::Stable(
                self.flags.keeping.default_run_dir(default_run_dir(&format!("{stem}-{hash}"))),
            ),
            (None, None) => RunDirLocation::Temporary,
        };
        Ok(Launch { location, options, program, experiment, routing: self.torchrun.routing() })
    }
}
