//! The workers' progress and metrics, on their way to the user and to the run directory, with no
//! step twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ddpl_shared::channel::Metrics;
use ddpl_shared::run_dir::RunDir;
use ddpl_shared::run_dir::events::{RunEvent, Steps};

use super::output::Output;
use super::output::progress::ProgressDisplay;
use crate::record::metrics;
use crate::record::progress::Progress;
use crate::record::tensorboard::TensorboardWriter;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct MetricsWriter<'a> {
    run_dir: &'a RunDir,
    run: u32,
    display: ProgressDisplay,
    tensorboard: TensorboardWriter,
    has_earlier_reports: bool,
    /// How much of metrics.jsonl is from earlier workers, until the present ones show where they
    /// start. The thread that writes the file measures it.
    earlier_bytes: Option<Arc<AtomicU64>>,
    /// The step after which the workers go on, and the names that they have logged for it.
    boundary: Option<(u64, Vec<Vec<String>>)>,
    steps: Option<Steps>,
    unwritten: Option<Progress>,
    next_write: Option<Instant>,
}

impl<'a> MetricsWriter<'a> {
    pub fn new(run_dir: &'a RunDir, run: u32) -> Self {
        Self {
            run_dir,
            run,
            display: ProgressDisplay::default(),
            tensorboard: TensorboardWriter::new(run),
            has_earlier_reports: metrics::length(&run_dir.metrics()) > 0,
            earlier_bytes: None,
            boundary: None,
            steps: None,
            unwritten: None,
            next_write: None,
        }
    }

    pub fn workers_start(&mut self, output: &mut Output) {
        let (path, length) = (self.run_dir.metrics(), Arc::new(AtomicU64::new(0)));
        self.earlier_bytes = Some(Arc::clone(&length));
        output.then(move || {
            length.store(metrics::length(&path), Ordering::Relaxed);
            Ok(())
        });
        self.boundary = None;
        self.tensorboard.restart();
        self.display.restart();
    }

    pub fn began(&mut self, step: u64, total: Option<u64>, output: &mut Output) {
        self.display.set_total(total);
        if !self.has_begun() && self.has_earlier_reports {
            self.boundary = Some((step, Vec::new()));
        }
        self.work_goes_on_from(step.saturating_add(1), output);
    }

    pub fn stepped(&mut self, now: Instant, step: u64, output: &mut Output) {
        let steps = self.steps.get_or_insert(Steps { first: step, last: step, count: 0 });
        (steps.last, steps.count) = (step, steps.count + 1);
        self.boundary = None;
        self.work_goes_on_from(step, output);
        self.display.step(now, step, output);
        let (total, steps_per_s) = self.display.pace(now, step);
        self.unwritten = Some(Progress { run: self.run, step, total, steps_per_s });
        let first_write = now + PROGRESS_INTERVAL / 5;
        if steps_per_s.is_some() && now >= *self.next_write.get_or_insert(first_write) {
            self.next_write = Some(now + PROGRESS_INTERVAL);
            self.write_progress(output);
        }
    }

    /// Returns the steps of this run so far.
    pub fn write_progress(&mut self, output: &mut Output) -> Option<Steps> {
        if let Some(progress) = self.unwritten.take() {
            let run_dir = self.run_dir.clone();
            output.then(move || progress.write(&run_dir));
        }
        self.steps
    }

    /// Returns whether the present workers have said where they start.
    pub fn has_begun(&self) -> bool {
        self.earlier_bytes.is_none()
    }

    /// Only the first call after the workers' start counts.
    fn work_goes_on_from(&mut self, step: u64, output: &mut Output) {
        let Some(length) = self.earlier_bytes.take() else { return };
        let bytes = self.tensorboard.rewind(step, self.has_earlier_reports);
        self.chart(bytes, output);
        let path = self.run_dir.metrics();
        let aside = self.run_dir.replaced(self.run, &path);
        output.then(move || metrics::rewind(&path, length.load(Ordering::Relaxed), step, &aside));
        output.record(self.run_dir, self.run, RunEvent::Working { step });
    }

    pub fn log(&mut self, step: u64, values: &Metrics, output: &mut Output) {
        self.display.note(values);
        self.forget_earlier_report(step, values, output);
        self.has_earlier_reports |= self.has_begun();
        output.append(self.run_dir.metrics().into(), metrics::line(step, values));
        let bytes = self.tensorboard.scalars(step, values);
        self.chart(bytes, output);
    }

    /// A script that counts from 0 logs its first new step under the number of the last saved one.
    fn forget_earlier_report(&mut self, step: u64, values: &Metrics, output: &mut Output) {
        let Some((_, seen)) = self.boundary.as_mut().filter(|(after, _)| *after == step) else {
            return;
        };
        let names = Vec::from_iter(values.keys().cloned());
        if !seen.contains(&names) {
            seen.push(names.clone());
            let path = self.run_dir.metrics();
            let aside = self.run_dir.replaced(self.run, &path);
            output.then(move || metrics::forget(&path, step, &names, &aside));
        }
    }

    fn chart(&self, bytes: Vec<u8>, output: &mut Output) {
        if !bytes.is_empty() {
            let path = self.run_dir.tensorboard().join(&self.tensorboard.file_name);
            output.append_binary(path.into(), bytes);
        }
    }
}
