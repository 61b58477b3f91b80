//! How fast a worker multiplies matrices, and how fast all of them sum.

use std::time::{Duration, Instant};

use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{CudaBackend, CudaOptions, Kernels};
use crate::backend::{Backend, Batch, TrainingState, Workload};
use crate::collective::{Collective, SingleRank};
use crate::config::{DataConfig, DataSource, Layer, Loss, Optimizer};
use crate::data::Dataset;
use crate::gpu::cudnn::Planner;
use crate::model::Model;
use crate::worker::TrainError;

const MEASURING_TIME: Duration = Duration::from_millis(200);
/// A product that takes this long is large enough.
const MIN_ROUND_TIME: Duration = Duration::from_millis(2);
const WIDTHS: [usize; 4] = [64, 256, 1024, 2048];

/// Measures GFLOP/s on the largest product that is quick, so that one test suits a CPU and a GPU.
pub fn of_products(kernels: Option<&Kernels>) -> Result<f64, TrainError> {
    let mut speed = 0.0;
    for width in WIDTHS {
        let source = DataSource::Synthetic {
            train_samples: width,
            test_samples: 1,
            classes: 2,
            shape: [width, 1, 1],
        };
        let data = DataConfig { source, resize: None, mean: vec![0.5], std: vec![1.0] };
        let data = Dataset::load(&data, Default::default(), Loss::CrossEntropy)?;
        let model =
            Model::of_layers(&[Layer::linear(width), Layer::linear(2)], data.shape, data.goal)?;
        let optimizer =
            Optimizer::Sgd { lr: 0.0, momentum: 0.0, nesterov: false, weight_decay: 0.0 };
        let workload = Workload::plain(&model, &data, optimizer, width);
        let state = TrainingState::new(&model, &optimizer, model.random_weights(0));
        let options = CudaOptions { graph: false, resident_data: true, sums: None };
        let time = match kernels {
            Some(kernels) => fastest_pass(
                CudaBackend::new(kernels, workload, &state, options, &mut Planner::default())?,
                workload,
            ),
            None => fastest_pass(CpuBackend::new(Isa::detect(), workload, state)?, workload),
        }?;
        speed = 2e-9 * (width as f64).powi(3) / time.as_secs_f64();
        if time > MIN_ROUND_TIME {
            break;
        }
    }
    Ok(speed)
}

fn fastest_pass<B: Backend>(
    mut backend: B,
    Workload { data, capacity, .. }: Workload,
) -> Result<Duration, TrainError> {
    let samples = Vec::from_iter(0..capacity as u32);
    let batch = Batch { split: &data.train, samples: &samples, inputs: &[], training: None };
    let start = Instant::now();
    let mut fastest = Duration::MAX;
    while start.elapsed() < MEASURING_TIME * capacity as u32 / WIDTHS[2] as u32
        || fastest == Duration::MAX
    {
        let pass = Instant::now();
        backend.run(&batch, &mut SingleRank::default())?;
        backend.take_totals()?;
        fastest = fastest.min(pass.elapsed());
    }
    Ok(fastest)
}

/// Bytes of gradients a second. `wait` returns once the sum is really there.
pub fn of_sums<G>(
    collective: &mut dyn Collective<Gradients = G>,
    (mut gradients, bytes): (G, usize),
    wait: impl Fn(&G) -> Result<(), TrainError>,
) -> Result<f64, TrainError> {
    let mut fastest = Duration::MAX;
    for _ in 0..3 {
        collective.sum(&mut [0.0])?;
        let start = Instant::now();
        collective.start(gradients)?;
        gradients = collective.finish()?;
        wait(&gradients)?;
        fastest = fastest.min(start.elapsed());
    }
    Ok(bytes as f64 / fastest.as_secs_f64())
}
