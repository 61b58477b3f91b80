//! `ddpl clean`

use std::path::PathBuf;

use ddpl_shared::error::{Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::kept::Mark;
use ddpl_shared::text::{byte_size, inert, table};

use crate::checkpoints::cleaning::Cleaning;
use crate::checkpoints::usage::Usage;
use crate::cluster::slurm::queue::Queue;
use crate::record::catalogue;
use crate::status::{MetricsWanted, StatusReport};

#[derive(clap::Args)]
pub struct CleanArgs {
    /// Whole names, paths or job ids. A sweep stands for all its points
    #[arg(required = true)]
    runs: Vec<PathBuf>,

    /// Remove them, and do not only show them
    #[arg(long, short)]
    yes: bool,
}

fn describe(run_dir: &RunDir, plan: &Cleaning) -> String {
    let checkpoints = plan.checkpoints.iter().map(|checkpoint| {
        let kind = if checkpoint.is(Mark::Milestone) { "milestone" } else { "checkpoint" };
        let bytes = Usage::of(checkpoint.parts.iter().map(|part| &*part.path)).bytes;
        (format!("{kind} of step {}", checkpoint.step), bytes)
    });
    let partials = plan.partials.iter().map(|path| ("unfinished save", path));
    let caches = plan.compile_caches.iter().map(|path| ("compilers' caches", path));
    let others =
        partials.chain(caches).map(|(what, path)| (what.into(), Usage::of([&**path]).bytes));
    let rows =
        checkpoints.chain(others).map(|(what, bytes)| [String::new(), what, byte_size(bytes)]);
    let remarks = String::from_iter(plan.remarks.iter().map(|remark| format!("  {remark}\n")));
    let heading = if plan.paths().next().is_some() { "" } else { " nothing to remove" };
    format!("{}:{heading}\n{}{remarks}", run_dir.name(), table(rows.collect()))
}

impl CleanArgs {
    pub fn run(self) -> Result<u8> {
        let named = self.runs.iter().map(|word| catalogue::find_exact(word));
        let mut all = Vec::from_iter(
            named.collect::<Result<Vec<_>>>()?.into_iter().flat_map(catalogue::expand),
        );
        let place = |run_dir: &RunDir| run_dir.path().canonicalize().ok();
        all.sort_by_cached_key(place);
        all.dedup_by_key(|run_dir| place(run_dir));
        let (queue, mut plans, mut text) = (Queue::ask(), Vec::new(), String::new());
        let live_state = |run_dir: &RunDir| {
            let status =
                StatusReport::read_with(run_dir, MetricsWanted::Latest, &|job| queue.state(job))?;
            Result::<_>::Ok((!status.state.is_over()).then(|| status.state.name()))
        };
        for run_dir in all {
            if let Some(state) = live_state(&run_dir)? {
                text += &format!("{}: left alone, since it is {state}\n", run_dir.name());
                continue;
            }
            let plan = Cleaning::plan(&run_dir)?;
            text += &describe(&run_dir, &plan);
            plans.push((run_dir, plan));
        }
        let usage = Usage::of(plans.iter().flat_map(|(_, plan)| plan.paths()));
        super::print(&inert(&text))?;
        if plans.iter().all(|(_, plan)| plan.paths().next().is_none()) {
            return Ok(exit::FINISHED);
        }
        let mut freed = byte_size(usage.unshared_bytes);
        if usage.unshared_bytes < usage.bytes {
            freed += &format!(
                ", since {} is shared with other runs",
                byte_size(usage.bytes - usage.unshared_bytes)
            );
        }
        if !self.yes {
            return super::print(&format!(
                "removing these would free {freed}\n  to remove them, add --yes; to protect one, run: ddpl checkpoints RUN --pin STEP\n"
            ));
        }
        for (run_dir, plan) in &plans {
            // The checksums may have taken minutes.
            match live_state(run_dir)? {
                Some(state) => {
                    eprintln!("{} is {state} now, and is left alone", inert(&run_dir.name()))
                }
                None => plan.carry_out(run_dir)?,
            }
        }
        super::print(&format!("removed them, which has freed {freed}\n"))
    }
}
