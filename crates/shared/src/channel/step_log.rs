//! The file in which a worker leaves the times of its latest steps, with no word to its agent.
//! `_steps.py` writes the same.
//!
//! It is a ring of records, and a step's number gives its place. Not every step need have one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use nix::time::ClockId;

use crate::system::procfs;

const RECORDS: u64 = 256;

/// All times are in seconds.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StepRecord {
    pub number: u64,
    /// Since the end of the first step.
    pub at: f64,
    /// This is 0 for a step that is counted but not timed.
    pub total: f64,
    pub data: f64,
    pub loading: f64,
    pub peers: f64,
    /// Ready to run with no CPU free, outside the waits for peers.
    pub starved: f64,
    /// This is negative in the trainer, whose loader has no processes of its own.
    pub loader_workers: i64,
}

pub fn path(socket: &Path) -> PathBuf {
    socket.with_extension("steps")
}

/// Writes the trainer's records. It must stay on one thread, since it reads that thread's clocks.
pub struct StepWriter {
    file: Option<File>,
    record: StepRecord,
    began: Clocks,
}

struct Clocks {
    time: Instant,
    /// The seconds for which this thread has been ready to run with no CPU free.
    starved: f64,
}

fn clocks() -> Clocks {
    Clocks {
        time: Instant::now(),
        starved: procfs::thread_times("/proc/thread-self".as_ref()).waiting,
    }
}

impl StepWriter {
    pub fn new(socket: Option<&Path>) -> Self {
        Self {
            file: socket.and_then(|socket| File::create(path(socket)).ok()),
            record: StepRecord::default(),
            began: clocks(),
        }
    }

    /// Whatever the process computes meanwhile is loading.
    pub fn wait_for_data<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let cpu_time = || procfs::cpu_time(ClockId::CLOCK_PROCESS_CPUTIME_ID);
        let start = Instant::now();
        let before = cpu_time();
        let result = wait();
        self.record.data += start.elapsed().as_secs_f64();
        self.record.loading += cpu_time().saturating_sub(before).as_secs_f64();
        result
    }

    pub fn wait_for_peers<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let start = clocks();
        let result = wait();
        let end = clocks();
        self.record.peers += (end.time - start.time).as_secs_f64();
        self.record.starved -= end.starved - start.starved;
        result
    }

    pub fn end_step(&mut self) {
        let start = std::mem::replace(&mut self.began, clocks());
        let number = self.record.number + 1;
        // The first may include much of the start-up.
        let total = if number == 1 { 0.0 } else { (self.began.time - start.time).as_secs_f64() };
        let at = self.record.at + total;
        let starved = (self.record.starved + (self.began.starved - start.starved)).max(0.0);
        let record = StepRecord { number, at, total, starved, loader_workers: -1, ..self.record };
        let place = number % RECORDS * size_of::<StepRecord>() as u64;
        if let Some(file) = &self.file {
            // The times are only for reports, so a failed write must not stop the training.
            let _ = file.write_all_at(bytemuck::bytes_of(&record), place);
        }
        self.record = StepRecord { number, at, ..StepRecord::default() };
    }
}
