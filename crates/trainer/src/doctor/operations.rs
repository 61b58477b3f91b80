//! Comparing what a GPU computes with what the CPU does.

use ddpl_shared::ranks::partition_range;

use super::cases::{Case, SAMPLES};
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{CudaBackend, CudaOptions, Kernels};
use crate::backend::{Backend, Batch, LossScaler, Totals, Training, TrainingState, Workload};
use crate::collective::{Collective, GpuGradients, SingleRank};
use crate::config::Precision;
use crate::data::loader;
use crate::gpu::cudnn::{Choices, Planner, Search};
use crate::random::{Purpose, Random};
use crate::worker::{TrainError, WorkerEnv};

const DEFAULT_OPTIONS: CudaOptions = CudaOptions { graph: true, resident_data: true, sums: None };
const ALTERNATE_OPTIONS: CudaOptions =
    CudaOptions { graph: false, resident_data: false, sums: Some(Precision::F32) };
const SINGLE_RANK: (usize, usize) = (0, 1);

/// What is wrong, if anything.
pub type Fault = Option<String>;

#[derive(PartialEq)]
pub struct CaseOutcome {
    /// The first is from training, and the second from evaluating.
    totals: [Totals; 2],
    state: TrainingState,
}

/// Bounds the length of an error, as a share of the length of the right values.
fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 2e-5,
        Precision::Bf16 => 2e-2,
        Precision::Tf32 | Precision::F16 => 3e-3,
    }
}

fn workload(case: &Case) -> Workload<'_> {
    let plain = Workload::plain(&case.model, &case.data, case.optimizer, case.batches[0]);
    let refined =
        Workload { label_smoothing: 0.1, clip_norm: Some(0.1), accumulates: true, ..plain };
    if case.is_refined { refined } else { plain }
}

fn run<B: Backend>(
    case: &Case,
    mut backend: B,
    collective: &mut dyn Collective<Gradients = B::Gradients>,
    (rank, ranks): (usize, usize),
) -> Result<CaseOutcome, TrainError> {
    let mut order = (0..SAMPLES as u32).cycle().step_by(7);
    for (&size, step) in case.batches.iter().zip(1..) {
        let all: Vec<_> = order.by_ref().take(size).collect();
        let [dropout, augment] =
            [Purpose::Dropout, Purpose::Augment].map(|purpose| Random::new(step, purpose));
        let mine = &all[partition_range(size, rank, ranks)];
        let micro_batches = 1 + usize::from(case.is_refined);
        for micro_batch in 0..micro_batches {
            let lr = case.optimizer.lr();
            let loss_weight = 1.0 / size.max(1) as f32;
            let training = Some(Training {
                step,
                ends_step: micro_batch + 1 == micro_batches,
                lr,
                dropout,
                augment,
                loss_weight,
            });
            let samples = &mine[partition_range(mine.len(), micro_batch, micro_batches)];
            let inputs = &loader::inputs(&case.data, &case.data.train, samples, Some(augment))?;
            backend
                .run(&Batch { split: &case.data.train, samples, inputs, training }, collective)?;
        }
    }
    let trained = backend.take_totals()?;
    let samples: Vec<_> = order.take(case.batches[0] - 1).collect();
    backend.run(
        &Batch { split: &case.data.test, samples: &samples, inputs: &[], training: None },
        collective,
    )?;
    Ok(CaseOutcome { totals: [trained, backend.take_totals()?], state: backend.export()? })
}

pub fn on_cpu(case: &Case) -> Result<CaseOutcome, TrainError> {
    run(
        case,
        CpuBackend::new(Isa::detect(), workload(case), case.state())?,
        &mut SingleRank::default(),
        SINGLE_RANK,
    )
}

/// Runs a case on one GPU. Each run keeps to the engines of the first.
pub struct Tester<'a> {
    kernels: &'a Kernels<'a>,
    planner: Planner,
}

impl<'a> Tester<'a> {
    pub fn new(kernels: &'a Kernels<'a>, case: &Case) -> Self {
        let search = if case.times_engines {
            Search::FastestDeterministic
        } else {
            Search::FirstDeterministic
        };
        Self { kernels, planner: Planner::new(search, Choices::new()) }
    }

    fn run(
        &mut self,
        case: &Case,
        state: &TrainingState,
        options: CudaOptions,
    ) -> Result<CaseOutcome, TrainError> {
        let backend =
            CudaBackend::new(self.kernels, workload(case), state, options, &mut self.planner)?;
        run(case, backend, &mut SingleRank::default(), SINGLE_RANK)
    }

    /// Adds each fault as it finds it, so that an error loses none.
    pub fn test(
        &mut self,
        case: &Case,
        expected: &CaseOutcome,
        faults: &mut Vec<String>,
    ) -> Result<(), TrainError> {
        let precision = self.kernels.precision;
        let start = case.state();
        let found = self.run(case, &start, DEFAULT_OPTIONS)?;
        // A wrong loss makes every gradient wrong, so naming those would add nothing.
        faults.extend(
            compare_totals(case, precision, &found, expected)
                .or_else(|| compare_states(case, precision, &found.state, &expected.state)),
        );
        if self.run(case, &start, ALTERNATE_OPTIONS)? != found {
            faults.push("a second run gave other bits".into());
        }
        if precision == Precision::F16 {
            faults.extend(test_overflow(case, self)?);
        }
        Ok(())
    }
}

fn test_overflow(case: &Case, tester: &mut Tester) -> Result<Fault, TrainError> {
    let scaler = |halvings: usize| LossScaler {
        scale: 2_f32.powi(40 - halvings as i32),
        good_steps: 0,
        skipped: halvings as u64,
    };
    let start = TrainingState { scaler: Some(scaler(0)), ..case.state() };
    let end = tester.run(case, &start, DEFAULT_OPTIONS)?.state;
    let empty = case.batches.iter().filter(|&&size| size == 0).count();
    let expected = LossScaler { good_steps: empty as u32, ..scaler(case.batches.len() - empty) };
    // An empty step does not overflow, and moves the statistics.
    let same = if empty > 0 { case.model.trainable } else { end.weights.len() };
    let is_unmoved = end.weights[..same] == start.weights[..same] && end.moments == start.moments;
    if is_unmoved && end.scaler == Some(expected) {
        return Ok(None);
    }
    Ok(Some("steps that overflowed were not skipped".into()))
}

/// The ranks share each batch, and must end where one CPU does. The kernels are for f32.
pub fn test_together(
    kernels: &Kernels,
    collective: &mut dyn Collective<Gradients = GpuGradients>,
    sums: Precision,
    worker: &WorkerEnv,
) -> Result<Fault, TrainError> {
    let case = Case::shared()?;
    let options = CudaOptions { sums: Some(sums), ..DEFAULT_OPTIONS };
    let backend = CudaBackend::new(
        kernels,
        workload(&case),
        &case.state(),
        options,
        &mut Planner::default(),
    )?;
    let found = run(&case, backend, collective, (worker.rank, worker.ranks))?;
    let fault = compare_states(&case, sums, &found.state, &on_cpu(&case)?.state);
    Ok(fault.map(|fault| format!("{}, with sums in {sums}: {fault}", case.name)))
}

fn compare_totals(
    case: &Case,
    precision: Precision,
    found: &CaseOutcome,
    expected: &CaseOutcome,
) -> Fault {
    // Once weights have moved, rounding can change a close guess.
    let slack = if found.state.weights == case.state().weights { 0 } else { 2 };
    found.totals.iter().zip(&expected.totals).find_map(|(found, expected)| {
        let is_close = (found.loss - expected.loss).abs() <= tolerance(precision) * expected.loss
            && found.correct.abs_diff(expected.correct) <= slack
            && found.top5.abs_diff(expected.top5) <= slack;
        (!is_close).then(|| {
            format!(
                "the loss is {:.6} with {} right, and the CPU's is {:.6} with {}",
                found.loss, found.correct, expected.loss, expected.correct
            )
        })
    })
}

fn compare_states(
    case: &Case,
    precision: Precision,
    found: &TrainingState,
    expected: &TrainingState,
) -> Fault {
    let change = |state: &TrainingState| {
        state.weights.iter().zip(case.state().weights).map(|(end, start)| end - start).collect()
    };
    let changes: [Vec<f32>; 2] = [change(found), change(expected)];
    let moments = found.moments.iter().zip(&expected.moments).map(|pair| ("gradient", pair));
    moments.chain([("update", (&changes[0], &changes[1]))]).find_map(|(what, (found, expected))| {
        case.model.parameters_in(expected.len()).iter().find_map(|parameter| {
            let length = |value: &dyn Fn(usize) -> f32| {
                parameter.range.clone().map(|at| f64::from(value(at)).powi(2)).sum::<f64>().sqrt()
            };
            let error = length(&|at| found[at] - expected[at]);
            let size = length(&|at| expected[at]);
            // Written so that NaN fails.
            let is_close = error <= tolerance(precision) * size;
            (!is_close).then(|| {
                format!(
                    "the {what} of `{}` is off the CPU's by {:.3}%",
                    parameter.name,
                    100.0 * error / size
                )
            })
        })
    })
}
