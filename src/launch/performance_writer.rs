//! The agents' samples, on their way through the monitor to the run directory.

use std::time::{Duration, Instant};

use ddpl_shared::run_dir::RunDir;

use super::output::Output;
use crate::performance::monitor::Monitor;
use crate::performance::sample::Sample;
use crate::record::performance::PerformanceRecord;

const WRITE_INTERVAL: Duration = Duration::from_secs(5);
/// How far ahead to look in a job without a time limit.
const HORIZON: Duration = Duration::from_secs(24 * 3600);

pub struct PerformanceWriter<'a> {
    run_dir: &'a RunDir,
    monitor: Monitor,
    start: Instant,
    job_ends: Option<Instant>,
    /// It is absent while there is nothing new.
    next_write: Option<Instant>,
}

impl<'a> PerformanceWriter<'a> {
    pub fn new(run_dir: &'a RunDir) -> Self {
        let (start, earlier) = (Instant::now(), PerformanceRecord::read(run_dir));
        // The last run's findings must not be taken for this one's, however short it is.
        let next_write =
            earlier.as_ref().filter(|record| !record.findings.is_empty()).map(|_| start);
        Self { run_dir, monitor: Monitor::new(earlier), start, job_ends: None, next_write }
    }

    fn seconds(&self, now: Instant) -> f64 {
        now.saturating_duration_since(self.start).as_secs_f64()
    }

    pub fn workers_start(&mut self, now: Instant, generation: u32) {
        self.monitor.workers_start(self.seconds(now), generation);
    }

    pub fn set_time_left(&mut self, now: Instant, seconds: f64) {
        self.job_ends =
            Duration::try_from_secs_f64(seconds).ok().and_then(|left| now.checked_add(left));
    }

    pub fn killed_for_memory(&mut self, now: Instant, rank: u32) {
        self.monitor.killed_for_memory(rank);
        self.next_write = Some(now);
    }

    /// Returns the age of the workers' first step, if this sample brings it.
    pub fn hear(
        &mut self,
        now: Instant,
        agent: usize,
        sample: Sample,
        output: &mut Output,
    ) -> Option<f64> {
        let first_step = self.monitor.first_step_in(&sample);
        if !(sample.steps.is_empty() && sample.processes.is_empty()) {
            self.next_write.get_or_insert(now + WRITE_INTERVAL / 5);
        }
        self.monitor.hear(self.seconds(now), sample);
        // The leader's own agent sets the pace.
        if agent == 0 {
            self.monitor.tick(self.seconds(now));
            if self.next_write.is_some_and(|at| now >= at) {
                self.write(now, output);
            }
        }
        first_step
    }

    pub fn write(&mut self, now: Instant, output: &mut Output) {
        if let Some(next) = &mut self.next_write {
            *next = now + WRITE_INTERVAL;
            let left = self.job_ends.map_or(HORIZON, |at| at.saturating_duration_since(now));
            let (record, run_dir) = (self.monitor.record(left), self.run_dir.clone());
            output.then(move || record.write(&run_dir));
        }
    }
}
