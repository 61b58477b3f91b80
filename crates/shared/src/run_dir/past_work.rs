//! What a run directory says of earlier work, whichever of its files a purge has removed.

use super::events::{self, RunEvent, RunOutcome};
use super::{RunDir, names};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct PastWork {
    /// The events tell whether any steps were taken, the highest save, and the step of the last
    /// finish.
    has_worked: bool,
    saved: Option<u64>,
    pub finished: Option<u64>,
    was_requeued: bool,
}

impl PastWork {
    pub fn read(run_dir: &RunDir) -> Result<Self> {
        let mut past = Self::default();
        for (_, _, event) in events::read(run_dir)? {
            match event {
                RunEvent::Working { .. } => past.has_worked = true,
                RunEvent::Saved { step, .. } => past.saved = past.saved.max(Some(step)),
                RunEvent::RunEnded {
                    outcome: RunOutcome::Finished, steps: Some(steps), ..
                } => past.finished = Some(steps.last),
                RunEvent::RunEnded { outcome: RunOutcome::Requeued, .. } => {
                    past.was_requeued = true
                }
                _ => {}
            }
        }
        Ok(past)
    }

    /// A program may save outside the run directory, and need not report that.
    pub fn may_have_saved(&self) -> bool {
        self.saved.is_some() || self.was_requeued
    }

    /// The step of the trainer's final weights, if they are there and no work has followed them.
    pub fn final_step(&self, run_dir: &RunDir) -> Option<u64> {
        self.finished.filter(|&step| Some(step) >= self.saved && run_dir.model().exists())
    }

    /// Fails if the trainer has had checkpoints here, and has none now. Metrics and best weights
    /// are also left by a crash before the first save, but then the record tells of it.
    pub fn require_checkpoints(&self, run_dir: &RunDir) -> Result<()> {
        let results = [run_dir.model(), run_dir.best_model(), run_dir.metrics()];
        let left = Vec::from_iter(results.iter().filter(|path| path.exists()));
        let step = self.saved.max(self.finished);
        let had_some =
            step.is_some() || run_dir.model().exists() || (!self.has_worked && !left.is_empty());
        let names = names::list(&run_dir.checkpoints()).unwrap_or_default();
        if !had_some || names.iter().any(|name| name.as_encoded_bytes().starts_with(b"step-")) {
            return Ok(());
        }
        let reached = step.map(|step| format!(", which had reached step {step},"));
        let left = Vec::from_iter(left.iter().filter_map(|path| path.file_name()?.to_str()));
        let mut error = Error::input(format_args!(
            "the checkpoints of {run_dir}{} are missing",
            reached.unwrap_or_default()
        ));
        if !left.is_empty() {
            error = error.note(format_args!("a new start would replace {}", left.join(", ")));
        }
        let tuning = if run_dir.model().exists() {
            "; `model.weights` can start it from those weights"
        } else {
            ""
        };
        Err(error.help(format_args!(
            "put a checkpoint back into {run_dir}/checkpoints, or start afresh with another --run-dir{tuning}"
        )))
    }
}
