//! Summing up the times that a worker has left in its log of steps.

use std::fs;
use std::path::{Path, PathBuf};

use ddpl_shared::channel::step_log::{StepRecord, path};

use super::median;
use super::sample::StepWindow;
use crate::record::performance::StepSplit;

pub struct StepReader {
    path: PathBuf,
    last: StepRecord,
}

impl StepReader {
    pub fn new(socket: &Path) -> Self {
        Self { path: path(socket), last: StepRecord::default() }
    }

    pub fn take(&mut self) -> Option<StepWindow> {
        let bytes = fs::read(&self.path).ok()?;
        let records = bytes.chunks_exact(size_of::<StepRecord>()).map(bytemuck::pod_read_unaligned);
        self.summarise(records.collect())
    }

    fn summarise(&mut self, mut records: Vec<StepRecord>) -> Option<StepWindow> {
        records.retain(|step| {
            let times = [step.at, step.total, step.data, step.loading, step.peers, step.starved];
            times.iter().all(|time| (0.0..1e9).contains(time))
        });
        let newest = *records.iter().max_by_key(|step| step.number)?;
        // A second program of the worker's counts from the start.
        let before = Some(std::mem::replace(&mut self.last, newest))
            .filter(|last| last.number <= newest.number)
            .unwrap_or_default();
        let count = Some(newest.number - before.number).filter(|&count| count > 0)?;
        records.retain(|step| step.number > before.number && step.total > 0.0);
        // Those that were timed stand for all.
        let scale =
            (newest.at - before.at).max(0.0) / records.iter().map(|step| step.total).sum::<f64>();
        let sum = |part: fn(&StepRecord) -> f64| {
            records.iter().fold(0.0, |sum, step| sum + scale * part(step))
        };
        let middle = |part: fn(&StepRecord) -> f64| median(records.iter().map(part)).unwrap_or(0.0);
        Some(StepWindow {
            count,
            split: StepSplit {
                steps: if records.is_empty() { 0 } else { newest.number - before.number.max(1) },
                work: sum(|step| (step.total - step.data - step.peers).max(0.0)),
                data: sum(|step| step.data),
                peers: sum(|step| step.peers),
            },
            loading: sum(|step| step.loading),
            loader_workers: newest.loader_workers.try_into().ok(),
            own: middle(|step| (step.total - step.peers - step.starved).max(0.0)),
            peers: middle(|step| step.peers),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_is_counted_once_and_a_long_one_moves_no_median() {
        let step = |number, at, total| StepRecord {
            number,
            at,
            total,
            peers: 0.25,
            ..StepRecord::default()
        };
        let mut reader = StepReader::new("unused".as_ref());
        let mut ring =
            vec![step(0, 0.0, 0.0), step(2, 1.0, 1.0), step(3, 61.0, 60.0), step(4, 62.0, 1.0)];
        let window = reader.summarise(ring.clone()).unwrap();
        assert_eq!(
            (window.count, window.split.steps, window.own, window.split.work),
            (4, 3, 0.75, 61.25)
        );
        assert_eq!(reader.summarise(ring.clone()), None);
        ring.extend([step(104, 262.0, 2.0), step(999, 1.0, f64::NAN)]);
        let window = reader.summarise(ring).unwrap();
        assert_eq!((window.count, window.own, window.split.peers), (100, 1.75, 25.0));
        assert_eq!(reader.summarise(vec![step(2, 1.0, 1.0)]).unwrap().count, 2);
    }
}
