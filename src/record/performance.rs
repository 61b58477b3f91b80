//! logs/performance.json: where the time of the steps went, and what ddpl made of it. Its size
//! depends neither on the job's length nor on its ranks.

use std::io;
use std::ops::AddAssign;

use ddpl_shared::run_dir::{RunDir, files};
use ddpl_shared::system::job_memory::MemoryUse;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
const MAX_MOMENTS: usize = 128;
const MAX_MARKS: usize = 128;
const MAX_RANK_GROUPS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerformanceRecord {
    /// These are rank 0's steps, over all runs.
    pub steps: u64,
    pub timeline: Timeline,
    /// The rest is of the latest run.
    pub steps_per_s: Option<f64>,
    pub ranks: Vec<RankGroup>,
    pub machine: Option<MachineSummary>,
    pub gpus: Option<GpuSummary>,
    pub findings: Vec<Finding>,
    pub slow_ranks: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
struct Versioned {
    format: u32,
    #[serde(flatten)]
    record: PerformanceRecord,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub evidence: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    SlowRank,
    DataWait,
    Cpus,
    UnusedGpu,
    SharedGpu,
    ThrottledGpu,
    GpuErrors,
    MemoryGrowth,
    OutOfMemory,
    Saves,
    StartUp,
    Queue,
}

/// Sums over some steps, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepSplit {
    pub steps: u64,
    pub work: f64,
    pub data: f64,
    pub peers: f64,
}

/// Ranks that follow one another, and the one among them whose own part of a step is longest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankGroup {
    pub first: u32,
    pub last: u32,
    pub slowest: u32,
    pub split: StepSplit,
}

/// The use of the job's nodes at the last sample.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineSummary {
    pub cpus: usize,
    pub busy_cpus: f64,
    pub bytes_read_per_s: f64,
    pub bytes_written_per_s: f64,
    pub fullest_node: String,
    pub memory: MemoryUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuSummary {
    pub count: usize,
    /// The GPUs' mean share of busy time. `least_busy` is the lowest.
    pub busy: f64,
    pub least_busy: f64,
    /// The memory of the fullest GPU.
    pub memory: MemoryUse,
    pub watts: f64,
}

/// The time in which the job ran, in equal stretches that double as it goes on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub seconds: f64,
    doublings: u8,
    pub moments: Vec<Moment>,
    pub marks: Vec<(f64, MarkKind)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    /// The sum over all ranks.
    pub split: StepSplit,
    /// The number of samples, and the sums of the GPUs' mean and lowest use.
    pub gpus: [f64; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MarkKind {
    Restart,
    Requeue,
}

impl PerformanceRecord {
    /// Nothing depends on it, so one that cannot be read is as good as none.
    pub fn read(run_dir: &RunDir) -> Option<Self> {
        let file: Versioned =
            serde_json::from_slice(&std::fs::read(run_dir.performance()).ok()?).ok()?;
        (file.format == FORMAT).then_some(file.record)
    }

    pub fn write(self, run_dir: &RunDir) -> io::Result<()> {
        let text = format!("{}\n", serde_json::json!(Versioned { format: FORMAT, record: self }));
        files::replace(&run_dir.performance(), text.as_bytes())
    }

    pub fn for_next_run(mut self) -> Self {
        self.timeline.mark(MarkKind::Requeue);
        Self { steps: self.steps, timeline: self.timeline, ..Self::default() }
    }
}

impl Finding {
    pub fn new(kind: FindingKind, evidence: String, remedy: &str) -> Self {
        Self { kind, evidence, remedy: remedy.into() }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}\n  help: {}", self.evidence, self.remedy)
    }
}

impl StepSplit {
    pub fn total(self) -> f64 {
        self.work + self.data + self.peers
    }

    /// Own work, waiting for data and waiting for other ranks, in one step.
    pub fn means(self) -> [f64; 3] {
        [self.work, self.data, self.peers].map(|sum| sum / self.steps.max(1) as f64)
    }
}

impl AddAssign for StepSplit {
    fn add_assign(&mut self, more: Self) {
        self.steps = self.steps.saturating_add(more.steps);
        self.work += more.work;
        self.data += more.data;
        self.peers += more.peers;
    }
}

impl RankGroup {
    pub fn fold(ranks: &[(u32, StepSplit)]) -> Vec<Self> {
        let own = |split: StepSplit| split.means()[0] + split.means()[1];
        let groups =
            ranks.chunks(ranks.len().div_ceil(MAX_RANK_GROUPS).max(1)).filter_map(|group| {
                let &(slowest, split) =
                    group.iter().max_by(|a, b| own(a.1).total_cmp(&own(b.1)))?;
                Some(Self { first: group.first()?.0, last: group.last()?.0, slowest, split })
            });
        groups.collect()
    }
}

impl Moment {
    pub fn of(split: StepSplit, gpus: Option<GpuSummary>) -> Self {
        Self { split, gpus: gpus.map_or([0.0; 3], |gpus| [1.0, gpus.busy, gpus.least_busy]) }
    }

    fn join(mut self, other: Self) -> Self {
        self.split += other.split;
        Self { gpus: [0, 1, 2].map(|at| self.gpus[at] + other.gpus[at]), ..self }
    }
}

impl Timeline {
    /// The seconds in each moment.
    pub fn spacing(&self) -> f64 {
        2_f64.powi(i32::from(self.doublings) + 1)
    }

    pub fn add(&mut self, seconds: f64, moment: Moment) {
        self.seconds = (self.seconds + seconds).clamp(0.0, 1e10);
        while self.seconds / self.spacing() >= MAX_MOMENTS as f64 {
            let pairs =
                self.moments.chunks(2).map(|pair| pair.iter().copied().reduce(Moment::join));
            (self.moments, self.doublings) = (pairs.flatten().collect(), self.doublings + 1);
        }
        let at = (self.seconds / self.spacing()) as usize;
        self.moments.resize(at + 1, Moment::default());
        self.moments[at] = self.moments[at].join(moment);
    }

    pub fn mark(&mut self, kind: MarkKind) {
        self.marks.push((self.seconds, kind));
        self.marks.drain(..self.marks.len().saturating_sub(MAX_MARKS));
    }
}
