//! `ddpl conclude`

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;
use ddpl_shared::error::{Error, Result, exit};
use ddpl_shared::run_dir::{RunDir, claim};

use super::{Cli, Command};
use crate::cluster::slurm::{SlurmJob, controller};
use crate::cluster::{Placement, ProcessEnv};
use crate::job::signal::Signal;
use crate::launch::process::signals;
use crate::launch::{job_dirs, takeover};
use crate::record::cancel_request;
use crate::record::ending::RunEnding;
use crate::record::submissions::Submission;

#[derive(clap::Args)]
pub struct ConcludeArgs {
    /// The job's run directory, in place of COMMAND
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    run_dir: Option<PathBuf>,

    /// From `ddpl submit --chain`
    #[arg(long, hide = true)]
    chained: bool,

    /// The exit status of srun: $?
    status: u8,

    /// What srun gave to ddpl, to find the run directory by [default: as for run]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

impl ConcludeArgs {
    pub fn run(self) -> Result<u8> {
        // A requeue sends TERM to its caller too.
        signals::hold_stops(Signal::USR1);
        if self.status == exit::FINISHED {
            return Ok(exit::FINISHED);
        }
        let job = SlurmJob::read(&ProcessEnv::observe())?.ok_or_else(|| {
            Error::input("this is no Slurm job: SLURM_JOB_ID is not set")
                .help("call ddpl conclude in a batch script, on the line after srun")
        })?;
        let run_dir = self.run_dir.or_else(|| named_by(self.command, &job)).map(RunDir::new);
        let record = run_dir.and_then(|run_dir| {
            let ending = RunEnding::read(&run_dir, &job.exact_id(), job.requeues)?;
            Some((run_dir, ending))
        });
        if let Some((run_dir, ending)) = &record
            && is_to_cancel(&job, run_dir, ending.run)
        {
            // Slurm would call the job failed if it ended before `ddpl cancel` has noticed.
            let _ = controller::cancel(&[&job.exact_id()], None);
        }
        Ok(takeover::conclude(&job, self.status, self.chained, record))
    }
}

/// A job that did not come from `ddpl submit` may have other work.
fn is_to_cancel(job: &SlurmJob, run_dir: &RunDir, run: u32) -> bool {
    cancel_request::is_made(run_dir, run) && Submission::has_made(run_dir, &[job.name()])
}

fn named_by(command: Vec<OsString>, job: &SlurmJob) -> Option<PathBuf> {
    let cli = Cli::try_parse_from(["ddpl".into()].into_iter().chain(command));
    let given = match cli.ok().map(|cli| cli.command) {
        Some(Command::Train(arguments)) => {
            let job = Some(job.clone());
            let placement = Placement { job, ..Placement::derive(&ProcessEnv::default()).ok()? };
            Some(arguments.run_dir(&placement))
        }
        Some(Command::Run(arguments) | Command::Launch(arguments)) => arguments.flags.run_dir,
        _ => None,
    };
    given.or_else(|| of_last_step(job))
}

/// `run` names its directory after the job. An earlier run may have had more steps.
fn of_last_step(job: &SlurmJob) -> Option<PathBuf> {
    let steps = job_dirs::named_after(job).into_iter().filter_map(|run_dir| {
        RunEnding::read(&run_dir, &job.exact_id(), job.requeues)?;
        Some((claim::last_job(&run_dir)?.step?, run_dir.path().to_owned()))
    });
    steps.max().map(|(_, path)| path)
}
