//! Turns the events into each run's story, and into where its time went. Times are Unix seconds.
//!
//! Steps count as kept when they are made. Only a later crash shows that those since the last save
//! were lost, and their spans are then changed.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use ddpl_shared::error::Result;
use ddpl_shared::run_dir::events::{Actor, RunEvent, RunOutcome, Steps};
use ddpl_shared::run_dir::{RunDir, claim};
use ddpl_shared::text::duration::brief;
use serde::Serialize;

use super::experiment::{Experiment, ExperimentKind};

pub fn unix(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

pub fn span(seconds: f64) -> String {
    brief(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// All the runs that a directory has had.
pub struct JobStory {
    pub runs: Vec<RunSummary>,
    /// Whether the last run still holds its claim.
    pub is_alive: bool,
    pub seconds: BTreeMap<TimeUse, f64>,
}

impl JobStory {
    pub fn of(run_dir: &RunDir, events: Vec<(SystemTime, u32, RunEvent)>) -> Result<Self> {
        let saves_block = Experiment::kind_in(run_dir)? == Some(ExperimentKind::Run);
        let mut builders = Vec::<RunSummaryBuilder>::new();
        for (time, run, event) in events {
            // The end of a run may be recorded after the next has begun.
            let known = builders.iter().rposition(|builder| builder.run.run == run);
            let at = known.unwrap_or_else(|| {
                builders.push(RunSummaryBuilder::new(run, unix(time), saves_block));
                builders.len() - 1
            });
            builders[at].hear(unix(time), event);
        }
        let newest = builders.last().map(|builder| builder.run.run);
        let live = newest.filter(|&run| claim::seems_held(run_dir, run));
        let mut runs = Vec::from_iter(builders.into_iter().map(|builder| {
            let run = builder.run.run;
            if live == Some(run) {
                builder.finish(unix(SystemTime::now()), true)
            } else {
                builder.finish(claim::last_heartbeat(run_dir, run).map_or(0.0, unix), false)
            }
        }));
        count_waits(&mut runs);
        let mut seconds = BTreeMap::new();
        for span in runs.iter().flat_map(|run| &run.spans) {
            *seconds.entry(span.spent_on).or_default() += span.to - span.from;
        }
        Ok(Self { runs, is_alive: live.is_some(), seconds })
    }
}

/// No wait reaches back into an earlier run, as Slurm's does for a second step of one job.
fn count_waits(runs: &mut [RunSummary]) {
    let mut last = None::<(f64, Option<String>)>;
    for run in runs {
        let (last_end, requeued_job) = last.unwrap_or_default();
        let is_requeue = run.job.is_some() && run.job == requeued_job;
        let wait = run.wait.or(is_requeue.then_some((last_end, run.started)));
        run.queued_seconds = wait.map(|(from, to)| (to - from.max(last_end)).max(0.0));
        let is_requeued = run.outcome == Some(RunOutcome::Requeued);
        last = Some((run.ended(), run.job.clone().filter(|_| is_requeued)));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeUse {
    KeptSteps,
    Phases,
    Saving,
    #[default]
    StartUp,
    LostSteps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeSpan {
    pub spent_on: TimeUse,
    pub from: f64,
    pub to: f64,
}

#[derive(Debug, Default, Serialize)]
pub struct RunSummary {
    pub run: u32,
    pub job: Option<String>,
    #[serde(skip)]
    pub element: Option<String>,
    pub nodes: Vec<String>,
    pub workers: u32,
    pub started: f64,
    /// It is counted up to the run's last sign of life.
    pub seconds: f64,
    /// The wait in the queue before it.
    pub queued_seconds: Option<f64>,
    pub gpus: Option<u32>,
    /// The Unix times of that wait, as Slurm has told them.
    #[serde(skip)]
    pub wait: Option<(f64, f64)>,
    #[serde(skip)]
    pub takes_gaps: bool,
    #[serde(skip)]
    pub has_saved: bool,
    pub steps: Option<Steps>,
    pub restarts: u32,
    /// A run has none while it works, nor if it was killed.
    pub outcome: Option<RunOutcome>,
    #[serde(skip)]
    pub exit_code: Option<u8>,
    pub cause: Option<String>,
    /// The source files that have changed since the run before.
    pub changed_files: Vec<String>,
    #[serde(skip)]
    pub memory_saves: MemorySaveTimes,
    #[serde(skip)]
    pub is_requeue_delayed: bool,
    /// Another has written to the record in the place of its leader, which was gone.
    #[serde(skip)]
    pub has_lost_its_leader: bool,
    #[serde(skip)]
    pub spans: Vec<TimeSpan>,
    #[serde(skip)]
    pub limit: Option<RunTimeLimit>,
}

/// The pauses are part of the time spent saving. The writes run beside the steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct MemorySaveTimes {
    pub copies: u32,
    pub pause_seconds: f64,
    pub write_seconds: f64,
}

impl MemorySaveTimes {
    pub fn of(runs: &[RunSummary]) -> Self {
        let mut sum = Self::default();
        for run in runs {
            sum.copies = sum.copies.saturating_add(run.memory_saves.copies);
            sum.pause_seconds += run.memory_saves.pause_seconds;
            sum.write_seconds += run.memory_saves.write_seconds;
        }
        sum
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RunTimeLimit {
    /// The seconds from the start of a run to its stop.
    pub usable: f64,
    pub stop_at: f64,
}

impl RunSummary {
    pub fn ended(&self) -> f64 {
        self.started + self.seconds
    }

    pub fn is_of(&self, job: &str) -> bool {
        [self.job.as_deref(), self.element.as_deref()].contains(&Some(job))
    }
}

impl TimeUse {
    pub fn name(self) -> &'static str {
        match self {
            Self::KeptSteps => "kept steps",
            Self::Phases => "evaluation and other phases",
            Self::Saving => "saving and stopping",
            Self::StartUp => "start-up",
            Self::LostSteps => "lost steps",
        }
    }
}

/// Follows one run's events.
#[derive(Default)]
struct RunSummaryBuilder {
    run: RunSummary,
    /// Periodic saves hold up a user's program, but not the trainer.
    saves_block: bool,
    /// What the span that is still open is spent on.
    now: TimeUse,
    /// The index of the first span that no checkpoint holds yet.
    unsaved: usize,
    /// Each copy in memory has its step, and the first span that it does not hold.
    copies: Vec<(u64, usize)>,
    reports_steps: bool,
    is_stopping: bool,
    has_failed: bool,
}

impl RunSummaryBuilder {
    fn new(run: u32, started: f64, saves_block: bool) -> Self {
        let run = RunSummary { run, started, ..RunSummary::default() };
        Self { run, saves_block, ..Self::default() }
    }

    /// Closes the open span and opens the next. An event may be dated back, but spans never overlap.
    fn pass(&mut self, to: f64, next: TimeUse) {
        let from = self.run.spans.last().map_or(self.run.started, |last| last.to);
        self.run.spans.push(TimeSpan { spent_on: self.now, from, to: to.max(from) });
        self.now = next;
    }

    fn lose_unsaved(&mut self) {
        for span in &mut self.run.spans[self.unsaved..] {
            if span.spent_on != TimeUse::StartUp {
                span.spent_on = TimeUse::LostSteps;
            }
        }
        self.unsaved = self.run.spans.len();
    }

    fn hear(&mut self, time: f64, event: RunEvent) {
        self.run.has_saved |= matches!(event, RunEvent::Saved { .. });
        match event {
            RunEvent::RunStarted { job, element, nodes, .. } => {
                (self.run.job, self.run.element, self.run.nodes) = (job, element, nodes)
            }
            RunEvent::TimeLimit { seconds, left, lead } => {
                self.run.limit =
                    Some(RunTimeLimit { usable: seconds - lead, stop_at: time + left - lead })
            }
            RunEvent::Queued { from, to, takes_gaps } => {
                (self.run.wait, self.run.takes_gaps) = (Some((from as f64, to as f64)), takes_gaps)
            }
            // A program that reports no steps is taken to work from its start.
            RunEvent::WorkersStarted { world_size, gpus, .. } => {
                // A job that has shrunk still holds its nodes.
                self.run.gpus = self.run.gpus.max(gpus);
                (self.run.workers, self.reports_steps) = (world_size, false);
                self.pass(time, TimeUse::KeptSteps);
            }
            // This one does report them, so the open span was start-up after all.
            RunEvent::Working { .. } => {
                (self.now, self.reports_steps) = (TimeUse::StartUp, true);
                self.pass(time, TimeUse::KeptSteps);
            }
            RunEvent::StepsSeen { age } => {
                self.now = TimeUse::StartUp;
                self.pass(time - age, TimeUse::KeptSteps);
            }
            RunEvent::Phase { name } => {
                self.pass(time, name.map_or(TimeUse::KeptSteps, |_| TimeUse::Phases))
            }
            RunEvent::Stopping { cause } => {
                (self.run.cause, self.is_stopping) = (Some(cause), true)
            }
            RunEvent::Copied { step, age, count, paused, is_awaited } => {
                let doing = self.now;
                // The pauses of all copies since the last such event are shown as one.
                self.pass(time - age - paused, TimeUse::Saving);
                // No step follows the copy that a stop has asked for.
                let is_last = self.is_stopping && age == 0.0;
                self.pass(time - age, if is_awaited || is_last { TimeUse::Saving } else { doing });
                self.copies.push((step, self.run.spans.len()));
                self.run.memory_saves.copies = self.run.memory_saves.copies.saturating_add(count);
                self.run.memory_saves.pause_seconds += paused;
            }
            RunEvent::Saved { step, writing: Some(writing), .. } => {
                // The steps went on during the write, so the disk holds only those before the copy.
                if let Some(&(_, end)) = self.copies.iter().rfind(|(copied, _)| *copied == step) {
                    self.unsaved = self.unsaved.max(end);
                }
                self.run.memory_saves.write_seconds += writing;
                // Workers that waited for the disk go on now.
                if self.now == TimeUse::Saving && !self.is_stopping {
                    self.pass(time, TimeUse::KeptSteps);
                    self.unsaved = self.run.spans.len();
                }
            }
            RunEvent::Saved { seconds, .. } => {
                let doing = self.now;
                let has_blocked = self.saves_block || self.is_stopping;
                // A save is recorded when it ends, but holds only the steps before it began.
                self.pass(time - seconds, if has_blocked { TimeUse::Saving } else { doing });
                self.unsaved = self.run.spans.len();
                if self.now == TimeUse::Saving {
                    self.pass(time, if self.is_stopping { TimeUse::Saving } else { doing });
                    self.unsaved += 1;
                }
            }
            RunEvent::CodeChanged { files } => self.run.changed_files = files,
            RunEvent::Verdict { by, .. } => self.run.has_lost_its_leader |= by != Actor::Leader,
            RunEvent::WholeRequest(whole) => self.run.takes_gaps |= whole.is_auto,
            RunEvent::SaveFailed { .. }
            | RunEvent::TimeRequested(_)
            | RunEvent::TimeRefused { .. }
            | RunEvent::ShortestGap { .. }
            | RunEvent::CommandFailed { .. }
            | RunEvent::AgentLost { .. }
            | RunEvent::BadNode { .. }
            | RunEvent::NodeCleared { .. }
            | RunEvent::Excluded { .. } => {}
            RunEvent::RequeueDelayed => self.run.is_requeue_delayed = true,
            RunEvent::Restarting { lost_nodes, .. } => {
                // The workers go on from the last copy in memory, unless a node took a part with it.
                if let Some(&(_, end)) = self.copies.last()
                    && lost_nodes.is_empty()
                {
                    self.unsaved = self.unsaved.max(end);
                }
                self.run.restarts += 1;
                self.pass(time, TimeUse::StartUp);
                self.lose_unsaved();
            }
            RunEvent::Failed { message, .. } => {
                (self.run.cause, self.has_failed) = (message.lines().next().map(String::from), true)
            }
            RunEvent::RunEnded { outcome, steps, exit_code } => {
                self.run.exit_code = Some(exit_code);
                (self.run.outcome, self.run.steps) = (Some(outcome), steps);
                self.pass(time, self.now);
                // A program that reports no steps may have saved unseen, unless it failed.
                let was_unsaved =
                    self.now != TimeUse::Saving && (self.reports_steps || self.has_failed);
                if outcome != RunOutcome::Finished && was_unsaved {
                    self.lose_unsaved();
                }
            }
        }
    }

    fn finish(mut self, last_sign: f64, is_alive: bool) -> RunSummary {
        if self.run.outcome.is_none() {
            self.pass(last_sign, self.now);
            if !is_alive {
                self.lose_unsaved();
            }
        }
        self.run.spans.retain(|span| span.to > span.from);
        self.run.seconds = self.run.spans.last().map_or(0.0, |last| last.to - self.run.started);
        self.run
    }
}

#[cfg(test)]
mod tests {
    use super::TimeUse::*;
    use super::*;

    #[test]
    fn work_after_the_last_save_is_lost_in_a_crash_and_kept_in_a_stop() {
        let started = || RunEvent::WorkersStarted {
            world_size: 2,
            gpus: None,
            master_addr: String::new(),
            master_port: 1,
            is_given_a_checkpoint: false,
        };
        let mut builder = RunSummaryBuilder::new(1, 0.0, true);
        for (time, event) in [
            (1, started()),
            (10, RunEvent::Working { step: 0 }),
            (42, RunEvent::Saved { step: 30, seconds: 2.0, writing: None }),
            (50, RunEvent::Restarting { cause: String::new(), lost_nodes: Vec::new() }),
            (51, started()),
            (55, RunEvent::Working { step: 30 }),
            (60, RunEvent::Phase { name: Some("evaluation".into()) }),
            (67, RunEvent::Phase { name: None }),
            (80, RunEvent::Stopping { cause: "time".into() }),
            (84, RunEvent::Saved { step: 48, seconds: 3.0, writing: None }),
            (85, RunEvent::RunEnded { outcome: RunOutcome::Requeued, exit_code: 75, steps: None }),
        ] {
            builder.hear(time.into(), event);
        }
        let run = builder.finish(99.0, false);
        let spent = [KeptSteps, Phases, Saving, StartUp, LostSteps].map(|on| {
            let spans = run.spans.iter().filter(|span| span.spent_on == on);
            spans.map(|span| span.to - span.from).sum::<f64>()
        });
        assert_eq!((spent, run.seconds, run.restarts), ([49.0, 7.0, 6.0, 15.0, 8.0], 85.0, 1));
    }
}
