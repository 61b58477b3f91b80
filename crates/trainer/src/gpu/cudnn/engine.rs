//! The engines that cuDNN suggests for a convolution, and which of them ddpl accepts.

use std::ffi::c_int;
use std::fmt::Write;
use std::rc::Rc;

use ddpl_shared::error::{Error, Result};

use super::Dnn;
use super::descriptor::{AttributeValue, Descriptor};
use crate::config::Precision;

const CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: c_int = 4;
const CUDNN_ATTR_ENGINEHEUR_MODE: c_int = 200;
const CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: c_int = 201;
const CUDNN_ATTR_ENGINEHEUR_RESULTS: c_int = 202;
const CUDNN_HEUR_MODE_FALLBACK: c_int = 2;
const CUDNN_HEUR_MODE_A: c_int = 3;

const CUDNN_BACKEND_ENGINECFG_DESCRIPTOR: c_int = 3;
const CUDNN_ATTR_ENGINECFG_ENGINE: c_int = 300;
const CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: c_int = 302;
const CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR: c_int = 7;
const CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE: c_int = 600;
const CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE: c_int = 601;

const CUDNN_BACKEND_ENGINE_DESCRIPTOR: c_int = 2;
const CUDNN_ATTR_ENGINE_GLOBAL_INDEX: c_int = 1301;
const CUDNN_ATTR_ENGINE_NUMERICAL_NOTE: c_int = 1303;
const CUDNN_NUMERICAL_NOTE_TENSOR_CORE: c_int = 0;
const CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS: c_int = 1;
const CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: c_int = 2;
const CUDNN_NUMERICAL_NOTE_FFT: c_int = 3;
const CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: c_int = 4;
const CUDNN_NUMERICAL_NOTE_WINOGRAD: c_int = 5;

/// The good one first. The other's engines take almost any convolution.
pub const HEURISTICS: [c_int; 2] = [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK];
const MAX_SUGGESTIONS: usize = 128;
/// More than there are kinds of knob.
const MAX_KNOBS: usize = 64;

/// An engine with its knobs set.
pub struct Engine {
    pub config: Rc<Descriptor>,
    notes: Vec<c_int>,
    index: usize,
}

impl Engine {
    /// Keeps cuDNN's order, which puts first the engine that it expects to be fastest.
    pub fn suggested(dnn: Dnn, graph: &Rc<Descriptor>, heuristic: c_int) -> Result<Vec<Self>> {
        let answer = Descriptor::new(
            dnn,
            CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, AttributeValue::Descriptor(graph)),
                (CUDNN_ATTR_ENGINEHEUR_MODE, AttributeValue::HeuristicMode(heuristic)),
            ],
        )?;
        let configs = answer.descriptors(
            CUDNN_ATTR_ENGINEHEUR_RESULTS,
            CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
            MAX_SUGGESTIONS,
        )?;
        configs.into_iter().map(Self::new).collect()
    }

    fn new(config: Rc<Descriptor>) -> Result<Self> {
        let engines =
            config.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
        let engine = engines
            .first()
            .ok_or_else(|| Error::failed("cuDNN suggested a plan with no engine"))?;
        Ok(Self {
            notes: engine.numerical_notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)?,
            index: engine.integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)?,
            config,
        })
    }

    /// Gives a name such as `eng47_k2=2_k13=1`. Run directories store it, so its form must not
    /// change.
    pub fn name(&self) -> Result<String> {
        let choices = self.config.descriptors(
            CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
            CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
            MAX_KNOBS,
        )?;
        let mut name = format!("eng{}", self.index);
        for choice in choices {
            let knob = choice.knob_type(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)?;
            let value = choice.integer(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE)? as i64;
            let _ = write!(name, "_k{knob}={value}");
        }
        Ok(name)
    }

    pub fn uses_tensor_cores(&self) -> bool {
        self.notes.contains(&CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
    }

    pub fn is_acceptable(&self, precision: Precision, deterministic: bool) -> bool {
        self.notes.iter().all(|&note| match note {
            CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
            | CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION => !deterministic,
            // On f32 values, tensor cores work in tf32.
            CUDNN_NUMERICAL_NOTE_TENSOR_CORE => precision != Precision::F32,
            // These lose more than the precision promises.
            CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS
            | CUDNN_NUMERICAL_NOTE_FFT
            | CUDNN_NUMERICAL_NOTE_WINOGRAD => false,
            _ => true,
        })
    }
}
