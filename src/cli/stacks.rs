//! `ddpl stacks`

use std::path::PathBuf;
use std::time::Duration;

use ddpl_shared::error::{Context, Error, Result};
use ddpl_shared::run_dir::files;
use ddpl_shared::text::duration::brief;
use ddpl_shared::text::inert;

use super::watch::wait_while;
use crate::cluster::slurm::controller;
use crate::record::catalogue;
use crate::record::stack_request::StackRequest;
use crate::status::{MetricsWanted, StatusReport};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct StacksArgs {
    /// A name, a path or a job id [default: the run that changed last]
    run: Option<PathBuf>,
}

impl StacksArgs {
    pub fn show(self) -> Result<u8> {
        let run_dir = catalogue::one(self.run.as_deref())?;
        let status = StatusReport::read_with(&run_dir, MetricsWanted::Latest, &controller::queued)?;
        let name = run_dir.name();
        let run = status.live_run().ok_or_else(|| {
            Error::input(format_args!("{name} is not running, so it has no stacks"))
                .help("see ddpl status")
        })?;
        if !files::is_this_users(&run_dir.logs(run)) {
            return Err(Error::input(format_args!(
                "{name} is another user's job, and only its owner can see its stacks"
            )));
        }
        let request = StackRequest::make(&run_dir, run)
            .or_failed(format_args!("cannot write in {run_dir}"))?;
        wait_while(ANSWER_TIMEOUT, || request.answer().is_none());
        if let Some(answer) = request.answer() {
            return super::print(&inert(&answer));
        }
        Err(Error::failed(format_args!(
            "waited {} for the job of {name} to send its stacks",
            brief(ANSWER_TIMEOUT)
        ))
        .help("it may be suspended, or between two sets of workers"))
    }
}
