//! Answers to "I finished step k", such that all ranks save at the same step.
//!
//! Answers are normally given at once. To schedule a save the leader has every agent hold them,
//! learns the highest step answered anywhere, and names it: no rank can have passed the next one.
//! A step that may have to be kept is a gate: its answer waits until the leader has seen it.

use std::time::{Duration, Instant};

use ddpl_shared::channel::Reply;
use ddpl_shared::run_dir::kept::KeepRules;

const SAVE_REMINDER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct SaveParticipant {
    workers: Vec<StepState>,
    highest_answered: Option<u64>,
    is_holding: bool,
    rules: KeepRules,
    passed: Option<u64>,
}

#[derive(Clone, Default)]
struct StepState {
    last: Option<u64>,
    /// These two are from its last `begin`.
    began_after: Option<u64>,
    total: Option<u64>,
    is_held: bool,
    is_at_milestone: bool,
    save: WorkerSave,
    told_to_stop: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum WorkerSave {
    #[default]
    None,
    Due {
        after: Option<u64>,
        stop: bool,
    },
    Writing {
        step: u64,
        /// When it was first seen to step on meanwhile, or last reminded.
        since: Option<Instant>,
    },
    AwaitingOthers,
}

impl SaveParticipant {
    pub fn new(workers: usize, rules: KeepRules) -> Self {
        Self { workers: vec![StepState::default(); workers], rules, ..Self::default() }
    }

    pub fn was_told_to_stop(&self, worker: usize) -> bool {
        self.workers[worker].told_to_stop
    }

    pub fn has_steps_left(&self, worker: usize) -> Option<bool> {
        let StepState { last, total, .. } = self.workers[worker];
        total.map(|total| last < Some(total))
    }

    pub fn last_step(&self, worker: usize) -> Option<u64> {
        self.workers[worker].last
    }

    pub fn unconfirmed_save(&self, worker: usize) -> Option<u64> {
        let WorkerSave::Writing { step, .. } = self.workers[worker].save else { return None };
        Some(step)
    }

    /// The step to remind of now. Without its "saved" there is no further save, and so no stop.
    pub fn overdue_save(&mut self, now: Instant, worker: usize) -> Option<u64> {
        let WorkerSave::Writing { step, since } = &mut self.workers[worker].save else {
            return None;
        };
        let since = since.get_or_insert(now);
        if now < *since + SAVE_REMINDER {
            return None;
        }
        *since = now;
        Some(*step)
    }

    pub fn begin(&mut self, worker: usize, after: u64, total: Option<u64>) {
        let state = &mut self.workers[worker];
        (state.began_after, state.total) = (Some(after), total);
    }

    /// If its last step is a gate, returns whether that is a milestone.
    pub fn gate(&self, worker: usize) -> Option<bool> {
        let is_milestone = self.workers[worker].is_at_milestone;
        (is_milestone || self.rules.best.is_some()).then_some(is_milestone)
    }

    /// The answer, unless it is held; or the rule that the worker broke.
    pub fn step(&mut self, worker: usize, step: u64) -> Result<Option<Reply>, String> {
        let state = &mut self.workers[worker];
        state.is_at_milestone = self.rules.is_milestone(state.last.or(state.began_after), step);
        if let Some(last) = state.last.replace(step).filter(|&last| last >= step) {
            return Err(format!("reported step {step} after step {last}, but steps must rise"));
        }
        if state.told_to_stop {
            return Err(format!("went on to step {step} after it was told to stop"));
        }
        state.is_held = true;
        Ok(self.answer_if_free(worker))
    }

    fn answer_if_free(&mut self, worker: usize) -> Option<Reply> {
        let is_barred = self.gate(worker).is_some() && self.workers[worker].last > self.passed;
        let is_free = !self.is_holding && !is_barred;
        (is_free && std::mem::take(&mut self.workers[worker].is_held)).then(|| self.answer(worker))
    }

    fn answer_all_free(&mut self) -> Vec<(usize, Reply)> {
        let workers = 0..self.workers.len();
        workers.filter_map(|worker| Some((worker, self.answer_if_free(worker)?))).collect()
    }

    pub fn pass(&mut self, step: u64) -> Vec<(usize, Reply)> {
        self.passed = Some(step);
        self.answer_all_free()
    }

    fn answer(&mut self, worker: usize) -> Reply {
        let state = &mut self.workers[worker];
        self.highest_answered = self.highest_answered.max(state.last);
        match (state.save, state.last) {
            // Stopping at the last step would requeue a job with nothing left to do.
            (WorkerSave::Due { after, stop }, Some(step))
                if Some(step) > after && state.total.is_none_or(|total| step < total) =>
            {
                (state.save, state.told_to_stop) =
                    (WorkerSave::Writing { step, since: None }, stop);
                if stop { Reply::Stop } else { Reply::Save }
            }
            _ => Reply::Continue,
        }
    }

    pub fn hold(&mut self) -> Option<u64> {
        self.is_holding = true;
        self.highest_answered
    }

    /// Ends the hold, and returns the answers that were held.
    pub fn schedule(&mut self, after: Option<u64>, stop: bool) -> Vec<(usize, Reply)> {
        self.is_holding = false;
        for state in &mut self.workers {
            state.save = WorkerSave::Due { after, stop };
        }
        self.answer_all_free()
    }

    pub fn saved(&mut self, worker: usize, step: u64, waits: bool) -> Result<(), String> {
        if self.unconfirmed_save(worker) != Some(step) {
            return Err(format!("said that it saved step {step}, which it was not asked to save"));
        }
        self.workers[worker].save =
            if waits { WorkerSave::AwaitingOthers } else { WorkerSave::None };
        Ok(())
    }

    /// The answers for the workers that waited for all ranks to save.
    pub fn release(&mut self, stop: bool) -> Vec<(usize, Reply)> {
        let mut answers = Vec::new();
        for (worker, state) in self.workers.iter_mut().enumerate() {
            if state.save == WorkerSave::AwaitingOthers {
                state.save = WorkerSave::None;
                state.told_to_stop |= stop;
                answers
                    .push((worker, if state.told_to_stop { Reply::Stop } else { Reply::Continue }));
            }
        }
        answers
    }
}
