//! `ddpl ls`

use std::path::PathBuf;

use ddpl_shared::error::{Result, exit};
use ddpl_shared::run_dir::{DEFAULT_ROOT, RunDir};

use super::watch;
use crate::cluster::slurm::queue::Queue;
use crate::record::catalogue;
use crate::status::listing::{self, ListedRun};
use crate::status::score::by_best;

#[derive(clap::Args)]
pub struct LsArgs {
    /// Runs, sweeps, or directories of runs [default: all in ddpl-runs/]
    runs: Vec<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Show it again every few seconds, until all jobs are over
    #[arg(long)]
    watch: bool,
}

impl LsArgs {
    fn groups(&self) -> Result<Vec<Vec<RunDir>>> {
        let top = if self.runs.is_empty() {
            catalogue::children(DEFAULT_ROOT.as_ref())
        } else {
            catalogue::find_all(&self.runs)?.into_iter().flat_map(catalogue::expand).collect()
        };
        Ok(top.into_iter().map(catalogue::expand).collect())
    }

    pub fn show(self) -> Result<u8> {
        watch::show(self.watch, self.json, || {
            let queue = Queue::ask();
            let read = |group: Vec<RunDir>| {
                Vec::from_iter(group.iter().map(|run_dir| ListedRun::read(run_dir, &queue)))
            };
            let mut groups = Vec::from_iter(self.groups()?.into_iter().map(read));
            if self.runs.is_empty() {
                groups.sort_by_key(|group| group[0].created.map(|at| (at * 1e3) as u64));
            }
            let mut all = Vec::from_iter(groups.into_iter().flatten());
            all.sort_by(|one, other| by_best(&one.best, &other.best));
            let text = if self.json {
                watch::json_line(&all)
            } else if all.is_empty() {
                format!("there is no run in {DEFAULT_ROOT}/\n")
            } else {
                listing::render(&all)
            };
            Ok((text, all.iter().filter_map(|run| run.state).collect(), exit::FINISHED))
        })
    }
}
