//! One rank of `ddpl doctor`: tests its own place, and then the ranks together.

mod cases;
mod findings;
mod operations;
mod speed;
mod table;
mod together;

use std::fs;
use std::time::Duration;

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Context, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use self::cases::Case;
use self::findings::{GpuFindings, RankFindings};
use self::operations::{Fault, Tester};
use self::table::CheckResult;
use crate::backend::cuda::Kernels;
use crate::config::Precision;
use crate::device::compute_device::open_gpu;
use crate::gpu::Gpu;
use crate::worker::{TrainError, WorkerEnv};

pub use self::table::Check;

/// What `ddpl doctor` hands to its workers.
#[derive(Serialize, Deserialize)]
pub struct DoctorTask {
    /// The launcher has already checked what only it knows.
    pub checks: Vec<Check>,
    pub as_json: bool,
    /// This bounds each wait on NCCL.
    pub timeout: Duration,
}

pub fn examine(
    task: DoctorTask,
    worker: &WorkerEnv,
    channel: &mut Client,
) -> Result<(), TrainError> {
    let host = nix::unistd::gethostname().or_failed("cannot get the host name")?;
    let (storage, _made_by_rank_0) = test_storage(worker, channel)?;
    let gpu = worker.gpu.map(|index| open_gpu(index, channel)).transpose();
    let usable = gpu.as_ref().ok().and_then(Option::as_ref);
    let mut compiled = Vec::new();
    let mut own = RankFindings {
        host: host.to_string_lossy().into(),
        cpus: worker.threads,
        storage,
        gpu: match &gpu {
            Ok(None) => None,
            Ok(Some(gpu)) => Some(test_alone(gpu, &mut compiled, worker)),
            Err(error) => Some(Err(error.clone())),
        },
        gflops: 0.0,
    };
    match &mut own.gpu {
        None => own.gflops = speed::of_products(None)?,
        Some(Ok(findings)) => match speed::of_products(compiled.first()) {
            Ok(gflops) => own.gflops = gflops,
            Err(error) => findings.add_error("timing products", error.into_error()),
        },
        Some(Err(_)) => {}
    }

    let ranks = gather("findings", &own, worker, channel)?;
    let mut checks = Vec::new();
    if worker.rank == 0 {
        checks = findings::judge(&ranks, &worker.run_dir.to_string());
        channel.put("can-sum".into(), &findings::can_sum(&ranks))?;
    }
    // NCCL may crash the process, which must not take these verdicts with it.
    let shown = if task.as_json { 0 } else { checks.len() };
    print!("{}", table::rows(&checks[..shown]));
    if channel.get("can-sum".into())? {
        if let Some(gpu) = usable {
            gpu.device.set_timeout(task.timeout);
        }
        checks.extend(test_together(usable.zip(compiled.first()), &ranks, worker, channel)?);
    }
    if worker.rank > 0 {
        return Ok(());
    }
    checks.extend(task.checks);
    print!("{}", if task.as_json { table::json(&checks) } else { table::rows(&checks[shown..]) });
    let failed = checks.iter().filter(|check| check.verdict == CheckResult::Failed);
    let failed = Vec::from_iter(failed.map(|check| check.check.as_str()));
    // A rank's own error says more than the names of the checks.
    if let Some(error) = ranks.into_iter().find_map(RankFindings::into_error) {
        return Err(TrainError::Final(error));
    }
    if failed.is_empty() {
        return Ok(());
    }
    Err(TrainError::Final(Error::failed(format_args!("failed: {}", failed.join(", ")))))
}

/// Collects a value from each rank. Only rank 0 gets them, since it alone judges.
fn gather<T: Serialize + DeserializeOwned>(
    key: &str,
    own: &T,
    worker: &WorkerEnv,
    channel: &mut Client,
) -> Result<Vec<T>> {
    channel.put(format!("{key}/{}", worker.rank), own)?;
    let ranks = if worker.rank == 0 { worker.ranks } else { 0 };
    (0..ranks).map(|rank| channel.get(format!("{key}/{rank}"))).collect()
}

/// Each rank writes into a directory that rank 0 has made.
fn test_storage(worker: &WorkerEnv, channel: &mut Client) -> Result<(Fault, Option<TempDir>)> {
    let mut made = None;
    if worker.rank == 0 {
        let directory = TempDir::with_prefix_in("doctor-", worker.run_dir.path())
            .or_input(format_args!("cannot write to {}", worker.run_dir))?;
        let name = directory.path().file_name().unwrap_or_default();
        channel.put("directory".into(), &name.to_string_lossy())?;
        made = Some(directory);
    }
    let path = worker
        .run_dir
        .path()
        .join(channel.get::<String>("directory".into())?)
        .join(worker.rank.to_string());
    let fault = fs::write(path, "written").err().map(|why| match why.kind() {
        std::io::ErrorKind::NotFound => format!("its {} is not rank 0's", worker.run_dir),
        _ => format!("cannot write to {}: {why}", worker.run_dir),
    });
    Ok((fault, made))
}

/// An error means that the GPU cannot be used at all.
fn test_alone<'a>(
    gpu: &'a Gpu,
    compiled: &mut Vec<Kernels<'a>>,
    worker: &WorkerEnv,
) -> Result<GpuFindings> {
    let device = gpu.device;
    let precisions =
        Vec::from_iter(Precision::ALL.into_iter().filter(|&precision| device.supports(precision)));
    *compiled = precisions
        .iter()
        .map(|&precision| Kernels::compile(gpu, precision))
        .collect::<Result<_>>()?;
    gpu.dnn(&gpu.main)?;
    let mut findings = GpuFindings {
        name: format!("{device}, {:.0} GiB", device.memory()?.1 as f64 / f64::from(1 << 30)),
        missing_nccl: if worker.ranks > 1 { gpu.nccl().err() } else { None },
        libraries: vec![format!("a driver for CUDA {}", device.driver_version())],
        precisions,
        faults: Vec::new(),
        error: None,
    };
    findings.libraries.extend(gpu.libraries().into_iter().map(String::from));
    for case in Case::all()? {
        let expected = operations::on_cpu(&case).map_err(TrainError::into_error)?;
        for kernels in &*compiled {
            let what = format!("in {}, {}", kernels.precision, case.name);
            let mut faults = Vec::new();
            let tested = Tester::new(kernels, &case).test(&case, &expected, &mut faults);
            findings.faults.extend(faults.iter().map(|fault| format!("{what}: {fault}")));
            if let Err(error) = tested {
                findings.add_error(&what, error.into_error());
            }
        }
    }
    Ok(findings)
}

/// Only rank 0 has the `ranks`, and gets the verdict.
fn test_together(
    gpu: Option<(&Gpu, &Kernels)>,
    ranks: &[RankFindings],
    worker: &WorkerEnv,
    channel: &mut Client,
) -> Result<Option<Check>, TrainError> {
    let mut faults = Vec::new();
    let mut joined = None;
    let mut remedy =
        "run this on fewer nodes to find the faulty one, and tell the cluster's staff".to_string();
    let (through, speed) = match gpu {
        Some(gpu) => {
            remedy += "; NCCL_DEBUG=INFO shows what NCCL does, and NCCL_SOCKET_IFNAME chooses its network";
            let speed = together::through_nccl(gpu, &mut joined, worker, channel, &mut faults);
            match speed {
                Ok(speed) => ("NCCL", speed),
                Err(error) => {
                    faults.push(error.into_error().headline().into());
                    ("NCCL", 0.0)
                }
            }
        }
        None => ("the ring", together::through_ring(worker, channel, &mut faults)?),
    };
    let faults = gather("sums", &faults, worker, channel)?;
    if worker.rank > 0 {
        channel.get::<()>("summed".into())?;
        return Ok(None);
    }
    channel.put("summed".into(), &())?;
    let workers = worker.ranks;
    let speed = speed / 1e9;
    Ok(Some(match findings::by_fault(ranks, faults) {
        Some(lines) => Check::failed("all-reduce", lines, &remedy),
        None => Check::ok(
            "all-reduce",
            format!("right through {through} among {workers} workers, at {speed:.2} GB/s"),
        ),
    }))
}
