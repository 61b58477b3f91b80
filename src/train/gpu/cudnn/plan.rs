//! Choosing one of cuDNN's engines for a convolution, and running it.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::convolution::TENSOR_IDS;
use super::descriptor::{Descriptor, Value};
use super::{Convolution, Dnn, Pass};
use crate::error::{Error, Result};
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
    /// The first deterministic engine that cuDNN suggests. Timing them would not give the same
    /// choice, and so the same bits, in every run.
    pub fn deterministic(dnn: Dnn, convolution: &Convolution, pass: Pass) -> Result<Self> {
        let mut plans = Self::suggestions(dnn, convolution, pass, true, 1)?;
        Ok(plans.remove(0))
    }

    /// The fastest of cuDNN's suggestions. Overwrites the pass's result.
    pub fn fastest(
        dnn: Dnn,
        convolution: &Convolution,
        pass: Pass,
        operands: Operands,
    ) -> Result<Self, Halt> {
        let mut plans = Self::suggestions(dnn, convolution, pass, false, MAX_TIMED_ENGINES)?;
        let device = dnn.stream.device;
        let most = plans.iter().map(|plan| plan.workspace_bytes).max().unwrap_or(0);
        let workspace = device.allocate(most)?;
        let times = plans.iter().map(|plan| plan.time(operands, workspace));
        let times = times.collect::<Result<Vec<_>, _>>()?;
        device.free(workspace)?;
        Ok(plans.swap_remove((0..times.len()).min_by_key(|&index| times[index]).unwrap_or(0)))
    }

    /// From one plan up to `most`, best first.
    fn suggestions(
        dnn: Dnn,
        convolution: &Convolution,
        pass: Pass,
        deterministic: bool,
        most: usize,
    ) -> Result<Vec<Self>> {
        let is_unwanted = |note: &c_int| match *note {
            CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
            | CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION => deterministic,
            // On f32, tensor cores round the inputs to 10 bits.
            CUDNN_NUMERICAL_NOTE_TENSOR_CORE => convolution.precision == Precision::F32,
            CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
            | CUDNN_NUMERICAL_NOTE_FFT
            | CUDNN_NUMERICAL_NOTE_WINOGRAD => true,
            _ => false,
        };
        let (graph, mut plans, mut refusal) = (convolution.graph(dnn, pass)?, Vec::new(), None);
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            // One heuristic may refuse a convolution that the next one takes.
            let configs = configs(dnn, &graph, mode).map_err(|error| refusal = Some(error));
            for config in configs.unwrap_or_default() {
                if notes(&config)?.iter().any(is_unwanted) {
                    continue;
                }
                // A suggestion may still turn out not to support the shapes.
                match Self::new(dnn, &config) {
                    Ok(plan) if plan.workspace_bytes <= MAX_WORKSPACE_BYTES => plans.push(plan),
                    other => refusal = other.err().or(refusal),
                }
                if plans.len() == most {
                    return Ok(plans);
                }
            }
            if !plans.is_empty() {
                return Ok(plans);
            }
        }
        let Convolution { samples, input, precision, .. } = convolution;
        Err(Error::input(format_args!(
            "cuDNN has no way to convolve {samples} images of {input} in {precision}"
        ))
        .note(refusal.map_or_else(|| dnn.cudnn.origin.clone(), |error| error.text))
        .help("try a lower `train.batch_size`, another `train.precision`, or `train.deterministic = false`"))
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
        self.run(operands, workspace)?;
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
