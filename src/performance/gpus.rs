//! GPUs that are never used, are throttled, or report errors.

use std::collections::{BTreeMap, BTreeSet};

use ddpl_shared::text::list;

use super::sample::{GpuSample, Throttle};
use super::{LEAST_SECONDS, START_UP_SECONDS, percent};
use crate::record::performance::{Finding, FindingKind, GpuSummary};

const THROTTLED_SHARE: f64 = 0.25;
/// A busy GPU is often at its power cap, and loses little by it.
const SLOW_UNDER_CAP: f64 = 0.6;
const MAX_XIDS: usize = 8;

/// GPUs go by host and UUID, since several tasks may see one GPU.
#[derive(Default)]
pub struct GpuWatch(BTreeMap<(String, String), GpuHistory>);

#[derive(Default)]
struct GpuHistory {
    latest: GpuSample,
    was_used: bool,
    /// When it was first seen, and first since the steps began.
    since: [Option<f64>; 2],
    is_long_known: bool,
    /// Counts and sums of the samples since the steps began.
    samples: f64,
    busy: f64,
    throttled: f64,
    throttled_speed: f64,
    throttle: Option<Throttle>,
    xids: BTreeSet<u64>,
}

type Gpu<'a> = (&'a (String, String), &'a GpuHistory);

fn names<'a>(gpus: impl IntoIterator<Item = &'a Gpu<'a>>) -> String {
    let name = |((host, _), gpu): &Gpu| format!("GPU {} on {host}", gpu.latest.name);
    list(gpus.into_iter().map(name).collect())
}

impl GpuWatch {
    pub fn add(&mut self, at: f64, host: &str, has_steps: bool, sample: GpuSample) {
        let gpu = self.0.entry((host.into(), sample.uuid.clone())).or_default();
        gpu.xids.extend(sample.xids.iter().take(MAX_XIDS.saturating_sub(gpu.xids.len())));
        // Under MIG it is unknown.
        gpu.was_used |= sample.busy != Some(0.0);
        let is_working = has_steps || at - *gpu.since[0].get_or_insert(at) >= START_UP_SECONDS;
        if is_working && let Some(busy) = sample.busy {
            gpu.is_long_known = at - *gpu.since[1].get_or_insert(at) >= LEAST_SECONDS;
            (gpu.samples, gpu.busy) = (gpu.samples + 1.0, gpu.busy + busy);
            let speed = sample.speed.unwrap_or(1.0);
            let matters = |throttle: &Throttle| {
                busy > 0.0 && (*throttle != Throttle::PowerCap || speed < SLOW_UNDER_CAP)
            };
            if let Some(throttle) = sample.throttle.filter(matters) {
                (gpu.throttled, gpu.throttle) = (gpu.throttled + 1.0, Some(throttle));
                gpu.throttled_speed += speed;
            }
        }
        gpu.latest = sample;
    }

    /// The mean of those that are used, since the steps began.
    pub fn busy(&self) -> Option<f64> {
        let used = Vec::from_iter(self.0.values().filter(|gpu| gpu.was_used && gpu.samples > 0.0));
        (!used.is_empty())
            .then(|| used.iter().map(|gpu| gpu.busy / gpu.samples).sum::<f64>() / used.len() as f64)
    }

    pub fn summary(&self) -> Option<GpuSummary> {
        let all = || self.0.values().map(|gpu| &gpu.latest);
        let (busy, count) = (Vec::from_iter(all().filter_map(|gpu| gpu.busy)), self.0.len());
        Some(GpuSummary {
            count,
            least_busy: busy.iter().copied().reduce(f64::min)?,
            busy: busy.iter().sum::<f64>() / busy.len() as f64,
            memory: all().map(|gpu| gpu.memory).max_by_key(|memory| memory.used)?,
            watts: all().map(|gpu| gpu.watts).sum::<f64>() / count as f64,
        })
    }

    fn those(&self, is_wanted: impl Fn(&GpuHistory) -> bool) -> Vec<Gpu<'_>> {
        self.0.iter().filter(|(_, gpu)| is_wanted(gpu)).collect()
    }

    pub fn findings(&self, ranks_on: impl Fn(&str) -> usize) -> impl Iterator<Item = Finding> {
        [self.unused(ranks_on), self.throttled(), self.errors()].into_iter().flatten()
    }

    fn unused(&self, ranks_on: impl Fn(&str) -> usize) -> Option<Finding> {
        let idle = self.those(|gpu| gpu.is_long_known && !gpu.was_used);
        let ((host, _), _) = idle.first()?;
        let used =
            Vec::from_iter(self.0.iter().filter(|(key, gpu)| key.0 == *host && gpu.was_used));
        let (ranks, unused) = (ranks_on(host), format!("no kernel has run on {}", names(&idle)));
        if let [only] = &used[..]
            && (2..=only.1.latest.processes as usize).contains(&ranks)
        {
            let evidence =
                format!("all {ranks} ranks of a node are on {}, and {unused}", names([only]));
            let remedy = "call torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"])) before anything else uses CUDA";
            return Some(Finding::new(FindingKind::SharedGpu, evidence, remedy));
        }
        let evidence =
            format!("the job has {} GPU(s) that it has never used: {unused}", idle.len());
        let remedy = "move the model to its GPU and start a worker for each, or ask for fewer";
        Some(Finding::new(FindingKind::UnusedGpu, evidence, remedy))
    }

    fn throttled(&self) -> Option<Finding> {
        let slowed =
            self.those(|gpu| gpu.is_long_known && gpu.throttled >= THROTTLED_SHARE * gpu.samples);
        let (_, first) = slowed.first()?;
        let cause = match first.throttle? {
            Throttle::Heat => "heat",
            Throttle::Hardware => "its board or power supply",
            Throttle::PowerCap => "its power cap",
        };
        let [share, speed] =
            [first.throttled / first.samples, first.throttled_speed / first.throttled].map(percent);
        let evidence = format!(
            "a GPU is throttled by {cause}, to {speed} of its clock in {share} of the samples: {}",
            names(&slowed)
        );
        let remedy =
            "keep the job off that node with sbatch's --exclude, and tell the cluster's support";
        Some(Finding::new(FindingKind::ThrottledGpu, evidence, remedy))
    }

    fn errors(&self) -> Option<Finding> {
        let faulty = self.those(|gpu| gpu.latest.ecc_errors > 0 || !gpu.xids.is_empty());
        let (_, first) = faulty.first()?;
        let count = first.latest.ecc_errors;
        let ecc = (count > 0).then(|| format!("{count} uncorrected ECC error(s)"));
        let errors = list(
            ecc.into_iter().chain(first.xids.iter().map(|xid| format!("Xid {xid}"))).collect(),
        );
        let remedy = "Xid 13, 31 and 43 mostly come from the program's own kernels; show any other error to the cluster's support";
        let evidence = format!("the driver reports {errors} for {}", names(&faulty));
        Some(Finding::new(FindingKind::GpuErrors, evidence, remedy))
    }
}
