//! Choosing one of cuDNN's engines for a convolution, and running it.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::convolution::TENSOR_IDS;
use super::descriptor::{Descriptor, Value};
use super::{Convolution, Dnn, Pass};
use crate::error::{Error, Result, exit};
use crate::train::Halt;
use crate::train::gpu::Memory;
use crate::train::gpu::library::call;
use crate::train::precision::Precision;

const CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: c_int = 4;
const CUDNN_ATTR_ENGINEHEUR_MODE: c_int = 200;
const CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: c_int = 201;
const CUDNN_ATTR_ENGINEHEUR_RESULTS: c_int = 202;
const CUDNN_HEUR_MODE_FALLBACK: c_int = 2;
const CUDNN_HEUR_MODE_A: c_int = 3;

const CUDNN_BACKEND_ENGINECFG_DESCRIPTOR: c_int = 3;
const CUDNN_ATTR_ENGINECFG_ENGINE: c_int = 300;
const CUDNN_BACKEND_ENGINE_DESCRIPTOR: c_int = 2;
const CUDNN_ATTR_ENGINE_NUMERICAL_NOTE: c_int = 1303;
const CUDNN_NUMERICAL_NOTE_TENSOR_CORE: c_int = 0;
const CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS: c_int = 1;
const CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: c_int = 2;
const CUDNN_NUMERICAL_NOTE_FFT: c_int = 3;
const CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: c_int = 4;
const CUDNN_NUMERICAL_NOTE_WINOGRAD: c_int = 5;

const CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: c_int = 5;
const CUDNN_ATTR_EXECUTION_PLAN_HANDLE: c_int = 400;
const CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: c_int = 401;
const CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: c_int = 402;

const CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR: c_int = 16;
const CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS: c_int = 1000;
const CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS: c_int = 1001;
const CUDNN_ATTR_VARIANT_PACK_WORKSPACE: c_int = 1003;

/// Fixed, so that the choice of engine does not depend on how much memory happens to be free.
const MAX_WORKSPACE_BYTES: usize = 1 << 30;
const MAX_SUGGESTIONS: usize = 128;
const MAX_TIMED_ENGINES: usize = 16;
const TIMED_RUNS: usize = 8;

/// The input, the filters and the output, or their gradients.
pub type Operands = [Memory; 3];

pub struct Plan {
    dnn: Dnn,
    /// Never destroyed: that may unload its kernels, which waits for the GPU.
    descriptor: ManuallyDrop<Rc<Descriptor>>,
    pub workspace_bytes: usize,
}

impl Plan {
    /// If it must be deterministic, the first such engine that cuDNN suggests: timing would not give
    /// the same choice, and so the same bits, in every run. Otherwise the fastest. Trial runs
    /// overwrite the pass's result.
    pub fn choose(
        dnn: Dnn,
        convolution: &Convolution,
        pass: Pass,
        operands: Operands,
        deterministic: bool,
    ) -> Result<Self, Halt> {
        let (graph, device) = (convolution.graph(dnn, pass)?, dnn.stream.device);
        let (mut timed, mut refusal) = (Vec::new(), None);
        // A heuristic may refuse the convolution, and an engine that it suggests may refuse it too,
        // even as late as its first run.
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let configs = configs(dnn, &graph, mode).map_err(|error| refusal = Some(error));
            for config in configs.unwrap_or_default() {
                let is_unwanted =
                    |&note: &c_int| is_unwanted(note, convolution.precision, deterministic);
                if timed.len() == MAX_TIMED_ENGINES || notes(&config)?.iter().any(is_unwanted) {
                    continue;
                }
                let plan = Self::new(dnn, &config).map_err(|error| refusal = Some(error)).ok();
                let Some(plan) = plan.filter(|plan| plan.workspace_bytes <= MAX_WORKSPACE_BYTES)
                else {
                    continue;
                };
                let workspace = device.allocate(plan.workspace_bytes)?;
                let trial = match plan.run(operands, workspace) {
                    Ok(()) if deterministic => Ok(Duration::ZERO),
                    Ok(()) => plan.time(operands, workspace),
                    Err(error) => Err(error.into()),
                };
                dnn.stream.finish("a trial of a convolution")?;
                device.free(workspace)?;
                match trial {
                    Ok(_) if deterministic => return Ok(plan),
                    Ok(time) => timed.push((time, plan)),
                    Err(Halt::Cause(error)) if error.code != exit::BAD_INPUT => {
                        refusal = Some(error)
                    }
                    // Running out of memory must not change the choice.
                    Err(halt) => return Err(halt),
                }
            }
            if let Some((_, fastest)) = timed.drain(..).min_by_key(|&(time, _)| time) {
                return Ok(fastest);
            }
        }
        let Convolution { samples, input, precision, .. } = convolution;
        Err(Error::input(format_args!(
            "cuDNN has no way to convolve {samples} images of {input} in {precision}"
        ))
        .note(refusal.map_or_else(|| dnn.cudnn.origin.clone(), |error| error.text))
        .help("try a lower `train.batch_size`, another `train.precision`, or `train.deterministic = false`")
        .into())
    }

    fn new(dnn: Dnn, config: &Rc<Descriptor>) -> Result<Self> {
        let descriptor = Descriptor::new(
            dnn,
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(config)),
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle(dnn)),
            ],
        )?;
        let workspace_bytes = descriptor.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
        Ok(Self { dnn, descriptor: ManuallyDrop::new(descriptor), workspace_bytes })
    }

    /// In a graph, or the host's share would hide the differences between small kernels.
    fn time(&self, operands: Operands, workspace: Memory) -> Result<Duration, Halt> {
        let stream = self.dnn.stream;
        let graph = stream
            .capture(|| Ok((0..TIMED_RUNS).try_for_each(|_| self.run(operands, workspace))?))?;
        let mut best = Duration::MAX;
        for _ in 0..3 {
            let start = Instant::now();
            graph.launch()?;
            stream.finish("a convolution that is being timed")?;
            best = best.min(start.elapsed());
        }
        Ok(best)
    }

    pub fn run(&self, operands: Operands, workspace: Memory) -> Result<()> {
        assert!(workspace.bytes >= self.workspace_bytes);
        let pack = Descriptor::new(
            self.dnn,
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&TENSOR_IDS)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Pointers(&operands)),
                (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Pointers(&[workspace])),
            ],
        )?;
        let Dnn { cudnn, handle, .. } = self.dnn;
        // SAFETY: both descriptors are alive, and no host memory is involved.
        unsafe { call!(cudnn, cudnnBackendExecute(handle, self.descriptor.handle, pack.handle)) }
    }
}

fn is_unwanted(note: c_int, precision: Precision, deterministic: bool) -> bool {
    match note {
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
        | CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION => deterministic,
        // On f32, tensor cores round the inputs to 10 bits.
        CUDNN_NUMERICAL_NOTE_TENSOR_CORE => precision == Precision::F32,
        // These lose more than the precision promises.
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
        | CUDNN_NUMERICAL_NOTE_FFT
        | CUDNN_NUMERICAL_NOTE_WINOGRAD => true,
        _ => false,
    }
}

fn configs(dnn: Dnn, graph: &Rc<Descriptor>, mode: c_int) -> Result<Vec<Rc<Descriptor>>> {
    let heuristic = Descriptor::new(
        dnn,
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Descriptor(graph)),
            (CUDNN_ATTR_ENGINEHEUR_MODE, Value::HeuristicMode(mode)),
        ],
    )?;
    heuristic.descriptors(
        CUDNN_ATTR_ENGINEHEUR_RESULTS,
        CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
        MAX_SUGGESTIONS,
    )
}

fn notes(config: &Rc<Descriptor>) -> Result<Vec<c_int>> {
    let engines =
        config.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    let engine =
        engines.first().ok_or_else(|| Error::failed("cuDNN suggested a plan with no engine"))?;
    engine.numerical_notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)
}
