//! `ddpl checkpoints`

use std::path::PathBuf;

use ddpl_shared::error::{Context, Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::Mark;

use super::watch::json_line;
use crate::checkpoints::choice::{self, Wanted};
use crate::record::catalogue;
use crate::status::checkpoints::{read_all, render};

#[derive(clap::Args)]
pub struct CheckpointsArgs {
    /// A name, a path or a job id [default: the newest in ddpl-runs/]
    run: Option<PathBuf>,

    /// Protect this step's checkpoint from pruning and from ddpl clean
    #[arg(long, value_name = "STEP", requires = "run")]
    pin: Vec<u64>,

    /// Take that protection away
    #[arg(long, value_name = "STEP", requires = "run")]
    unpin: Vec<u64>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Whoever prunes looks for a pin after hiding the checkpoint. So one that is still there is safe.
fn pin(run_dir: &RunDir, step: u64) -> Result<()> {
    choice::find(run_dir, Wanted::Step(step))?;
    Mark::Pinned.set(run_dir, step).or_input(format_args!("cannot write to {run_dir}"))?;
    let found = choice::find(run_dir, Wanted::Step(step));
    found.map(drop).inspect_err(|_| _ = Mark::Pinned.remove(run_dir, step))
}

fn unpin(run_dir: &RunDir, step: u64) -> Result<()> {
    if !Mark::Pinned.path(run_dir, step).exists() {
        choice::find(run_dir, Wanted::Step(step))?;
    }
    Mark::Pinned.remove(run_dir, step).or_input(format_args!("cannot write to {run_dir}"))
}

impl CheckpointsArgs {
    pub fn run(self) -> Result<u8> {
        let run_dir = match &self.run {
            Some(run) if !self.unpin.is_empty() => {
                catalogue::require_single(catalogue::find_exact(run)?)?
            }
            run => catalogue::one(run.as_deref())?,
        };
        self.pin.iter().try_for_each(|&step| pin(&run_dir, step))?;
        self.unpin.iter().try_for_each(|&step| unpin(&run_dir, step))?;
        let all = read_all(&run_dir)?;
        if all.is_empty() && !self.json {
            eprintln!("{} has no checkpoint that ddpl knows", run_dir.name());
            return Ok(exit::FINISHED);
        }
        super::print(&if self.json { json_line(&all) } else { render(&all) })
    }
}
