//! Measuring an agent's workers and their machine. A thread does it, since a driver may be slow.

mod nvml;
mod processes;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use ddpl_shared::system::job_memory::MemoryUse;
use ddpl_shared::system::procfs;
use nix::time::ClockId;

use self::nvml::Gpus;
use self::processes::ProcessMeter;
use super::background::{BackgroundResult, BackgroundTasks};
use super::process::private_dir::PrivateDir;
use crate::cluster::Placement;
use crate::job::protocol::StartOrder;
use crate::performance::sample::Sample;
use crate::performance::step_log::StepReader;

const INTERVALS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
/// The rest after a sample, as a multiple of its CPU time.
const REST: u32 = 400;
/// Agents of a large job rest longer, so that the leader hears of about so many ranks a second.
const RANKS_PER_SECOND: u32 = 256;

#[derive(Clone, Default)]
struct Subjects {
    generation: u32,
    world_size: u32,
    keepers: Vec<(u32, i32)>,
    gpus: Vec<String>,
}

pub struct Sampler {
    subjects: Arc<Mutex<Subjects>>,
    host: String,
    generation: u32,
    steps: Vec<(u32, StepReader)>,
}

impl Sampler {
    pub fn start(host: &str, background: &BackgroundTasks) -> io::Result<Self> {
        let subjects = Arc::<Mutex<Subjects>>::default();
        let (shared, background) = (subjects.clone(), background.clone());
        thread::Builder::new().spawn(move || sample_for_ever(&shared, &background))?;
        Ok(Self { subjects, host: host.into(), generation: 0, steps: Vec::new() })
    }

    pub fn workers_start(
        &mut self,
        start: &StartOrder,
        placement: &Placement,
        private: &PrivateDir,
    ) {
        let workers = start.assignments.iter().enumerate();
        let reader = |index| StepReader::new(&private.socket(start.attempt(), index));
        self.steps = workers.map(|(index, worker)| (worker.rank, reader(index))).collect();
        self.generation = start.generation;
        // Outside a job, a GPU without a worker is not this job's.
        let is_own = |index| {
            placement.job.is_some()
                || start.assignments.iter().any(|worker| worker.gpu == Some(index))
        };
        let devices = &placement.devices;
        let gpus = (0..devices.visible.len()).filter(|&index| is_own(index) && !devices.is_rocm);
        *self.subjects.lock().unwrap_or_else(PoisonError::into_inner) = Subjects {
            generation: start.generation,
            world_size: start.assignments.first().map_or(0, |worker| worker.world_size),
            keepers: Vec::new(),
            gpus: gpus.map(|index| devices.visible[index].clone()).collect(),
        };
    }

    /// `keepers` goes by the workers' indices. An absent one has not started, or is gone.
    pub fn watch(&self, keepers: impl Iterator<Item = Option<i32>>) {
        let known =
            self.steps.iter().zip(keepers).filter_map(|((rank, _), keeper)| Some((*rank, keeper?)));
        self.subjects.lock().unwrap_or_else(PoisonError::into_inner).keepers = known.collect();
    }

    /// Adds the steps since the last call to what the thread has found, if that is of these workers.
    pub fn complete(&mut self, found: Option<Sample>) -> Sample {
        let found = found.filter(|sample| sample.generation == self.generation).unwrap_or_default();
        let steps =
            self.steps.iter_mut().filter_map(|(rank, reader)| Some((*rank, reader.take()?)));
        let (host, steps) = (self.host.clone(), steps.collect());
        Sample { generation: self.generation, host, steps, ..found }
    }
}

fn sample_for_ever(subjects: &Mutex<Subjects>, background: &BackgroundTasks) -> ! {
    let (mut meter, mut gpus, mut rest) = (ProcessMeter::default(), None, INTERVALS[0]);
    let cpu_time = || procfs::cpu_time(ClockId::CLOCK_THREAD_CPUTIME_ID);
    let mut last = Instant::now();
    loop {
        thread::sleep(rest);
        let Subjects { generation, world_size, keepers, gpus: names } =
            subjects.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if !names.is_empty() {
            gpus.get_or_insert_with(Gpus::open);
        }
        let (before, seconds) =
            (cpu_time(), std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64());
        let mut sample = Sample { generation, seconds, ..Sample::default() };
        if !keepers.is_empty() {
            (sample.processes, sample.memory) = (meter.measure(&keepers), MemoryUse::observe());
            sample.gpus = gpus.iter_mut().flatten().flat_map(|gpus| gpus.sample(&names)).collect();
        }
        let for_the_leader = Duration::from_secs((world_size / RANKS_PER_SECOND).into());
        rest = (cpu_time().saturating_sub(before) * REST)
            .max(for_the_leader)
            .clamp(INTERVALS[0], INTERVALS[1]);
        background.send(BackgroundResult::Sampled(sample));
    }
}
