//! The file in which a worker leaves the times of its latest steps, with no word to its agent.
//! `_steps.py` writes the same.
//!
//! It is a ring of records, and a step's number gives its place. Not every step need have one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use nix::time::ClockId;

use super::median;
use super::sample::StepWindow;
use crate::procfs::{self, ThreadTimes};
use crate::record::performance::StepSplit;

const RECORDS: u64 = 256;

/// In seconds.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct StepRecord {
    number: u64,
    /// Since the end of the first step.
    at: f64,
    /// 0 for a step that is only counted.
    total: f64,
    data: f64,
    loading: f64,
    peers: f64,
    /// Ready to run with no CPU free, outside the waits for peers.
    starved: f64,
    /// Negative in the trainer.
    loader_workers: i64,
}

fn path(socket: &Path) -> PathBuf {
    socket.with_extension("steps")
}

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
        records.retain(|it| {
            let times = [it.at, it.total, it.data, it.loading, it.peers, it.starved];
            times.iter().all(|it| (0.0..1e9).contains(it))
        });
        let newest = *records.iter().max_by_key(|it| it.number)?;
        // A second program of the worker's counts from the start.
        let before = Some(std::mem::replace(&mut self.last, newest))
            .filter(|it| it.number <= newest.number)
            .unwrap_or_default();
        let count = Some(newest.number - before.number).filter(|&it| it > 0)?;
        records.retain(|it| it.number > before.number && it.total > 0.0);
        // Those that were timed stand for all.
        let scale =
            (newest.at - before.at).max(0.0) / records.iter().map(|it| it.total).sum::<f64>();
        let sum = |part: fn(&StepRecord) -> f64| {
            records.iter().fold(0.0, |sum, it| sum + scale * part(it))
        };
        let middle = |part: fn(&StepRecord) -> f64| median(records.iter().map(part)).unwrap_or(0.0);
        Some(StepWindow {
            count,
            split: StepSplit {
                steps: if records.is_empty() { 0 } else { newest.number - before.number.max(1) },
                work: sum(|it| (it.total - it.data - it.peers).max(0.0)),
                data: sum(|it| it.data),
                peers: sum(|it| it.peers),
            },
            loading: sum(|it| it.loading),
            loader_workers: newest.loader_workers.try_into().ok(),
            own: middle(|it| (it.total - it.peers - it.starved).max(0.0)),
            peers: middle(|it| it.peers),
        })
    }
}

/// The trainer's. It must stay on one thread.
pub struct StepWriter {
    file: Option<File>,
    record: StepRecord,
    began: (Instant, ThreadTimes),
}

fn clocks() -> (Instant, ThreadTimes) {
    (Instant::now(), procfs::thread_times("/proc/thread-self".as_ref()))
}

impl StepWriter {
    pub fn new(socket: Option<&Path>) -> Self {
        Self {
            file: socket.and_then(|it| File::create(path(it)).ok()),
            record: StepRecord::default(),
            began: clocks(),
        }
    }

    /// Whatever the process computes meanwhile is loading.
    pub fn wait_for_data<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let cpu_time = || procfs::cpu_time(ClockId::CLOCK_PROCESS_CPUTIME_ID);
        let (start, before, result) = (Instant::now(), cpu_time(), wait());
        self.record.data += start.elapsed().as_secs_f64();
        self.record.loading += cpu_time().saturating_sub(before).as_secs_f64();
        result
    }

    pub fn wait_for_peers<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let (start, result, end) = (clocks(), wait(), clocks());
        self.record.peers += (end.0 - start.0).as_secs_f64();
        self.record.starved -= end.1.waiting - start.1.waiting;
        result
    }

    pub fn end_step(&mut self) {
        let (start, number) =
            (std::mem::replace(&mut self.began, clocks()), self.record.number + 1);
        // The first may include much of the start-up.
        let total = if number == 1 { 0.0 } else { (self.began.0 - start.0).as_secs_f64() };
        let (at, starved) = (self.record.at + total, self.began.1.waiting - start.1.waiting);
        let starved = (self.record.starved + starved).max(0.0);
        let record = StepRecord { number, at, total, starved, loader_workers: -1, ..self.record };
        let place = number % RECORDS * size_of::<StepRecord>() as u64;
        let _ =
            self.file.as_ref().map(|file| file.write_all_at(bytemuck::bytes_of(&record), place));
        self.record = StepRecord { number, at, ..StepRecord::default() };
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
