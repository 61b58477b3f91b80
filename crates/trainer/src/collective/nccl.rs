//! Sums across GPUs, on a stream of their own, so that the backward pass goes on meanwhile.

use std::collections::VecDeque;
use std::rc::Rc;

use ddpl_shared::channel::Client;
use ddpl_shared::error::{Context, Error};

use super::{Collective, NOTHING_STARTED};
use crate::config::Precision;
use crate::gpu::nccl::{Communicator, UniqueId};
use crate::gpu::{Gpu, Memory, Stream};
use crate::worker::{TrainError, WorkerEnv};

/// One bucket of gradients on a GPU, which is complete once the work queued on a stream is.
#[derive(Clone, Copy)]
pub struct GpuGradients {
    pub values: Memory,
    /// f32 or bf16.
    pub precision: Precision,
    pub ready_on: Stream,
}

const ID_KEY: &str = "nccl-id";
/// The host's values pass through a buffer of this many.
const STAGED_VALUES: usize = 1 << 22;

pub struct NcclCollective {
    communicator: Rc<Communicator>,
    rank: usize,
    ranks: usize,
    stream: Stream,
    staging: Memory,
    started: VecDeque<GpuGradients>,
}

impl NcclCollective {
    pub fn connect(
        gpu: &Gpu,
        worker: &WorkerEnv,
        channel: &mut Client,
    ) -> Result<Self, TrainError> {
        let nccl = gpu.nccl()?;
        if worker.rank == 0 {
            // The others must not wait for an id that could not be made.
            let made = nccl.unique_id().map(|id| hex::encode(id.0)).map_err(blame);
            channel.put(ID_KEY.into(), &made)?;
        }
        let mut id = UniqueId([0; _]);
        hex::decode_to_slice(channel.get::<Result<String, Error>>(ID_KEY.into())??, &mut id.0)
            .or_failed("cannot read rank 0's NCCL id")?;
        let joined = Communicator::join(nccl, gpu.device, id, worker.rank, worker.ranks);
        let communicator = Rc::new(joined.map_err(blame)?);
        let watched = Rc::downgrade(&communicator);
        gpu.device.watch(move || watched.upgrade().map_or(Ok(()), |alive| alive.health()));
        Ok(Self {
            communicator,
            rank: worker.rank,
            ranks: worker.ranks,
            stream: Stream::new(gpu.device)?,
            staging: gpu.device.allocate(STAGED_VALUES * size_of::<f32>())?,
            started: VecDeque::new(),
        })
    }

    fn through_the_gpu(
        &self,
        values: &mut [f32],
        operation: impl Fn(&Communicator, Memory, Stream) -> Result<(), TrainError>,
    ) -> Result<(), TrainError> {
        for values in values.chunks_mut(STAGED_VALUES) {
            let staged = self.staging.slice(0..size_of_val(values));
            self.stream.upload(values, staged)?;
            operation(&self.communicator, staged, self.stream)?;
            self.stream.finish("the other ranks")?;
            self.stream.download(staged, values)?;
        }
        Ok(())
    }
}

/// What goes wrong before the first collective is far more often the network than a peer.
fn blame(error: TrainError) -> Error {
    error.into_error().help(
        "run with NCCL_DEBUG=INFO; on a node with several networks, name one in NCCL_SOCKET_IFNAME",
    )
}

impl Collective for NcclCollective {
    type Gradients = GpuGradients;

    fn start(&mut self, gradients: GpuGradients) -> Result<(), TrainError> {
        self.stream.follow(gradients.ready_on)?;
        self.started.push_back(gradients);
        self.communicator.all_reduce(gradients.values, gradients.precision, self.stream)
    }

    fn finish(&mut self) -> Result<GpuGradients, TrainError> {
        Ok(GpuGradients {
            ready_on: self.stream,
            ..self.started.pop_front().expect(NOTHING_STARTED)
        })
    }

    fn sum(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        self.through_the_gpu(values, |all, staged, stream| {
            all.all_reduce(staged, Precision::F32, stream)
        })
    }

    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), TrainError> {
        self.through_the_gpu(values, Communicator::broadcast)
    }

    /// A collective can be over on one GPU while NCCL's threads are still sending its data. So the
    /// word passes up the ranks that all are done, and the last one says so.
    fn close(&mut self, channel: &mut Client) -> Result<(), TrainError> {
        let done_up_to = |rank: usize| format!("nccl-done/{rank}");
        if let Some(previous) = self.rank.checked_sub(1) {
            channel.get::<()>(done_up_to(previous))?;
        }
        channel.put(done_up_to(self.rank), &())?;
        Ok(channel.get(done_up_to(self.ranks - 1))?)
    }
}
