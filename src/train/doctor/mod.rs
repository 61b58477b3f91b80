//! One rank of `ddpl doctor`: tests its own place, and then the ranks together.

mod cases;
mod findings;
mod operations;
mod speed;
mod table;

use std::fs;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use self::findings::{Findings, GpuFindings};
use self::operations::Fault;
pub use self::table::Check;
use self::table::Verdict;
use super::backend::cuda::{Gradients, Kernels};
use super::collective::{self, Collective};
use super::engine::open_gpu;
use super::gpu::Gpu;
use super::precision::Precision;
use super::{Halt, Place};
use crate::channel::Client;
use crate::error::{Context, Error, Result, exit};

/// From a few values to enough for the algorithms that large models use.
const REDUCED_VALUES: [usize; 3] = [3, 10_007, 1 << 20];
const TIMED_BYTES: usize = 32 << 20;

/// What `ddpl doctor` hands to its workers.
#[derive(Serialize, Deserialize)]
pub struct Visit {
    /// Of what only the launcher knows.
    pub checks: Vec<Check>,
    pub as_json: bool,
}

pub fn examine(visit: Visit, place: &Place, channel: &mut Client) -> Result<(), Halt> {
    let host = nix::unistd::gethostname().or_failed("cannot get the host name")?;
    let (storage, _made_by_rank_0) = test_storage(place, channel)?;
    let gpu = place.gpu.map(|index| open_gpu(index, channel)).transpose();
    let tested = match &gpu {
        Ok(gpu) => gpu.as_ref().map(|gpu| test_alone(gpu, place).map_err(Halt::into_error)),
        Err(error) => Some(Err(error.clone())),
    };
    let (compiled, of_gpu) = match tested {
        Some(Ok((compiled, findings))) => (compiled, Some(Ok(findings))),
        other => (Vec::new(), other.and_then(Result::err).map(Err)),
    };
    let is_usable = !matches!(of_gpu, Some(Err(_)));
    let own = Findings {
        host: host.to_string_lossy().into(),
        cpus: place.threads,
        storage,
        gpu: of_gpu,
        gflops: if is_usable { speed::of_products(compiled.first())? } else { 0.0 },
    };
    let ranks = gather("findings", &own, place, channel)?;
    let mut checks = Vec::new();
    if place.rank == 0 {
        checks = findings::judge(&ranks, &place.run_dir.to_string());
        let can_sum = !checks.iter().any(|it| it.check == "GPUs" && it.verdict == Verdict::Failed);
        channel.put("can-sum".into(), &(can_sum && place.ranks > 1))?;
    }
    let mut error = ranks.into_iter().find_map(|rank| rank.gpu?.err());
    if channel.get("can-sum".into())? {
        let gpu = gpu.as_ref().ok().and_then(Option::as_ref).zip(compiled.first());
        let (fault, found) = test_together(gpu, place, channel)?;
        let remedy = "run this on fewer nodes to find the faulty one, and tell the cluster's staff";
        checks.push(match gather("sums", &fault, place, channel)?.into_iter().flatten().next() {
            Some(fault) => Check::failed("all-reduce", fault, remedy),
            None => Check::ok("all-reduce", found),
        });
    }
    if place.rank > 0 {
        return Ok(());
    }
    checks.extend(visit.checks);
    print!("{}", table::render(&checks, visit.as_json));
    let failed =
        checks.iter().filter(|it| it.verdict == Verdict::Failed).map(|it| it.check.as_str());
    if let failed @ [_, ..] = &Vec::from_iter(failed)[..] {
        error.get_or_insert(Error {
            code: exit::FAILED,
            text: format!("failed: {}", failed.join(", ")),
        });
    }
    error.map_or(Ok(()), |error| Err(Halt::Final(error)))
}

/// Only rank 0 gets them.
fn gather<T: Serialize + DeserializeOwned>(
    key: &str,
    own: &T,
    place: &Place,
    channel: &mut Client,
) -> Result<Vec<T>> {
    channel.put(format!("{key}/{}", place.rank), own)?;
    let ranks = if place.rank == 0 { place.ranks } else { 0 };
    (0..ranks).map(|rank| channel.get(format!("{key}/{rank}"))).collect()
}

/// Each rank writes into a directory that rank 0 has made.
fn test_storage(place: &Place, channel: &mut Client) -> Result<(Fault, Option<TempDir>)> {
    let made = (place.rank == 0).then(|| TempDir::with_prefix_in("doctor-", place.run_dir.path()));
    let made = made.transpose().or_input(format_args!("cannot write to {}", place.run_dir))?;
    if let Some(name) = made.as_ref().and_then(|it| it.path().file_name()) {
        channel.put("directory".into(), &name.to_string_lossy())?;
    }
    let path = place
        .run_dir
        .path()
        .join(channel.get::<String>("directory".into())?)
        .join(place.rank.to_string());
    let fault = fs::write(path, "written").err().map(|why| match why.kind() {
        std::io::ErrorKind::NotFound => format!("its {} is not rank 0's", place.run_dir),
        _ => format!("cannot write to {}: {why}", place.run_dir),
    });
    Ok((fault, made))
}

fn test_alone<'a>(gpu: &'a Gpu, place: &Place) -> Result<(Vec<Kernels<'a>>, GpuFindings), Halt> {
    let device = gpu.device;
    let precisions = Precision::ALL.into_iter().filter(|&it| device.supports(it));
    let compiled =
        precisions.map(|precision| Kernels::compile(gpu, precision)).collect::<Result<Vec<_>>>()?;
    let faults = compiled.iter().map(|it| Ok((it.precision, operations::test_alone(it)?)));
    let faults = faults.collect::<Result<_, Halt>>()?;
    if place.ranks > 1 {
        gpu.nccl()?;
    }
    let name = format!("{device}, {:.0} GiB", device.memory()?.1 as f64 / f64::from(1 << 30));
    let mut libraries = vec![format!("a driver for CUDA {}", device.driver_version())];
    libraries.extend(gpu.libraries().into_iter().map(String::from));
    Ok((compiled, GpuFindings { name, libraries, faults }))
}

/// With what to say if no rank finds a fault.
fn test_together(
    gpu: Option<(&Gpu, &Kernels)>,
    place: &Place,
    channel: &mut Client,
) -> Result<(Fault, String), Halt> {
    let (fault, through, speed) = match gpu {
        Some((gpu, kernels)) => {
            let mut collective = collective::among_gpus(gpu, place, channel)?;
            let faults = [
                test_sums(&mut *collective, place)?,
                operations::test_together(kernels, &mut *collective, place)?,
            ];
            let (values, ready_on) = (gpu.device.allocate(TIMED_BYTES)?, gpu.main.stream);
            ready_on.zero(values)?;
            let load = (Gradients { values, precision: Precision::F32, ready_on }, TIMED_BYTES);
            let speed =
                speed::of_sums(&mut *collective, load, |it| it.ready_on.finish("the other ranks"))?;
            collective.close(channel)?;
            (faults.into_iter().flatten().next(), "NCCL", speed)
        }
        None => {
            let mut collective = collective::among_cpus(place, channel, 1)?;
            let load = (vec![0.0; TIMED_BYTES / size_of::<f32>()], TIMED_BYTES);
            (
                test_sums(&mut *collective, place)?,
                "TCP",
                speed::of_sums(&mut *collective, load, |_| Ok(()))?,
            )
        }
    };
    Ok((
        fault,
        format!(
            "right through {through} among {} workers, at {:.2} GB/s",
            place.ranks,
            speed / 1e9
        ),
    ))
}

/// Small whole numbers, whose sum is exact in any order.
fn test_sums<G>(
    collective: &mut dyn Collective<Gradients = G>,
    place: &Place,
) -> Result<Fault, Halt> {
    let value = |rank: usize, at: usize| ((at + 7 * rank) % 251) as f32;
    let sums: Vec<f32> =
        (0..251).map(|at| (0..place.ranks).map(|rank| value(rank, at)).sum()).collect();
    let mut fault = None;
    for count in REDUCED_VALUES {
        let mut summed: Vec<_> = (0..count).map(|at| value(place.rank, at)).collect();
        let mut copied = summed.clone();
        collective.sum(&mut summed)?;
        collective.broadcast(&mut copied)?;
        let is_wrong =
            |&at: &usize| (summed[at], copied[at]) != (sums[at % sums.len()], value(0, at));
        fault =
            fault.or((0..count).find(is_wrong).map(|at| format!("value {at} of {count} is wrong")));
    }
    Ok(fault)
}
