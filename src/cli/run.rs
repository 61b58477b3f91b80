//! `ddpl run`

use std::ffi::OsString;

use super::options::{Flags, default_run_dir, short_hash};
use crate::cluster::Placement;
use crate::launch::process::program::{Program, Python};
use crate::launch::{Home, Launch};
use crate::record::experiment::{Experiment, Kind};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run PROGRAM as a Python module
    #[arg(short, long, conflicts_with = "no_python")]
    module: bool,

    /// Run PROGRAM directly, even if it looks like a Python script
    #[arg(long)]
    no_python: bool,

    /// The program and its arguments. A .py file, or a file that is not executable, runs under Python
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    pub flags: Flags,
}

impl Arguments {
    pub fn prepare(self, placement: &Placement) -> Launch {
        let words = self
            .module
            .then_some("-m".into())
            .into_iter()
            .chain(self.command.iter().map(|word| word.to_string_lossy().into_owned()));
        let words: Vec<String> = words.collect();
        // Without srun a job has no steps to tell its commands apart.
        let name = placement.job.as_ref().map(|job| {
            format!(
                "{}.{}",
                job.name(),
                job.step.map_or_else(|| short_hash(&words), |step| step.to_string())
            )
        });
        let python = match (self.module, self.no_python) {
            (true, _) => Python::Module,
            (_, true) => Python::Never,
            _ => Python::Auto,
        };
        Launch {
            home: match (self.flags.run_dir.clone(), name) {
                (Some(path), _) => Home::Lasting(path),
                (None, Some(name)) => Home::OfJob(default_run_dir(&name)),
                (None, None) => Home::Temporary,
            },
            options: self.flags.with_defaults(),
            program: Program::of_user(self.command, python),
            experiment: Experiment::new(Kind::Run, [("command".into(), words.into())].into()),
        }
    }
}
