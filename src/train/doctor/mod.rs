//! One rank of `ddpl doctor`: tests its GPU alone, and then the ranks together.

mod cases;
mod operations;

use serde::{Deserialize, Serialize};

use super::backend::cuda::Kernels;
use super::collective::{self, Collective};
use super::engine::open_gpu;
use super::gpu::Gpu;
use super::precision::Precision;
use super::{Halt, Place};
use crate::channel::Client;
use crate::error::{Context, Error, Result};

/// From a few values to enough for the algorithms that large models use.
const REDUCED_VALUES: [usize; 3] = [3, 10_007, 1 << 20];

/// What one rank found out alone.
#[derive(Serialize, Deserialize)]
struct Findings {
    host: String,
    device: String,
    libraries: Vec<String>,
    /// For each precision, what was wrong in it.
    faults: Vec<(Precision, Option<String>)>,
}

pub fn examine(place: &Place, channel: &mut Client) -> Result<(), Halt> {
    let gpu = place.gpu.map(|index| open_gpu(index, channel)).transpose()?;
    let mut findings = Findings {
        host: nix::unistd::gethostname()
            .or_failed("cannot get the host name")?
            .to_string_lossy()
            .into(),
        device: "no GPU".into(),
        libraries: Vec::new(),
        faults: Vec::new(),
    };
    let compiled =
        gpu.as_ref().map_or(Ok(Vec::new()), |gpu| test_alone(gpu, place, &mut findings))?;
    channel.put(format!("doctor/{}", place.rank), &findings)?;
    if place.rank == 0 {
        let all = (0..place.ranks).map(|rank| channel.get(format!("doctor/{rank}")));
        report(&all.collect::<Result<Vec<_>>>()?)?;
    }
    let through = match gpu.as_ref().zip(compiled.first()) {
        Some((gpu, kernels)) => {
            let mut collective = collective::among_gpus(gpu, place, channel)?;
            test_sums(&mut *collective, place)?;
            let fault = operations::test_together(kernels, &mut *collective, place)?;
            fault.map_or(Ok(()), |fault| Err(wrong_together(fault)))?;
            collective.close(channel)?;
            "NCCL"
        }
        None => {
            test_sums(&mut *collective::among_cpus(place, channel, 1)?, place).map(|()| "TCP")?
        }
    };
    match (place.rank, place.ranks) {
        (0, 1) => println!("all-reduce: not tested, as there is one worker"),
        (0, ranks) => println!("all-reduce: ok, through {through} among {ranks} workers"),
        _ => {}
    }
    Ok(())
}

fn test_alone<'a>(
    gpu: &'a Gpu,
    place: &Place,
    findings: &mut Findings,
) -> Result<Vec<Kernels<'a>>, Halt> {
    let device = gpu.device;
    let precisions =
        Precision::ALL.into_iter().filter(|&it| it != Precision::Bf16 || device.has_bf16());
    let compiled =
        precisions.map(|precision| Kernels::compile(gpu, precision)).collect::<Result<Vec<_>>>()?;
    for kernels in &compiled {
        findings.faults.push((kernels.precision, operations::test_alone(kernels)?));
    }
    if place.ranks > 1 {
        gpu.nccl()?;
    }
    let gibibytes = device.memory()?.1 as f64 / f64::from(1 << 30);
    findings.device = format!("{device}, {gibibytes:.0} GiB");
    findings.libraries = vec![format!("a driver for CUDA {}", device.driver_version())];
    findings.libraries.extend(gpu.libraries().into_iter().map(String::from));
    Ok(compiled)
}

fn report(ranks: &[Findings]) -> Result<()> {
    let mut libraries: &[String] = &[];
    for (rank, Findings { host, device, faults, libraries: own }) in ranks.iter().enumerate() {
        let verdicts = faults.iter().map(|(precision, fault)| {
            format!("; {precision} {}", if fault.is_some() { "FAILED" } else { "ok" })
        });
        println!("rank {rank} on {host}: {device}{}", verdicts.collect::<String>());
        if std::mem::replace(&mut libraries, own) != own {
            own.iter().for_each(|library| println!("  {library}"));
        }
    }
    let faults = ranks.iter().enumerate().filter_map(|(rank, Findings { host, faults, .. })| {
        let (precision, fault) =
            faults.iter().find_map(|(precision, fault)| Some((precision, fault.as_ref()?)))?;
        Some(format!("rank {rank} on {host}, in {precision}: {fault}"))
    });
    let faults: Vec<_> = faults.collect();
    if !faults.is_empty() {
        return Err(Error::failed(format_args!("{} of {} GPUs gave wrong results", faults.len(), ranks.len()))
            .note(faults.join("\n"))
            .help("if other GPUs pass, leave that node out with --exclude and tell the cluster's staff; if all fail, try other versions of the libraries"));
    }
    match ranks.iter().position(|rank| rank.faults.is_empty() != ranks[0].faults.is_empty()) {
        Some(rank) => Err(Error::input(format_args!("only one of ranks 0 and {rank} has a GPU"))
            .help("ask for GPUs on every node")),
        None => Ok(()),
    }
}

/// Small whole numbers, whose sum is exact in any order.
fn test_sums<G>(collective: &mut dyn Collective<Gradients = G>, place: &Place) -> Result<(), Halt> {
    let value = |rank: usize, at: usize| ((at + 7 * rank) % 251) as f32;
    let sums: Vec<f32> =
        (0..251).map(|at| (0..place.ranks).map(|rank| value(rank, at)).sum()).collect();
    for count in REDUCED_VALUES {
        let mut summed: Vec<_> = (0..count).map(|at| value(place.rank, at)).collect();
        let mut copied = summed.clone();
        collective.sum(&mut summed)?;
        collective.broadcast(&mut copied)?;
        let is_wrong =
            |&at: &usize| (summed[at], copied[at]) != (sums[at % sums.len()], value(0, at));
        if let Some(at) = (0..count).find(is_wrong) {
            return Err(wrong_together(format!("value {at} of {count} is wrong")).into());
        }
    }
    // No rank says that all is well before every rank has found so.
    collective.sum(&mut [0.0])
}

fn wrong_together(fault: String) -> Error {
    Error::failed("the all-reduce gave wrong results")
        .note(fault)
        .help("run this on fewer nodes to find the faulty one, and tell the cluster's staff")
}
