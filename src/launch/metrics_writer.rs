//! The workers' progress on its way to the run directory, and their metrics with no step twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::output::Output;
use crate::channel::Metrics;
use crate::record::progress::Progress;
use crate::record::{RunDir, metrics, tensorboard};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct MetricsWriter<'a> {
    run_dir: &'a RunDir,
    tensorboard: tensorboard::TensorboardWriter,
    has_earlier_reports: bool,
    /// How much of metrics.jsonl is from earlier workers, until the present ones show where they
    /// start. The thread that writes the file measures it.
    earlier_bytes: Option<Arc<AtomicUsize>>,
    unwritten: Option<Progress>,
    next_write: Option<Instant>,
}

impl<'a> MetricsWriter<'a> {
    pub fn new(run_dir: &'a RunDir, run: u32) -> Self {
        Self {
            run_dir,
            tensorboard: tensorboard::TensorboardWriter::new(run),
            has_earlier_reports: metrics::length(&run_dir.metrics()) > 0,
            earlier_bytes: None,
            unwritten: None,
            next_write: None,
        }
    }

    pub fn workers_start(&mut self, output: &mut Output) {
        let (path, length) = (self.run_dir.metrics(), Arc::new(AtomicUsize::new(0)));
        self.earlier_bytes = Some(Arc::clone(&length));
        output.then(move || {
            length.store(metrics::length(&path), Ordering::Relaxed);
            Ok(())
        });
        self.tensorboard.restart();
    }

    pub fn note_progress(&mut self, now: Instant, progress: Progress, output: &mut Output) {
        self.unwritten = Some(progress);
        if progress.steps_per_s.is_some()
            && now >= *self.next_write.get_or_insert(now + PROGRESS_INTERVAL / 5)
        {
            self.next_write = Some(now + PROGRESS_INTERVAL);
            self.write_progress(output);
        }
    }

    pub fn write_progress(&mut self, output: &mut Output) {
        if let Some((progress, run_dir)) = self.unwritten.take().zip(Some(self.run_dir.clone())) {
            output.then(move || progress.write(&run_dir));
        }
    }

    /// Only the first call after the workers' start counts, and returns true.
    pub fn work_goes_on_from(&mut self, step: u64, output: &mut Output) -> bool {
        let Some(length) = self.earlier_bytes.take() else { return false };
        let bytes = self.tensorboard.rewind(step, self.has_earlier_reports);
        self.chart(bytes, output);
        let path = self.run_dir.metrics();
        output.then(move || metrics::rewind(&path, length.load(Ordering::Relaxed), step));
        true
    }

    pub fn log(&mut self, step: u64, values: &Metrics, output: &mut Output) {
        self.has_earlier_reports |= self.earlier_bytes.is_none();
        output.append(self.run_dir.metrics().into(), metrics::line(step, values));
        let bytes = self.tensorboard.scalars(step, values);
        self.chart(bytes, output);
    }

    fn chart(&self, bytes: Vec<u8>, output: &mut Output) {
        if !bytes.is_empty() {
            let path = self.run_dir.tensorboard().join(&self.tensorboard.file_name);
            output.append_binary(path.into(), bytes);
        }
    }
}
