//! How a job is doing, read from its run directory.

pub mod checkpoints;
pub mod comparison;
mod curves;
pub mod html;
pub mod listing;
pub mod logs;
mod performance;
pub mod score;
mod state;
pub mod text;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::SystemTime;

use ddpl_shared::error::{Result, exit};
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};
use ddpl_shared::run_dir::kept::BestScore;
use ddpl_shared::run_dir::parent::Parent;
use serde::Serialize;

use self::curves::Curve;
use crate::checkpoints::best_score;
use crate::checkpoints::usage::Usage;
use crate::cluster::slurm::controller::QueueState;
use crate::job::signal::Signal;
use crate::record::cluster_time::ClusterTime;
use crate::record::findings;
use crate::record::performance::{Finding, PerformanceRecord};
use crate::record::progress::Progress;
use crate::record::runs::{JobStory, MemorySaveTimes, RunSummary, TimeUse, unix};

pub use self::curves::MetricsWanted;
pub use self::state::{AskSlurm, RunState};

#[derive(Serialize)]
pub struct StatusReport {
    run_dir: String,
    name: String,
    pub state: RunState,
    /// Slurm's reason for a wait, or what else there is to say.
    detail: Option<String>,
    job: Option<String>,
    step: Option<u64>,
    total: Option<u64>,
    pub saved_step: Option<u64>,
    /// By `--keep-best`.
    best: Option<BestScore>,
    parent: Option<ParentSummary>,
    /// Only the status of a single run measures it.
    bytes: Option<u64>,
    #[serde(skip)]
    has_more_bytes: bool,
    failed_commands: Vec<String>,
    steps_per_s: Option<f64>,
    /// This leaves out the waits in the queue.
    seconds_left: Option<f64>,
    requeues_left: Option<u64>,
    pub runs: Vec<RunSummary>,
    last_failure: Option<FailureSummary>,
    bad_nodes: Vec<BadNode>,
    seconds: BTreeMap<TimeUse, f64>,
    #[serde(flatten)]
    cluster_time: ClusterTime,
    memory_saves: MemorySaveTimes,
    metrics: BTreeMap<String, f64>,
    findings: Vec<Finding>,
    slow_ranks: Vec<u32>,
    #[serde(skip)]
    performance: PerformanceRecord,
    #[serde(skip)]
    curves: Vec<Curve>,
    #[serde(skip)]
    now: f64,
}

#[derive(Serialize)]
struct ParentSummary {
    name: String,
    run_dir: String,
    step: u64,
}

impl ParentSummary {
    fn read(run_dir: &RunDir) -> Option<Self> {
        let Parent { run_dir, step, .. } = Parent::read(run_dir).ok()??;
        let run_dir = RunDir::new(run_dir);
        Some(Self { name: run_dir.name(), run_dir: run_dir.to_string(), step })
    }
}

#[derive(Serialize)]
struct FailureSummary {
    run: u32,
    time: f64,
    message: String,
    #[serde(skip)]
    cause: Option<String>,
}

#[derive(Serialize)]
struct BadNode {
    node: String,
    run: u32,
    reason: String,
    /// Slurm keeps the job's later runs off it.
    excluded: bool,
}

impl StatusReport {
    pub fn read_with(run_dir: &RunDir, wanted: MetricsWanted, ask: AskSlurm) -> Result<Self> {
        let events = events::read(run_dir)?;
        let (mut last_failure, mut saved_step, mut bad_nodes) = (None, None, Vec::<BadNode>::new());
        let mut failed_commands = Vec::new();
        for &(time, run, ref event) in &events {
            let time = unix(time);
            match event {
                RunEvent::Saved { step, .. } => saved_step = Some(*step),
                RunEvent::Failed { message, cause } => {
                    let (message, cause) = (message.clone(), cause.clone());
                    last_failure = Some(FailureSummary { run, time, message, cause })
                }
                RunEvent::SaveFailed { message, .. }
                | RunEvent::Restarting { cause: message, .. } => {
                    last_failure =
                        Some(FailureSummary { run, time, message: message.clone(), cause: None })
                }
                RunEvent::BadNode { node, reason, .. } => {
                    bad_nodes.retain(|known| known.node != *node);
                    let (node, reason) = (node.clone(), reason.clone());
                    bad_nodes.push(BadNode { node, run, reason, excluded: false });
                }
                RunEvent::CommandFailed { message } => failed_commands.push(message.clone()),
                RunEvent::NodeCleared { node } => bad_nodes.retain(|known| known.node != *node),
                RunEvent::Excluded { nodes } => {
                    for bad in &mut bad_nodes {
                        bad.excluded |= nodes.contains(&bad.node);
                    }
                }
                _ => {}
            }
        }
        let JobStory { runs, is_alive, seconds } = JobStory::of(run_dir, events)?;
        let waits_since = Cell::new(None);
        let (state, job, detail) = state::find(run_dir, runs.last(), is_alive, &|job| {
            let answer = ask(job);
            if let Some(QueueState::Waiting(_, since)) = answer {
                waits_since.set(since);
            }
            answer
        })?;
        let now = unix(SystemTime::now());
        let waits_since = waits_since.get().filter(|_| state == RunState::Queued);
        let cluster_time =
            ClusterTime::of(&runs).and_wait(waits_since.map(|since| (now - since as f64).max(0.0)));
        let ((curves, logged), progress) = (curves::read(run_dir, wanted), Progress::read(run_dir));
        let step = progress.map(|progress| progress.step);
        let step = step.max(logged.filter(|_| is_alive || progress.is_none()));
        // A brief report takes only a step from this file, for a script that reports none.
        let is_needed = wanted == MetricsWanted::Curves || step.is_none();
        let performance = if is_needed { PerformanceRecord::read(run_dir) } else { None };
        let performance = performance.unwrap_or_default();
        let mut status = Self {
            run_dir: run_dir.to_string(),
            name: run_dir.name(),
            state,
            detail,
            job,
            step: step.or(Some(performance.steps).filter(|&steps| steps > 0)),
            total: progress.and_then(|progress| progress.total),
            saved_step,
            best: best_score(run_dir),
            parent: (wanted == MetricsWanted::Curves)
                .then(|| ParentSummary::read(run_dir))
                .flatten(),
            bytes: None,
            has_more_bytes: false,
            failed_commands,
            steps_per_s: progress.map_or(performance.steps_per_s, |progress| progress.steps_per_s),
            seconds_left: None,
            requeues_left: None,
            findings: [
                performance.findings.clone(),
                findings::of_times(&seconds, &runs, cluster_time),
            ]
            .concat(),
            slow_ranks: performance.slow_ranks.clone(),
            performance,
            memory_saves: MemorySaveTimes::of(&runs),
            runs,
            last_failure,
            bad_nodes,
            seconds,
            cluster_time,
            metrics: curves.iter().map(|curve| (curve.name.clone(), curve.latest)).collect(),
            curves,
            now,
        };
        (status.seconds_left, status.requeues_left) = status.forecast().unwrap_or_default();
        Ok(status)
    }

    pub fn measure_size(&mut self, run_dir: &RunDir) {
        // The run directory may be a link.
        let usage = Usage::of([&*run_dir.path().join(".")]);
        (self.bytes, self.has_more_bytes) = (Some(usage.bytes), usage.is_partial);
    }

    /// The number of the run that is working.
    pub fn live_run(&self) -> Option<u32> {
        self.runs.last().filter(|_| self.state == RunState::Running).map(|last| last.run)
    }

    /// For a job that is over. Its last run need not be how it ended.
    pub fn exit_code(&self) -> u8 {
        let recorded =
            |outcome| self.runs.last().filter(|last| last.outcome == Some(outcome))?.exit_code;
        match self.state {
            RunState::Finished => exit::FINISHED,
            RunState::Unfinished => recorded(RunOutcome::Unfinished).unwrap_or(exit::UNFINISHED),
            RunState::Cancelled => {
                recorded(RunOutcome::Cancelled).unwrap_or(exit::by_signal(Signal::TERM.0))
            }
            _ => recorded(RunOutcome::Failed).unwrap_or(exit::FAILED),
        }
    }

    /// Says it in one line.
    fn cause_of_failure(&self) -> Option<String> {
        let failure = self.last_failure.as_ref();
        let recorded = failure.map(|failure| failure.cause.as_ref().unwrap_or(&failure.message));
        // A job that ended before ddpl started has only a remark.
        let text = self.detail.as_ref().or(recorded).filter(|_| self.state == RunState::Failed)?;
        Some(format!("{:.120}", text.lines().next()?))
    }

    /// Names the job as `squeue` does.
    pub fn job_name(&self) -> Option<&String> {
        let run = self.runs.last().filter(|run| run.job == self.job);
        run.and_then(|run| run.element.as_ref()).or(self.job.as_ref())
    }

    /// A job that takes gaps is expected to get such as it has had.
    fn usable_in_next_runs(&self, of_last: f64) -> f64 {
        let Some(last) = self.runs.last() else { return of_last };
        let same_job = self.runs.iter().filter(|run| run.job == last.job && run.takes_gaps);
        let all = Vec::from_iter(same_job.filter_map(|run| Some(run.limit?.usable)));
        if all.is_empty() { of_last } else { all.iter().sum::<f64>() / all.len() as f64 }
    }

    /// Estimates the seconds and the requeues that are left. Each further run pays a mean start-up.
    fn forecast(&self) -> Option<(Option<f64>, Option<u64>)> {
        let work = self.total?.saturating_sub(self.step?) as f64 / self.steps_per_s?;
        let last =
            self.runs.last().filter(|_| self.state != RunState::Finished && work.is_finite())?;
        let Some(limit) = last.limit else { return Some((Some(work), None)) };
        let start_up = self.seconds.get(&TimeUse::StartUp).unwrap_or(&0.0) / self.runs.len() as f64;
        let is_running = self.state == RunState::Running;
        let in_this_run = if is_running { (limit.stop_at - self.now).max(0.0) } else { 0.0 };
        let usable = self.usable_in_next_runs(limit.usable);
        let more_runs = ((work - in_this_run).max(0.0) / (usable - start_up).max(1.0)).ceil();
        // A job that waits needs no requeue for its next run.
        let requeues = (more_runs as u64).saturating_sub((!is_running).into());
        Some((Some(work + more_runs * start_up), Some(requeues)))
    }
}
