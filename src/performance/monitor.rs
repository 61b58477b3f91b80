//! The leader's view of all agents' samples. It has no I/O and no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use ddpl_shared::text::byte_size;

use super::gpus::GpuWatch;
use super::input::InputWatch;
use super::memory_trend::MemoryTrend;
use super::sample::{ProcessUse, Sample};
use super::slow_ranks::SlowRanks;
use crate::record::performance::{
    Finding, FindingKind, GpuSummary, MachineSummary, MarkKind, Moment, PerformanceRecord,
    RankGroup, StepSplit,
};

const MAX_SLOW_RANKS: usize = 1024;

#[derive(Default)]
pub struct Monitor {
    record: PerformanceRecord,
    workers: WorkerWatch,
    gpus: GpuWatch,
    /// A restart does not wipe it out.
    out_of_memory: Option<Finding>,
    last_tick: f64,
}

#[derive(Default)]
struct WorkerWatch {
    generation: u32,
    hosts: BTreeMap<u32, String>,
    slow_ranks: SlowRanks,
    input: InputWatch,
    memory: BTreeMap<String, MemoryTrend>,
    /// It holds each rank's latest sample, with the seconds that it covers.
    processes: BTreeMap<u32, (f64, ProcessUse)>,
    since_tick: StepSplit,
    has_steps: bool,
}

impl Monitor {
    /// It goes on from the record of earlier runs. All times are seconds since this call.
    pub fn new(earlier: Option<PerformanceRecord>) -> Self {
        let record = earlier.map(PerformanceRecord::for_next_run).unwrap_or_default();
        Self { record, ..Self::default() }
    }

    pub fn workers_start(&mut self, at: f64, generation: u32) {
        self.tick(at);
        if generation > 1 {
            self.record.timeline.mark(MarkKind::Restart);
        }
        self.workers = WorkerWatch { generation, ..WorkerWatch::default() };
    }

    pub fn killed_for_memory(&mut self, rank: u32) {
        let host = self.workers.hosts.get(&rank);
        let trend = host.and_then(|host| self.workers.memory.get(host));
        let place = host.map(|host| format!(" on {host}")).unwrap_or_default();
        let limit =
            trend.map(|trend| format!(", whose limit is {}", byte_size(trend.latest.limit)));
        let evidence = format!(
            "the kernel's OOM killer ended a process of rank {rank}{place}{}",
            limit.unwrap_or_default()
        );
        let remedy = "raise --mem, or use smaller batches or fewer loader workers";
        self.out_of_memory = Some(Finding::new(FindingKind::OutOfMemory, evidence, remedy));
    }

    /// How long ago the first step of these workers was, if this sample is the first to show any.
    pub fn first_step_in(&self, sample: &Sample) -> Option<f64> {
        let is_new = sample.generation == self.workers.generation && !self.workers.has_steps;
        sample.steps.first().filter(|_| is_new).map(|(_, window)| window.split.total())
    }

    pub fn hear(&mut self, at: f64, sample: Sample) {
        let Sample { generation, host, seconds, steps, processes, memory, gpus } = sample;
        let workers = &mut self.workers;
        if generation != workers.generation {
            return;
        }
        // Before its steps: a rank's first sample is mostly of its start-up.
        for (rank, used) in processes {
            workers.hosts.entry(rank).or_insert_with(|| host.clone());
            workers.input.add_use(rank, seconds, used);
            workers.processes.insert(rank, (seconds, used));
        }
        for (rank, window) in steps {
            if !std::mem::replace(&mut workers.has_steps, true) {
                // What grew until now was the start-up's.
                workers.memory.clear();
            }
            self.record.steps =
                self.record.steps.saturating_add(if rank == 0 { window.count } else { 0 });
            if window.split.steps > 0 {
                workers.slow_ranks.add(rank, window);
                workers.input.add_steps(rank, &host, window);
                workers.since_tick += window.split;
            }
        }
        for gpu in gpus {
            self.gpus.add(at, &host, workers.has_steps, gpu);
        }
        if let Some(memory) = memory {
            workers.memory.entry(host.clone()).or_default().add(at, memory);
        }
    }

    /// Call it about as often as an agent sends a sample.
    pub fn tick(&mut self, at: f64) {
        self.workers.slow_ranks.compare();
        let passed = at - std::mem::replace(&mut self.last_tick, at);
        let split = std::mem::take(&mut self.workers.since_tick);
        self.record.timeline.add(passed, Moment::of(split, self.gpus.summary()));
    }

    /// `time_left` is until the job's limit.
    pub fn record(&mut self, time_left: Duration) -> PerformanceRecord {
        let WorkerWatch { hosts, slow_ranks, input, memory, .. } = &self.workers;
        let record = &mut self.record;
        // Workers that have just started do not wipe out what is known of the last ones.
        if let Some((_, first)) = slow_ranks.splits().next() {
            record.steps_per_s = Some(first.steps as f64 / first.total());
            record.ranks = RankGroup::fold(&Vec::from_iter(slow_ranks.splits()));
        }
        record.slow_ranks = slow_ranks.ranks();
        let is_shown = |trend: &MemoryTrend| self.workers.has_steps || trend.is_past_start_up();
        let growth = memory
            .iter()
            .filter(|(_, trend)| is_shown(trend))
            .filter_map(|(host, trend)| trend.finding(host, time_left));
        let findings = [
            self.out_of_memory.clone(),
            growth.min_by_key(|&(left, _)| left).map(|(_, finding)| finding),
            slow_ranks.finding(hosts),
            input.finding(&record.slow_ranks, self.gpus.busy()),
        ];
        let ranks_on = |host: &str| hosts.values().filter(|other| *other == host).count();
        record.findings =
            findings.into_iter().flatten().chain(self.gpus.findings(ranks_on)).collect();
        record.slow_ranks.truncate(MAX_SLOW_RANKS);
        record.machine = self.workers.summary().or(record.machine.take());
        record.gpus = self.gpus.summary().map(|summary| GpuSummary {
            busy: self.gpus.busy().unwrap_or(summary.busy),
            ..summary
        });
        record.clone()
    }
}

impl WorkerWatch {
    fn summary(&self) -> Option<MachineSummary> {
        let rate = |part: fn(&ProcessUse) -> f64| {
            self.processes.values().map(|(seconds, used)| part(used) / seconds).sum()
        };
        let places = self
            .processes
            .iter()
            .map(|(rank, (_, used))| ((self.hosts.get(rank), used.cpus), used.cpus.1));
        let (host, fullest) = self.memory.iter().min_by_key(|(_, trend)| trend.latest.room())?;
        Some(MachineSummary {
            cpus: BTreeMap::from_iter(places).values().sum(),
            busy_cpus: rate(|used| used.running),
            bytes_read_per_s: rate(|used| used.bytes_read as f64),
            bytes_written_per_s: rate(|used| used.bytes_written as f64),
            fullest_node: host.clone(),
            memory: fullest.latest,
        })
    }
}
