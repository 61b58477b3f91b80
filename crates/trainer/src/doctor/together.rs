//! The tests that need all ranks: sums, a shared step, and the speed of sums.

use ddpl_shared::channel::Client;

use super::{operations, speed};
use crate::backend::cuda::Kernels;
use crate::collective::{self, BoxedCollective, Collective, GpuGradients};
use crate::config::Precision;
use crate::gpu::Gpu;
use crate::worker::{TrainError, WorkerEnv};

/// From a few values to enough for the algorithms that large models use.
const REDUCED_VALUES: [usize; 3] = [3, 10_007, 1 << 20];
const TIMED_BYTES: usize = 32 << 20;

/// Returns bytes a second.
pub fn through_ring(
    worker: &WorkerEnv,
    channel: &mut Client,
    faults: &mut Vec<String>,
) -> Result<f64, TrainError> {
    let mut collective = collective::among_cpus(worker, channel, 1)?;
    test_sums(&mut *collective, worker, faults)?;
    let load = (vec![0.0; TIMED_BYTES / size_of::<f32>()], TIMED_BYTES);
    speed::of_sums(&mut *collective, load, |_| Ok(()))
}

/// Returns bytes a second. The collective is left in `joined`, since it must live until every rank
/// is done.
pub fn through_nccl(
    (gpu, kernels): (&Gpu, &Kernels),
    joined: &mut Option<BoxedCollective<GpuGradients>>,
    worker: &WorkerEnv,
    channel: &mut Client,
    faults: &mut Vec<String>,
) -> Result<f64, TrainError> {
    let collective = &mut **joined.insert(collective::among_gpus(gpu, worker, channel)?);
    test_sums(collective, worker, faults)?;
    for sums in [Precision::F32, Precision::Bf16] {
        faults.extend(operations::test_together(kernels, collective, sums, worker)?);
    }
    let values = gpu.device.allocate(TIMED_BYTES)?;
    let ready_on = gpu.main.stream;
    ready_on.zero(values)?;
    let load = (GpuGradients { values, precision: Precision::F32, ready_on }, TIMED_BYTES);
    speed::of_sums(collective, load, |sum| sum.ready_on.finish("the other ranks"))
}

/// Small whole numbers, whose sum is exact in any order.
fn test_sums<G>(
    collective: &mut dyn Collective<Gradients = G>,
    worker: &WorkerEnv,
    faults: &mut Vec<String>,
) -> Result<(), TrainError> {
    let value = |rank: usize, at: usize| ((at + 7 * rank) % 251) as f32;
    let sums: Vec<f32> =
        (0..251).map(|at| (0..worker.ranks).map(|rank| value(rank, at)).sum()).collect();
    for count in REDUCED_VALUES {
        let mut summed: Vec<_> = (0..count).map(|at| value(worker.rank, at)).collect();
        let mut copied = summed.clone();
        collective.sum(&mut summed)?;
        collective.broadcast(&mut copied)?;
        let is_wrong =
            |&at: &usize| (summed[at], copied[at]) != (sums[at % sums.len()], value(0, at));
        if let Some(at) = (0..count).find(is_wrong) {
            faults.push(format!("value {at} of {count} is wrong"));
        }
    }
    Ok(())
}
