//! Where a training step on one core spends its time, beside what that core can do.
//!
//! Usage: cargo run --release --example layers -- CONFIG [KEY=VALUE]...

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use ddpl_shared::config::Document;
use ddpl_shared::error::Result;
use ddpl_trainer::backend::cpu::{CpuBackend, Isa};
use ddpl_trainer::backend::step::{self, Operations, Summand};
use ddpl_trainer::backend::{Batch, Training, TrainingState, Workload};
use ddpl_trainer::collective::SingleRank;
use ddpl_trainer::config::Config;
use ddpl_trainer::data::Dataset;
use ddpl_trainer::model::{Model, Op, Stage};
use ddpl_trainer::random::{Purpose, Random};
use pulp::{Arch, Simd, WithSimd};

const MEASURING_TIME: Duration = Duration::from_secs(4);
const FEWEST_STEPS: u64 = 6;

/// Keeps the shortest time of each operation, in seconds.
struct Timed<'a> {
    backend: CpuBackend<'a>,
    /// Forward and backward, for each stage.
    stages: Vec<[f64; 2]>,
    /// The optimiser's, for each bucket.
    buckets: Vec<f64>,
}

fn timed<T>(shortest: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *shortest = shortest.min(start.elapsed().as_secs_f64());
    result
}

impl Operations for Timed<'_> {
    type Gradients = Vec<f32>;

    fn forward(&mut self, stage: usize, batch: &Batch) -> Result<()> {
        timed(&mut self.stages[stage][0], || self.backend.forward(stage, batch))
    }

    fn loss(&mut self, batch: &Batch) -> Result<()> {
        self.backend.loss(batch)
    }

    fn backward(&mut self, stage: usize) -> Result<()> {
        timed(&mut self.stages[stage][1], || self.backend.backward(stage))
    }

    fn accumulate(&mut self, summand: Summand) -> Result<()> {
        self.backend.accumulate(summand)
    }

    fn hand_over(&mut self, summand: Summand) -> Result<Vec<f32>> {
        self.backend.hand_over(summand)
    }

    fn take_back(&mut self, summand: Summand, sum: Vec<f32>, step: Training) -> Result<()> {
        let work = || self.backend.take_back(summand, sum, step);
        match summand {
            Summand::Bucket(bucket) => timed(&mut self.buckets[bucket], work),
            Summand::Statistics => timed(&mut 0.0, work),
        }
    }

    fn update(&mut self, step: Training) -> Result<()> {
        self.backend.update(step)
    }
}

/// In FLOP/s, from multiply-adds that touch no memory.
struct PeakRate;

impl WithSimd for PeakRate {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f64 {
        const ROUNDS: usize = 1 << 18;
        let mut shortest = f64::MAX;
        let half = black_box(simd.splat_f32s(0.5));
        for _ in 0..50 {
            let mut sums = black_box([half; 12]);
            let start = Instant::now();
            for _ in 0..ROUNDS {
                sums.iter_mut().for_each(|sum| *sum = simd.mul_add_e_f32s(*sum, half, half));
            }
            black_box(sums);
            shortest = shortest.min(start.elapsed().as_secs_f64());
        }
        (2 * 12 * S::F32_LANES * ROUNDS) as f64 / shortest
    }
}

/// In bytes a second, read and written, from adding one array to another. No cache holds them.
fn bandwidth() -> f64 {
    let from = vec![1.0_f32; 1 << 25];
    let mut to = vec![1.0_f32; 1 << 25];
    let mut shortest = f64::MAX;
    for _ in 0..5 {
        let pairs = black_box(&mut to).iter_mut().zip(black_box(&from));
        timed(&mut shortest, || pairs.for_each(|(to, from)| *to += from));
    }
    3.0 * size_of_val(&from[..]) as f64 / shortest
}

/// A name, and for one sample: the plain method's FLOPs, and the values of the tensors that the
/// two passes take and make.
fn describe(stage @ Stage { op, input, output, .. }: &Stage) -> (String, usize, usize) {
    let (name, products) = match *op {
        Op::Conv { window, .. } => (
            format!("conv {0}x{0}/{1}", window.kernel, window.stride),
            window.slide(*input, output.channels).size() * window.kernel.pow(2) * input.channels,
        ),
        Op::Linear { .. } => ("linear".into(), input.size() * output.size()),
        _ => (format!("{op:?}").to_lowercase().split([' ', '(']).take(1).collect(), 0),
    };
    let skip = usize::from(stage.skip.is_some());
    let dx = usize::from(stage.needs_input_gradient());
    (
        format!("{name}{}, {input} to {output}", " + skip".repeat(skip)),
        2 * products * (2 + dx),
        (2 + dx) * input.size() + 2 * (1 + skip) * output.size(),
    )
}

fn main() -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let config = Config::read(&Document::read(Path::new(&arguments[0]), &arguments[1..])?.root())?;
    let data = Dataset::load(&config.data, Default::default(), config.train.loss)?;
    let model = Model::new(&config.model.architecture, data.shape, data.goal)?;
    let isa = Isa::detect();
    let size = config.train.batch_size;
    let optimizer = config.optimizer;
    let state = TrainingState::new(&model, &optimizer, model.random_weights(0));
    let mut device = Timed {
        backend: CpuBackend::new(isa, Workload::plain(&model, &data, optimizer, size), state)?,
        stages: vec![[f64::MAX; 2]; model.stages.len()],
        buckets: vec![f64::MAX; model.buckets.len()],
    };

    let start = Instant::now();
    let mut order = (0..data.train.samples() as u32).cycle();
    for step in (1..).take_while(|&step| step <= FEWEST_STEPS || start.elapsed() < MEASURING_TIME) {
        let training = Some(Training {
            step,
            ends_step: true,
            lr: optimizer.lr(),
            dropout: Random::new(0, Purpose::Dropout),
            augment: Random::new(0, Purpose::Augment),
            loss_weight: 1.0 / size as f32,
        });
        let samples = Vec::from_iter(order.by_ref().take(size));
        let batch = Batch { split: &data.train, samples: &samples, inputs: &[], training };
        device.backend.load(&batch);
        step::run(&mut device, &model, &batch, &mut SingleRank::default()).unwrap();
    }

    // Layers that are alike share a row: a name, a count, two times, FLOPs and values.
    let mut rows = Vec::<(String, usize, [f64; 2], usize, usize)>::new();
    for (stage, times) in model.stages.iter().zip(device.stages) {
        let (name, flops, values) = describe(stage);
        let times = times.map(|time| if time == f64::MAX { 0.0 } else { time });
        match rows.iter_mut().find(|row| row.0 == name) {
            Some((_, count, sums, ..)) => {
                (*count, *sums) = (*count + 1, [sums[0] + times[0], sums[1] + times[1]])
            }
            None => rows.push((
                name,
                1,
                times,
                size * flops,
                size * values + 3 * stage.parameters.len(),
            )),
        }
    }
    let values = (3 + 2 * optimizer.moment_names().len()) * model.trainable;
    rows.push(("optimiser".into(), 1, [0.0, device.buckets.iter().sum()], 0, values));

    let arch = if let Isa::Native(arch) = isa { arch } else { Arch::Scalar };
    let peak = arch.dispatch(PeakRate);
    let bandwidth = bandwidth();
    let total: f64 = rows.iter().flat_map(|row| row.2).sum();
    println!("{}: {:.0} GFLOP/s, {:.1} GB/s", isa.name(), peak / 1e9, bandwidth / 1e9);
    println!("A step: {:.2} ms, {:.0} images/s\n", total * 1e3, size as f64 / total);
    println!("| Layer | Count | Forward, ms | Backward, ms | Share | Of peak | Of bandwidth |");
    println!("|---|---|---|---|---|---|---|");
    for (name, count, [forward, backward], flops, values) in rows {
        let each = (forward + backward) / count as f64;
        println!(
            "| {name} | {count} | {:.2} | {:.2} | {:.1}% | {:.0}% | {:.0}% |",
            forward * 1e3,
            backward * 1e3,
            100.0 * (forward + backward) / total,
            100.0 * flops as f64 / each / peak,
            100.0 * (values * size_of::<f32>()) as f64 / each / bandwidth,
        );
    }
    Ok(())
}
