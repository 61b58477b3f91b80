//! One engine, made ready for one pass of a convolution.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::Duration;

use ddpl_shared::error::Result;

use super::Dnn;
use super::convolution::TENSOR_IDS;
use super::descriptor::{AttributeValue, Descriptor};
use super::engine::Engine;
use crate::gpu::Memory;
use crate::gpu::library::call;
use crate::worker::TrainError;

const CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: c_int = 5;
const CUDNN_ATTR_EXECUTION_PLAN_HANDLE: c_int = 400;
const CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: c_int = 401;
const CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: c_int = 402;

const CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR: c_int = 16;
const CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS: c_int = 1000;
const CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS: c_int = 1001;
const CUDNN_ATTR_VARIANT_PACK_WORKSPACE: c_int = 1003;

const RUNS_IN_A_ROUND: usize = 4;
const TIMED_ROUNDS: usize = 3;

/// The input, the filters and the output, or their gradients.
pub type Operands = [Memory; 3];

pub struct Plan {
    dnn: Dnn,
    /// Never destroyed: that may unload its kernels, which waits for the GPU.
    descriptor: ManuallyDrop<Rc<Descriptor>>,
    pub workspace_bytes: usize,
}

impl Plan {
    pub(super) fn new(dnn: Dnn, Engine { config, .. }: &Engine) -> Result<Self> {
        let descriptor = Descriptor::new(
            dnn,
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, AttributeValue::Descriptor(config)),
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, AttributeValue::Handle(dnn)),
            ],
        )?;
        let workspace_bytes = descriptor.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
        Ok(Self { dnn, descriptor: ManuallyDrop::new(descriptor), workspace_bytes })
    }

    /// Times it in a graph, or the host's share would hide the differences between small kernels.
    /// One round is enough for a plan that is far behind its `rival`.
    pub(super) fn time(
        &self,
        operands: Operands,
        workspace: Memory,
        rival: Duration,
    ) -> Result<Duration, TrainError> {
        let graph = self.dnn.stream.capture(|| {
            for _ in 0..RUNS_IN_A_ROUND {
                self.run(operands, workspace)?;
            }
            Ok(())
        })?;
        let mut best = Duration::MAX;
        for _ in 0..TIMED_ROUNDS {
            best = best.min(graph.time("a convolution that is being timed")?);
            if best / 4 > rival {
                break;
            }
        }
        Ok(best)
    }

    pub fn run(&self, operands: Operands, workspace: Memory) -> Result<()> {
        assert!(workspace.bytes >= self.workspace_bytes);
        let pack = Descriptor::new(
            self.dnn,
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, AttributeValue::Integers(&TENSOR_IDS)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, AttributeValue::Pointers(&operands)),
                (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, AttributeValue::Pointers(&[workspace])),
            ],
        )?;
        let Dnn { cudnn, handle, .. } = self.dnn;
        // SAFETY: both descriptors are alive, and no host memory is involved.
        unsafe { call!(cudnn, cudnnBackendExecute(handle, self.descriptor.handle, pack.handle)) }
    }
}
