//! How fast the run has started and works, for the time that its next run asks for.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Pace {
    /// When Slurm started the job, which is before the script's own set-up.
    job_start: Option<Instant>,
    /// When the run's first step ended. Compiling is part of that step.
    first_step: Option<Instant>,
    /// The first and the last step that the present workers have reported, each with its time.
    steps: Option<[(Instant, u64); 2]>,
    total: Option<u64>,
}

impl Pace {
    pub fn job_has_run(&mut self, now: Instant, time: Duration) {
        self.job_start = self.job_start.or(now.checked_sub(time));
    }

    pub fn workers_start(&mut self) {
        self.steps = None;
    }

    pub fn began(&mut self, total: Option<u64>) {
        self.total = total;
    }

    pub fn stepped(&mut self, now: Instant, step: u64) {
        self.first_step.get_or_insert(now);
        self.steps.get_or_insert([(now, step); 2])[1] = (now, step);
    }

    pub fn start_up(&self) -> Option<Duration> {
        Some(self.first_step?.saturating_duration_since(self.job_start?))
    }

    /// For the steps after `saved`, with their share of evaluations and saves. Past the last step,
    /// nothing tells what the program still has to do.
    pub fn seconds_left(&self, saved: u64) -> Option<f64> {
        let [(from, first), (to, last)] = self.steps?;
        let total = self.total.filter(|&total| total > last && last > first)?;
        let step_time = (to - from).as_secs_f64() / (last - first) as f64;
        Some(step_time * total.saturating_sub(saved) as f64)
    }
}
