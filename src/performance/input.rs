//! Ranks that wait for their data, and too few CPUs, which is often the cause.

use std::collections::BTreeMap;

use ddpl_shared::ranks::name_ranks;
use ddpl_shared::text::byte_size;

use super::sample::{ProcessUse, StepWindow};
use super::{LEAST_SECONDS, LEAST_STEPS, percent};
use crate::record::performance::{Finding, FindingKind, StepSplit};

const DATA_SHARE: f64 = 0.2;
/// The host may wait for data while a GPU still has work queued.
const BUSY_GPU: f64 = 0.85;
/// Threads that are ready to run, for each CPU.
const OVERSUBSCRIBED: f64 = 1.5;
const FULL: f64 = 0.9;
/// A loader that computes for less of its time waits for something.
const BUSY_LOADER: f64 = 0.6;

#[derive(Default)]
pub struct InputWatch(BTreeMap<u32, RankInput>);

/// Sums since the rank's first step.
#[derive(Default)]
struct RankInput {
    host: String,
    split: StepSplit,
    loading: f64,
    loader_workers: Option<u32>,
    seconds: f64,
    used: ProcessUse,
}

/// This is the load of the workers that share some CPUs, counted in CPUs.
#[derive(Clone, Copy)]
struct CpuLoad<'a> {
    host: &'a str,
    cpus: f64,
    running: f64,
    runnable: f64,
}

impl InputWatch {
    pub fn add_steps(&mut self, rank: u32, host: &str, window: StepWindow) {
        let input = self
            .0
            .entry(rank)
            .or_insert_with(|| RankInput { host: host.into(), ..RankInput::default() });
        input.split += window.split;
        input.loading += window.loading;
        input.loader_workers = input.loader_workers.max(window.loader_workers);
    }

    pub fn add_use(&mut self, rank: u32, seconds: f64, new: ProcessUse) {
        let Some(RankInput { seconds: all, used, .. }) = self.0.get_mut(&rank) else { return };
        *all += seconds;
        *used += new;
    }

    fn most_loaded(&self) -> Option<CpuLoad<'_>> {
        let mut loads = BTreeMap::new();
        for RankInput { host, seconds, used, .. } in
            self.0.values().filter(|input| input.seconds >= LEAST_SECONDS / 2.0)
        {
            let idle =
                CpuLoad { host, cpus: used.cpus.1.max(1) as f64, running: 0.0, runnable: 0.0 };
            let load = loads.entry((host, used.cpus)).or_insert(idle);
            load.running += used.running / seconds;
            load.runnable += used.runnable / seconds;
        }
        loads.into_values().max_by(|a, b| (a.runnable / a.cpus).total_cmp(&(b.runnable / b.cpus)))
    }

    /// `explained` are the ranks that another finding names.
    pub fn finding(&self, explained: &[u32], gpus_busy: Option<f64>) -> Option<Finding> {
        let is_known = |input: &RankInput| {
            input.split.total() >= LEAST_SECONDS && input.split.steps >= LEAST_STEPS
        };
        let waits = |(rank, input): &(&u32, &RankInput)| {
            is_known(input)
                && input.split.data >= DATA_SHARE * input.split.total()
                && !explained.contains(rank)
        };
        let waiting = Vec::from_iter(self.0.iter().filter(waits));
        let load = self.most_loaded().filter(|_| self.0.values().any(is_known));
        let crowding = |CpuLoad { host, cpus, runnable, .. }| {
            format!("on {host}, {runnable:.1} threads on average are ready to run on {cpus} CPU(s)")
        };
        let Some(&(_, first)) = waiting.first().filter(|_| gpus_busy < Some(BUSY_GPU)) else {
            let load = load.filter(|load| load.runnable > OVERSUBSCRIBED * load.cpus)?;
            let remedy =
                "ask for more with --cpus-per-task, or lower OMP_NUM_THREADS and num_workers";
            let evidence = format!("the job has too few CPUs: {}", crowding(load));
            return Some(Finding::new(FindingKind::Cpus, evidence, remedy));
        };
        let is_full = |load: &CpuLoad| {
            load.runnable > OVERSUBSCRIBED * load.cpus
                || (load.running > FULL * load.cpus && first.loader_workers != Some(0))
        };
        let (cause, remedy) = match load.filter(is_full) {
            Some(load) => (
                format!("CPUs are short: {}", crowding(load)),
                "ask for more with --cpus-per-task, or decode and augment less",
            ),
            None => first.cause(),
        };
        let share =
            waiting.iter().map(|(_, input)| input.split.data / input.split.total()).sum::<f64>()
                / waiting.len() as f64;
        let ranks = name_ranks(&Vec::from_iter(waiting.iter().map(|&(&rank, _)| rank)));
        let gpus = gpus_busy
            .map(|busy| format!(", which leaves the GPUs {} idle", percent(1.0 - busy)))
            .unwrap_or_default();
        let evidence = format!(
            "{} of the time of {ranks} goes to waiting for data{gpus}; {cause}",
            percent(share)
        );
        Some(Finding::new(FindingKind::DataWait, evidence, remedy))
    }
}

impl RankInput {
    fn cause(&self) -> (String, &'static str) {
        let (workers, seconds) = (self.loader_workers, self.seconds.max(1e-3));
        let busy = match workers {
            None | Some(0) => self.loading / self.split.data,
            Some(workers) => self.used.runnable_in_leaves / seconds / f64::from(workers),
        };
        if busy >= BUSY_LOADER {
            let Some(workers) = workers else {
                let cause =
                    "CPUs are short: decoding and augmenting take longer than the step".into();
                return (cause, "ask for more with --cpus-per-task, or store smaller images");
            };
            let cause = format!(
                "loader workers are short: num_workers is {workers}, and the loading computes {} of its time",
                percent(busy.min(1.0))
            );
            return (cause, "raise the DataLoader's num_workers, with a CPU for each");
        }
        let rate = byte_size((self.used.bytes_read as f64 / seconds) as u64);
        let cause = format!(
            "the file system seems slow: the loading computes only {} of its time, and a rank reads {rate}/s",
            percent(busy)
        );
        let remedy = "copy the data to the node with --stage, pack small files together, or raise a DataLoader's num_workers";
        (cause, remedy)
    }
}
