//! How a job is doing, read from its run directory.

pub mod comparison;
mod curves;
mod findings;
pub mod html;
pub mod listing;
pub mod logs;
mod performance_charts;
mod runs;
mod state;
pub mod text;

use std::collections::BTreeMap;
use std::time::SystemTime;

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::events::{self, RunEvent, RunOutcome};
use ddpl_shared::run_dir::{RunDir, claim};
use serde::Serialize;

use self::curves::Curve;
use self::runs::{MemorySaveTimes, RunSummary, RunSummaryBuilder, TimeUse};
use crate::cluster::slurm::controller;
use crate::record::experiment::{Experiment, ExperimentKind};
use crate::record::performance::{Finding, PerformanceRecord};
use crate::record::progress::Progress;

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
    saved_step: Option<u64>,
    steps_per_s: Option<f64>,
    /// Without the waits in the queue.
    seconds_left: Option<f64>,
    requeues_left: Option<u64>,
    runs: Vec<RunSummary>,
    last_failure: Option<FailureSummary>,
    bad_nodes: Vec<BadNode>,
    seconds: BTreeMap<TimeUse, f64>,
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
struct FailureSummary {
    run: u32,
    time: f64,
    message: String,
}

#[derive(Serialize)]
struct BadNode {
    node: String,
    run: u32,
    reason: String,
    /// From the job's later runs.
    excluded: bool,
}

fn unix(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl StatusReport {
    pub fn read(run_dir: &RunDir) -> Result<Self> {
        Self::read_with(run_dir, MetricsWanted::Curves, &controller::queued)
    }

    pub fn read_with(run_dir: &RunDir, wanted: MetricsWanted, ask: AskSlurm) -> Result<Self> {
        let saves_block =
            Experiment::owner(run_dir)?.is_some_and(|it| it.kind == ExperimentKind::Run);
        let (mut tellers, mut last_failure, mut saved_step) =
            (Vec::<RunSummaryBuilder>::new(), None, None);
        let mut bad_nodes = Vec::<BadNode>::new();
        for (time, run, event) in events::read(run_dir)? {
            let time = unix(time);
            match &event {
                RunEvent::Saved { step, .. } => saved_step = Some(*step),
                RunEvent::Failed { message, .. }
                | RunEvent::SaveFailed { message, .. }
                | RunEvent::Restarting { cause: message, .. } => {
                    last_failure = Some(FailureSummary { run, time, message: message.clone() })
                }
                RunEvent::BadNode { node, reason } => {
                    bad_nodes.retain(|it| it.node != *node);
                    bad_nodes.push(BadNode {
                        node: node.clone(),
                        run,
                        reason: reason.clone(),
                        excluded: false,
                    });
                }
                RunEvent::Excluded { nodes } => {
                    bad_nodes.iter_mut().for_each(|it| it.excluded |= nodes.contains(&it.node))
                }
                _ => {}
            }
            match tellers.iter_mut().rfind(|builder| builder.number() == run) {
                Some(builder) => builder.hear(time, event),
                None => {
                    let mut builder = RunSummaryBuilder::new(run, time, saves_block);
                    builder.hear(time, event);
                    tellers.push(builder);
                }
            }
        }
        let (now, newest) =
            (unix(SystemTime::now()), tellers.last().map(RunSummaryBuilder::number));
        let is_alive = newest.is_some_and(|run| claim::seems_held(run_dir, run));
        let runs = Vec::from_iter(tellers.into_iter().map(|builder| {
            match Some(builder.number()) == newest && is_alive {
                true => builder.finish(now, true),
                false => {
                    let last_sign =
                        claim::last_heartbeat(run_dir, builder.number()).map_or(0.0, unix);
                    builder.finish(last_sign, false)
                }
            }
        }));
        let (state, job, detail) = state::find(run_dir, runs.last(), is_alive, ask)?;
        let ((curves, logged), progress) = (curves::read(run_dir, wanted), Progress::read(run_dir));
        let mut seconds = BTreeMap::new();
        for span in runs.iter().flat_map(|run| &run.spans) {
            *seconds.entry(span.spent_on).or_default() += span.to - span.from;
        }
        let performance = PerformanceRecord::read(run_dir).unwrap_or_default();
        let step =
            progress.map(|it| it.step).max(logged.filter(|_| is_alive || progress.is_none()));
        let mut status = Self {
            run_dir: run_dir.to_string(),
            name: run_dir.name(),
            state,
            detail,
            job,
            step: step.or(Some(performance.steps).filter(|&it| it > 0)),
            total: progress.and_then(|it| it.total),
            saved_step,
            steps_per_s: progress.map_or(performance.steps_per_s, |it| it.steps_per_s),
            seconds_left: None,
            requeues_left: None,
            findings: [performance.findings.clone(), findings::of_times(&seconds, &runs)].concat(),
            slow_ranks: performance.slow_ranks.clone(),
            performance,
            memory_saves: MemorySaveTimes::of(&runs),
            runs,
            last_failure,
            bad_nodes,
            seconds,
            metrics: curves.iter().map(|curve| (curve.name.clone(), curve.latest)).collect(),
            curves,
            now,
        };
        (status.seconds_left, status.requeues_left) = status.forecast().unwrap_or_default();
        Ok(status)
    }

    pub fn findings_of(run_dir: &RunDir) -> Vec<Finding> {
        Self::read_with(run_dir, MetricsWanted::Latest, &|_| None)
            .map(|it| it.findings)
            .unwrap_or_default()
    }

    /// The number of the run that is working.
    pub fn live_run(&self) -> Option<u32> {
        self.runs.last().filter(|_| self.state == RunState::Running).map(|it| it.run)
    }

    pub fn is_requeued(&self) -> bool {
        self.runs.last().is_some_and(|it| it.outcome == Some(RunOutcome::Requeued))
    }

    fn loss(&self) -> Option<&Curve> {
        let losses =
            || self.curves.iter().filter(|it| it.name.contains("loss") && it.name != "loss_scale");
        losses().find(|it| it.name == "loss").or(losses().next())
    }

    /// In one line. A traceback says most in its last.
    fn cause_of_failure(&self) -> Option<String> {
        // A job that ended before ddpl started has only a remark.
        let recorded = self.last_failure.as_ref().map(|it| &it.message);
        let text = self.detail.as_ref().or(recorded).filter(|_| self.state == RunState::Failed)?;
        let mut quoted = text.lines().filter_map(|line| line.strip_prefix("  | "));
        let names_an_error = |line: &&str| {
            !line.starts_with(' ')
                && ["Error", "Exception", "error:"].iter().any(|it| line.contains(it))
        };
        let line = quoted.rfind(names_an_error).or(text.lines().next())?;
        Some(format!("{line:.120}"))
    }

    /// As `squeue` shows it.
    pub fn job_name(&self) -> Option<&String> {
        let run = self.runs.last().filter(|it| it.job == self.job);
        run.and_then(|it| it.element.as_ref()).or(self.job.as_ref())
    }

    fn forecast(&self) -> Option<(Option<f64>, Option<u64>)> {
        let work = self.total?.saturating_sub(self.step?) as f64 / self.steps_per_s?;
        let last =
            self.runs.last().filter(|_| self.state != RunState::Finished && work.is_finite())?;
        let Some(limit) = last.limit else { return Some((Some(work), None)) };
        let start_up = self.seconds.get(&TimeUse::StartUp).unwrap_or(&0.0) / self.runs.len() as f64;
        let is_running = self.state == RunState::Running;
        let in_this_run = if is_running { (limit.stop_at - self.now).max(0.0) } else { 0.0 };
        let more_runs = ((work - in_this_run).max(0.0) / (limit.usable - start_up).max(1.0)).ceil();
        let requeues = (more_runs as u64).saturating_sub((!is_running).into());
        Some((Some(work + more_runs * start_up), Some(requeues)))
    }
}
