//! `ddpl status`

use std::env;
use std::path::PathBuf;

use ddpl_shared::error::{Context, Result, exit};
use ddpl_shared::run_dir::{RunDir, files};

use super::watch::{self, json_line};
use crate::cluster::slurm::controller;
use crate::cluster::slurm::queue::Queue;
use crate::record::catalogue;
use crate::status::comparison::Comparison;
use crate::status::{MetricsWanted, RunState, StatusReport, html, text};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// A name, a path or a job id. Several, or a sweep, are compared [default: the run that changed last]
    runs: Vec<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    /// Show it again every few seconds, until the job is over, and exit as the job did
    #[arg(long)]
    watch: bool,

    /// Also write a page with curves and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl StatusArgs {
    pub fn show(self) -> Result<u8> {
        let mut named = catalogue::find_all(&self.runs)?;
        if named.is_empty() {
            named.push(catalogue::newest()?);
        }
        watch::show(self.watch, self.json, || match &named[..] {
            [only] if catalogue::members(only).is_empty() => self.one(only),
            _ => self.several(&Vec::from_iter(named.iter().cloned().flat_map(catalogue::expand))),
        })
    }

    fn one(&self, run_dir: &RunDir) -> Result<(String, Vec<RunState>, u8)> {
        let mut status =
            StatusReport::read_with(run_dir, MetricsWanted::Curves, &controller::queued)?;
        status.measure_size(run_dir);
        self.write_page(|| html::render(&status))?;
        let has_colour =
            watch::is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let text = if self.json { json_line(&status) } else { text::render(&status, has_colour) };
        Ok(self.shown(text, &[&status]))
    }

    fn several(&self, run_dirs: &[RunDir]) -> Result<(String, Vec<RunState>, u8)> {
        let queue = Queue::ask();
        let comparison = Comparison::read(run_dirs, &|job| queue.state(job))?;
        self.write_page(|| html::render_comparison(&comparison))?;
        let text = if self.json { json_line(&comparison.0) } else { comparison.text() };
        Ok(self.shown(text, &Vec::from_iter(comparison.0.iter().map(|run| &run.status))))
    }

    /// Of several runs, a failure has the lowest code, and so wins over a stop.
    fn shown(&self, text: String, runs: &[&StatusReport]) -> (String, Vec<RunState>, u8) {
        let codes = runs.iter().map(|run| run.exit_code()).filter(|&code| code != exit::FINISHED);
        let code = codes.min().filter(|_| self.watch).unwrap_or(exit::FINISHED);
        (text, runs.iter().map(|run| run.state).collect(), code)
    }

    fn write_page(&self, render: impl Fn() -> String) -> Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        std::path::absolute(path)
            .and_then(|path| files::publish(&path, render().as_bytes()))
            .or_input(format_args!("cannot write {}", path.display()))
    }
}
