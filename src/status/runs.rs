//! From the events to each run's story, and to where its time went. Times are Unix seconds.

use ddpl_shared::run_dir::events::{Actor, RunEvent, RunOutcome, Steps};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeUse {
    KeptSteps,
    Phases,
    Saving,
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
    /// Up to its last sign of life.
    pub seconds: f64,
    pub steps: Option<Steps>,
    pub restarts: u32,
    /// Absent while it runs, and if it was killed.
    pub outcome: Option<RunOutcome>,
    pub cause: Option<String>,
    /// Of the source, since the run before.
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
        let all = || runs.iter().map(|run| run.memory_saves);
        Self {
            copies: all().map(|it| it.copies).fold(0, u32::saturating_add),
            pause_seconds: all().fold(0.0, |sum, it| sum + it.pause_seconds),
            write_seconds: all().fold(0.0, |sum, it| sum + it.write_seconds),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RunTimeLimit {
    /// From the start of a run to its stop.
    pub usable: f64,
    pub stop_at: f64,
}

impl RunSummary {
    pub fn is_of(&self, job: &str) -> bool {
        [&self.job, &self.element].iter().any(|it| it.as_deref() == Some(job))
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
pub struct RunSummaryBuilder {
    run: RunSummary,
    /// Periodic saves hold up a user's program, but not the trainer.
    saves_block: bool,
    now: TimeUse,
    /// The first stretch that no checkpoint holds yet.
    unsaved: usize,
    /// Those in memory, each with its step and the first stretch that it does not hold.
    copies: Vec<(u64, usize)>,
    reports_steps: bool,
    is_stopping: bool,
    has_failed: bool,
}

impl RunSummaryBuilder {
    pub fn new(run: u32, started: f64, saves_block: bool) -> Self {
        Self {
            run: RunSummary { run, started, ..RunSummary::default() },
            saves_block,
            now: TimeUse::StartUp,
            unsaved: 0,
            copies: Vec::new(),
            reports_steps: false,
            is_stopping: false,
            has_failed: false,
        }
    }

    pub fn number(&self) -> u32 {
        self.run.run
    }

    fn pass(&mut self, to: f64, next: TimeUse) {
        let from = self.run.spans.last().map_or(self.run.started, |last| last.to);
        self.run.spans.push(TimeSpan { spent_on: self.now, from, to: to.max(from) });
        self.now = next;
    }

    fn lose_unsaved(&mut self) {
        let unsaved = self.run.spans[self.unsaved..].iter_mut();
        unsaved
            .filter(|it| it.spent_on != TimeUse::StartUp)
            .for_each(|it| it.spent_on = TimeUse::LostSteps);
        self.unsaved = self.run.spans.len();
    }

    pub fn hear(&mut self, time: f64, event: RunEvent) {
        match event {
            RunEvent::RunStarted { job, element, nodes, .. } => {
                (self.run.job, self.run.element, self.run.nodes) = (job, element, nodes)
            }
            RunEvent::TimeLimit { seconds, left, lead } => {
                self.run.limit =
                    Some(RunTimeLimit { usable: seconds - lead, stop_at: time + left - lead })
            }
            // A program that reports no steps is taken to work from its start.
            RunEvent::WorkersStarted { world_size, .. } => {
                (self.run.workers, self.reports_steps) = (world_size, false);
                self.pass(time, TimeUse::KeptSteps);
            }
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
                self.pass(time - age - paused, TimeUse::Saving);
                let is_last = self.is_stopping && age == 0.0;
                self.pass(time - age, if is_awaited || is_last { TimeUse::Saving } else { doing });
                self.copies.push((step, self.run.spans.len()));
                self.run.memory_saves.copies = self.run.memory_saves.copies.saturating_add(count);
                self.run.memory_saves.pause_seconds += paused;
            }
            RunEvent::Saved { step, writing: Some(writing), .. } => {
                let copy = self.copies.iter().rfind(|it| it.0 == step);
                self.unsaved = self.unsaved.max(copy.map_or(0, |it| it.1));
                self.run.memory_saves.write_seconds += writing;
                if self.now == TimeUse::Saving && !self.is_stopping {
                    self.pass(time, TimeUse::KeptSteps);
                    self.unsaved = self.run.spans.len();
                }
            }
            RunEvent::Saved { seconds, .. } => {
                let doing = self.now;
                self.pass(
                    time - seconds,
                    if self.saves_block || self.is_stopping { TimeUse::Saving } else { doing },
                );
                self.unsaved = self.run.spans.len();
                if self.now == TimeUse::Saving {
                    self.pass(time, if self.is_stopping { TimeUse::Saving } else { doing });
                    self.unsaved += 1;
                }
            }
            RunEvent::CodeChanged { files } => self.run.changed_files = files,
            RunEvent::Verdict { by, .. } => self.run.has_lost_its_leader |= by != Actor::Leader,
            RunEvent::SaveFailed { .. }
            | RunEvent::AgentLost { .. }
            | RunEvent::BadNode { .. }
            | RunEvent::Excluded { .. } => {}
            RunEvent::RequeueDelayed => self.run.is_requeue_delayed = true,
            RunEvent::Restarting { lost_nodes, .. } => {
                let in_memory = self.copies.last().filter(|_| lost_nodes.is_empty());
                self.unsaved = self.unsaved.max(in_memory.map_or(0, |it| it.1));
                self.run.restarts += 1;
                self.pass(time, TimeUse::StartUp);
                self.lose_unsaved();
            }
            RunEvent::Failed { message, .. } => {
                (self.run.cause, self.has_failed) = (message.lines().next().map(String::from), true)
            }
            RunEvent::RunEnded { outcome, steps, .. } => {
                (self.run.outcome, self.run.steps) = (Some(outcome), steps);
                self.pass(time, self.now);
                let was_unsaved =
                    self.now != TimeUse::Saving && (self.reports_steps || self.has_failed);
                if outcome != RunOutcome::Finished && was_unsaved {
                    self.lose_unsaved();
                }
            }
        }
    }

    pub fn finish(mut self, last_sign: f64, is_alive: bool) -> RunSummary {
        if self.run.outcome.is_none() {
            self.pass(last_sign, self.now);
            if !is_alive {
                self.lose_unsaved();
            }
        }
        self.run.spans.retain(|it| it.to > it.from);
        self.run.seconds = self.run.spans.last().map_or(0.0, |last| last.to - self.run.started);
        self.run
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_after_the_last_save_is_lost_in_a_crash_and_kept_in_a_stop() {
        let started = || RunEvent::WorkersStarted {
            world_size: 2,
            master_addr: String::new(),
            master_port: 1,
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
        let spent = [
            TimeUse::KeptSteps,
            TimeUse::Phases,
            TimeUse::Saving,
            TimeUse::StartUp,
            TimeUse::LostSteps,
        ]
        .map(|on| {
            run.spans.iter().filter(|it| it.spent_on == on).map(|it| it.to - it.from).sum::<f64>()
        });
        assert_eq!((spent, run.seconds, run.restarts), ([49.0, 7.0, 6.0, 15.0, 8.0], 85.0, 1));
    }
}
